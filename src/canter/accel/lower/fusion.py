"""Does a graph's work in fewer passes over memory: `fuse`, then `write_in_place`, then `merge`."""

import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch

from canter.accel.graph import Buffer, View
from canter.accel.lower.loops import (
    Element,
    Expr,
    Formula,
    LoopNest,
    Product,
    Step,
    Sweep,
    TorchCall,
    dense_axes,
    rewrite,
    simplified,
)

MAX_FORMULA_PARTS = 48  # Longer ones run out of registers, and are shared by fewer loops.
MAX_SLICES = 4  # A value that is read slice by slice is inlined into each reader, and each must be compiled.
MAX_SWEEP_PARTS = 160


def fuse(steps: list[Step], needed: set[Buffer], scattered: set[Buffer]) -> list[Step]:
    """Drops the steps that nothing needs, and inlines values into the loops that read them instead of storing them.

    `needed` are the buffers that must hold their values at the end. Those in `scattered` are written into by
    indexing, so a loop that reads one is not put off: the writes could no longer go into the same memory.
    """
    steps = _prune(steps, needed)
    readers = Counter(buffer for step in steps for buffer in step.reads)
    loads: Counter[Buffer] = Counter()  # How many of its elements are read, with repeats.
    for step in steps:
        views = {e.view for e in step.elements} if isinstance(step, LoopNest) else ()
        for buffer in step.reads:
            loads[buffer] += sum(view.numel for view in views if view.buffer == buffer) or buffer.size
    writers = Counter(buffer for step in steps for buffer in step.writes)
    producers: dict[Buffer, LoopNest] = {}

    def inline(element: Element) -> Expr:
        buffer = element.view.buffer
        producer = producers.get(buffer)
        if producer is None or element.shift:
            return element
        computes_once = buffer not in needed and (
            element.view.numel <= buffer.size
            if readers[buffer] == 1
            else readers[buffer] <= MAX_SLICES and loads[buffer] <= buffer.size
        )
        return ((computes_once or _is_free(producer)) and _value_at(producer, element.view)) or element

    fused: list[Step] = []
    for step in steps:
        if isinstance(step, LoopNest):
            step = LoopNest(step.target, rewrite(step.value, inline), step.reduction)
            if writers[step.target.view.buffer] == 1 and _can_inline(step) and scattered.isdisjoint(step.reads):
                producer = producers[step.target.view.buffer] = step.simplified()
                if _is_free(producer):  # Its readers become readers of what it copies.
                    readers.update(dict.fromkeys(step.reads, readers[step.target.view.buffer] - 1))
                    loads.update(dict.fromkeys(step.reads, loads[step.target.view.buffer] - step.target.view.numel))
        fused.append(step)
    return _prune(fused, needed)


def _prune(steps: list[Step], needed: set[Buffer]) -> list[Step]:
    live, kept = set(needed), []
    for step in reversed(steps):
        if not live.isdisjoint(step.writes) or (isinstance(step, TorchCall) and step.node.is_random):
            live |= step.reads
            kept.append(step)
    return kept[::-1]


def _can_inline(loop: LoopNest) -> bool:
    is_plain = not (loop.reduction or loop.target.shift or loop.can_fail)
    return is_plain and loop.target.view.is_whole and len(loop.parts) <= MAX_FORMULA_PARTS


def _is_free(loop: LoopNest) -> bool:
    """Whether computing the value again costs no more than loading it: a constant, a copy or a cast."""
    value = loop.value
    while isinstance(value, Formula) and value.template == "{0}":
        value = value.args[0]
    return not isinstance(value, Formula) and len(loop.elements) <= 1


