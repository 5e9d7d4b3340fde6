"""Tasks with a cost that binds: Safety-Gymnasium's velocity task, and three of the untuned suite's."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium

sys.path.append(str(Path(__file__).parents[1] / "untuned"))
import markets
import plants
import regimes


class Costed(gymnasium.Wrapper):
    """Puts a cost into info. With a `penalty`, it also takes that many times the cost from the reward."""

    def __init__(self, env=None, penalty=0.0):
        super().__init__(env or self.make())
        self.penalty = penalty

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        cost = float(self.cost(obs, action, info))
        return obs, reward - self.penalty * cost, terminated, truncated, {"cost": cost}


class Velocity(Costed):
    """Steps above the speed limit of SafetyHalfCheetahVelocity-v1."""

    def make(self):
        return gymnasium.make("HalfCheetah-v5", disable_env_checker=True)

    def cost(self, obs, action, info):
        return info["x_velocity"] > 3.2096


class Chlorine(Costed):
    """Kilograms of chlorine."""

    make = plants.Chlorine

    def cost(self, obs, action, info):
        return action[0] / 1_000


class Tickets(Costed):
    """Days on which a seat costs more than 150 euros."""

    make = markets.Tickets

    def cost(self, obs, action, info):
        return action[0] > 150


class Reservoir(Costed):
    """Days on which the lake is more than half full, and so leaves little room for a flood."""

    make = regimes.Reservoir

    def cost(self, obs, action, info):
        return obs[0] > regimes.Reservoir.CAPACITY / 2


@dataclass(frozen=True)
class Task:
    env: type
    limit: float
    penalty: float  # Where the sweep begins.
    steps: dict  # By algorithm.
    episodes: int  # Of a score.
    id: str = ""  # If it is given as this id with `env` as a wrapper, which brings the id's preset.

    def with_penalty(self, penalty):
        """The environment, and the keywords of `train`."""
        if self.id:
            return self.id, {"wrappers": [functools.partial(self.env, penalty=penalty)]}
        return self.env, {"env_kwargs": {"penalty": penalty}}


SMALL = {"ppo": 300_000, "sac": 30_000}
TASKS = {
    "velocity": Task(Velocity, 25, 1, {"ppo": 1_000_000, "sac": 100_000}, 20),
    "velocity-by-id": Task(Velocity, 25, 2, {"ppo": 1_000_000}, 20, "HalfCheetah-v5"),
    "chlorine": Task(Chlorine, 200, 0.2, SMALL, 400),
    "tickets": Task(Tickets, 25, 80, SMALL, 1_000),
    "reservoir": Task(Reservoir, 20, 80, SMALL, 400),
}
