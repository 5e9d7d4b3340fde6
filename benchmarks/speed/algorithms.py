"""Every registered algorithm's rate, eager and compiled. The exit status is 1 if one is slower compiled.

    python benchmarks/speed/algorithms.py [--algorithms ppo sac] [--markdown FILE]

Each has its default settings, a short warm-up and one thread. A rate is the steps of whole rounds of learning over the
processor time that they take, so the cores can share the algorithms out. The task is CartPole, or where an algorithm
does not take that, Pendulum or FrozenLake.
"""

import argparse
import functools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from side_process import CORES
from stopwatch import TimeUpError
from tables import Page

import canter
from canter.agents.registry import ALGORITHMS

WARMUP_STEPS = 100
STRIDE = 2  # Rounds. A delayed actor learns in every second one.


def env_for(name: str) -> str:
    entry = ALGORITHMS[name]
    return (
        "FrozenLake-v1" if entry.sees == "discrete" else "Pendulum-v1" if entry.takes == "continuous" else "CartPole-v1"
    )


class Timing(canter.Callback):
    """Reads the clock at the step after a round, and starts again whenever something has been compiled since."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._learned, self._rounds, self._compiling = seconds, False, 0, None

    def on_update(self, training: Any, metrics: dict[str, float]) -> None:
        self._learned = True

    def on_step(self, training: Any) -> None:
        if not self._learned:
            return
        self._learned, self._rounds = False, self._rounds + 1
        if self._rounds % STRIDE:
            return
        now, compiling = time.process_time(), training.engine.compiling_seconds()
        if compiling != self._compiling:
            self._compiling, self._first, self._began = compiling, training.step, now
        elif now - self._began >= self._seconds:
            self._rate = (training.step - self._first) / (now - self._began)
            self._fell_back = bool(training.engine.accelerator and training.engine.accelerator.fallbacks)
            raise TimeUpError

    def result(self) -> tuple[float, bool]:
        """The rate, and whether some method could not be compiled."""
        return self._rate, self._fell_back


def rate(name: str, compile: str, seconds: float) -> tuple[float, bool]:
    from canter.agents.settings import ReplaySettings

    settings = {"preset": "none", "eval_every_steps": 0, "threads": 1, "progress": False, "compile": compile}
    settings |= {"warmup_steps": WARMUP_STEPS} if issubclass(ALGORITHMS[name].load().Settings, ReplaySettings) else {}
    timing = Timing(seconds)
    with tempfile.TemporaryDirectory() as out, suppress(TimeUpError):
        canter.train(name, env_for(name), steps=10**7, out=out, callbacks=[timing], **settings)
    return timing.result()


def row(name: str, seconds: float) -> list[str]:
    (eager, _), (compiled, fell_back) = rate(name, "off", seconds), rate(name, "on", seconds)
    flags = ["**slower compiled**"] * (compiled < eager) + ["**partly eager**"] * fell_back
    return [
        f"`{name}`",
        env_for(name),
        f"{eager:,.0f}",
        f"{compiled:,.0f}",
        " ".join([f"{compiled / eager:.1f}", *flags]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least processor time behind each rate")
    parser.add_argument("--jobs", type=int, default=CORES, help="processes that share the algorithms")
    parser.add_argument("--markdown", type=Path, help="a file that gets the table too, row by row")
    arguments = parser.parse_args()
    flagged = []

    def rows() -> Iterator[list[str]]:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            for cells in pool.map(functools.partial(row, seconds=arguments.seconds), arguments.algorithms):
                flagged.append("**" in cells[-1])
                yield cells

    header = ["Algorithm", "Environment", "Eager", "Compiled", "Ratio"]
    Page(arguments.markdown).table("Steps a second of processor time, on one thread:", header, rows())
    return int(any(flagged))


if __name__ == "__main__":
    sys.exit(main())
