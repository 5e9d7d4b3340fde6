"""`precision="bfloat16"`: in learning, large matrix products round their operands. All else stays float32.

Each such product becomes an operation of Canter's own, below autograd, so the backward pass has them too. Their eager
forms are here, and their compiled forms in `lower/operations/`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from canter.accel.devices import gpus
from canter.accel.dispatch import DispatchMode
from canter.core.marks import MethodRunner, active_engine

# In smaller products, rounding the factors takes about as long as it saves.
MIN_MULTIPLICATIONS = 2**22
MIN_SIDE = 64

Item = TypeVar("Item")
aten, canter_ops = torch.ops.aten, torch.ops.canter
_library = torch.library.Library("canter", "FRAGMENT")  # type: ignore[no-untyped-call]


def is_native(device: str) -> bool:
    """Whether the device has the instructions that make it quicker than float32."""
    if device != "cpu":
        return bool(gpus().get_device_capability(device) >= (8, 0))
    return torch.cpu._is_avx512_bf16_supported()


def in_bfloat16(work: Iterator[Item]) -> Iterator[Item]:
    """The marked methods that `work` calls use bfloat16. Those that its consumer calls meanwhile do not."""
    while True:
        token = active_engine.set(functools.partial(_call, active_engine.get()))
        try:
            item = next(work)
        except StopIteration:
            return
        finally:
            active_engine.reset(token)
        yield item


def _call(
    engine: MethodRunner | None, method: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    token = active_engine.set(engine)
    try:
        method = _rounding(method)
        return engine(method, module, args, kwargs) if engine else method(module, *args, **kwargs)
    finally:
        active_engine.reset(token)


@functools.cache  # An engine knows a method by its identity.
def _rounding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def rounding(*args: Any, **kwargs: Any) -> Any:
        with _Rounding():
            return method(*args, **kwargs)

    return rounding


class _Rounding(DispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replace = None if kwargs else _REPLACEMENTS.get(op)
        result = replace(*args) if replace and args[0].dtype == torch.float32 else None
        return op(*args, **kwargs or {}) if result is None else result


# Each of these gives None for a case that stays as it is.


def _multiply(left: Tensor, right: Tensor) -> Any:
    (m, k), n = left.shape[-2:], right.shape[-1]
    is_large = m * k * n >= MIN_MULTIPLICATIONS and min(m, k, n) >= MIN_SIDE
    return canter_ops.bfloat16_product(left, right) if is_large else None


def _multiply_and_add(bias: Tensor, left: Tensor, right: Tensor) -> Any:
    product = _multiply(left, right)
    return None if product is None else product + bias


def _is_large_and_plain(x: Tensor, weight: Tensor, stride: list[int], _: Any, *options: Any) -> bool:
    dilation, transposed, _, groups = options[:4]
    if x.ndim != 4 or set(dilation) != {1} or transposed or groups != 1:
        return False
    return x.numel() // (x.shape[1] * stride[0] * stride[-1]) * weight.numel() >= MIN_MULTIPLICATIONS


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    if not _is_large_and_plain(x, weight, *geometry):
        return None
    result = canter_ops.bfloat16_convolution(x, weight, *geometry[:2])
    return result if bias is None else result + bias[:, None, None]


def _convolve_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *geometry: Any) -> Any:
    if not _is_large_and_plain(x, weight, *geometry):
        return None
    *wanted, wants_bias = geometry[-1]
    of_bias = gradient.sum((0, 2, 3)) if wants_bias else None
    return *canter_ops.bfloat16_convolution_backward(gradient, x, weight, *geometry[:2], wanted), of_bias


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _multiply,
    aten.bmm.default: _multiply,
    aten.addmm.default: _multiply_and_add,
    aten.baddbmm.default: _multiply_and_add,
    aten.convolution.default: _convolve,
    aten.convolution_backward.default: _convolve_backward,
}


def _operation(signature: str) -> Callable[[Callable[..., Any]], None]:
    def define(function: Callable[..., Any]) -> None:
        _library.define(function.__name__ + signature)  # type: ignore[no-untyped-call]
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]

    return define


def _rounded(*factors: Tensor) -> list[Tensor]:
    """A CPU multiplies them as float32, which is exact: that is the reference for compiled code on any processor."""
    return [factor.bfloat16().float() if factor.is_cpu else factor.bfloat16() for factor in factors]


@_operation("(Tensor left, Tensor right) -> Tensor")
def bfloat16_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.matmul(*_rounded(left, right)).float()


@_operation("(Tensor x, Tensor weight, int[] stride, int[] padding) -> Tensor")
def bfloat16_convolution(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    x, weight = _rounded(x, weight)
    return torch.conv2d(x, weight, None, stride, padding).float()


@_operation(
    "(Tensor grad_output, Tensor x, Tensor weight, int[] stride, int[] padding, bool[] wanted) -> (Tensor?, Tensor?)"
)
def bfloat16_convolution_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    plain = [1, 1], False, [0, 0], 1
    both = aten.convolution_backward(*_rounded(grad_output, x, weight), None, stride, padding, *plain, [*wanted, False])
    return tuple(each.float() if is_wanted else None for each, is_wanted in zip(both, wanted, strict=False))
