"""Layer, group and batch normalisation, which differ in the axes that they take their statistics along."""

from collections.abc import Sequence

from canter.accel.graph import View
from canter.accel.lower.loops import Builder, lowers
from canter.accel.lower.operations.products import Results


def _statistics(b: Builder, x: View, axes: Sequence[int], eps: float, centre: View, inverse_std: View) -> View:
    """Fills the last two, and returns the variance."""
    b.mean(x, axes, centre)
    variance = b.mean(b.map("({0} - {1}) * ({0} - {1})", x, centre), axes)
    b.map("1 / libm(sqrt, {0} + {1})", variance, eps, out=inverse_std)
    return variance


def _normalize(
    b: Builder, out: View, x: View, centre: View, inverse_std: View, weight: View | None, bias: View | None
) -> None:
    b.map("({0} - {1}) * {2} * {3} + {4}", x, centre, inverse_std, weight or 1, bias or 0, out=out)


def _input_gradient(b: Builder, out: View, grad: View, normalized: View, level: View, along: View, scale: View) -> None:
    """`level` and `along` are the means of `grad` and of `grad * normalized`."""
    b.map("({0} - {1} - {2} * {3}) * {4}", grad, level, normalized, along, scale, out=out)


@lowers("native_layer_norm")
def layer_norm(
    b: Builder,
    out: tuple[View, View, View],
    x: View,
    normalized_shape: list[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    result, centre, inverse_std = out
    _statistics(b, x, range(x.ndim - len(normalized_shape), x.ndim), eps, centre, inverse_std)
    _normalize(b, result, x, centre, inverse_std, weight, bias)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    out: Results,
    grad_out: View,
    x: View,
    normalized_shape: list[int],
    mean: View,
    rstd: View,
    weight: View | None,
) -> None:
    x_grad, weight_grad, bias_grad = out
    batch_axes = range(x.ndim - len(normalized_shape))
    axes = range(len(batch_axes), x.ndim)
    normalized = b.map("({0} - {1}) * {2}", x, mean, rstd)
    if x_grad:
        grad = b.map("{0} * {1}", grad_out, weight or 1)
        along = b.mean(b.map("{0} * {1}", grad, normalized), axes)
        _input_gradient(b, x_grad, grad, normalized, b.mean(grad, axes), along, rstd)
    if weight_grad:
        b.reduce("sum", b.map("{0} * {1}", grad_out, normalized), batch_axes, weight_grad)
    if bias_grad:
        b.reduce("sum", grad_out, batch_axes, bias_grad)


def _aligned(values: View, x: View, first: int) -> View:
    """With its axes at those of `x` from `first` on."""
    for _ in range(x.ndim - first - values.ndim):
        values = values.unsqueeze(-1)
    return values.expand((1,) * first + values.shape)


def _channel_sums(b: Builder, grad: View, x: View, centre: View, rstd: View, axes: Sequence[int]) -> tuple[View, View]:
    """Of the gradient, and of its product with the normalised input."""
    products = b.map("{0} * ({1} - {2})", grad, x, centre)
    return b.reduce("sum", grad, axes), b.map("{0} * {1}", b.reduce("sum", products, axes), rstd)


@lowers("native_group_norm")
def group_norm(
    b: Builder, out: tuple[View, View, View], x: View, weight: View | None, bias: View | None, group: int, eps: float
) -> None:
    x = x.split(1, group)
    centre, inverse_std = (_aligned(each, x, 0) for each in out[1:])
    _statistics(b, x, range(2, x.ndim), eps, centre, inverse_std)
    weight, bias = (each and _aligned(each.split(0, group), x, 1) for each in (weight, bias))
    _normalize(b, out[0].split(1, group), x, centre, inverse_std, weight, bias)


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: Builder, out: Results, grad_out: View, x: View, mean: View, rstd: View, weight: View | None, group: int
) -> None:
    x_grad, weight_grad, bias_grad = out
    x, grad_out = x.split(1, group), grad_out.split(1, group)
    mean, rstd = _aligned(mean, x, 0), _aligned(rstd, x, 0)
    sums = _channel_sums(b, grad_out, x, mean, rstd, range(3, x.ndim))
    for result, total in zip((bias_grad, weight_grad), sums, strict=True):
        if result:
            b.reduce("sum", total, [0], _aligned(result.split(0, group), x, 1))
    if x_grad:
        scale, count = _aligned(weight.split(0, group), x, 1) if weight else 1, x.numel // mean.numel
        level, along = (b.reduce("sum", b.map("{0} * {1} / {2}", each, scale, count), [2]) for each in sums)
        grad, normalized = b.map("{0} * {1}", grad_out, scale), b.map("({0} - {1}) * {2}", x, mean, rstd)
        _input_gradient(b, x_grad.split(1, group), grad, normalized, level, along, rstd)


@lowers("native_batch_norm")
def batch_norm(
    b: Builder,
    out: tuple[View, ...],
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    """In training, the first results are the new running statistics."""
    *moved, result, centre, inverse_std = out
    if training:
        centre, inverse_std = _aligned(centre, x, 1), _aligned(inverse_std, x, 1)
        variance, count = _statistics(b, x, [0, *range(2, x.ndim)], eps, centre, inverse_std), x.numel // centre.numel
        news = (running_mean, centre, 1), (running_var, variance, count / (count - 1) if count > 1 else float("nan"))
        for target, (old, new, factor) in zip(moved, (each for each in news if each[0]), strict=True):
            assert old
            b.map("{0} * {2} + {1} * {3}", old, new.axes([1]), 1 - momentum, momentum * factor, out=target)
    else:
        centre, inverse_std = _running(b, x, running_mean, running_var, eps)
    weight, bias = (each and _aligned(each, x, 1) for each in (weight, bias))
    _normalize(b, result, x, centre, b.map("{0} * {1}", inverse_std, weight or 1), None, bias)


def _running(b: Builder, x: View, mean: View | None, variance: View | None, eps: float) -> tuple[View, View]:
    assert mean
    assert variance
    return _aligned(mean, x, 1), b.map("1 / libm(sqrt, {0} + {1})", _aligned(variance, x, 1), eps)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    b: Builder,
    out: Results,
    grad_out: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_var: View | None,
    save_mean: View,
    save_invstd: View,
    train: bool,
    eps: float,
) -> None:
    x_grad, weight_grad, bias_grad = out
    if train:
        mean, rstd = _aligned(save_mean, x, 1), _aligned(save_invstd, x, 1)
    else:
        mean, rstd = _running(b, x, running_mean, running_var, eps)
    sums = _channel_sums(b, grad_out, x, mean, rstd, [0, *range(2, x.ndim)])
    for result, total in zip((bias_grad, weight_grad), sums, strict=True):
        if result:
            b.copy(result, total.axes([1]))
    scale = b.map("{0} * {1}", rstd, _aligned(weight, x, 1) if weight else 1)
    if x_grad and train:
        level, along = (b.map("{0} / {1}", each, x.numel // mean.numel) for each in sums)
        _input_gradient(b, x_grad, grad_out, b.map("({0} - {1}) * {2}", x, mean, rstd), level, along, scale)
    elif x_grad:
        b.map("{0} * {1}", grad_out, scale, out=x_grad)
