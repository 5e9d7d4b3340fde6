"""The accelerator for a GPU: captures each marked method as a CUDA graph on its first call, and then replays it."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.accel.base import BaseAccelerator, MarkedMethod
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest, assembler
from canter.accel.rehearsal import rehearse
from canter.accel.restrictions import restoring_generators
from canter.accel.state import Inventory
from canter.core.devices import send_into
from canter.core.random import ProxyRandom, Random

MAX_GRAPHS = 16  # Of one method of one module. Each keeps the memory of all its intermediate values.


class Cuda:
    """All that the accelerator asks of CUDA itself."""

    def __init__(self, device: str) -> None:
        index = torch.device(device).index
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        # Warm-up and capture share it, as cuBLAS sets up a workspace for each stream.
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Encloses warm-up and capture. It also restores the stream, which a failed `torch.cuda.graph` does not."""
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the kernels of `work` without running them. Returns the function that replays them."""
        gc.collect()  # Freeing an old graph during a capture would spoil it.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


@dataclass(frozen=True)
class Captured:
    """One method, captured for one signature."""

    name: str
    operations: int
    trace_seconds: float  # The warm-up.
    build_seconds: float

    def __str__(self) -> str:
        seconds = self.trace_seconds + self.build_seconds
        return f"{self.name}: {self.operations} operations, captured as a CUDA graph in {seconds:.2f} s"


class CudaGraphs(BaseAccelerator["_Method", Captured]):
    """Inside `with graphs:`, every `@tensor_only` method on the device is replayed.

    It looks for changes at every call, even after `assume_unchanged`: that costs little beside a transfer.
    """

    def __init__(self, cuda: Cuda) -> None:
        super().__init__()
        self.cuda = cuda

    def _new_method(self, function: Callable[..., Any], module: Any) -> "_Method":
        return _Method(self, function, module)


class _Method(MarkedMethod):
    """Its graphs by signature."""

    def __init__(self, accelerator: CudaGraphs, function: Callable[..., Any], module: Any) -> None:
        super().__init__(function, module)
        self._accelerator = accelerator
        self._drop_graphs()

    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        if self._state_has_moved():
            self._drop_graphs()
        cuda = self._accelerator.cuda
        key = self._mode(), arguments.signature(), *(tensor.device for tensor in arguments.tensors)
        if key not in self._graphs:
            state = (slot.tensor for slot in self._inventory.slots)
            if all(tensor.device != cuda.device for tensor in (*state, *arguments.tensors)):
                return None  # Such as a policy on the CPU that a callback calls.
            if any(tensor.device != cuda.device for tensor in arguments.tensors):
                raise NotCompilableError(f"an argument is not on {cuda.device}. Move it there before the call")
            if len(self._graphs) == MAX_GRAPHS:
                raise NotCompilableError(
                    f"it needed over {MAX_GRAPHS} graphs. Keep the shapes of its arguments fixed, "
                    "and pass what changes as tensors"
                )
            self._graphs[key] = graph = _Graph(cuda, self, arguments)
            self._accelerator.programs.append(graph.captured)
        return functools.partial(self._graphs[key].run, arguments)

    def recheck(self, inventory: Inventory, retrace: bool) -> None:
        if retrace or self._inventory.difference(inventory):
            self._drop_graphs()

    def give_up(self) -> None:
        super().give_up()
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._inventory = Inventory(self.module)
        self._addresses = [slot.tensor.data_ptr() for slot in self._inventory.slots]

    def _mode(self) -> Hashable:
        modes = (module.training for module in self._inventory.modules)
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), *modes

    def _state_has_moved(self) -> bool:
        try:
            return [slot.holder[slot.key].data_ptr() for slot in self._inventory.slots] != self._addresses
        except (LookupError, AttributeError):
            return True


class _Graph:
    """Reads and writes the module's tensors in place. Arguments and noise are copied in, and results out."""

    def __init__(self, cuda: Cuda, method: _Method, arguments: Nest) -> None:
        start, device = time.perf_counter(), cuda.device
        self._inputs = [tensor.detach().clone() for tensor in arguments.tensors]
        with cuda.side_stream(), _uncached_casts():
            rehearsal = rehearse(method.function, method.module, arguments, device)
        self._outside = rehearsal.outside  # Only to keep them alive.
        # One buffer for each generator, in which its draws lie end to end.
        self._noise = {source: torch.zeros(sum(sizes), device=device) for source, sizes in rehearsal.draws.items()}
        parts = {source: iter(noise.split_with_sizes(rehearsal.draws[source])) for source, noise in self._noise.items()}

        def draw(position: int, kind: str, shape: Sequence[int]) -> Tensor:
            return next(parts[position, kind]).view(tuple(shape))

        inputs = iter(self._inputs)
        leaves = [
            next(inputs) if isinstance(leaf, Tensor) else ProxyRandom(functools.partial(draw, position), device)
            for position, leaf in enumerate(arguments.leaves)
        ]
        args, kwargs = assembler(arguments.structure)(leaves)

        def work() -> None:
            result = Nest(method.function(method.module, *args, **dict(kwargs)))
            self._outputs, self._assemble = [each.detach() for each in result.tensors], assembler(result.structure)

        rehearsed = time.perf_counter()
        with cuda.side_stream(), _uncached_casts(), restoring_generators():
            self._replay = cuda.capture(work)
        seconds = rehearsed - start, time.perf_counter() - rehearsed
        self.captured = Captured(method.name, len(rehearsal.operations), *seconds)

    def run(self, arguments: Nest) -> Any:
        if self._inputs:
            torch._foreach_copy_(self._inputs, arguments.tensors)
        for (position, kind), noise in self._noise.items():
            random = arguments.leaves[position]
            assert isinstance(random, Random)
            send_into(noise, random.on_host(kind, noise.shape))
        self._replay()
        return self._assemble([output.clone() for output in self._outputs])


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """A weight that autocast has cached would enter the graph as a constant."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
