"""The accelerator for a CPU: compiles each marked method to C on its first call."""

import contextlib
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import nn

from canter.accel.base import BaseAccelerator, Fallback, MarkedMethod
from canter.accel.cpu.compiler import Compiler, find_compiler, why_no_compiler
from canter.accel.cpu.program import Program, TraceCache, plan_for
from canter.accel.devices import using_threads
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest
from canter.accel.trace.tracer import Tracer
from canter.core.marks import active_engine
from canter.core.native import NativeCall
from canter.core.random import Random
from canter.core.records import Lent, borrowed

_KEYWORDS = object()  # Separates positional arguments from the names and values of the others.


@dataclass(frozen=True)
class Compiled:
    """One method, compiled for one signature."""

    name: str
    operations: int
    left_to_pytorch: list[str]
    trace_seconds: float
    build_seconds: float  # Lowering, the C compiler and the checks.
    global_draws: list[str]  # Of noise from PyTorch's generator, before each run.

    def __str__(self) -> str:
        draws = f"noise from its generator ({', '.join(self.global_draws)}), " if self.global_draws else ""
        return (
            f"{self.name}: {self.operations} operations, {', '.join(self.left_to_pytorch) or 'none'} left to PyTorch, "
            f"{draws}traced in {self.trace_seconds:.2f} s, built in {self.build_seconds:.2f} s"
        )


class Accelerator(BaseAccelerator["_CompiledMethod", Compiled]):
    """Inside `with accelerator:`, every `@tensor_only` method runs compiled. Use it from one thread at a time.

    Programs persist from one block to the next. Their results agree with eager ones to rounding, and are fresh tensors
    with no gradient, even where eager code would return a view. Calls are quickest when they pass the same objects
    again, refilled in place. After patching one of PyTorch's or NumPy's functions, call `recheck(retrace=True)`.
    """

    def __init__(self, traces: TraceCache | None = None, compiler: Compiler | None = None) -> None:
        """Without a `compiler`, it looks for one when there is something to build."""
        super().__init__()
        self.traces, self.compiler = traces, compiler

    def call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Most calls pass the very objects of the last one, and go straight to its program. This runs at every step."""
        method = self._methods.get((function, id(module))) or self._method(function, module)
        program, nest, last = method.last_program, method.last_nest, method.last_args
        given = (*args, _KEYWORDS, *kwargs, *kwargs.values()) if kwargs else args
        if (count := len(given)) == 1 and type(given[0]) is Random:  # As `act` is called.
            is_repeat = len(last) == 1 and given[0] is last[0]
        elif count == 2 and type(given[0]) is Lent and type(given[1]) is Random:  # As `update` is.
            given, nest = (borrowed(given[0]), given[1]), None  # Nobody else has the buffers behind a lent batch.
            is_repeat = len(last) == 2 and given[0] is last[0] and given[1] is last[1]
        else:
            given = tuple(map(borrowed, given)) if count and type(given[0]) is Lent else given
            is_repeat = count == len(last) and all(map(is_, given, last))
        if is_repeat and program is not None:
            if self.assumption is not None and method.checked_under is self.assumption:
                if nest is None or nest.has_same_items():
                    return program.run(reuse_metrics=True)
            elif _mode() == method.last_mode and (nest is None or nest.is_unchanged()) and method.holds(program):
                method.history.calls += 1
                method.checked_under = None if program.watch.runs_users_code else self.assumption
                return program.run()
        method.last_args, method.last_program, method.checked_under = given, None, None
        return self._run(method, args, kwargs)

    def last_run(self, function: Callable[..., Any], module: Any) -> tuple[MarkedMethod[Program], Program | None]:
        """The method, and the program that made its last call. None if that was eager."""
        method = self._method(function, module)
        return method, method.last_program

    def detach(self, marked: Any, *args: Any, may_write: Collection[int]) -> NativeCall | None:
        """A call of a module's marked method, not made now, that needs neither the module nor PyTorch any more.

        It leaves its results at the addresses in `may_write`. None if the call does anything else, or is eager.
        """
        method = self._method(marked.__wrapped__, marked.__self__)
        token = active_engine.set(None)
        try:
            is_compiled = not method.is_eager and method.prepare(Nest.of_call(args, {}))
        except Exception:  # An ordinary call says what is wrong.
            is_compiled = False
        finally:
            active_engine.reset(token)
        program, method.last_program = method.last_program, None
        return program.detach(may_write) if is_compiled and program else None

    def _new_method(self, function: Callable[..., Any], module: Any) -> "_CompiledMethod":
        return _CompiledMethod(self, function, module)

    def _warn_of(self, fallback: Fallback) -> None:
        if self.compiler or find_compiler() or len(self.fallbacks) == 1:  # A missing compiler is reported only once.
            super()._warn_of(fallback)


class QuietAccelerator(Accelerator):
    """Nobody asked for compiling, so nobody is told where it cannot be done."""

    def _warn_of(self, fallback: Fallback) -> None:
        pass


class _CompiledMethod(MarkedMethod[Program]):
    """It remembers the last call, which the next usually repeats."""

    max_signatures = 32
    _accelerator: Accelerator

    def __init__(self, accelerator: Accelerator, function: Callable[..., Any], module: Any) -> None:
        super().__init__(accelerator, function, module)
        self.last_args: tuple[Any, ...] = ()
        self.last_program: Program | None = None
        self.last_nest: Nest | None = None  # None if the arguments hold nothing that could change.
        self.last_mode: Hashable = None
        self.checked_under: object | None = None  # The assumption under which the last call was checked.

    def forget_programs(self) -> None:
        super().forget_programs()
        self.last_program = None

    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        is_new = not self._programs and isinstance(self.module, nn.Module)
        weights = [*self.module.parameters(), *self.module.buffers()] if is_new else []
        if not all(tensor.is_cpu for tensor in (*arguments.tensors, *weights)):
            return None
        program = self._program_for((mode := _mode(), arguments.signature()), arguments)
        if program is None or not program.bind(arguments):
            return None
        self.last_program, self.last_mode = program, mode
        self.last_nest = arguments if arguments.can_change else None
        return program.run

    def _compile(self, signature: Hashable, arguments: Nest, varying: Collection[str]) -> Program:
        compiler, traces = self._accelerator.compiler or find_compiler(), self._accelerator.traces
        if compiler is None:
            raise NotCompilableError(why_no_compiler())
        key = self.function, signature, frozenset(varying)
        if traces and (program := traces.program_for(key, self.module, arguments.numbers)):
            return program
        # PyTorch's idle threads spin, which would take the cores from the C compiler.
        with using_threads(1) if torch.get_num_threads() > 1 else contextlib.nullcontext():
            start, tracer = time.perf_counter(), Tracer(self.function, self.module, arguments, varying)
            trace, traced = tracer.trace(), time.perf_counter()
            program = Program(trace, plan_for(trace, tracer, compiler))
        lowered, seconds = program.plan.lowered, (traced - start, time.perf_counter() - traced)
        summary = Compiled(self.name, len(trace.graph.nodes), lowered.left_to_pytorch, *seconds, lowered.global_draws)
        self._accelerator.programs.append(summary)
        if traces:
            traces.add(key, program)
        return program


def _mode() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
    )
