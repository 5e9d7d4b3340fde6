"""Operations that combine the elements along some axes."""

import functools
import math

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import RULES, Builder, UnsupportedError, lowers, positions, with_reduced_axes

Dim = int | list[int] | None


def _axes(x: View, dim: Dim) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in dims) if x.ndim else []


def _reduce(reduction: str, b: Builder, out: View, x: View, dim: Dim = None) -> None:
    b.reduce(reduction, x, _axes(x, dim), out)


def _any_or_all(reduction: str, b: Builder, out: View, x: View, dim: Dim = None) -> None:
    if dim == []:
        raise UnsupportedError
    b.reduce(reduction, b.map("{0}", x, dtype=torch.bool), _axes(x, dim), out)


def _arg_extreme(reduction: str, b: Builder, out: View, x: View, dim: Dim = None, best: View | None = None) -> None:
    """The first position of the extreme value, which is NaN if any is."""
    axes = _axes(x, dim)
    best = b.reduce(reduction, x, axes, best)
    is_best = b.map("({0} == {1}) | ({0} != {0})", x, best, out=b.empty(x.shape, torch.bool))
    last = x.numel // out.numel - 1
    b.reduce("min", b.map("{0} ? {1} : {2}", is_best, positions(x.shape, axes), last, dtype=torch.int64), axes, out)


def _extreme(reduction: str, b: Builder, out: View | tuple[View, View], x: View, dim: Dim = None) -> None:
    if isinstance(out, View):
        _reduce(reduction, b, out, x)
    else:
        _arg_extreme(reduction, b, out[1], x, dim, best=out[0])


RULES.update(
    sum=functools.partial(_reduce, "sum"),
    prod=functools.partial(_reduce, "product"),
    amax=functools.partial(_reduce, "max"),
    amin=functools.partial(_reduce, "min"),
    any=functools.partial(_any_or_all, "max"),
    all=functools.partial(_any_or_all, "min"),
    argmax=functools.partial(_arg_extreme, "max"),
    argmin=functools.partial(_arg_extreme, "min"),
    max=functools.partial(_extreme, "max"),
    min=functools.partial(_extreme, "min"),
)


@lowers("mean")
def mean(b: Builder, out: View, x: View, dim: Dim = None) -> None:
    b.mean(b.map("{0}", x, dtype=out.dtype), _axes(x, dim), out)


def _moments(b: Builder, x: View, axes: list[int], correction: float | None) -> tuple[View, View]:
    """Variance and mean, in double precision like PyTorch's: the spread may be tiny beside the mean."""
    x = b.map("{0}", x, dtype=torch.float64)
    centre = b.mean(x, axes)
    squares = b.reduce("sum", b.map("({0} - {1}) * ({0} - {1})", x, centre), axes)
    freedom = max(x.numel // centre.numel - (1 if correction is None else correction), 0)
    return b.map("{0} / {1}", squares, freedom), centre


def _variance(
    template: str,
    b: Builder,
    out: View | tuple[View, View],
    x: View,
    dim: Dim = None,
    correction: float | None = None,
    unbiased: bool = True,
) -> None:
    axes = _axes(x, dim)
    variance, centre = _moments(b, x, axes, correction if unbiased else 0)
    b.map(template, variance, out=with_reduced_axes(out if isinstance(out, View) else out[0], x, axes))
    if not isinstance(out, View):
        b.copy(with_reduced_axes(out[1], x, axes), centre)


RULES.update(dict.fromkeys(("var", "var_mean"), functools.partial(_variance, "{0}")))
RULES.update(dict.fromkeys(("std", "std_mean"), functools.partial(_variance, "libm(sqrt, {0})")))


@lowers("linalg_vector_norm")
def vector_norm(b: Builder, out: View, x: View, ord: float, dim: Dim) -> None:
    axes = _axes(x, dim)
    if ord == 2:
        squares = b.reduce("sum", b.map("{0} * {0}", x, dtype=out.dtype), axes)
        b.map("libm(sqrt, {0})", squares, out=with_reduced_axes(out, x, axes))
    elif ord in (1, math.inf):
        b.reduce("sum" if ord == 1 else "max", b.map("abs_({0})", x), axes, out)
    else:
        raise UnsupportedError


@lowers("cumsum")
def cumsum(b: Builder, out: View, x: View, dim: int) -> None:
    if not x.ndim:
        raise UnsupportedError
    total = b.empty(x.shape, torch.float64 if out.dtype.is_floating_point else out.dtype)
    b.copy(total, b.map("{0}", x, dtype=out.dtype))
    earlier, later = (total.slice(dim, start, x.shape[dim] - 1) for start in (0, 1))
    b.map("{0} + {1}", earlier, later, out=later)  # Loops count upward, so each sum is ready for the next.
    b.copy(out, total)


@lowers("_softmax")
def softmax(b: Builder, out: View, x: View, dim: int) -> None:
    axes = _axes(x, dim)
    weights = b.map("exp_({0} - {1})", x, b.reduce("max", x, axes))
    b.map("{0} / {1}", weights, b.reduce("sum", weights, axes), out=out)


@lowers("_safe_softmax")
def safe_softmax(b: Builder, out: View, x: View, dim: int) -> None:
    """Attention's. Where every score is masked, it gives zeros."""
    softmax(b, usual := b.empty(x.shape, x.dtype), x, dim)
    b.map("{1} == -INFINITY ? 0 : {0}", usual, b.reduce("max", x, _axes(x, dim)), out=out)


def _log_total(b: Builder, x: View, peak: View, axes: list[int]) -> View:
    return b.map("log_({0})", b.reduce("sum", b.map("exp_({0} - {1})", x, peak), axes))


@lowers("_log_softmax")
def log_softmax(b: Builder, out: View, x: View, dim: int) -> None:
    axes = _axes(x, dim)
    peak = b.reduce("max", x, axes)
    b.map("{0} - {1} - {2}", x, peak, _log_total(b, x, peak, axes), out=out)


@lowers("logsumexp")
def logsumexp(b: Builder, out: View, x: View, dim: Dim) -> None:
    axes, x = _axes(x, dim), b.map("{0}", x, dtype=out.dtype)
    peak = b.map("abs_({0}) == INFINITY ? 0 : {0}", b.reduce("max", x, axes))
    b.map("{0} + {1}", _log_total(b, x, peak, axes), peak, out=with_reduced_axes(out, x, axes))


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, out: View, grad_output: View, output: View, dim: int) -> None:
    expected = b.reduce("sum", b.map("{0} * {1}", grad_output, output), _axes(output, dim))
    b.map("{1} * ({0} - {2})", grad_output, output, expected, out=out)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, out: View, grad_output: View, output: View, dim: int) -> None:
    b.map("{0} - exp_({1}) * {2}", grad_output, output, b.reduce("sum", grad_output, _axes(output, dim)), out=out)
