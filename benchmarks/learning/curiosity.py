"""Counts the seeds on which PPO finds the goal of a maze, with curiosity and without, into results/curiosity.csv.

    python benchmarks/learning/curiosity.py [FOLDER]

This is a question about training, which a study's final scores do not answer. The exit status is 1 unless each kind
of curiosity finds the goal on more seeds than none.
"""

import sys
from pathlib import Path

import pandas as pd

import canter
from canter.envs.sparse import Maze

SEEDS, STEPS = 10, 150_000
KINDS = ("none", "icm", "inverse")


def search(kind, seed, folder):
    settings = {"steps": STEPS, "seed": seed, "eval_every_steps": 0, "progress": False}
    episodes = canter.train("ppo", Maze, curiosity=kind, out=folder / f"{kind}-{seed}", **settings).episodes
    found = episodes[episodes["return"] > 0]
    return {"curiosity": kind, "seed": seed, "steps": STEPS, "found": len(found), "first_step": found["step"].min()}


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/curiosity")
    results = pd.DataFrame(search(kind, seed, folder) for kind in KINDS for seed in range(SEEDS))
    results.astype({"first_step": "Int64"}).to_csv(Path(__file__).parent / "results" / "curiosity.csv", index=False)
    finders = results.groupby("curiosity", sort=False)["first_step"].agg(seeds="count", median_first_step="median")
    print(finders)
    sys.exit(0 if (finders["seeds"].drop("none") > finders["seeds"]["none"]).all() else 1)
