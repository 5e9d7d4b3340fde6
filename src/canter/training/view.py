"""How a run is shown once it has ended: its figure, and its table in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.analysis.curves import MOST_ROWS, Measure, curve_figure
from canter.analysis.formatting import Sheet
from canter.analysis.style import save_figure
from canter.core.errors import SettingError, suggestion
from canter.explaining.evidence import Evidence
from canter.explaining.summary import measures_of
from canter.runs.log_tables import Columns, filled
from canter.runs.logs import Finding

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class RunView:
    """Plain data, so that it keeps neither the run's environments nor its replay alive."""

    heading: str
    rows: list[tuple[str, str]]  # Of the summary.
    curve: dict[str, Any]  # The arguments of `curve_figure`.
    log: str = ""  # What auto adds to the summary.

    def plot(self, path: str | Path | None, names: str | Sequence[str] | None, metrics: Columns) -> "Figure":
        names = [names] if isinstance(names, str) else names
        parts: dict[str, Any] = {} if names is None else {"measures": _measures(names, metrics)}
        figure = curve_figure(**self.curve | parts)
        if path is not None:
            save_figure(figure, path)
        return figure

    def html(self, findings: Sequence[Finding]) -> str:
        from canter.analysis.html import Picture, card  # Training needs no templates.

        picture = Picture.of(curve_figure(**self.curve), "png")  # Thousands of dots would make a large SVG.
        return card(
            self.heading, Sheet("", [], list(map(list, self.rows))), [picture], list(map(str, findings)), self.log
        )


def curve_of(title: str, run: Evidence) -> dict[str, Any]:
    return {
        "steps": run.episodes["step"],
        "returns": run.episodes["return"],
        "title": title,
        "evaluations": filled(run.metrics, "eval_return"),
        "sampled": filled(run.metrics, "eval_sampled_return"),
        "random_return": run.random.mean if run.random else None,
        "teacher_return": run.teacher.mean if run.teacher else None,
        "measures": measures_of(run),
        "unit": "Updates" if run.is_offline else "Steps",
        "apart": "Held out" if run.is_held_out else "Against random opponents" * run.against_random,
    }


def _measures(names: Sequence[str], metrics: Columns) -> list[Measure]:
    for name in names:
        if name not in metrics:
            raise SettingError(
                f"The run has not logged {name!r}.{suggestion(str(name), metrics)} Choose from run.metrics.columns."
            )
    if len(names) > MOST_ROWS:
        raise SettingError(f"A figure has room for {MOST_ROWS} metrics, not {len(names)}. Draw several.")
    return [Measure(name, filled(metrics, name), filled(metrics, f"eval_{name}")) for name in names]
