"""Measures the CPU time of a report over 100 runs and over 1,000, for each way in which a study can grow.

python benchmarks/statistics/report_time.py
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import canter

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from made_runs import make_member, noisy_episodes

SMALL = {"methods": 5, "envs": 2, "seeds": 10}
STEPS, EPISODES = 100_000, 1_000


def seconds(methods, envs, seeds):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for method, env, seed in itertools.product(range(methods), range(envs), range(seeds)):
            episodes, score = noisy_episodes(random, 100 + method, STEPS, EPISODES)
            grid = {"batch_size": 16 + method}
            make_member(folder, "ppo", score, env=f"Task-{env}", seed=seed, grid=grid, steps=STEPS, episodes=episodes)
        start = time.process_time()
        canter.report(folder)
        return time.process_time() - start


def main():
    seconds(2, 2, 2)  # Imports and fonts would flatter the ratio.
    small = seconds(**SMALL)
    print(f"100 runs: {small:.1f} s")
    ratios = []
    for name, count in SMALL.items():
        large = seconds(**SMALL | {name: 10 * count})
        ratios.append(large / small)
        print(f"1,000 runs, by ten times the {name}: {large:.1f} s, {ratios[-1]:.1f} times as long", flush=True)
    sys.exit(max(ratios) > 10)


if __name__ == "__main__":
    main()
