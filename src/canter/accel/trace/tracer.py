"""Runs a method once, records its graph, and puts back what it changed."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.accel.graph import Buffer, Graph, NotCompilableError, View
from canter.accel.guards.observer import Observer
from canter.accel.guards.watch import Watch
from canter.accel.nesting import Nest, Structure
from canter.accel.restrictions import (
    UNWATCHED_TENSOR,
    WRITES_AN_ARGUMENT,
    WRITES_OUTSIDE,
    Backup,
    refusing_edits,
    require_detached,
    restoring_generators,
)
from canter.accel.trace.recorder import GraphRecorder
from canter.accel.trace.rewrites import Rewrites
from canter.accel.trace.scans import ScanRecorder
from canter.core.console import deferring_ctrl_c
from canter.core.marks import active_scanner, is_table
from canter.core.random import ProxyRandom, Random


class NoiseDraw(NamedTuple):
    """One call of `random.normal` or `random.uniform`."""

    leaf: int  # Which of the arguments' leaves is the `Random`.
    kind: str
    size: int


@dataclass
class Sources:
    """Where each input of a graph comes from."""

    state: dict[Buffer, int] = field(default_factory=dict)  # The place in the watch.
    arguments: dict[Buffer, int] = field(default_factory=dict)  # The position among the arguments' leaves.
    draws: dict[Buffer, NoiseDraw] = field(default_factory=dict)  # In the order drawn.
    numbers: dict[Buffer, int] = field(default_factory=dict)  # The position among the tensors of the watch's formulas.
    constants: dict[Buffer, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class TracedCall:
    graph: Graph
    sources: Sources
    result: Structure
    returned_numbers: dict[int, int]  # For each position among the result's leaves, that among the formulas' results.
    watch: Watch

    def matches(self, other: "TracedCall") -> bool:
        return self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        sources, watch = self.sources, self.watch
        state = [watch.values[place].data_ptr() for place in sources.state.values()]
        result = self.result, [watch.formulas.results[position] for position in self.returned_numbers.values()]
        return self.graph.fingerprint, repr(result), state, sources.numbers, sources.arguments, sources.draws


class Tracer:
    """Traces one call of a method.

    A second trace gets new noise, and the weights that the first one left, so a value that leaked into the graph as
    a constant makes the two differ.
    """

    def __init__(self, method: Callable[..., Any], module: Any, arguments: Nest, varying: Collection[str] = ()) -> None:
        """The numbers whose labels are `varying` become inputs."""
        self._method, self._module, self._arguments, self._varying = method, module, arguments, varying
        self._backup, self._noise = Backup(), np.random.default_rng(0)
        require_detached(arguments)

    def trace(self) -> TracedCall:
        self._observer = Observer(self._method, self._module, self._arguments.numbers, self._varying)
        self._input_tensors: list[Tensor] = []
        self._given: dict[torch.UntypedStorage, int] = {}
        self._drawn: dict[torch.UntypedStorage, NoiseDraw] = {}
        self._recorder = GraphRecorder(self._admit, self._backup.keep_rows)
        self._scans = ScanRecorder(self._recorder, self._draw, self._observer.watches)
        try:
            with deferring_ctrl_c(), self._backup.restoring():
                result = Nest(self._call())
                if any(isinstance(leaf, Random) for leaf in result.leaves):
                    raise NotCompilableError("it returns a `Random`")
                graph = self._recorder.finish(result.tensors)
            sources, watch = self._find_sources(), self._observer.watch()
            return TracedCall(graph, sources, result.structure, watch.formulas.positions_of(result.leaves), watch)
        except NotCompilableError as error:
            raise self._observer.located(error) from None
        finally:
            del self._recorder, self._scans  # They hold every intermediate tensor, in a cycle.

    def _call(self) -> Any:
        recorder, observer = self._recorder, self._observer
        leaves = [self._copy_of_leaf(position, leaf) for position, leaf in enumerate(self._arguments.leaves)]
        token = active_scanner.set(self._scans)
        try:
            with restoring_generators(), recorder, Rewrites(recorder), observer.observing() as numbers:
                args, kwargs = self._arguments.with_leaves(leaves, numbers)
                with refusing_edits((args, kwargs)):
                    return self._method(self._module, *args, **dict(kwargs))
        finally:
            active_scanner.reset(token)
            if recorder.refusal:
                raise recorder.refusal

    def _copy_of_leaf(self, position: int, leaf: Any) -> Any:
        if isinstance(leaf, Random):
            return ProxyRandom(functools.partial(self._scans.draw, position))
        if isinstance(leaf, Tensor):
            view = View(Buffer(0, 0, leaf.dtype), tuple(leaf.shape), leaf.stride())
            leaf = view.on(leaf.as_strided((view.extent,), (1,)).clone())
            self._given[leaf.untyped_storage()] = position
        return leaf

    def _draw(self, leaf: int, kind: str, shape: Sequence[int]) -> Tensor:
        draw = self._noise.standard_normal if kind == "normal" else self._noise.random
        with self._recorder.paused():
            tensor = torch.from_numpy(draw(tuple(shape), dtype=np.float32)).clone()
            self._drawn[tensor.untyped_storage()] = NoiseDraw(leaf, kind, math.prod(shape))
            self._recorder.memory(tensor)  # Even a draw that is never used moves the generator on.
        return tensor

    def _admit(self, tensor: Tensor) -> str:
        """Takes a tensor as an input of the graph. Returns why it may not be written, or "" if it may."""
        storage = tensor.untyped_storage()
        self._input_tensors.append(tensor)
        if storage in self._given:
            return WRITES_AN_ARGUMENT
        if storage in self._drawn or self._observer.formulas.index_of(tensor) is not None:
            return ""
        if self._observer.place_of(tensor) is None:
            raise self._recorder.refuse(UNWATCHED_TENSOR)
        if not is_table(tensor):
            self._backup.keep(tensor)
        return "" if self._observer.is_own(tensor) else WRITES_OUTSIDE

    def _find_sources(self) -> Sources:
        sources = Sources(constants=self._recorder.constants)
        for tensor in self._input_tensors:
            storage, buffer = tensor.untyped_storage(), self._recorder.memory(tensor).first
            if storage in self._given:
                sources.arguments[buffer] = self._given[storage]
            elif storage in self._drawn:
                sources.draws[buffer] = self._drawn[storage]
            elif (place := self._observer.place_of(tensor)) is not None:
                sources.state[buffer] = place
            elif (index := self._observer.formulas.index_of(tensor)) is not None:
                sources.numbers[buffer] = index
        return sources
