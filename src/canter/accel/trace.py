"""Runs a method once, on copies, and records its graph."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.accel.graph import Buffer, Graph, NotCompilableError, View
from canter.accel.nesting import Nest, Structure, assembler
from canter.accel.recorder import Recorder
from canter.accel.restrictions import refusing_side_effects, require_detached, restoring_generators
from canter.accel.rewrites import Rewrites
from canter.accel.scan import record_scan
from canter.accel.state import Inventory, ModuleCopy, Slot, addresses, flat, overlap
from canter.core.marks import active_scanner
from canter.core.random import ProxyRandom, Random


class Draw(NamedTuple):
    """One call of `random.normal` or `random.uniform`."""

    leaf: int  # Which of the arguments' leaves is the `Random`.
    kind: str
    size: int


@dataclass
class Sources:
    """Where each input of a graph comes from."""

    state: dict[Buffer, Slot] = field(default_factory=dict)
    arguments: dict[Buffer, int] = field(default_factory=dict)  # The position among the arguments' leaves.
    draws: dict[Buffer, Draw] = field(default_factory=dict)  # In the order drawn.
    outside: dict[Buffer, Tensor] = field(default_factory=dict)  # Globals and the like, read in place.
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

    Each further trace gets new noise, and the weights that the last one left in the copy, so a value that leaked into
    the graph as a constant makes the two differ. Integer state is reset, since a counter may be an index near its end.
    """

    def __init__(self, method: Callable[..., Any], module: Any, inventory: Inventory, arguments: Nest) -> None:
        self._input_tensorshod, self._arguments = method, arguments
        self._copy = ModuleCopy(module, inventory)
        self._real = {slot.tensor.untyped_storage() for slot in inventory.slots}
        self._grads = {grad.untyped_storage() for grad in inventory.grads() if grad is not None}
        self._noise = np.random.default_rng(0)
        require_detached(arguments)

    def trace(self) -> Trace:
        self._copy.reset_integers()
        module = self._copy.module
        self._input_tensors: list[Tensor] = []
        self._recorder = recorder = Recorder(self._admit)
        leaves = [self._copy_of_leaf(position, leaf) for position, leaf in enumerate(self._arguments.leaves)]
        self._given = {leaf.untyped_storage(): i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self._drawn: dict[torch.UntypedStorage, Draw] = {}
        args, kwargs = assembler(self._arguments.structure)(leaves)
        with refusing_side_effects(module, (args, kwargs)):
            token = active_scanner.set(functools.partial(record_scan, recorder))
            try:
                with restoring_generators(), recorder, Rewrites(recorder):
                    returned = self._input_tensorshod(module, *args, **dict(kwargs))
            finally:
                active_scanner.reset(token)
                if recorder.refusal:
                    raise recorder.refusal
        result = Nest(returned)
        if len(result.tensors) < len(result.leaves):
            raise NotCompilableError("it returns a `Random`")
        graph = recorder.finish(result.tensors)
        sources = self._find_sources(graph)
        del self._recorder  # It holds every intermediate tensor, in a cycle that only the garbage collector would free.
        return Trace(graph, sources, result.structure)

    def _copy_of_leaf(self, position: int, leaf: Tensor | Random) -> Tensor | Random:
        if isinstance(leaf, Random):
            return ProxyRandom(functools.partial(self._draw, position))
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
        """Takes a tensor as an input of the graph. Returns why it may not be written, or "" if it may."""
        storage = tensor.untyped_storage()
        self._input_tensors.append(tensor)
        if storage in self._given:
            return "it changes an argument in place. Change a clone, or a buffer of the module"
        if storage in self._copy.originals or storage in self._drawn:
            return ""
        if storage in self._copy.hidden:
            raise self._recorder.refuse("its module hides a tensor, say behind `__slots__`. Make it a buffer")
        if storage in self._grads:
            raise self._recorder.refuse("it uses a `.grad` from before the call. Set it to None first")
        if storage in self._real or tensor.requires_grad:
            raise self._recorder.refuse("it reaches weights through a global or a closure. Reach them through `self`")
        return "it changes a tensor that its module does not hold. Make it a buffer"

    def _find_sources(self, graph: Graph) -> Sources:
        sources = Sources(constants=self._recorder.constants)
        for tensor in self._input_tensors:
            storage, buffer = tensor.untyped_storage(), self._recorder.memory(tensor).first
            if storage in self._given:
                sources.arguments[buffer] = self._given[storage]
            elif storage in self._drawn:
                sources.draws[buffer] = self._drawn[storage]
            elif storage in self._copy.originals:
                sources.state[buffer] = self._copy.originals[storage]
            else:
                sources.outside[buffer] = flat(tensor)
        _require_separate_state(graph, sources)
        return sources


def _require_separate_state(graph: Graph, sources: Sources) -> None:
    """Tensors made from one NumPy array share memory but not a storage, so their copies did not share it."""
    spans = {buffer: addresses(slot.tensor) for buffer, slot in sources.state.items()}
    spans |= {buffer: addresses(tensor) for buffer, tensor in sources.outside.items()}
    for written in {place.buffer for place, _ in graph.writes} & set(sources.state):
        if any(buffer != written and overlap(spans[written], span) for buffer, span in spans.items()):
            raise NotCompilableError(f"it changes {sources.state[written].path}, whose memory another tensor shares")
