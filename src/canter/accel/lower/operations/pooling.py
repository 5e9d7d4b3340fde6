"""Pooling in one or two dimensions, as reductions over an image's windows. Small tables say where the windows lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import Builder, Element, Formula, Operand, UnsupportedError, lowers, positions
from canter.accel.lower.operations.indexing import checked_offsets, put
from canter.accel.lower.operations.products import CHANNELS_LAST

_TAPS = [3, 4]  # Among the axes of all loops here, which are [B, Y, X, KY, KX, C].


class _Axis(NamedTuple):
    """The windows along an image's height or width. Each table broadcasts to the loops' axes."""

    places: View  # Of each tap of each window. One that falls outside repeats its nearest neighbour.
    is_inside: View
    divisor: View  # Of each window's sum.


def _axis(b: Builder, axis: int, size: int, first: View, stop: View, taps: int, margin: int = 0) -> _Axis:
    """Windows from `first` to `stop`, which may reach beyond the image. A mean counts what is within `margin`."""
    tap = b.map("{0} + {1}", first, _counting(_TAPS[axis], taps))
    end = b.map("min_({0}, {1})", stop, size)
    return _Axis(
        b.map("max_(min_({0}, {1} - 1), 0)", tap, end, dtype=torch.int32),
        b.map("({0} >= 0) & ({0} < {1})", tap, end, out=b.empty(tap.shape, torch.bool)),
        b.map("min_({0}, {2}) - max_({1}, {3})", stop, first, size + margin, -margin),
    )


def _counting(axis: int, count: int) -> View:
    return positions(tuple(count if each == axis else 1 for each in range(6)), [axis])


def _regular(
    b: Builder, x: View, pooled: View, size: list[int], stride: list[int], padding: list[int], counts_pad: bool = False
) -> list[_Axis]:
    """`ceil_mode` shows only in the shape of the result."""
    axes = []
    for axis, at in enumerate((0, -1)):  # One number may stand for both axes.
        first = b.map("{0} * {1} - {2}", _counting(1 + axis, pooled.shape[axis - 2]), (stride or size)[at], padding[at])
        stop = b.map("{0} + {1}", first, size[at])
        axes.append(_axis(b, axis, x.shape[axis - 2], first, stop, size[at], padding[at] * counts_pad))
    return axes


def _adaptive(b: Builder, x: View, pooled: View) -> list[_Axis]:
    axes = []
    for axis, (size, count) in enumerate(zip(x.shape[-2:], pooled.shape[-2:], strict=True)):
        bounds = "{0} * {1} / {2}", "(({0} + 1) * {1} - 1) / {2} + 1"
        first, stop = (b.map(each, _counting(1 + axis, count), size, count) for each in bounds)
        widest = (size + count - math.gcd(size, count) - 1) // count + 1
        axes.append(_axis(b, axis, size, first, stop, widest))
    return axes


def _spread(x: View) -> View:
    """[B, C, Y, X] or [C, Y, X] -> [B, Y, X, 1, 1, C]."""
    return (x if x.ndim == 4 else x.unsqueeze(0)).axes(CHANNELS_LAST).unsqueeze(3).unsqueeze(3)


def _side_by_side(b: Builder, x: View) -> View:
    """Spread, and with each pixel's channels next to each other, so that a tap takes whole vectors."""
    x = _spread(x)
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else b.contiguous(x)


def _windows(image: View, axes: Sequence[_Axis]) -> Element:
    rows, columns = (axis.places for axis in axes)
    shape = image.shape[0], rows.shape[1], columns.shape[2], rows.shape[3], columns.shape[4], image.shape[5]
    template = f"{{0}} * (int64_t){image.strides[1]} + {{1}} * (int64_t){image.strides[2]}"
    shift = Formula(template, (Element(rows.expand(shape)), Element(columns.expand(shape))), torch.int64)
    return Element(image.slice(1, 0, 1).slice(2, 0, 1).expand(shape), shift)


def _read(b: Builder, image: View, axes: Sequence[_Axis]) -> View:
    """Call it for each use: with only one reader, the windows are never stored."""
    windows = _windows(image, axes)
    b.assign(Element(out := b.empty(windows.view.shape, windows.dtype)), windows)
    return out


