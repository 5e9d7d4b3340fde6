"""Runs built kernels, and the operations left to PyTorch between them, and checks a build against PyTorch."""

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.accel.cpu.build import Library
from canter.accel.graph import LARGE_TABLE, Buffer, Graph, Node, NotCompilableError, View, convert, find
from canter.accel.lower.emit import RUN_BRANCHES, Kernel, emit_in_pieces
from canter.accel.lower.loops import THREADS, TorchCall
from canter.accel.lower.lowering import Lowered
from canter.accel.trace.draws import BAD_PARAMETERS
from canter.core.native import NativeCall

_BAD_INDEX, _BAD_PARAMETER = 1, 4  # As in `prelude.h`.
_THREADS_BASE, _ARENA_BASE, _FIRST_INPUT_BASE = range(3)
TOLERANCE = 1e-4  # Of the largest number that went into the value.
OUTLIERS = 0.05  # The share of elements that may differ, as when one fused loop rounds and then branches.
_OUT_OF_DOMAIN = (IndexError, ZeroDivisionError, RuntimeError)  # What made-up indices or probabilities may raise.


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


def check_build(plan: Plan) -> None:
    """Compares each stored value with what PyTorch computes from the build's own earlier values.

    So rounding never accumulates, and a kink or a near-tie cannot send the two different ways. The data is made up,
    and the same every time: the verdict depends on the graph alone, so a resumed run is compiled exactly if the
    unbroken one was. A large table is neither copied nor compared, since it may take most of the memory.
    """
    graph, steps = plan.lowered.graph, plan.lowered.steps
    machine, reference = Machine(plan), _Reference(graph)
    generator, tables = torch.Generator().manual_seed(0), graph.tables
    for view in graph.inputs:
        is_table = view.buffer in tables
        reference.values[view.buffer] = values = (_mostly_blank if is_table else _made_up)(view, generator)
        machine.point(view.buffer, values if is_table else values.clone())
    finished_at = {buffer: time for time, step in enumerate(steps) for buffer in step.writes}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for time, (step, action) in enumerate(zip(steps, plan.actions, strict=True)):
            with contextlib.suppress(*_OUT_OF_DOMAIN):
                machine.runner([action])()
            for buffer in step.writes:
                if finished_at[buffer] == time and buffer in reference.producers:
                    built = machine.tensor(View.contiguous(buffer, [buffer.size]))
                    if buffer not in tables and not isinstance(action, Node):
                        reference.compare(buffer, built)
                    reference.values[buffer] = built if buffer in tables else built.clone()
    for place, value in graph.writes:
        if place.buffer not in tables:
            place.on(reference.values[place.buffer]).copy_(reference.read(value))
    for view in [*graph.inputs, *graph.outputs]:
        if view.numel and view.buffer not in tables and not _agree(machine.tensor(view), reference.read(view), scale=0):
            raise NotCompilableError("the build stored a result in the wrong place, which is a bug in Canter")


def _made_up(view: View, generator: torch.Generator) -> Tensor:
    """Signed and small for matrices, so that layers keep their scale; positive for rates, counts and variances."""
    size, dtype = view.buffer.size, view.dtype
    if not dtype.is_floating_point:
        return torch.randint(2, (size,), generator=generator).to(dtype)
    if view.ndim > 1:
        return (torch.randn(size, generator=generator) / math.sqrt(max(*view.shape[-2:], 1))).to(dtype)
    return (0.1 + 0.8 * torch.rand(size, generator=generator)).to(dtype)


def _mostly_blank(view: View, generator: torch.Generator) -> Tensor:
    """Made-up indices are small. The system lends no memory for the zeros beyond them."""
    buffer = view.buffer
    table = torch.from_numpy(np.zeros(buffer.size * buffer.dtype.itemsize, np.uint8)).view(buffer.dtype)
    head = _made_up(view._replace(buffer=buffer._replace(size=LARGE_TABLE // 8)), generator)
    table[: len(head)] = head
    return table


class _Reference:
    """Evaluates the graph with PyTorch, from the values that are known."""

    def __init__(self, graph: Graph) -> None:
        self.producers = {view.buffer: (node, view) for node in graph.nodes for view in node.results if view}
        self.values: dict[Buffer, Tensor] = {}
        self._operands: list[Tensor] = []  # All that the value being compared was computed from.
        self._by_products: dict[Buffer, list[Tensor]] = {}  # The same, for results made along with another one.

    def read(self, view: View) -> Tensor:
        if view.buffer not in self.values:
            node, _ = self.producers[view.buffer]
            first = len(self._operands)
            for result, value in node.run(self.read):
                value = torch.zeros_like(value) if node.is_uninitialised else value  # As the build makes them.
                self.values.setdefault(result.buffer, result.in_memory(value))
                if result.buffer != view.buffer:
                    self._by_products[result.buffer] = self._operands[first:]
        self._operands += [*self._by_products.pop(view.buffer, ()), view.on(self.values[view.buffer])]
        return self._operands[-1]

    def compare(self, buffer: Buffer, built: Tensor) -> None:
        node, view = self.producers[buffer]
        self._operands = []
        try:
            expected = self.read(view)
        except _OUT_OF_DOMAIN:
            return
        actual = view.on(built)
        if not _agree(actual, expected, scale=0) and not _agree(actual, expected, max(map(_largest, self._operands))):
            raise NotCompilableError(f"the build's {node.op} differs from PyTorch's, which is a bug in Canter")


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.is_floating_point() and tensor.numel() else 0


def _agree(actual: Tensor, expected: Tensor, scale: float) -> bool:
    if torch.equal(actual, expected):
        return True
    if not actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
    enough = (1 - OUTLIERS) * actual.numel()
    close = (actual - expected).abs_().sub_(expected.abs(), alpha=TOLERANCE) <= TOLERANCE * scale
    if close.count_nonzero() < enough:  # That missed infinities and NaNs that agree.
        close |= (actual == expected) | (actual.isnan() & expected.isnan())
    return bool(close.count_nonzero() >= enough)
