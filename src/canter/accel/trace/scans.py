"""Records the step of a scan as a graph of its own, and the scan as one node."""

import dataclasses
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from canter.accel.dispatch import flat
from canter.accel.graph import Graph, NotCompilableError, Scan
from canter.accel.trace.recorder import GraphRecorder
from canter.core.marks import active_scanner
from canter.core.random import Random

NewDraw = Callable[[int, str, Sequence[int]], Tensor]
"""From a `Random`'s position among the arguments, a kind of noise and a shape."""

_CHANGES_IN_PLACE = "a step of its recurrence changes a tensor in place"


class _Body(NamedTuple):
    graph: Graph  # Its inputs are the states, the slices, the draws and then what is captured.
    returned: list[Tensor]
    draws: list[tuple[int, str, Tensor]]
    captured: list[Tensor]
    constants: list[Tensor]

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.graph.fingerprint, [tensor.untyped_storage() for tensor in self.captured]


class ScanRecorder:
    """A `core.marks.Scanner`. Only the first step runs, and its values fill the results: a trace needs only shapes."""

    def __init__(self, outer: GraphRecorder, new_draw: NewDraw, is_watched: Callable[[Any], bool]) -> None:
        self._outer, self._new_draw, self._is_watched = outer, new_draw, is_watched
        self._inside: tuple[GraphRecorder, list[tuple[int, str, Tensor]]] | None = None

    def draw(self, leaf: int, kind: str, shape: Sequence[int]) -> Tensor:
        """Inside a step, the noise is a slice of one draw for all steps, which lie as eager code would draw them."""
        if self._inside is None:
            return self._new_draw(leaf, kind, shape)
        inner, draws = self._inside
        with inner.paused():
            draws.append((leaf, kind, noise := torch.full(tuple(shape), 0.5, dtype=torch.float32)))
            inner.memory(noise)
        return noise

    def __call__(
        self,
        step: Callable[..., Sequence[Tensor]],
        states: Sequence[Tensor],
        sequences: Sequence[Tensor],
        count: int,
        reverse: bool,
    ) -> list[Tensor] | None:
        outer, needs_gradients = self._outer, torch.is_grad_enabled()
        if needs_gradients and any(each.requires_grad for each in (*states, *sequences)):
            return None
        states, sequences = ([each.contiguous() for each in group] for group in (states, sequences))
        before = _reached_from(step, self._is_watched)
        if any(isinstance(each, Iterator | np.random.Generator | random.Random) for each in before):
            return None  # Their states are out of sight.
        body = self._record(step, states, sequences)
        if not _are_same(before, _reached_from(step, self._is_watched)):
            raise outer.refuse("a step of its scan changes a variable outside it. Keep that in the state")
        if body is None or (needs_gradients and any(each.requires_grad for each in body.captured)):
            return None
        if (again := self._record(step, states, sequences)) is None or again.identity != body.identity:
            raise outer.refuse("the steps of its scan differ in more than their tensors. Keep what varies in the state")
        with outer.paused():
            stacked = [each.new_empty((count, *each.shape)).copy_(each.detach()) for each in body.returned]
            captured = list(map(flat, body.captured))
        named = {
            "starts": states,
            "sequences": [*sequences, *self._noise(body, count, reverse)],
            "captured": [*captured, *map(outer.adopt_literal, body.constants)],
        }
        kind = body.graph.fingerprint, count, reverse
        outer.record_composite(
            lambda args, results: Scan("scan", args, (), results, body.graph, reverse), kind, named, stacked
        )
        return stacked

    def _record(
        self, step: Callable[..., Sequence[Tensor]], states: list[Tensor], sequences: list[Tensor]
    ) -> _Body | None:
        inputs: list[Tensor] = []
        draws: list[tuple[int, str, Tensor]] = []

        def admit(tensor: Tensor) -> str:
            inputs.append(tensor)
            return _CHANGES_IN_PLACE

        inner, token = GraphRecorder(admit), active_scanner.set(None)  # A scan inside this one is unrolled.
        self._inside = inner, draws
        try:
            with self._outer.paused(), torch.no_grad():
                given = [tensor.detach().clone() for tensor in (*states, *(sequence[0] for sequence in sequences))]
                for tensor in given:
                    inner.memory(tensor)
                with inner:
                    returned = list(step(*given))
                graph = inner.finish(returned, copies=False)
        except NotCompilableError:
            return None  # Unrolled, it compiles or is refused for a reason of its own.
        finally:
            self._inside = None
            active_scanner.reset(token)
        own = [*given, *(noise for _, _, noise in draws)]
        captured = [tensor for tensor in inputs if not any(tensor is each for each in own)]
        views = {view.buffer: view for view in graph.inputs}
        order = [*(inner.memory(tensor).first for tensor in (*own, *captured)), *inner.constants]
        graph = dataclasses.replace(graph, inputs=[views[buffer] for buffer in order])
        return _Body(graph, returned, draws, captured, list(inner.constants.values()))

    def _noise(self, body: _Body, count: int, reverse: bool) -> list[Tensor]:
        """For each of the step's draws, [count, size]."""
        sizes: dict[tuple[int, str], list[int]] = {}
        for leaf, kind, noise in body.draws:
            sizes.setdefault((leaf, kind), []).append(noise.numel())
        blocks = {source: self._new_draw(*source, (count, sum(each))) for source, each in sizes.items()}
        parts = {
            source: iter((block.flip(0) if reverse else block).split_with_sizes(sizes[source], 1))
            for source, block in blocks.items()
        }
        return [next(parts[leaf, kind]) for leaf, kind, _ in body.draws]


def _reached_from(step: Any, is_watched: Callable[[Any], bool]) -> list[Any]:
    """All that a user's step holds in Python, but for what the guards watch: a method's own locals are not."""
    found, seen = [getattr(step, "__wrapped__", None)], set()
    for value in found:
        if id(value) in seen or isinstance(value, Tensor | nn.Module | Random | type | ModuleType) or is_watched(value):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            found += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, np.ndarray | bytearray):
            found.append(np.asarray(value).tobytes())
        else:
            getattr(value, "__dict__", None)  # Python makes it at the first look, which would seem to be a change.
            found += gc.get_referents(value)
    return found


def _are_same(before: list[Any], after: list[Any]) -> bool:
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(a is b or (type(a) is type(b) is bytes and a == b) for a, b in pairs)
