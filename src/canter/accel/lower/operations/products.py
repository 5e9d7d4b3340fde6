"""Matrix products, and two-dimensional convolutions as products that read the images' windows in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import VECTOR, Builder, Product, UnsupportedError, lowers

# Sizes in multiplications. Small and thin products are plain loops, which fuse with their neighbours.
SMALL_PRODUCT = 2048
THIN_SIDE = 2
# The kernel adds in float32, so a longer sum is cut into stretches, which are then added.
MAX_KERNEL_TERMS, STRETCH = 2**15, 2**13
MANY_PIXELS = 2048  # Of the result. The kernel reads the weights anew for every few hundred, so reorder them first.
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
Results = tuple[View | None, ...]


class Factors(NamedTuple):
    """The two sides of a product, in a form that its kernel takes."""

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


def multiply(b: Builder, left: View, right: View, out: View | None = None) -> View:
    """[..., M, K] times [..., K, N], with at most one leading axis."""
    (m, k), n = left.shape[-2:], right.shape[-1]
    out = out or b.empty((*left.shape[:-1], n), left.dtype)
    if out.dtype != torch.float32 or m * n * k <= SMALL_PRODUCT or min(m, n, k) <= THIN_SIDE:
        terms = b.map("{0} * {1}", left.unsqueeze(-1), right.unsqueeze(-3))
        b.reduce("sum", terms, [terms.ndim - 2], out)
        return out
    if k < MAX_KERNEL_TERMS:
        _by_kernel(b, out, Factors(left, right))
        return out
    parts = b.empty((math.ceil(k / STRETCH), *out.shape), out.dtype)
    for number, start in enumerate(range(0, k, STRETCH)):
        length = min(STRETCH, k - start)
        factors = Factors(left.slice(left.ndim - 1, start, length), right.slice(right.ndim - 2, start, length))
        _by_kernel(b, parts.slice(0, number, 1).axes(range(1, parts.ndim)), factors)
    b.reduce("sum", parts, [0], out)
    return out


def _by_kernel(b: Builder, out: View, factors: Factors) -> None:
    """Computes the product or its transpose, whichever is quicker."""
    left, right, paired = factors
    as_given = _batched(out), _batched(left), _batched(right)
    transposed = tuple(_batched(view).axes([0, 2, 1]) for view in (out, right, left))
    target, left, right = min(as_given, transposed, key=lambda views: _cycles(*views))
    result = target if target.strides[-1] == 1 else b.empty(target.shape, target.dtype)
    b.steps.append(Product(result, left, right, paired=paired))
    if result is not target:
        b.copy(target, result)


def _batched(x: View) -> View:
    return x if x.ndim == 3 else x.unsqueeze(0)


def _cycles(out: View, left: View, right: View) -> float:
    """Estimates the kernel's time. It is least for whole vectors of columns that need no transposing."""
    (m, k), n = left.shape[1:], right.shape[2]
    vectors = math.ceil(n / VECTOR)  # Narrower ones lead to the same choices.
    height, per_vector = (4, 0.5) if vectors >= 4 else (8, 0.6)
    packing = 1.5 if right.strides[2] == 1 else 6 if right.strides[1] == 1 and k >= VECTOR else VECTOR
    reordering = 0 if out.strides[2] == 1 else 1.5 * m * n
    return k * vectors * (math.ceil(m / height) * height * per_vector + packing) + reordering


@lowers("mm", "bmm")
def mm(b: Builder, out: View, x: View, mat2: View) -> None:
    multiply(b, x, mat2, out)


@lowers("bfloat16_product")
def bfloat16_product(b: Builder, out: View, left: View, right: View) -> None:
    _by_kernel(b, out, in_bfloat16(b, left, -1, right, -2))


