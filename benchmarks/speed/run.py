"""Times Canter against Stable-Baselines3 and SBX, and prints Markdown tables. Run it on a quiet machine.

A rate is the steps between a short mark and a long one over the seconds between them, so start-up and compilation
cancel. Each side has a process of its own, and a peer counts at its better thread count: one, or every core.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from workloads import WHOLE_PROCESS, WHOLE_PROCESS_STEPS, WORKLOADS

TITLES = {"canter": "Canter", "sb3": "Stable-Baselines3", "sbx": "SBX"}
FEATURES = ["asynchrony", "rainbow-replay", "replay-at-scale"]  # Functions of features.py.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Work:
    steps: int
    updates: int
    parameters: int


@dataclass(frozen=True)
class Result:
    work: Work
    seconds: float  # Between the marks; without marks, from the start of the process to its exit.
    start_up: float  # Seconds to the first mark, beyond what its steps take at the steady rate.
    peak_bytes: int
    threads: int | None
    versions: list[str]

    @property
    def rate(self) -> float:
        return self.work.steps / self.seconds


def measure(python: str, side: str, name: str, steps: int, marks: list[int], threads: int | None) -> Result:
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), str(threads)) if threads else {}
    limits |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"} if threads == 1 else {}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        file = Path(scratch, "result.json")
        command = [python, Path(__file__).with_name("measure.py"), side, name, file, *map(str, [steps, *marks])]
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | limits, stdout=output, stderr=output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        printed = output.read()
        if status:
            sys.exit(f"{TITLES[side]} failed on {name}:\n{printed}")
        if "CanterWarning" in printed:  # Such as that it could not compile.
            print(printed, file=sys.stderr)
        result = json.loads(file.read_text())

    first, last = result["readings"][0], result["readings"][-1]
    work, start_up = Work(last["step"], last["updates"], last["parameters"]), 0.0
    if marks:
        work = Work(last["step"] - first["step"], last["updates"] - first["updates"], last["parameters"])
        seconds = last["time"] - first["time"]
        start_up = first["time"] - first["step"] * seconds / work.steps
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(work, seconds, start_up, peak_bytes, threads, result["versions"])


def race(sides: Iterable[str], peers: str, name: str, steps: int, marks: list[int]) -> dict[str, Result]:
    """Each side's best result. Fails unless all did the same work."""
    best: dict[str, Result] = {}
    for side in sides:
        python, thread_counts = (sys.executable, [None]) if side == "canter" else (peers, sorted({1, CORES}))
        for threads in thread_counts:
            result = measure(python, side, name, steps, marks, threads)
            print(f"{name}, {TITLES[side]}{on_threads(result)}: {result.rate:,.0f} steps a second", file=sys.stderr)
            for other, earlier in best.items():
                if earlier.work != result.work:
                    sys.exit(f"{name} is not a fair race: {other} did {earlier.work}, and {side} did {result.work}.")
            best[side] = min(result, best.get(side, result), key=lambda each: each.seconds)
    return best


def on_threads(result: Result) -> str:
    return f" ({result.threads} thread{'s' * (result.threads > 1)})" if result.threads else ""


def print_table(caption: str, header: list[str], rows: Iterable[list[str]]) -> None:
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    print(caption, "", *lines, "", sep="\n")


def print_rates(races: dict[str, dict[str, Result]], sides: list[str]) -> None:
    rates, start_ups, titles = [], [], [TITLES[side] for side in sides]
    for name, results in races.items():
        peers = [result.rate for side, result in results.items() if side != "canter"]
        ratio = f"{results['canter'].rate / max(peers):.2f}" if peers and "canter" in results else ""
        work, columns = next(iter(results.values())).work, [results.get(side) for side in sides]
        cells = [f"{result.rate:,.0f}{on_threads(result)}" if result else "-" for result in columns]
        rates.append([f"`{name}`", *cells, ratio, f"{work.steps:,}", f"{work.updates:,}", f"{work.parameters:,}"])
        start_ups.append([f"`{name}`", *(f"{result.start_up:.1f}" if result else "-" for result in columns)])
    header = ["Workload", *titles, "Canter / fastest peer", "Steps", "Updates", "Parameters"]
    print_table("Steps a second, in the steady state:", header, rates)
    print_table("Seconds of start-up and compilation:", ["Workload", *titles], start_ups)
    for name, results in races.items():
        for side in (side for side in sides if side not in results):
            print(f"{TITLES[side]} is left out of `{name}`; workloads.py says why.\n")


def print_whole(results: dict[str, Result], steps: int) -> None:
    rows = [
        [
            TITLES[side] + on_threads(result),
            f"{result.seconds:.1f}",
            f"{result.seconds / results['sb3'].seconds:.2f}" if "sb3" in results else "",
            f"{result.peak_bytes / 1e6:,.0f}",
        ]
        for side, result in results.items()
    ]
    caption = f"{steps:,} steps of `{WHOLE_PROCESS}` with default `compile`, from process start to exit:"
    print_table(caption, ["Library", "Seconds", "Share of Stable-Baselines3's time", "Peak memory, MB"], rows)


def print_features(names: list[str], scale: float) -> None:
    """In this process, and so after the others, whose peak memory would otherwise start from this one's."""
    import features

    for name in names:
        print_table(*getattr(features, name.replace("-", "_"))(scale))


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*WORKLOADS, "whole-process", *FEATURES]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    parser.add_argument("--sides", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has the peers")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of timed steps")
    arguments = parser.parse_args()
    sides = [side for side in TITLES if side in arguments.sides]

    races, whole = {}, {}
    for name, workload in WORKLOADS.items():
        entrants = [side for side in sides if side in workload.sides]
        if name in arguments.workloads and entrants:
            long = workload.short + workload.whole_rounds((workload.long - workload.short) * arguments.scale)
            races[name] = race(entrants, arguments.peers, name, long, [workload.short, long])
    steps = WORKLOADS[WHOLE_PROCESS].whole_rounds(WHOLE_PROCESS_STEPS * arguments.scale)
    if "whole-process" in arguments.workloads:
        whole = race([side for side in sides if side != "sbx"], arguments.peers, WHOLE_PROCESS, steps, [])

    if races:
        print_rates(races, sides)
    if whole:
        print_whole(whole, steps)
    if chosen := [name for name in FEATURES if name in arguments.workloads and "canter" in sides]:
        print_features(chosen, arguments.scale)
    results = [result for each in (*races.values(), whole) for result in each.values()]
    versions = [f"Python {platform.python_version()}", *(version for result in results for version in result.versions)]
    print(f"{processor()}, {CORES} cores, {platform.system()}; {', '.join(dict.fromkeys(versions))}.")


if __name__ == "__main__":
    main()
