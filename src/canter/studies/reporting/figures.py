"""A study's figures, each with a caption that says how it was made."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from canter.analysis.alignment import Band, Curve, aligned, cut_short, every_curve, mean_curve, median_curve
from canter.analysis.formatting import count_range, counted
from canter.analysis.panels import dots_figure, panels_figure
from canter.analysis.scores import RESAMPLES, samples_of
from canter.core.errors import SettingError
from canter.core.settings import Count, CountOrZero, Settings
from canter.studies.reporting.results import EVAL_RETURN, RETURN, RunResult, grouped, natural_order
from canter.studies.reporting.statistics import Statistics
from canter.studies.reporting.text import normalization

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AVERAGES = {"mean": "Mean", "median": "Median", "iqm": "Interquartile mean"}

_BOOTSTRAP = f"95% stratified bootstrap intervals ({RESAMPLES:,} resamples)"
_BANDS = {"interval": "its 95% t-interval", "error": "one standard error", "deviation": "one standard deviation"}
_Y_LABELS = {RETURN: "Return in training", EVAL_RETURN: "Return in evaluation"}
_NAMES = {RETURN: "training", EVAL_RETURN: "evaluation"}
_WINDOWS_IN_A_RUN = 20


class CurveOptions(Settings):
    metric: str = RETURN  # Of the training episodes; or a column of metrics.csv, such as eval_return.
    show: Literal["mean", "median", "runs"] = "mean"  # What is drawn of each method's seeds.
    band: Band = "error"  # Around a mean: standard error, deviation or 95% t-interval. A median has quartiles.
    smooth: CountOrZero | None = None  # Average over this many steps. None: a twentieth of the longest run.
    cut: bool = False  # End each curve with its shortest run.
    top_seeds: Count | None = None  # Draw only so many runs of each method: those with the best scores.


def draw(stats: Statistics, kind: str | None, options: Mapping[str, Any]) -> "Figure":
    if kind is None:
        kind = "curves" if options or any(run.curve(RETURN) for run in stats.results) else "scores"
    if kind == "curves":
        return _curves_figure(stats, CurveOptions(**options))
    if kind not in _OF_SCORES:
        raise SettingError(f"There is no figure of kind={kind!r}. Choose from curves, {', '.join(_OF_SCORES)}.")
    if options:
        raise SettingError(f"Only curves take {' and '.join(options)}. Leave that out for kind={kind!r}.")
    if (stats.table if kind == "scores" else stats.overall).empty:
        lack = "run has finished" if stats.table.empty else "method has finished on every environment"
        raise SettingError(f"There is nothing to draw for kind={kind!r}, since no {lack}.")
    return _OF_SCORES[kind](stats)


def drawable(stats: Statistics) -> dict[str, Callable[[], "Figure"]]:
    """What draws each figure that has something to show, by the figure's name."""
    metrics = {stats.score_spec.column: "logged"} | _NAMES
    curves = {name: metric for metric, name in metrics.items() if any(run.curve(metric) for run in stats.results)}
    kinds = [] if not stats.ranking else _OF_SCORES if stats.spans_envs else ["scores"]
    return {
        **{name: functools.partial(draw, stats, "curves", {"metric": metric}) for name, metric in curves.items()},
        **{kind: functools.partial(_OF_SCORES[kind], stats) for kind in kinds},
    }


def behind_verdict(stats: Statistics) -> list[str]:
    """The names of the figures that show it: the curves of what was scored, and the scores that were tested."""
    return [_NAMES.get(stats.score_spec.column, "logged"), "overall" if stats.spans_envs else "scores"]


def _curves_figure(stats: Statistics, options: CurveOptions) -> "Figure":
    curves = {run: curve for run in stats.results if (curve := run.curve(options.metric))}
    if not curves:
        raise SettingError(
            f"None of these runs has logged {options.metric!r}, so there is no curve. "
            "Give a column of their metrics.csv as `metric`, or draw kind='scores'."
        )
    windows = {
        runs[0].env: _window(max(curves[run].end for run in runs), options)
        for runs in grouped(curves, lambda run: run.env)
    }
    is_return = options.metric in _Y_LABELS
    levels = [run for run in stats.results if is_return and not math.isnan(run.level) and run.env in windows]

    parts, drawn = [], []
    for runs in _by_panel([*curves, *levels]):
        if runs[0].baseline:
            values = pd.DataFrame([[run.level for run in runs]], index=[math.nan])
        else:
            drawn.append([curves[run] for run in _top(runs, options.top_seeds)])
            values = aligned(drawn[-1], windows[runs[0].env], options.cut)
        parts.append(_combined(values, options, runs[0].baseline).assign(panel=runs[0].env, label=runs[0].method))
    caption = _curves_caption(drawn, set(windows.values()), options) + " Dashed levels are baselines." * bool(levels)
    y_label = _Y_LABELS.get(options.metric, options.metric)
    figure = panels_figure(pd.concat(parts), x_label="Steps", y_label=y_label, caption=caption, pens=stats.pens)
    for axes in figure.axes:
        axes.set_xlim(left=0)
    return figure