def _max_pool(b: Builder, out: tuple[View, View], x: View, axes: Sequence[_Axis]) -> None:
    """An index is that of a window's first maximum, or of its last NaN."""
    image, (rows, columns) = _side_by_side(b, x), axes
    b.copy(_spread(out[0]), best := b.reduce("max", _read(b, image, axes), _TAPS))

    def flags(template: str) -> View:
        return b.map(template, windows := _read(b, image, axes), best, out=b.empty(windows.shape, torch.bool))

    places = b.map("{0} * {2} + {1}", rows.places, columns.places, x.shape[-1])
    is_best, is_nan, beyond = flags("{0} == {1}"), flags("{0} != {0}"), math.prod(x.shape[-2:])
    ranks = b.map("{1} ? -1 - {2} : {0} ? {2} : {3}", is_best, is_nan, places, beyond, dtype=torch.int32)
    b.map("{0} < 0 ? -1 - {0} : {0}", b.reduce("min", ranks, _TAPS), out=_spread(out[1]))


@lowers("max_pool2d_with_indices")
def max_pool(
    b: Builder,
    out: tuple[View, View],
    x: View,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> None:
    if set(dilation) != {1}:
        raise UnsupportedError
    _max_pool(b, out, x, _regular(b, x, out[0], kernel_size, stride, padding))


@lowers("adaptive_max_pool2d")
def adaptive_max_pool(b: Builder, out: tuple[View, View], x: View) -> None:
    _max_pool(b, out, x, _adaptive(b, x, out[0]))


@lowers("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def max_pool_backward(b: Builder, out: View, grad_output: View, indices: View) -> None:
    if out.strides[-2] != out.shape[-1] * out.strides[-1]:  # An index counts along all lines, end to end.
        raise UnsupportedError
    pixels = b.copy(out, 0).slice(-1, 0, math.prod(out.shape[-2:]))
    corner = out.slice(-2, 0, 1).slice(-1, 0, 1).expand(grad_output.shape)
    target = Element(corner, Element(checked_offsets(b, indices, pixels, -1)))
    put(b, target, grad_output, accumulate=True)


def _divisor(b: Builder, axes: Sequence[_Axis], dtype: torch.dtype, override: int | None) -> Operand:
    if not dtype.is_floating_point:
        raise UnsupportedError
    return override or b.map("{0} * {1}", *(axis.divisor for axis in axes), dtype=dtype)


def _inside(b: Builder, values: View, axes: Sequence[_Axis]) -> View:
    return b.map("{1} != 0 ? {0} : 0", values, b.map("{0} & {1}", *(axis.is_inside for axis in axes)))


def _average(b: Builder, out: View, x: View, axes: Sequence[_Axis], divisor: int | None = None) -> None:
    totals = b.reduce("sum", _inside(b, _read(b, _side_by_side(b, x), axes), axes), _TAPS)
    b.map("{0} / {1}", totals, _divisor(b, axes, x.dtype, divisor), out=_spread(out))


def _average_backward(b: Builder, out: View, gradient: View, axes: Sequence[_Axis], divisor: int | None = None) -> None:
    shares = b.map("{0} / {1}", _spread(gradient), _divisor(b, axes, out.dtype, divisor))
    total = b.copy(b.empty(_spread(out).shape, out.dtype), 0)
    put(b, _windows(total, axes), _inside(b, shares, axes), accumulate=True)
    b.copy(_spread(out), total)


@lowers("avg_pool2d", "avg_pool2d_backward")
def average_pool(
    b: Builder,
    out: View,
    x: View,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    grad_output: View | None = None,
) -> None:
    axes = _regular(b, x, grad_output or out, kernel_size, stride, padding, count_include_pad)
    (_average_backward if grad_output else _average)(b, out, grad_output or x, axes, divisor_override)


@lowers("_adaptive_avg_pool2d")
def adaptive_average_pool(b: Builder, out: View, x: View) -> None:
    _average(b, out, x, _adaptive(b, x, out))


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(b: Builder, out: View, grad_output: View) -> None:
    _average_backward(b, out, grad_output, _adaptive(b, out, grad_output))
