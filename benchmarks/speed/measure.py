"""Trains one side on one workload, in a process of its own, and writes a line of JSON for each lap.

Without `--steps`, it waits after each lap for a line of input with the seconds of the next, and ends with its input.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import sys
from importlib import metadata

from sides import SIDES
from stopwatch import Lap, Stopwatch, TimeUpError, tally
from workloads import EVERYDAY, WORKLOADS

ENDLESS = 10**9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("workload", choices=WORKLOADS | EVERYDAY)
    parser.add_argument("--steps", type=int, help="take this many of each seed, as a user would, with no stopwatch")
    parser.add_argument("--seeds", type=int, help="this process's share of the workload's seeds")
    arguments = parser.parse_args()
    workload = (WORKLOADS | EVERYDAY)[arguments.workload]
    workload = dataclasses.replace(workload, seeds=arguments.seeds or workload.seeds)
    versions = [f"{name} {metadata.version(name)}" for name in SIDES[arguments.side].packages]

    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no reply.

    def report(lap: Lap) -> None:
        print(json.dumps({"lap": dataclasses.asdict(lap), "versions": versions}), file=replies, flush=True)

    stopwatch = Stopwatch(workload.first_step, workload.round_steps, map(float, sys.stdin), report)
    side = importlib.import_module(f"sides.{arguments.side}")
    if arguments.steps:
        report(Lap(arguments.steps, *tally(side.train(workload, arguments.steps, None)), seconds=0.0))
    else:
        with contextlib.suppress(TimeUpError):
            side.train(workload, ENDLESS, stopwatch)


if __name__ == "__main__":
    main()
