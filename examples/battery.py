"""Trades a battery on an electricity market, and compares the agent with a tuned rule on held-out prices.

The environment is left as an engineer would write it: a Dict observation in real units, actions that are
sometimes impossible, and weather that moves prices but is not observed.

    python examples/battery.py [STEPS]
"""

import functools
import itertools
import sys
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import canter

HOLD, BUY, SELL = range(3)
CAPACITY_KWH, POWER_KW, EFFICIENCY = 4000.0, 1000.0, 0.9
WEEK = 7 * 24


@functools.cache
def hourly_prices(seed, days=2000):
    """Euros per MWh. Windy spells are cheap and flat; still spells are dear, with a high evening peak."""
    generator = np.random.default_rng(seed)
    hour = np.arange(days * 24) % 24
    windy = np.cumsum(generator.random(len(hour)) < 1 / 72) % 2 == 1
    daily = np.exp(-(((hour - 19) / 2.5) ** 2)) + 0.4 * np.exp(-(((hour - 8) / 2) ** 2)) - 0.3 * (hour < 6)
    return np.where(windy, 60 + 5 * daily, 80 + 60 * daily) + generator.normal(0, 8, len(hour))


class Battery(gym.Env):
    """One week, hour by hour, starting empty. The reward is the hour's cash flow in euros."""

    observation_space = spaces.Dict(
        price=spaces.Box(-500, 3000, (), np.float64),
        charge_kwh=spaces.Box(0, CAPACITY_KWH, (), np.float64),
        hour=spaces.Discrete(24),
    )
    action_space = spaces.Discrete(3)

    def __init__(self, market_seed=0):
        self.prices = hourly_prices(market_seed)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.time = 24 * self.np_random.integers(len(self.prices) // 24 - 8)
        self.charge_kwh = 0.0
        return self.observe(), {}

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError(f"Action {action} is impossible at {self.charge_kwh} kWh.")
        euros = self.prices[self.time] * POWER_KW / 1000
        reward = (0.0, -euros, EFFICIENCY * euros)[action]
        self.charge_kwh += (0, POWER_KW, -POWER_KW)[action]
        self.time += 1
        return self.observe(), reward, False, self.time - self.start == WEEK, {}

    def action_masks(self):
        return [True, self.charge_kwh < CAPACITY_KWH, self.charge_kwh > 0]

    def observe(self):
        return {"price": self.prices[self.time], "charge_kwh": self.charge_kwh, "hour": self.time % 24}


class MovingAverageRule:
    """Buys below the average of the latest prices and sells above it, each by a margin."""

    def __init__(self, window, margin):
        self.prices, self.margin = deque(maxlen=window), margin

    def reset(self):
        self.prices.clear()

    def __call__(self, obs, mask):
        self.prices.append(obs["price"])
        ratio = obs["price"] * len(self.prices) / sum(self.prices)
        action = BUY if ratio < 1 - self.margin else SELL if ratio > 1 + self.margin else HOLD
        return action if mask[action] else HOLD


def tuned_rule():
    grid = itertools.product((6, 12, 24, 48, 96), (0.05, 0.1, 0.15, 0.2, 0.3))
    rules = (MovingAverageRule(window, margin) for window, margin in grid)
    return max(rules, key=lambda rule: canter.evaluate(rule, Battery, episodes=50).mean)


def main(steps="200k", seed=0):
    run = canter.train("ppo", Battery, memory="gru", steps=steps, seed=seed)
    rule = tuned_rule()
    held_out = functools.partial(Battery, market_seed=1)
    agent_result, rule_result = (canter.evaluate(policy, held_out, episodes=100) for policy in (run.policy, rule))
    print(f"Euros a week on held-out prices\n  agent  {agent_result}\n  rule   {rule_result}")
    print(f"  (the rule's window is {rule.prices.maxlen} hours and its margin {rule.margin:.0%})")
    print(f"The agent earns more in {(agent_result.returns > rule_result.returns).sum()} of the same 100 weeks.")


if __name__ == "__main__":
    main(*sys.argv[1:])
