"""What a graph is lowered to: loop nests and matrix products, and the builder that the rules write them with."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from canter.accel.graph import Buffer, Node, Shape, View

if TYPE_CHECKING:
    from canter.accel.lower.emit import Kernel

AXES = 3  # As in `products.h`.
THREADED_PRODUCT = 2**22  # The multiplications from which a second thread pays off.
THREADS = Buffer(0, 0, torch.int32)  # Stands for the run's count of threads among a kernel's operands.
MULTIPLY, MULTIPLY_PAIRS = "multiply", "multiply_pairs"  # In `products.h`.

POSITIONS = Buffer(0, 0, torch.int64)  # Takes no memory: each element is its own position.
Operand = View | float
_COMBINE = {"sum": "{0} + {1}", "product": "{0} * {1}", "max": "max_({0}, {1})", "min": "min_({0}, {1})"}
NARROW = 4  # An axis this short is unrolled, so that a longer one can be vectorised.
VECTOR = 16  # Elements that a processor handles at once, at most.
LARGE_LOOP = 2**12  # Elements. From here on, walking across memory costs more than a second pass.
LONG_SUM = 256  # Terms. Rounding piles up in a running total, so more are added in double precision.
_SCALAR_CALL = re.compile(r"libm\((?!sqrt)|quotient|modulo")
Rule = Callable[..., object]
"""Called as `rule(builder, out, **arguments)` to write the steps that fill `out`.

`out` is a view, or a tuple for an operation with several results. The arguments are named as in the operation's
schema, except that `self` and `input` are `x`; a rule gets those that it asks for.
"""


RULES: dict[str, Rule] = {}  # By ATen's name, which also stands for the in-place form: "add" for `add_` too.

AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True, eq=False)
class Constant:
    value: float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Element:
    """The element of a view at the loop's index. For a gather or a scatter, `shift` is added to its address."""

    view: View  # Has the shape of the loop.
    shift: "Expr | None" = None

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype


@dataclass(frozen=True, eq=False)
class Formula:
    template: str  # C, with {0}, {1}... for the arguments and {T} for the type.
    args: tuple["Expr", ...]
    dtype: torch.dtype


Expr = Constant | Element | Formula


def walk(expr: Expr) -> Iterator[Expr]:
    yield expr
    if isinstance(expr, Formula):
        for arg in expr.args:
            yield from walk(arg)
    elif isinstance(expr, Element) and expr.shift:
        yield from walk(expr.shift)


def rewrite(expr: Expr, change: Callable[[Element], Expr]) -> Expr:
    """The expression with each of its elements changed."""
    if isinstance(expr, Formula):
        return Formula(expr.template, tuple(rewrite(arg, change) for arg in expr.args), expr.dtype)
    if isinstance(expr, Element):
        return change(Element(expr.view, rewrite(expr.shift, change)) if expr.shift else expr)
    return expr


def cast(expr: Expr, dtype: torch.dtype) -> Expr:
    if expr.dtype == dtype:
        return expr
    is_wrapping = expr.dtype.is_floating_point and dtype == torch.uint8  # C leaves -1.0 to uint8 undefined.
    return Formula("(int64_t){0}" if is_wrapping else "{0}", (expr,), dtype)


@dataclass(frozen=True, eq=False)
class LoopNest:
    """`target = value` at every index. A reduction combines the values along axes where the target has no stride."""

    target: Element
    value: Expr
    reduction: str | None = None

    @property
    def shape(self) -> Shape:
        return self.target.view.shape

    @functools.cached_property
    def parts(self) -> list[Expr]:
        """All the expressions in it, inner ones included."""
        return [*walk(self.value), *(walk(self.target.shift) if self.target.shift else ())]

    @functools.cached_property
    def elements(self) -> list[Element]:
        """The elements that it reads."""
        return [part for part in self.parts if isinstance(part, Element)]

    @functools.cached_property
    def reads(self) -> set[Buffer]:
        return {element.view.buffer for element in self.elements} - {POSITIONS}

    @property
    def writes(self) -> list[Buffer]:
        return [self.target.view.buffer]

    @property
    def can_fail(self) -> bool:
        """Whether it checks an index or a divisor."""
        return any(isinstance(part, Formula) and "fault" in part.template for part in self.parts)

    @property
    def is_scalar(self) -> bool:
        """Whether it calls a function that works on one number at a time."""
        return any(isinstance(part, Formula) and _SCALAR_CALL.search(part.template) for part in self.parts)

    def with_views(self, change: Callable[[View], View]) -> "LoopNest":
        def changed(element: Element) -> Element:
            return Element(change(element.view), element.shift)

        shift = self.target.shift and rewrite(self.target.shift, changed)
        return replace(self, target=Element(change(self.target.view), shift), value=rewrite(self.value, changed))

    def simplified(self) -> "LoopNest":
        return simplified([self])[0]


