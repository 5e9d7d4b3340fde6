"""Captures a stretch of compiled calls, and makes them again, many times over, in one call into C.

It is to programs what a CUDA graph is to kernels. An agent's `learn`, or a step of a tensor environment, is captured
and not traced: this notes which programs ran, and what Python put into their inputs (`core/capturing.py`). Any eager
operation, or line of the user's, spoils the capture.

The same programs then run on the same memory. So nothing is compiled twice, where a scan would need a program for each
length, and a run has the same bits whichever of its rounds went through Python. The price is that noise is drawn ahead,
so no captured call may need a varying amount of it.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter.accel.base import MarkedMethod
from canter.accel.cpu.accelerator import Accelerator
from canter.accel.cpu.machine import error_of
from canter.accel.cpu.program import Program
from canter.accel.dispatch import DispatchMode
from canter.accel.guards.origins import is_followed
from canter.accel.nesting import Nest
from canter.core.arrays import Array
from canter.core.capturing import Refill, active_capture
from canter.core.marks import active_engine

_CALL, _COPY, _CONDITION = range(3)  # As in `prelude.h`.
_TIMES, _DONE, _STOPPED_AT = range(3)


class _Call(NamedTuple):
    method: MarkedMethod[Program]
    program: Program
    bases: Any  # Its pointers at the time.
    arguments: Any  # Keeps what those point to alive.
    moves: int


class _Input(NamedTuple):
    array: Array
    refill: Refill


class _Copy(NamedTuple):
    target: Tensor
    source: Tensor


class _Condition(NamedTuple):
    flag: Array


class _Output(NamedTuple):
    tensor: Tensor


class _Number(NamedTuple):
    tensor: Tensor


@dataclass
class Calls:
    """What was done inside `capturing`. It can be replayed only if `is_whole`: Python did nothing else there."""

    accelerator: Accelerator
    entries: list[Any] = field(default_factory=list)
    is_whole: bool = True

    def __add__(self, other: "Calls") -> "Calls":
        return Calls(self.accelerator, self.entries + other.entries)

    def __mul__(self, times: int) -> "Calls":
        return Calls(self.accelerator, self.entries * times)

    def add_input(self, array: Array, refill: Refill) -> None:
        self.entries.append(_Input(array, refill))

    def add_copy(self, target: Tensor, source: Tensor) -> None:
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        self.is_whole &= is_alike and all(each.is_cpu and each.is_contiguous() for each in (target, source))
        self.entries.append(_Copy(target, source))

    def add_condition(self, flag: Array) -> None:
        self.entries.append(_Condition(flag))

    def add_output(self, tensor: Tensor) -> None:
        """Its value at this point goes into `CallSequence.outputs`. It is the one tensor for that, and contiguous."""
        self.entries.append(_Output(tensor))

    def add_number(self, tensor: Tensor) -> None:
        """Its one value at this point goes into `CallSequence.numbers`."""
        self.entries.append(_Number(tensor))

    def spoil(self) -> None:
        self.is_whole = False


class _EagerWatch(DispatchMode):  # type: ignore[no-untyped-call]
    """Spoils a capture if an operation, or any code of the user's, runs outside its compiled calls."""

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls, self._tracer = calls, sys.gettrace()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls.spoil()
        return op(*args, **kwargs or {})

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> None:
        if is_followed(frame):
            self._calls.spoil()

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        self._token = active_capture.set(self._calls)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(self._tracer)
        active_capture.reset(self._token)
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def can_capture() -> bool:
    """Whether marked methods now go straight to an accelerator for the CPU."""
    return isinstance(getattr(active_engine.get(), "__self__", None), Accelerator)


