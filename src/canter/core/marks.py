"""`tensor_only`, the mark on methods that an engine may compile, and the hooks through which an engine does so."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])
MethodRunner = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""Called as `engine(function, module, args, kwargs)` in place of `function(module, *args, **kwargs)`."""

# The engine belongs to the context, not to the module, so that modules can be copied and saved.
active_engine: ContextVar[MethodRunner | None] = ContextVar("active_engine", default=None)

Scanner = Callable[[Callable[..., Sequence[Any]], Sequence[Any], Sequence[Any], int, bool], list[Any] | None]
"""`scanner(step, states, sequences, count, reverse)` runs `step(*states, *slices)` `count` times, and stacks outputs.

The first are the next states. It gives None, having done nothing, if a step changes a tensor or needs gradients.
"""

# Set while a method is traced by an engine that can keep such a loop as a loop.
active_scanner: ContextVar[Scanner | None] = ContextVar("active_scanner", default=None)


def tensor_only(method: Method) -> Method:
    """Marks a module's method as safe to compile.

    It takes and returns tensors (in any nesting of tuples, dicts and dataclasses), keeps its state in
    tensors, draws only from a `Random` argument, and never branches on a tensor's value.
    """

    @functools.wraps(method)
    def marked(module: Any, *args: Any, **kwargs: Any) -> Any:
        engine = active_engine.get()
        return method(module, *args, **kwargs) if engine is None else engine(method, module, args, kwargs)

    marked.is_tensor_only = True  # type: ignore[attr-defined]
    return cast(Method, marked)


def as_table(tensor: "Tensor") -> "Tensor":
    """Marks a large tensor of which tensor-only code reads and writes only some rows, by indexing.

    Tracing otherwise copies and compares all that a method touches, and a replay may fill the memory.
    """
    vars(tensor.untyped_storage())["is_table"] = True
    return tensor


def is_table(tensor: "Tensor") -> bool:
    return hasattr(tensor.untyped_storage(), "is_table")


def is_tensor_only(method: object) -> bool:
    return getattr(method, "is_tensor_only", False)
