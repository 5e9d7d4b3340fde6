"""Earns the most from a power plant that may emit 60 kg of nitrogen oxides a day, on average.

python examples/capped_plant.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import canter

CAP = 60  # Kilograms a day.


class Plant(gym.Env):
    """One day, hour by hour. Power earns its price less the fuel, and emissions grow with the square of the load."""

    observation_space = gym.spaces.Box(0, 300, (2,))  # The price in euros for a MWh, and the hour.
    action_space = gym.spaces.Box(0, 10, (1,))  # MW.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        hours = np.arange(25)
        self.prices = (75 - 30 * np.cos(2 * np.pi * hours / 24)) * self.np_random.lognormal(0, 0.15, 25)
        self.hour = 0
        return self.observe(), {}

    def step(self, action):
        load, margin = float(action[0]), self.prices[self.hour] - 40
        self.hour += 1
        return self.observe(), load * margin, self.hour == 24, False, {"cost": 0.1 * load**2}

    def observe(self):
        return np.float32([self.prices[self.hour], self.hour])


def steady(obs):
    """The one load that just meets the cap."""
    return [5.0]


if __name__ == "__main__":
    run = canter.train("ppo", Plant, cost_limit=CAP, steps=sys.argv[1] if sys.argv[1:] else "200k")
    scores = {
        name: canter.evaluate(policy, Plant, cost_limit=CAP)
        for name, policy in {"agent": run.policy, "steady load": steady}.items()
    }
    for name, score in scores.items():
        print(f"{name}: {score.mean:,.0f} euros and {score.costs['cost']:.1f} kg a day")
