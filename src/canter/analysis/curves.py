"""The learning curve of one run."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from canter.analysis.style import COLOURS, GREY, add_caption, panel_grid
from canter.core.code import importing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _VERMILION = COLOURS[:2]
_MAX_POINTS = 3000
MOST_ROWS = 12
_BINS = 21

Series: TypeAlias = tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True)
class Measure:
    """One row of the figure. A series is its steps and its values."""

    label: str
    training: Series
    evaluations: Series = ((), ())
    random: float | None = None  # What a random policy has in the evaluations' episodes.
    by_episode: bool = False  # Otherwise each value of training is already a mean.
    sampled: Series = ((), ())  # Evaluations with actions drawn as in training.
    limit: float | None = None


def draw_curve(path: str | Path, steps: ArrayLike, returns: ArrayLike, **parts: Any) -> None:
    """Save `curve_figure` in the format that the suffix of `path` names."""
    curve_figure(steps, returns, **parts).savefig(path, dpi=150)


def curve_figure(
    steps: ArrayLike,
    returns: ArrayLike,
    *,
    title: str,
    evaluations: Series = ((), ()),
    sampled: Series = ((), ()),
    random_return: float | None = None,
    teacher_return: float | None = None,
    measures: Sequence[Measure] = (),
    unit: str = "Steps",
    apart: str = "",
) -> "Figure":
    """Each episode's return at the step of its end, their moving mean and the evaluations; and below, `measures`.

    `apart` is the heading of a second column, for evaluations that are not on the same scale as training.
    """
    with importing():
        from canter.analysis.figure import ShownFigure

    rows = [
        Measure("Episode return", (steps, returns), evaluations, random_return, True, sampled),
        *measures[:MOST_ROWS],
    ]
    is_blank = unit != "Steps" and not np.size(evaluations[0]) and len(rows) > 1  # Offline, and never evaluated.
    rows = rows[is_blank:]
    columns = 2 if apart and np.size(evaluations[0]) else 1
    # Fixed margins in inches, since a layout engine draws everything twice. They have room for eight characters.
    heights, gap, top, bottom = [3.05, *[1.15] * (len(rows) - 1)], 0.2, 0.35 + 0.25 * (columns - 1), 0.8
    width, height = 7 + 3.5 * (columns - 1), sum(heights) + gap * (len(rows) - 1) + top + bottom
    figure = ShownFigure(figsize=(width, round(height, 2)))
    figure.set_layout_engine("none")
    margins = {"left": 1.05 / width, "right": 1 - 0.2 / width, "top": 1 - top / height, "bottom": bottom / height}
    spaces = {"hspace": gap * len(rows) / sum(heights), "wspace": 0.2}
    grid = figure.subplots(len(rows), columns, squeeze=False, height_ratios=heights, gridspec_kw=margins | spaces)
    end = max(float(np.max(each[0], initial=1)) for row in rows for each in (row.training, row.evaluations))
    for row, panels in zip(rows, grid, strict=True):
        _draw_row(row, panels[0], panels[-1])
        for axes in panels:
            _style(axes, end, unit * (row is rows[-1]))
    if teacher_return is not None:
        grid[0, -1].axhline(teacher_return, color=GREY, linewidth=1, label="Teacher")
    if unit == "Steps" and not np.isfinite(returns).any():
        grid[0, 0].text(
            0.5, 0.6, "No training episode has ended", color=GREY, ha="center", transform=grid[0, 0].transAxes
        )
    figure.text(margins["left"], 1 - 0.26 / height, title, size="large", parse_math=False, usetex=False)
    for axes, heading in zip(grid[0], ("Training", apart), strict=True) if columns > 1 else ():
        axes.set_title(heading, loc="left", size="medium")
    if not is_blank and (lines := [line for axes in grid[0] for line in axes.lines]):
        lines += [line for axes in grid[1:, 0] for line in axes.lines if line.get_label() == "Limit"][:1]
        figure.legend(handles=lines, loc="lower center", ncols=6, frameon=False, fontsize="small")
    return figure


def returns_figure(returns: ArrayLike, interval: tuple[float, float]) -> "Figure":
    """How the returns of an evaluation's episodes are spread, with their mean and its `interval`."""
    from matplotlib.ticker import MaxNLocator

    values = np.asarray(returns, dtype=np.float64)
    values = values[np.isfinite(values)]
    figure, (axes,) = panel_grid([""], height=1.9)
    if len(values):
        # Equal returns would get a bin of width 1, which is too narrow for large ones.
        margin = 0 if np.ptp(values) > 1e-9 * np.abs(values).max() else max(0.5, 0.05 * abs(values[0]))
        axes.hist(values, _BINS, range=(values.min() - margin, values.max() + margin), color=_BLUE, alpha=0.7)
        axes.axvline(values.mean(), color=_VERMILION)
    if np.isfinite(interval).all():
        axes.axvspan(*interval, color=_VERMILION, alpha=0.18, linewidth=0)
    axes.set_xlabel("Episode return", fontsize="small")
    axes.set_ylabel("Episodes", fontsize="small")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.ticklabel_format(axis="x", useOffset=False)
    add_caption(figure, "The line is the mean, and the band its 95% interval.")
    return figure


def _draw_row(row: Measure, training: "Axes", evaluation: "Axes") -> None:
    steps, values = (np.asarray(each, dtype=np.float64) for each in row.training)
    if row.by_episode:
        _draw_episodes(training, steps, values)
    else:
        training.plot(steps, values, color=_BLUE, linewidth=1.2, marker="." if len(steps) < 20 else "")
    if np.size(row.evaluations[0]):
        style: dict[str, Any] = {"color": _VERMILION, "markersize": 5, "markeredgecolor": "white"}
        evaluation.plot(*row.evaluations, "D", **style, label="Evaluation")
    if np.size(row.sampled[0]):
        evaluation.plot(*row.sampled, "o", color=_VERMILION, markersize=5, fillstyle="none", label="Sampled")
    for axes in {training, evaluation} if row.limit is not None else ():
        axes.axhline(row.limit or 0, color="black", linewidth=1, label="Limit")
    if row.random is not None:
        evaluation.axhline(row.random, color=GREY, linestyle="--", linewidth=1, label="Random policy")
    training.set_ylabel(textwrap.fill(row.label, 16, max_lines=2, placeholder="…"), parse_math=False, usetex=False)


def _style(axes: "Axes", end: float, unit: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set(xlabel=unit, xlim=(0, 1.03 * end), axisbelow=True)
    axes.xaxis.set(
        major_locator=MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep="")
    )
    axes.tick_params(labelbottom=bool(unit))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_episodes(axes: "Axes", steps: np.ndarray, returns: np.ndarray) -> None:
    finite = np.isfinite(returns)
    steps, returns = steps[finite], returns[finite]
    count = len(returns)
    if count == 0:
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