def _window(longest: float, options: CurveOptions) -> float:
    if options.smooth is not None:
        return options.smooth
    return 0 if options.metric.startswith("eval_") else longest // _WINDOWS_IN_A_RUN


def _scores_figure(stats: Statistics) -> "Figure":
    table, samples = stats.table, samples_of(stats.scores)
    dots = [samples[method][env] for method, env in zip(table["method"], table["env"], strict=True)]
    caption = (
        f"Dots are the scores of {count_range(table['seeds'], 'seed')} for each method. Lines are means, and bars "
        f"their 95% bootstrap intervals ({RESAMPLES:,} resamples), which are too narrow at a few seeds."
    )
    label = "Score" if stats.score_spec.is_default else f"Score: {stats.score_spec.label}"
    rows = _as_bars(table, "mean").assign(panel=table["env"], dots=pd.Series(dots, dtype=object))
    return dots_figure(rows, x_label=label, caption=caption, pens=stats.pens)


def _overall_figure(stats: Statistics) -> "Figure":
    rows = pd.concat(_as_bars(stats.overall, average).assign(panel=name) for average, name in _AVERAGES.items())
    caption = f"{_basis(stats)} Bars are {_BOOTSTRAP}."
    return dots_figure(rows, x_label="Normalised score", caption=caption, pens=stats.pens)


def _profiles_figure(stats: Statistics) -> "Figure":
    rows = stats.profiles.rename(columns={"method": "label", "threshold": "x", "share": "y"})
    return panels_figure(
        rows.assign(panel=""),
        x_label="Normalised score",
        y_label="Share of runs that score higher",
        caption=f"{_basis(stats)} Bands are pointwise {_BOOTSTRAP}.",
        pens=stats.pens,
    )


_OF_SCORES = {"scores": _scores_figure, "overall": _overall_figure, "profiles": _profiles_figure}


def _basis(stats: Statistics) -> str:
    table = stats.table[stats.table["method"].isin(stats.overall["method"])]
    envs = counted(table["env"].nunique(), "environment")
    return f"{count_range(table['seeds'], 'seed')} for each method on {envs}. {normalization(stats)}"


def _by_panel(results: Iterable[RunResult]) -> list[list[RunResult]]:
    return sorted(grouped(results, lambda run: (run.env, run.method)), key=lambda runs: natural_order(runs[0].env))


def _top(runs: list[RunResult], count: int | None) -> list[RunResult]:
    return runs if count is None else sorted(runs, key=lambda run: -run.score if run.has_score else math.inf)[:count]


def _combined(runs: pd.DataFrame, options: CurveOptions, is_level: bool) -> pd.DataFrame:
    if options.show == "runs":
        return mean_curve(runs, "none") if is_level else every_curve(runs)
    return (mean_curve if options.show == "mean" else median_curve)(runs, options.band)


def _curves_caption(drawn: list[list[Curve]], windows: set[float], options: CurveOptions) -> str:
    seeds = count_range(map(len, drawn), "seed")
    seeds = seeds if options.top_seeds is None else f"the best {seeds}"
    text = f"{'Each' if options.show == 'runs' else options.show.title()} of {seeds} for each method"
    if options.show != "runs" and options.band != "none" and max(map(len, drawn)) > 1:
        text += f", with {_BANDS[options.band] if options.show == 'mean' else 'the quartiles'}"
    if any(windows):
        last = counted(int(max(windows)), "step") if len(windows) == 1 else "twentieth of the steps"
        text += f". Each run is averaged over the last {last}"
    if options.show != "runs" and any(map(cut_short, drawn)):
        text += ". Curves end with the shortest run" if options.cut else ". A shorter run counts only as far as it got"
    return f"{text}."


def _as_bars(table: pd.DataFrame, average: str) -> pd.DataFrame:
    names = {"method": "label", average: "x", f"{average}_low": "low", f"{average}_high": "high"}
    return table[list(names)].rename(columns=names)
