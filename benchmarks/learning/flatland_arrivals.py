"""Trains PPO's preset on Flatland on three seeds, and keeps the share of trains that arrive in results/flatland.csv.

    .venv-flatland/bin/python benchmarks/learning/flatland_arrivals.py [FOLDER]

`make test-flatland` makes that environment. Every policy drives five trains on the same 200 maps of 30 x 30, which
training never saw. The exit status is 1 unless the 95% interval over the seeds lies above both fixed policies.
"""

import functools
import sys
from pathlib import Path

import pandas as pd

import canter
from canter.analysis.intervals import mean_interval
from canter.envs.families.flatland import Flatland

RESULTS = Path(__file__).resolve().parent / "results" / "flatland.csv"
MAPS = 200


def main(out="runs/flatland"):
    env = Flatland(trains=5, width=30, height=30)

    def shortest_path(train, obs):
        return env.shortest_path_action(train)

    def scored(name, policy, seed=None):
        row = {"policy": name, "seed": seed, "arrived": canter.evaluate(policy, env, episodes=MAPS).success_rate}
        print(row, flush=True)
        return row

    rows = []
    for seed in range(3):
        run = canter.train("ppo", "Flatland-v0", seed=seed, out=Path(out, f"seed-{seed}"), eval_every_steps=0)
        rows.append(scored("ppo", run.policy, seed))
    rules = {train: functools.partial(shortest_path, train) for train in env.possible_agents}
    fixed = [scored("shortest path", rules), scored("random", "random")]
    pd.DataFrame(rows + fixed).astype({"seed": "Int64"}).round(3).to_csv(RESULTS, index=False)
    low, high = mean_interval([row["arrived"] for row in rows])
    print(f"PPO's interval is {low:.3f} to {high:.3f}.")
    return 0 if low > max(row["arrived"] for row in fixed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
