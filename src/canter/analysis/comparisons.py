"""Which methods are better than which, from a table with a row for each run: its `method`, `env` and `score`."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from canter.analysis.estimates import Strata, bootstrap, mean, mean_difference, probability_of_improvement
from canter.analysis.intervals import difference_interval
from canter.analysis.scores import Samples, elementwise_mean
from canter.analysis.significance import LEVEL, holm, permutation_test, seed_test, welch_test

MOST_FOR_ALL_PAIRS = 10  # With more methods, only the leader is compared with each of the others.
BETTER, INCONCLUSIVE = "better", "inconclusive"

_COLUMNS = (
    *("method", "against", "envs", "difference", "difference_low", "difference_high"),
    *("probability", "probability_low", "probability_high", "p", "p_holm", "verdict"),
)


class Baselines(NamedTuple):
    """Of each method that is not trained, the return in each episode, averaged over its seeds."""

    raw: Samples
    normalized: Samples


@dataclass(frozen=True)
class Pair:
    """Two methods on the environments that they share: the raw scores if that is one, or else the normalised."""

    method: str  # The one that is ahead.
    against: str
    first: Strata
    second: Strata
    p: float  # NaN if there are too few seeds for a test.
    episodes: list[np.ndarray]  # Of both, if neither is trained.
    p_holm: float = math.nan

    @property
    def is_conclusive(self) -> bool:
        return self.p_holm <= LEVEL

    @property
    def dominates(self) -> bool:
        """Whether its worst run beats the other's best, on every environment."""
        return all(a.min() > b.max() for a, b in zip(self.first, self.second, strict=True))


def ranking(normalized: Samples) -> list[str]:
    """The best mean first, among the methods that ran on equally many environments."""
    return sorted(normalized, key=lambda name: (-len(normalized[name]), -mean(list(normalized[name].values()))))


def judge(raw: Samples, normalized: Samples, baselines: Baselines | None = None, chosen_from: int = 0) -> list[Pair]:
    """Tests the pairs of methods that share an environment.

    If the methods were picked by their results, `chosen_from` says among how many.
    The correction also counts the pairs that were passed over because of their results, or the pick would bias it.
    """
    ranked, fixed = ranking(normalized), baselines or Baselines({}, {})
    methods = max(len(ranked), chosen_from)
    if len(ranked) <= MOST_FOR_ALL_PAIRS:
        names = list(itertools.combinations(ranked, 2))
    else:
        names = [(ranked[0], other) for other in ranked[1:]]
    pairs = []
    for one, other in names:
        if shared := [env for env in raw[one] if env in raw[other]]:
            scores, episodes = (raw, fixed.raw) if len(shared) == 1 else (normalized, fixed.normalized)
            pairs.append(_test_pair([one, other], shared, scores, episodes))
    family = math.comb(methods, 2) if len(names) < math.comb(methods, 2) else 0
    corrected = holm([pair.p for pair in pairs], family)
    return [replace(pair, p_holm=float(p)) for pair, p in zip(pairs, corrected, strict=True)]


def table_of_pairs(pairs: list[Pair]) -> pd.DataFrame:
    return pd.DataFrame(map(_row, pairs), columns=_COLUMNS)


def _test_pair(names: list[str], envs: list[str], scores: Samples, of_baselines: Samples) -> Pair:
    strata = {name: [scores[name][env] for env in envs] for name in names}
    if mean_difference(*strata.values()) < 0:
        names = names[::-1]
    first, second = (strata[name] for name in names)
    episodes = [elementwise_mean([of_baselines[name][env] for env in envs]) for name in names if name in of_baselines]
    if len(envs) > 1:
        p = permutation_test(first, second)
    else:
        p = (welch_test if episodes else seed_test)(first[0], second[0])
    if len(episodes) < 2:
        return Pair(names[0], names[1], first, second, p, [])
    # A fixed policy may repeat itself on every seed. Then seeds show nothing of the luck in its episodes.
    return Pair(names[0], names[1], first, second, float(np.maximum(welch_test(*episodes), np.nan_to_num(p))), episodes)


def _row(pair: Pair) -> tuple[object, ...]:
    first, second = pair.first, pair.second
    difference: list[Any]
    if len(first) == 1:
        difference = [mean_difference(first, second), *difference_interval(first[0], second[0])]
    else:
        difference = list(bootstrap(mean_difference, first, second))
    if pair.episodes:
        low, high = difference_interval(pair.episodes[0], pair.episodes[1])
        difference[1:] = np.fmin(difference[1], low), np.fmax(difference[2], high)
    numbers = np.array([*difference, *bootstrap(probability_of_improvement, first, second), pair.p, pair.p_holm])
    return pair.method, pair.against, len(first), *numbers, BETTER if pair.is_conclusive else INCONCLUSIVE
