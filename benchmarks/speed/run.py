"""Times Canter against its peers and against the machine's limit, and prints Markdown. Run it on a quiet machine.

Each side has a process of its own, and a peer counts at its better thread count: one, or every core. Once all have
started up and compiled, they take turns at laps of whole rounds. The exit status is 1 if a side failed.
"""

import argparse
import compileall
import csv
import importlib.util
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import tables
from race import Whole, check_parameters, check_updates, noting_failure, race, run_seeds, run_whole, thread_counts
from side_process import CORES, FailedError
from sides import SIDES
from tables import Limit, Page, Results
from workloads import EVERYDAY, EVERYDAY_STEPS, IN_TENSORS, WHOLE_PROCESS, WHOLE_PROCESS_STEPS, WORKLOADS

FEATURES = ["precision", "subclasses", "rainbow-replay", "replay-at-scale"]  # Functions of features.py.
KEPT = Path(__file__).resolve().with_name("results.csv")
SECONDS = 6.0  # For which each side is timed at each thread count.


class Bench:
    def __init__(self, pythons: dict[str, str], scale: float) -> None:
        self.pythons, self.scale = pythons, scale
        self.races: dict[str, Results] = {}
        self.wholes: dict[str, Whole | None] = {}
        self._on_each_core: Results = {}  # The rows of many seeds differ only in what Canter does.

    def rate_rows(self, names: list[str], limits: dict[str, Limit]) -> Iterator[list[str]]:
        for name in names:
            self.races[name] = results = self._race(name)
            check_parameters({side: result.parameters for side, result in results.items() if result})
            yield tables.rate_row(name, list(self.pythons), results, limits.get(name))

    def _race(self, name: str) -> Results:
        workload, seconds = WORKLOADS[name], SECONDS * self.scale
        entered = ("canter", *workload.peers, *workload.references)
        pythons = {side: python for side, python in self.pythons.items() if side in entered}
        if workload.seeds == 1:
            return race(name, pythons, seconds)
        canter = pythons.pop("canter", None)
        new = {side: python for side, python in pythons.items() if side not in self._on_each_core}
        self._on_each_core |= race(name, new, seconds)
        results = {side: self._on_each_core[side] for side in pythons}
        if canter:
            with noting_failure(results, "canter"):
                results["canter"] = run_seeds(canter, name, self.scale)
        return results

    def whole_rows(self, steps: int) -> Iterator[list[str]]:
        workload, known = WORKLOADS[WHOLE_PROCESS], self.races.get(WHOLE_PROCESS, {})
        for side in (side for side in ("sb3", "canter") if side in self.pythons):
            counts = [known[side].threads] if known.get(side) else thread_counts(side, workload)
            with noting_failure(self.wholes, side):
                tried = [run_whole(self.pythons[side], side, WHOLE_PROCESS, steps, threads) for threads in counts]
                self.wholes[side] = best = min(tried, key=lambda each: each.work.seconds)
                check_updates(side, workload, best.work)
            check_parameters({side: whole.work.parameters for side, whole in self.wholes.items() if whole})
            yield tables.whole_row(side, self.wholes)

    def everyday_rows(self) -> Iterator[list[str]]:
        """Stable-Baselines3 has one thread, its better count on these, and always steps the ordinary environment."""
        for name, workload in EVERYDAY.items():
            steps, results = workload.whole_rounds(EVERYDAY_STEPS * self.scale), {}
            for side in (side for side in ("canter", "sb3") if side in self.pythons):
                key = f"{side} {name.removesuffix(IN_TENSORS) if side == 'sb3' else name}"
                if key not in self.wholes:
                    with noting_failure(self.wholes, key):
                        self.wholes[key] = run_whole(
                            self.pythons[side], side, name, steps, 1 if side == "sb3" else None
                        )
                        check_updates(side, workload, self.wholes[key].work, workload.settings.get("warmup_steps", 0))
                results[side] = self.wholes[key]
            check_parameters({side: whole.work.parameters for side, whole in results.items() if whole})
            yield tables.everyday_row(name, results)

    @property
    def results(self) -> list:
        return [result for results in (*self.races.values(), self.wholes) for result in results.values()]


def measure_limits(names: list[str]) -> dict[str, Limit]:
    """In another process, since a child's peak memory would start from this one's."""
    print("Measuring the limits", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).with_name("limits.py").resolve(), *names]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise FailedError(f"The limits could not be measured:\n{done.stderr}")
    return {name: Limit(**parts) for name, parts in json.loads(done.stdout.splitlines()[-1]).items()}


