"""Do the off-policy actor-critics improve on their first policy? Keeps the scores in results/excursions.csv.

    python benchmarks/learning/excursions.py [FOLDER]

Each learns Reacher from random behaviour on three seeds. Its first and its final policy then sample with one deviation,
the first's, so that shrinking the noise earns nothing. The exit status is 1 unless every gain's 95% interval, over the
seeds, lies above zero.
"""

import sys
from pathlib import Path

import pandas as pd

import canter
from canter.accel import Accelerator
from canter.agents.building import build_agent
from canter.analysis.intervals import mean_interval
from canter.envs.objectives import Excursions

RESULTS = Path(__file__).resolve().parent / "results" / "excursions.csv"
STEPS, EPISODES = 50_000, 50


def scores(name, seed, out):
    run = canter.train(
        name, "Reacher-v5", seed=seed, steps=STEPS, eval_every_steps=0, out=Path(out, name, f"seed-{seed}")
    )
    final = run.policy.agent
    first = build_agent(type(final), final.spaces, final.given_settings, seed)
    final.actor.log_std.data.copy_(first.actor.log_std)
    row = {"algorithm": name, "seed": seed, "steps": run.steps}
    for label, agent in (("first", first), ("final", final)):
        with Accelerator(), Excursions("Reacher-v5") as env:
            row[label] = canter.evaluate(
                canter.Policy(agent, run.policy.codec, sample=True), env, episodes=EPISODES
            ).mean
    return row


def main(out="runs/excursions"):
    names = ("off-pac", "emphatic-ac", "geoff-pac", "cof-pac")
    table = pd.DataFrame([scores(name, seed, out) for name in names for seed in range(3)])
    table.round(2).to_csv(RESULTS, index=False)
    all_gain = True
    for name, rows in table.groupby("algorithm", sort=False):
        low, high = mean_interval((rows["final"] - rows["first"]).to_numpy())
        first, final = rows[["first", "final"]].mean()
        print(f"{name}: from {first:.1f} to {final:.1f}; the gain is {low:.2f} to {high:.2f}")
        all_gain &= low > 0
    return 0 if all_gain else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
