"""Sets every estimator beside the true values of three policies, from logged data of a noisier one.

    python benchmarks/offline/run.py [--only ENV] [--work FOLDER]

Writes results.csv beside this file, and prints its table. Runs and datasets are kept in `--work`, and used again.
The exit status is 1 if fitted Q evaluation ranks the policies wrongly on any seed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd

import canter
from canter.accel import Accelerator
from canter.core.seeds import derive_seed
from canter.offline.estimation import METHODS

RESULTS = Path(__file__).with_name("results.csv")
GAMMA, EPSILON, SEEDS = 0.99, 0.5, 3
HORIZON = 700  # gamma to this power is below 0.001.
# The policies are one run's, after these many steps. The last one is logged, sampling and with random actions.
TASKS = {
    "CartPole-v1": {"algorithm": "ppo", "steps": (2_000, 5_000, 12_000), "episodes": 400, "asked": ("return",)},
    "Pendulum-v1": {"algorithm": "sac", "steps": (2_000, 3_000, 8_000), "episodes": 200, "asked": ("return", "rate")},
}


def prepare(env, work, seed=0):
    """The policies by step, and the dataset's folder."""
    task, folder = TASKS[env], work / f"{env}-{seed}"
    settings = {"keep_policy_every_steps": 1_000, "eval_every_steps": 0, "progress": False, "threads": 1}
    canter.train(task["algorithm"], env, steps=task["steps"][-1], seed=seed, out=folder / "run", **settings)
    files = {step: folder / "run" / f"policy-{step}.safetensors" for step in task["steps"]}
    if not (folder / "data").exists():
        behaviour = canter.load(files[task["steps"][-1]], sample=True)
        with Accelerator():
            canter.offline.collect(behaviour, env, folder / "data", episodes=task["episodes"], epsilon=EPSILON)
    return {step: canter.load(file) for step, file in files.items()}, folder / "data"


def truth(policy, env, episodes):
    """By playing from the logged starts, with no time limit. The rate is that of the last 500 steps."""
    envs = [gymnasium.make(env).unwrapped for _ in range(episodes)]
    obs = {number: each.reset(seed=derive_seed(0, "evaluation", number))[0] for number, each in enumerate(envs)}
    rewards = np.zeros((HORIZON, episodes))
    for step in range(HORIZON):
        for number, action in zip(list(obs), policy.batch(list(obs.values())) if obs else (), strict=True):
            obs[number], rewards[step, number], terminated, _, _ = envs[number].step(action)
            if terminated:
                del obs[number]
    return {"return": (GAMMA ** np.arange(HORIZON) @ rewards).mean(), "rate": rewards[-500:].mean()}


def measure(env, work):
    policies, data = prepare(env, work)
    for step, policy in policies.items():
        true = truth(policy, env, TASKS[env]["episodes"])
        for asked in TASKS[env]["asked"]:
            for method in (name for name, kind in METHODS.items() if asked in kind.answers):
                began, question = time.process_time(), {"rate": True} if asked == "rate" else {"gamma": GAMMA}
                result = canter.offline.estimate(policy, data, methods=method, seeds=SEEDS, **question)
                row = {"env": env, "asked": asked, "method": method, "steps": step, "transitions": result.transitions}
                row |= {"true": true[asked]} | {f"seed{seed}": each for seed, each in enumerate(result.values[method])}
                yield row | {"seconds": round((time.process_time() - began) / SEEDS)}


def report(results):
    """Prints the table, and says whether fitted Q evaluation ranked the policies rightly on every seed."""
    all_met = True
    for (env, asked), task in results.groupby(["env", "asked"], sort=False):
        true = task.groupby("steps")["true"].first()
        print(f"\n| {env}, {asked} | {' | '.join(f'{step:,} steps' for step in true.index)} | Mean error | Ranked |")
        print(f"|---|---|---|---|---|---|\n| Monte Carlo | {' | '.join(f'{each:.3g}' for each in true)} | | |")
        for method, rows in task.groupby("method", sort=False):
            seeds = rows.set_index("steps").filter(like="seed")
            cells = [f"{row.mean():.3g} ± {row.std():.2g}" + "*" * row.isna().sum() for _, row in seeds.iterrows()]
            ranked = sum(seeds[seed].rank().equals(true.rank()) for seed in seeds)
            error = seeds.sub(true, axis=0).abs().mean(axis=None)
            print(f"| `{method}` | {' | '.join(cells)} | {error:.3g} | {ranked} of {SEEDS} |")
            all_met &= method != "fqe" or ranked == SEEDS
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=TASKS, help="measure one environment, and keep the other's results")
    parser.add_argument("--work", type=Path, help="a folder for the runs and datasets")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for env in [arguments.only] if arguments.only else TASKS:
            fresh = pd.DataFrame(measure(env, arguments.work or Path(scratch)))
            others = [pd.read_csv(RESULTS).query("env != @env")] if RESULTS.exists() else []
            pd.concat([*others, fresh]).sort_values("env", kind="stable").round(4).to_csv(RESULTS, index=False)
    return 0 if report(pd.read_csv(RESULTS)) else 1


if __name__ == "__main__":
    sys.exit(main())
