"""Which methods are better than which, from a table with a row for each run: its `method`, `env` and `score`."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from canter.analysis.estimates import Strata, bootstrap, mean, mean_difference, probability_of_improvement
from canter.analysis.intervals import difference_interval
from canter.analysis.scores import Samples
from canter.analysis.significance import LEVEL, holm, permutation_test, seed_test, welch_test

MOST_FOR_ALL_PAIRS = 10  # With more methods, only the leader is compared with each of the others.
BETTER, INCONCLUSIVE = "better", "inconclusive"

_COLUMNS = (
    *("method", "against", "envs", "difference", "difference_low", "difference_high"),
    *("probability", "probability_low", "probability_high", "p", "p_holm", "verdict"),
)


@dataclass(frozen=True)
class Pair:
    """Two methods on the environments that they share: the raw scores if that is one, or else the normalised."""

    method: str  # The one that is ahead.
    against: str
    first: Strata
    second: Strata
    p: float  # NaN if there are too few seeds for a test.
    p_holm: float = math.nan

    @property
    def is_conclusive(self) -> bool:
        return self.p_holm <= LEVEL

    @property
    def is_apart(self) -> bool:
        """Whether its worst run beats the other's best, on every environment."""
        return all(a.min() > b.max() for a, b in zip(self.first, self.second, strict=True))


def ranking(normalized: Samples) -> list[str]:
    """The best mean first, among the methods that ran on equally many environments."""
    return sorted(normalized, key=lambda name: (-len(normalized[name]), -mean(list(normalized[name].values()))))


def judge(raw: Samples, normalized: Samples, baselines: Collection[str] = (), chosen_from: int = 0) -> list[Pair]:
    """Tests the pairs of methods that share an environment.

    `baselines` are not trained. If the methods were picked by their results, `chosen_from` says among how many.
    The correction also counts the pairs that were passed over because of their results, or the pick would bias it.
    """
    ranked = ranking(normalized)
    methods = max(len(ranked), chosen_from)
    names = list(itertools.combinations(ranked, 2)) if len(ranked) <= MOST_FOR_ALL_PAIRS else _with_leader(ranked)
    pairs = []
    for one, other in names:
        if shared := [env for env in raw[one] if env in raw[other]]:
            samples = raw if len(shared) == 1 else normalized
            first, second = ([samples[name][env] for env in shared] for name in (one, other))
            p = _test(first, second, both_trained=one not in baselines and other not in baselines)
            is_ahead = mean_difference(first, second) >= 0
            pairs.append(Pair(one, other, first, second, p) if is_ahead else Pair(other, one, second, first, p))
    family = math.comb(methods, 2) if len(names) < math.comb(methods, 2) else 0
    corrected = holm([pair.p for pair in pairs], family)
    return [replace(pair, p_holm=float(p)) for pair, p in zip(pairs, corrected, strict=True)]


def table_of_pairs(pairs: list[Pair]) -> pd.DataFrame:
    return pd.DataFrame(map(_row, pairs), columns=_COLUMNS)


def _with_leader(ranked: list[str]) -> list[tuple[str, str]]:
    return [(ranked[0], other) for other in ranked[1:]]


def _test(first: Strata, second: Strata, both_trained: bool) -> float:
    if len(first) > 1:
        return permutation_test(first, second)
    return (seed_test if both_trained else welch_test)(first[0], second[0])


def _row(pair: Pair) -> tuple[object, ...]:
    first, second = pair.first, pair.second
    if len(first) == 1:
        difference = [mean_difference(first, second), *difference_interval(first[0], second[0])]
    else:
        difference = list(bootstrap(mean_difference, first, second))
    numbers = np.array([*difference, *bootstrap(probability_of_improvement, first, second), pair.p, pair.p_holm])
    return pair.method, pair.against, len(first), *numbers, BETTER if pair.is_conclusive else INCONCLUSIVE
