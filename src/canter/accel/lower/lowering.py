"""Turns a graph into fused loops and products, with a place in memory for every buffer."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from canter.accel.graph import Buffer, Graph, Node, Scan, View, find
from canter.accel.lower.branches import stages_of
from canter.accel.lower.decompositions import DECOMPOSED, decompose
from canter.accel.lower.emit import C_TYPES, emit
from canter.accel.lower.fusion import fuse, merge, write_in_place
from canter.accel.lower.layout import Fork, Layout, lay_out
from canter.accel.lower.loops import (
    Builder,
    Cursor,
    Element,
    GlobalDraw,
    LoopNest,
    Repeat,
    Rule,
    Step,
    TorchCall,
    UnsupportedError,
)
from canter.accel.lower.operations import RULES

# Other operations on a tensor with no elements are left to PyTorch.
_ACCEPT_EMPTY = ("cat", "slice_backward", "native_batch_norm_backward")
_SCRATCH = Buffer(0, 1, torch.uint8)  # Stands for the arena of a scan's body.
_RENAMED = {"self": "x", "input": "x"}


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    steps: list[Step]
    layout: Layout
    forks: list[Fork]

    @property
    def left_to_pytorch(self) -> list[str]:
        return sorted({step.node.name for step in self.steps if type(step) is TorchCall})

    @property
    def global_draws(self) -> list[str]:
        return sorted({step.node.name for step in self.steps if isinstance(step, GlobalDraw)})


def lower(graph: Graph) -> Lowered:
    builder = Builder()
    needed: set[Buffer] = {view.buffer for view in graph.outputs} | {value.buffer for _, value in graph.writes}
    # Draws keep their order, so none moves ahead of one that has to wait for a value.
    draws = list(itertools.takewhile(lambda node: node.is_noise, (node for node in graph.nodes if node.is_random)))
    for node in (node for node in graph.nodes if node not in draws):
        start = len(builder.steps)
        try:
            if isinstance(node, Scan):
                used = {view.buffer for each in graph.nodes for view in each.operands}
                builder.steps.append(_repeat(builder, node.without_unused(used | needed)))
            else:
                _apply_rule(builder, node)
        except UnsupportedError:
            builder.steps[start:] = [TorchCall(node)]
    scattered = {node.args["self"].buffer for node in graph.nodes if node.name == "index_put_"}
    fused = write_in_place(fuse(builder.steps, needed, scattered), needed)
    steps, forks = list[Step](map(GlobalDraw, draws)), list[Fork]()
    for stage in stages_of(fused):
        bounds = [len(steps)]
        for part in stage:
            others = set(fused).difference(part)
            steps += merge(part, needed.union(*([*step.reads, *step.writes] for step in others)), scattered)
            bounds.append(len(steps))
        forks += [Fork(*bounds)] if len(stage) == 2 else []
    write_backs = [LoopNest(Element(place), Element(value)) for place, value in graph.writes if place.numel]
    return Lowered(graph, *lay_out(graph, steps, write_backs, forks), forks)


def _repeat(builder: Builder, scan: Scan) -> Repeat:
    """The body's kernels read and write slices of the scan's operands and results in place."""
    body, results = lower(scan.body), find(View, scan.results)
    count, layout = results[0].shape[0], body.layout
    scratch = builder.empty([max(layout.arena_bytes, 1)], torch.uint8).buffer

    def moving(view: View) -> Cursor:
        view = view.slice(0, count - 1, count, step=-1) if scan.reverse else view
        return Cursor(view.buffer, view.offset, view.strides[0])

    starts, captured = (
        [Cursor(view.buffer, view.offset) for view in scan.args[name]] for name in ("starts", "captured")
    )
    states, inputs = (buffers := [view.buffer for view in scan.body.inputs])[: len(starts)], buffers[len(starts) :]
    cursors = dict(zip(states, starts, strict=True))  # By the body's buffers.
    cursors |= zip((layout.home(view.buffer) for view in scan.body.outputs), map(moving, results), strict=True)
    cursors |= zip(inputs, [*map(moving, scan.args["sequences"]), *captured], strict=True)
    cursors[_SCRATCH] = Cursor(scratch)

    def locate(buffer: Buffer, offset: int) -> tuple[Buffer, int]:
        offset *= buffer.dtype.itemsize
        if buffer not in cursors and buffer in layout.offsets:
            buffer, offset = _SCRATCH, layout.offsets[buffer] + offset
        cursors.setdefault(buffer, Cursor(buffer))  # The count of threads.
        return Buffer(list(cursors).index(buffer), 0, torch.uint8), offset

    kernels = []
    for step in body.steps:
        if isinstance(step, TorchCall):
            raise UnsupportedError
        kernel = emit(step, layout.home)
        kernels.append(kernel._replace(operands=[locate(*operand) for operand in kernel.operands]))
    return Repeat(
        count, len(starts), tuple(kernels), list(cursors.values()), [scratch, *(view.buffer for view in results)]
    )


def _apply_rule(builder: Builder, node: Node, may_decompose: bool = True) -> None:
    results = [view for view in node.results if view]
    if not any(view.numel for view in results) and not node.is_random:
        return
    if node.name in DECOMPOSED and may_decompose:
        for simpler in decompose(builder, node):
            _apply_rule(builder, simpler, may_decompose=False)
        return
    rule = RULES.get(node.name.removesuffix("_"))
    has_empty_operand = node.name not in _ACCEPT_EMPTY and not all(view.numel for view in node.operands)
    if rule is None or has_empty_operand or any(view.dtype not in C_TYPES for view in [*node.operands, *results]):
        raise UnsupportedError
    args = {_RENAMED.get(name, name): value for name, value in (_defaults(node.op) | node.args).items()}
    args.pop("out", None)
    wanted = _parameters(rule)
    out = node.results[0] if len(node.results) == 1 else node.results
    rule(builder, out, **{name: value for name, value in args.items() if wanted is None or name in wanted})


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {arg.name: arg.default_value for arg in op._schema.arguments if arg.has_default_value()}


@functools.cache
def _parameters(rule: Rule) -> set[str] | None:
    """The names of a rule's arguments; None if it takes any."""
    parameters = inspect.signature(rule).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)
