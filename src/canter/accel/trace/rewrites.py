"""Refuses calls that read a tensor's values, and replaces those that only hide an `.item()` with equivalents."""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.accel.dispatch import fold_scale
from canter.accel.restrictions import READS_A_VALUE
from canter.accel.trace.draws import checked
from canter.accel.trace.recorder import GraphRecorder

_READS_VALUES = {
    *("numpy", "tolist", "__array__", "__dlpack__"),
    *("__float__", "__index__", "__bool__", "__repr__", "__format__"),
}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": torch.clone, "mean": torch.mean, "sum": torch.sum}


class Rewrites(TorchFunctionMode):
    def __init__(self, recorder: GraphRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__bool__" and _caller().f_code.co_name == "_detect_is_causal_mask":
            return False  # A transformer asks only in order to choose a quicker kernel. It then applies the mask.
        if name in _READS_VALUES or (name in _CONSTRUCTORS and _lists_tensors([*args, *kwargs.values()])):
            raise self._recorder.refuse(READS_A_VALUE)
        if name == "item" and _caller().f_globals.get("__name__") == "torch.optim.optimizer":
            return args[0].double()  # The stock optimisers do the same arithmetic on a step that stays a tensor.
        args, kwargs = fold_scale(name, args, kwargs)
        if name.rstrip("_") in ("clamp", "clip") and args:
            return _clamp(function, *args, **kwargs)
        if name == "one_hot":
            return _one_hot(function, *args, **kwargs)
        if name == "gaussian_nll_loss":
            return _gaussian_nll_loss(function, *args, **kwargs)
        if name == "lstm":
            return _without_onednn(function, *args, **kwargs)
        return function(*args, **kwargs)


def _caller() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("canter.accel."))


def _lists_tensors(args: Sequence[Any]) -> bool:
    lists = (arg for arg in args if isinstance(arg, list | tuple))
    return any(any(isinstance(item, Tensor) for item in items) or _lists_tensors(items) for items in lists)


def _clamp(clamp: Callable[..., Tensor], x: Tensor, min: Any = None, max: Any = None, **kwargs: Any) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        min, max = (torch.tensor(bound) if isinstance(bound, int | float) else bound for bound in (min, max))
    return clamp(x, min, max, **kwargs)


def _one_hot(one_hot: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0 or tensor.dtype != torch.int64:
        return one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor[..., None], 1)


def _gaussian_nll_loss(loss: Callable[..., Tensor], x: Tensor, target: Tensor, var: Any, **options: Any) -> Tensor:
    """PyTorch's branches on whether a variance is negative."""
    reduce = _REDUCTIONS.get(options["reduction"])
    if not (reduce and isinstance(var, Tensor) and var.shape in (x.shape, (*x.shape[:-1], 1))):
        return loss(x, target, var, **options)
    fixed = var.detach()
    var = checked(fixed, ~(fixed < 0)).clamp(min=options["eps"]) + (var - fixed)  # The floor stops no gradient.
    return reduce((var.log() + (x - target) ** 2 / var + options["full"] * math.log(2 * math.pi)) / 2)


def _without_onednn(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM is one opaque operation; PyTorch's own is made of ones that compile."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)
