"""Every algorithm learns from an environment in tensors, and many steps or updates in one call change no bit."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from outcomes import final_state, no_stray_warnings

import canter

pytestmark = no_stray_warnings


class Cue(canter.TensorEnv):
    """The cue shows at the first step, and the right answer pays at the second, or at once if `delay` is 0."""

    observation_space, max_episode_steps = spaces.Discrete(3), 3

    def __init__(self, continuous, delay):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)
        self.continuous, self.delay = continuous, delay

    def reset(self, count, random):
        return {"cue": (random.uniform((count,)) < 0.5).long(), "time": torch.zeros(count)}

    def step(self, state, action, random):
        cue, is_asked = state["cue"], state["time"] == self.delay
        reward = 1 - (action[:, 0] - (cue - 0.5)).abs() if self.continuous else action == cue
        is_over = is_asked & (random.uniform(cue.shape) < 0.5 if self.delay else True)
        return {"cue": cue, "time": state["time"] + 1}, reward * is_asked, is_over

    def observe(self, state):
        return (state["time"] == 0) * (1 + state["cue"])

    def mask(self, state):
        return None if self.continuous else torch.arange(3) < 2 + (state["time"] != self.delay)[:, None]


def teaching(subject):
    def teacher(obs):
        return np.float32([obs - 1.5 if obs else 0]) if subject.continuous else max(obs - 1, 0)

    return {"teacher": teacher} if subject.name == "bc" else {}


class EveryStep(canter.Callback):
    def on_step(self, training):
        pass

    def on_update(self, training, metrics):
        pass


def test_it_trains_and_is_evaluated(subject):
    run = subject.train(Cue(subject.continuous, 1), steps=96, eval_every_steps=96, eval_episodes=4, **teaching(subject))
    assert run.metrics["updates"].max() > 0
    assert set(run.episodes["length"]) == {2, 3}


@pytest.mark.long
def test_it_learns_the_answer(subject):
    env = Cue(subject.continuous, 0)
    run = subject.train(env, steps=4_000, compile="on", **teaching(subject))
    assert canter.evaluate(run.policy, env, episodes=20).mean > 0.8


@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.long(but_first=True)
def test_one_call_for_many_gives_the_bits_of_one_for_each(subject, memory, request):
    if memory and not (subject.has("memory", memory) and request.config.getoption("everything")):
        pytest.skip("only in the whole suite, and where memory applies")
    settings = {"steps": 640, "compile": "on", "memory": memory, "log_every_steps": 160, **teaching(subject)}
    together, singly = (
        subject.train(Cue(subject.continuous, 1), callbacks=each, **settings) for each in ([], [EveryStep()])
    )
    np.testing.assert_equal(final_state(together.path), final_state(singly.path))
    for table in ("episodes.csv", "metrics.csv"):
        assert (together.path / table).read_text() == (singly.path / table).read_text()
