"""Where many runs are trained: in this process, in local processes, or on a Dask cluster."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import loky

from canter.core.errors import SettingError, missing_extra
from canter.studies.errands import with_one_thread
from canter.studies.processes import ProcessPool

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_JOBS = 1024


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
            future.set_result(with_one_thread(functools.partial(function, *args)))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        pass


@contextmanager
def open_pool(jobs: int | None, scheduler: Any, shared_folder: str | Path, needs: Any = None) -> Iterator[Pool]:
    """A pool for `jobs` calls at once; None fills the usable cores, or the cluster.

    `scheduler` is None, a Dask scheduler's address, or a `distributed.Client`, which stays open. Each of its workers
    must see `shared_folder`, and be able to import what the objects in `needs` are made of.
    """
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, int) or not 1 <= jobs <= MOST_JOBS):
        raise SettingError(f"jobs={jobs!r} is not valid: it must be a whole number from 1 to {MOST_JOBS:,}.")
    pool: Pool
    if scheduler is not None:
        try:
            from canter.studies.cluster import ClusterPool
        except ModuleNotFoundError as error:
            raise missing_extra("cluster", "A scheduler") from error
        pool = ClusterPool(scheduler, jobs or 0, Path(shared_folder), needs)
    elif (size := jobs or loky.cpu_count()) == 1:  # loky's count obeys affinity and a container's quota.
        pool = SerialPool()
    else:
        pool = ProcessPool(size)
    with closing(pool):
        yield pool


def as_finished(
    pool: Pool, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item with its finished call. An item is taken only when there is room for it."""
    waiting, running = iter(items), dict[Future[Result], Item]()
    while True:
        for item in itertools.islice(waiting, max(0, pool.size - len(running))):
            running[pool.submit(function, item)] = item
        if not running:
            return
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:  # The pool may have grown.
            yield running.pop(future), future
