import numpy as np
import pytest
from matplotlib.image import imread

from canter.analysis.curves import curve_figure, draw_curve


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [0, 1])
def test_very_short_runs_and_a_title_that_is_bad_mathematics(tmp_path, count):
    draw_curve(tmp_path / "curve.png", [10] * count, [2.0] * count, title=r"$\nonsense{$", evaluations=([], []))
    assert imread(tmp_path / "curve.png").shape[:2] == (630, 1050)


def test_dots_are_thinned_but_the_mean_is_of_all_episodes():
    returns = np.random.default_rng(0).normal(size=50_000)
    figure = curve_figure(np.arange(50_000), returns, title="", evaluations=([5, 9], [1, 2]), random_return=-3)
    dots, mean, evaluations, random_policy = figure.axes[0].lines
    assert len(dots.get_xdata()) == 3000
    assert dots.get_xdata()[[0, -1]].tolist() == [0, 49_999]
    expected = [returns[max(0, int(step) - 499) : int(step) + 1].mean() for step in mean.get_xdata()]
    assert mean.get_ydata() == pytest.approx(expected)
    assert evaluations.get_xydata().tolist() == [[5, 1], [9, 2]]
    assert random_policy.get_ydata() == [-3, -3]
