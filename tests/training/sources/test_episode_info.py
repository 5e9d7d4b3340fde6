"""`on_episode` gets the whole info of an episode's last step."""

import threading

import gymnasium
import numpy as np
import pytest
import quick
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import canter


class Talkative(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.path, self.lock = np.zeros(3), threading.Lock()

    def reset(self, *, seed=None, options=None):
        self.path[:], self.time = 0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.path[self.time - 1] = self.time
        info = {"why": "tired", "trip": {"path": self.path, "time": self.time}, "fuel": 2, "lock": self.lock}
        return np.zeros(1, np.float32), 0.0, self.time == 3, False, info


class Pair(ParallelEnv):
    possible_agents, metadata = ("a", "b"), {}

    def observation_space(self, agent):
        return Talkative.observation_space

    def action_space(self, agent):
        return Talkative.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.own = list(self.possible_agents), Talkative()
        return dict.fromkeys(self.agents, self.own.reset()[0]), {}

    def step(self, actions):
        results = self.own.step(0)
        self.agents = [] if results[2] else self.agents
        return tuple(dict.fromkeys(actions, each) for each in results)


class Keep(canter.Callback):
    def __init__(self):
        self.infos = []

    def on_episode(self, training, episode):
        self.infos.append(episode.info)


def assert_whole(infos, count):
    assert [(info["why"], info["trip"]["path"].tolist(), "lock" in info) for info in infos] == [
        ("tired", [1, 2, 3], True)
    ] * count


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"env_workers": 1},
        {"env": lambda: SyncVectorEnv([Talkative] * 2)},
        {"env": lambda: SyncVectorEnv([Talkative] * 2, autoreset_mode=AutoresetMode.SAME_STEP)},
    ],
)
@pytest.mark.long(but_first=True)
def test_it_is_a_copy_of_everything_and_only_the_numbers_are_logged(given, tmp_path):
    run = quick.train(tmp_path, **{"env": Talkative} | given, steps=14, callbacks=[keep := Keep()], log_info=("fuel",))
    assert_whole(keep.infos, 4)
    assert [name for name in run.metrics if name.startswith("info/")] == ["info/fuel"]


def test_a_team_has_each_agents(tmp_path):
    quick.train(tmp_path, Pair, steps=6, callbacks=[keep := Keep()], log_info=("fuel",))
    assert_whole([info[agent] for info in keep.infos for agent in "ab"], 4)
    assert keep.infos[0]["fuel"] == 2


def test_an_episode_that_a_curriculum_cuts_has_it_too(tmp_path):
    quick.train(tmp_path, [Talkative, Talkative], steps=16, callbacks=[keep := Keep()])
    assert [info["trip"]["time"] for info in keep.infos] == [3, 3, 1, 1, 3, 3]


def test_it_waits_with_a_late_reward_through_a_resume(tmp_path):
    settings = {
        "late_reward": lambda episode: episode.reward,
        "reward_workers": 0,
        "eval_every_steps": 0,
        "progress": False,
    }
    canter.train(
        "dqn", Talkative, steps=12, out=tmp_path, callbacks=[Keep(), quick.At(7, lambda run: run.stop())], **settings
    )
    canter.train("dqn", Talkative, steps=12, out=tmp_path, callbacks=[keep := Keep()], **settings)
    assert_whole(keep.infos, 4)


def test_a_learner_has_it(tmp_path):
    env, settings = Talkative(), quick.SETTINGS | {"num_envs": 1, "callbacks": [keep := Keep()]}
    with canter.Learner("ppo", env.observation_space, env.action_space, out=tmp_path, **settings) as learner:
        obs, _ = env.reset()
        for _ in range(3):
            obs, reward, *rest = env.step(learner.act(obs))
            learner.observe(reward, obs, *rest)
        env.reset()
    assert_whole(keep.infos, 1)
