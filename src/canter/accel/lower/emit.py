"""Writes each step as a C function. No text from a user's code or data enters the source."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from canter.accel.graph import Buffer, View
from canter.accel.lower.loops import (
    MULTIPLY_PAIRS,
    NARROW,
    POSITIONS,
    THREADS,
    VECTOR,
    Constant,
    Element,
    Expr,
    Formula,
    LoopNest,
    Product,
    Repeat,
    Sweep,
    combining,
    dense_axes,
)

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
THREADED_LOOP = 2**16  # The elements from which a second thread pays off.
PIECES = 8
RUN_PIECES, RUN_BRANCHES = "run_pieces", "run_branches"  # In `threads.h`.
CACHE_LINE = 16  # In elements. Two threads should not write to the same one.
Combine = Callable[[str, str], str]  # Writes a total with one more term.


class Kernel(NamedTuple):
    """Steps that differ only in their operands have the same source, so equal layers are compiled once."""

    source: str  # The parameters and body of a function that returns a fault code.
    operands: list[tuple[Buffer, int]]  # Each pointer, as a buffer and an offset in elements.
    numbers: tuple[int, ...] = ()  # If there are any, a pointer to them is the last parameter.
    body: tuple["Kernel", ...] = ()  # Kernels that it runs. Their schedule follows the numbers.
    pieces: tuple["Kernel", ...] = ()  # Kernels that it shares out among threads.
    branches: tuple[tuple["Kernel", ...], ...] = ()  # Two lists of kernels that it runs side by side.


def emit(step: LoopNest | Sweep | Product | Repeat, home: Callable[[Buffer], Buffer]) -> Kernel:
    if isinstance(step, Product):
        return Kernel(*step.kernel_fields(home), pieces=(Kernel(MULTIPLY_PAIRS, []),) if step.paired else ())
    if isinstance(step, Repeat):
        return _repeating(step, home)
    return LoopWriter(step.loops if isinstance(step, Sweep) else [step], step.writes, home).kernel()


def emit_in_pieces(step: LoopNest | Sweep | Product | Repeat, home: Callable[[Buffer], Buffer]) -> Kernel:
    """Like `emit`, but cuts a large loop into pieces that threads can take in any order.

    The pieces are the same for any number of threads, and so are the results.
    """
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


def _is_divisible(loops: list[LoopNest], home: Callable[[Buffer], Buffer]) -> bool:
    """Whether no place along the first axis reads or writes what another writes."""

    def at_home(view: View) -> View:
        return view._replace(buffer=home(view.buffer))

    if any(loop.target.shift or not loop.target.view.strides[0] for loop in loops):
        return False
    targets = {at_home(loop.target.view) for loop in loops}
    written = {view.buffer for view in targets}
    rereads = (element for loop in loops for element in loop.elements if home(element.view.buffer) in written)
    return all(not element.shift and at_home(element.view) in targets for element in rereads)


def _repeating(repeat: Repeat, home: Callable[[Buffer], Buffer]) -> Kernel:
    count = len(repeat.cursors)
    pointers = [f"p{i}" for i in range(count)]
    source = f"""({", ".join(f"char *{pointer}" for pointer in pointers)}, const int64_t *numbers) {{
char *bases[] = {{{", ".join(pointers)}}};
for (int64_t t = 0; t < numbers[0]; t++) {{
int fault = run_schedule(numbers + {1 + count}, bases);
if (fault) return fault;
for (int i = 0; i < {repeat.states}; i++) bases[i] = bases[{repeat.states} + i];
for (int i = {repeat.states}; i < {count}; i++) bases[i] += numbers[1 + i];
}}
return 0;
}}"""
    strides = (cursor.stride * cursor.buffer.dtype.itemsize for cursor in repeat.cursors)
    operands = [(home(cursor.buffer), cursor.offset) for cursor in repeat.cursors]
    return Kernel(source, operands, (repeat.count, *strides), repeat.body)


class LoopWriter:
    """Writes one pass over memory: a loop nest, or the loops of a sweep."""

    def __init__(self, loops: list[LoopNest], stored: list[Buffer], home: Callable[[Buffer], Buffer]) -> None:
        self._loops, self._home, self._loop = loops, home, loops[0]
        self._target = self._loop.target.view
        self._stores = [loop.target for loop in loops if loop.target.view.buffer in stored]
        # `restrict` allows only one pointer to what is written. This is where it points.
        self._written = {home(store.view.buffer): store.view.offset for store in self._stores[::-1]}
        self._pointers = {operand: f"out{i}" for i, operand in enumerate(self._written.items())}
        self._locals: dict[str, str] = {}  # The name of each value, by its declaration.
        self._made: dict[View, str] = {}  # The values of a sweep's loops so far.

    def kernel(self) -> Kernel:
        if len(self._loops) == 1 and self._copies_onto_itself(self._loop):
            return Kernel("", [])
        return Kernel(self._function(self._body()), list(self._pointers))

    def _function(self, body: str) -> str:
        parameters = ", ".join(f"{C_TYPES[b.dtype]} *restrict {name}" for (b, _), name in self._pointers.items())
        return f"({parameters}) {{\nint fault = 0;\n{body}return fault;\n}}"

    def _body(self) -> str:
        loop = self._loop
        for each in self._loops:
            self._made[each.target.view] = self._value(each.value)
        stores = [(self._place(store), self._made[store.view]) for store in self._stores]
        compute = "".join(f"{declaration.replace('@', name)};\n" for declaration, name in self._locals.items())
        inner = self._innermost()
        outer = [axis for axis in range(len(loop.shape)) if axis not in inner]
        if loop.reduction:
            return self._reduction(loop.reduction, outer, inner[0], compute, *stores[0])
        body = compute + "".join(f"{place} = {value};\n" for place, value in stores)
        if narrow := self._interleaved(outer, inner):
            body = f"UNROLL_FULLY {self._nest(narrow, body)}"
        return self._nest([axis for axis in outer if axis not in narrow] + inner, body)

    def _copies_onto_itself(self, loop: LoopNest) -> bool:
        if not isinstance(loop.value, Element) or loop.value.shift or loop.target.shift:
            return False
        source, target = (view._replace(buffer=self._home(view.buffer)) for view in (loop.value.view, self._target))
        return source == target

    def _innermost(self) -> list[int]:
        """The axis that vectorises best, if there is any: a long one along which neighbours lie side by side."""
        loop = self._loop
        read = {element.view for each in self._loops for element in each.elements} - self._made.keys()
        views = read | {store.view for store in self._stores}

        def cost(axis: int) -> float:
            scattered = sum(view.strides[axis] not in (0, 1) for view in views)
            start_up = VECTOR / 2 * (1 if self._target.strides[axis] else 3)  # A reduction also has lanes to combine.
            return scattered + start_up / loop.shape[axis]

        axes = range(len(loop.shape))
        if loop.target.shift or not axes:
            return list(axes[-1:])
        dense = set() if loop.reduction else dense_axes(self._loops)
        return [min(sorted(dense or axes, reverse=True), key=cost)]

    def _interleaved(self, outer: list[int], inner: list[int]) -> list[int]:
        """A narrow last axis whose elements fill the gaps between those of the innermost, if there is one."""
        strides, shape = self._target.strides, self._loop.shape
        narrow = [axis for axis in outer if strides[axis] == 1 and strides[inner[0]] == shape[axis] <= NARROW]
        reads_itself = any(loop.target.view.buffer in loop.reads for loop in self._loops)  # Then the order matters.
        return [] if self._loop.target.shift or reads_itself else narrow[:1]

    def _nest(self, axes: list[int], body: str) -> str:
        heads = (f"for (int64_t i{a} = 0; i{a} < {self._loop.shape[a]}; i{a}++)\n" for a in axes)
        return f"{''.join(heads)}{{\n{body}}}\n"

    def _reduction(self, reduction: str, outer: list[int], inner: int, compute: str, place: str, value: str) -> str:
        """The order of the arithmetic is spelled out, so the compiler cannot make it depend on alignment."""
        dtype = self._target.dtype
        identity = _literal(_identity(reduction, dtype), dtype)
        kept = [axis for axis in outer if self._target.strides[axis]]
        reduced = [axis for axis in outer if axis not in kept]

        def combine(total: str, term: str) -> str:
            return _typed(combining(reduction, dtype).format(total, term), dtype)

        if self._target.strides[inner]:  # A whole row of totals grows at once.
            start = self._nest([inner], f"{place} = {identity};\n")
            row = self._nest([inner], f"{compute}{place} = {combine(place, value)};\n")
            return self._nest(kept, start + self._nest(reduced, f"UNROLL_4 {row}"))  # A short one stays in registers.
        return self._nest(kept, self._total(combine, identity, reduced, inner, compute, place, value))

    def _total(
        self, combine: Combine, identity: str, reduced: list[int], inner: int, compute: str, place: str, value: str
    ) -> str:
        """One element of a reduction, from a running total in each lane of a vector."""
        size, c_type = self._loop.shape[inner], C_TYPES[self._target.dtype]
        lanes = 4 * VECTOR if size >= 64 * VECTOR else VECTOR if size >= VECTOR else 1
        whole = size - size % lanes

        def across(count: int, first: str) -> str:
            term = (
                f"const int64_t i{inner} = {first} + lane;\n{compute}total[lane] = {combine('total[lane]', value)};\n"
            )
            return f"UNROLL_4 for (int lane = 0; lane < {count}; lane++) {{\n{term}}}\n" if count else ""

        sweep = f"for (int64_t first = 0; first < {whole}; first += {lanes})\n{across(lanes, 'first')}"
        halves = (lanes >> shift for shift in range(1, lanes.bit_length()))
        fold, total = "", "total"
        for half in halves:
            pair = combine(f"{total}[lane]", f"{total}[lane + {half}]")
            total = f"total{half}"
            fold += f"{c_type} {total}[{half}];\n"
            fold += f"UNROLL_2 for (int lane = 0; lane < {half}; lane++) {total}[lane] = {pair};\n"
        start = f"{c_type} total[{lanes}] = {{{', '.join([identity] * lanes)}}};\n"
        terms = self._nest(reduced, sweep + across(size - whole, str(whole)))
        return f"{start}{terms}{fold}{place} = {total}[0];\n"

    def _value(self, expr: Expr) -> str:
        """Every value gets a variable before anything chooses between values: a conditional load stops vectorising."""
        if isinstance(expr, Constant):
            text = _literal(expr.value, expr.dtype)
        elif isinstance(expr, Element):
            if expr.view in self._made:
                return self._made[expr.view]
            text = self._place(expr)
        else:
            text = _typed(self._formula(expr), expr.dtype)
        c_type = "int" if expr.dtype == torch.bool else C_TYPES[expr.dtype]
        return self._locals.setdefault(f"const {c_type} @ = {text}", f"v{len(self._locals)}")

    def _formula(self, formula: Formula) -> str:
        return formula.template.format(*map(self._value, formula.args), T=C_TYPES[formula.dtype])

    def _place(self, element: Element) -> str:
        view = element.view
        terms = [f"i{axis} * {stride}" for axis, stride in enumerate(view.strides) if stride]
        terms += [self._value(element.shift)] if element.shift else []
        if view.buffer == POSITIONS:
            return " + ".join([*terms, str(view.offset)])
        home = self._home(view.buffer)
        near = (at for buffer, at in self._pointers if buffer == home and abs(at - view.offset) < NARROW)
        start = self._written.get(home, next(near, view.offset))  # One pointer shows that neighbours load together.
        pointer = self._pointers.setdefault((home, start), f"in{len(self._pointers)}")
        return f"{pointer}[{' + '.join([*terms, str(view.offset - start)])}]"


def _typed(text: str, dtype: torch.dtype) -> str:
    return f"({text}) != 0" if dtype == torch.bool else text


def _identity(reduction: str, dtype: torch.dtype) -> float:
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    if dtype == torch.bool:
        return reduction == "min"
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(int(bool(value)))
    if not dtype.is_floating_point:
        return str(int(value)) if abs(value) < 2**31 else f"(int64_t){int(value) % 2**64}u"
    return repr(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")