def dense_axes(loops: list[LoopNest]) -> set[int]:
    """The long axes of large loops of one shape along which every view takes each element, or every other one."""
    shape = loops[0].shape
    if math.prod(shape) < LARGE_LOOP:
        return set()
    views = [element.view for loop in loops for element in (loop.target, *loop.elements)]
    long = (axis for axis, size in enumerate(shape) if size >= VECTOR)
    return {axis for axis in long if all(0 <= view.strides[axis] <= 2 for view in views)}


def simplified(loops: list[LoopNest]) -> list[LoopNest]:
    """The same work on as few axes as all these loops of one shape allow, those with the longest strides first."""
    before = loops[0].shape
    views = [element.view for loop in loops for element in (loop.target, *loop.elements)]
    axes = [axis for axis, size in enumerate(before) if size > 1]
    leading = next((view for view in views if all(view.strides[axis] for axis in axes)), None)
    if leading and not loops[0].target.shift:
        axes.sort(key=lambda axis: -abs(leading.strides[axis]))
    sizes: dict[int, int] = {}  # Each run of axes that every view steps through evenly is kept as its last.
    for outer, axis in zip([None, *axes], axes, strict=False):
        merges = outer is not None and all(view.strides[outer] == view.strides[axis] * before[axis] for view in views)
        sizes[axis] = before[axis] * (sizes.popitem()[1] if merges else 1)
    if list(sizes) == list(range(len(before))):
        return loops
    shape = tuple(sizes.values())
    return [
        loop.with_views(lambda view: View(view.buffer, shape, tuple(view.strides[a] for a in sizes), view.offset))
        for loop in loops
    ]


@dataclass(frozen=True, eq=False)
class Sweep:
    """Loops of one shape, merged into one pass. At each index a later one may use an earlier one's value."""

    loops: list[LoopNest]
    writes: list[Buffer]  # Stored after all values are computed. The other targets stay in registers.

    @functools.cached_property
    def reads(self) -> set[Buffer]:
        made = {loop.target.view.buffer for loop in self.loops}
        return {buffer for loop in self.loops for buffer in loop.reads} - made


@dataclass(frozen=True, eq=False)
class Product:
    """`out[i, rows, column] = sum(left[i, rows, terms] * right[i, terms, column])` over the terms, in float32.

    Rows and terms each have up to three axes, so a convolution is a product whose `left` is a view of overlapping
    windows. The columns of `out` lie side by side; every other stride is free.
    """

    out: View
    left: View
    right: View
    adds: bool = False  # To what `out` holds. Its elements may then overlap, except along the first axis of the rows.
    paired: bool = False  # Each element of the factors is two terms in bfloat16.

    @property
    def reads(self) -> set[Buffer]:
        return {self.left.buffer, self.right.buffer, *([self.out.buffer] if self.adds else [])}

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def multiplications(self) -> int:
        return self.out.numel * math.prod(self.right.shape[1:-1])

    def kernel_fields(self, home: Callable[[Buffer], Buffer]) -> tuple[str, list[tuple[Buffer, int]], tuple[int, ...]]:
        """Its `Kernel`'s source, operands and numbers. All products share a kernel, told its sizes and strides."""
        out, left, right = views = self.out, self.left, self.right
        operands = [(THREADS, 0), *((home(view.buffer), view.offset) for view in views)]
        batch = out.shape[0], *(view.strides[0] for view in views)
        rows = _axes(out.shape[1:-1], out.strides[1:-1], left.strides[1 : out.ndim - 1])
        terms = _axes(right.shape[1:-1], left.strides[out.ndim - 1 :], right.strides[1:-1])
        columns = out.shape[-1], right.strides[-1]
        options = self.adds, self.multiplications >= THREADED_PRODUCT, self.paired
        return MULTIPLY, operands, (*batch, *rows, *terms, *columns, *options)


def _axes(sizes: Sequence[int], one: Sequence[int], other: Sequence[int]) -> list[int]:
    axes = [(1, 0, 0)] * (AXES - len(sizes)) + list(zip(sizes, one, other, strict=True))
    return [number for axis in axes for number in axis]


@dataclass(frozen=True, eq=False)
class TorchCall:
    """An operation that is left to PyTorch."""

    node: Node

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.node.operands}

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.node.results if view]


class GlobalDraw(TorchCall):
    """Noise from PyTorch's generator. It reads nothing, so it is drawn before all other steps."""

    @property
    def reads(self) -> set[Buffer]:
        return set()


