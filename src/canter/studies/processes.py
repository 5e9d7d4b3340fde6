"""A pool of fresh local processes, which needs no server."""

import contextlib
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import loky
import psutil

from canter.core.errors import RunError
from canter.studies.errands import Errand, Reply, pack_registry

Result = TypeVar("Result")

_ATTEMPTS = 2
_GRACE_SECONDS = 60.0  # For a run to save itself.
_POLL_SECONDS = 0.1
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_busy = threading.Lock()  # In a worker: held during a call.


class ProcessPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._registry = pack_registry()
        self._closing = threading.Event()
        gpus = _visible_gpus()
        self._workers = [_Worker(gpus[index % len(gpus)] if gpus else None) for index in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()  # One that has already started comes first.
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "canter-pool")

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        return self._threads.submit(self._see_through, Errand.of(functools.partial(function, *args), self._registry))

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            while self._idle.qsize() < self.size and time.monotonic() < deadline:
                for worker in self._workers:
                    worker.ask_to_stop()
                time.sleep(_POLL_SECONDS)
        finally:  # A second Ctrl-C does not wait.
            for worker in self._workers:
                worker.kill()
            self._threads.shutdown()
            for worker in self._workers:
                worker.close()

    def _see_through(self, errand: Errand) -> Any:
        worker = self._idle.get()
        try:
            for _ in range(_ATTEMPTS):
                try:
                    return worker.perform(errand, self._closing).open()
                except loky.BrokenProcessPool:
                    worker.close()
            raise RunError(
                f"Its process died {_ATTEMPTS} times. It may have crashed, or run out of memory: "
                "lower `jobs`, or set jobs=1 to see it in this process."
            )
        finally:
            self._idle.put(worker)


class _Worker:
    """One process, started when it is first needed. A death breaks a whole executor, so each has its own."""

    def __init__(self, gpu: str | None) -> None:
        self._variables = dict.fromkeys(_THREAD_VARIABLES, "1") | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        self._executor: loky.ProcessPoolExecutor | None = None
        self._process: psutil.Process | None = None
        self._working = self._was_asked = False

    def perform(self, errand: Errand, closing: threading.Event) -> Reply:
        if self._executor is None and not closing.is_set():
            self._executor = loky.ProcessPoolExecutor(1, env=self._variables)
            self._process = psutil.Process(self._executor.submit(_settle_in, os.getpid()).result())
        if self._executor is None or closing.is_set():
            raise CancelledError
        self._working = True
        try:
            reply: Reply = self._executor.submit(_perform, errand).result()
            return reply
        finally:
            self._working = False

    def ask_to_stop(self) -> None:
        if self._working and self._process is not None and not self._was_asked:
            self._was_asked = True
            with contextlib.suppress(psutil.Error):
                self._process.terminate()

    def kill(self) -> None:
        if self._working and self._process is not None:
            _kill_with_children(self._process)

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        self._executor = self._process = None


def _visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(index) for index in range(count)]


def _settle_in(parent: int) -> int:
    # A terminal's Ctrl-C reaches every process. The pool alone acts on it, so that a run is asked only once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with, args=(psutil.Process(parent),), daemon=True).start()
    return os.getpid()


def _perform(errand: Errand) -> Reply:
    """SIGTERM unwinds the call. A run that is training listens for it itself, and saves first."""
    with _busy:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return errand.perform()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _leave_with(parent: psutil.Process) -> None:
    this = psutil.Process()
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(5 * _POLL_SECONDS)
    if _busy.locked():
        this.terminate()
    _busy.acquire(timeout=_GRACE_SECONDS)
    _kill_with_children(this)


def _kill_with_children(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.Error):
                each.kill()
