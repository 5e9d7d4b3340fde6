"""Starts the process in which a side trains, and talks to it. `measure.py` is the other end."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sides import SIDES
from stopwatch import Lap

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class FailedError(Exception):
    """A side gave no result that counts."""


def thread_limits(threads: int | None) -> dict[str, str]:
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), str(threads)) if threads else {}
    return limits | ({"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"} if threads == 1 else {})


class Process:
    def __init__(self, python: str, side: str, name: str, threads: int | None, *flags: str) -> None:
        self._title, self.versions = f"{SIDES[side].title} on {name}", []
        self._folder = tempfile.TemporaryDirectory()  # MuJoCo leaves a log where it runs.
        self._printed = Path(self._folder.name, "printed")
        self.began = time.perf_counter()
        with self._printed.open("w") as printed:
            self._process = subprocess.Popen(
                [os.path.abspath(python), Path(__file__).with_name("measure.py").resolve(), side, name, *flags],
                cwd=self._folder.name,
                env=os.environ | thread_limits(threads),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=printed,
                text=True,
            )

    def start_lap(self, seconds: float) -> None:
        with contextlib.suppress(BrokenPipeError):  # `lap` tells why.
            print(seconds, file=self._process.stdin, flush=True)

    def lap(self) -> Lap:
        """Waits for the end of the lap."""
        if not (line := self._process.stdout.readline()):
            raise self._failure()
        reply = json.loads(line)
        self.versions = reply["versions"]
        return Lap(**reply["lap"])

    def wait(self) -> tuple[float, int]:
        """The seconds from its start to its exit, and its peak memory in bytes."""
        _, status, usage = os.wait4(self._process.pid, 0)
        if status:
            raise self._failure()
        return time.perf_counter() - self.began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout=20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        if "CanterWarning" in (printed := self._printed.read_text()):  # Such as that it could not compile.
            print(printed, file=sys.stderr)
        self._folder.cleanup()

    def _failure(self) -> FailedError:
        return FailedError(f"{self._title} failed:\n{self._printed.read_text()[-6_000:]}")
