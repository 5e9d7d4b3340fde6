"""The accelerator for a GPU: captures each marked method as a CUDA graph on its first call, and then replays it."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from canter.accel.base import BaseAccelerator, MarkedMethod
from canter.accel.cuda.capture_check import check_capture
from canter.accel.graph import NotCompilableError
from canter.accel.guards.observer import Observer
from canter.accel.nesting import Nest, assembler
from canter.accel.restrictions import restoring_generators
from canter.core.arrays import send_into
from canter.core.console import deferring_ctrl_c
from canter.core.random import ProxyRandom, Random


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


class CudaGraphs(BaseAccelerator["_CapturedMethod", Captured]):
    """Inside `with graphs:`, every `@tensor_only` method on the device is replayed.

    It looks for changes at every call, even after `assume_unchanged`: that costs little beside a transfer.
    """

    def __init__(self, cuda: Cuda) -> None:
        super().__init__()
        self.cuda = cuda

    def _new_method(self, function: Callable[..., Any], module: Any) -> "_CapturedMethod":
        return _CapturedMethod(self, function, module)


class _CapturedMethod(MarkedMethod["_Graph"]):
    max_signatures = 16  # Each keeps the memory of all its intermediate values.
    _accelerator: CudaGraphs

    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        device, devices = self._accelerator.cuda.device, [tensor.device for tensor in arguments.tensors]
        if device not in devices:
            weights = [*self.module.parameters(), *self.module.buffers()] if isinstance(self.module, nn.Module) else []
            if all(weight.device != device for weight in weights):
                return None  # Such as a policy on the CPU that a callback calls.
        if any(each != device for each in devices):
            raise NotCompilableError(f"an argument is not on {device}. Move it there before the call")
        signature = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), arguments.signature()
        graph = self._program_for(signature, arguments)
        return functools.partial(graph.run, arguments) if graph else None

    def _compile(self, signature: Hashable, arguments: Nest, varying: Collection[str]) -> "_Graph":
        with deferring_ctrl_c():
            graph = _Graph(self._accelerator.cuda, self, arguments, varying)
        self._accelerator.programs.append(graph.captured)
        return graph


class _Graph:
    """Reads and writes the module's tensors in place. Arguments and noise are copied in, and results out."""

    def __init__(self, cuda: Cuda, method: _CapturedMethod, arguments: Nest, varying: Collection[str]) -> None:
        start, device = time.perf_counter(), cuda.device
        self._inputs = [tensor.detach().clone() for tensor in arguments.tensors]
        with cuda.side_stream(), _uncached_casts():
            dry_run = check_capture(method.function, method.module, arguments, device, varying)
        # One buffer for each generator, in which its draws lie end to end.
        self._noise = {source: torch.zeros(sum(sizes), device=device) for source, sizes in dry_run.draws.items()}
        parts = {source: iter(noise.split_with_sizes(dry_run.draws[source])) for source, noise in self._noise.items()}

        def draw(position: int, kind: str, shape: Sequence[int]) -> Tensor:
            return next(parts[position, kind]).view(tuple(shape))

        def stand_in(position: int, leaf: Any) -> Any:
            if isinstance(leaf, Random):
                return ProxyRandom(functools.partial(draw, position), device)
            return next(inputs) if isinstance(leaf, Tensor) else leaf

        inputs = iter(self._inputs)
        leaves = [stand_in(position, leaf) for position, leaf in enumerate(arguments.leaves)]
        observer = Observer(method.function, method.module, arguments.numbers, varying, device, dry_run.inputs)

        def work() -> None:
            with observer.observing() as numbers:
                args, kwargs = arguments.with_leaves(leaves, numbers)
                result = Nest(method.function(method.module, *args, **dict(kwargs)))
            self._outputs, self._assemble = [each.detach() for each in result.tensors], assembler(result.structure)
            self._returned_numbers = observer.formulas.positions_of(result.leaves)

        checked = time.perf_counter()
        with cuda.side_stream(), _uncached_casts(), restoring_generators():
            self._replay = cuda.capture(work)
        self.watch = observer.watch()
        # A graph holds addresses, so the memory must be kept alive.
        tensors = ((place, value) for place, value in enumerate(self.watch.values) if isinstance(value, Tensor))
        self._state = {place: (tensor.detach(), tensor.data_ptr()) for place, tensor in tensors}
        self.watch.start(self._state.keys())
        seconds = checked - start, time.perf_counter() - checked
        self.captured = Captured(method.name, len(dry_run.operations), *seconds)

    def follow(self, places: Collection[int]) -> bool:
        return all(
            self.watch.values[place].data_ptr() == self._state[place][1] for place in self._state.keys() & places
        )

    def run(self, arguments: Nest) -> Any:
        if self._inputs:
            torch._foreach_copy_(self._inputs, arguments.tensors)
        for (position, kind), noise in self._noise.items():
            random = arguments.leaves[position]
            assert isinstance(random, Random)
            send_into(noise, random.on_host(kind, noise.shape))
        self._replay()
        results = [output.clone() for output in self._outputs]
        for leaf, position in self._returned_numbers.items():
            results.insert(leaf, self.watch.formulas.results[position])
        return self._assemble(results)


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """A weight that autocast has cached would enter the graph as a constant."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
