"""The curves of several runs, smoothed and aligned by step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from canter.analysis.intervals import t_factor

Band: TypeAlias = Literal["error", "deviation", "interval", "none"]

_BINS, _POINTS = 1_000, 200


@dataclass(frozen=True, eq=False)
class Curve:
    """One run's values, summed in narrow bins of steps, so that a thousand long runs fit in memory."""

    steps: np.ndarray  # The last in each bin, rising.
    totals: np.ndarray
    counts: np.ndarray
    end: float  # How far the run has got. Its last value stands until then.

    @classmethod
    def of(cls, steps: ArrayLike, values: ArrayLike, end: float = 0) -> Self | None:
        """None if no value is finite."""
        x, y = np.asarray(steps, dtype=np.float64), np.asarray(values, dtype=np.float64)
        kept = np.flatnonzero(np.isfinite(y))
        if not kept.size:
            return None
        kept = kept[np.argsort(x[kept], kind="stable")]
        x, y = x[kept], y[kept]
        _, starts, counts = np.unique(np.ceil(x * _BINS / max(x[-1], 1)), return_index=True, return_counts=True)
        return cls(x[starts + counts - 1], np.add.reduceat(y, starts), counts, max(end, x[-1]))

    def at(self, steps: np.ndarray, window: float = 0) -> np.ndarray:
        """The mean of the values in the last `window` steps, interpolated between those steps that have a value."""
        stops = np.arange(1, len(self.steps) + 1)
        starts = np.minimum(np.searchsorted(self.steps, self.steps - window, side="right"), stops - 1)
        totals, counts = (np.concatenate([[0], each.cumsum()]) for each in (self.totals, self.counts))
        means = (totals[stops] - totals[starts]) / (counts[stops] - counts[starts])
        return np.where(steps <= self.end, np.interp(steps, self.steps, means, left=np.nan), np.nan)

    def last(self, window: float = 0) -> float:
        """The last value, or the mean of those in the `window` steps up to it."""
        return float(self.at(self.steps[-1:], window)[0])

    def area(self) -> float:
        """The area under the curve, as its mean over the steps from its first value on. It rewards learning early."""
        return float(self.at(np.linspace(self.steps[0], self.end, _BINS)).mean())


def cut_short(curves: Sequence[Curve]) -> set[Curve]:
    """Those that end well before the longest. Runs with one budget may overshoot it by different amounts."""
    longest = max(curve.end for curve in curves)
    return {curve for curve in curves if curve.end < 0.99 * longest}


def aligned(curves: Sequence[Curve], window: float = 0, cut: bool = False) -> pd.DataFrame:
    """A column for each run and a row for each step, from where all have a value to where the longest ends.

    With `cut`, the rows end with the shortest.
    """
    short = cut_short(curves)
    stop = min(curve.end for curve in curves if cut or curve not in short)
    start = min(stop, max(curve.steps[0] for curve in curves))
    steps = np.unique(np.linspace(start, stop, _POINTS))
    return pd.DataFrame(np.stack([curve.at(steps, window) for curve in curves], axis=1), index=steps)


def mean_curve(runs: pd.DataFrame, band: Band) -> pd.DataFrame:
    """`x`, `y`, `low` and `high` from aligned runs. One run has no band."""
    mean, deviation, count = runs.mean(axis=1), runs.std(axis=1, ddof=1), runs.count(axis=1)
    error = deviation / np.sqrt(count)
    margin = {"interval": t_factor(count - 1) * error, "error": error, "deviation": deviation, "none": np.nan}[band]
    return pd.DataFrame({"x": runs.index, "y": mean, "low": mean - margin, "high": mean + margin})


def median_curve(runs: pd.DataFrame, band: Band) -> pd.DataFrame:
    """The band, if any, is between the quartiles."""
    low, median, high = runs.quantile([0.25, 0.5, 0.75], axis=1).to_numpy()
    curve = pd.DataFrame({"x": runs.index, "y": median})
    return curve if band == "none" else curve.assign(low=low, high=high)


def every_curve(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.rename_axis("x").reset_index().melt("x", var_name="line", value_name="y")
