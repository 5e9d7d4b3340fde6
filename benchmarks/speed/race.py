"""Times the sides of one workload against each other, and checks that they did the same work."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from side_process import CORES, FailedError, Process
from sides import SIDES
from stopwatch import Lap
from workloads import WORKLOADS, Workload

LAPS = 3


@dataclass(frozen=True)
class Result:
    rate: float  # Steps a second, summed over the processes.
    parameters: int
    start_up: float  # Seconds to the first timed step, beyond what the steps before it take at that rate.
    threads: int | None  # None: its own choice.
    versions: tuple[str, ...]


@dataclass(frozen=True)
class Whole:
    """A run from the start of its process to its exit."""

    work: Lap
    peak_bytes: int
    threads: int | None
    versions: tuple[str, ...]


class Entrant:
    """A side at one thread count: one process, or for many seeds one on each core, whose laps run side by side."""

    def __init__(self, side: str, threads: int | None, processes: list[Process]) -> None:
        self.side, self.threads, self.processes = side, threads, processes
        self.laps: list[list[Lap]] = []

    def warm_up(self) -> None:
        self.opening = [process.lap() for process in self.processes][0]  # noqa: RUF015  All must be ready.

    def run_until(self, seconds: float) -> None:
        """Tops its timed seconds up, so a side whose round outlasts a lap sits the next one out."""
        if (left := seconds - sum(laps[0].seconds for laps in self.laps)) > 0:
            for process in self.processes:
                process.start_lap(left)
            self.laps.append([process.lap() for process in self.processes])

    def result(self, workload: Workload) -> Result:
        totals = [total(laps) for laps in zip(*self.laps, strict=True)]
        for work in totals:
            check_updates(self.side, workload, work)
        rates = [work.steps / work.seconds for work in totals]
        start_up = self.opening.seconds - self.opening.steps / rates[0]
        return Result(sum(rates), totals[0].parameters, start_up, self.threads, tuple(self.processes[0].versions))


def total(laps: tuple[Lap, ...]) -> Lap:
    steps, updates = sum(lap.steps for lap in laps), sum(lap.updates for lap in laps)
    return Lap(steps, updates, laps[-1].parameters, sum(lap.seconds for lap in laps))


def check_updates(side: str, workload: Workload, work: Lap, slack_steps: int = 0) -> None:
    if abs(work.updates / workload.updates_per_step - work.steps) > slack_steps:
        raise FailedError(
            f"Not a fair race: {SIDES[side].title} made {work.updates:,} updates in {work.steps:,} steps, "
            f"which call for {float(work.steps * workload.updates_per_step):,.0f}."
        )


def check_parameters(parameters: dict[str, int]) -> None:
    if len(set(parameters.values())) > 1:
        raise FailedError(f"Not a fair race: the sides train different numbers of weights: {parameters}.")


@contextmanager
def noting_failure(results: dict, side: str) -> Iterator[None]:
    """The other sides go on, and this one's result is None."""
    try:
        yield
    except FailedError as error:
        print(error, file=sys.stderr)
        results[side] = None


def thread_counts(side: str, workload: Workload) -> list[int | None]:
    return [None] if side == "canter" else [1] if workload.seeds > 1 else sorted({1, CORES})


def race(name: str, pythons: dict[str, str], seconds: float) -> dict[str, Result | None]:
    """Each side's best result. They start up one by one, and then take turns, so that all meet the same noise."""
    workload, entrants, results = WORKLOADS[name], [], {}
    copies = CORES if workload.seeds > 1 else 1
    share = ("--seeds", str(max(1, workload.seeds // copies)))
    with ExitStack() as stack:

        def start(side: str, threads: int | None) -> Entrant:
            processes = [Process(pythons[side], side, name, threads, *share) for _ in range(copies)]
            return Entrant(side, threads, [stack.enter_context(closing(process)) for process in processes])

        for side in pythons:
            print(f"{name}: starting {SIDES[side].title}", file=sys.stderr)
            # Starting up is mostly work for one core, so a side's thread counts do it side by side.
            for entrant in [start(side, threads) for threads in thread_counts(side, workload)]:
                with noting_failure(results, side):
                    entrant.warm_up()
                    entrants.append(entrant)
        for lap in range(1, LAPS + 1):
            for entrant in (each for each in entrants if each.side not in results):
                with noting_failure(results, entrant.side):
                    entrant.run_until(seconds * lap / LAPS)
    for side in (side for side in pythons if side not in results):
        with noting_failure(results, side):
            tried = [entrant.result(workload) for entrant in entrants if entrant.side == side]
            rates = ", ".join(f"{each.rate:,.0f}{on_threads(each.threads)}" for each in tried)
            print(f"{name}: {SIDES[side].title}, {rates} steps a second", file=sys.stderr)
            results[side] = max(tried, key=lambda each: each.rate)
    return results


def run_whole(python: str, side: str, name: str, steps: int, threads: int | None = None) -> Whole:
    with closing(Process(python, side, name, threads, "--steps", str(steps))) as process:
        work = process.lap()
        seconds, peak_bytes = process.wait()
    return Whole(replace(work, seconds=seconds), peak_bytes, threads, tuple(process.versions))


def run_seeds(python: str, name: str, scale: float) -> Result:
    """Canter's study has processes of its own, so its rate is what a long study adds to a short one."""
    workload = WORKLOADS[name]
    print(f"{name}: starting Canter", file=sys.stderr)
    added = workload.whole_rounds(workload.seed_steps * scale)
    short, long = (run_whole(python, "canter", name, workload.first_step + extra) for extra in (0, added))
    work = Lap(
        added, long.work.updates - short.work.updates, long.work.parameters, long.work.seconds - short.work.seconds
    )
    check_updates("canter", workload, work, workload.round_steps)  # A vector environment's resets shift the rounds.
    if work.seconds <= 0:
        raise FailedError(f"The long study of {name} took no longer than the short one. Raise --scale.")
    rate = workload.seeds * added / work.seconds
    return Result(
        rate, work.parameters, short.work.seconds - workload.seeds * short.work.steps / rate, None, long.versions
    )


def on_threads(threads: int | None) -> str:
    return f" ({threads} thread{'s' * (threads > 1)})" if threads else ""
