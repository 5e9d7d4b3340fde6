"""The learning curve of one run."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from canter.analysis.style import COLOURS, GREY
from canter.core.imports import importing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _VERMILION = COLOURS[:2]
_MAX_POINTS = 3000


def draw_curve(
    path: str | Path,
    steps: ArrayLike,
    returns: ArrayLike,
    *,
    title: str,
    evaluations: tuple[ArrayLike, ArrayLike] | None = None,
    random_return: float | None = None,
) -> None:
    """Save `curve_figure` in the format that the suffix of `path` names."""
    curve_figure(steps, returns, title=title, evaluations=evaluations, random_return=random_return).savefig(
        path, dpi=150
    )


def curve_figure(
    steps: ArrayLike,
    returns: ArrayLike,
    *,
    title: str,
    evaluations: tuple[ArrayLike, ArrayLike] | None = None,
    random_return: float | None = None,
) -> "Figure":
    """Each episode's return at the step of its end, their moving mean, and the (steps, means) of evaluations."""
    with importing():
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter, MaxNLocator

    # Fixed margins, since a layout engine draws everything twice. They leave room for numbers of eight characters.
    figure = Figure(figsize=(7, 4.2))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.15, 0.19, 0.82, 0.73))
    _draw_episodes(axes, np.asarray(steps, dtype=np.float64), np.asarray(returns, dtype=np.float64))
    if evaluations is not None and np.size(evaluations[0]):
        axes.plot(*evaluations, "D", color=_VERMILION, markersize=5, markeredgecolor="white", label="Evaluation")
    if random_return is not None:
        axes.axhline(random_return, color=GREY, linestyle="--", linewidth=1, label="Random policy")

    axes.set_title(title, loc="left", parse_math=False, usetex=False)
    axes.set(xlabel="Steps", ylabel="Episode return", xlim=(0, max(1, axes.get_xlim()[1])), axisbelow=True)
    axes.xaxis.set(
        major_locator=MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep="")
    )
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        figure.legend(loc="lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def _draw_episodes(axes: "Axes", steps: np.ndarray, returns: np.ndarray) -> None:
    finite = np.isfinite(returns)
    steps, returns = steps[finite], returns[finite]
    count = len(returns)
    if count == 0:
        axes.text(0.5, 0.6, "No training episode has ended", color=GREY, ha="center", transform=axes.transAxes)
        return
    shown = np.linspace(0, count - 1, min(count, _MAX_POINTS)).round().astype(int)
    window = min(count // 10, max(20, count // 100))
    size, opacity = (4, 0.22) if window > 1 else (8, 0.9)
    axes.plot(
        steps[shown],
        returns[shown],
        ".",
        color=_BLUE,
        alpha=opacity,
        markersize=size,
        markeredgewidth=0,
        label="Episode",
    )
    if window > 1:
        totals = np.concatenate([[0.0], returns.cumsum()])
        first = np.maximum(0, shown + 1 - window)
        means = (totals[shown + 1] - totals[first]) / (shown + 1 - first)
        axes.plot(steps[shown], means, color=_BLUE, linewidth=1.8, label=f"Mean of the last {window:,}")
