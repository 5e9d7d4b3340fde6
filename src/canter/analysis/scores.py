"""Tables that describe scores. Each takes a table with a row for each run: its `method`, `env` and `score`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from canter.analysis.estimates import AVERAGES, Strata, bootstrap, profile

Samples: TypeAlias = dict[str, dict[str, np.ndarray]]  # The seeds' scores, by method and then environment.
Ranges: TypeAlias = Mapping[str, tuple[float, float]]  # By environment, the scores that count as 0 and as 1.

_AVERAGE_COLUMNS = [f"{name}{end}" for name in AVERAGES for end in ("", "_low", "_high")]
_THRESHOLDS = 101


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
    """Where every run has the same score, that counts as 0."""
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
    """The same over all environments at once, of scores that are normalised, for the methods that ran on them all."""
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
