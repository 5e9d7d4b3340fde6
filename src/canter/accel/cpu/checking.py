"""Checks a build against PyTorch before it is used."""

import contextlib
import math

import numpy as np
import torch
from torch import Tensor

from canter.accel.cpu.machine import Machine, Plan
from canter.accel.graph import LARGE_TABLE, Buffer, Graph, Node, NotCompilableError, View

TOLERANCE = 1e-4  # Of the largest number that went into the value.
OUTLIERS = 0.05  # The share of elements that may differ, as when one fused loop rounds and then branches.
_OUT_OF_DOMAIN = (IndexError, ZeroDivisionError, RuntimeError)  # What made-up indices or probabilities may raise.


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
