"""Runs a policy's networks on the arrays of a call: eagerly at first, and compiled once it is called often.

The change comes at a count of calls and never by the clock, so that a script gets the same rounding each time. Inside a
run, the run's engine decides instead.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from canter.accel import Accelerator
from canter.accel.cpu.accelerator import QuietAccelerator
from canter.agents.stateful_policy import Memory, StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.marks import active_engine, tensor_only
from canter.core.random import Random
from canter.envs.codec.codec import Codec
from canter.envs.contract import to_array
from canter.policies.call_arrays import CallArrays

CompileMode: TypeAlias = Literal["auto", "on", "off"]
CallKind: TypeAlias = tuple[int, bool, bool]  # Its rows, whether it has a mask, and whether it is greedy.

EAGER_CALLS = 1_000  # Of one kind. They take a little longer than compiling does.
_MOST_KINDS = 32
_NO_RUN = object()  # An eager run sets the engine to None. Outside any run it is not set at all.
_own_count: ContextVar[Counter[Any] | None] = ContextVar("own_count", default=None)


@contextmanager
def counting_afresh() -> Iterator[None]:
    """In the block, policies go over to compiled code as new ones would, so that their past changes no rounding."""
    token = _own_count.set(Counter())
    try:
        yield
    finally:
        _own_count.reset(token)


def inputs_of(arrays: CallArrays, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None, Memory]:
    """The leaves, the mask and the memory as tensors. On a CPU they share the arrays' memory."""
    mask = None if arrays.mask is None else torch.from_numpy(arrays.mask).to(device)
    return _tensors(arrays.leaves, device), mask, _tensors(arrays.memory, device)


def _tensors(arrays: dict[str, Array], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


class PolicyStep(NamedTuple):
    """Inside `with lock`, fill the arrays, call `run`, and read them."""

    arrays: CallArrays
    run: Callable[[Random], None]
    lock: AbstractContextManager[Any] = nullcontext()


class PolicySteps:
    """Chooses how each call is made. A policy shares it with its shallow copies, so their calls add up."""

    def __init__(self, stateful: StatefulPolicy, codec: Codec, device: torch.device, mode: CompileMode) -> None:
        if mode not in get_args(CompileMode):
            raise SettingError(f"compile={mode!r} is not valid: it must be auto, on or off.")
        self._stateful, self._codec, self._device, self.mode = stateful, codec, device, mode
        self._is_on_cpu = device.type == "cpu"

    def choose(self, kind: CallKind) -> PolicyStep:
        """Counts this call, and gives the arrays and the function with which to make it."""
        if self.mode == "off" or not self._is_on_cpu:
            return self._unbound(kind)
        shared, engine = self._shared(), active_engine.get(_NO_RUN)
        in_engine = engine is not _NO_RUN and engine is not None
        if not in_engine and self.mode == "auto":
            if (calls := _own_count.get()) is None:
                if engine is None:  # A run must not change its rounding midway, since a resumed one would do so later.
                    return self._unbound(kind)
                calls = shared.calls
            calls[shared, kind] = count = calls[shared, kind] + 1
            if count <= EAGER_CALLS:
                return self._unbound(kind)
        if (bound := shared.steps.get(kind)) is None:
            if len(shared.steps) >= _MOST_KINDS:
                return self._unbound(kind)
            bound = self.bound(kind)
        return bound.in_engine if in_engine else bound.by_itself

    def bound(self, kind: CallKind) -> "BoundStep":
        shared = self._shared()
        with shared.lock, torch.inference_mode(False):  # Its tensors outlive the mode.
            if kind not in shared.steps:
                shared.steps[kind] = BoundStep(self._stateful, self.new_arrays(*kind[:2]), kind[2], shared)
            return shared.steps[kind]

    def new_arrays(self, rows: int, has_mask: bool) -> CallArrays:
        return CallArrays(self._codec, rows, has_mask, self.initial_memory(rows))

    def initial_memory(self, rows: int) -> dict[str, Array]:
        return {name: zeros.numpy(force=True) for name, zeros in self._stateful.initial_memory(rows).items()}

    def _shared(self) -> "_SharedSteps":
        return _shared.get(self) or _shared.setdefault(self, _SharedSteps(self.mode))

    def _unbound(self, kind: CallKind) -> PolicyStep:
        """With arrays of its own, so that threads need no lock. An engine still takes it, as on a GPU."""
        arrays = self.new_arrays(*kind[:2])

        def run(random: Random) -> None:
            token = active_engine.set(None if self.mode == "off" else active_engine.get())
            try:
                results = self._stateful.step(*inputs_of(arrays, self._device), random, kind[2])
            finally:
                active_engine.reset(token)
            for targets, tensors in zip((arrays.parts, arrays.next_memory), results, strict=True):
                for name, target in targets.items():
                    target[...] = to_array(tensors[name])

        return PolicyStep(arrays, run)


class _SharedSteps:
    """The counts of calls and the compiled programs, which a policy shares with its shallow copies."""

    def __init__(self, mode: CompileMode) -> None:
        self.calls: Counter[Any] = Counter()
        self.steps: dict[CallKind, BoundStep] = {}
        self.accelerator = Accelerator() if mode == "on" else QuietAccelerator()
        self.lock = threading.RLock()  # Tracing uses the real weights, so it is one for all kinds of call.


# Kept out of the policy, which may be copied or pickled, as locks and compiled programs cannot be.
_shared: WeakKeyDictionary[PolicySteps, _SharedSteps] = WeakKeyDictionary()


class BoundStep(nn.Module):
    """One kind of call, bound to fixed arrays. Compiled code is quickest if it works in place on the same objects."""

    def __init__(self, stateful: StatefulPolicy, arrays: CallArrays, greedy: bool, shared: _SharedSteps) -> None:
        super().__init__()
        cpu, self.stateful, self.greedy = torch.device("cpu"), stateful, greedy
        self.inputs = inputs_of(arrays, cpu)
        self.outputs = _tensors(arrays.parts, cpu), _tensors(arrays.next_memory, cpu)
        self.relay, self._accelerator = _Relay(), shared.accelerator
        self.in_engine = PolicyStep(arrays, self._run, shared.lock)
        self.by_itself = PolicyStep(arrays, self._run_by_itself, shared.lock)

    @tensor_only
    def step(self, random: Random) -> None:
        for targets, tensors in zip(self.outputs, self.stateful.step(*self.inputs, random, self.greedy), strict=True):
            for name, target in targets.items():
                target.copy_(tensors[name])

    def _run(self, random: Random) -> None:
        self.relay.source = random
        self.step(self.relay)

    def _run_by_itself(self, random: Random) -> None:
        with self._accelerator:
            self._run(random)


class _Relay(Random):
    """Hands on the draws of whichever copy is calling, so that the argument is always the same object."""

    source: Random

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def filler(self, kind: str, out: Array) -> Callable[[], None]:
        return lambda: self.source.filler(kind, out)()

    def refill(self, kind: str) -> Callable[[Array], None]:
        return lambda out: self.source.refill(kind)(out)
