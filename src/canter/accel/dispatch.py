"""For the modes that see each operation as PyTorch dispatches it."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.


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
