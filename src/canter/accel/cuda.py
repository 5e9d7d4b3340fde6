"""The engine for a GPU: captures each marked method as a CUDA graph on its first call, and replays it from then on."""

import contextlib
import gc
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import Token
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from canter.accel.accelerator import Fallback
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest, assembler
from canter.accel.rehearsal import GivenNoise, rehearse
from canter.accel.state import Inventory
from canter.accel.trace import globals_kept
from canter.core.devices import send_into
from canter.core.errors import warn
from canter.core.marks import Engine, active_engine
from canter.core.random import Random

MAX_GRAPHS = 16  # Of one method of one module. Each keeps the memory of all its intermediate values.


class Cuda:
    """All that the engine asks of CUDA itself."""

    def __init__(self, device: str) -> None:
        index = torch.device(device).index
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        # Warm-up and capture share it, as cuBLAS sets up a workspace for each stream.
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Encloses warm-up and capture. It also restores the stream, which a failed `torch.cuda.graph` does not."""
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Notes the kernels of `work` without running them, and gives what runs them."""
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


class CudaGraphs:
    """Inside `with graphs:`, every `@tensor_only` method on the device is replayed. Use one from one thread."""

    def __init__(self, cuda: Cuda) -> None:
        self.programs: list[Captured] = []
        self.fallbacks: list[Fallback] = []
        self._cuda = cuda
        self._methods: dict[tuple[Callable[..., Any], int], _Method] = {}
        self._tokens: list[Token[Engine | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(active_engine.set(self._call))
        return self

    def __exit__(self, *_: object) -> None:
        active_engine.reset(self._tokens.pop())

    def recheck(self, *, retrace: bool = False) -> None:
        """A method whose module has a changed attribute is captured again at its next call; with `retrace`, all are."""
        for method in self._methods.values():
            if retrace or method.inventory.difference(Inventory(method.module)):
                method.forget()

    def vouch(self) -> None:
        """Unlike the CPU's engine, this one looks for changes at every call, which costs little beside a transfer."""

    doubt = vouch

    def report(self) -> str:
        return "\n".join(map(str, [*self.programs, *self.fallbacks]))

    def _call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = self._methods.get((function, id(module)))
        if method is None:
            method = self._methods[function, id(module)] = _Method(function, module)
        graph, reason = None, None
        token = active_engine.set(None)  # Marked methods that this one calls are part of it.
        try:
            try:
                if not method.is_eager:
                    arguments = Nest((args, tuple(kwargs.items())))
                    graph = self._graph_for(method, arguments)
            except NotCompilableError as error:
                reason = str(error)
            except Exception as error:
                reason = f"capturing it raised {type(error).__name__}: {error}"
            # If the fault lies in the method itself, it raises here, as it would with no engine.
            result = graph.run(arguments) if graph else function(module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        if reason:
            method.is_eager = True
            method.forget()
            if (fallback := Fallback(method.name, reason)) not in self.fallbacks:
                self.fallbacks.append(fallback)
                warn(str(fallback))
        return result

    def _graph_for(self, method: "_Method", arguments: Nest) -> "_Graph | None":
        """None where eager needs no warning, as for a policy on the CPU that a callback calls."""
        if method.state_has_moved():
            method.forget()
        device = self._cuda.device
        key = method.mode(), arguments.signature(), *(tensor.device for tensor in arguments.tensors)
        if key not in method.graphs:
            state = (slot.tensor for slot in method.inventory.slots)
            if all(tensor.device != device for tensor in (*state, *arguments.tensors)):
                return None
            if any(tensor.device != device for tensor in arguments.tensors):
                raise NotCompilableError(f"an argument is not on {device}. Move it there before the call")
            if len(method.graphs) == MAX_GRAPHS:
                raise NotCompilableError(
                    f"it needed over {MAX_GRAPHS} graphs. Keep the shapes of its arguments fixed, "
                    "and pass what changes as tensors"
                )
            method.graphs[key] = graph = _Graph(self._cuda, method, arguments)
            self.programs.append(graph.captured)
        return method.graphs[key]


class _Method:
    """One method of one module, and its graphs by signature."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module
        self.name = f"{type(module).__name__}.{function.__name__}"
        self.is_eager = False
        self.forget()

    def forget(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self.inventory = Inventory(self.module)
        self._addresses = [slot.tensor.data_ptr() for slot in self.inventory.slots]

    def mode(self) -> Hashable:
        modes = (module.training for module in self.inventory.modules)
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), *modes

    def state_has_moved(self) -> bool:
        try:
            return [slot.holder[slot.key].data_ptr() for slot in self.inventory.slots] != self._addresses
        except (LookupError, AttributeError):
            return True


class _Graph:
    """Reads and writes the module's tensors where they lie. Arguments and noise are copied in, and results out."""

    def __init__(self, cuda: Cuda, method: _Method, arguments: Nest) -> None:
        start, device = time.perf_counter(), cuda.device
        self._inputs = [tensor.detach().clone() for tensor in arguments.tensors]
        with cuda.aside(), _uncached_casts():
            rehearsal = rehearse(method.function, method.module, arguments, device)
        self._outside = rehearsal.outside
        # One buffer for each generator, in which its draws lie end to end.
        self._noise = {source: torch.zeros(sum(sizes), device=device) for source, sizes in rehearsal.draws.items()}
        parts = {source: iter(noise.split_with_sizes(rehearsal.draws[source])) for source, noise in self._noise.items()}

        def noise(position: int) -> Random:
            def draw(kind: str, shape: Sequence[int]) -> Tensor:
                return next(parts[position, kind]).view(tuple(shape))

            return GivenNoise(device, draw)

        inputs = iter(self._inputs)
        leaves = [next(inputs) if isinstance(leaf, Tensor) else noise(i) for i, leaf in enumerate(arguments.leaves)]
        args, kwargs = assembler(arguments.structure)(leaves)

        def work() -> None:
            result = Nest(method.function(method.module, *args, **dict(kwargs)))
            self._outputs, self._assemble = [each.detach() for each in result.tensors], assembler(result.structure)

        rehearsed = time.perf_counter()
        with cuda.aside(), _uncached_casts(), globals_kept():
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
