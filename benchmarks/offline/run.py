"""Sets every estimator beside the true values of three policies, from logged data of a noisier one.

    python benchmarks/offline/run.py [--again] [--work FOLDER]

Each result is added to results.csv as it comes, and those that are there are skipped. Then the table is printed.
The exit status is 1 if fitted Q evaluation ranks the policies wrongly on any seed.

Estimators have their default settings and three seeds. The error is the mean absolute one of all nine fits, against
Monte Carlo. The defaults and the logged behaviour were chosen on another training seed of these tasks. A behaviour that
covers less, such as a middling policy with `epsilon=0.3`, can make fitted Q evaluation rank wrongly too.
"""

import argparse
import functools
import itertools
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


@functools.cache
def prepare(env, work):
    """The policies by step, and the dataset's folder."""
    task, folder = TASKS[env], work / env
    settings = {"keep_policy_every_steps": 1_000, "eval_every_steps": 0, "progress": False, "threads": 1}
    canter.train(task["algorithm"], env, steps=task["steps"][-1], out=folder / "run", **settings)
    files = {step: folder / "run" / f"policy-{step}.safetensors" for step in task["steps"]}
    if not (folder / "data").exists():
        behaviour = canter.load(files[task["steps"][-1]], sample=True)
        with Accelerator():
            canter.offline.collect(behaviour, env, folder / "data", episodes=task["episodes"], epsilon=EPSILON)
    return {step: canter.load(file) for step, file in files.items()}, folder / "data"


@functools.cache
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


def cases():
    for asked, (method, kind), (env, task) in itertools.product(("return", "rate"), METHODS.items(), TASKS.items()):
        if asked in kind.answers and asked in task["asked"]:
            yield from ({"env": env, "asked": asked, "method": method, "steps": steps} for steps in task["steps"])


def measure(work, env, asked, method, steps):
    policies, data = prepare(env, work)
    true, began = truth(policies[steps], env, TASKS[env]["episodes"])[asked], time.process_time()
    question = {"rate": True} if asked == "rate" else {"gamma": GAMMA}
    result = canter.offline.estimate(policies[steps], data, methods=method, seeds=SEEDS, **question)
    row = {"transitions": result.transitions, "true": true, "seconds": (time.process_time() - began) / SEEDS}
    return row | {f"seed{seed}": each for seed, each in enumerate(result.values[method])}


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
    parser.add_argument("--again", action="store_true", help="replace the results that are there")
    parser.add_argument("--work", type=Path, help="a folder in which runs and datasets are kept for next time")
    arguments = parser.parse_args()
    rows = pd.read_csv(RESULTS).to_dict("records") if RESULTS.exists() and not arguments.again else []
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases():
            if not any(case.items() <= row.items() for row in rows):
                rows.append(case | measure(arguments.work or Path(scratch), **case))
                pd.DataFrame(rows).round(3).to_csv(RESULTS, index=False)
    return 0 if report(pd.read_csv(RESULTS)) else 1


if __name__ == "__main__":
    sys.exit(main())