def keep_rates(races: dict[str, Results], limits: dict[str, Limit]) -> None:
    """Adds a row for each side and limit. The manual has the medians of all these, so start anew on another machine."""
    time, is_new = datetime.now(UTC).isoformat(timespec="seconds"), not KEPT.exists()
    with KEPT.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if is_new:
            writer.writerow(["time", "workload", "side", "rate"])
        for name, results in races.items():
            measured = results | {"limit": limits.get(name)}
            writer.writerows([time, name, side, f"{each.rate:.1f}"] for side, each in measured.items() if each)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def read_arguments() -> argparse.Namespace:
    parser, usual = argparse.ArgumentParser(description=__doc__), [*WORKLOADS, "whole-process", "everyday"]
    parser.add_argument("--workloads", nargs="+", choices=usual + FEATURES, default=usual, help="the last 4 if named")
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "limit"], default=[*SIDES, "limit"])
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has the peers")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of all that is timed")
    parser.add_argument("--markdown", type=Path, help="a file that gets the tables too, row by row")
    parser.add_argument("--keep", action="store_true", help=f"add the rates to {KEPT.name}, for `make docs`")
    arguments = parser.parse_args()
    if not arguments.scale > 0:
        parser.error(f"--scale {arguments.scale} would time nothing. Give a number above 0.")
    peers = shutil.which(arguments.peers)
    if not peers and set(arguments.sides) - {"canter", "limit"}:
        parser.error(f"There is no {arguments.peers}. `make bench` installs the peers; or choose --sides canter limit.")
    arguments.pythons = {
        side: sys.executable if side == "canter" else peers for side in SIDES if side in arguments.sides
    }
    return arguments


def main() -> int:
    arguments = read_arguments()
    page, bench = Page(arguments.markdown), Bench(arguments.pythons, arguments.scale)
    sides, names = list(bench.pythons), [name for name in WORKLOADS if name in arguments.workloads]
    titles = [SIDES[side].title for side in sides]
    # Installing a package does this, so the peers have had it; an editable one might compile itself at every start.
    compileall.compile_dir(Path(importlib.util.find_spec("canter").origin).parent, quiet=2)

    ordinary = [name for name in names if not WORKLOADS[name].in_tensors]
    limits = measure_limits(ordinary) if ordinary and "limit" in arguments.sides else {}
    if limits:
        rows = [tables.limit_row(name, limit) for name, limit in limits.items()]
        page.table("The limits, in steps a second:", ["Workload", *tables.LIMIT_COLUMNS], rows)
    if names and sides:
        header = ["Workload", *titles, *tables.RATE_COLUMNS]
        page.table("Steps a second, in the steady state:", header, bench.rate_rows(names, limits))
        rows = [tables.start_up_row(name, sides, results) for name, results in bench.races.items()]
        page.table("Seconds of start-up and compilation:", ["Workload", *titles], rows)
        if arguments.keep:
            keep_rates(bench.races, limits)
    if "whole-process" in arguments.workloads and {"canter", "sb3"} & set(sides):
        steps = WORKLOADS[WHOLE_PROCESS].whole_rounds(WHOLE_PROCESS_STEPS * arguments.scale)
        caption = f"{steps:,} steps of `{WHOLE_PROCESS}` with default `compile`, from process start to exit:"
        page.table(caption, tables.WHOLE_COLUMNS, bench.whole_rows(steps))
    if "everyday" in arguments.workloads and "canter" in sides:
        caption = "Seconds from process start to exit, with Canter's presets and ten evaluations of ten episodes:"
        page.table(caption, tables.EVERYDAY_COLUMNS, bench.everyday_rows())
    for name in (name for name in FEATURES if name in arguments.workloads and "canter" in sides):
        import features  # Last, since a child's peak memory would start from this process's.

        page.table(*getattr(features, name.replace("-", "_"))(arguments.scale))

    versions = [version for result in bench.results if result for version in result.versions]
    versions = dict.fromkeys([f"Python {platform.python_version()}", *versions])
    page.write(f"{processor()}, {CORES} cores, {platform.system()}; {', '.join(versions)}.")
    return int(None in bench.results)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FailedError as error:
        sys.exit(str(error))
