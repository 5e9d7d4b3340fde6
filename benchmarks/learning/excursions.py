"""Do the off-policy actor-critics improve on their first policy? Keeps the scores in results/excursions.csv.

    python benchmarks/learning/excursions.py [NAME ...] [--out FOLDER]

Each learns Reacher from random behaviour on three seeds. Its first and its final policy then sample with one deviation,
the first's, so that shrinking the noise earns nothing. They meet the same excursions and the same noise, and each seed
has its own. The exit status is 1 unless every gain's 95% interval, over the seeds, lies above zero.
Gains are small, since that noise alone costs most of the score and leaves little control.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import canter
from canter.accel import Accelerator
from canter.agents.building import build_agent
from canter.analysis.intervals import mean_interval
from canter.envs.objectives import Excursions

RESULTS = Path(__file__).resolve().parent / "results" / "excursions.csv"
NAMES = ("off-pac", "emphatic-ac", "geoff-pac", "cof-pac")
EPISODES = 1_000
LONGEST = 49  # Every episode has 50 steps, so up to 999 random ones lead to the same distribution of starts.
SCORED = {}


def score(agent, codec, seed):
    """The four start from the same actor, which is scored once."""
    key = (seed, *(weight.numpy().tobytes() for weight in agent.actor.state_dict().values()))
    if key not in SCORED:
        with Accelerator(), Excursions("Reacher-v5", longest=LONGEST) as env:
            policy = canter.Policy(agent, codec, sample=True)
            SCORED[key] = canter.evaluate(policy, env, episodes=EPISODES, seed=seed).mean
    return SCORED[key]


def scores(name, seed, out):
    quiet = {"eval_every_steps": 0, "progress": False, "threads": 1}
    run = canter.train(name, "Reacher-v5", seed=seed, out=out / name / f"seed-{seed}", **quiet)
    final, codec = run.policy.agent, run.policy.codec
    first = build_agent(type(final), final.spaces, final.given_settings, seed)
    final.actor.log_std.data.copy_(first.actor.log_std)
    row = {"algorithm": name, "seed": seed, "steps": run.steps}
    print(row := row | {"first": score(first, codec, seed), "final": score(final, codec, seed)}, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--out", type=Path, default=Path("runs/excursions"))
    arguments = parser.parse_args()
    for name in arguments.names:
        fresh = pd.DataFrame([scores(name, seed, arguments.out) for seed in range(3)])
        pd.concat([pd.read_csv(RESULTS).query("algorithm != @name"), fresh]).round(3).to_csv(RESULTS, index=False)

    all_gain = True
    for name, rows in pd.read_csv(RESULTS).groupby("algorithm", sort=False):
        low, high = mean_interval((rows["final"] - rows["first"]).to_numpy())
        first, final = rows[["first", "final"]].mean()
        print(f"{name}: from {first:.2f} to {final:.2f}; the gain is {low:.2f} to {high:.2f}")
        all_gain &= low > 0
    return 0 if all_gain else 1


if __name__ == "__main__":
    sys.exit(main())
