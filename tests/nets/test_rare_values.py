"""Normalising keeps distinct values distinct, and no outlier spoils the others or swamps a network."""

from pathlib import Path

import numpy as np
import pytest
import quick
import torch

import canter
from canter.core.spaces import Leaf
from canter.nets.inputs import Standardize
from canter.nets.statistics import ObsStatistics

LEAF = Leaf(name="obs", kind="number", shape=(), dtype="float32")
NOISE = np.random.default_rng(0).normal(size=500)


def standardized(values, *batches):
    statistics, layer = ObsStatistics([LEAF]), Standardize(LEAF)
    for batch in batches:
        statistics.absorb({"obs": np.float32(batch)}, [layer])
    return layer(torch.tensor(values, dtype=torch.float32)).numpy()


@pytest.mark.parametrize(
    ("values", "batches"),
    [
        pytest.param([-2, -1, 0, 1, 2], [np.zeros(5000), [1, 2, *np.zeros(500)]], id="rare spikes"),
        pytest.param([7, 50, 100, 1e6, 2e6], [np.full(500, 7)], id="constant until now"),
        pytest.param(1e6 + np.array([0, 0.25, 0.5]), [[1e6 + 0.25, *np.full(5000, 1e6)]], id="a huge offset"),
        pytest.param([0, 0.5, 1e9], [[1e9, *NOISE]], id="an outlier at the start"),
        pytest.param([-3e38, 0, 0.5], [NOISE, *[[-3e38] * 9 + [*NOISE]] * 5], id="a code for no reading"),
    ],
)
def test_values_stay_apart_and_small(values, batches):
    result = standardized(values, *batches)
    assert np.diff(result).min() > 0.3
    assert np.abs(result).max() <= 80


def test_the_usual_range_is_only_standardised():
    values = np.linspace(-9, 9, 19)
    assert standardized(values, NOISE) == pytest.approx((values - NOISE.mean()) / NOISE.std(), rel=1e-5)


def test_the_statistics_follow_a_change_of_scale():
    assert standardized([1e6], NOISE, 1e6 * NOISE)[0] == pytest.approx(2**0.5, rel=0.1)


@pytest.mark.parametrize("clip_obs", [False, True])
def test_only_clip_obs_merges_far_values_live_and_loaded(clip_obs):
    run = quick.train(steps=64, clip_obs=clip_obs)
    for policy in (run.policy, canter.load(run.path)):
        near, far = (policy.inspect(np.float32([x, 0, 0, 0]))["value"] for x in (100, 200))
        assert (near == far) == clip_obs


def test_a_policy_of_format_1_still_cuts_far_values_off():
    agent = canter.load(Path(__file__).parents[1] / "fixtures" / "format-1" / "sac").agent
    layers = [layer for layer in agent.modules() if isinstance(layer, Standardize)]
    assert {float(layer(layer.mean + 1e4 / layer.scale).max()) for layer in layers} == {10}