@lowers("addmm")
def addmm(b: Builder, out: View, x: View, mat1: View, mat2: View, beta: float, alpha: float) -> None:
    # The bias is added afterwards, in the same loop as whatever activation follows.
    b.map("{1} * {0} + {3} * {2}" if beta else "{1} * {0}", multiply(b, mat1, mat2), alpha, x, beta, out=out)


@lowers("baddbmm")
def baddbmm(b: Builder, out: View, x: View, batch1: View, batch2: View, beta: float, alpha: float) -> None:
    addmm(b, out, x, batch1, batch2, beta, alpha)


@lowers("mv")
def mv(b: Builder, out: View, x: View, vec: View) -> None:
    b.reduce("sum", b.map("{0} * {1}", x, vec), [1], out)


@lowers("dot")
def dot(b: Builder, out: View, x: View, tensor: View) -> None:
    b.reduce("sum", b.map("{0} * {1}", x, tensor), [0], out)


@lowers("vdot")
def vdot(b: Builder, out: View, x: View, other: View) -> None:
    dot(b, out, x, other)


@lowers("convolution")
def convolution(
    b: Builder,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
) -> None:
    if x.ndim == 3:  # A line is an image one pixel high.
        out, x, weight = (each.unsqueeze(2) for each in (out, x, weight))
        stride, padding = [1, *stride], [0, *padding]
    _require_plain(x, dilation, transposed, groups)
    _convolve(b, out, Factors(x, weight), bias, stride, padding)


@lowers("convolution_backward")
def convolution_backward(
    b: Builder,
    out: Results,
    grad_output: View,
    x: View,
    weight: View,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
) -> None:
    of_x, of_weight, of_bias = out
    if x.ndim == 3:
        grad_output, x, weight = (each.unsqueeze(2) for each in (grad_output, x, weight))
        of_x, of_weight = (each and each.unsqueeze(2) for each in (of_x, of_weight))
        stride, padding = [1, *stride], [0, *padding]
    _require_plain(x, dilation, transposed, groups)
    if of_bias:
        b.reduce("sum", grad_output, [0, 2, 3], of_bias)
    if of_weight:
        _weight_gradient(b, of_weight, Factors(x, grad_output), stride, padding)
    if of_x:
        _image_gradient(b, of_x, Factors(grad_output, weight), stride, padding)


@lowers("bfloat16_convolution")
def bfloat16_convolution(b: Builder, out: View, x: View, weight: View, stride: list[int], padding: list[int]) -> None:
    _require_plain(x)
    _convolve(b, out, in_bfloat16(b, x, 1, weight, 1), None, stride, padding)


@lowers("bfloat16_convolution_backward")
def bfloat16_convolution_backward(
    b: Builder, out: Results, grad_output: View, x: View, weight: View, stride: list[int], padding: list[int]
) -> None:
    _require_plain(x)
    of_x, of_weight = out
    if of_weight:
        _weight_gradient(b, of_weight, in_bfloat16(b, x, 0, grad_output, 0), stride, padding)
    if of_x:
        _image_gradient(b, of_x, in_bfloat16(b, grad_output, 1, weight, 0), stride, padding)


def _convolve(
    b: Builder, out: View, factors: Factors, bias: View | None, stride: list[int], padding: list[int]
) -> None:
    x, weight, paired = factors
    windows, filters = _windows_of(_with_margins(b, x, padding), weight.shape, stride), weight.axes([1, 2, 3, 0])
    result = b.empty(out.axes(CHANNELS_LAST).shape, out.dtype)
    if result.numel >= MANY_PIXELS * weight.shape[0]:
        terms = _widest_first(windows, 3, 4, 5)
        windows = windows.axes([0, 1, 2, *terms])
        filters = b.contiguous(filters.axes([*(axis - 3 for axis in terms), 3]))
    b.steps.append(Product(result.unsqueeze(0), windows.unsqueeze(0), filters.unsqueeze(0), paired=paired))
    if bias:
        b.map("{0} + {1}", result, bias, out=out.axes(CHANNELS_LAST))
    else:
        b.copy(out.axes(CHANNELS_LAST), result)


