"""Runs the small studies here, keeps their scores in results.csv, and prints their table.

    python benchmarks/papers/deep/run.py [PAPER ...] [--stored] [--out FOLDER] [--jobs N]

A score is the final policy's mean over 100 episodes, unless the study sets `score_episodes`. The policy samples where
the paper's does. `geoff-pac` and `cof-pac` have the papers' settings, scores and length on Reacher, and the others are
a few hundredths of the papers' length or less. All take about ten minutes on one core. The full-scale files beside them
use stock tasks, and have not been run.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from canter.analysis.formatting import show_number
from canter.analysis.intervals import mean_interval
from canter.studies.folder import read_score
from canter.studies.settings import launch_from_file

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results.csv"
PAPERS = [path.stem.removesuffix("-small") for path in sorted(HERE.glob("*-small.toml"))]


def scores(paper, out, jobs):
    launch = launch_from_file(HERE / f"{paper}-small.toml", {"out": out / paper, "jobs": jobs})
    launch.run()
    for run in launch.runs:
        member, score = run.member, read_score(run.folder)
        row = {"paper": paper, "env": member.env, "method": member.method, "seed": member.seed, "steps": score.step}
        yield row | {"score": score.mean}
        if paper == "mvpi":  # The paper's own score.
            yield row | {"env": f"{member.env}, mean less variance", "score": score.mean - np.var(score.returns)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("papers", nargs="*", default=PAPERS, help=", ".join(PAPERS))
    parser.add_argument("--stored", action="store_true", help="train nothing, and print the scores that are kept")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    arguments = parser.parse_args()
    for paper in [] if arguments.stored else arguments.papers:
        fresh = pd.DataFrame(scores(paper, arguments.out, arguments.jobs))
        others = [pd.read_csv(RESULTS).query("paper != @paper")] if RESULTS.exists() else []
        pd.concat([*others, fresh]).round(2).sort_values("paper", kind="stable").to_csv(RESULTS, index=False)

    print("| Study | Task | Steps | Method | Each seed | Mean and 95% interval |\n|---|---|---|---|---|---|")
    kept = pd.read_csv(RESULTS).sort_values(["paper", "env"], kind="stable")
    for (paper, env, method), rows in kept.groupby(["paper", "env", "method"], sort=False):
        each = rows["score"].to_numpy()
        mean, low, high = map(show_number, (each.mean(), *mean_interval(each)))
        cells = [f"`{paper}`", env, f"{rows['steps'].max():,}", method, ", ".join(map(show_number, each))]
        print(f"| {' | '.join(cells)} | {mean} ({low} to {high}) |")


if __name__ == "__main__":
    main()
