"""Cuts a large loop into pieces that threads can take in any order."""

from collections.abc import Callable
from dataclasses import replace

from canter.accel.emit import Kernel, emit
from canter.accel.graph import Buffer, View
from canter.accel.loops import Loop, Repeat, Sweep
from canter.accel.products import THREADS, Product

THREADED_LOOP = 2**16  # The elements from which a second thread pays off.
PIECES = 8
RUN_PIECES = "run_pieces"  # In `threads.h`.
CACHE_LINE = 16  # In elements. Two threads should not write to the same one.


def emit_in_pieces(step: Loop | Sweep | Product | Repeat, home: Callable[[Buffer], Buffer]) -> Kernel:
    """Like `emit`. The pieces are the same for any number of threads, and so are the results."""
    whole = emit(step, home)
    if isinstance(step, Product | Repeat) or not whole.source:
        return whole
    loops = step.loops if isinstance(step, Sweep) else [step]
    if loops[0].target.view.numel < THREADED_LOOP or not _is_divisible(loops, home):
        return whole
    size, grain = loops[0].shape[0], CACHE_LINE if loops[0].target.view.strides[0] == 1 else 1
    length = -(-size // (PIECES * grain)) * grain

    def piece(start: int) -> Kernel:
        parts = [loop.with_views(lambda view: view.slice(0, start, min(length, size - start))) for loop in loops]
        return emit(replace(step, loops=parts) if isinstance(step, Sweep) else parts[0], home)

    pieces = tuple(map(piece, range(0, size, length)))
    return Kernel(RUN_PIECES, [(THREADS, 0), *(each for kernel in pieces for each in kernel.operands)], pieces=pieces)


def _is_divisible(loops: list[Loop], home: Callable[[Buffer], Buffer]) -> bool:
    """Whether no place along the first axis reads or writes what another writes."""

    def at_home(view: View) -> View:
        return view._replace(buffer=home(view.buffer))

    if any(loop.target.shift or not loop.target.view.strides[0] for loop in loops):
        return False
    targets = {at_home(loop.target.view) for loop in loops}
    written = {view.buffer for view in targets}
    rereads = (element for loop in loops for element in loop.elements if home(element.view.buffer) in written)
    return all(not element.shift and at_home(element.view) in targets for element in rereads)
