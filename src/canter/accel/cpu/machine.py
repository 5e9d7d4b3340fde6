"""Runs built kernels, and the operations left to PyTorch between them."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.accel.cpu.build import Library
from canter.accel.graph import Buffer, Node, View, convert, find
from canter.accel.lower.emit import RUN_BRANCHES, Kernel, emit_in_pieces
from canter.accel.lower.loops import THREADS, TorchCall
from canter.accel.lower.lowering import Lowered
from canter.accel.trace.draws import BAD_PARAMETERS
from canter.core.native import NativeCall

_BAD_INDEX, _BAD_PARAMETER = 1, 4  # As in `prelude.h`.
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
    def forked(self) -> list[Kernel | Node]:
        """The actions, with one kernel in the place of each fork's."""
        actions: list[Any] = list(self.actions)
        for start, middle, stop in reversed(self.lowered.forks):
            branches = tuple(actions[start:middle]), tuple(actions[middle:stop])
            actions[start:stop] = [Kernel(RUN_BRANCHES, [(THREADS, 0)], branches=branches)]
        return actions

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
        self.bases = (ctypes.c_void_p * (_FIRST_INPUT_BASE + len(self._base_of)))()
        self.bases[_ARENA_BASE] = self._arena.data_ptr()
        self._threads = ctypes.c_int(1)
        self.bases[_THREADS_BASE] = ctypes.addressof(self._threads)

    def point(self, buffer: Buffer, start: Tensor) -> None:
        self._inputs[buffer] = start
        self.bases[self._base_of[buffer]] = start.data_ptr()

    def tensor(self, view: View) -> Tensor:
        home = self._layout.home(view.buffer)
        if not view.numel:
            return torch.empty(view.shape, dtype=view.dtype)
        if home in self._inputs:
            return view.on(self._inputs[home])
        start = self._layout.offsets[home]
        return view.on(self._arena[start : start + home.size * home.dtype.itemsize].view(home.dtype))

    def runner(self, actions: Sequence[Kernel | Node]) -> Callable[[], object]:
        """A function that does these actions. Each stretch of kernels is one call into C."""
        calls: list[Callable[[], object]] = []
        for is_kernel, group in itertools.groupby(actions, key=lambda action: isinstance(action, Kernel)):
            stretch: list[Any] = list(group)
            if is_kernel:
                calls.append(self._call_c(stretch))
            else:
                calls += map(self._torch_caller, stretch)

        def run_all() -> None:
            for call in calls:
                call()

        return calls[0] if len(calls) == 1 else run_all

    def detach(self) -> NativeCall | None:
        """The whole plan, with a copy of all that it reads. None if some of it is left to PyTorch."""
        kernels = [action for action in self._plan.actions if isinstance(action, Kernel)]
        if len(kernels) < len(self._plan.actions):
            return None
        words, binaries = self._schedule(kernels, self._locate), self._plan.library.binaries
        self._threads.value = torch.get_num_threads()
        return NativeCall(words, {word: binaries[word] for word in words if word in binaries}, self._memory())

    def _memory(self) -> list[tuple[int, bytes]]:
        """For each base pointer, its address and a copy of what lies there."""
        sizes = {_THREADS_BASE: ctypes.sizeof(self._threads), _ARENA_BASE: len(self._arena)}
        sizes |= {base: buffer.size * buffer.dtype.itemsize for buffer, base in self._base_of.items()}
        return [(start or 0, ctypes.string_at(start, sizes[base])) for base, start in enumerate(self.bases)]

    def _schedule(self, kernels: Sequence[Kernel], locate: Callable[[Buffer, int], tuple[int, int]]) -> list[int]:
        """See `run_schedule` in `prelude.h`."""
        words: list[int] = []
        for kernel in kernels:
            if kernel.source:
                body = self._schedule(kernel.body, lambda base, offset: (base.number, offset)) if kernel.body else []
                numbers = [*kernel.numbers, *body, *(self._list_pieces(kernel.pieces) if kernel.pieces else ())]
                if kernel.branches:
                    first, second = (self._schedule(branch, locate) for branch in kernel.branches)
                    numbers = [len(first), *first, *second]
                words += [self._plan.library.addresses[kernel.source], len(kernel.operands), len(numbers)]
                words += [word for operand in kernel.operands for word in locate(*operand)]
                words += numbers
        return [*words, 0]

    def schedule_of(self, kernels: Sequence[Kernel]) -> "ctypes.Array[ctypes.c_int64]":
        words = self._schedule(kernels, self._locate)
        return (ctypes.c_int64 * len(words))(*words)

    def _call_c(self, kernels: list[Kernel]) -> Callable[[], None]:
        if len(schedule := self.schedule_of(kernels)) == 1:
            return lambda: None
        run = self._plan.library.run

        def call() -> None:
            self._threads.value = torch.get_num_threads()
            if fault := run(schedule, self.bases):  # Through `self`, which keeps the memory alive.
                raise error_of(fault)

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

    def _torch_caller(self, node: Node) -> Callable[[], object]:
        """Noise is small and frequent, so its arguments are made ready once. Their values may never be computed."""
        if not node.is_noise:
            return functools.partial(self._call_torch, node)
        (result,) = find(View, node.results)
        args = {name: convert(View, _laid_out_like, value) for name, value in node.args.items()}
        if self._layout.home(result.buffer) in self._base_of:  # State may move.
            return lambda: self.tensor(result).copy_(node.op(**args))
        out = self.tensor(result)
        if node.mutated:
            return functools.partial(node.op, **args | {"self": out})
        return lambda: out.copy_(node.op(**args))

    def _call_torch(self, node: Node) -> None:
        for view, value in node.run(self.tensor):
            self.tensor(view).copy_(value)


def _laid_out_like(view: View) -> Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype)


def error_of(fault: int) -> Exception:
    if fault & _BAD_INDEX:
        return IndexError('An index is out of range in compiled code. Run with compile="off" to see where.')
    if fault & _BAD_PARAMETER:
        return RuntimeError(f'{BAD_PARAMETERS} Run with compile="off" to see where.')
    return ZeroDivisionError('Integer division by zero in compiled code. Run with compile="off" to see where.')