def _value_at(producer: LoopNest, wanted: View) -> Expr | None:
    """The producer's formula for the elements of `wanted`, unless those wrap around the producer's axes."""
    made = producer.target.view
    if any(stride < 0 for stride in wanted.strides):
        return None

    def index_of(position: int) -> list[int]:
        return [position // stride % size for size, stride in zip(made.shape, made.strides, strict=True)]

    start = index_of(wanted.offset)
    moves = [index_of(stride) for stride in wanted.strides]  # Through the producer, for a step along each axis.
    for axis, size in enumerate(made.shape):
        if start[axis] + sum((n - 1) * move[axis] for n, move in zip(wanted.shape, moves, strict=True)) >= size:
            return None

    def moved(element: Element) -> Element:
        view = element.view
        offset, *strides = (sum(map(operator.mul, index, view.strides)) for index in (start, *moves))
        return Element(View(view.buffer, wanted.shape, tuple(strides), view.offset + offset), element.shift)

    return rewrite(producer.value, moved)


def write_in_place(steps: list[Step], needed: set[Buffer]) -> list[Step]:
    """Where a reduction or a product is only copied, say by `cat`, computes it straight into the copy's target."""
    writers, readers = _users(steps)
    changed: dict[Step, Step | None] = {}
    for copy in steps:
        if not isinstance(copy, LoopNest) or copy.reduction or not isinstance(copy.value, Element) or copy.value.shift:
            continue
        source, target = copy.value.view, copy.target.view
        if source.buffer in needed or len(readers[source.buffer]) > 1 or len(writers[source.buffer]) != 1:
            continue
        (maker,) = writers[source.buffer]
        is_aligned = source.is_whole and copy.simplified().target.view.strides in ((), (1,))
        is_aligned = is_aligned and source.expand(copy.shape).strides == target.expand(copy.shape).strides
        if is_aligned and maker not in changed and _is_tiled(target.buffer, writers[target.buffer]):
            if isinstance(maker, Product):
                changed |= {maker: replace(maker, out=_inside(maker.out, target)), copy: None}
            elif isinstance(maker, LoopNest) and maker.reduction:
                changed |= {maker: replace(maker, target=Element(_inside(maker.target.view, target))), copy: None}
    return [new for step in steps if (new := changed.get(step, step))]


def _inside(view: View, place: View) -> View:
    return view._replace(buffer=place.buffer, offset=place.offset + view.offset)


def _users(steps: list[Step]) -> tuple[dict[Buffer, list[Step]], dict[Buffer, list[Step]]]:
    """The steps that write each buffer, and those that read it."""
    writers, readers = defaultdict(list), defaultdict(list)
    for step in steps:
        for buffer in step.writes:
            writers[buffer].append(step)
        for buffer in step.reads:
            readers[buffer].append(step)
    return writers, readers


def _is_tiled(buffer: Buffer, writers: list[Step]) -> bool:
    """Whether plain loops write each element once, so that their order does not matter."""
    views = [step.target.view for step in writers if isinstance(step, LoopNest) and _is_plain(step)]
    if len(views) < len(writers) or sum(view.numel for view in views) != buffer.size:
        return False
    if len(views) == 1:
        return views[0].is_whole
    is_written = torch.zeros(buffer.size, dtype=torch.bool)
    for view in views:
        view.on(is_written).fill_(True)
    return bool(is_written.all())


def _is_plain(loop: LoopNest) -> bool:
    return not (loop.reduction or loop.target.shift or loop.target.view.buffer in loop.reads)


@dataclass(eq=False)
class _Group:
    time: int
    loops: list[LoopNest] = field(default_factory=list)
    is_read: bool = False  # By a step outside it, which it can then not be moved past.

    def admits(self, loop: LoopNest) -> bool:
        """Whether the loop fits, and reads what the group makes only at the index at which it is made."""
        made = {member.target.view for member in self.loops}
        buffers = {view.buffer for view in made}
        return (
            loop.shape == self.loops[0].shape
            and sum(len(member.parts) for member in [*self.loops, loop]) <= MAX_SWEEP_PARTS
            and all(read.view in made and not read.shift for read in loop.elements if read.view.buffer in buffers)
            and not self._is_crossed_by(loop)
        )

    def _is_crossed_by(self, loop: LoopNest) -> bool:
        """Whether each can walk along memory by itself, but no order of the axes lets both."""
        ours, its = dense_axes(self.loops), dense_axes([loop])
        return bool(ours and its) and ours.isdisjoint(its)


def merge(steps: list[Step], needed: set[Buffer], scattered: set[Buffer]) -> list[Step]:
    """Joins loops of one shape that share data into one pass, which stores only what something else reads.

    A loop joins an earlier group if its inputs are ready by then. If not, a group not yet read moves down to it.
    """
    writers, _ = _users(steps)
    tiled = {buffer for buffer in writers if _is_tiled(buffer, writers[buffer])}
    order: dict[int, Step | _Group] = {}  # By time.
    makers: dict[Buffer, list[_Group]] = defaultdict(list)
    users: dict[Buffer, list[_Group]] = defaultdict(list)
    for time, step in enumerate(steps):
        sources = [group for buffer in step.reads for group in makers[buffer]]
        group = _Group(time)
        may_move = scattered.isdisjoint(step.reads)
        if isinstance(step, LoopNest) and step.target.view.buffer in tiled and may_move and _vectorises(step):
            loop = _squeezed(step)
            ready = max((source.time for source in sources), default=0)
            shared = [buffer for buffer in (*loop.reads, *loop.writes) if buffer.size > 1 or not loop.shape]
            related = sorted({other for buffer in shared for other in users[buffer]}, key=lambda other: -other.time)
            fitting = (other for other in related if (other.time >= ready or not other.is_read) and other.admits(loop))
            group = next(fitting, group)
            if group.time < ready:
                del order[group.time]
                group.time = time
            group.loops.append(loop)
            for buffer in shared:
                users[buffer].append(group)
        order[group.time] = group if group.loops else step
        for source in sources:
            source.is_read |= source is not group
        for buffer in step.writes:
            makers[buffer].append(group)
    return _as_steps(list(order.values()), needed | {buffer for buffer in writers if len(writers[buffer]) > 1})


def _vectorises(loop: LoopNest) -> bool:
    """A loop that does not would keep its whole group from being vectorised."""
    return math.prod(loop.shape) == 1 or not (loop.is_scalar or any(element.shift for element in loop.elements))


def _squeezed(loop: LoopNest) -> LoopNest:
    axes = [axis for axis, size in enumerate(loop.shape) if size > 1]
    return loop if len(axes) == len(loop.shape) else loop.with_views(lambda view: view.axes(axes))


def _as_steps(order: list[Step | _Group], needed: set[Buffer]) -> list[Step]:
    steps: list[Step] = []
    wanted = set(needed)
    for each in reversed(order):
        if isinstance(each, _Group) and len(each.loops) > 1:
            stored = dict.fromkeys(buffer for loop in each.loops for buffer in loop.writes if buffer in wanted)
            steps.append(Sweep(simplified(each.loops), list(stored)))
        else:
            step = each.loops[0] if isinstance(each, _Group) else each
            steps.append(step.simplified() if isinstance(step, LoopNest) else step)
        wanted |= steps[-1].reads
    return steps[::-1]
