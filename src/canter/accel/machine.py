"""Runs built kernels, and the operations left to PyTorch between them, on memory of its own."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.accel.build import Library
from canter.accel.emit import Kernel
from canter.accel.graph import Buffer, Node, View
from canter.accel.loops import TorchCall
from canter.accel.lower import Lowered
from canter.accel.products import THREADS
from canter.accel.threads import emit_in_pieces

_BAD_INDEX = 1  # As in `prelude.h`.
_THREADS_BASE, _ARENA_BASE, _FIRST_INPUT_BASE = range(3)


@dataclass(frozen=True)
class Plan:
    """All that follows from a graph alone, and so is shared by every module that has this graph."""

    lowered: Lowered
    actions: list[Kernel | Node]  # One for each step.
    library: Library

    @classmethod
    def of(cls, lowered: Lowered, library: Library) -> "Plan":
        home = lowered.layout.home
        actions = [step.node if isinstance(step, TorchCall) else emit_in_pieces(step, home) for step in lowered.steps]
        return cls(lowered, actions, library)

    @property
    def kernels(self) -> list[Kernel]:
        return [each for action in self.actions if isinstance(action, Kernel) for each in (action, *action.body)]


class Machine:
    """`point` each input of the graph at a tensor, then call a `runner`. Temporaries lie in one arena."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._layout = plan, plan.lowered.layout
        self._arena = torch.zeros(self._layout.arena_bytes, dtype=torch.uint8)
        self._inputs: dict[Buffer, Tensor] = {}
        self._base_of = {view.buffer: _FIRST_INPUT_BASE + i for i, view in enumerate(plan.lowered.graph.inputs)}
        self._bases = (ctypes.c_void_p * (_FIRST_INPUT_BASE + len(self._base_of)))()
        self._bases[_ARENA_BASE] = self._arena.data_ptr()
        self._threads = ctypes.c_int(1)
        self._bases[_THREADS_BASE] = ctypes.addressof(self._threads)

    def point(self, buffer: Buffer, start: Tensor) -> None:
        self._inputs[buffer] = start
        self._bases[self._base_of[buffer]] = start.data_ptr()

    def tensor(self, view: View) -> Tensor:
        home = self._layout.home(view.buffer)
        if not view.numel:
            return torch.empty(view.shape, dtype=view.dtype)
        if home in self._inputs:
            return view.on(self._inputs[home])
        start = self._layout.offsets[home]
        return view.on(self._arena[start : start + home.size * home.dtype.itemsize].view(home.dtype))

    def runner(self, actions: Sequence[Kernel | Node]) -> Callable[[], None]:
        """A function that does these actions. Each stretch of kernels is one call into C."""
        calls: list[Callable[[], None]] = []
        for is_kernel, group in itertools.groupby(actions, key=lambda action: isinstance(action, Kernel)):
            stretch: list[Any] = list(group)
            if is_kernel:
                calls.append(self._call_c(stretch))
            else:
                calls += [functools.partial(self._call_torch, node) for node in stretch]

        def run_all() -> None:
            for call in calls:
                call()

        return calls[0] if len(calls) == 1 else run_all

    def _schedule(self, kernels: Sequence[Kernel], locate: Callable[[Buffer, int], tuple[int, int]]) -> list[int]:
        """See `run_schedule` in `prelude.h`."""
        words: list[int] = []
        for kernel in kernels:
            if kernel.source:
                body = self._schedule(kernel.body, lambda base, offset: (base.number, offset)) if kernel.body else []
                numbers = [*kernel.numbers, *body, *(self._list_pieces(kernel.pieces) if kernel.pieces else ())]
                words += [self._plan.library.addresses[kernel.source], len(kernel.operands), len(numbers)]
                words += [word for operand in kernel.operands for word in locate(*operand)]
                words += numbers
        return [*words, 0]

    def _call_c(self, kernels: list[Kernel]) -> Callable[[], None]:
        words = self._schedule(kernels, self._locate)
        if words == [0]:
            return lambda: None
        run, schedule = self._plan.library.run, (ctypes.c_int64 * len(words))(*words)

        def call() -> None:
            self._threads.value = torch.get_num_threads()
            if fault := run(schedule, self._bases):  # Through `self`, which keeps the memory alive.
                if fault & _BAD_INDEX:
                    raise IndexError('An index is out of range in compiled code. Run with compile="off" to see where.')
                raise ZeroDivisionError(
                    'Integer division by zero in compiled code. Run with compile="off" to see where.'
                )

        return call

    def _list_pieces(self, pieces: Sequence[Kernel]) -> tuple[int, ...]:
        """A `pieces_t` of `threads.h`."""
        addresses = (self._plan.library.addresses[piece.source] for piece in pieces)
        firsts = itertools.accumulate((len(piece.operands) for piece in pieces), initial=0)
        return len(pieces), *itertools.chain(*zip(addresses, firsts, strict=False))

    def _locate(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """Which of the base pointers a place is reached from, and how many bytes past it."""
        if buffer == THREADS:
            return _THREADS_BASE, 0
        if buffer in self._base_of:
            return self._base_of[buffer], offset * buffer.dtype.itemsize
        return _ARENA_BASE, self._layout.offsets[buffer] + offset * buffer.dtype.itemsize

    def _call_torch(self, node: Node) -> None:
        for view, value in node.run(self.tensor):
            self.tensor(view).copy_(value)
