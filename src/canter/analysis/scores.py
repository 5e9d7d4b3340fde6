"""Averages of scores on several environments, with stratified bootstrap intervals (Agarwal et al. 2021).

A method's scores are an array [..., seeds] for each environment, and a statistic reduces them all to [...].
The tables are made from one with a row for each run: its `method`, `env` and `score`.

An interval is the 2.5th and 97.5th percentiles of 2,000 resamples of the runs, drawn within each environment from a
fixed seed. At a few seeds it is too narrow (`benchmarks/statistics/intervals.py` measures how much), so no verdict
rests on it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import stats

RESAMPLES = 2_000

Strata: TypeAlias = Sequence[np.ndarray]  # One method's scores: an array for each environment.
Samples: TypeAlias = dict[str, dict[str, np.ndarray]]  # The seeds' scores, by method and then environment.
Ranges: TypeAlias = Mapping[str, tuple[float, float]]  # By environment, the scores that count as 0 and as 1.

_THRESHOLDS = 101


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(strata: Strata) -> np.ndarray:
    """Every environment weighs the same, however many seeds it has."""
    return np.asarray(np.mean([scores.mean(-1) for scores in strata], axis=0))


def median(strata: Strata) -> np.ndarray:
    """The median of the environments' means; or of the runs, if there is one environment."""
    values = strata[0] if len(strata) == 1 else np.stack([scores.mean(-1) for scores in strata], axis=-1)
    return np.asarray(np.median(values, axis=-1))


def iqm(strata: Strata) -> np.ndarray:
    """The interquartile mean: that of all runs but the lowest and highest quarter, rounded down."""
    return np.asarray(stats.trim_mean(np.concatenate(strata, axis=-1), 0.25, axis=-1))


AVERAGES = {"mean": mean, "median": median, "iqm": iqm}
_AVERAGE_COLUMNS = [f"{name}{end}" for name in AVERAGES for end in ("", "_low", "_high")]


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


def samples_of(scores: pd.DataFrame) -> Samples:
    samples: Samples = {}
    values = scores["score"].to_numpy(np.float64)
    groups: dict[Any, Any] = scores.groupby(["method", "env"], sort=False).indices
    for (method, env), rows in sorted(groups.items(), key=lambda group: group[1][0]):
        samples.setdefault(method, {})[env] = values[rows]
    return samples


def elementwise_mean(series: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """The mean of their first values, of their second, and so on to the end of the shortest."""
    return np.asarray(np.mean(list(zip(*series, strict=False)), axis=1))


def score_ranges(scores: pd.DataFrame) -> dict[str, tuple[float, float]]:
    """The lowest and highest score of any run. They do not depend on which method it was, so tests stay valid."""
    return {str(env): (each.min(), each.max()) for env, each in scores.groupby("env", sort=False)["score"]}


def normalized(scores: pd.DataFrame, ranges: Ranges) -> pd.DataFrame:
    """The table with each environment's range mapped to 0 and 1. Where all runs have one score, that counts as 0."""
    low, high = np.array([ranges[env] for env in scores["env"]], dtype=np.float64).reshape(-1, 2).T
    return scores.assign(score=(scores["score"] - low) / np.where(high == low, 1, high - low))


def table_by_env(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean, median and interquartile mean of each method on each environment, with their intervals."""
    samples = samples_of(scores)
    rows = [
        [method, env, len(by_env[env]), *_averages([by_env[env]])]
        for env in scores["env"].unique()
        for method, by_env in samples.items()
        if env in by_env
    ]
    return pd.DataFrame(rows, columns=["method", "env", "seeds", *_AVERAGE_COLUMNS])


def table_overall(scores: pd.DataFrame) -> pd.DataFrame:
    """The averages of normalised scores over all environments at once, for the methods that ran on them all."""
    rows = [[method, sum(map(len, strata)), *_averages(strata)] for method, strata in _complete(scores).items()]
    return pd.DataFrame(rows, columns=["method", "runs", *_AVERAGE_COLUMNS])


def table_of_profiles(scores: pd.DataFrame) -> pd.DataFrame:
    """The `share` of runs above each `threshold`, with its interval, for the methods that ran on all environments."""
    thresholds = np.linspace(scores["score"].min(), scores["score"].max(), _THRESHOLDS)
    rows = [
        (method, *point)
        for method, strata in _complete(scores).items()
        for point in zip(thresholds, *bootstrap(functools.partial(profile, thresholds=thresholds), strata), strict=True)
    ]
    return pd.DataFrame(rows, columns=["method", "threshold", "share", "low", "high"])


def _complete(scores: pd.DataFrame) -> dict[str, Strata]:
    envs = scores["env"].nunique()
    return {method: list(by_env.values()) for method, by_env in samples_of(scores).items() if len(by_env) == envs}


def _averages(strata: Strata) -> list[float]:
    estimate = bootstrap(lambda drawn: np.stack([average(drawn) for average in AVERAGES.values()]), strata)
    return [float(number) for numbers in zip(*estimate, strict=True) for number in numbers]
