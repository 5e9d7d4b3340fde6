"""Finds out that torchrun started this process, and connects it with the other ranks."""

import importlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from canter.core.errors import SettingError
from canter.core.ranks import Ranks

_PATIENCE = timedelta(days=7)  # A rank waits through the leader's evaluations. One that dies is noticed at once.
_runs = itertools.count()  # A script may train several, one after another.


def launched_ranks(on_this_machine: bool = False) -> int:
    """1 without torchrun. WORLD_SIZE alone does not count, since other launchers set it for purposes of their own."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 1
    return int(os.environ["LOCAL_WORLD_SIZE" if on_this_machine else "WORLD_SIZE"])


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_ranks() > 1 else 0


def refuse_torchrun(what: str) -> None:
    if launched_ranks() > 1:
        raise SettingError(
            f"{what} cannot run under torchrun, which shares a single run among processes. "
            "Start it without; for many runs at once, it takes `jobs` or a Dask `scheduler`."
        )


def own_device(device: str) -> str:
    """Each rank of a machine gets a GPU of its own."""
    return f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" and launched_ranks() > 1 else device


@contextmanager
def connected() -> Iterator[Ranks]:
    """A group of Canter's own, so that the program's default group is neither needed nor touched."""
    dist: Any = importlib.import_module("torch.distributed")
    store, rank, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"canter/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", store)
    gloo = dist.ProcessGroupGloo
    if count == launched_ranks(on_this_machine=True):
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _PATIENCE
        ranks = Ranks(gloo(store, rank, count, options))
    else:
        ranks = Ranks(gloo(store, rank, count, _PATIENCE))
    try:
        yield ranks
    finally:
        ranks.disconnect()
