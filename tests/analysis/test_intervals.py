import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import stdtrit

from canter.analysis.intervals import mean_interval, t_factor
from canter.core.errors import SettingError
from canter.evaluation.evaluate import Evaluation


@pytest.mark.parametrize(("level", "t"), [(0.95, 4.303), (0.9, 2.920)])  # From tables, for two degrees of freedom.
def test_against_a_worked_example(level, t):
    margin = t * math.sqrt(7 / 3)  # The mean is 3, and the variance (4 + 1 + 9) / 2.
    assert mean_interval([1, 2, 6], level) == pytest.approx((3 - margin, 3 + margin), abs=1e-3)


@pytest.mark.parametrize("level", [0.1, 0.95, 0.99999])
def test_the_factor_is_scipys(level):
    degrees = [[1, 1.3, 2, 9, 9], [99.5, 1e4, 0, -1, math.nan]]
    np.testing.assert_allclose(t_factor(degrees, level), stdtrit(degrees, (1 + level) / 2), rtol=1e-6)


def test_equal_values_have_no_spread():
    assert mean_interval([500, 500]) == (500, 500)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[], [1.0], [1.0, math.inf]])
def test_no_interval(values):
    assert all(map(math.isnan, mean_interval(values)))


def test_a_percentage_is_refused():
    with pytest.raises(SettingError, match=r"0\.95"):
        mean_interval([1, 2], 95)


@pytest.mark.parametrize("wins", [0, 1, 8, 10])
def test_the_interval_of_returns_that_are_0_or_1_is_wilsons(wins):
    result = Evaluation(1.0 * (np.arange(10) < wins), np.ones(10), None, 0)
    assert result.interval == pytest.approx(tuple(stats.binomtest(wins, 10).proportion_ci(method="wilson")))
