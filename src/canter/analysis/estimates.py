"""Summaries of scores on several environments, and their stratified bootstrap intervals (Agarwal et al. 2021).

A method's scores are an array [..., seeds] for each environment, and a statistic reduces them all to [...].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import stats

RESAMPLES = 2_000

Strata: TypeAlias = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(strata: Strata) -> np.ndarray:
    """Every environment weighs the same, however many seeds it has."""
    return np.asarray(np.mean([scores.mean(-1) for scores in strata], axis=0))


def median(strata: Strata) -> np.ndarray:
    """Of the environments' means; or of the runs, if there is one environment."""
    values = strata[0] if len(strata) == 1 else np.stack([scores.mean(-1) for scores in strata], axis=-1)
    return np.asarray(np.median(values, axis=-1))


def iqm(strata: Strata) -> np.ndarray:
    """The interquartile mean: that of all runs but the lowest and highest quarter, rounded down."""
    return np.asarray(stats.trim_mean(np.concatenate(strata, axis=-1), 0.25, axis=-1))


AVERAGES = {"mean": mean, "median": median, "iqm": iqm}


def mean_difference(first: Strata, second: Strata) -> np.ndarray:
    return np.asarray(mean(first) - mean(second))


def probability_of_improvement(first: Strata, second: Strata) -> np.ndarray:
    """The chance that a run of the first beats one of the second, on an environment drawn at random. A tie is half."""
    chances = []
    for a, b in zip(first, second, strict=True):
        n, m = a.shape[-1], b.shape[-1]
        ranks = stats.rankdata(np.concatenate([a, b], axis=-1), axis=-1)
        chances.append((ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m))  # Mann and Whitney's U, as a share.
    return np.asarray(np.mean(chances, axis=0))


def profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs that score above each threshold. [..., seeds] each, [K] -> [K, ...]."""
    return mean([np.less.outer(thresholds, scores) for scores in strata])


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Strata) -> Estimate:
    """`statistic(*methods)` and its 95% percentile interval, which is NaN if some environment has only one run.

    Runs are drawn again within each method and environment. The same scores always give the same interval.
    """
    value = statistic(*methods)
    samples, width = [scores for strata in methods for scores in strata], len(methods[0])
    if min(map(len, samples)) < 2:
        return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan))

    def regrouped(*drawn: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*(drawn[start : start + width] for start in range(0, len(drawn), width)))

    batch = max(1, 10_000_000 // (value.size * sum(map(len, samples))))  # Bounds the memory.
    interval = stats.bootstrap(
        samples,
        regrouped,
        n_resamples=RESAMPLES,
        batch=batch,
        vectorized=True,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, np.asarray(interval.low), np.asarray(interval.high))
