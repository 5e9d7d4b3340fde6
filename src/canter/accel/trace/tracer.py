"""Runs a method once, records its graph, and puts back what it changed."""

import functools
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.accel.dispatch import (
    READS_A_VALUE,
    UNWATCHED_TENSOR,
    WRITES_AN_ARGUMENT,
    WRITES_OUTSIDE,
    Backup,
    fold_scale,
    refusing_edits,
    require_detached,
    restoring_generators,
)
from canter.accel.graph import Buffer, Graph, NotCompilableError, View
from canter.accel.guards.observer import Observer
from canter.accel.guards.watch import Watch
from canter.accel.nesting import Nest, Structure
from canter.accel.trace.draws import checked
from canter.accel.trace.recorder import GraphRecorder
from canter.accel.trace.scans import ScanRecorder
from canter.core.console import deferring_ctrl_c
from canter.core.marks import active_scanner, is_table
from canter.core.random import ProxyRandom, Random

_ESCAPES = {
    "numpy",
    "tolist",
    "__array__",
    "__dlpack__",
    "__float__",
    "__index__",
    "__bool__",
    "__repr__",
    "__format__",
}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": torch.clone, "mean": torch.mean, "sum": torch.sum}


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


class Rewrites(TorchFunctionMode):
    """Refuses ways out of the trace, and replaces calls that hide an `.item()` with equivalent ones that do not."""

    def __init__(self, recorder: GraphRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__bool__" and _caller().f_code.co_name == "_detect_is_causal_mask":
            return False  # A transformer asks only in order to choose a quicker kernel. It then applies the mask.
        if name in _ESCAPES or (name in _CONSTRUCTORS and _lists_tensors([*args, *kwargs.values()])):
            raise self._recorder.refuse(READS_A_VALUE)
        if name == "item" and _caller().f_globals.get("__name__") == "torch.optim.optimizer":
            return args[0].double()  # The stock optimisers do the same arithmetic on a step that stays a tensor.
        args, kwargs = fold_scale(name, args, kwargs)
        if name.rstrip("_") in ("clamp", "clip") and args:
            return _clamp(function, *args, **kwargs)
        if name == "one_hot":
            return _one_hot(function, *args, **kwargs)
        if name == "gaussian_nll_loss":
            return _gaussian_nll_loss(function, *args, **kwargs)
        if name == "lstm":
            return _without_onednn(function, *args, **kwargs)
        return function(*args, **kwargs)


def _caller() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("canter.accel."))


def _lists_tensors(args: Sequence[Any]) -> bool:
    lists = (arg for arg in args if isinstance(arg, list | tuple))
    return any(any(isinstance(item, Tensor) for item in items) or _lists_tensors(items) for items in lists)


def _clamp(clamp: Callable[..., Tensor], x: Tensor, min: Any = None, max: Any = None, **kwargs: Any) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        min, max = (torch.tensor(bound) if isinstance(bound, int | float) else bound for bound in (min, max))
    return clamp(x, min, max, **kwargs)


def _one_hot(one_hot: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0 or tensor.dtype != torch.int64:
        return one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor[..., None], 1)


def _gaussian_nll_loss(loss: Callable[..., Tensor], x: Tensor, target: Tensor, var: Any, **options: Any) -> Tensor:
    """PyTorch's branches on whether a variance is negative."""
    reduce = _REDUCTIONS.get(options["reduction"])
    if not (reduce and isinstance(var, Tensor) and var.shape in (x.shape, (*x.shape[:-1], 1))):
        return loss(x, target, var, **options)
    fixed = var.detach()
    var = checked(fixed, ~(fixed < 0)).clamp(min=options["eps"]) + (var - fixed)  # The floor stops no gradient.
    return reduce((var.log() + (x - target) ** 2 / var + options["full"] * math.log(2 * math.pi)) / 2)


def _without_onednn(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM is one opaque operation; PyTorch's own is made of ones that compile."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)
