"""Splits PyTorch's sampling into noise and arithmetic, as its own CPU kernels do, so the numbers are the same.

Noise that depends on no value is drawn before a program runs, and the arithmetic compiles with all the rest.
Each function gives `NotImplemented` for a case that it does not cover.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_COMPARED = 256  # Categories, in several draws from one row. PyTorch searches a longer row more quickly.
BAD_PARAMETERS = (
    "A distribution has a probability or a standard deviation that is negative or NaN, or its probabilities are all 0."
)

aten = torch.ops.aten


def _checked(x: Tensor, is_valid: Tensor) -> Tensor:
    if not is_valid.all():
        raise RuntimeError(BAD_PARAMETERS)
    return x.clone()


_library = torch.library.Library("canter", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("checked_parameters(Tensor x, Tensor is_valid) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("checked_parameters", _checked, "CPU")  # type: ignore[no-untyped-call]
checked = torch.ops.canter.checked_parameters


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Any:
    if (
        weights.dim() not in (1, 2)
        or count < 1
        or (count > 1 and not (replacement and weights.shape[-1] <= MAX_COMPARED))
    ):
        return NotImplemented
    total = weights.sum(-1, keepdim=True)
    weights = checked(weights, (weights >= 0).logical_and(weights < torch.inf).logical_and(total > 0))
    if count == 1:
        return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    bounds, points = weights.cumsum(-1), torch.rand(*weights.shape[:-1], count, dtype=torch.float64)
    return ((bounds / bounds[..., -1:]).unsqueeze(-2) < points.unsqueeze(-1)).sum(-1)


def _normal(mean: Tensor | float, std: Tensor | float = 1.0) -> Tensor:
    given = torch.broadcast_tensors(*(each for each in (mean, std) if isinstance(each, Tensor)))  # type: ignore[no-untyped-call]
    noise: Tensor = given[0].new_empty(given[0].shape)
    if not isinstance(std, Tensor):
        return noise.normal_(0, std).add_(mean)
    return noise.normal_().mul_(checked(std, std >= 0)).add_(mean)


def _bernoulli(p: Tensor) -> Tensor:
    noise = p.new_empty(p.shape).uniform_()
    return noise.lt_(checked(p, (p >= 0).logical_and(p <= 1)))


_SPLITS: dict[Any, Callable[..., Any]] = {
    aten.multinomial.default: _multinomial,
    aten.bernoulli.default: _bernoulli,
    **dict.fromkeys((aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor), _normal),
}


def split_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """What stands for this call, given its positional arguments."""
    if op not in _SPLITS or any(value is not None for value in kwargs.values()):
        return None
    tensors = (arg for arg in args if isinstance(arg, Tensor))
    return _SPLITS[op] if all(x.dtype in (torch.float32, torch.float64) and x.numel() for x in tensors) else None
