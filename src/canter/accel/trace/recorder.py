"""Records the operations that PyTorch dispatches, backward passes included, as a graph with no mutation."""

import contextlib
import ctypes
import hashlib
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.accel.dispatch import DispatchMode, flat, mutated_arguments, named_arguments
from canter.accel.graph import Buffer, Graph, Node, NotCompilableError, View, convert, find, is_random, results_of
from canter.accel.restrictions import READS_A_VALUE, USES_A_GENERATOR
from canter.accel.trace.draws import split_of
from canter.core.marks import is_table

aten = torch.ops.aten


@dataclass(eq=False)
class Memory:
    """What a real storage holds, in terms of the graph: a buffer, overlaid with the parts written since."""

    real: Tensor
    checksum: int  # Of the real contents, after the last write that the recorder saw.
    first: Buffer  # Before any write.
    current: Buffer
    read_only: str = ""  # Why it may not be written.
    patches: list[tuple[View, View]] = field(default_factory=list)  # Place and value, not yet part of `current`.
    writes: list[tuple[View, View]] = field(default_factory=list)  # Likewise, all that differs from `first`.

    def place(self, tensor: Tensor) -> View:
        return View(self.first, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def overlap(self, a: View, b: View) -> bool:
        if a.offset + a.extent <= b.offset or b.offset + b.extent <= a.offset:
            return False
        elements = torch.empty(self.first.size, dtype=torch.uint8)
        return np.shares_memory(a.on(elements).numpy(), b.on(elements).numpy())


class GraphRecorder(DispatchMode):  # type: ignore[no-untyped-call]
    """Runs each operation for real, and records it. A repeat of an operation reuses the first one's results."""

    def __init__(self, admit: Callable[[Tensor], str], keep_rows: Callable[[Tensor, Any], None] | None = None) -> None:
        """`admit` is called with each input of the graph. It returns why that may not be written, or "".

        `keep_rows` is called with a table and the indices at which that is about to be written.
        """
        super().__init__()
        self._is_paused = False
        self.refusal: NotCompilableError | None = None  # Kept here too, as the traced code may catch it.
        self.constants: dict[Buffer, Tensor] = {}
        self._admit, self._keep_rows = admit, keep_rows
        self._inputs: list[View] = []
        self._memories: dict[torch.UntypedStorage, Memory] = {}
        self._literals: dict[tuple[torch.dtype, bytes], Buffer] = {}
        self._nodes: dict[str, Node] = {}
        self._buffer_count = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def refuse(self, reason: str) -> NotCompilableError:
        self.refusal = self.refusal or NotCompilableError(reason)
        return self.refusal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or op.namespace == "profiler":
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if op is aten.lift_fresh.default:
                return self._literal(args[0])
            if split := split_of(op, args, kwargs):
                with self:
                    if (drawn := split(*args)) is not NotImplemented:
                        return drawn
            named = named_arguments(op, args, kwargs)
            self._require_static(op, named)
            for tensor in find(Tensor, named.values()):
                self.memory(tensor)
            mutated = mutated_arguments(op, named)
            overwritten = find(Tensor, (named[name] for name in mutated))
            for tensor in overwritten:
                if reason := self.memory(tensor).read_only:
                    raise self.refuse(reason)
                self._require_unchanged(self.memory(tensor))
                if is_table(tensor):
                    if op is not aten.index_put_.default or self._keep_rows is None:
                        raise self.refuse("it changes a replay's storage other than by indexing its rows")
                    self._keep_rows(tensor, named["indices"])
            returned = op(*args, **kwargs)
            self._record(op, named, mutated, results_of(returned, overwritten), len(overwritten))
            return returned

    def _require_static(self, op: Any, named: dict[str, Any]) -> None:
        if torch.Tag.data_dependent_output in op.tags:
            raise self.refuse(READS_A_VALUE)
        if op is aten.index.Tensor:
            is_dynamic = any(index.dtype in (torch.bool, torch.uint8) for index in find(Tensor, [named["indices"]]))
        else:
            is_dynamic = torch.Tag.dynamic_output_shape in op.tags
        if is_dynamic:
            raise self.refuse(f"the shape of the result of {op} depends on values. Use `torch.where` or a weight")
        if named.get("generator") is not None:
            raise self.refuse(USES_A_GENERATOR)

    def _require_unchanged(self, memory: Memory) -> None:
        if _checksum(memory.real) != memory.checksum:
            raise self.refuse("a tensor changed in a way that the trace did not record")

    def _record(self, op: Any, named: dict[str, Any], mutated: tuple[str, ...], values: list[Any], split: int) -> None:
        """The first `split` of the values were overwritten, and the others returned."""
        if any(isinstance(value, int | float) for value in values) and op is not aten.is_same_size.default:
            raise self.refuse(READS_A_VALUE)
        overwritten = values[:split]
        fresh = [v if isinstance(v, Tensor) and not self._knows(v) else None for v in values[split:]]
        if not overwritten and all(value is None for value in fresh):
            return  # Only a view: whatever uses it will tell its shape and strides.
        args = {name: convert(Tensor, self.read, value) for name, value in named.items()}
        layouts = [*map(self._layout_of_write, overwritten), *(v if v is None else _layout(v) for v in fresh)]
        results = self._node(op, args, mutated, layouts).results
        for position, (value, result) in enumerate(zip(values, results, strict=True)):
            if result and position < split:
                self._write(value, result)
            elif result:
                self._track(value, result.buffer)

    def _node(self, op: Any, args: dict[str, Any], mutated: tuple[str, ...], layouts: list[View | None]) -> Node:
        draw = len(self._nodes) if is_random(op) else None  # No two draws are equal.
        key = repr((op, args, layouts, draw))
        if key not in self._nodes:
            results = tuple(view and view._replace(buffer=self._numbered(view.buffer)) for view in layouts)
            self._nodes[key] = Node(op, args, mutated, results)
        return self._nodes[key]

    def record_composite(
        self, make: Callable[..., Node], kind: Hashable, named: dict[str, Any], values: list[Tensor]
    ) -> None:
        """Records `make(args, results)` as one node, for operations that ran unrecorded and gave these new tensors."""
        with self.paused():
            args = {name: convert(Tensor, self.read, value) for name, value in named.items()}
            key = repr((kind, args))
            if key not in self._nodes:
                layouts = map(_layout, values)
                self._nodes[key] = make(args, tuple(v._replace(buffer=self._numbered(v.buffer)) for v in layouts))
            for value, result in zip(values, find(View, self._nodes[key].results), strict=True):
                self._track(value, result.buffer)

    def _numbered(self, like: Buffer) -> Buffer:
        self._buffer_count += 1
        return like._replace(number=self._buffer_count)

    def _knows(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_complex() or tensor._is_zerotensor() or not tensor.is_cpu:
            raise self.refuse("it uses a tensor that is sparse, complex, symbolic or not on the CPU")
        return tensor.untyped_storage() in self._memories

    def _track(self, tensor: Tensor, buffer: Buffer, read_only: str = "") -> None:
        real = flat(tensor)
        self._memories[tensor.untyped_storage()] = Memory(real, _checksum(real), buffer, buffer, read_only)

    def _new_input(self, tensor: Tensor) -> Buffer:
        layout = _layout(tensor)
        self._inputs.append(layout._replace(buffer=self._numbered(layout.buffer)))
        return self._inputs[-1].buffer

    def _literal(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python numbers or a NumPy array, which the watch keeps an eye on."""
        key = (tensor.dtype, _bytes(flat(tensor)))
        if key not in self._literals:
            self._literals[key] = self._new_input(tensor)
            self.constants[self._literals[key]] = flat(tensor).clone()
        self._track(tensor, self._literals[key])
        return tensor

    def adopt_literal(self, tensor: Tensor) -> Tensor:
        """One that a recorder inside this one has met."""
        with self.paused():
            return self._literal(tensor)

    def memory(self, tensor: Tensor) -> Memory:
        if not self._knows(tensor):
            read_only = self._admit(tensor)
            self._track(tensor, self._new_input(tensor), read_only)
        memory = self._memories[tensor.untyped_storage()]
        if tensor.dtype != memory.first.dtype or tensor.untyped_storage().nbytes() != memory.real.nbytes:
            raise self.refuse("it resizes a tensor in place, or views one as another dtype")
        return memory

    def read(self, tensor: Tensor) -> View:
        memory = self.memory(tensor)
        place = memory.place(tensor)
        for patched, value in reversed(memory.patches):
            if patched == place:
                return value
            if memory.overlap(patched, place):
                self._apply_patches(memory)
                break
        return place._replace(buffer=memory.current)

    def _apply_patches(self, memory: Memory) -> None:
        for place, value in memory.patches:
            whole = View.contiguous(memory.current, [memory.current.size])
            where = {"size": place.shape, "stride": place.strides, "storage_offset": place.offset}
            node = self._node(aten.as_strided_scatter.default, {"self": whole, "src": value, **where}, (), [whole])
            memory.current = find(View, node.results)[0].buffer
        memory.patches.clear()

    def _layout_of_write(self, tensor: Tensor) -> View:
        whole = _layout(tensor)
        return whole if whole.is_whole else View.contiguous(Buffer(0, tensor.numel(), tensor.dtype), tensor.shape)

    def _write(self, tensor: Tensor, value: View) -> None:
        memory = self.memory(tensor)
        place = memory.place(tensor)
        memory.checksum = _checksum(memory.real)
        if place.is_whole:
            memory.current, memory.patches, memory.writes = value.buffer, [], [(place, value)]
        else:
            memory.patches = [*(patch for patch in memory.patches if patch[0] != place), (place, value)]
            memory.writes = [*(write for write in memory.writes if write[0] != place), (place, value)]

    def finish(self, results: list[Tensor], copies: bool = True) -> Graph:
        """The graph that computes these tensors, and all that was written to tensors from outside.

        Each output has a contiguous buffer of its own. With `copies` each is also cloned, because a buffer that
        is the new value of state may be placed on top of that state.
        """
        outputs: list[View] = []
        for tensor in results:
            view, layout = self.read(tensor), View.contiguous(Buffer(0, tensor.numel(), tensor.dtype), tensor.shape)
            is_own = view == layout._replace(buffer=view.buffer) and view.is_whole
            if copies or not is_own or any(view.buffer == other.buffer for other in (*self._inputs, *outputs)):
                (view,) = find(View, self._node(aten.clone.default, {"self": view}, (), [layout]).results)
            outputs.append(view)
        memories = self._memories.values()
        for memory in memories:
            self._require_unchanged(memory)
        lasting = {view.buffer for view in self._inputs} - set(self.constants)
        writes = [write for memory in memories if memory.first in lasting for write in memory.writes]
        summary = repr((self._inputs, list(self._literals.items()), list(self._nodes), outputs, writes))
        fingerprint = hashlib.sha256(summary.encode()).hexdigest()
        return Graph(self._inputs, list(self._nodes.values()), outputs, writes, fingerprint)


def _layout(tensor: Tensor) -> View:
    buffer = Buffer(0, tensor.untyped_storage().nbytes() // tensor.element_size(), tensor.dtype)
    return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _checksum(memory: Tensor) -> int:
    """A CRC of the first pages, and the sum of the rest, which is far quicker."""
    if is_table(memory):
        return 0
    data = np.frombuffer(memoryview((ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())), np.uint8)
    split = 2**14 + len(data) % 8
    return zlib.crc32(data[:split].data) + (int(data[split:].view(np.uint64).sum()) if len(data) > split else 0)


def _bytes(memory: Tensor) -> bytes:
    return ctypes.string_at(memory.data_ptr(), memory.nbytes)
