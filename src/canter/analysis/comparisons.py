"""Which methods are better than which: tests of whether they differ by more than their seeds do, and the verdicts.

Two methods are compared on the environments that they share. Every test is two-sided, at the 5% level.

- On one environment: Welch's test of the seeds' raw scores. Between two trained methods its p-value has the guards of
  `guarded_welch_test`. Against a baseline it has none, so a method that fails on some seeds can win with a lucky few.
- On several: a permutation test of the difference in mean normalised score, stratified by environment.
- Between two baselines, Welch's test of their episodes must agree too, since a fixed policy may score the same on every
  seed. The p-value is the larger of the two, and the interval of the difference covers that test's too.

Holm's correction covers all pairs, or those with the references in `against`. With more than 10 methods only the
leader's pairs are tested, and with more than 10 references only the leading one's. The correction still counts every
pair, as it does after methods were picked by their results. The verdicts on each environment alone are a second family,
with one correction over all environments and pairs.

A difference has Welch's interval on one environment, and a bootstrap interval on several. Intervals only describe, and
never decide. `benchmarks/statistics/verdicts.py` simulates how often identical methods get a winner.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtr

from canter.analysis.intervals import difference_interval, welch_terms
from canter.analysis.scores import (
    Samples,
    Strata,
    bootstrap,
    elementwise_mean,
    mean,
    mean_difference,
    probability_of_improvement,
)

LEVEL = 0.05
PERMUTATIONS = 9_999

MOST_FOR_ALL_PAIRS = 10  # With more methods, or more references, only the leader is compared with the others.
BETTER, WORSE, INCONCLUSIVE = "better", "worse", "inconclusive"

_COLUMNS = (
    *("method", "against", "envs", "difference", "difference_low", "difference_high"),
    *("probability", "probability_low", "probability_high", "p", "p_holm", "verdict"),
)


def welch_test(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided p-value of equal means. NaN if either has fewer than two values."""
    difference, standard_error, degrees = welch_terms(first, second)
    if standard_error == 0:
        return float(difference == 0)
    return float(2 * stdtr(degrees, -abs(difference) / standard_error))


def guarded_welch_test(first: ArrayLike, second: ArrayLike) -> float:
    """Welch's test for two trained methods, with a guard against each way in which it finds too many winners.

    1. The p-value is never below `p_value_floor`.
    2. With unequal numbers of seeds it is not below the permutation test's, since a few seeds that happen to agree look
       to Welch's test like a method that never varies. Asking that of equal numbers too would leave three seeds each
       without a verdict, since the least p-value of their 20 permutations is 0.1.
    3. With equal numbers whose scores overlap, a p-value under `LEVEL` is raised to the permutation test's, but no
       further than `LEVEL`. A correction for many tests relies on small p-values, and Welch's are too small for seeds
       that either solve a task or fail.
    """
    a, b = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    p = float(np.max([welch_test(a, b), p_value_floor(len(a), len(b))]))
    if len(a) != len(b):
        return float(np.max([p, permutation_test([a], [b])]))
    if p < LEVEL and a.min() <= b.max() and b.min() <= a.max():
        # Drawn permutations never give less than 1 / 10,000, which would bar every verdict in a very large family.
        return max(p, min(LEVEL, permutation_test([a], [b]) - 1 / (1 + PERMUTATIONS)))
    return p


def p_value_floor(first_seeds: int, second_seeds: int) -> float:
    """A bound on the chance that, of seeds which either solve a task or fail, one method gets all that solve it.

    That happens to two identical methods once in 32 times with three seeds each. Welch's test sees two tight
    clusters there, and gives a p-value so small that it survives any correction. With n seeds each the floor is
    2 / 4**n, so under Holm's correction two methods need 3 seeds for a verdict, up to four need 4, and up to seven 5.
    """
    share = first_seeds / (first_seeds + second_seeds)
    return min(1.0, 2 * share**first_seeds * (1 - share) ** second_seeds)


