"""Runs that go on after chunks of their experience were damaged."""

import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from outcomes import StopAt, final_state
from pettingzoo import ParallelEnv

import canter

SETTINGS = {"steps": 400, "hidden": (8,), "batch_size": 16, "preset": "none", "compile": "off", "progress": False}
SETTINGS |= {"eval_every_steps": 0, "checkpoint_every_steps": 45, "out": "run", "normalize_obs": True}
REPLAY = {"warmup_steps": 20, "update_every_steps": 8, "num_envs": 2}
ROLLOUT = {"rollout_steps": 32, "num_envs": 2}


class Clock(gymnasium.Env):
    """Shows a name for its episode and the time, and neither is ever near 0."""

    observation_space, action_space = Box(0, 2000, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.integers(1000, 2000), 1000])
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.float32([0, 1])
        return self.obs, 1.0, bool(self.obs[1] == 1013), False, {}


class Clocks(ParallelEnv):
    possible_agents, metadata = ("a", "b"), {}

    def observation_space(self, agent):
        return Clock.observation_space

    def action_space(self, agent):
        return Clock.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.clocks = {agent: Clock() for agent in self.agents}
        obs = {agent: self.clocks[agent].reset(seed=(seed or 0) + k)[0] for k, agent in enumerate(self.agents)}
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        results = zip(*(clock.step(0) for clock in self.clocks.values()), strict=True)
        obs, reward, terminated, truncated, info = (dict(zip(self.clocks, each, strict=True)) for each in results)
        self.agents = [agent for agent in self.agents if not terminated[agent]]
        return obs, reward, terminated, truncated, info


def checking(base, checked):
    class Checking(base):
        def learn(self, experience):
            batch = experience.rollout.batch if base is canter.agents.PPO else self.sample(experience)
            obs, next_obs = (each.leaves["obs"][batch.weight > 0] for each in (batch.obs, batch.next_obs))
            assert (obs >= 1000).all()
            assert (obs[..., 0] == next_obs[..., 0]).all()
            assert ((obs[..., 1].diff() == 1) | (obs[:, 1:, 1] == 1000)).all()
            assert (next_obs[:, -1, 1] - obs[:, -1, 1] == batch.reward[batch.weight > 0]).all()
            checked.append(experience.step)
            yield {"priority": batch.reward} if getattr(self.settings, "priority_exponent", 0) else {}

    return Checking


@pytest.mark.parametrize(
    ("base", "env", "settings", "which"),
    [
        ("DQN", Clock, REPLAY, "all"),
        ("DQN", Clock, REPLAY | {"n_step": 3, "frame_stack": 3, "priority_exponent": 0.5}, "middle"),
        ("DQN", Clock, REPLAY | {"asynchronous": True, "frame_stack": 2}, "newest"),
        ("DQN", Clocks, REPLAY | {"n_step": 2}, "newest"),
        ("PPO", Clock, ROLLOUT | {"frame_stack": 2}, "newest"),
        ("PPO", Clock, ROLLOUT | {"asynchronous": True}, "all"),
        ("PPO", Clocks, ROLLOUT | {"rollout_steps": 16}, "middle"),
    ],
)
@pytest.mark.long(but_first=True)
def test_the_run_goes_on_and_learns_only_from_what_happened(base, env, settings, which):
    checked = []
    agent = checking(getattr(canter.agents, base), checked)
    settings = SETTINGS | settings | {"gamma": 1.0, "normalize_reward": False}
    canter.train(agent, env, callbacks=[StopAt(170)], **settings)
    chunks = sorted(Path("run/checkpoints").glob("rows-*"))
    for chunk in {"all": chunks, "newest": chunks[-1:], "middle": chunks[-2:-1]}[which]:
        chunk.write_bytes(chunk.read_bytes()[:-1])
    checked.clear()
    with pytest.warns(canter.CanterWarning, match=r"not exact: \d+ of the \d+ rows"):
        canter.train(agent, env, callbacks=[StopAt(180)], **settings)
    with warnings.catch_warnings(action="error", category=canter.CanterWarning):
        assert canter.train(agent, env, **settings).steps == 400
    assert min(checked) > 64
    assert max(checked) > 350
    assert (final_state("run")["obs_statistics.moments.0.mean"] >= 1000).all()
