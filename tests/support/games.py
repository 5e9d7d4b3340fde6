"""Small PettingZoo environments that raise on any action which they did not ask for."""

from unittest import mock

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import canter

QUIET = {"preset": "none", "compile": "off", "progress": False, "eval_every_steps": 0, "hidden": (8,), "threads": 1}
ON_POLICY = {"num_envs": 2, "rollout_steps": 4, "epochs": 1, "batch_size": 16}
OFF_POLICY = {"num_envs": 2, "warmup_steps": 20, "update_every_steps": 8, "batch_size": 16, "replay_capacity": 500}


def train(algorithm, env, steps=120, **settings):
    name = algorithm if isinstance(algorithm, str) else algorithm.__mro__[1].__name__.lower()
    usual = QUIET | (ON_POLICY if name == "ppo" else OFF_POLICY)
    with mock.patch("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch()):
        return canter.train(algorithm, env, steps=steps, **usual | settings)


class Scripted(ParallelEnv):
    """Each frame has a word and a reward for those who are there. An agent observes the frame's number and its own."""

    def __init__(self, frames, agents=None):
        self.frames = frames
        self.possible_agents = agents or list(dict.fromkeys(agent for frame in frames for agent in frame))
        self.obs = {agent: np.zeros(2, np.float32) for agent in self.possible_agents}  # Refilled at every step.

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time = 0
        obs, _, _, _, infos = self._frame()
        return obs, infos

    def step(self, actions):
        assert actions.keys() == {agent for agent, (word, _) in self.frames[self.time].items() if word == "acts"}
        self.time += 1
        return self._frame()

    def _frame(self):
        frame = self.frames[self.time]
        self.agents = [agent for agent, (word, _) in frame.items() if word in ("acts", "waits")]
        for agent in frame:
            self.obs[agent][:] = self.time, self.possible_agents.index(agent)
        columns = (
            lambda agent, word, reward: self.obs[agent],
            lambda agent, word, reward: reward,
            lambda agent, word, reward: word in ("wins", "loses", "both"),
            lambda agent, word, reward: word in ("is cut", "both"),
            lambda agent, word, reward: (
                {"action_required": word == "acts"} | ({"is_success": 1} if word == "wins" else {})
            ),
        )
        return tuple({agent: column(agent, *frame[agent]) for agent in frame} for column in columns)


class Crowd(ParallelEnv):
    """Two ants and a bee come late, wait and leave at random. Each is paid for repeating the cue that it last saw.

    A continuous action repeats it as -0.5 or 0.5, and earns at most 0.75 without looking.
    """

    metadata = {"render_fps": 5}  # noqa: RUF012
    possible_agents = ("ant_0", "ant_1", "bee")
    state_space = spaces.Box(0, 20, (3,))

    def __init__(self, continuous=False, length=9, render_mode=None):
        self.continuous, self.length, self.render_mode = continuous, length, render_mode

    def observation_space(self, agent):
        cue = spaces.Discrete(2, start=5)
        return spaces.Dict(cue=cue, noise=spaces.Box(0, 1, (2,))) if agent == "bee" else cue

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self.continuous else spaces.Discrete(3 + (agent == "bee"))

    def state(self):
        return np.array([self.time, len(self.agents), self.total % 7], np.float32)

    def render(self):
        return np.full((400, 400, 3), self.time, np.uint8)

    def set_length(self, length):
        self.length = length

    def reset(self, seed=None, options=None):
        self.random, self.time, self.total, self.agents = np.random.default_rng(seed), 0, 0, ["ant_0"]
        self.arrivals = {"ant_1": self.random.integers(1, 3), "bee": self.random.integers(1, 4)}
        return self._tell(self.agents)

    def step(self, actions):
        assert actions.keys() == self.asked
        self.time += 1
        present = self.agents + [agent for agent, time in self.arrivals.items() if time == self.time]
        rewards = {agent: self._pay(agent, actions[agent]) if agent in actions else 0.0 for agent in present}
        self.total += sum(rewards.values())
        terminated = {agent: self.time > 3 and self.random.random() < 0.15 for agent in present}
        truncated = dict.fromkeys(present, self.time >= self.length)
        self.agents = [agent for agent in present if not (terminated[agent] or truncated[agent])]
        obs, infos = self._tell(present)
        return obs, rewards, terminated, truncated, infos

    def _pay(self, agent, action):
        assert self.action_space(agent).contains(action)
        assert self.continuous or self.masks[agent][action]
        miss = action[0] + 0.5 - self.cues[agent] if self.continuous else action != self.cues[agent]
        return 1 - float(miss) ** 2

    def _tell(self, present):
        self.cues = {agent: int(self.random.integers(2)) for agent in present}
        self.asked = {agent for agent in self.agents if self.random.random() < 0.7}
        self.masks = {agent: np.ones(3 + (agent == "bee"), np.int8) for agent in present}
        obs = {agent: cue + 5 for agent, cue in self.cues.items()}
        if "bee" in obs:
            obs["bee"] = {"cue": obs["bee"], "noise": self.random.random(2, np.float32)}
        infos = {agent: {"action_required": agent in self.asked} for agent in present}
        for agent in () if self.continuous else present:
            self.masks[agent][2] = self.random.integers(2)
            infos[agent]["action_mask"] = self.masks[agent] * (agent in self.asked)
        return obs, infos


class Together(ParallelEnv):
    """Gymnasium environments side by side, one for each agent."""

    def __init__(self, envs):
        self.envs, self.possible_agents = envs, list(envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self._by_agent({agent: env.reset(seed=seed) for agent, env in self.envs.items()})

    def step(self, actions):
        results = self._by_agent({agent: self.envs[agent].step(actions[agent]) for agent in self.agents})
        self.agents = [agent for agent in self.agents if not (results[2][agent] or results[3][agent])]
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(results, column, strict=True)) for column in zip(*results.values(), strict=True))
