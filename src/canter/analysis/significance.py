"""Tests of whether two methods differ by more than their seeds do."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr

from canter.analysis.intervals import welch_terms

LEVEL = 0.05
PERMUTATIONS = 9_999


def welch_test(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided p-value of equal means. NaN if either has fewer than two values."""
    difference, standard_error, degrees = welch_terms(first, second)
    if standard_error == 0:
        return float(difference == 0)
    return float(2 * stdtr(degrees, -abs(difference) / standard_error))


def seed_test(first: ArrayLike, second: ArrayLike) -> float:
    """Welch's test for two trained methods, with a guard against each way in which it finds too many winners.

    The p-value is never below `least_p`. With unequal numbers of seeds it is not below the permutation test's
    either, since a few seeds that happen to agree look to Welch's test like a method that never varies.
    """
    a, b = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    guards = [least_p(len(a), len(b)), 0 if len(a) == len(b) else permutation_test([a], [b])]
    return float(np.max([welch_test(a, b), *guards]))


def least_p(first_seeds: int, second_seeds: int) -> float:
    """A bound on the chance that, of seeds which either solve a task or fail, one method gets all that solve it.

    That happens to two identical methods once in 32 times with three seeds each. Welch's test sees two tight
    clusters there, and gives a p-value so small that it survives any correction.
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
