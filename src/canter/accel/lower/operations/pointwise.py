"""Operations that work element by element. The functions that the formulas call are in `prelude.h`."""

import functools
import math
import re
from typing import Any

import torch

from canter.accel.graph import View
from canter.accel.lower.loops import RULES, Builder, Operand, UnsupportedError, lowers

# Computed in the type of the result, which is {T}.
ARITHMETIC = {
    "abs": "abs_({x})",
    "add": "{x} + {alpha} * {other}",
    "addcdiv": "{x} + {value} * {tensor1} / {tensor2}",
    "addcmul": "{x} + {value} * {tensor1} * {tensor2}",
    "atan": "libm(atan, {x})",
    "atanh": "libm(atanh, {x})",
    "bitwise_and": "{x} & {other}",
    "bitwise_or": "{x} | {other}",
    "bitwise_xor": "{x} ^ {other}",
    "ceil": "rounded(ceil, {x})",
    "clamp_max": "min_({x}, {max})",
    "clamp_min": "max_({x}, {min})",
    "cos": "libm(cos, {x})",
    "elu": "{x} <= 0 ? expm1_({x} * {input_scale}) * ({alpha} * {scale}) : {x} * {scale}",
    "erf": "libm(erf, {x})",
    "exp": "exp_({x})",
    "expm1": "expm1_({x})",
    "floor": "rounded(floor, {x})",
    "hardtanh": "min_(max_({x}, {min_val}), {max_val})",
    "hardtanh_backward": "({x} <= {min_val}) | ({x} >= {max_val}) ? 0 : {grad_output}",
    "leaky_relu": "{x} > 0 ? {x} : {x} * {negative_slope}",
    "leaky_relu_backward": "{x} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "lerp": "abs_({weight}) < ({T})0.5 ? {x} + {weight} * ({end} - {x}) : {end} - ({end} - {x}) * (1 - {weight})",
    "lgamma": "libm(lgamma, {x})",
    "log": "log_({x})",
    "log1p": "log1p_({x})",
    "log_sigmoid_backward": "{grad_output} * sigmoid_(-{x})",
    "masked_fill": "{mask} ? {value} : {x}",
    "maximum": "max_({x}, {other})",
    "minimum": "min_({x}, {other})",
    "mish": "{x} * tanh_(log1p_(exp_({x})))",
    "mul": "{x} * {other}",
    "neg": "-{x}",
    "reciprocal": "1 / {x}",
    "relu": "{x} < 0 ? 0 : {x}",
    "rsqrt": "1 / libm(sqrt, {x})",
    "rsub": "{other} - {alpha} * {x}",
    "sgn": "({x} > 0) - ({x} < 0)",
    "sigmoid": "sigmoid_({x})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "sign": "({x} > 0) - ({x} < 0)",
    "silu": "{x} * sigmoid_({x})",
    "silu_backward": "{grad_output} * sigmoid_({x}) * (1 + {x} * (1 - sigmoid_({x})))",
    "sin": "libm(sin, {x})",
    "softplus": "{x} * {beta} > {threshold} ? {x} : log1p_(exp_({x} * {beta})) / {beta}",
    "softplus_backward": "{x} * {beta} > {threshold} ? {grad_output} : {grad_output} * sigmoid_({x} * {beta})",
    "sqrt": "libm(sqrt, {x})",
    "sub": "{x} - {alpha} * {other}",
    "tanh": "tanh_({x})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "threshold_backward": "{x} <= {threshold} ? 0 : {grad_output}",
    "trunc": "rounded(trunc, {x})",
    "where": "{condition} ? {x} : {other}",
}
# Computed in the type that the operands promote to.
COMPARISONS = {
    "eq": "{x} == {other}",
    "ge": "{x} >= {other}",
    "gt": "{x} > {other}",
    "isinf": "abs_((double){x}) == INFINITY",
    "isnan": "{x} != {x}",
    "le": "{x} <= {other}",
    "logical_and": "({x} != 0) & ({other} != 0)",
    "logical_not": "{x} == 0",
    "logical_or": "({x} != 0) | ({other} != 0)",
    "logical_xor": "({x} != 0) ^ ({other} != 0)",
    "lt": "{x} < {other}",
    "ne": "{x} != {other}",
}
POWERS = {
    0: "1",
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "libm(sqrt, {0})",
    -0.5: "1 / libm(sqrt, {0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
_FIELD = re.compile(r"{([a-z]\w*)}")


def _apply(template: str, promotes: bool, b: Builder, out: View, **args: Any) -> None:
    names = list(dict.fromkeys(_FIELD.findall(template)))
    operands = [args[name] for name in names]
    numbered = _FIELD.sub(lambda field: f"{{{names.index(field[1])}}}", template)
    b.map(numbered, *operands, dtype=_promoted(operands[0], operands[-1]) if promotes else out.dtype, out=out)


def _promoted(*pair: Operand) -> torch.dtype:
    first, second = (torch.empty((1,) * x.ndim, dtype=x.dtype) if isinstance(x, View) else x for x in pair)
    return torch.result_type(first, second)


RULES.update({name: functools.partial(_apply, template, False) for name, template in ARITHMETIC.items()})
RULES.update({name: functools.partial(_apply, template, True) for name, template in COMPARISONS.items()})


@lowers("bitwise_not")
def bitwise_not(b: Builder, out: View, x: View) -> None:
    b.map("!{0}" if x.dtype == torch.bool else "~{0}", x, out=out)


@lowers("clamp")
def clamp(b: Builder, out: View, x: View, min: Operand | None, max: Operand | None) -> None:
    for template, bound in (("max_({0}, {1})", min), ("min_({0}, {1})", max)):
        if bound is not None:
            x = b.map(template, x, bound, dtype=out.dtype)
    b.copy(out, x)


@lowers("round")
def round_half_to_even(b: Builder, out: View, x: View, decimals: int = 0) -> None:
    if decimals:
        raise UnsupportedError
    b.map("rounded(rint, {0})", x, out=out)


@lowers("nan_to_num")
def nan_to_num(b: Builder, out: View, x: View, nan: float | None, posinf: float | None, neginf: float | None) -> None:
    if not x.dtype.is_floating_point:
        raise UnsupportedError
    largest = torch.finfo(x.dtype).max
    fills = nan or 0, largest if posinf is None else posinf, -largest if neginf is None else neginf
    b.map("{0} != {0} ? {1} : {0} == INFINITY ? {2} : {0} == -INFINITY ? {3} : {0}", x, *fills, out=out)


@lowers("pow")
def power(b: Builder, out: View, x: Operand, exponent: Operand) -> None:
    template = None if isinstance(exponent, View) else POWERS.get(exponent)
    if template is None and not out.dtype.is_floating_point:
        raise UnsupportedError
    b.map(template or "libm(pow, {0}, {1})", x, exponent, dtype=out.dtype, out=out)


def _division(b: Builder, out: View, x: Operand, other: Operand, of_floats: str, of_integers: str) -> None:
    if out.dtype.is_floating_point:
        b.map(of_floats, x, other, dtype=out.dtype, out=out)
        return
    if isinstance(other, View) or other == 0:
        other = b.map("nonzero({0}, &fault)", other, dtype=out.dtype, out=b.empty(out.shape, out.dtype))
    b.map(of_integers, x, other, dtype=out.dtype, out=out)


@lowers("div")
def divide(b: Builder, out: View, x: Operand, other: Operand, rounding_mode: str | None = None) -> None:
    if rounding_mode == "floor":
        floor_divide(b, out, x, other)
    else:
        _division(b, out, x, other, "libm(trunc, {0} / {1})" if rounding_mode else "{0} / {1}", "quotient({0}, {1})")


@lowers("floor_divide")
def floor_divide(b: Builder, out: View, x: Operand, other: Operand) -> None:
    _division(b, out, x, other, "real_floor_quotient({0}, {1})", "floor_quotient({0}, {1})")


@lowers("remainder")
def remainder(b: Builder, out: View, x: Operand, other: Operand) -> None:
    _division(b, out, x, other, "real_modulo({0}, {1})", "{0} - floor_quotient({0}, {1}) * {1}")


@lowers("log_sigmoid_forward")
def log_sigmoid(b: Builder, out: tuple[View, View], x: View) -> None:
    result, saved = out
    b.map("min_({0}, 0) - log1p_({1})", x, b.map("exp_(-abs_({0}))", x, out=saved), out=result)


@lowers("elu_backward")
def elu_backward(
    b: Builder,
    out: View,
    grad_output: View,
    self_or_result: View,
    is_result: bool,
    alpha: float,
    scale: float,
    input_scale: float,
) -> None:
    slope = "{4} * ({1} + {2} * {3})" if is_result else "{4} * {2} * {3} * exp_({1} * {4})"
    b.map("{0} * ({1} <= 0 ? " + slope + " : {3})", grad_output, self_or_result, alpha, scale, input_scale, out=out)


@lowers("mish_backward")
def mish_backward(b: Builder, out: View, grad_output: View, x: View) -> None:
    gate = b.map("tanh_(log1p_(exp_({0})))", x)
    b.map("{0} * ({2} + {1} * sigmoid_({1}) * (1 - {2} * {2}))", grad_output, x, gate, out=out)


_GELU_TANH = "tanh_(({T})0.7978845608028654 * ({0} + ({T})0.044715 * {0} * {0} * {0}))"


@lowers("gelu")
def gelu(b: Builder, out: View, x: View, approximate: str) -> None:
    b.map("{0} / 2 * (1 + " + _GELU_TANH + ")" if approximate == "tanh" else "{0} * normal_cdf({0})", x, out=out)


@lowers("gelu_backward")
def gelu_backward(b: Builder, out: View, grad_output: View, x: View, approximate: str) -> None:
    if approximate == "tanh":
        inner_slope = b.map("({T})0.7978845608028654 * (1 + ({T})0.134145 * {0} * {0})", x)
        slope = b.map("(1 + {1}) / 2 + {0} / 2 * (1 - {1} * {1}) * {2}", x, b.map(_GELU_TANH, x), inner_slope)
    else:
        slope = b.map("normal_cdf({0}) + {0} * ({T})0.3989422804014327 * exp_(-{0} * {0} / 2)", x)
    b.map("{0} * {1}", grad_output, slope, out=out)


_SHIFT = 10  # From here on, the asymptotic series of the next two are exact in double precision.


def _shifted_sum(term: str) -> str:
    return " + ".join(term.replace("@", f"({{0}} - {-step})") for step in range(_SHIFT))  # -0.0 keeps its sign.


def _mirrored(b: Builder, x: View) -> tuple[View, View, View, View]:
    """In double precision: x, that or 1 - x so that it is not negative, the same shifted, and its inverse square."""
    x = b.map("{0}", x, dtype=torch.float64)
    mirrored = b.map("{0} < 0 ? 1 - {0} : {0}", x)
    shifted = b.map("{0} + {1}", mirrored, _SHIFT)
    return x, mirrored, shifted, b.map("1 / ({0} * {0})", shifted)


@lowers("digamma")
def digamma(b: Builder, out: View, x: View) -> None:
    x, *parts = _mirrored(b, x)
    series = "{2} * (1 / 12. - {2} * (1 / 120. - {2} * (1 / 252. - {2} * (1 / 240. - {2} / 132))))"
    value = b.map("log_({1}) - 0.5 / {1} - " + series + f" - ({_shifted_sum('1 / @')})", *parts)
    fraction = b.map("{0} - rounded(floor, {0})", x)
    b.map("{0} < 0 ? {2} > 0 ? {1} - {3} / libm(tan, {3} * {2}) : NAN : {1}", x, value, fraction, math.pi, out=out)


@lowers("polygamma")
def trigamma(b: Builder, out: View, x: View, n: int) -> None:
    """The slope of digamma."""
    if n != 1:
        raise UnsupportedError
    x, *parts = _mirrored(b, x)
    series = "{2} * (1 / 6. - {2} * (1 / 30. - {2} * (1 / 42. - {2} * (1 / 30. - {2} * 5 / 66))))"
    value = b.map("{2} / 2 + (1 + " + series + ") / {1} + " + _shifted_sum("1 / (@ * @)"), *parts)
    wave = b.map("{0} < 0 ? {1} / libm(sin, {1} * {0}) : 0", x, math.pi)
    b.map("{0} < 0 ? {2} * {2} - {1} : {1}", x, value, wave, out=out)


# Each loss and its slope, from the error {0} and the width {1} of the quadratic part.
LOSSES = {
    "mse_loss": ("{0} * {0}", "2 * {0}"),
    "huber_loss": (
        "abs_({0}) < {1} ? {0} * {0} / 2 : {1} * (abs_({0}) - {1} / 2)",
        "{0} < -{1} ? -{1} : {0} > {1} ? {1} : {0}",
    ),
    "smooth_l1_loss": (
        "abs_({0}) < {1} ? {0} * {0} / 2 / {1} : abs_({0}) - {1} / 2",
        "{0} <= -{1} ? -1 : {0} >= {1} ? 1 : {0} / {1}",
    ),
}
_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`. The third is the sum.


def _loss(template: str, b: Builder, out: View, x: View, target: View, reduction: int, **width: float) -> None:
    error = b.map("{0} - {1}", x, target, dtype=out.dtype)
    loss = b.map(template, error, *width.values(), out=out if reduction == _NONE else None)
    if reduction == _MEAN:
        b.mean(loss, range(loss.ndim), out)
    elif reduction != _NONE:
        b.reduce("sum", loss, range(loss.ndim), out)


def _loss_backward(
    template: str, b: Builder, out: View, grad_output: View, x: View, target: View, reduction: int, **width: float
) -> None:
    slope = b.map(template, b.map("{0} - {1}", x, target, dtype=out.dtype), *width.values())
    b.map("{0} * {1} * {2}", slope, 1 / x.numel if reduction == _MEAN else 1, grad_output, out=out)


RULES.update({name: functools.partial(_loss, loss) for name, (loss, _) in LOSSES.items()})
RULES.update({f"{name}_backward": functools.partial(_loss_backward, slope) for name, (_, slope) in LOSSES.items()})
