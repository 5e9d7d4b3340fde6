"""Confidence intervals of means, by Student's t, and of shares."""

import functools
import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import SettingError

_MOST_ITERATIONS = 60


def mean_interval(values: ArrayLike, level: float = 0.95) -> tuple[float, float]:
    """Student's t-interval of the mean. NaNs if there are fewer than two values, or one that is not finite."""
    sample = np.asarray(values, dtype=np.float64).ravel()
    if not _has_interval(sample):
        return math.nan, math.nan
    return _around(sample.mean(), sample.std(ddof=1) / math.sqrt(sample.size), sample.size - 1, level)


def share_interval(share: float, count: int, level: float = 0.95) -> tuple[float, float]:
    """Wilson's interval. Unlike Student's, it stays between 0 and 1, and has a width where all trials were alike."""
    prior = NormalDist().inv_cdf((1 + level) / 2) ** 2 / count
    centre, reach = share + prior / 2, math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return (centre - reach) / (1 + prior) if share > 0 else 0.0, (centre + reach) / (1 + prior) if share < 1 else 1.0


def difference_interval(first: ArrayLike, second: ArrayLike, level: float = 0.95) -> tuple[float, float]:
    """Welch's interval of the first mean less the second. NaNs where either has no `mean_interval`."""
    return _around(*welch_terms(first, second), level)


def welch_terms(first: ArrayLike, second: ArrayLike) -> tuple[float, float, float]:
    """The difference of the means, its standard error, and Satterthwaite's degrees of freedom."""
    a, b = (np.asarray(values, dtype=np.float64).ravel() for values in (first, second))
    if not (_has_interval(a) and _has_interval(b)):
        return math.nan, math.nan, math.nan
    # Counted from one of the values, equal numbers have the same mean and no variance, with no rounding error.
    a, b = a - a[0], b - a[0]
    of_a, of_b = a.var(ddof=1) / a.size, b.var(ddof=1) / b.size
    share = of_a / (of_a + of_b) if of_a + of_b else 0.5
    degrees = 1 / (share**2 / (a.size - 1) + (1 - share) ** 2 / (b.size - 1))
    return float(a.mean() - b.mean()), math.sqrt(of_a + of_b), float(degrees)


def t_factor(degrees: ArrayLike, level: float = 0.95) -> np.ndarray:
    """How many standard errors an interval reaches to each side."""
    if not 0 < level < 1:
        raise SettingError(f"level={level} is not a share: choose 0 < level < 1, such as 0.95.")
    given = np.asarray(degrees, dtype=np.float64)
    distinct, places = np.unique(given, return_inverse=True)
    factors = np.array([_t_factor(each, level) if each > 0 else math.nan for each in distinct])
    return factors[places].reshape(given.shape)


def _t_factor(degrees: float, level: float) -> float:
    """The quantile of Student's t. Every run's summary needs it, and importing SciPy would slow a short run by 5%.

    With t = sqrt(degrees) sinh(u), the density is a multiple of cosh(u) ** -degrees. Its integral is concave, so
    Newton's method climbs to the level from below.
    """
    area = level * math.sqrt(math.pi) / 2 * math.exp(math.lgamma(degrees / 2) - math.lgamma((degrees + 1) / 2))
    (nodes, weights), u = _quadrature(), 0.0
    for _ in range(_MOST_ITERATIONS):
        step = (area - u / 2 * weights @ np.cosh(u / 2 * (nodes + 1)) ** -degrees) * math.cosh(u) ** degrees
        u += step
        if step < 1e-13 * u:
            break
    return math.sqrt(degrees) * math.sinh(u)


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(48)


def _around(estimate: float, standard_error: float, degrees: float, level: float) -> tuple[float, float]:
    margin = t_factor(degrees, level) * standard_error
    return float(estimate - margin), float(estimate + margin)


def _has_interval(sample: np.ndarray) -> bool:
    return sample.size > 1 and bool(np.isfinite(sample).all())
