"""Observations such as timestamps, whose values float32 cannot tell apart."""

import functools

import gymnasium
import numpy as np
import pytest
import quick
from gymnasium import spaces
from outcomes import StopAt, assert_same_run

import canter

EPOCH = 1_700_000_000


class Clock(gymnasium.Env):
    """Pays for telling even seconds from odd ones."""

    action_space = spaces.Discrete(2)

    def __init__(self, start=EPOCH, dtype="float64"):
        self.start = start
        self.observation_space = spaces.Box(0, 2 * EPOCH, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.odd = int(self.np_random.integers(2))
        return np.array([self.start + self.odd], self.observation_space.dtype), {}

    def step(self, action):
        return np.array([self.start], self.observation_space.dtype), float(action == self.odd), True, False, {}


def choices(policy):
    return [int(policy(np.array([EPOCH + odd]))) for odd in (0, 1)]


def tells_apart(policy):
    return not np.array_equal(*(next(iter(policy.inspect([EPOCH + odd]).values())) for odd in (0, 1)))


@pytest.mark.long
def test_a_policy_learns_from_the_last_digit_and_keeps_it_when_loaded_exported_and_fine_tuned(tmp_path):
    run = quick.train(tmp_path / "run", Clock, steps=600, lr=0.01, compile="on")
    assert choices(run.policy) == choices(canter.load(run.path)) == [0, 1]
    assert canter.export(run.policy, tmp_path / "policy.onnx").dtypes["obs"] == "float64"
    with pytest.raises(canter.CanterError, match="too large for a float"):
        canter.export(run.policy, tmp_path / "policy.c")
    tuned = quick.train(tmp_path / "tuned", functools.partial(Clock, 0), init_from=run.path, steps=4)
    assert choices(tuned.policy) == [0, 1]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (functools.partial(Clock, dtype="int64"), {"memory": "gru", "frame_stack": 2}),
        ([Clock, Clock], {"curiosity": "icm"}),
        (lambda: gymnasium.vector.SyncVectorEnv([Clock, Clock]), {"eval_every_steps": 0}),
    ],
)
def test_other_kinds_of_run_keep_it_too(tmp_path, env, settings):
    assert tells_apart(quick.train(tmp_path, env, steps=64, **settings).policy)


def test_a_replay_keeps_it_across_a_resume(tmp_path):
    settings = {"steps": 80, "warmup_steps": 20, "hidden": (8,), "progress": False, "eval_every_steps": 0}
    canter.train("dqn", Clock, out=tmp_path / "broken", callbacks=[StopAt(50)], **settings)
    runs = [canter.train("dqn", Clock, out=tmp_path / name, **settings) for name in ("broken", "whole")]
    assert_same_run(*(run.path for run in runs))
    assert tells_apart(runs[0].policy)


def test_small_numbers_stay_in_float32(tmp_path):
    run = quick.train(tmp_path, functools.partial(Clock, 10**6), steps=32)
    assert run.agent.spaces.leaves[0].dtype == "float32"


def test_a_learner_goes_by_the_bounds(tmp_path):
    env, settings = Clock(), {"steps": 40, "warmup_steps": 20, "hidden": (8,), "progress": False}
    with canter.Learner("dqn", env.observation_space, env.action_space, out=tmp_path / "run", **settings) as learner:
        while not learner.finished:
            obs, reward, *ending, _ = env.step(learner.act(env.reset()[0]))
            learner.observe(reward, obs, *ending)
    assert tells_apart(learner.policy)
    unbounded = spaces.Box(0, np.inf, (1,), np.float64)
    with (
        canter.Learner("dqn", unbounded, env.action_space, out=tmp_path / "other", **settings) as learner,
        pytest.warns(canter.CanterWarning, match="finite bounds"),
    ):
        learner.act(env.reset()[0])
