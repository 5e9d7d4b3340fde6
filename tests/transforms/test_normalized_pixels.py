"""`normalize_pixels`, from the statistics to the export."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from outcomes import StopAt, assert_same_run
from quick import train

import canter
from canter.core.errors import CanterWarning
from canter.nets import statistics


class Blink(gymnasium.Env):
    """A grey picture, whose corner is 100 and 104 in turn."""

    observation_space = gymnasium.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def observe(self):
        picture = np.full((8, 8), 100, np.uint8)
        picture[0, 0] += 4 * (self.count % 2)
        return picture

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.count % 2)
        self.count += 1
        return self.observe(), reward, self.count == 9, False, {}


def encoder_input(body, corner):
    picture = torch.full((1, 1, 8, 8), 100, dtype=torch.uint8)
    picture[..., 0, 0] = corner
    return body.inputs({"obs": picture})["obs"].flatten()


def test_the_background_becomes_zero_and_a_faint_change_one_deviation():
    plain = train("plain", Blink).agent.actor.body
    assert encoder_input(plain, 104)[:2].tolist() == pytest.approx([104 / 255, 100 / 255])
    agent = canter.load(train("standardised", Blink, normalize_pixels=True).path).agent
    for corner, expected in [(100, -1), (104, 1)]:
        seen = encoder_input(agent.actor.body, corner)
        assert seen[0].item() == pytest.approx(expected, abs=0.05)
        assert not seen[1:].any()


@pytest.mark.long
def test_a_faint_cue_is_learned_compiled_and_exported():
    pytest.importorskip("onnxruntime")
    brief = {"steps": 400, "warmup_steps": 40, "batch_size": 16, "update_every_steps": 1, "gamma": 0, "frame_stack": 2}
    run = canter.train("dqn", Blink, normalize_pixels=True, compile="on", eval_every_steps=0, progress=False, **brief)
    assert canter.evaluate(run.policy, Blink, episodes=1).mean == 9
    assert canter.export(run.path, "policy.c").checked


def test_a_curious_run_with_it_resumes_to_the_bit():
    curious = functools.partial(train, env=Blink, normalize_pixels=True, curiosity="icm")
    curious("broken", callbacks=[StopAt(80)])
    assert_same_run(curious("unbroken").path, curious("broken").path)


def test_a_preset_that_asks_for_it_leaves_images_scaled_when_nothing_is_standardised():
    untrained = {"steps": 16, "preset": "atari-cpu", "hidden": (8,), "replay_capacity": 50, "eval_every_steps": 0}
    with pytest.warns(CanterWarning, match="without a single update"):
        agent = canter.train("dqn", Blink, normalize_obs=False, compile="off", progress=False, **untrained).agent
    assert encoder_input(agent.q.body, 255)[0] == 1


def test_statistics_taken_in_parts_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr(statistics, "_ELEMENTS_AT_ONCE", 40)
    pictures = np.random.default_rng(0).integers(0, 256, (10, 3, 5), np.uint8)
    moments = statistics.Moments((3, 5))
    moments.absorb(pictures)
    np.testing.assert_allclose([moments.mean.numpy(), moments.variance.numpy()], [pictures.mean(0), pictures.var(0)])


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(canter.CanterError, match="normalize_pixels=True cannot apply: no observation is an image"):
        train(normalize_pixels=True)
    with pytest.raises(canter.CanterError, match=r"normalize_pixels.*add normalize_obs=True"):
        train(env=Blink, normalize_pixels=True, normalize_obs=False)
