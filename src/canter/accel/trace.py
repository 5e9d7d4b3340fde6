"""Runs a method once, on copies, and records its graph."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from canter.accel.graph import Buffer, Graph, NotCompilableError, View
from canter.accel.nesting import Nest, Structure, assembler
from canter.accel.record import Recorder
from canter.accel.rewrites import Rewrites
from canter.accel.scan import record_scan
from canter.accel.state import Inventory, Slot, StandIn, flat
from canter.core.marks import active_scanner
from canter.core.random import Random


class Draw(NamedTuple):
    leaf: int  # Which of the arguments' leaves is the `Random`.
    kind: str
    size: int


@dataclass
class Sources:
    """Where each input of a graph comes from."""

    state: dict[Buffer, Slot] = field(default_factory=dict)
    arguments: dict[Buffer, int] = field(default_factory=dict)  # The position among the arguments' leaves.
    draws: dict[Buffer, Draw] = field(default_factory=dict)  # In the order drawn.
    outside: dict[Buffer, Tensor] = field(default_factory=dict)  # Globals and the like, read where they lie.
    constants: dict[Buffer, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    graph: Graph
    sources: Sources
    result: Structure

    def matches(self, other: "Trace") -> bool:
        return self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        sources = self.sources
        state = [slot.tensor.untyped_storage().data_ptr() for slot in sources.state.values()]
        outside = [tensor.data_ptr() for tensor in sources.outside.values()]
        return self.graph.fingerprint, repr(self.result), state, outside, sources.arguments, sources.draws


class Tracer:
    """Traces one call of a method.

    A further trace gets other noise, and the weights that the last one left in the copy, so that a value which leaked
    into the graph makes the two differ. Integers start again, since a counter may be an index near its end.
    """

    def __init__(self, method: Callable[..., Any], module: Any, inventory: Inventory, arguments: Nest) -> None:
        self._method, self._arguments = method, arguments
        self._stand_in = StandIn(module, inventory)
        self._real = {slot.tensor.untyped_storage() for slot in inventory.slots}
        self._grads = {grad.untyped_storage() for grad in grads_in(inventory) if grad is not None}
        self._noise = np.random.default_rng(0)
        if any(tensor.requires_grad for tensor in arguments.tensors):
            raise NotCompilableError("an argument requires a gradient. Detach it")

    def trace(self) -> Trace:
        self._stand_in.reset_integers()
        module = self._stand_in.module
        before = Inventory(module)
        grads_before, modes = grads_in(before), [each.training for each in before.modules]
        self._met: list[Tensor] = []
        self._recorder = recorder = Recorder(self._admit)
        leaves = [self._stand_in_for(position, leaf) for position, leaf in enumerate(self._arguments.leaves)]
        self._given = {leaf.untyped_storage(): i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self._drawn: dict[torch.UntypedStorage, Draw] = {}
        args, kwargs = assembler(self._arguments.structure)(leaves)
        given = Nest((args, kwargs))
        token = active_scanner.set(functools.partial(record_scan, recorder))
        try:
            with globals_kept(), recorder, Rewrites(recorder):
                returned = self._method(module, *args, **dict(kwargs))
        finally:
            active_scanner.reset(token)
            if recorder.refusal:
                raise recorder.refusal
        if not given.is_unchanged():
            raise NotCompilableError("it edits a list, dict or record among its arguments. Make a new one")
        require_same_attributes(before, grads_before, Inventory(module))
        if modes != [each.training for each in before.modules]:
            raise NotCompilableError("it calls `train()` or `eval()` and does not switch back")
        result = Nest(returned)
        if len(result.tensors) < len(result.leaves):
            raise NotCompilableError("it returns a `Random`")
        graph = recorder.finish(result.tensors)
        sources = self._sort_inputs(graph)
        del self._recorder  # It holds every intermediate tensor, in a cycle that would wait for the collector.
        return Trace(graph, sources, result.structure)

    def _stand_in_for(self, position: int, leaf: Tensor | Random) -> Tensor | Random:
        if isinstance(leaf, Random):
            return _RecordedRandom(lambda kind, shape: self._draw(position, kind, shape))
        view = View(Buffer(0, 0, leaf.dtype), tuple(leaf.shape), leaf.stride())
        return view.on(leaf.as_strided((view.extent,), (1,)).clone())

    def _draw(self, leaf: int, kind: str, shape: Sequence[int]) -> Tensor:
        draw = self._noise.standard_normal if kind == "normal" else self._noise.random
        with self._recorder.paused():
            tensor = torch.from_numpy(draw(tuple(shape), dtype=np.float32)).clone()
            self._drawn[tensor.untyped_storage()] = Draw(leaf, kind, math.prod(shape))
            self._recorder.memory(tensor)  # Even a draw that is never used moves the generator on.
        return tensor

    def _admit(self, tensor: Tensor) -> str:
        storage = tensor.untyped_storage()
        self._met.append(tensor)
        if storage in self._given:
            return "it changes an argument in place. Change a clone, or a buffer of the module"
        if storage in self._stand_in.originals or storage in self._drawn:
            return ""
        if storage in self._stand_in.hidden:
            raise self._recorder.refuse("its module hides a tensor, say behind `__slots__`. Make it a buffer")
        if storage in self._grads:
            raise self._recorder.refuse("it uses a `.grad` from before the call. Set it to None first")
        if storage in self._real or tensor.requires_grad:
            raise self._recorder.refuse("it reaches weights through a global or a closure. Reach them through `self`")
        return "it changes a tensor that its module does not hold. Make it a buffer"

    def _sort_inputs(self, graph: Graph) -> Sources:
        sources = Sources(constants=self._recorder.constants)
        for tensor in self._met:
            storage, buffer = tensor.untyped_storage(), self._recorder.memory(tensor).first
            if storage in self._given:
                sources.arguments[buffer] = self._given[storage]
            elif storage in self._drawn:
                sources.draws[buffer] = self._drawn[storage]
            elif storage in self._stand_in.originals:
                sources.state[buffer] = self._stand_in.originals[storage]
            else:
                sources.outside[buffer] = flat(tensor)
        _require_separate_state(graph, sources)
        return sources


class _RecordedRandom(Random):
    def __init__(self, draw: Callable[[str, Sequence[int]], Tensor]) -> None:
        self.device = torch.device("cpu")
        self._draw = draw

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._draw("normal", shape)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self._draw("uniform", shape)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Puts the global generators back, and refuses code that drew from those that a graph cannot draw from."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)  # Validation branches on values.
    try:
        yield
        numpy_moved = not all(map(np.array_equal, numpy_state, np.random.get_state()))
        if numpy_moved or random.getstate() != python_state:
            raise NotCompilableError("it draws from `random` or `np.random`. Draw from its `Random` argument")
    finally:
        Distribution.set_default_validate_args(validates)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def grads_in(inventory: Inventory) -> list[Tensor | None]:
    return [slot.tensor.grad for slot in inventory.slots]


def require_same_attributes(before: Inventory, grads_before: list[Tensor | None], after: Inventory) -> None:
    if path := before.difference(after):
        raise NotCompilableError(
            f"it sets {path}, which compiled code would not do again. "
            "Keep what changes in a buffer that exists beforehand, and change that in place"
        )
    for slot, old, new in zip(after.slots, grads_before, grads_in(after), strict=True):
        if new is not None and new is not old:
            raise NotCompilableError(f"it leaves a gradient in {slot.path}.grad. Set it to None before returning")


def addresses(tensor: Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _require_separate_state(graph: Graph, sources: Sources) -> None:
    """Tensors made from one NumPy array share memory but not a storage, so their copies did not share it."""
    spans = {buffer: addresses(slot.tensor) for buffer, slot in sources.state.items()}
    spans |= {buffer: addresses(tensor) for buffer, tensor in sources.outside.items()}
    for written in {place.buffer for place, _ in graph.writes} & set(sources.state):
        if any(buffer != written and overlap(spans[written], span) for buffer, span in spans.items()):
            raise NotCompilableError(f"it changes {sources.state[written].path}, whose memory another tensor shares")
