"""Operations that make tensors, or move their elements to places that are known beforehand."""

import torch

from canter.accel.graph import View
from canter.accel.loops import Builder, Operand, UnsupportedError, positions
from canter.accel.operations.table import lowers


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


@lowers("clone", "_to_copy")
def clone(b: Builder, out: View, x: View) -> None:
    b.copy(out, x)


@lowers("copy")
def copy(b: Builder, out: View, src: Operand) -> None:
    b.copy(out, src)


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


@lowers("repeat")
def repeat(b: Builder, out: View, x: View, repeats: list[int]) -> None:
    x = x.expand((1,) * (out.ndim - x.ndim) + x.shape)
    for axis in reversed(range(out.ndim)):  # Split each axis of the result in two: which copy, and where in it.
        size = x.shape[axis]
        strides = (*out.strides[:axis], out.strides[axis] * size, *out.strides[axis:])
        out = out._replace(shape=(*out.shape[:axis], repeats[axis], size, *out.shape[axis + 1 :]), strides=strides)
        x = x.unsqueeze(axis)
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
