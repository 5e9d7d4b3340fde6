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
    """Welch's test for two trained methods, whose p-value is never below `least_p`."""
    return float(np.maximum(welch_test(first, second), least_p(np.size(first), np.size(second))))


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
    observed = sum(_differences(pooled, np.arange(count)) for pooled, count in strata)
    # Sums that are equal but for rounding are ties, which count against a difference.
    least = abs(observed) - 1e-9 * max(np.abs(pooled).max() for pooled, _ in strata)
    if math.prod(math.comb(len(pooled), count) for pooled, count in strata) <= PERMUTATIONS:
        every = functools.reduce(np.add.outer, [_every_difference(*stratum) for stratum in strata])
        return float(np.mean(np.abs(every) >= least))
    random = np.random.default_rng(0)
    drawn = sum(_drawn_differences(*stratum, random) for stratum in strata)
    return float((1 + np.sum(np.abs(drawn) >= least)) / (1 + PERMUTATIONS))


def holm(p_values: ArrayLike, tests: int = 0) -> np.ndarray:
    """Holm's corrected p-values. `tests` is the size of the family, if it is larger. A NaN is no test, and stays."""
    p = np.array(p_values, dtype=np.float64)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    factors = max(tests, len(order)) - np.arange(len(order))
    p[order] = np.maximum.accumulate(factors * p[order]).clip(max=1)
    return p


def _differences(pooled: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The mean of the chosen scores less that of the others. pooled [N], chosen [..., n] -> [...]."""
    count, total = chosen.shape[-1], pooled[chosen].sum(-1)
    return np.asarray(total / count - (pooled.sum() - total) / (len(pooled) - count))


def _every_difference(pooled: np.ndarray, count: int) -> np.ndarray:
    return _differences(pooled, np.array(list(itertools.combinations(range(len(pooled)), count))))


def _drawn_differences(pooled: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    if math.comb(len(pooled), count) <= PERMUTATIONS:  # Listing the ways is quicker than shuffling.
        return random.choice(_every_difference(pooled, count), PERMUTATIONS)
    orders = random.permuted(np.tile(np.arange(len(pooled)), (PERMUTATIONS, 1)), axis=1)
    return _differences(pooled, orders[:, :count])
