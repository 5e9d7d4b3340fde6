"""The results of many runs: tables, a verdict and figures, and one HTML page that holds them all."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure

from canter.analysis.html import ShownPath
from canter.analysis.style import format_of, save_figure
from canter.core.errors import SettingError
from canter.core.serialization import write_csv
from canter.runs.files import replacing
from canter.studies.folder import make_folder
from canter.studies.reporting import figures, page, text
from canter.studies.reporting.results import printable
from canter.studies.reporting.selection import Criterion, best_runs, matching_runs
from canter.studies.reporting.statistics import Statistics
from canter.studies.settings import VerdictSettings

_TABLES = ("runs", "table", "overall", "profiles", "comparisons", "comparisons_by_env", "settings", "skipped")
_SIGNATURE = b'<meta name="generator" content="Canter'


class Study:
    """The runs in a folder, at any depth, as they are now. They need not be a study's, nor finished.

    `runs` limits it to those run folders. `normalize` gives environments the two scores that count as 0 and 1,
    such as a random policy's and a human's; by default they are the worst and the best run's.

    `against` names the methods that the others are tested against, or is `[]` for all pairs. `score` is "return", the
    "area" under the learning curve, a column of the logs, or "area:COLUMN"; with a "-" before it, lower is better.
    Both default to what the study was run with.

    A *method* is an algorithm with one choice of settings. Only finished runs have a score. Presets that differ
    between environments do not split a method, and nor do the device, threads, compiling or the periods of logs.

    In the tables, an estimate `X` has its 95% interval in `X_low` and `X_high`, which are empty with one seed.
    """

    def __init__(
        self,
        folder: str | Path,
        runs: Iterable[str | Path] | None = None,
        *,
        normalize: Mapping[str, tuple[float, float]] | None = None,
        against: str | Sequence[str] | None = None,
        score: str | None = None,
    ) -> None:
        self.path = Path(folder).expanduser()
        if not os.path.isdir(self.path):
            raise SettingError(f"{self.path} is not a folder. Name one that holds runs, such as a study's `out`.")
        if isinstance(runs, str | Path):
            raise SettingError(f"runs={runs!r} is one path. Give a list of run folders.")
        paths = None if runs is None else [Path(run).expanduser() for run in runs]
        asked: dict[str, Any] = {"against": against, "score": score}
        self._stats = Statistics.read(self.path, paths, normalize or {}, VerdictSettings(**asked))
        if not self._stats.results:
            reasons = f"\n{text.skipped_sheet(self._stats)}" if self._stats.skipped else ""
            raise SettingError(f"{self.path} holds no run that can be read. Name a run's or a study's `out`.{reasons}")

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with its status, its score, its path and the settings that differ."""
        return self._stats.runs.copy()

    @property
    def table(self) -> pd.DataFrame:
        """The mean, median and interquartile mean of each method on each environment, with bootstrap intervals."""
        return self._stats.table.copy()

    @property
    def overall(self) -> pd.DataFrame:
        """The averages of normalised scores over all environments, for the methods that have finished on them all."""
        return self._stats.overall.copy()

    @property
    def profiles(self) -> pd.DataFrame:
        """Performance profiles: the share of each method's runs whose normalised score is above each threshold."""
        return self._stats.profiles.copy()

    @property
    def comparisons(self) -> pd.DataFrame:
        """For pairs of methods: the difference, the probability of improvement, the test and its verdict."""
        return self._stats.comparisons.copy()

    @property
    def comparisons_by_env(self) -> pd.DataFrame:
        """The comparisons on each environment alone, with one correction for multiple tests over them all."""
        return self._stats.comparisons_by_env.copy()

    @property
    def costs(self) -> pd.DataFrame:
        """Each method's mean cost for an episode, greedy and sampled, beside its limit; and a reward's parts."""
        return self._stats.costs.copy()

    @property
    def settings(self) -> pd.DataFrame:
        """The settings that differ, as text, for each trained method on each environment."""
        return self._stats.settings.copy()

    @property
    def skipped(self) -> pd.DataFrame:
        """The folders that are damaged, foreign or repeated, and why each was left out."""
        return pd.DataFrame(list(self._stats.skipped.items()), columns=["path", "reason"])

    @property
    def verdict(self) -> str:
        """In words: which method is best, or that the results are inconclusive; and which have identical scores."""
        return text.verdict(self._stats)

    @property
    def verdicts(self) -> dict[str, str]:
        """The verdict on each environment alone."""
        return text.verdicts(self._stats)

    def select(self, /, **wanted: Any) -> Self:
        """The runs with all of these settings, or this `method`, `env`, `seed` or `status`.

        A value is written as for `train`. A list allows any of its members, and a function decides for itself.
        """
        results = matching_runs(self._stats.results, wanted, keep=True)
        return self._with(replace(self._stats, results=results))

    def without(self, /, **unwanted: Any) -> Self:
        """The runs that `select` would leave out."""
        results = matching_runs(self._stats.results, unwanted, keep=False)
        return self._with(replace(self._stats, results=results))

    def best(self, count: int = 1, *, by: Criterion = "mean", per_env: bool = False) -> Self:
        """The `count` best settings of each algorithm, over all environments or on each.

        `by` is the "mean", "median" or "iqm" of the scores, the "area" under the learning curve, or a function from
        a run's table of episodes to a number. Verdicts allow for the choice.
        """
        return self._with(self._stats.picked(best_runs(self._stats, count, by, per_env)))

    def plot(self, path: str | Path | None = None, kind: str | None = None, **options: Any) -> Figure:
        """Draws the learning "curves", the final "scores", their "overall" averages or their performance "profiles".

        By default it is the curves, if there are any. With `path`, the figure is saved as .png, .svg or .pdf. Curves
        take the options `metric`, `show` ("mean", "median" or "runs"), `band` ("error", "deviation", "interval" or
        "none"), `smooth`, `cut` and `top_seeds`.
        """
        figure = figures.draw(self._stats, kind, options)
        if path is not None:
            save_figure(figure, path)
        return figure

    def save(self, folder: str | Path, format: str = "pdf") -> None:
        """Writes the report's figures, and the tables as CSV files in which names stay text in a spreadsheet."""
        format = format_of(f"figure.{format}")  # A wrong one is refused even if there is no figure.
        for name, draw in figures.drawable(self._stats).items():
            save_figure(draw(), Path(folder, f"{name}.{format}"))
        for name in _TABLES if self.costs.empty else (*_TABLES, "costs"):
            table = getattr(self, name).map(lambda cell: printable(str(cell)) if isinstance(cell, Path) else cell)
            with _writing(Path(folder, f"{name}.csv")) as temporary:
                write_csv(table, temporary)

    def __str__(self) -> str:
        return text.summary(self._stats)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.content(self._stats, whole=False)

    def _with(self, stats: Statistics) -> Self:
        part = copy.copy(self)
        part._stats = stats
        return part


@contextmanager
def _writing(path: str | Path) -> Iterator[Path]:
    """A temporary path that then replaces `path`, in a folder that is made if need be."""
    path = Path(path).expanduser()
    make_folder(path.parent)
    with replacing(path) as temporary:
        yield temporary


def report(study: Study | str | Path, out: str | Path | None = None) -> Path:
    """Writes a page on a study, or on any folder of runs, and gives its path: `out`, or report.html in the folder.

    In a notebook, that path shows as the page.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"{out} does not name a page. End it in .html.")
    study = study if isinstance(study, Study) else Study(study)
    path = study.path / "report.html" if out is None else Path(out).expanduser()
    if out is None and _is_someone_elses(path):
        raise SettingError(f"{path} exists, and Canter did not write it. Move it, or name another file as `out`.")
    content = page.content(study._stats, whole=True)
    with _writing(path) as temporary:
        temporary.write_text(page.document(study._stats, content), encoding="utf-8")
    return ShownPath.of(path, content)


def _is_someone_elses(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE not in file.read(1000)
