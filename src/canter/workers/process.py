"""The one way to start, watch and stop a process. `service.py` is the other end.

The usual executors do not fit: they import `__main__` or replace their processes unasked, one death breaks them for
all, and they cannot tell a call in progress to stop.
"""

import math
import multiprocessing.connection
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

from canter.core.console import DEAF_TO_CTRL_C
from canter.workers.pickling import dumps, unpack_error
from canter.workers.service import STOP, Message, Service, kill_children, kill_group
from canter.workers.spinning import message_spinner

Result = TypeVar("Result")

POLL_SECONDS = 0.5
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_SERVE = "__import__('canter.workers.service').workers.service.serve()"  # Binds no name in `__main__`.
_EXIT_SECONDS = 1.0
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # Of its two versions.


def import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


def usable_cores() -> int:
    """It obeys affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_bytes().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker starts with. By default, that is what this process has now."""

    folder: str | None = None
    import_path: Sequence[str] = field(default_factory=import_path)
    variables: Mapping[str, str] = field(default_factory=dict)


class WorkerDiedError(Exception):
    """Whoever gave the worker its job says what that means for the user."""

    def __init__(self, worker: "Worker", code: int) -> None:
        self.worker, self.code = worker, code
        self.signal = signal.strsignal(-code) if code < 0 else None


class Worker:
    """A fresh interpreter that never imports `__main__`. The terminal's Ctrl-C does not reach it."""

    def __init__(self, service: Service, setup: WorkerSetup) -> None:
        self.service = service
        self.connection, theirs = multiprocessing.connection.Pipe()
        self._lock = threading.Lock()  # A pool is closed from another thread than the one that makes a call.
        self._is_killed = False
        self.spinner = message_spinner(self.connection) if service.spins else None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2 if service.trains else None,  # The output stream is kept for a study's result.
                cwd=setup.folder,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(setup.import_path), **setup.variables},
                **DEAF_TO_CTRL_C | _inheriting(theirs.fileno(), *service.descriptors),
            )
        with suppress(OSError):
            self.connection.send_bytes(dumps(service))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_frozen(self) -> bool:
        """Whether a signal has stopped it, as SIGSTOP does."""
        with suppress(psutil.Error):
            return bool(psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
        return False

    @property
    def has_answered(self) -> bool:
        """Or has died. Either way, `answers` will not wait."""
        return self.connection.poll() or not self.is_alive

    def send(self, message: Message | None) -> None:
        with self._lock:
            try:
                self.connection.send_bytes(pickle.dumps(message))
            except OSError:  # A death is found by whoever waits for the answer.
                return

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, seconds))

    def kill(self) -> int:
        """Ends whatever is left of the worker and of all that it started. Returns its exit code."""
        process = self._process
        if not self._is_killed:  # Its number may have gone to another process since.
            self._is_killed = True
            if self.is_alive:
                kill_children(process.pid)
                process.kill()
            if process.returncode != 0 or not self.service.tidies_up:
                kill_group(process.pid)
        return process.wait()


def _inheriting(*handles: int) -> dict[str, Any]:
    """The keywords of `Popen` for a process that inherits only these."""
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)})}
    return {"pass_fds": handles}


def ask(calls: Mapping[Worker, Message]) -> list[Any]:
    for worker, call in calls.items():
        worker.send(call)
    return answers(calls)


def answers(workers: Collection[Worker], on_wait: Callable[[Collection[Worker]], None] | None = None) -> list[Any]:
    """Each worker's answer, in order. Of several errors the first is raised, as it would be in one process.

    `on_wait` is told which are late, whenever none has answered for POLL_SECONDS.
    """
    waiting: dict[Any, Worker] = {}
    replies: dict[Worker, tuple[bool, Any]] = {}
    try:
        for worker in workers:
            if not waiting and worker.spinner and worker.spinner.catches():
                replies[worker] = worker.connection.recv()
            else:
                waiting[worker.connection] = worker
        while waiting:
            ready = multiprocessing.connection.wait(waiting, POLL_SECONDS)
            for connection in ready:
                worker = waiting.pop(connection)
                replies[worker] = worker.connection.recv()
            if not ready:  # A dead worker's connection stays open if it had forked.
                for worker in waiting.values():
                    if not worker.is_alive:
                        raise EOFError
                if on_wait:
                    on_wait(waiting.values())
    except (EOFError, OSError):
        worker.wait(_EXIT_SECONDS)
        raise WorkerDiedError(worker, worker.kill()) from None
    for succeeded, value in map(replies.__getitem__, workers):
        if not succeeded:
            raise unpack_error(*value)
    return [replies[worker][1] for worker in workers]


def stop(workers: Collection[Worker]) -> None:
    """Tells them all to leave, interrupting their calls, and kills those that have not left in time."""
    try:
        for worker in workers:
            worker.send(STOP)
        began = time.monotonic()
        for worker in workers:
            worker.wait(began + worker.service.grace_seconds + _EXIT_SECONDS - time.monotonic())
    finally:  # A second Ctrl-C does not wait.
        for worker in workers:
            worker.kill()


class WorkerQueue:
    """Hands each job to the first free worker. There is one for each setup, started whenever it is missing."""

    def __init__(self, service: Service, setups: Sequence[WorkerSetup]) -> None:
        self._service, self._setups = service, setups
        self._workers: dict[int, Worker] = {}
        self._free: queue.PriorityQueue[int] = queue.PriorityQueue()  # Low numbers have already started.
        for number in range(len(setups)):
            self._free.put(number)
        self._threads = ThreadPoolExecutor(len(setups), "canter-workers")
        self._is_closed = False

    def submit(self, job: Callable[[Callable[..., Any]], Result]) -> Future[Result]:
        """`job` runs in a thread. It is given a function that calls the service's method of some name in one worker."""
        return self._threads.submit(self._run, job)

    def close(self) -> None:
        """Drops the jobs that wait, and stops those in progress."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        try:
            stop(list(self._workers.values()))
        finally:
            self._threads.shutdown()
            self._workers.clear()

    def _run(self, job: Callable[[Callable[..., Any]], Result]) -> Result:
        number = self._free.get()
        try:
            return job(lambda *call: ask({self._living(number): call})[0])
        finally:
            self._free.put(number)

    def _living(self, number: int) -> Worker:
        worker = self._workers.get(number)
        if worker and not worker.is_alive:
            worker.kill()
            worker = None
        if worker is None and not self._is_closed:
            self._workers[number] = worker = Worker(self._service, self._setups[number])
            if self._is_closed:  # `close` may have missed it.
                worker.kill()
        if worker is None or self._is_closed:
            raise CancelledError
        return worker
