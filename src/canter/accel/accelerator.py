"""The engine: compiles each marked method on its first call, and decides when to run eagerly instead."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import Token
from dataclasses import dataclass
from operator import is_, itemgetter
from typing import Any, Self

import torch
from torch import nn

from canter.accel.build import find_compiler
from canter.accel.graph import NotCompilableError
from canter.accel.kin import Kin
from canter.accel.nesting import Nest
from canter.accel.program import Program, plan_for
from canter.accel.state import Inventory
from canter.accel.trace import Tracer
from canter.core.errors import missing_extra, warn
from canter.core.marks import Engine, active_engine

MAX_COMPILATIONS = 32  # Of one method of one module. More means that something changes at every call.

# Modes are read at every call, so these and Canter's own, which are most of a network and have none, are passed over.
_MODELESS = {nn.Linear, nn.LayerNorm, nn.ReLU, nn.Tanh, nn.Identity, nn.Sequential, nn.ModuleList, nn.ModuleDict}
_training = itemgetter("training")
_KEYWORDS = object()


@dataclass(frozen=True)
class Compiled:
    """One method, compiled for one signature."""

    name: str
    operations: int
    left_to_pytorch: list[str]
    trace_seconds: float
    build_seconds: float  # Lowering, the C compiler and the checks.

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.operations} operations, {', '.join(self.left_to_pytorch) or 'none'} left to PyTorch, "
            f"traced in {self.trace_seconds:.2f} s, built in {self.build_seconds:.2f} s"
        )


@dataclass(frozen=True)
class Fallback:
    """A method that runs eagerly."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} runs eagerly, which is slower, because {self.reason}."


class Accelerator:
    """Inside `with accelerator:`, every `@tensor_only` method runs compiled. Use one from one thread at a time."""

    def __init__(self, kin: Kin | None = None) -> None:
        self.kin = kin
        self.programs: list[Compiled] = []
        self.fallbacks: list[Fallback] = []
        self.compiler = find_compiler()
        self._methods: dict[tuple[Callable[..., Any], int], _Method] = {}
        self._tokens: list[Token[Engine | None]] = []
        self._promise: object | None = None  # Another object for each call of `vouch`.

    def __enter__(self) -> Self:
        self._tokens.append(active_engine.set(self._call))
        return self

    def __exit__(self, *_: object) -> None:
        active_engine.reset(self._tokens.pop())

    def vouch(self) -> None:
        """Promises, until `doubt`, that no tensor is replaced and no mode differs between two calls of a method.

        Each method then checks these only once. A dict of results is lent, and good until the method's next call.
        """
        self._promise = object()

    def doubt(self) -> None:
        self._promise = None

    def recheck(self, *, retrace: bool = False) -> None:
        """Looks for what changed since compiling. It takes effect at each method's next call.

        A method whose module has a changed attribute is traced again, and recompiled if its graph changed too.
        With `retrace`, so is every method: one whose graph changed for no visible reason runs eagerly from then on.
        """
        inventories: dict[int, Inventory] = {}
        for (_, identity), method in self._methods.items():
            if identity not in inventories:
                inventories[identity] = Inventory(method.module)
            method.recheck(inventories[identity], retrace)

    def report(self) -> str:
        return "\n".join(map(str, [*self.programs, *self.fallbacks]))

    def _call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = self._methods.get((function, id(module)))
        if method is None:
            method = self._methods[function, id(module)] = _Method(self, function, module)
        program, nest, given = method.last_program, method.last_nest, _in_a_row(args, kwargs) if kwargs else args
        if program is not None and len(given) == len(method.last_args) and all(map(is_, given, method.last_args)):
            if self._promise is not None and method.checked_under is self._promise:
                if nest is None or nest.holds_the_same():
                    return program.run(lend=True)
            elif (
                method.mode() == method.last_mode
                and (nest is None or nest.is_unchanged())
                and not program.state_has_moved()
            ):
                method.checked_under = self._promise
                return program.run()
        return method.call(args, kwargs)

    def _fall_back(self, name: str, reason: str) -> None:
        fallback = Fallback(name, reason)
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            if self.compiler or len(self.fallbacks) == 1:  # A missing compiler is news only once.
                warn(str(fallback))


@dataclass
class _Entry:
    program: Program
    inventory: Inventory  # The module's, when the program was last known to be right.
    is_in_doubt: bool = False


