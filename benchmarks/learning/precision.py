"""Trains the same seeds in float32 and in bfloat16, into results/precision.csv.

    python benchmarks/learning/precision.py [TASK ...]

A processor without bfloat16 emulates it, which says as much about learning but nothing about speed. The exit status is
1 if bfloat16's final return is lower by more than the 95% interval of the difference.

Each of five seeds is scored on 10 episodes. Only `pendulum` has been run, emulated on a Xeon (Skylake).
"""

import sys
import warnings
from pathlib import Path

import pandas as pd
from scipy import stats

import canter
from canter.accel.bfloat16 import is_native

SEEDS, EPISODES = 5, 10
PRECISIONS = ("float32", "bfloat16")
# Every network is large enough for its hidden layers to be rounded.
TASKS = {
    "pendulum": ("sac", "Pendulum-v1", {"steps": 6_000, "hidden": (256, 256), "batch_size": 64, "threads": 1}),
    "cheetah": ("sac", "HalfCheetah-v5", {"steps": 300_000, "hidden": (256, 256), "batch_size": 256}),
    "breakout": ("ppo", "BreakoutNoFrameskip-v4", {"steps": 1_000_000}),
}
RESULTS = Path(__file__).parent / "results" / "precision.csv"


def score(task, precision, seed):
    algorithm, env, settings = TASKS[task]
    settings = settings | {"precision": precision, "compile": "on", "eval_every_steps": 0, "progress": False}
    run = canter.train(algorithm, env, seed=seed, out=f"runs/precision/{task}-{precision}-{seed}", **settings)
    return {
        "task": task,
        "precision": precision,
        "seed": seed,
        "steps": settings["steps"],
        "emulated": precision == "bfloat16" and not is_native("cpu"),
        "training_return": round(run.episodes["return"].mean(), 1),
        "final_return": round(canter.evaluate(run.policy, env, episodes=EPISODES, seed=0).mean, 1),
    }


def is_no_worse(results):
    """Prints how the same seeds differ."""
    for measure in ("training_return", "final_return"):
        plain, rounded = (results.loc[results["precision"] == each, measure].to_numpy() for each in PRECISIONS)
        low, high = stats.ttest_rel(rounded, plain).confidence_interval()
        print(f"  {measure}: {plain.mean():.1f} and {rounded.mean():.1f}; the difference is {low:+.1f} to {high:+.1f}")
    return high >= 0


def main(tasks):
    if unknown := set(tasks) - set(TASKS):
        sys.exit(f"There is no task {unknown.pop()!r}. Choose from {', '.join(TASKS)}.")
    warnings.filterwarnings("ignore", ".*is emulated")
    verdicts = []
    for task in tasks:
        results = pd.DataFrame(score(task, precision, seed) for seed in range(SEEDS) for precision in PRECISIONS)
        others = pd.read_csv(RESULTS).query("task != @task") if RESULTS.exists() else None
        pd.concat([others, results]).to_csv(RESULTS, index=False)
        print(f"{task}, in {' and '.join(PRECISIONS)}:")
        verdicts.append(is_no_worse(results))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["pendulum"]))
