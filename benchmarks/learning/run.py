"""Trains what a file of tasks lists, scores each policy on fresh episodes, and prints the table of results.

    python benchmarks/learning/run.py presets [--only PATTERN] [--again]

Each score is added to results/<name>.csv as it comes, and runs that are there already are skipped. The exit
status is 1 if a mark is missed.
"""

import argparse
import csv
import re
import statistics
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import canter
from canter.accel import Accelerator
from canter.envs.probes import Rescaled

HERE = Path(__file__).parent
COLUMNS = ("task", "seed", "steps", "score", "seconds")


def score(task, seed):
    wrappers = [lambda env: Rescaled(env, *task["rescale"])] if "rescale" in task else []
    settings = {"threads": 1, "eval_every_steps": None if task["best"] else 0} | task.get("settings", {})
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        run = canter.train(
            task["algorithm"], task["env"], seed=seed, out=out, wrappers=wrappers, progress=False, **settings
        )
        seconds = time.process_time() - began
        policy = canter.load(out, best=task["best"])
    with Accelerator():
        mean = canter.evaluate(policy, task["env"], wrappers=wrappers, episodes=task["episodes"], seed=1000 + seed).mean
    return {"steps": run.steps, "score": round(mean / task.get("rescale", (0, 1))[1], 2), "seconds": round(seconds)}


def verdict(task, scores):
    """`needed` seeds must reach the mark; without that key, the median must."""
    if "mark" not in task:
        return "", True
    if "needed" in task:
        reached = sum(each >= task["mark"] for each in scores)
        return f"{reached} of {len(scores)} reach {task['mark']}", reached >= task["needed"]
    return f"mark {task['mark']}", statistics.median(scores) >= task["mark"]


def read_results(path):
    with path.open(newline="") as file:
        return {(row["task"], int(row["seed"])): row for row in csv.DictReader(file)}


def write_results(path, results):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(results[key] for key in sorted(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=[path.stem for path in HERE.glob("*.toml")])
    parser.add_argument("--only", default="", help="a regular expression for the tasks to run")
    parser.add_argument("--again", action="store_true", help="replace results that are there")
    arguments = parser.parse_args()
    tasks = tomllib.loads((HERE / f"{arguments.name}.toml").read_text())
    common = {"best": False, "episodes": 100} | tasks.pop("all")
    path = HERE / "results" / f"{arguments.name}.csv"
    if not path.exists():
        write_results(path, {})

    all_met = True
    print("| Task | Steps | Each seed | Median | Seconds a run | |\n|---|---|---|---|---|---|")
    for name, task in tasks.items():
        if not re.search(arguments.only, name):
            continue
        task = common | task | {"settings": common.get("settings", {}) | task.get("settings", {})}
        for seed in range(task["seeds"]):
            if arguments.again or (name, seed) not in read_results(path):
                row = {"task": name, "seed": seed} | score(task, seed)
                write_results(path, read_results(path) | {(name, seed): row})
        rows = [read_results(path)[name, seed] for seed in range(task["seeds"])]
        scores = [float(row["score"]) for row in rows]
        words, met = verdict(task, scores)
        all_met &= met
        cells = [name, f"{int(rows[0]['steps']):,}", ", ".join(f"{each:.4g}" for each in scores)]
        cells += [f"{statistics.median(scores):.4g}", f"{statistics.median(int(row['seconds']) for row in rows):.0f}"]
        print(f"| {' | '.join(cells)} | {words}{'' if met else ', missed'} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
