"""Where a study's runs are trained, and how many at once."""

import importlib.util
import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from canter.core.errors import missing_extra
from canter.core.memory import available_memory
from canter.runs.settings import RunSettings
from canter.workers.pool import Pool, ProcessPool, SerialPool, visible_gpus
from canter.workers.process import WorkerSetup, usable_cores


@contextmanager
def open_pool(
    jobs: int | None,
    scheduler: Any,
    shared_folder: str | Path,
    needs: Any = None,
    runs: Collection[RunSettings] = (),
    memory_each: int = 0,
) -> Iterator[Pool]:
    """A pool for `jobs` calls at once; None is as many of the most demanding of `runs` as there is room for.

    `scheduler` is None, a Dask scheduler's address, or a `distributed.Client`, which stays open. Each of its workers
    must see `shared_folder`, and be able to import what the objects in `needs` are made of.
    """
    cores_each = max(map(_cores_of, runs), default=1)
    devices = {run.device for run in runs} - {"cpu"}
    any_gpu = bool(devices) and devices <= {"cuda", "auto"}  # A run that names its GPU must see them all.
    pool: Pool
    if scheduler is not None:
        if importlib.util.find_spec("distributed") is None:
            raise missing_extra("cluster", "A scheduler")
        from canter.workers.cluster import ClusterPool

        pool = ClusterPool(scheduler, Path(shared_folder), needs, jobs=jobs, cores_each=cores_each, any_gpu=any_gpu)
    else:
        gpus = visible_gpus() if any_gpu else []
        cores = usable_cores()
        fitting = available_memory() // max(1, memory_each)
        size = jobs or max(1, min(cores // cores_each, fitting, (len(gpus) if any_gpu else len(devices)) or cores))
        pool = SerialPool() if size == 1 else ProcessPool(size, WorkerSetup(os.getcwd()), gpus)
    with closing(pool):
        yield pool


def _cores_of(run: RunSettings) -> int:
    """Its main thread waits while its environments' processes step. An asynchronous learner and scorers do not."""
    return max(run.threads or 1, run.fixed_env_workers) + run.asynchronous + (run.reward_workers or 0)
