"""Tensors beneath PyTorch's API: the modes that see each operation, its arguments, and a tensor's memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The keyword by which each of these scales its last operand.
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode sees what the block does with tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def fold_scale(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Multiplies a tensor that is given as `alpha` or `value` into its operand. PyTorch would call `.item()` on it."""
    keyword = _SCALES.get(name.rstrip("_"), "")
    if not isinstance(kwargs.get(keyword), torch.Tensor) or len(args) < 2:
        return args, kwargs
    others = {key: value for key, value in kwargs.items() if key != keyword}
    return (args[0], args[1] * kwargs[keyword], *args[2:]), others


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By their names in the operation's schema."""
    return dict(zip(_argument_names(op), args, strict=False)) | kwargs


def mutated_arguments(op: Any, named: dict[str, Any]) -> tuple[str, ...]:
    """The names of the arguments whose elements the operation overwrites."""
    if op is torch.ops.aten.native_batch_norm.default and named["training"]:
        return "running_mean", "running_var"  # Its schema does not say so.
    return _declared_mutations(op)


@functools.cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def _declared_mutations(op: Any) -> tuple[str, ...]:
    if torch.Tag.inplace_view in op.tags:
        return ()
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


def flat(tensor: Tensor) -> Tensor:
    """The whole of a tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def addresses(tensor: Tensor) -> range:
    """Those of all the bytes of a tensor's storage."""
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