@contextlib.contextmanager
def capturing() -> Iterator[Calls]:
    """The block runs as it would have. It needs `can_capture`."""
    accelerator: Accelerator = active_engine.get().__self__  # type: ignore[union-attr]
    watch = _EagerWatch(calls := Calls(accelerator))

    def call(function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch.stop()
        try:
            result = accelerator.call(function, module, args, kwargs)
            _add_call(calls, *accelerator.last_run(function, module), (args, kwargs), result)
            return result
        finally:
            watch.start()

    token = active_engine.set(call)
    watch.start()
    try:
        yield calls
    finally:
        watch.stop()
        active_engine.reset(token)


def _add_call(
    calls: Calls, method: MarkedMethod[Program], program: Program | None, arguments: Any, result: Any
) -> None:
    if program is None or program.schedule is None or program.watch.moving_tensors:
        calls.spoil()
        return
    for array, refill in program.noise:
        calls.add_input(array, refill)
    bases = type(program.machine.bases)(*program.machine.bases)
    calls.entries.append(_Call(method, program, bases, Nest.of_call(*arguments).tensors, program.moves))
    for given, own in zip(Nest(result).tensors, program.outputs, strict=True):
        if given is not own:
            calls.add_copy(given, own)


class CallSequence:
    """Makes captured calls again, up to `most` times in one `run`.

    Afterwards `numbers` has a record for each time, and `outputs` a row for each time that one was noted.
    """

    def __init__(self, calls: Calls, most: int = 1) -> None:
        self.most, self._accelerator, self._entries = most, calls.accelerator, calls.entries
        self._calls = list({id(each.program): each for each in self._of(_Call)}.values())
        self._of_users_code = [each for each in self._calls if each.program.watch.runs_users_code]
        self._checked_under: object | None = None
        streams: dict[Refill, list[Array]] = {}
        for array, refill in self._of(_Input):
            streams.setdefault(refill, []).append(array)
        # Each stream's values lie end to end, in the order in which Python would have drawn them.
        self._blocks = {
            refill: np.zeros((most, sum(array.size for array in arrays)), arrays[0].dtype)
            for refill, arrays in streams.items()
        }
        self._whole_blocks = [(refill, block.reshape(-1)) for refill, block in self._blocks.items()]
        self.numbers = np.zeros(most, [("", each.tensor.numpy().dtype) for each in self._of(_Number)])
        noted = [each.tensor.numpy() for each in self._of(_Output)]
        self.outputs = np.zeros((most * len(noted), *noted[0].shape), noted[0].dtype) if noted else np.zeros(0)
        commands = [word for command in self._commands() for word in (*command, 0, 0, 0)[:6]]
        self._table = (ctypes.c_int64 * (4 + len(commands)))(most, 0, 0, len(commands) // 6, *commands)
        self._run = self._calls[0].program.plan.library.run_sequence

    @staticmethod
    def bytes_each_time(calls: Calls) -> int:
        return sum(each[0].nbytes for each in calls.entries if isinstance(each, _Input | _Output | _Number))

    def _of(self, kind: type) -> list[Any]:
        return [entry for entry in self._entries if type(entry) is kind]

    def _commands(self) -> Iterator[tuple[int, ...]]:
        """Each is a `command_t` of `prelude.h`."""
        blocks: dict[Any, Array] = {**self._blocks, _Number: self.numbers, _Output: self.outputs}
        used = dict.fromkeys(blocks, 0)

        def next_place(key: Any, size: int) -> tuple[int, int]:
            used[key] += size
            return blocks[key].ctypes.data + used[key] - size, blocks[key].nbytes // self.most

        for entry in self._entries:
            match entry:
                case _Call(_, program, bases):
                    yield _CALL, ctypes.addressof(program.schedule), ctypes.addressof(bases)
                case _Input(array, refill):
                    place, stride = next_place(refill, array.nbytes)
                    yield _COPY, array.ctypes.data, place, array.nbytes, 0, stride
                case _Copy(target, source):
                    yield _COPY, target.data_ptr(), source.data_ptr(), source.nbytes
                case _Condition(flag):
                    yield _CONDITION, 0, flag.ctypes.data
                case _Output(tensor) | _Number(tensor):
                    place, stride = next_place(type(entry), tensor.nbytes)
                    yield _COPY, place, tensor.data_ptr(), tensor.nbytes, stride

    def holds(self) -> bool:
        """Whether the calls would still go to the same programs, on the same memory."""
        assumption = self._accelerator.assumption
        is_assumed = assumption is not None and assumption is self._checked_under
        for call in self._of_users_code if is_assumed else self._calls:
            if not call.method.holds(call.program) or call.program.moves != call.moves:
                return False
        self._checked_under = assumption
        return True

    @property
    def failed_module(self) -> Any:
        """After `run` has raised: whose method did."""
        return self._entries[self._table[_STOPPED_AT]].method.module

    def run(self, times: int = 1) -> int:
        """Gives how often all the calls were made, which is less if a condition failed."""
        if times == self.most:
            for refill, whole in self._whole_blocks:
                refill(whole)
        else:
            for refill, block in self._blocks.items():
                refill(block[:times].reshape(-1))
        table = self._table
        table[_TIMES] = times
        if (fault := self._run(table)) > 0:
            raise error_of(fault)
        done: int = table[_DONE]
        return done
