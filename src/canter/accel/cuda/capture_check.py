"""Runs a method and undoes that, to find whether it can be captured as a CUDA graph.

A capture that fails can leave PyTorch's generator and allocator unusable, so problems are looked for here first.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from canter.accel.devices import own_gpu_generator
from canter.accel.dispatch import DispatchMode, mutated_arguments, named_arguments
from canter.accel.graph import NotCompilableError
from canter.accel.guards.observer import Observer
from canter.accel.nesting import Nest
from canter.accel.restrictions import (
    DOES_NOT_REPEAT,
    READS_A_VALUE,
    UNWATCHED_TENSOR,
    USES_A_GENERATOR,
    WRITES_AN_ARGUMENT,
    WRITES_OUTSIDE,
    Backup,
    refusing_edits,
    require_detached,
    restoring_generators,
)
from canter.core.random import ProxyRandom, Random

aten = torch.ops.aten

_USES_THE_HOST = (
    "it uses a tensor on the CPU, or moves one between devices (in {}). "
    "Keep constants in buffers, and make new tensors with `device=` or `new_zeros`"
)
_WAITS = (
    "{} waits for the device, to check its operands. Use `rsample()` for `sample()`, and the forms of "
    "`torch.linalg` that end in `_ex`"
)
_CHECKS_VALUES = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten._linalg_check_errors.default)


@dataclass(frozen=True)
class DryRun:
    draws: dict[tuple[int, str], list[int]]  # Their sizes, by the `Random`'s position among the leaves and by kind.
    operations: list[str]
    inputs: list[Tensor]  # Those that hold the numbers that vary.


def check_capture(
    function: Callable[..., Any], module: Any, arguments: Nest, device: torch.device, varying: Collection[str] = ()
) -> DryRun:
    """Calls `function` twice. Neither the module, the arguments nor any generator is left changed."""
    require_detached(arguments)
    backup, runs = Backup(), []
    with torch.random.fork_rng(devices=[]), own_gpu_generator(device, 0):
        for _ in range(2):
            observer = Observer(function, module, arguments.numbers, varying, device)
            try:
                with backup.restoring():
                    runs.append(_run(functools.partial(function, module), arguments, observer, backup))
                if (runs[0].operations, runs[0].draws) != (runs[-1].operations, runs[-1].draws):
                    raise NotCompilableError(DOES_NOT_REPEAT)
            except NotCompilableError as error:
                raise observer.located(error) from None
    return runs[-1]


def _run(method: Callable[..., Any], arguments: Nest, observer: Observer, backup: Backup) -> DryRun:
    device = observer.formulas.device
    draws: dict[tuple[int, str], list[int]] = {}

    def draw(position: int, kind: str, shape: Sequence[int]) -> Tensor:
        noise = (torch.randn if kind == "normal" else torch.rand)(tuple(shape), device=device)
        draws.setdefault((position, kind), []).append(noise.numel())
        return noise

    leaves = [
        ProxyRandom(functools.partial(draw, position), device) if isinstance(leaf, Random) else leaf
        for position, leaf in enumerate(arguments.leaves)
    ]
    screen = _Screen(observer, backup, arguments.tensors)
    try:
        with restoring_generators(), screen, observer.observing() as numbers:
            args, kwargs = arguments.with_leaves(leaves, numbers)
            with refusing_edits((args, kwargs)):
                result = Nest(method(*args, **dict(kwargs)))
    finally:
        if screen.refusal:  # The method may have caught it.
            raise screen.refusal
    if any(isinstance(leaf, Random) for leaf in result.leaves) or any(each.device != device for each in result.tensors):
        raise NotCompilableError(f"it returns a `Random`, or a tensor that is not on {device}")
    return DryRun(draws, screen.operations, observer.formulas.tensors)


class _Screen(DispatchMode):  # type: ignore[no-untyped-call]
    """Refuses, before it runs, an operation that would wait for the device or that a replay would not repeat."""

    def __init__(self, observer: Observer, backup: Backup, arguments: list[Tensor]) -> None:
        super().__init__()
        self.refusal: NotCompilableError | None = None
        self.operations: list[str] = []
        self._observer, self._backup, self._device = observer, backup, observer.formulas.device
        self._made: set[torch.UntypedStorage] = set()  # By the call.
        self._given = {tensor.untyped_storage() for tensor in arguments}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        named = named_arguments(op, args, kwargs)
        if op is aten.lift_fresh.default and args[0].is_cpu:  # Made from Python numbers.
            self._made.add(args[0].untyped_storage())
        elif reason := self._objection(op, named):
            self.refusal = self.refusal or NotCompilableError(reason)
            raise self.refusal
        inputs = {tensor.untyped_storage(): tensor for tensor in _tensors(named)}
        for tensor in inputs.values():
            if self._observer.place_of(tensor) is not None:
                self._backup.keep(tensor)
        self.operations.append(repr([op, *(x.shape if isinstance(x, Tensor) else x for x in tree_leaves(named))]))
        try:
            with _refusing_waits(self._device):
                result = op(*args, **kwargs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            self.refusal = self.refusal or NotCompilableError(_WAITS.format(op))
            raise self.refusal from None
        self._made.update({tensor.untyped_storage() for tensor in _tensors(result)} - inputs.keys())
        return result

    def _objection(self, op: Any, named: dict[str, Any]) -> str | None:
        tensors = _tensors(named)
        on_host = [tensor for tensor in tensors if tensor.device != self._device]
        target = named.get("device")
        on_device = len(on_host) < len(tensors) or (target is not None and target.type == self._device.type)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if any(tensor.untyped_storage() not in self._made for tensor in on_host) or (is_random and not on_device):
            return _USES_THE_HOST.format(op)
        if not on_device:
            return None  # Arithmetic on constants.
        # A kernel takes a lone constant by value. Anything else from the host needs a copy, which waits.
        is_copy = op in (aten.copy_.default, aten._to_copy.default, aten.index_put_.default, aten.index_put.default)
        leaves_device = target is not None and target.type != self._device.type
        if leaves_device or op is aten.lift_fresh.default or any(is_copy or tensor.dim() for tensor in on_host):
            return _USES_THE_HOST.format(op)
        if torch.Tag.data_dependent_output in op.tags:
            return READS_A_VALUE
        if op in _CHECKS_VALUES:
            return _WAITS.format(op)
        if _depends_on_values(op, named):
            return f"the work of {op} depends on values. Use `torch.where` or a weight"
        if named.get("generator") is not None:
            return USES_A_GENERATOR
        return self._objection_to_memory(tensors, _tensors([named.get(name) for name in mutated_arguments(op, named)]))

    def _objection_to_memory(self, used: list[Tensor], written: list[Tensor]) -> str | None:
        observer = self._observer
        for tensor in used:
            storage, is_written = tensor.untyped_storage(), any(tensor is each for each in written)
            if storage in self._made or observer.formulas.index_of(tensor) is not None:
                continue
            if storage not in self._given and observer.place_of(tensor) is None:
                return UNWATCHED_TENSOR
            if is_written and (storage in self._given or not observer.is_own(tensor)):
                return WRITES_AN_ARGUMENT if storage in self._given else WRITES_OUTSIDE
        return None


@contextlib.contextmanager
def _refusing_waits(device: torch.device) -> Iterator[None]:
    """An operation may wait inside, where no dispatch mode sees it. CUDA does."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _depends_on_values(op: Any, named: dict[str, Any]) -> bool:
    if op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(named["indices"]))
    return torch.Tag.dynamic_output_shape in op.tags and named.get("output_size") is None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
