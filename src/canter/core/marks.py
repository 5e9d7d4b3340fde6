"""The mark on methods that an engine may compile."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
Engine = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""Called as `engine(function, module, args, kwargs)` in place of `function(module, *args, **kwargs)`."""

# The engine belongs to the context, not to the module, so that modules can be copied and saved.
active_engine: ContextVar[Engine | None] = ContextVar("active_engine", default=None)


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


def is_tensor_only(method: object) -> bool:
    return getattr(method, "is_tensor_only", False)
