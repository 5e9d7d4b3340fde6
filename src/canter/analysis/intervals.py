"""Confidence intervals."""

import math

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import SettingError


def mean_interval(values: ArrayLike, level: float = 0.95) -> tuple[float, float]:
    """Student's t-interval of the mean. NaNs if there are fewer than two values, or one that is not finite."""
    from scipy.special import stdtrit  # Imports much faster than scipy.stats.

    if not 0 < level < 1:
        raise SettingError(f"level={level} is not a share: choose 0 < level < 1, such as 0.95.")
    sample = np.asarray(values, dtype=np.float64).ravel()
    if sample.size < 2 or not np.isfinite(sample).all():
        return math.nan, math.nan
    standard_error = sample.std(ddof=1) / math.sqrt(sample.size)
    margin = stdtrit(sample.size - 1, (1 + level) / 2) * standard_error
    return float(sample.mean() - margin), float(sample.mean() + margin)
