"""Gives every buffer a place in memory: on top of one that is no longer read, or else in one shared arena."""

from dataclasses import dataclass
from typing import NamedTuple

from canter.accel.graph import Buffer, Graph
from canter.accel.lower.loops import (
    Element,
    LoopNest,
    Step,
    Sweep,
)

ALIGNMENT = 64  # Bytes: a cache line.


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
