"""The accelerator for a CPU: compiles each marked method to C on its first call."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from operator import is_, itemgetter
from typing import Any

import torch
from torch import nn

from canter.accel.base import BaseAccelerator, Fallback, MarkedMethod
from canter.accel.build import find_compiler
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest
from canter.accel.program import Program, plan_for
from canter.accel.state import Inventory
from canter.accel.trace import Tracer
from canter.accel.trace_cache import TraceCache
from canter.core.errors import missing_extra

MAX_COMPILATIONS = 32  # Of one method of one module. More means that something changes at every call.

# `training` is read at every call, so it is skipped for modules that ignore it: these, and Canter's own.
_MODELESS = {nn.Linear, nn.LayerNorm, nn.ReLU, nn.Tanh, nn.Identity, nn.Sequential, nn.ModuleList, nn.ModuleDict}
_training = itemgetter("training")
_KEYWORDS = object()  # Separates positional arguments from the names and values of the others.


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


class Accelerator(BaseAccelerator["_Method", Compiled]):
    """Inside `with accelerator:`, every `@tensor_only` method runs compiled. Use it from one thread at a time."""

    def __init__(self, traces: TraceCache | None = None) -> None:
        super().__init__()
        self.traces, self.compiler = traces, find_compiler()

    def call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Most calls pass the very objects of the last one, and go straight to its program. This runs at every step."""
        method = self._methods.get((function, id(module))) or self._method(function, module)
        given = (*args, _KEYWORDS, *kwargs, *kwargs.values()) if kwargs else args
        program, nest = method.last_program, method.last_nest
        if program is not None and len(given) == len(method.last_args) and all(map(is_, given, method.last_args)):
            if self._assumption is not None and method.checked_under is self._assumption:
                if nest is None or nest.has_same_items():
                    return program.run(reuse_metrics=True)
            elif (
                method.mode() == method.last_mode
                and (nest is None or nest.is_unchanged())
                and not program.state_has_moved()
            ):
                method.checked_under = self._assumption
                return program.run()
        method.last_args, method.last_program, method.checked_under = given, None, None
        return self._run(method, args, kwargs)

    def _new_method(self, function: Callable[..., Any], module: Any) -> "_Method":
        return _Method(self, function, module)

    def _warn_of(self, fallback: Fallback) -> None:
        if self.compiler or len(self.fallbacks) == 1:  # A missing compiler is reported only once.
            super()._warn_of(fallback)


@dataclass
class _Entry:
    program: Program
    inventory: Inventory  # The module's, when the program was last known to be right.
    needs_retrace: bool = False


class _Method(MarkedMethod):
    """Its programs by signature, and the last call, which the next usually repeats."""

    def __init__(self, accelerator: Accelerator, function: Callable[..., Any], module: Any) -> None:
        super().__init__(function, module)
        self._accelerator = accelerator
        self._entries: dict[Hashable, _Entry] = {}
        self._compilations = 0
        self._submodules = _with_modes(Inventory(module))
        self.last_args: tuple[Any, ...] = ()
        self.last_program: Program | None = None
        self.last_nest: Nest | None = None  # None if the arguments hold nothing that could change.
        self.last_mode: Hashable = None
        self.checked_under: object | None = None  # The assumption under which the last call was checked.

    def mode(self) -> Hashable:
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), *map(_training, self._submodules)

    def recheck(self, inventory: Inventory, retrace: bool) -> None:
        self._submodules = _with_modes(inventory)
        for entry in self._entries.values():
            if retrace or entry.inventory.difference(inventory):
                entry.needs_retrace, self.last_program = True, None

    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        if not all(tensor.is_cpu for tensor in arguments.tensors):
            return None
        mode = self.mode()
        key = mode, arguments.signature()
        entry = self._entries.get(key)
        if entry is None or entry.needs_retrace or entry.program.state_has_moved():
            inventory = Inventory(self.module)
            if not all(slot.tensor.is_cpu for slot in inventory.slots):
                self.give_up()
                return None
            traces = None if entry else self._accelerator.traces
            if traces and (program := traces.program_for((self.function, key), inventory)):
                entry = _Entry(program, inventory)
            else:
                with _one_thread():
                    entry = self._compile(arguments, inventory, entry)
                if traces:
                    traces.add((self.function, key), inventory, entry.program.trace, entry.program.plan)
            self._entries[key] = entry
        if not entry.program.bind(arguments):
            return None
        self.last_program, self.last_mode = entry.program, mode
        self.last_nest = arguments if arguments.can_change else None
        return entry.program.run

    def _compile(self, arguments: Nest, inventory: Inventory, old: _Entry | None) -> _Entry:
        """Keeps the `old` program if a new trace gives the same graph."""
        compiler = self._accelerator.compiler
        if compiler is None:
            extra = missing_extra("compiler", "Without those, compiling")
            raise NotCompilableError(f"no C compiler was found. Install gcc or clang. {extra}")
        start = time.perf_counter()
        tracer = Tracer(self.function, self.module, inventory, arguments)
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
        self._accelerator.programs.append(Compiled(self.name, len(trace.graph.nodes), left, *seconds))
        return _Entry(program, inventory)


def _with_modes(inventory: Inventory) -> list[dict[str, Any]]:
    """The attributes of each submodule that may act differently after `train()` and `eval()`."""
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
