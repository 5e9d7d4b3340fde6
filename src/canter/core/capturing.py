"""Tells a capture what Python does between compiled calls, so that the calls can be repeated without Python.

Outside a capture, each function here does only its plain job. `accel/cpu/sequence.py` makes the captures.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from canter.core.arrays import Array

Refill = Callable[[Array], object]
"""Fills a flat array with the next values of a stream: the same ones, whether in one call or in several."""


class Capture(Protocol):
    def add_input(self, array: Array, refill: Refill) -> None:
        """At this point the array gets the stream's next values."""

    def add_copy(self, target: Tensor, source: Tensor) -> None: ...

    def add_condition(self, flag: Array) -> None:
        """At this point the calls stop, unless the flag is set."""

    def spoil(self) -> None:
        """Python has done something that it would not do again."""


active_capture: ContextVar[Capture | None] = ContextVar("active_capture", default=None)


def is_capturing() -> bool:
    return active_capture.get() is not None


def note_input(array: Array, refill: Refill) -> None:
    """The array has just been given what `refill` would have given it."""
    if capture := active_capture.get():
        capture.add_input(array, refill)


def holds(flag: Any) -> bool:
    """Reads a flag, without which the following calls must not be made."""
    if capture := active_capture.get():
        capture.add_condition(flag)
    return bool(flag)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for tensors of one shape and dtype."""
    if (capture := active_capture.get()) is None:
        return target.copy_(source)
    capture.add_copy(target, source)
    with torch._C._DisableTorchDispatch():
        return target.copy_(source)


def copied(tensor: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch() if is_capturing() else nullcontext():
        empty = torch.empty_like(tensor)
    return copy_into(empty, tensor)


def spoil_capture() -> None:
    if capture := active_capture.get():
        capture.spoil()
