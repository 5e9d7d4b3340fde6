"""Learning from logs, demonstrations and teachers, held against its marks. Each result is kept as it comes.

    pip install --no-deps -r benchmarks/data/requirements.txt
    python -m venv .venv-d3rlpy && .venv-d3rlpy/bin/pip install d3rlpy==2.8.1
    D3RLPY_PYTHON=$PWD/.venv-d3rlpy/bin/python python benchmarks/data/run.py [CASE...]

It runs what results.csv lacks, in about two CPU-hours for all. The timed cases come last, and alone.

A figure is the mean of three seeds on one thread, with default settings, which were chosen on some of these tasks with
other seeds. A task of the untuned suite is scored as it is there, and any other on 20 or 50 fresh episodes. With a
teacher, the greedy policy is scored 14 times, from step 2,000 on.
"""

import argparse
import csv
import math
import multiprocessing
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from cases import CASES, NOISY_TASKS, REMEMBERING_TASK, SCORED_AT, TASKS, TAUGHT_TASKS, TIMED
from kept import read_results
from standings import Standings

RESULTS = Path(__file__).with_name("results.csv")
SEEDS = range(3)


def read():
    """By case, name and seed."""
    found = defaultdict(lambda: defaultdict(dict))
    for case, seed, name, value in list(csv.reader(RESULTS.read_text().splitlines()))[1:]:
        found[case][name][int(seed)] = float(value)
    return found


def measure(job):
    case, seed = job
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return [[case, seed, name, f"{value:.6g}"] for name, value in (CASES | TIMED)[case](seed, Path(folder)).items()]


def run(cases, jobs):
    done = {(case, seed) for case, names in read().items() for seeds in names.values() for seed in seeds}
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        for rows in pool.imap_unordered(measure, [(c, s) for s in SEEDS for c in cases if (c, s) not in done]):
            print(*rows[0][:2], flush=True)
            with RESULTS.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


def verdicts(found):
    """For each mark: what was measured, as means over the seeds, and whether it holds."""

    def mean(case, name):
        return fmean(found[case][name].values()) if len(found[case][name]) == len(SEEDS) else math.nan

    def shown(case, *names):
        return f"{case}: " + ", ".join(f"{name} {mean(case, name):.4g}" for name in names)

    yield shown("expert", "bc"), mean("expert", "bc") >= 475
    yield shown("replay", "logged", "iql", "td3-bc"), all(mean("replay", each) >= -250 for each in ("iql", "td3-bc"))
    beats = all(mean("mostly-random", each) > mean("mostly-random", "bc") for each in ("iql", "cql"))
    yield shown("mostly-random", "logged", "bc", "iql", "cql"), beats
    for case in (f"noisy-{name}" for name in NOISY_TASKS):
        closed = (mean(case, "iql") - mean(case, "logged")) / (mean(case, "rule") - mean(case, "logged"))
        yield shown(case, "logged", "iql", "rule") + f", closed {closed:.0%}", closed >= 0.7
    yield shown("maze", "with", "without"), mean("maze", "with") >= 0.9 and mean("maze", "without") < 0.5

    suite, early = Standings(read_results(RESULTS.parents[1] / "untuned" / "results.csv")), []
    for name in (*TAUGHT_TASKS, REMEMBERING_TASK):
        case, curve = f"taught-{name}", [f"teacher at {step}" for step in SCORED_AT]
        lowest = min((score for each in curve for score in found[case][each].values()), default=math.nan)
        rule, cold = mean(case, "rule"), mean(f"cold-{name}", "ppo")
        reached = next(
            (step for step, each in zip(SCORED_AT, curve, strict=True) if mean(case, each) >= cold), math.inf
        )
        scores = [suite.normalized(TASKS[name], each) for each in (rule, lowest, mean(case, curve[-1]), cold)]
        early += [reached <= SCORED_AT[-1] / 3] * (name in TAUGHT_TASKS)
        text = "rule {:.3f}, lowest of any seed {:.3f}, final {:.3f}, cold {:.3f}".format(*scores)
        yield f"{case}: {text}, reached at {reached:,}", scores[1] >= scores[0] - 0.2
    yield f"a cold start's final score in a third of its steps: {sum(early)} tasks", sum(early) >= 4

    lowest = {each: min(mean("lander", f"{each} at {step}") for step in SCORED_AT) for each in ("teacher", "init_from")}
    clone, last = mean("lander", "clone"), [f"{each} at {SCORED_AT[-1]}" for each in lowest]
    holds = lowest["teacher"] >= clone - (clone - mean("lander", "random")) / 5
    text = shown("lander", "random", "rule", "clone", *last, "cold") + "".join(
        f", lowest {each} {x:.4g}" for each, x in lowest.items()
    )
    yield text, holds and mean("lander", last[0]) > mean("lander", "rule")

    ratio, gap = (
        mean("d3rlpy", "canter rate") / mean("d3rlpy", "d3rlpy rate"),
        mean("d3rlpy", "d3rlpy") - mean("d3rlpy", "canter"),
    )
    text = shown("d3rlpy", "canter", "d3rlpy", "canter rate", "d3rlpy rate") + f", {ratio:.2f} times as fast"
    yield text, ratio >= 2 and gap <= 0.05 * abs(mean("d3rlpy", "d3rlpy"))
    seconds = [f"seconds for {rows}" for rows in (100_000, 1_000_000)]
    is_linear = mean("reading", seconds[1]) <= 12 * mean("reading", seconds[0])
    yield shown("reading", *seconds, "GB for 1000000"), is_linear and mean("reading", "GB for 1000000") < 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES | TIMED)}; by default all")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    asked = arguments.cases or [*CASES, *TIMED]
    run([each for each in asked if each in CASES], arguments.jobs)
    run([each for each in asked if each in TIMED], 1)
    for text, holds in verdicts(read()):
        print("ok  " if holds else "MISS", text)
