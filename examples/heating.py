"""A hall with a heater, and its thermostat. Run, it writes heating.csv: that thermostat, often overridden."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd


class Hall(gym.Env):
    """One day, hour by hour. The reward is minus the cost of the power and of being far from 20 degrees."""

    observation_space = gym.spaces.Box(-50, 500, (3,), np.float64)  # Inside, outside, and the price in cents.
    action_space = gym.spaces.Box(0, 12, (1,))  # kW.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.inside, self.weather = 0, self.np_random.uniform(17, 22), self.np_random.uniform(-5, 10)
        return self.observe(), {}

    def step(self, action):
        _, outside, price = self.observe()
        self.inside += 0.3 * action[0] - 0.08 * (self.inside - outside) + self.np_random.normal(0, 0.1)
        self.hour += 1
        return self.observe(), -action[0] * price / 100 - 0.2 * (self.inside - 20) ** 2, False, self.hour == 24, {}

    def observe(self):
        day = np.sin(2 * np.pi * (self.hour - 9) / 24)
        return np.array([self.inside, self.weather + 3 * day, 25 + 15 * day])


def thermostat(obs):
    return np.clip(3 + 4 * (21 - obs[:1]), 0, 12)


def write_log(path, days=60):
    hall, generator, rows = Hall(), np.random.default_rng(0), []
    for day in pd.date_range("2026-01-01", periods=days):
        obs, _ = hall.reset(seed=day.day_of_year)
        for time in pd.date_range(day, periods=24, freq="h"):
            is_manual = generator.random() < 0.25
            power = generator.uniform(0, 12) if is_manual else thermostat(obs)[0]
            next_obs, profit, *_ = hall.step([power])
            rows.append((day.date(), time, *obs, power, profit))
            obs = next_obs
    names = ["day", "time", "inside", "outside", "price", "power", "profit"]
    pd.DataFrame(rows, columns=names).to_csv(path, index=False, float_format="%.2f")


if __name__ == "__main__":
    write_log(Path(__file__).with_name("heating.csv"))
