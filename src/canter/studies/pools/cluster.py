"""A pool on a Dask cluster.

Dask places the calls, and repeats those of a lost worker. A worker hands each call to a process of its own, since
runs in its threads would share one interpreter and one random generator, and could not be asked to stop.
"""

import asyncio
import contextlib
import functools
import gc
import os
import secrets
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import distributed
from distributed.comm.core import CommClosedError
from distributed.deploy.cluster import Cluster

from canter.core.errors import CanterError, RunError, SettingError, warn
from canter.envs.stepping.parcel import pack_registry
from canter.runs.files import write_error
from canter.studies.pools.calls import Errand, Reply
from canter.studies.pools.processes import ProcessPool, Surroundings, import_path, visible_gpus

Result = TypeVar("Result")

_NUMERICAL = ("torch", "numpy", "gymnasium")  # Another version of one of these changes bits.
_POLL_SECONDS = 0.2


class UnfitWorkerError(RunError):
    """Every run that went to this worker would fail, so the whole study stops."""


@dataclass(frozen=True)
class _Site:
    """What a worker needs to know of the user's process."""

    scratch: Path  # Within the shared folder, and this pool's alone.
    folder: str
    import_path: tuple[str, ...]  # Without the folders of Python and its packages, of which a worker has its own.
    versions: dict[str, str]
    any_gpu: bool
    trial: Errand  # Does nothing but unpack the user's code.


class ClusterPool:
    def __init__(
        self, scheduler: Any, shared_folder: Path, needs: Any, *, jobs: int | None, cores_each: int, any_gpu: bool
    ) -> None:
        self._jobs, self._cores_each, self._registry = jobs, cores_each, pack_registry()
        self._running: dict[str, Any] = {}  # Dask drops a task once nothing refers to its future.
        self._fault: CanterError | None = None
        trial = Errand.of(functools.partial(len, [needs]), self._registry)
        own_path = tuple(filter(_is_the_users, import_path()))
        with contextlib.ExitStack() as stack:
            self._client = stack.enter_context(_connected(scheduler))
            scratch = stack.enter_context(_scratch_folder(shared_folder.absolute()))
            self._site = _Site(scratch, os.getcwd(), own_path, _versions(), any_gpu, trial)
            stack.callback(self._dismiss)
            self._check_workers()
            self._resources = stack.pop_all()

    @property
    def size(self) -> int:
        if self._fault is not None:
            raise self._fault
        try:
            return self._jobs or max(1, sum(self._client.nthreads().values()) // self._cores_each)
        except (OSError, RuntimeError) as error:
            raise _lost_scheduler() from error

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        key = f"canter-{secrets.token_hex(8)}"
        errand = Errand.of(functools.partial(function, *args), self._registry, self._site.scratch / key)
        future: Future[Result] = Future()
        self._running[key] = task = self._client.submit(functools.partial(_perform, self._site, errand), key=key)
        task.add_done_callback(functools.partial(self._settle, future))
        return future

    def close(self) -> None:
        self._resources.close()

    def _settle(self, future: Future[Any], task: Any) -> None:
        """After a fault the future stays open, since the run has not failed: `size` raises it."""
        try:
            future.set_result(self._reply_of(task).open())
        except UnfitWorkerError as error:
            self._fault = error
        except CancelledError:
            self._fault = _lost_scheduler()
        except Exception as error:
            future.set_exception(error)
        self._running.pop(task.key, None)

    @staticmethod
    def _reply_of(task: Any) -> Reply:
        try:
            reply: Reply = task.result()
            return reply
        except distributed.KilledWorker:
            raise RunError(
                "It lost more workers than Dask's distributed.scheduler.allowed-failures allows. "
                "Give the workers more time or memory, or raise that limit."
            ) from None

    def _check_workers(self) -> None:
        try:
            findings = self._client.run(_admit_without_blocking, self._site, on_error="return")
        except ImportError as error:
            raise RunError(f"A worker cannot import Canter ({error}). Install it where the workers run.") from None
        if not findings:
            warn("The cluster has no workers yet. The runs wait, and each worker is checked when it arrives.")
        for finding in findings.values():
            if isinstance(finding, str):
                warn(finding)
            elif isinstance(finding, Exception) and not isinstance(finding, CommClosedError):
                raise finding

    def _dismiss(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, ImportError):  # Workers that lose the scheduler stop anyway.
            self._client.cancel(list(self._running.values()))
            self._client.run(_leave_without_blocking, self._site.scratch, on_error="ignore")


@contextlib.contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, distributed.Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise SettingError("The scheduler's Client is closed or asynchronous. Pass an open, ordinary one.")
        yield scheduler
        return
    advice = "Give an address such as tcp://HOST:8786, or a distributed.Client."
    if not isinstance(scheduler, Cluster) and not (isinstance(scheduler, str) and scheduler.strip()):
        raise SettingError(f"scheduler={scheduler!r} is not valid. {advice}")  # Dask would start a cluster of its own.
    # A client that failed to connect takes Dask's lock when it is collected, and a new one starts under that lock.
    gc.collect()
    try:
        client = distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (ValueError, TypeError) as error:
        raise SettingError(f"scheduler={scheduler!r} is not valid ({error}). {advice}") from None
    except OSError as error:
        raise RunError(f"No Dask scheduler answers at {scheduler} ({error}). Start it, or check the address.") from None
    with contextlib.closing(client):  # The client's own `with` would make it the process's current one.
        yield client


@contextlib.contextmanager
def _scratch_folder(shared_folder: Path) -> Iterator[Path]:
    scratch = shared_folder / f".canter-cluster-{secrets.token_hex(8)}"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise write_error(scratch, error) from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_the_users(folder: str) -> bool:
    is_installed = Path(folder).name in ("site-packages", "dist-packages")
    return not is_installed and not Path(folder).is_relative_to(sysconfig.get_path("stdlib"))


def _lost_scheduler() -> RunError:
    return RunError("The Dask scheduler is gone, or cancelled the runs. The same command again continues them.")


def _versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("canter", *_NUMERICAL)}
    return {"Python": "{}.{}".format(*sys.version_info), **packages}


