"""Padding with an image's own pixels, and sampling between them: what random shifts are made of."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import RULES, Builder, Element, UnsupportedError, lowers
from canter.accel.lower.operations.indexing import put
from canter.accel.lower.operations.products import Results

_BILINEAR, _ZEROS, _BORDER = 0, 0, 1  # ATen's codes for `interpolation_mode` and `padding_mode`.


def _regions(padded: View, x: View, padding: list[int], reflects: bool) -> Iterator[tuple[View, View]]:
    """The middle, sides and corners of the padded image, each with the pixels that it shows."""
    if min(padding) < 0:
        raise UnsupportedError
    stretches = []  # For each axis from the last: where a stretch begins, its length, its first pixel and its step.
    for size, before, after in zip(reversed(x.shape), padding[::2], padding[1::2], strict=False):
        margins = (0, before, before * reflects, -reflects), (before + size, after, size - 1 - reflects, -reflects)
        stretches.append([(before, size, 0, 1), *(each for each in margins if each[1])])
    for region in itertools.product(*stretches):
        part, pixels = padded, x
        for from_last, (start, length, first, step) in enumerate(region):
            part = part.slice(-1 - from_last, start, length)
            pixels = pixels.slice(-1 - from_last, first, length, step)
        yield part, pixels


def _pad(reflects: bool, b: Builder, out: View, x: View, padding: list[int]) -> None:
    for part, pixels in _regions(out, x, padding, reflects):
        b.copy(part, pixels)


def _pad_backward(reflects: bool, b: Builder, out: View, grad_output: View, padding: list[int]) -> None:
    (middle, _), *margins = _regions(grad_output, out, padding, reflects)
    b.copy(out, middle)
    for part, pixels in margins:
        for axis in (axis for axis, stride in enumerate(pixels.strides) if stride < 0):  # Targets run forward.
            part, pixels = (each.slice(axis, each.shape[axis] - 1, each.shape[axis], -1) for each in (part, pixels))
        total = b.reduce("sum", part, [axis for axis, stride in enumerate(pixels.strides) if not stride])
        b.map("{0} + {1}", pixels.distinct, total, out=pixels.distinct)


for _kind, _axes in itertools.product(("replication", "reflection"), (1, 2)):
    RULES[f"{_kind}_pad{_axes}d"] = functools.partial(_pad, _kind == "reflection")
    RULES[f"{_kind}_pad{_axes}d_backward"] = functools.partial(_pad_backward, _kind == "reflection")


class _Neighbour(NamedTuple):
    """Along one axis, the pixel before each point of a grid or the one after it. Each is [B, 1, Y, X]."""

    place: View  # 0 if it lies outside.
    is_inside: View
    weight: View
    slope: View  # Of the weight, by the grid's coordinate.


def _neighbours(b: Builder, coordinate: View, size: int, padding_mode: int, align_corners: bool) -> list[_Neighbour]:
    scale = (size - align_corners) / 2
    point = b.map("({0} + 1) * {1} - {2}", coordinate, scale, 0 if align_corners else 0.5)
    slope = b.map("({0} > 0) & ({0} < {2}) ? {1} : 0" if padding_mode == _BORDER else "{1}", point, scale, size - 1)
    if padding_mode == _BORDER:
        point = b.map("{0} > 0 ? min_({0}, {1}) : 0", point, size - 1)
    before, neighbours = b.map("rounded(floor, {0})", point), []
    for step, weight in enumerate(("1 - ({0} - {1})", "{0} - {1}")):
        is_inside = b.map("({0} + {1} >= 0) & ({0} + {1} < {2})", before, step, size)
        place = b.map("{2} != 0 ? {0} + {1} : 0", before, step, is_inside, out=b.empty(point.shape, torch.int32))
        rise = b.map("{0} * {1}", slope, 2 * step - 1)
        neighbours.append(_Neighbour(place, is_inside, b.map(weight, point, before), rise))
    return neighbours


def _corners(
    b: Builder, x: View, grid: View, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> list[tuple[_Neighbour, ...]]:
    """The four pixels around each point, as a row and a column."""
    if interpolation_mode != _BILINEAR or padding_mode not in (_ZEROS, _BORDER) or x.extent >= 2**31:
        raise UnsupportedError
    across, down = (grid.slice(3, axis, 1).axes([0, 3, 1, 2]) for axis in (0, 1))
    axes = zip((down, across), x.shape[2:], strict=True)
    return list(itertools.product(*(_neighbours(b, *axis, padding_mode, align_corners) for axis in axes)))


def _pixels(b: Builder, x: View, row: _Neighbour, column: _Neighbour) -> Element:
    shape = (*x.shape[:2], *row.place.shape[2:])
    shift = b.map("{0} * {2} + {1} * {3}", row.place, column.place, *x.strides[2:])
    return Element(x.slice(2, 0, 1).slice(3, 0, 1).expand(shape), Element(shift.expand(shape)))


def _if_inside(b: Builder, values: View, row: _Neighbour, column: _Neighbour) -> View:
    return b.map("{1} != 0 ? {0} : 0", values, b.map("{0} * {1}", row.is_inside, column.is_inside))


def _values(b: Builder, x: View, row: _Neighbour, column: _Neighbour) -> View:
    pixels = _pixels(b, x, row, column)
    b.assign(Element(values := b.empty(pixels.view.shape, x.dtype)), pixels)
    return _if_inside(b, values, row, column)


def _weighted_sum(b: Builder, terms: list[tuple[View, View, View]]) -> View:
    products = [b.map("{0} * {1}", values, b.map("{0} * {1}", *weights)) for values, *weights in terms]
    return b.map("{0} + {1} + {2} + {3}", *products)


@lowers("grid_sampler_2d")
def grid_sample(
    b: Builder, out: View, x: View, grid: View, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> None:
    corners = _corners(b, x, grid, interpolation_mode, padding_mode, align_corners)
    b.copy(out, _weighted_sum(b, [(_values(b, x, row, column), row.weight, column.weight) for row, column in corners]))


@lowers("grid_sampler_2d_backward")
def grid_sample_backward(
    b: Builder,
    out: Results,
    grad_output: View,
    x: View,
    grid: View,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> None:
    (of_x, of_grid), corners = out, _corners(b, x, grid, interpolation_mode, padding_mode, align_corners)
    if of_x:
        b.copy(of_x, 0)
        for row, column in corners:
            share = b.map("{0} * {1}", grad_output, b.map("{0} * {1}", row.weight, column.weight))
            put(b, _pixels(b, of_x, row, column), _if_inside(b, share, row, column), accumulate=True)
    if of_grid:
        values = [(_values(b, x, row, column), row, column) for row, column in corners]
        across = _weighted_sum(b, [(each, row.weight, column.slope) for each, row, column in values])
        down = _weighted_sum(b, [(each, row.slope, column.weight) for each, row, column in values])
        for axis, slope in enumerate((across, down)):
            total = b.reduce("sum", b.map("{0} * {1}", slope, grad_output), [1])
            b.copy(of_grid.slice(3, axis, 1).axes([0, 3, 1, 2]), total)
