"""Two-dimensional pooling, as reductions over an image's windows."""

import math
from collections.abc import Sequence

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import Builder, Operand, UnsupportedError, lowers, positions
from canter.accel.lower.operations.products import windows_of, with_margins

_WINDOW = [4, 5]  # Its axes.


def _windows(b: Builder, x: View, fill: Operand, size: list[int], stride: list[int], padding: list[int]) -> View:
    """[B, C, H, W] -> [B, C, Y, X, KY, KX]."""
    windows = windows_of(with_margins(b, x, padding, fill), (size[0], size[-1]), stride or size)
    return windows.axes([0, 3, 1, 2, 4, 5])


def _require_plain(x: View, ceil_mode: bool, dilation: Sequence[int] = (1,)) -> None:
    if x.ndim != 4 or ceil_mode or set(dilation) != {1} or not x.dtype.is_floating_point:
        raise UnsupportedError


@lowers("max_pool2d_with_indices")
def max_pool(
    b: Builder,
    out: tuple[View, View],
    x: View,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> None:
    """An index is that of a window's first maximum, or of its last NaN."""
    _require_plain(x, ceil_mode, dilation)
    geometry, beyond = (kernel_size, stride, padding), math.prod(x.shape[2:])
    windows = _windows(b, x, -math.inf, *geometry)
    best = b.reduce("max", windows, _WINDOW, out[0])
    plane = (1, 1, *x.shape[2:])
    places = _windows(b, b.copy(b.empty(plane, torch.int32), positions(plane, [2, 3])), beyond, *geometry)
    is_best = b.map("{0} == {1}", windows, best, out=b.empty(windows.shape, torch.bool))
    is_nan = b.map("{0} != {0}", windows, out=b.empty(windows.shape, torch.bool))
    ranks = b.map("{1} ? -1 - {2} : {0} ? {2} : {3}", is_best, is_nan, places, beyond, dtype=torch.int32)
    b.map("{0} < 0 ? -1 - {0} : {0}", b.reduce("min", ranks, _WINDOW).axes(range(4)), out=out[1])


@lowers("adaptive_max_pool2d")
def adaptive_max_pool(b: Builder, out: tuple[View, View], x: View, output_size: list[int]) -> None:
    if any(size % count for size, count in zip(x.shape[-2:], output_size, strict=True)):
        raise UnsupportedError
    window = [size // count for size, count in zip(x.shape[-2:], output_size, strict=True)]
    max_pool(b, out, x, window, window, [0], [1], ceil_mode=False)


@lowers("avg_pool2d")
def average_pool(
    b: Builder,
    out: View,
    x: View,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> None:
    _require_plain(x, ceil_mode)
    if divisor_override or (any(padding) and not count_include_pad):
        raise UnsupportedError
    b.mean(_windows(b, x, 0, kernel_size, stride, padding), _WINDOW, out)
