"""Trains PPO on each shipped tensor environment, and scores the policy there and on the original. Prints Markdown.

python benchmarks/learning/in_tensors.py [--seeds 3] [--only NAME ...]

A score is of 100 episodes. It fails if, over all seeds' episodes, the original gives less by more than three
standard errors and 1%.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

import canter

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIC = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]


def tasks() -> dict[str, tuple]:
    """The environment in tensors, its original, and what is set beside the preset."""
    sys.path.insert(0, str(EXAMPLES))
    battery = runpy.run_path(str(EXAMPLES / "battery_in_tensors.py"))
    return {name: (f"tensor/{name}", name, {}) for name in CLASSIC} | {
        "Breakout-v1": ("tensor/Breakout-v1", "MinAtar/Breakout-v1", {"steps": "500k"}),
        "battery": (battery["Batteries"], battery["Battery"], {"steps": "300k", "memory": "gru"}),
    }


def main() -> int:
    parser, known, failed = argparse.ArgumentParser(description=__doc__), tasks(), False
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    arguments = parser.parse_args()
    print("| Task | Steps | In tensors | On the original |\n|---|---|---|---|")
    for name in arguments.only:
        (*envs, settings), returns = known[name], []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as out:
                run = canter.train("ppo", envs[0], seed=seed, out=out, progress=False, eval_every_steps=0, **settings)
                returns.append([canter.evaluate(run.policy, env, seed=seed).returns for env in envs])
        ours, theirs = np.swapaxes(returns, 0, 1)
        error = np.sqrt((ours.var(1) + theirs.var(1)).mean() / ours.size)
        failed |= (is_worse := theirs.mean() < ours.mean() - 3 * error - 0.01 * abs(ours.mean()))
        cells = (", ".join(f"{mean:,.1f}" for mean in each.mean(1)) for each in (ours, theirs))
        print(f"| {name} | {run.steps:,} | {' | '.join(cells)}{', **worse**' * bool(is_worse)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