def permutation_test(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """The two-sided p-value of the mean over environments of the difference in mean score.

    Each method has an array of scores for each environment, and runs swap methods only within an environment.
    The test is exact if there are at most `PERMUTATIONS` ways to do so, and otherwise draws that many.
    """
    strata = [(np.concatenate([a, b]) - a[0], len(a)) for a, b in zip(first, second, strict=True)]
    observed = sum(pooled[:count].mean() - pooled[count:].mean() for pooled, count in strata)
    # Sums that are equal but for rounding are ties, which count against a difference.
    least = abs(observed) - 1e-9 * max(np.abs(pooled).max() for pooled, _ in strata)
    differences = [_splits(len(pooled), count) @ pooled for pooled, count in strata]
    if math.prod(math.comb(len(pooled), count) for pooled, count in strata) <= PERMUTATIONS:
        return float(np.mean(np.abs(functools.reduce(np.add.outer, differences)) >= least))
    random = np.random.default_rng(0)
    drawn = sum(random.choice(each, PERMUTATIONS, replace=len(each) < PERMUTATIONS) for each in differences)
    return float((1 + np.sum(np.abs(drawn) >= least)) / (1 + PERMUTATIONS))


def holm(p_values: ArrayLike, tests: int = 0) -> np.ndarray:
    """Holm's corrected p-values. `tests` is the size of the family, if it is larger. A NaN is no test, and stays."""
    p = np.array(p_values, dtype=np.float64)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    factors = max(tests, len(order)) - np.arange(len(order))
    p[order] = np.maximum.accumulate(factors * p[order]).clip(max=1)
    return p


@functools.lru_cache(maxsize=4)
def _splits(runs: int, count: int) -> np.ndarray:
    """A row for each way to give `count` runs to the first method, or for `PERMUTATIONS` ways drawn at random.

    A row times the runs' scores is the difference of the two means.
    """
    if math.comb(runs, count) <= PERMUTATIONS:
        chosen = np.array(list(itertools.combinations(range(runs), count)))
    else:
        chosen = np.random.default_rng(1).permuted(np.tile(np.arange(runs), (PERMUTATIONS, 1)), axis=1)[:, :count]
    weights = np.full((len(chosen), runs), -1 / (runs - count))
    np.put_along_axis(weights, chosen, 1 / count, axis=1)
    return weights


class Baselines(NamedTuple):
    """For each method that is not trained, the return of each episode, averaged over its seeds."""

    raw: Samples
    normalized: Samples


@dataclass(frozen=True)
class Pair:
    """Two methods on the environments that they share: the raw scores if that is one, or else the normalised."""

    method: str  # The one that is ahead, unless the other is a reference.
    against: str
    envs: list[str]
    first: Strata
    second: Strata
    p: float  # NaN if there are too few seeds for a test.
    episodes: list[np.ndarray]  # The returns of both methods' episodes, if neither is trained.
    p_holm: float = math.nan

    @property
    def is_conclusive(self) -> bool:
        return self.p_holm <= LEVEL

    @property
    def verdict(self) -> str:
        if not self.is_conclusive:
            return INCONCLUSIVE
        return WORSE if mean_difference(self.first, self.second) < 0 else BETTER

    @property
    def dominates(self) -> bool:
        """Whether one method's worst run beats the other's best, on every environment."""
        sides = ((self.first, self.second), (self.second, self.first))
        return any(all(a.min() > b.max() for a, b in zip(*side, strict=True)) for side in sides)


class FamilySize(NamedTuple):
    """How many tests a correction counts, whether or not all are made."""

    overall: int = 0
    by_env: int = 0

    @classmethod
    def of(cls, scores: Samples, against: Collection[str] | None) -> "FamilySize":
        def count(methods: Collection[str]) -> int:
            references = sum(name in (against or ()) for name in methods)
            return math.comb(len(methods), 2) if against is None else references * (len(methods) - references)

        envs = {env for by_env in scores.values() for env in by_env}
        return cls(count(scores), sum(count([name for name in scores if env in scores[name]]) for env in envs))


def ranking(normalized: Samples) -> list[str]:
    """The best mean first, among the methods that ran on equally many environments."""
    return sorted(normalized, key=lambda name: (-len(normalized[name]), -mean(list(normalized[name].values()))))


def judge(
    raw: Samples,
    normalized: Samples,
    baselines: Baselines | None = None,
    against: Collection[str] | None = None,
    picked_from: FamilySize | None = None,
) -> list[Pair]:
    """Tests the pairs of methods that share an environment: all, or each other method with each of `against`.

    If the methods were picked by their results, `picked_from` is the family before that.
    The correction also counts the pairs that were passed over because of their results, or the pick would bias it.
    """
    fixed, pairs = baselines or Baselines({}, {}), []
    names, family = _chosen_pairs(raw, normalized, against, picked_from)
    for one, other in names:
        if shared := [env for env in raw[one] if env in raw[other]]:
            scores, episodes = (raw, fixed.raw) if len(shared) == 1 else (normalized, fixed.normalized)
            pairs.append(_test_pair([one, other], shared, scores, episodes, keep_order=against is not None))
    return _corrected(pairs, family.overall)


def judge_by_env(
    raw: Samples,
    normalized: Samples,
    baselines: Baselines | None = None,
    against: Collection[str] | None = None,
    picked_from: FamilySize | None = None,
) -> list[Pair]:
    """The same pairs on each environment alone. One correction covers them all, so more environments add no errors."""
    names, family = _chosen_pairs(raw, normalized, against, picked_from)
    pairs = [
        _test_pair([one, other], [env], raw, baselines.raw if baselines else {}, keep_order=against is not None)
        for env in dict.fromkeys(env for by_env in raw.values() for env in by_env)
        for one, other in names
        if env in raw[one] and env in raw[other]
    ]
    return _corrected(pairs, family.by_env)


def table_of_pairs(pairs: list[Pair]) -> pd.DataFrame:
    return pd.DataFrame(map(_row, pairs), columns=_COLUMNS)


def _chosen_pairs(
    raw: Samples, normalized: Samples, against: Collection[str] | None, picked_from: FamilySize | None
) -> tuple[list[tuple[str, str]], FamilySize]:
    """The pairs to test, and the size of their family. That is 0 where it is just the tests that are made."""
    ranked = ranking(normalized)
    if against is not None:
        references = [name for name in ranked if name in against]
        references = references if len(references) <= MOST_FOR_ALL_PAIRS else references[:1]
        names = [(name, reference) for reference in references for name in ranked if name not in against]
    elif len(ranked) <= MOST_FOR_ALL_PAIRS:
        names = list(itertools.combinations(ranked, 2))
    else:
        names = [(ranked[0], other) for other in ranked[1:]]
    family = picked_from or FamilySize.of(raw, against)
    return names, family if len(names) < family.overall or picked_from else FamilySize()


def _corrected(pairs: list[Pair], tests: int) -> list[Pair]:
    corrected = holm([pair.p for pair in pairs], tests)
    return [replace(pair, p_holm=float(p)) for pair, p in zip(pairs, corrected, strict=True)]


def _test_pair(names: list[str], envs: list[str], scores: Samples, of_baselines: Samples, keep_order: bool) -> Pair:
    strata = {name: [scores[name][env] for env in envs] for name in names}
    if not keep_order and mean_difference(*strata.values()) < 0:
        names = names[::-1]
    first, second = (strata[name] for name in names)
    episodes = [elementwise_mean([of_baselines[name][env] for env in envs]) for name in names if name in of_baselines]
    if len(envs) > 1:
        p = permutation_test(first, second)
    else:
        p = (welch_test if episodes else guarded_welch_test)(first[0], second[0])
    if len(episodes) < 2:
        return Pair(names[0], names[1], envs, first, second, p, [])
    p = float(np.maximum(welch_test(*episodes), np.nan_to_num(p)))
    return Pair(names[0], names[1], envs, first, second, p, episodes)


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
    return pair.method, pair.against, len(first), *numbers, pair.verdict
