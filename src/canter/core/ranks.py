"""The processes that share one run under torchrun. In a run of one process, each function here changes nothing."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrival import Array
from canter.core.errors import RunError


class Ranks:
    """This process's end of a `torch.distributed` group. Rank 0 leads, and the others follow."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.count: int = group.size()
        self.followers = range(1, self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """Every rank gets the same bits. No gradient passes."""
        total = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        with self._talking():
            self._group.allreduce([total]).wait()
        return total.to(tensor.device)

    def send(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with self._talking():
            for part in (torch.tensor(len(data)), data):
                self._group.send([part], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        with self._talking():
            self._group.recv([size := torch.tensor(0)], rank, 0).wait()
            self._group.recv([data := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data.numpy().data)

    def disconnect(self) -> None:
        """Whoever waits for this rank gets an error, instead of waiting on."""
        self._group = None

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError(
                f"Rank {self.rank} lost touch with another rank, whose own message says why it stopped. "
                "The same command continues the run from its last checkpoint."
            ) from error


active_ranks: ContextVar[Ranks | None] = ContextVar("active_ranks", default=None)


def rank_count() -> int:
    ranks = active_ranks.get()
    return 1 if ranks is None else ranks.count


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """The mean's value, with this rank's own gradient, since optimisers average gradients afterwards."""
    ranks = active_ranks.get()
    if ranks is None:
        return tensor
    mean = ranks.sum(tensor) / ranks.count
    return mean + (tensor - tensor.detach()) if tensor.requires_grad else mean


def sum_over_ranks(tensor: Tensor) -> Tensor:
    ranks = active_ranks.get()
    return tensor if ranks is None else ranks.sum(tensor)


def on_any_rank(condition: bool) -> bool:
    """For a branch that all ranks must take together."""
    ranks = active_ranks.get()
    return condition if ranks is None else bool(ranks.sum(torch.tensor(int(condition))))


def least_over_ranks(number: int) -> int:
    return number if active_ranks.get() is None else int(join_over_ranks(np.array([number])).min())


def join_over_ranks(samples: Array) -> Array:
    """Every rank's samples, in the order of ranks. [B, ...], where B may differ between them."""
    ranks = active_ranks.get()
    if ranks is None:
        return samples
    counts = ranks.sum(len(samples) * (torch.arange(ranks.count) == ranks.rank)).tolist()
    joined, start = np.zeros((sum(counts), *samples.shape[1:])), sum(counts[: ranks.rank])
    joined[start : start + len(samples)] = samples
    return ranks.sum(torch.from_numpy(joined)).numpy()
