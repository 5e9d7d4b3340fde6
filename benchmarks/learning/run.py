"""Runs one of the study files here, keeps its scores in results/NAME.csv, and holds them against marks/NAME.toml.

    python benchmarks/learning/run.py NAME [--only PATTERN] [--seed N] [--stored | --afresh] [--jobs N] [--out FOLDER]

The training is that of `canter study benchmarks/learning/NAME.toml`, so what is finished in the study's folder is
skipped. The exit status is 1 if a mark is missed or a run has no score. `make docs` puts the scores into the manual.
"""

import argparse
import contextlib
import csv
import re
import statistics
import sys
import tempfile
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


def read_marks(path):
    tables = tomllib.loads(path.read_text() if path.exists() else "")
    return {(method, env): mark for method, envs in tables.items() for env, mark in envs.items()}


def verdict(mark, scores, of_others):
    """The mark in words, and whether it is met. `of_others` has the other methods' scores on this task.

    `needed` seeds must reach the mark; without that key, the median must. `mean` is a mark for the mean, which must
    also be `above` that of the method that this names. Every seed of a control must stay `below`.
    """
    if "below" in mark:
        return f"all below {mark['below']}", max(scores) < mark["below"]
    if "mean" in mark:
        words, mean = f"a mean of {mark['mean']:,}", statistics.mean(scores)
        if "above" not in mark:
            return words, mean >= mark["mean"]
        is_ahead = mark["above"] in of_others and mean > statistics.mean(of_others[mark["above"]])
        return f"{words}, and above {mark['above']}", mean >= mark["mean"] and is_ahead
    if "mark" not in mark:
        return "", True
    if "needed" in mark:
        reached = sum(each >= mark["mark"] for each in scores)
        return f"{mark['mark']:,} on {mark['needed']} seeds", reached >= min(mark["needed"], len(scores))
    return f"{mark['mark']:,}", statistics.median(scores) >= mark["mark"]


def table(keys, results, marks):
    """The rows of these runs' table, and whether every run has a score and every mark is met."""
    tasks = {}
    for key in keys:
        tasks.setdefault(key[:3], []).append(results.get(key))
    scores = {task: [float(row["score"]) for row in rows] for task, rows in tasks.items() if all(rows)}
    lines, all_met = [["Method", "Task", "Steps", "Each seed", "Mark"]], True
    for task, rows in tasks.items():
        method, env, grid = task
        cells, met = ["", "", "no score"], False
        if task in scores:
            of_others = {other[0]: each for other, each in scores.items() if other[1:] == task[1:]}
            words, met = verdict(marks.get((method, env), {}), scores[task], of_others)
            each_seed = "; ".join(f"{each:,.4g}" for each in scores[task])
            cells = [f"{int(rows[0]['steps']):,}", each_seed, words + ("" if met else ", missed")]
        lines.append([f"{method} ({grid})" if grid else method, env, *cells])
        all_met &= met
    return lines, all_met


def markdown(rows):
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=sorted(path.stem for path in HERE.glob("*.toml")))
    parser.add_argument("--only", default="", help='a regular expression that is sought in "METHOD ENV"')
    parser.add_argument("--seed", type=int, help="only the runs of this seed")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--stored", action="store_true", help="train nothing, and judge the scores that are kept")
    which.add_argument("--afresh", action="store_true", help="train everything anew, and keep nothing")
    parser.add_argument("--jobs", help="runs at once")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), help="the study's folder")
    arguments = parser.parse_args()
    path, marks_path = HERE / "results" / f"{arguments.name}.csv", HERE / "marks" / f"{arguments.name}.toml"

    # The files name their code from the repository's root.
    with contextlib.chdir(HERE.parents[1]), tempfile.TemporaryDirectory() as scratch:
        flags = {name: value for name in ("jobs", "out") if (value := getattr(arguments, name))}
        if arguments.afresh:
            path, flags["out"] = Path(scratch, "results.csv"), Path(scratch, "runs")
        launch, marks = launch_from_file(HERE / f"{arguments.name}.toml", flags), read_marks(marks_path)
        if strays := marks.keys() - {key_of(run.member)[:2] for run in launch.runs}:
            sys.exit(f"{marks_path} has marks for what the study does not run: {sorted(strays)}")
        launch.runs = [run for run in launch.runs if re.search(arguments.only, " ".join(key_of(run.member)[:2]))]
        launch.runs = [run for run in launch.runs if arguments.seed in (None, run.member.seed)]
        if not launch.runs:
            parser.error(f"no task matches {arguments.only!r}")
        if not arguments.stored:
            launch.run()
            keep_results(path, launch.runs, marks)
        rows, all_met = table([key_of(run.member) for run in launch.runs], read_results(path), marks)
    print(markdown(rows))
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