class Cursor(NamedTuple):
    """Where a pointer starts, and how far it moves at each repetition, in elements."""

    buffer: Buffer
    offset: int = 0
    stride: int = 0


@dataclass(frozen=True, eq=False)
class Repeat:
    """A scan: runs its kernels `count` times. In them, a buffer's number is a position among the cursors."""

    count: int
    states: int
    body: tuple["Kernel", ...]
    cursors: list[Cursor]  # First the initial states. After a step each points at what one of the next ones wrote.
    writes: list[Buffer]

    @property
    def reads(self) -> set[Buffer]:
        return {cursor.buffer for cursor in self.cursors if cursor.buffer.size} - set(self.writes)


Step = LoopNest | Sweep | Product | Repeat | TorchCall


class UnsupportedError(Exception):
    """Raised by the rule for an operation, to leave this use of it to PyTorch."""


class Builder:
    """Collects steps. Write one small loop after another: they are fused later."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._temporaries = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self._temporaries += 1
        return View.contiguous(Buffer(-self._temporaries, math.prod(shape), dtype), shape)

    def assign(self, target: Element, value: Expr, reduction: str | None = None) -> None:
        if target.view.numel:
            self.steps.append(LoopNest(target, cast(value, target.dtype), reduction))

    def copy(self, out: View, source: Operand) -> View:
        self.assign(Element(out), operand(source, out.shape, out.dtype))
        return out

    def contiguous(self, x: View) -> View:
        """A copy in a new temporary."""
        return self.copy(self.empty(x.shape, x.dtype), x)

    def map(self, template: str, *args: Operand, dtype: torch.dtype | None = None, out: View | None = None) -> View:
        """A formula of broadcast arguments, each cast to `dtype`, which is by default that of the first."""
        views = [arg for arg in args if isinstance(arg, View)]
        dtype = dtype or views[0].dtype
        out = out or self.empty(np.broadcast_shapes(*(view.shape for view in views)), dtype)
        exprs = tuple(operand(arg, out.shape, dtype) for arg in args)
        self.assign(Element(out), Formula(template, exprs, torch.bool if out.dtype == torch.bool else dtype))
        return out

    def reduce(self, reduction: str, x: View, axes: Sequence[int], out: View | None = None) -> View:
        """The "sum", "product", "max" or "min" along these axes, in the type of `out`. `out` may lack those axes."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        out = with_reduced_axes(out, x, axes) if out else self.empty(shape, x.dtype)
        if reduction == "sum" and out.dtype == torch.float32 and x.numel > LONG_SUM * out.numel:
            return self.copy(out, self.reduce("sum", x, axes, self.empty(shape, torch.float64)))
        if x.numel > NARROW * out.numel:
            self.assign(Element(out.expand(x.shape)), Element(x), reduction)
            return out
        terms = [x]
        for axis in axes:
            terms = [term.slice(axis, index, 1) for term in terms for index in range(x.shape[axis])]
        total, *others = (operand(term, out.shape, out.dtype) for term in terms)
        for term in others:
            total = Formula(combining(reduction, out.dtype), (total, term), out.dtype)
        self.assign(Element(out), total)
        return out

    def mean(self, x: View, axes: Sequence[int], out: View | None = None) -> View:
        count = math.prod(x.shape[axis] for axis in axes)
        return self.map("{0} / {1}", self.reduce("sum", x, axes), count, out=out and with_reduced_axes(out, x, axes))


def combining(reduction: str, dtype: torch.dtype) -> str:
    """The template for two terms. GCC 12 vectorises the minimum of two flags wrongly."""
    return (
        _COMBINE[reduction] if dtype != torch.bool else "{0} & {1}" if reduction in ("min", "product") else "{0} | {1}"
    )


def operand(arg: Operand, shape: Shape, dtype: torch.dtype) -> Expr:
    return cast(Element(arg.expand(shape)), dtype) if isinstance(arg, View) else Constant(arg, dtype)


def with_reduced_axes(out: View, x: View, axes: Sequence[int]) -> View:
    """The result of reducing `x`, in the shape that `keepdim=True` gives."""
    if out.ndim < x.ndim:
        for axis in sorted(axes):
            out = out.unsqueeze(axis)
    return out


def positions(shape: Shape, axes: Sequence[int]) -> View:
    """Each element's position along these axes, counted as if they were one."""
    steps = iter(View.contiguous(POSITIONS, [shape[axis] for axis in axes]).strides)
    return View(POSITIONS, shape, tuple(next(steps) if axis in axes else 0 for axis in range(len(shape))))


def lowers(*names: str) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
