"""Joins loops of one shape that share data into one pass, which stores only what something else reads."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from canter.accel.graph import Buffer, View
from canter.accel.loops import Element, Loop, Step, Sweep, dense_axes, simplified
from canter.accel.products import Product

MAX_SWEEP_PARTS = 160


def write_in_place(steps: list[Step], needed: set[Buffer]) -> list[Step]:
    """Where a reduction or a product is only copied, say by `cat`, computes it straight into the copy's target."""
    writers, readers = _users(steps)
    changed: dict[Step, Step | None] = {}
    for copy in steps:
        if not isinstance(copy, Loop) or copy.reduction or not isinstance(copy.value, Element) or copy.value.shift:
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
            elif isinstance(maker, Loop) and maker.reduction:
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
    views = [step.target.view for step in writers if isinstance(step, Loop) and _is_plain(step)]
    if len(views) < len(writers) or sum(view.numel for view in views) != buffer.size:
        return False
    if len(views) == 1:
        return views[0].is_whole
    is_written = torch.zeros(buffer.size, dtype=torch.bool)
    for view in views:
        view.on(is_written).fill_(True)
    return bool(is_written.all())


def _is_plain(loop: Loop) -> bool:
    return not (loop.reduction or loop.target.shift or loop.target.view.buffer in loop.reads)


@dataclass(eq=False)
class _Group:
    time: int
    loops: list[Loop] = field(default_factory=list)
    is_read: bool = False  # By a step outside it, which it can then not be moved past.

    def admits(self, loop: Loop) -> bool:
        """Whether the loop fits, and reads what the group makes only at the index at which it is made."""
        made = {member.target.view for member in self.loops}
        buffers = {view.buffer for view in made}
        return (
            loop.shape == self.loops[0].shape
            and sum(len(member.parts) for member in [*self.loops, loop]) <= MAX_SWEEP_PARTS
            and all(read.view in made and not read.shift for read in loop.elements if read.view.buffer in buffers)
            and not self._is_crossed_by(loop)
        )

    def _is_crossed_by(self, loop: Loop) -> bool:
        """Whether each can walk along memory by itself, but no order of the axes lets both."""
        ours, its = dense_axes(self.loops), dense_axes([loop])
        return bool(ours and its) and ours.isdisjoint(its)


def merge(steps: list[Step], needed: set[Buffer]) -> list[Step]:
    """A loop joins an earlier group if its inputs are ready by then. If not, a group not yet read moves down to it."""
    writers, _ = _users(steps)
    tiled = {buffer for buffer in writers if _is_tiled(buffer, writers[buffer])}
    order: dict[int, Step | _Group] = {}  # By time.
    makers: dict[Buffer, list[_Group]] = defaultdict(list)
    users: dict[Buffer, list[_Group]] = defaultdict(list)
    for time, step in enumerate(steps):
        sources = [group for buffer in step.reads for group in makers[buffer]]
        group = _Group(time)
        if isinstance(step, Loop) and step.target.view.buffer in tiled and _vectorises(step):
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


def _vectorises(loop: Loop) -> bool:
    """A loop that does not would keep its whole group from being vectorised."""
    return math.prod(loop.shape) == 1 or not (loop.is_scalar or any(element.shift for element in loop.elements))


def _squeezed(loop: Loop) -> Loop:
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
            steps.append(step.simplified() if isinstance(step, Loop) else step)
        wanted |= steps[-1].reads
    return steps[::-1]
