"""What the accelerators for a CPU and for a GPU share: taking over marked methods, and falling back to eager."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import Token
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest
from canter.accel.state import Inventory
from canter.core.errors import warn
from canter.core.marks import Engine, active_engine


@dataclass(frozen=True)
class Fallback:
    """A method that runs eagerly."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} runs eagerly, which is slower, because {self.reason}."


class MarkedMethod(ABC):
    """One `@tensor_only` method of one module, and what has been compiled for it."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module
        self.name = f"{type(module).__name__}.{function.__name__}"
        self.is_eager = False

    @abstractmethod
    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        """What makes this call, compiled now if need be. None to make it eagerly, without a warning."""

    @abstractmethod
    def recheck(self, inventory: Inventory, retrace: bool) -> None:
        """`inventory` is what the module holds now."""

    def give_up(self) -> None:
        self.is_eager = True


Method = TypeVar("Method", bound=MarkedMethod)
Summary = TypeVar("Summary")


class BaseAccelerator(ABC, Generic[Method, Summary]):
    """Inside `with accelerator:`, every `@tensor_only` method goes through `call`. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.programs: list[Summary] = []
        self.fallbacks: list[Fallback] = []
        self._methods: dict[tuple[Callable[..., Any], int], Method] = {}  # By function, and the id of its module.
        self._tokens: list[Token[Engine | None]] = []
        self._assumption: object | None = None  # A new object for each call of `assume_unchanged`.

    def __enter__(self) -> Self:
        self._tokens.append(active_engine.set(self.call))
        return self

    def __exit__(self, *_: object) -> None:
        active_engine.reset(self._tokens.pop())

    def call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands for `function(module, *args, **kwargs)`."""
        return self._run(self._method(function, module), args, kwargs)

    def assume_unchanged(self) -> None:
        """Promises, until `expect_changes`, that no tensor is replaced and no mode differs between a method's calls.

        On a CPU each method then checks these only once, and its next call overwrites a dict of results.
        """
        self._assumption = object()

    def expect_changes(self) -> None:
        self._assumption = None

    def recheck(self, *, retrace: bool = False) -> None:
        """Has each method whose module has a changed attribute traced again at its next call; with `retrace`, all."""
        modules = {identity: method.module for (_, identity), method in self._methods.items()}
        inventories = {identity: Inventory(module) for identity, module in modules.items()}
        for (_, identity), method in self._methods.items():
            method.recheck(inventories[identity], retrace)

    def report(self) -> str:
        return "\n".join(map(str, [*self.programs, *self.fallbacks]))

    @abstractmethod
    def _new_method(self, function: Callable[..., Any], module: Any) -> Method: ...

    def _method(self, function: Callable[..., Any], module: Any) -> Method:
        key = function, id(module)
        if key not in self._methods:
            self._methods[key] = self._new_method(function, module)
        return self._methods[key]

    def _run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled, reason = None, None
        token = active_engine.set(None)  # Marked methods that this one calls are part of it.
        try:
            try:
                compiled = None if method.is_eager else method.prepare(Nest.of_call(args, kwargs))
            except NotCompilableError as error:
                reason = str(error)
            except Exception as error:
                reason = f"compiling it raised {type(error).__name__}: {error}"
            # If the fault lies in the method itself, it raises here, as it would with no accelerator.
            result = compiled() if compiled else method.function(method.module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        if reason:
            method.give_up()
            if (fallback := Fallback(method.name, reason)) not in self.fallbacks:
                self.fallbacks.append(fallback)
                self._warn_of(fallback)
        return result

    def _warn_of(self, fallback: Fallback) -> None:
        warn(str(fallback))
