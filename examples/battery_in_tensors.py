"""The battery of battery.py, written in tensors, so that acting, stepping and storing compile into one loop.

The policy is trained on this one, and then scored on the original.

    python examples/battery_in_tensors.py [STEPS]
"""

import functools
import sys

import torch
from battery import BUY, CAPACITY_KWH, EFFICIENCY, POWER_KW, SELL, WEEK, Battery, hourly_prices

import canter


class Batteries(canter.TensorEnv):
    observation_space, action_space, max_episode_steps = Battery.observation_space, Battery.action_space, WEEK

    def __init__(self, market_seed=0):
        self.prices = torch.tensor(hourly_prices(market_seed))

    def reset(self, count, random):
        day = (random.uniform((count,)) * (len(self.prices) // 24 - 8)).long()
        return {"time": 24 * day, "charge_kwh": torch.zeros(count)}

    def step(self, state, action, random):
        euros = self.prices[state["time"]] * POWER_KW / 1000
        buys, sells = (action == BUY).float(), (action == SELL).float()
        following = {"time": state["time"] + 1, "charge_kwh": state["charge_kwh"] + POWER_KW * (buys - sells)}
        return following, euros * (EFFICIENCY * sells.double() - buys), False

    def mask(self, state):
        charge = state["charge_kwh"]
        return torch.stack([charge >= 0, charge < CAPACITY_KWH, charge > 0], -1)

    def observe(self, state):
        return {"price": self.prices[state["time"]], "charge_kwh": state["charge_kwh"], "hour": state["time"] % 24}


def main(steps="1M", seed=0):
    run = canter.train("ppo", Batteries, memory="gru", steps=steps, seed=seed)
    held_out = functools.partial(Battery, market_seed=1)
    print(f"Euros a week on the original, with held-out prices: {canter.evaluate(run.policy, held_out)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
