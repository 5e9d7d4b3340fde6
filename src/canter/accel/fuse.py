"""Drops the steps that nothing needs, and inlines values into the loops that read them instead of storing them."""

import operator
from collections import Counter

from canter.accel.graph import Buffer, View
from canter.accel.loops import Element, Expr, Formula, Loop, Step, TorchCall, rewrite

MAX_FORMULA_PARTS = 48  # Longer ones run out of registers, and are shared by fewer loops.
MAX_SLICES = 4  # A value that is read slice by slice is inlined into each reader, and each must be compiled.


def fuse(steps: list[Step], needed: set[Buffer]) -> list[Step]:
    """`needed` are the buffers that must hold their values at the end."""
    steps = _prune(steps, needed)
    readers = Counter(buffer for step in steps for buffer in step.reads)
    loads: Counter[Buffer] = Counter()  # How many of its elements are read, with repeats.
    for step in steps:
        views = {e.view for e in step.elements} if isinstance(step, Loop) else ()
        for buffer in step.reads:
            loads[buffer] += sum(view.numel for view in views if view.buffer == buffer) or buffer.size
    writers = Counter(buffer for step in steps for buffer in step.writes)
    producers: dict[Buffer, Loop] = {}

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
        if isinstance(step, Loop):
            step = Loop(step.target, rewrite(step.value, inline), step.reduction)
            if writers[step.target.view.buffer] == 1 and _can_inline(step):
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


def _can_inline(loop: Loop) -> bool:
    is_plain = not (loop.reduction or loop.target.shift or loop.can_fail)
    return is_plain and loop.target.view.is_whole and len(loop.parts) <= MAX_FORMULA_PARTS


def _is_free(loop: Loop) -> bool:
    """Whether computing the value again costs no more than loading it: a constant, a copy or a cast."""
    value = loop.value
    while isinstance(value, Formula) and value.template == "{0}":
        value = value.args[0]
    return not isinstance(value, Formula) and len(loop.elements) <= 1


def _value_at(producer: Loop, wanted: View) -> Expr | None:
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
