"""Turns a graph into fused loops and products, with a place in memory for every buffer."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from canter.accel.graph import Buffer, Graph, Node, Scan, View, find
from canter.accel.lower.branches import stages_of
from canter.accel.lower.decompositions import DECOMPOSED, decompose
from canter.accel.lower.emit import C_TYPES, emit
from canter.accel.lower.fusion import fuse, merge, write_in_place
from canter.accel.lower.loops import (
    Builder,
    Cursor,
    Element,
    GlobalDraw,
    LoopNest,
    Repeat,
    Rule,
    Step,
    Sweep,
    TorchCall,
    UnsupportedError,
)
from canter.accel.lower.operations import RULES

ALIGNMENT = 64  # Bytes: a cache line.
# Other operations on a tensor with no elements are left to PyTorch.
_ACCEPT_EMPTY = ("cat", "slice_backward", "native_batch_norm_backward")
_SCRATCH = Buffer(0, 1, torch.uint8)  # Stands for the arena of a scan's body.
_RENAMED = {"self": "x", "input": "x"}


@dataclass(frozen=True)
class Layout:
    homes: dict[Buffer, Buffer]  # For each buffer that reuses another's memory, that other one.
    offsets: dict[Buffer, int]  # In bytes, within one arena, for all others but the inputs.
    arena_bytes: int

    def home(self, buffer: Buffer) -> Buffer:
        """The buffer whose memory this one uses, which may be itself."""
        return self.homes.get(buffer, buffer)


class Fork(NamedTuple):
    """Positions among the steps. Those before `middle` may run beside those from there on."""

    start: int
    middle: int
    stop: int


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


def lay_out(
    graph: Graph, steps: list[Step], write_backs: list[LoopNest], forks: list[Fork]
) -> tuple[list[Step], Layout]:
    """The steps, followed by the write-backs that could not be avoided, and the place of every buffer.

    Memory is reused as soon as it is free, so that the work stays in cache.
    """
    made_at: dict[Buffer, int] = {}  # Times are positions among the steps.
    last_use: dict[Buffer, int] = {}
    for time, step in enumerate([*steps, *write_backs]):
        for buffer in step.writes if time < len(steps) else ():
            made_at.setdefault(buffer, time)
            last_use[buffer] = time
        last_use.update(dict.fromkeys(step.reads, time))
    last_use.update({view.buffer: len(steps) + len(write_backs) for view in graph.outputs if view.numel})
    for start, middle, stop in forks:  # The second branch must not overwrite what the first may still be reading.
        for buffer in (each for step in steps[start:middle] for each in step.reads if made_at.get(each, -1) < start):
            last_use[buffer] = max(last_use[buffer], stop)

    # New state is computed straight into the old, where nothing reads the old any more.
    homes: dict[Buffer, Buffer] = {}
    written = [loop.target.view.buffer for loop in write_backs]
    remaining = []
    for loop, state in zip(write_backs, written, strict=True):
        (value,) = loop.reads
        time, last_read = made_at[value], last_use.get(state, -1)
        is_safe = last_read < time or (last_read == time and _can_overwrite(steps[time], value, state))
        if is_safe and loop.target.view.is_whole and written.count(state) == 1 and value not in homes:
            homes[value] = state
            while len(olds := steps[made_at[value]].reads) == 1 and (old := min(olds)) in made_at and old not in homes:
                # It was changed several times. Each earlier value is computed there too.
                time, maker = made_at[old], steps[made_at[value]]
                is_free = last_read < time or (last_read == time and _can_overwrite(steps[time], old, state))
                if not (is_free and last_use[old] == made_at[value] and _can_overwrite(maker, value, old)):
                    break
                homes[value := old] = state
        else:
            remaining.append(loop.simplified())

    # Likewise, a loop writes over a temporary that it is the last to read.
    for buffer, time in made_at.items():
        if buffer in homes:
            continue
        for old in sorted(steps[time].reads & made_at.keys(), key=lambda old: old.number):
            home = homes.get(old, old)
            is_taken = any(homes.get(other) == home for other in steps[time].writes)
            if home in made_at and last_use[old] == time and not is_taken and _can_overwrite(steps[time], buffer, old):
                homes[buffer] = home
                break
    for buffer, home in homes.items():
        last_use[home] = max(last_use.get(home, 0), last_use[buffer])

    lifetimes = {buffer: range(time, last_use[buffer] + 1) for buffer, time in made_at.items() if buffer not in homes}
    # Nor may it share the first's temporaries, so all that it writes lies apart.
    apart = {homes.get(each, each) for fork in forks for step in steps[fork.middle : fork.stop] for each in step.writes}
    offsets, size = _pack({buffer: times for buffer, times in lifetimes.items() if buffer not in apart})
    further, more = _pack({buffer: times for buffer, times in lifetimes.items() if buffer in apart})
    offsets |= {buffer: size + offset for buffer, offset in further.items()}
    return [*steps, *remaining], Layout(homes, offsets, size + more)


def _can_overwrite(step: Step, new: Buffer, old: Buffer) -> bool:
    """Whether the step reads each element of `old` only just before it would write the same one of `new`."""
    if (old.size, old.dtype) != (new.size, new.dtype) or not isinstance(step, LoopNest | Sweep):
        return False
    loops = step.loops if isinstance(step, Sweep) else [step]
    maker = next(loop for loop in loops if new in loop.writes)
    target = maker.target.view
    if maker.reduction or maker.target.shift or not target.is_whole:
        return False

    def is_in_step(element: Element) -> bool:
        return not element.shift and element.view._replace(buffer=target.buffer) == target

    return all(is_in_step(element) for loop in loops for element in loop.elements if element.view.buffer == old)


def _pack(lifetimes: dict[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """Puts each buffer, in the order of their first writes, in the first gap that fits it."""
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end, and when it is free again.
    total = 0
    for buffer, lifetime in lifetimes.items():
        size = -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        taken = sorted(block for block in taken if block[2] > lifetime.start)
        offset = 0
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        taken.append((offset, offset + size, lifetime.stop))
        total = max(total, offset + size)
    return offsets, total