# The rest runs on the workers.

_pools: dict[Path, ProcessPool] = {}
_admitting = threading.Lock()


def _perform(site: _Site, errand: Errand) -> Reply:
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    _admit(site, worker)
    reply = _pools[site.scratch].send(errand)
    while True:
        is_done = wait([reply], _POLL_SECONDS).done
        # The scheduler cancels the task if the user's process dies. A closing worker's goes to another.
        if task.state == "cancelled" or worker.status.name in ("closing", "closed"):
            _leave(site.scratch)
            raise distributed.Reschedule
        if is_done:
            return reply.result()


def _admit(site: _Site, worker: Any) -> str | None:
    """Checks this worker and starts its pool, unless that was done before. It may give a warning."""
    with _admitting:
        if site.scratch in _pools:
            return None
        name, versions = f"The worker {worker.address}", _versions()
        differences = {
            package: f"{name} has {package} {versions[package]}, and this process has {version}."
            for package, version in site.versions.items()
            if versions[package] != version
        }
        for package in differences.keys() - _NUMERICAL:
            raise UnfitWorkerError(f"{differences[package]} Install the same version on every machine.")
        try:
            (site.scratch / secrets.token_hex(8)).touch()
        except OSError as error:
            raise UnfitWorkerError(
                f"{name} cannot write in {site.scratch.parent} ({error.strerror}). "
                "Choose an `out` that every machine has mounted, at the same path."
            ) from None
        surroundings = Surroundings(
            site.folder if os.path.isdir(site.folder) else os.getcwd(),
            [*import_path(), *site.import_path],
            visible_gpus() if site.any_gpu else (),
        )
        pool = ProcessPool(worker.state.nthreads, surroundings)
        try:
            pool.send(site.trial).result().open()
        except Exception as error:
            pool.close()
            raise UnfitWorkerError(
                f"{name} cannot load your code: {error}. Install what it imports on every machine, "
                "or keep it in a folder that they share."
            ) from None
        _pools[site.scratch] = pool
        return f"{' '.join(differences.values())} Its runs may not repeat to the bit." if differences else None


def _leave(scratch: Path) -> None:
    with _admitting:  # A second caller returns only when the runs have saved themselves.
        if pool := _pools.pop(scratch, None):
            pool.close()


async def _admit_without_blocking(site: _Site, dask_worker: Any) -> str | None:
    return await asyncio.to_thread(_admit, site, dask_worker)


async def _leave_without_blocking(scratch: Path) -> None:
    await asyncio.to_thread(_leave, scratch)
