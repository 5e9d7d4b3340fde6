"""Operations that make tensors or move their elements. An index that comes from a tensor is checked before its use."""

import numpy as np
import torch

from canter.accel.graph import Shape, View
from canter.accel.lower.loops import Builder, Element, Formula, Operand, UnsupportedError, lowers, operand, positions

MAX_SORT_LENGTH = 256  # Every pair is compared, so a longer one is left to PyTorch.


@lowers("zero", "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "empty_strided", "new_empty")
@lowers("new_empty_strided")
def zeros(b: Builder, out: View) -> None:
    b.copy(out, 0)


@lowers("ones", "ones_like", "new_ones")
def ones(b: Builder, out: View) -> None:
    b.copy(out, 1)


@lowers("full", "full_like", "new_full")
def full(b: Builder, out: View, fill_value: float) -> None:
    b.copy(out, fill_value)


@lowers("fill")
def fill(b: Builder, out: View, value: Operand) -> None:
    b.copy(out, value)


@lowers("scalar_tensor")
def scalar_tensor(b: Builder, out: View, s: float) -> None:
    b.copy(out, s)


@lowers("arange")
def arange(b: Builder, out: View, start: float = 0, step: float = 1) -> None:
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64
    b.map("{1} + {0} * {2}", positions(out.shape, [0]), start, step, dtype=dtype, out=out)


@lowers("linspace")
def linspace(b: Builder, out: View, start: Operand, end: Operand, steps: int) -> None:
    share = b.map("{0} / {1}", positions(out.shape, [0]), max(steps - 1, 1), dtype=torch.float64)
    b.map("{1} + {0} * ({2} - {1})", share, start, end, out=out)


@lowers("eye")
def eye(b: Builder, out: View) -> None:
    b.map("{0} == {1}", positions(out.shape, [0]), positions(out.shape, [1]), out=out)


@lowers("tril")
def lower_triangle(b: Builder, out: View, x: View, diagonal: int) -> None:
    b.map("{1} ? {0} : 0", x, _beside_diagonal(b, x, "<=", diagonal), out=out)


@lowers("triu")
def upper_triangle(b: Builder, out: View, x: View, diagonal: int) -> None:
    b.map("{1} ? {0} : 0", x, _beside_diagonal(b, x, ">=", diagonal), out=out)


def _beside_diagonal(b: Builder, x: View, comparison: str, diagonal: int) -> View:
    row, column = (positions(x.shape[-2:], [axis]) for axis in (0, 1))
    return b.map(f"{{1}} - {{0}} {comparison} {{2}}", row, column, diagonal, out=b.empty(row.shape, torch.bool))


@lowers("clone", "_to_copy")
def clone(b: Builder, out: View, x: View) -> None:
    b.copy(out, x)


@lowers("copy")
def copy(b: Builder, out: View, src: Operand) -> None:
    b.copy(out, src)


@lowers("checked_parameters")
def checked_parameters(b: Builder, out: View, x: View, is_valid: View) -> None:
    b.map("valid({1} != 0, &fault) ? {0} : 0", x, is_valid, out=out)


@lowers("cat")
def cat(b: Builder, out: View, tensors: list[View], dim: int) -> None:
    start = 0
    for part in tensors:
        if part.numel:
            b.copy(out.slice(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@lowers("stack")
def stack(b: Builder, out: View, tensors: list[View], dim: int) -> None:
    cat(b, out, [part.unsqueeze(dim) for part in tensors], dim)


@lowers("flip")
def flip(b: Builder, out: View, x: View, dims: list[int]) -> None:
    for axis in dims if x.ndim else []:
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], step=-1)
    b.copy(out, x)


@lowers("roll")
def roll(b: Builder, out: View, x: View, shifts: list[int], dims: list[int]) -> None:
    if not dims or not x.ndim:
        raise UnsupportedError
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        parts = [x.slice(dim, size - shift % size, shift % size), x.slice(dim, 0, size - shift % size)]
        cat(b, x := b.empty(x.shape, x.dtype), parts, dim)
    b.copy(out, x)


@lowers("repeat")
def repeat(b: Builder, out: View, x: View, repeats: list[int]) -> None:
    x = x.expand((1,) * (out.ndim - x.ndim) + x.shape)
    for axis in reversed(range(out.ndim)):  # Split each axis of the result in two: which copy, and where in it.
        out, x = out.split(axis, repeats[axis]), x.unsqueeze(axis)
    b.copy(out, x)


@lowers("constant_pad_nd")
def constant_pad(b: Builder, out: View, x: View, pad: list[int], value: float) -> None:
    b.copy(out, value)
    for from_last, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = -1 - from_last
        length = max(x.shape[axis] + min(before, 0) + min(after, 0), 0)  # Negative padding crops.
        x, out = x.slice(axis, max(-before, 0), length), out.slice(axis, max(before, 0), length)
    b.copy(out, x)


@lowers("select_backward")
def select_backward(b: Builder, out: View, grad_output: View, dim: int, index: int) -> None:
    b.copy(b.copy(out, 0).slice(dim, index % out.shape[dim], 1), grad_output.unsqueeze(dim))


@lowers("slice_backward")
def slice_backward(b: Builder, out: View, grad_output: View, dim: int, start: int, end: int, step: int) -> None:
    chosen = range(out.shape[dim])[start:end:step]
    if len(chosen) < out.shape[dim]:
        b.copy(out, 0)
    b.copy(out.slice(dim, chosen.start, len(chosen), step), grad_output)


@lowers("as_strided_scatter")
def as_strided_scatter(
    b: Builder, out: View, x: View, src: View, size: list[int], stride: list[int], storage_offset: int | None
) -> None:
    """Also what the recorder turns a write to part of a tensor into."""
    if not x.is_whole:
        raise UnsupportedError
    b.copy(out, x)
    b.copy(View(out.buffer, tuple(size), tuple(stride), storage_offset or 0), src)


def checked_offsets(b: Builder, index: View, x: View, axis: int, wraps: bool = False) -> View:
    """Each index as an offset in `x`. They are stored, so no other process can change one after its check."""
    if index.dtype not in (torch.int64, torch.int32) or not x.ndim:
        raise UnsupportedError
    position = "{0} < 0 ? {0} + {1} : {0}" if wraps else "{0}"
    # An index that was expanded, to take whole rows, is checked once for each row.
    template = "in_range(" + position + ", {1}, &fault) * {2}"
    return b.map(template, index.distinct, x.shape[axis], x.strides[axis], dtype=torch.int64).expand(index.shape)


def _along(b: Builder, x: View, dim: int, index: View) -> Element:
    """The elements of `x` that `gather` reads and `scatter` writes."""
    if x.ndim != index.ndim:
        raise UnsupportedError
    shift = checked_offsets(b, index, x, dim)
    return Element(x.slice(dim, 0, 1, step=0)._replace(shape=index.shape), Element(shift))


def _indexed(b: Builder, x: View, indices: list[View | None], wraps: bool) -> Element:
    """The elements of `x[indices]`, where None stands for `:`."""
    shifts = {axis: checked_offsets(b, index, x, axis, wraps) for axis, index in enumerate(indices) if index}
    axes = list(shifts)
    picked: Shape = np.broadcast_shapes(*(shift.shape for shift in shifts.values()))
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # Index axes that lie apart move to the front.
    rest = x.axes([axis for axis in range(x.ndim) if axis not in shifts])
    shape = (*rest.shape[:first], *picked, *rest.shape[first:])
    view = rest._replace(shape=shape, strides=(*rest.strides[:first], *[0] * len(picked), *rest.strides[first:]))
    total, *others = shifts.values()
    for shift in others:
        total = b.map("{0} + {1}", total, shift)
    for _ in rest.shape[first:]:
        total = total.unsqueeze(-1)
    return Element(view, Element(total.expand(shape)))


def put(b: Builder, target: Element, values: Operand, accumulate: bool) -> None:
    value = operand(values, target.view.shape, target.dtype)
    b.assign(target, Formula("{0} + {1}", (target, value), target.dtype) if accumulate else value)


def _on_axis(x: View, dim: int, index: View) -> list[View | None]:
    if not x.ndim:
        raise UnsupportedError
    return [*[None] * (dim % x.ndim), index if index.ndim else index.unsqueeze(0)]


@lowers("gather")
def gather(b: Builder, out: View, x: View, dim: int, index: View) -> None:
    b.assign(Element(out), _along(b, x, dim, index))


@lowers("scatter")
def scatter(
    b: Builder, out: View, x: View, dim: int, index: View, src: View | None = None, value: float = 0, reduce: str = ""
) -> None:
    if reduce not in ("", "add") or (src and src.ndim != index.ndim):
        raise UnsupportedError
    values = src._replace(shape=index.shape) if src else value
    put(b, _along(b, b.copy(out, x), dim, index), values, accumulate=reduce == "add")


@lowers("scatter_add")
def scatter_add(b: Builder, out: View, x: View, dim: int, index: View, src: View) -> None:
    scatter(b, out, x, dim, index, src, reduce="add")


@lowers("sort")
def sort(b: Builder, out: tuple[View, View], x: View, dim: int, descending: bool, stable: bool = False) -> None:
    """Counts the elements that belong before each, which vectorises. Only a stable sort has PyTorch's ties."""
    if not stable or not x.ndim or x.shape[dim] > MAX_SORT_LENGTH:
        raise UnsupportedError
    size, order = x.shape[dim], [*(axis for axis in range(x.ndim) if axis != dim % x.ndim), dim % x.ndim]
    x, pairs = x.axes(order), (size, size)
    is_earlier = b.map("{0} < {1}", positions(pairs, [0]), positions(pairs, [1]), out=b.empty(pairs, x.dtype))
    other, own = x.unsqueeze(-1), x.unsqueeze(-2)
    # NaN counts as the largest.
    above, below = (f"(({a} > {c}) | (({a} != {a}) & ({c} == {c})))" for a, c in (("{0}", "{1}"), ("{1}", "{0}")))
    precedes = b.map(
        f"{below} | (({{2}} != 0) & !{above})",
        *((own, other) if descending else (other, own)),
        is_earlier,
        out=b.empty((*x.shape, size), torch.int32),
    )
    rank = b.empty(x.shape, torch.int32)
    b.reduce("sum", precedes, [x.ndim - 1], rank)
    for result, source in zip(out, (x, positions(x.shape, [x.ndim - 1])), strict=True):
        put(b, _along(b, result.axes(order), -1, rank), source, accumulate=False)


@lowers("index", "_unsafe_index")
def index(b: Builder, out: View, x: View, indices: list[View | None]) -> None:
    b.assign(Element(out), _indexed(b, x, indices, wraps=True))


@lowers("index_put")
def index_put(b: Builder, out: View, x: View, indices: list[View | None], values: View, accumulate: bool) -> None:
    put(b, _indexed(b, b.copy(out, x), indices, wraps=True), values, accumulate)


@lowers("index_select")
def index_select(b: Builder, out: View, x: View, dim: int, index: View) -> None:
    b.assign(Element(out), _indexed(b, x, _on_axis(x, dim, index), wraps=False))


@lowers("index_add")
def index_add(b: Builder, out: View, x: View, dim: int, index: View, source: View, alpha: float) -> None:
    target = _indexed(b, b.copy(out, x), _on_axis(x, dim, index), wraps=False)
    put(b, target, b.map("{0} * {1}", source, alpha), accumulate=True)


@lowers("embedding")
def embedding(b: Builder, out: View, weight: View, indices: View) -> None:
    b.assign(Element(out), _indexed(b, weight, [indices], wraps=False))


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Builder, out: View, grad_output: View, indices: View, padding_idx: int, scale_grad_by_freq: bool
) -> None:
    if scale_grad_by_freq:
        raise UnsupportedError
    put(b, _indexed(b, b.copy(out, 0), [indices], wraps=False), grad_output, accumulate=True)
    if padding_idx >= 0:
        b.copy(out.slice(0, padding_idx, 1), 0)
