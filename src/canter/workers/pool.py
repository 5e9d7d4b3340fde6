"""Pools that train many runs: in this process or in local ones. Also how a call and its result travel to any pool."""

import contextlib
import functools
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import filelock
from threadpoolctl import threadpool_limits

from canter.core import code
from canter.core.console import say
from canter.core.errors import CanterWarning, RunError, SettingError, warn
from canter.workers import pickling
from canter.workers.process import THREAD_VARIABLES, WorkerDiedError, WorkerQueue, WorkerSetup
from canter.workers.service import TERMINATED, Service

Item = TypeVar("Item")
Result = TypeVar("Result")

_ATTEMPTS = 2
_LOCK_TIMEOUT_SECONDS = 600  # A network file system takes minutes to drop the locks of a machine that is gone.
_adopt_once = functools.lru_cache(maxsize=1)(pickling.adopt_registry)


class LostWorkerError(RunError):
    """A call's process died in every attempt."""


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many calls can run at once. A cluster's changes as its workers come and go."""

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        """A call whose worker is lost is made again, so it must be able to go on from what it left on disk."""

    def close(self) -> None:
        """Drops the calls that wait, and lets the runs in progress save themselves and stop."""


class SerialPool:
    """`submit` returns when the call has ended: only in the caller's own thread does a run hear Ctrl-C."""

    size = 1

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        future: Future[Result] = Future()
        try:
            future.set_result(_call_as_worker(functools.partial(function, *args)))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        pass


class ProcessPool:
    """Each of its processes has one thread, and sees one of `gpus`, in turn."""

    def __init__(self, size: int, setup: WorkerSetup, gpus: Sequence[str] = ()) -> None:
        self.size = size
        threads = dict.fromkeys(THREAD_VARIABLES, "1")
        seen = [{"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {} for number in range(size)]
        self._workers = WorkerQueue(_CallService(), [replace(setup, variables=threads | own) for own in seen])

    @functools.cached_property
    def _registry(self) -> bytes:
        return pickling.pack_registry()

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        call = PackedCall.of(functools.partial(function, *args), self._registry)
        return self._workers.submit(lambda ask: _run_with_retry(ask, call).unwrap())

    def send(self, call: "PackedCall") -> "Future[CallResult]":
        return self._workers.submit(lambda ask: _run_with_retry(ask, call))

    def close(self) -> None:
        self._workers.close()


class _CallService(Service):
    trains = True

    def run(self, call: "PackedCall") -> "CallResult":
        return call.run()


def _run_with_retry(ask: Callable[..., "CallResult"], call: "PackedCall") -> "CallResult":
    for _ in range(_ATTEMPTS):
        try:
            return ask("run", call)
        except WorkerDiedError as death:
            cause = f"was killed ({death.signal})" if death.signal else f"left with exit code {death.code}"
    raise LostWorkerError(
        f"Its process {cause}, in the last of {_ATTEMPTS} attempts. It may have crashed, or run out of "
        "memory: lower `jobs`, or set jobs=1 to watch it in your own process."
    )


def visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(index) for index in range(count)]


def as_finished(
    pool: Pool, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item with its finished call. An item is taken only when there is room for it."""
    return keep_busy(pool, function, functools.partial(next, iter(items), None))


def keep_busy(
    pool: Pool, function: Callable[[Item], Result], take: Callable[[], Item | None]
) -> Iterator[tuple[Item, Future[Result]]]:
    """As `as_finished`, for work that depends on results: `take` gives None while it has nothing to offer."""
    running: dict[Future[Result], Item] = {}
    while True:
        size = pool.size
        while len(running) < size and (item := take()) is not None:
            running[pool.submit(function, item)] = item
        if not running:
            return
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:  # The pool may have grown.
            yield running.pop(future), future


@dataclass(frozen=True)
class CallResult:
    value: bytes = b""
    error: tuple[bytes, str] | None = None
    warnings: tuple[str, ...] = ()

    def unwrap(self) -> Any:
        """Repeats the call's warnings in this process, and returns its value or raises its error."""
        for message in self.warnings:
            warn(message)
        if self.error is not None:
            raise pickling.unpack_error(*self.error)
        return pickle.loads(self.value)


@dataclass(frozen=True)
class PackedCall:
    """A call, with the user's code by value wherever a fresh process could not import it."""

    payload: bytes
    registry: bytes  # Gymnasium's, with the ids that the user registered.
    typed_paths: dict[str, str]  # So that a run records `file.py:Name` as it would in the user's process.
    seen_to_vary: list[dict[str, str]]  # The code travels with whatever earlier runs have changed in it.
    lock: Path | None = None  # Held during the call, so that a second attempt lets the first finish saving.

    @classmethod
    def of(cls, call: Callable[[], Any], registry: bytes, lock: Path | None = None) -> Self:
        try:
            return cls(pickling.dumps(call), registry, dict(code.typed_paths), list(code.seen_to_vary), lock)
        except Exception as error:
            raise SettingError(
                f"Something that the runs need cannot be sent to another process: {error}. "
                "Create such objects inside the class that uses them, or set jobs=1 and use no scheduler."
            ) from None

    def run(self) -> CallResult:
        with _holding(self.lock), _collecting_warnings() as messages:
            try:
                _adopt_once(self.registry)
                code.typed_paths.update(self.typed_paths)
                code.seen_to_vary.extend(each for each in self.seen_to_vary if each not in code.seen_to_vary)
                return CallResult(pickling.dumps(_call_as_worker(pickle.loads(self.payload))), None, tuple(messages))
            except Exception as error:
                return CallResult(b"", pickling.pack_error(error), tuple(messages))


def _call_as_worker(call: Callable[[], Any]) -> Any:
    """NumPy's sums depend on its thread count, which must therefore be the same in every kind of pool."""
    try:
        with threadpool_limits(1, user_api="blas"):
            return call()
    except SystemExit as error:
        if error.code == TERMINATED:
            raise
        raise RunError(f"Its code called sys.exit({error.code!r}). Raise an exception there instead.") from error


@contextlib.contextmanager
def _holding(lock: Path | None) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if lock is not None:
            with contextlib.suppress(filelock.Timeout):  # The run then finds its folder in use, and says so.
                held.enter_context(filelock.FileLock(lock, timeout=_LOCK_TIMEOUT_SECONDS))
        yield


@contextlib.contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Canter's own warnings are for the user's process, whose filters and display apply to them."""
    usual, messages = warnings.showwarning, list[str]()

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, CanterWarning):
            messages.append(str(message))
        else:
            usual(message, category, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield messages
    except BaseException:  # It is stopped, and sends no reply.
        for message in messages:
            say(f"{CanterWarning.__name__}: {message}")
        raise
    finally:
        warnings.showwarning = usual
