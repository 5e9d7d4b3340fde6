"""Runs a method on tasks that have no preset, keeps its scores in results.csv, and prints them normalised.

    python benchmarks/untuned/run.py [ALGORITHM] [--tasks NAME ...] [--set NAME=VALUE ... | --contrasts]
                                     [--seeds N ...] [--steps N] [--again] [--untimed] [--results FILE]

ALGORITHM is one of Canter's, "auto", "tune" (a short tuning of PPO, or of --set algorithm=NAME), "sb3" (the peer),
"random" or "rule". Without one, it prints the kept scores. It skips a run that is kept for the present source, and a
task whose actions the algorithm does not take. Steer by the development tasks: those put aside are only for reporting,
and `--tasks aside` also prints the marks.

A score is the final greedy policy's, on fresh episodes. The best known is the highest mean of any kept method, the rule
and earlier versions included, so it is no optimum. The scores of the tasks put aside were known when the last defaults
were chosen. `auto` has all cores, and any other run one thread. The suite needs `pip install -r
benchmarks/untuned/requirements.txt`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from kept import PEER, RANDOM, RULE, Method, append_result, read_results
from methods import contrasts, measure, version_of
from standings import Standings
from tasks import AUTO_FACTOR, PARTS, TASKS
from verdicts import by_mark, by_method, by_task


def planned(arguments, tasks):
    """Yields a task, a method and a seed for each run. One seed is finished on all tasks before the next."""
    algorithm, version = arguments.algorithm, version_of(arguments.algorithm)
    if algorithm in (RANDOM, RULE):
        yield from ((task, Method(algorithm), 0) for task in tasks if algorithm == RANDOM or task.rule)
        return
    for seed in arguments.seeds:
        for task in (task for task in tasks if task.is_taken_by(algorithm)):
            steps = arguments.steps or task.steps * (AUTO_FACTOR if algorithm == "auto" else 1)
            for settings in contrasts(task) if arguments.contrasts else [arguments.set]:
                yield task, Method(algorithm, " ".join(sorted(settings)), steps, version), seed


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", nargs="?")
    parser.add_argument("--tasks", nargs="+", choices=[*PARTS, *TASKS], default=["development"], metavar="NAME")
    settings = parser.add_mutually_exclusive_group()
    settings.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    settings.add_argument("--contrasts", action="store_true", help="PPO with three other horizons, in turn")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, help=f"by default the task's, and {AUTO_FACTOR} times that for auto")
    parser.add_argument("--again", action="store_true", help="repeat the runs that are kept")
    parser.add_argument("--untimed", action="store_true", help="keep no wall time, as the machine has other work")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.csv"))
    arguments = parser.parse_args(words)
    if any("=" not in pair or " " in pair for pair in arguments.set):
        parser.error("give each setting as NAME=VALUE, with no space")
    if arguments.set and arguments.algorithm in (RANDOM, RULE, PEER):
        parser.error(f"{arguments.algorithm} takes no settings")
    if arguments.contrasts and arguments.algorithm != "ppo":
        parser.error("the contrasts are settings of ppo")
    return arguments


def main(words=None):
    arguments = parse(words)
    parts = [PARTS[name] for name in arguments.tasks if name in PARTS]
    if named := [TASKS[name] for name in arguments.tasks if name in TASKS]:
        parts.append(named)

    if arguments.algorithm:
        done = set() if arguments.again else {result.key for result in read_results(arguments.results)}
        for task, method, seed in planned(arguments, [task for part in parts for task in part]):
            if (task.name, method, seed) not in done:
                result = measure(task, method, seed)
                append_result(arguments.results, replace(result, seconds=0) if arguments.untimed else result)
                print(f"{task.name}, {method}, seed {seed}: {result.score:g} in {result.seconds:.0f} s", flush=True)

    standings = Standings(read_results(arguments.results))
    for tasks in parts:
        print("", by_task(standings, tasks), "", by_method(standings, tasks), sep="\n")
    if "aside" in arguments.tasks:
        print("", by_mark(standings), sep="\n")


if __name__ == "__main__":
    main()