class _Method:
    """One method of one module: its programs by signature, and the last call, which the next usually repeats."""

    def __init__(self, accelerator: Accelerator, function: Callable[..., Any], module: Any) -> None:
        self._accelerator, self._function, self.module = accelerator, function, module
        self._name = f"{type(module).__name__}.{function.__name__}"
        self._entries: dict[Hashable, _Entry] = {}
        self._compilations = 0
        self._is_eager = False
        self._submodules = _with_modes(Inventory(module))
        self.last_program: Program | None = None
        self.last_args: tuple[Any, ...] = ()
        self.last_nest: Nest | None = None  # None if the arguments hold nothing that could change.
        self.last_mode: Hashable = None
        self.checked_under: object | None = None  # The promise under which the last call was found to repeat.

    def mode(self) -> Hashable:
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), *map(_training, self._submodules)

    def recheck(self, inventory: Inventory, retrace: bool) -> None:
        self._submodules = _with_modes(inventory)
        for entry in self._entries.values():
            if retrace or entry.inventory.difference(inventory):
                entry.is_in_doubt, self.last_program = True, None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.last_program = self.checked_under = program = None
        reason = None
        token = active_engine.set(None)  # Marked methods that this one calls are part of it.
        try:
            try:
                program = None if self._is_eager else self._prepare(args, kwargs)
            except NotCompilableError as error:
                reason = str(error)
            except Exception as error:
                reason = f"compiling it raised {type(error).__name__}: {error}"
            if program:
                return program.run()
            # If the fault lies in the method itself, it raises here, as it would with no accelerator.
            result = self._function(self.module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        if reason:
            self._is_eager = True
            self._accelerator._fall_back(self._name, reason)
        return result

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program | None:
        """The program for this call, bound to its arguments; None where eager needs no warning."""
        nest, mode = Nest((args, tuple(kwargs.items()))), self.mode()
        if not all(tensor.is_cpu for tensor in nest.tensors):
            return None
        key = mode, nest.signature()
        entry = self._entries.get(key)
        if entry is None or entry.is_in_doubt or entry.program.state_has_moved():
            inventory = Inventory(self.module)
            if not all(slot.tensor.is_cpu for slot in inventory.slots):
                self._is_eager = True
                return None
            kin = None if entry else self._accelerator.kin
            if kin and (program := kin.program_for((self._function, key), inventory)):
                entry = _Entry(program, inventory)
            else:
                with _one_thread():
                    entry = self._compile(nest, inventory, entry)
                if kin:
                    kin.offer((self._function, key), inventory, entry.program.trace, entry.program.plan)
            self._entries[key] = entry
        if not entry.program.bind(nest):
            return None
        self.last_program, self.last_args, self.last_mode = entry.program, _in_a_row(args, kwargs), mode
        self.last_nest = nest if nest.can_change else None
        return entry.program

    def _compile(self, arguments: Nest, inventory: Inventory, old: _Entry | None) -> _Entry:
        compiler = self._accelerator.compiler
        if compiler is None:
            extra = missing_extra("compiler", "Without those, compiling")
            raise NotCompilableError(f"no C compiler was found. Install gcc or clang. {extra}")
        start = time.perf_counter()
        tracer = Tracer(self._function, self.module, inventory, arguments)
        trace = tracer.trace()
        if old and not old.program.state_has_moved():
            if trace.matches(old.program.trace):
                return _Entry(old.program, inventory)
            if not inventory.difference(old.inventory):
                raise NotCompilableError(
                    "its graph has changed since it was compiled, so it depends on something outside its module, "
                    "such as a global. Keep that in a buffer, or pass it in"
                )
        self._compilations += 1
        if self._compilations > MAX_COMPILATIONS:
            raise NotCompilableError(
                f"it needed compiling over {MAX_COMPILATIONS} times. Keep the shapes of its arguments fixed, "
                "and keep what changes in tensors that are changed in place"
            )
        traced = time.perf_counter()
        plan = plan_for(trace, tracer, compiler)
        program = Program(trace, plan)
        seconds = traced - start, time.perf_counter() - traced
        left = plan.lowered.left_to_pytorch
        self._accelerator.programs.append(Compiled(self._name, len(trace.graph.nodes), left, *seconds))
        return _Entry(program, inventory)


def _in_a_row(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (*args, _KEYWORDS, *kwargs, *kwargs.values()) if kwargs else args


def _with_modes(inventory: Inventory) -> list[dict[str, Any]]:
    kinds = ((type(module), vars(module)) for module in inventory.modules)
    return [each for kind, each in kinds if kind not in _MODELESS and not kind.__module__.startswith("canter.")]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """PyTorch's idle threads spin, which would take the cores from the C compiler."""
    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)
