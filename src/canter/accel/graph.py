"""What a trace is made of: PyTorch operations on strided views of buffers that are each written once."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
LARGE_TABLE = 2**18  # Bytes.
FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_FILLS = ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_")
_DRAWS = ("normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm")


class NotCompilableError(Exception):
    """The method must run eagerly. The message completes "...because"."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(reason)
        self.where = where  # The user's file and line.


class SettingUpError(NotCompilableError):
    """The call only fills what was empty, so the next one may well compile."""


class Buffer(NamedTuple):
    number: int
    size: int
    dtype: torch.dtype


class View(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)` in the buffer. Slicing and reshaping only make new views."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def contiguous(cls, buffer: Buffer, shape: Sequence[int]) -> "View":
        return cls(buffer, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The distance from the first element to just past the last."""
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether it holds every element of its buffer exactly once."""
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != covered:
                return False
            covered *= size
        return covered == self.buffer.size

    @property
    def distinct(self) -> "View":
        """Without the repeats along axes that were expanded."""
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else min(size, 1) for size, stride in sizes))

    def expand(self, shape: Shape) -> "View":
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return View(self.buffer, shape, (0,) * (len(shape) - self.ndim) + tuple(own), self.offset)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def split(self, axis: int, count: int) -> "View":
        """The axis becomes two: which of `count` equal parts, and where in it."""
        length, stride = self.shape[axis] // count, self.strides[axis]
        shape = (*self.shape[:axis], count, length, *self.shape[axis + 1 :])
        return self._replace(shape=shape, strides=(*self.strides[:axis], stride * length, *self.strides[axis:]))

    def unsqueeze(self, axis: int) -> "View":
        axis %= self.ndim + 1
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))

    def axes(self, order: Sequence[int]) -> "View":
        """These axes in this order. Those left out stay at their first element."""
        return self._replace(shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def on(self, memory: Tensor) -> Tensor:
        """This view as a tensor, given a tensor that starts where the buffer does."""
        return memory.as_strided(self.shape, self.strides, memory.storage_offset() + self.offset)

    def in_memory(self, value: Tensor) -> Tensor:
        """The whole buffer, as it is when this view of it holds the value."""
        if self.is_whole and value.stride() == self.strides and value.dtype == self.dtype and not self.offset:
            return value.as_strided((self.buffer.size,), (1,))
        memory = torch.zeros(self.buffer.size, dtype=self.dtype)
        self.on(memory).copy_(value)
        return memory


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Even one that works in place, such as `add_`, puts its results in new buffers."""

    op: Any  # An overload of `torch.ops`.
    args: dict[str, Any]  # By their names in its schema, with views for tensors.
    mutated: tuple[str, ...]  # The arguments that it would overwrite. Their new values come first in `results`.
    results: tuple[View | None, ...]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        return is_random(self.op)

    @property
    def is_noise(self) -> bool:
        """Whether it is a draw that reads no tensor's values, only its shape."""
        if self.mutated:
            is_filled = self.name in _FILLS and self.operands == [self.args["self"]]
            return is_filled and self.args["self"].is_whole
        return self.name in _DRAWS and self.operands in ([], [self.args.get("self")])

    @property
    def is_uninitialised(self) -> bool:
        return self.name.removeprefix("new_").startswith("empty")

    @property
    def operands(self) -> list[View]:
        return find(View, self.args.values())

    def run(self, read: Callable[[View], Tensor]) -> list[tuple[View, Tensor]]:
        """Has PyTorch compute each result."""
        args = {name: convert(View, read, value) for name, value in self.args.items()}
        for name in self.mutated:
            args[name] = convert(Tensor, Tensor.clone, args[name])
        values = results_of(self.op(**args), find(Tensor, (args[name] for name in self.mutated)))
        return [(view, value) for view, value in zip(self.results, values, strict=True) if view and value is not None]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[View]
    nodes: list[Node]
    outputs: list[View]
    writes: list[tuple[View, View]]  # Pairs of a place in an input, and the value that it gets at the end.
    fingerprint: str  # Equal for graphs that compute the same from their inputs.

    @property
    def tables(self) -> set[Buffer]:
        """The large buffers whose rows are read or written by indexing."""
        indexed = [node.args["self"] for node in self.nodes if node.name in ("index", "index_select", "index_put_")]
        written = [node.results[0] for node in self.nodes if node.name == "index_put_"]
        found = {view.buffer for view in (*indexed, *written) if view}
        return {buffer for buffer in found if buffer.size * buffer.dtype.itemsize >= LARGE_TABLE}


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """The body takes the states, a slice of each of `sequences`, then `captured`. Its first outputs are the states."""

    body: Graph
    reverse: bool

    @property
    def name(self) -> str:
        return "scan"

    @property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.body.nodes)

    def run(self, read: Callable[[View], Tensor]) -> list[tuple[View, Tensor]]:
        states, sequences, captured = (list(map(read, self.args[name])) for name in ("starts", "sequences", "captured"))
        order, outputs = slice(None, None, -1 if self.reverse else 1), []
        for time in range(find(View, self.results)[0].shape[0])[order]:
            outputs.append(_evaluate(self.body, [*states, *(each[time] for each in sequences), *captured]))
            states = outputs[-1][: len(states)]
        stacked = map(torch.stack, zip(*outputs[order], strict=True))
        return [(view, value) for view, value in zip(self.results, stacked, strict=True) if view]

    def without_unused(self, used: set[Buffer]) -> "Scan":
        """Drops the outputs that are not in `used`, except the states, which the next step reads."""
        carried = max(1, len(self.args["starts"]))
        kept = [i for i, view in enumerate(self.results) if i < carried or (view and view.buffer in used)]
        body = replace(self.body, outputs=[self.body.outputs[i] for i in kept])
        return replace(self, results=tuple(self.results[i] for i in kept), body=body)


def is_random(op: Any) -> bool:
    """PyTorch tags its fused attention so too, though that one takes no dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and op.overloadpacket.__name__ != FUSED_ATTENTION


def results_of(returned: Any, overwritten: list[Tensor]) -> list[Any]:
    """What an operation overwrote, then whatever else it returned."""
    several = returned if isinstance(returned, tuple | list) else [returned]
    return [*overwritten, *(value for value in several if not any(value is tensor for tensor in overwritten))]


def find(kind: type, args: Iterable[Any]) -> list[Any]:
    """The arguments of this kind, also inside lists."""
    return [item for arg in args for item in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(item, kind)]


def convert(kind: type, function: Callable[[Any], Any], arg: Any) -> Any:
    """An argument with `function` applied to whatever in it is of this kind."""
    if type(arg) in (list, tuple):
        return [function(item) if isinstance(item, kind) else item for item in arg]
    return function(arg) if isinstance(arg, kind) else arg


def _evaluate(graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
    values = {view.buffer: tensor.contiguous() for view, tensor in zip(graph.inputs, inputs, strict=True)}

    def read(view: View) -> Tensor:
        return view.on(values[view.buffer])

    for node in graph.nodes:
        for view, value in node.run(read):
            values[view.buffer] = view.in_memory(value)
    return list(map(read, graph.outputs))
