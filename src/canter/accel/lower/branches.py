"""Finds work that two threads can do side by side, such as an actor's passes and a critic's.

Small products are not worth sharing one by one, since their operands would cross between cores at every layer.
"""

from collections import defaultdict

from canter.accel.graph import Buffer, View
from canter.accel.lower.loops import THREADED_PRODUCT, LoopNest, Product, Step, TorchCall

LEAST_BRANCH = 2**20  # Multiplications.
Stage = list[list[Step]]
"""One list of steps, or two that do not depend on each other."""


def stages_of(steps: list[Step]) -> list[Stage]:
    """The same steps, in an order that gives the same results."""
    if any(isinstance(step, TorchCall) for step in steps):
        return [[steps]]
    roots = _roots(steps)
    work: dict[int, int] = defaultdict(int)
    for step, own in zip(steps, roots, strict=True):
        if isinstance(step, Product) and len(own) == 1:
            if step.multiplications > THREADED_PRODUCT:
                return [[steps]]
            work[min(own)] += step.multiplications
    sides: list[set[int]] = [set(), set()]
    for root in sorted(work, key=lambda root: -work[root]):
        min(sides, key=lambda side: sum(work[each] for each in side)).add(root)
    if min(sum(work[root] for root in side) for side in sides) < LEAST_BRANCH:
        return [[steps]]
    before, *branches, after = parts = list[Step](), list[Step](), list[Step](), list[Step]()
    for step, own in zip(steps, roots, strict=True):
        parts[0 if not own else 1 if own <= sides[0] else 2 if own <= sides[1] else 3].append(step)
    return [[before], branches, *stages_of(after)]


def _roots(steps: list[Step]) -> list[frozenset[int]]:
    """For each step, the first products that it must wait for. A product that waits for none is one itself."""
    roots: list[frozenset[int]] = []
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for time, step in enumerate(steps):
        earlier = [each for buffer in step.reads for each in writers[buffer]]
        for buffer in step.writes:
            earlier += readers[buffer] + [each for each in writers[buffer] if _may_overlap(step, steps[each])]
        own = frozenset[int]().union(*(roots[each] for each in earlier))
        roots.append(frozenset([time]) if isinstance(step, Product) and not own else own)
        for users, buffers in ((readers, step.reads), (writers, step.writes)):
            for buffer in buffers:
                users[buffer].append(time)
    return roots


def _may_overlap(one: Step, other: Step) -> bool:
    a, b = _written(one), _written(other)
    return a is None or b is None or (a.offset < b.offset + b.extent and b.offset < a.offset + a.extent)


def _written(step: Step) -> View | None:
    """None if that is not one plain stretch of memory."""
    is_plain = isinstance(step, LoopNest) and not step.target.shift
    view = step.out if isinstance(step, Product) else step.target.view if is_plain else None  # type: ignore[union-attr]
    return view if view is not None and min(view.strides, default=0) >= 0 else None
