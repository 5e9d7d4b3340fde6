"""Copying arrays and tensors: at every step, for the user's code, and to a device. It does not import PyTorch."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Array: TypeAlias = NDArray[Any]

_FEW_VALUES = 4


def copier(target: Array, source: Array) -> Callable[[], object]:
    """A function that does `target[...] = source`. On small arrays, calling NumPy costs more than the work."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    if is_alike and target.size and target.flags.c_contiguous and source.flags.c_contiguous:
        return functools.partial(target.data.cast("B").__setitem__, slice(None), source.data.cast("B"))
    return functools.partial(target.__setitem__, ..., source)


def adder(totals: Array, values: Array) -> Callable[[], object]:
    """A function that does `totals += values`, for vectors of float64."""
    if len(totals) > _FEW_VALUES:
        return functools.partial(np.add, totals, values, totals)
    sums, parts, places = totals.data, values.data, range(len(totals))

    def add_one() -> None:
        sums[0] += parts[0]

    def add() -> None:
        for place in places:
            sums[place] += parts[place]

    return add_one if len(totals) == 1 else add


def copy_of(value: Any) -> Any:
    """For the user's code, which may change it in place. `copy.deepcopy` refuses a tensor that has gradients."""
    if type(value) is int:  # These two are actions, which are copied at every step.
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if type(value) is dict:
        return {key: copy_of(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_of, value))
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)


def staged(host: "Tensor", device: "torch.device") -> "Tensor":
    """What to copy from with `non_blocking=True`, so that `host` can be refilled while the device is still busy.

    PyTorch reuses the pinned memory only once the copy is done.
    """
    return host.pin_memory() if device.type == "cuda" else host


def send(host: "Tensor", device: "torch.device") -> "Tensor":
    return host if device.type == "cpu" else staged(host, device).to(device, non_blocking=True)


def send_into(target: "Tensor", host: "Tensor") -> None:
    target.copy_(staged(host, target.device), non_blocking=True)
