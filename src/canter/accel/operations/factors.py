"""The forms in which the kernel for products takes its two factors."""

import math
from typing import NamedTuple

from canter.accel.graph import View
from canter.accel.loops import Builder


class Factors(NamedTuple):
    left: View
    right: View
    paired: bool = False  # See `Product`.


def in_bfloat16(b: Builder, left: View, left_axis: int, right: View, right_axis: int) -> Factors:
    """Rounds both. Where the axis that is summed over has an even length, its neighbours become one word."""
    if left.shape[left_axis] % 2:
        left, right = (b.map("bfloat16_({0})", x, out=_empty_like(b, x)) for x in (left, right))
        return Factors(left, right)
    return Factors(_paired(b, left, left_axis), _paired(b, right, right_axis), paired=True)


def _paired(b: Builder, x: View, axis: int) -> View:
    even, odd = (x.slice(axis, start, x.shape[axis] // 2, step=2) for start in (0, 1))
    return b.map("bfloat16_pair({0}, {1})", even, odd, out=_empty_like(b, even))


def _empty_like(b: Builder, x: View) -> View:
    """With its axes in the same order in memory."""
    order = sorted(range(x.ndim), key=lambda axis: -(x.strides[axis] or math.inf))
    return b.empty(x.axes(order).shape, x.dtype).axes([order.index(axis) for axis in range(x.ndim)])