def _weight_gradient(b: Builder, out: View, factors: Factors, stride: list[int], padding: list[int]) -> None:
    """The sum of all windows, each weighted by its pixel of the gradient."""
    x, gradient, paired = factors
    windows, gradient = _windows_of(_with_margins(b, x, padding), out.shape, stride), gradient.axes(CHANNELS_LAST)
    gradient = gradient if gradient.strides[-1] == 1 else b.contiguous(gradient)
    rows = _widest_first(windows, 3, 4, 5)
    windows, target = windows.axes([*rows, 0, 1, 2]), out.axes([*(axis - 2 for axis in rows), 0])
    result = b.empty(target.shape, target.dtype)
    b.steps.append(Product(result.unsqueeze(0), windows.unsqueeze(0), gradient.unsqueeze(0), paired=paired))
    b.copy(target, result)


def _image_gradient(b: Builder, out: View, factors: Factors, stride: list[int], padding: list[int]) -> None:
    """Each pixel of the result's gradient adds to its window, one line of the filter at a time."""
    gradient, weight, paired = factors
    image, gradient = _blank(b, out, padding), gradient.axes(CHANNELS_LAST)
    lines = _lines(_windows_of(image, weight.shape, stride).axes([4, 0, 1, 2, 5, 3]))  # [KY, B, Y, X, KX * C]
    filters = _lines(b.contiguous(weight.axes([2, 0, 3, 1])))  # [KY, O, KX * C]
    gradient = gradient.expand((weight.shape[2], *gradient.shape))
    b.steps.append(Product(lines, gradient, filters, adds=True, paired=paired))
    b.copy(out, _inside(image, padding))


def _require_plain(x: View, dilation: Sequence[int] = (1,), transposed: bool = False, groups: int = 1) -> None:
    if x.ndim != 4 or x.dtype != torch.float32 or set(dilation) != {1} or groups != 1 or transposed:
        raise UnsupportedError


def _pair(numbers: Sequence[int]) -> tuple[int, int]:
    """One number stands for both axes."""
    return numbers[0], numbers[-1]


def _blank(b: Builder, like: View, padding: list[int]) -> View:
    """Room for an image and its margins, with each pixel's channels side by side. [B, C, H, W]."""
    (count, channels, height, width), (above, beside) = like.shape, _pair(padding)
    image = b.empty((count, height + 2 * above, width + 2 * beside, channels), like.dtype)
    return b.copy(image, 0).axes(CHANNELS_FIRST)


def _inside(image: View, padding: list[int]) -> View:
    for axis, margin in enumerate(_pair(padding), start=2):
        image = image.slice(axis, margin, image.shape[axis] - 2 * margin)
    return image


def _with_margins(b: Builder, x: View, padding: list[int]) -> View:
    if not any(padding):
        return x
    image = _blank(b, x, padding)
    b.copy(_inside(image, padding), x)
    return image


def _windows_of(image: View, size: Sequence[int], stride: list[int]) -> View:
    """[B, C, H, W] -> [B, Y, X, C, KY, KX], without a copy."""
    (count, channels, height, width), (*_, tall, wide), (down, across) = image.shape, size, _pair(stride)
    of_image, of_channel, of_line, of_pixel = image.strides
    return image._replace(
        shape=(count, (height - tall) // down + 1, (width - wide) // across + 1, channels, tall, wide),
        strides=(of_image, down * of_line, across * of_pixel, of_channel, of_line, of_pixel),
    )


def _lines(x: View) -> View:
    """Joins the last two axes, which are contiguous."""
    return x._replace(shape=(*x.shape[:-2], x.shape[-2] * x.shape[-1]), strides=(*x.strides[:-2], 1))


def _widest_first(x: View, *axes: int) -> list[int]:
    """These axes, from the longest stride to the shortest."""
    return sorted(axes, key=lambda axis: -x.strides[axis])
