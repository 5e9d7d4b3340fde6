"""Runs one of the study files here, keeps its scores in results/NAME.csv, and holds them against marks/NAME.toml.

    python benchmarks/learning/run.py presets [--only PATTERN] [--seed N] [--stored] [--jobs N] [--out FOLDER]

The training is that of `canter study benchmarks/learning/presets.toml`, so what is finished in the study's folder is
skipped. The exit status is 1 if a mark is missed or a run has no score.
"""

import argparse
import contextlib
import csv
import re
import statistics
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

from canter.runs.folder import RunFolder
from canter.studies.folder import read_score, show_grid
from canter.studies.settings import launch_from_file

HERE = Path(__file__).resolve().parent
COLUMNS = ("method", "env", "grid", "seed", "steps", "score", "score_seed", "seconds", "curve")
CURVE_POINTS = 20


def key_of(member):
    return member.method, member.env, show_grid(member.grid), member.seed


def read_results(path):
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    return {(row["method"], row["env"], row["grid"], int(row["seed"])): row for row in rows}


def training_seconds(folder):
    """By the clock, as the run's summary gave them. Empty for a baseline, and for a run that was interrupted."""
    path = RunFolder(folder).log_path
    log = path.read_text() if path.exists() else ""
    found = re.search(r"updates, (\d+) s$", log, re.MULTILINE)
    return found[1] if found and "Continuing" not in log else ""


def training_curve(folder, steps):
    """The mean return of the training episodes that ended in each equal part of the run. Empty for a baseline."""
    if not (path := RunFolder(folder).episodes_path).exists():
        return []
    episodes = pd.read_csv(path)
    parts = pd.cut(episodes["step"], np.linspace(0, steps, CURVE_POINTS + 1))
    return episodes["return"].groupby(parts, observed=False).mean()


def keep_results(path, runs, marks):
    """Replaces the rows of these runs. One that failed loses its row."""
    results = read_results(path)
    for run in runs:
        results.pop(key := key_of(run.member), None)
        if score := read_score(run.folder):
            unit = marks.get(key[:2], {}).get("unit", 1)
            curve = " ".join(f"{mean / unit:.4g}" for mean in training_curve(run.folder, score.step))
            mean = round(score.mean / unit, 2)
            cells = (*key, score.step, mean, score.episode_seed, training_seconds(run.folder), curve)
            results[key] = dict(zip(COLUMNS, cells, strict=True))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(results[key] for key in sorted(results))


def read_marks(path, runs):
    tables = tomllib.loads(path.read_text() if path.exists() else "")
    marks = {(method, env): mark for method, envs in tables.items() for env, mark in envs.items()}
    if strays := marks.keys() - {key_of(run.member)[:2] for run in runs}:
        sys.exit(f"{path} has marks for what the study does not run: {sorted(strays)}")
    return marks


def verdict(mark, scores):
    """`needed` seeds must reach the mark; without that key, the median must. `mean` is a mark for the mean.

    Every seed of a control must stay `below`.
    """
    if "below" in mark:
        return f"all below {mark['below']}", max(scores) < mark["below"]
    if "mean" in mark:
        return f"mean {statistics.mean(scores):.4g} against {mark['mean']}", statistics.mean(scores) >= mark["mean"]
    if "mark" not in mark:
        return "", True
    if "needed" in mark:
        reached = sum(each >= mark["mark"] for each in scores)
        return f"{reached} of {len(scores)} reach {mark['mark']}", reached >= min(mark["needed"], len(scores))
    return str(mark["mark"]), statistics.median(scores) >= mark["mark"]


def print_table(runs, results, marks):
    """Gives whether every run has a score and every mark is met."""
    all_met = True
    print("| Task | Steps | Each seed | Median | Mark |\n|---|---|---|---|---|")
    tasks = dict.fromkeys(key_of(run.member)[:3] for run in runs)
    for task in tasks:
        method, env, grid = task
        rows = [results.get(key) for run in runs if (key := key_of(run.member))[:3] == task]
        cells, met = ["", "", "", "no score"], False
        if all(rows):
            scores = [float(row["score"]) for row in rows]
            words, met = verdict(marks.get((method, env), {}), scores)
            cells = [f"{int(rows[0]['steps']):,}", ", ".join(f"{each:.4g}" for each in scores)]
            cells += [f"{statistics.median(scores):.4g}", words + ("" if met else ", missed")]
        print(f"| {method}{f' ({grid})' if grid else ''} {env} | {' | '.join(cells)} |")
        all_met &= met
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=sorted(path.stem for path in HERE.glob("*.toml")))
    parser.add_argument("--only", default="", help='a regular expression that is sought in "METHOD ENV"')
    parser.add_argument("--seed", type=int, help="only the runs of this seed")
    parser.add_argument("--stored", action="store_true", help="train nothing, and judge the scores that are kept")
    parser.add_argument("--jobs", help="runs at once")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), help="the study's folder")
    arguments = parser.parse_args()
    path = HERE / "results" / f"{arguments.name}.csv"

    with contextlib.chdir(HERE.parents[1]):  # The files name their code from the repository's root.
        flags = {name: value for name in ("jobs", "out") if (value := getattr(arguments, name))}
        launch = launch_from_file(HERE / f"{arguments.name}.toml", flags)
        marks = read_marks(HERE / "marks" / f"{arguments.name}.toml", launch.runs)
        launch.runs = [run for run in launch.runs if re.search(arguments.only, " ".join(key_of(run.member)[:2]))]
        launch.runs = [run for run in launch.runs if arguments.seed in (None, run.member.seed)]
        if not launch.runs:
            parser.error(f"no task matches {arguments.only!r}")
        if not arguments.stored:
            launch.run()
            keep_results(path, launch.runs, marks)
    return 0 if print_table(launch.runs, read_results(path), marks) else 1


if __name__ == "__main__":
    sys.exit(main())
