"""A small plant's log, and runs on data that take a fraction of a second."""

import numpy as np
import pandas as pd

import canter

COLUMNS = {"obs": ["temperature", "price"], "action": "power", "reward": "profit", "episode": "day", "time": "when"}
QUIET = {"progress": False, "eval_every_steps": 0, "compile": "off", "hidden": (8,), "batch_size": 16}


def table(days=6, hours=5):
    generator, count = np.random.default_rng(0), days * hours
    day, hour = np.divmod(np.arange(count), hours)
    numbers = {name: generator.uniform(0, 5, count).round(2) for name in ("temperature", "price", "power", "profit")}
    when = pd.Timestamp("2024-03-10") + pd.to_timedelta(24 * day + hour, "h")
    return pd.DataFrame({"day": day, "when": when, "mode": generator.choice(["eco", "boost"], count), **numbers})


def train(data, algorithm="iql", updates=3, **settings):
    return canter.train(algorithm, data=data, updates=updates, **QUIET | settings)
