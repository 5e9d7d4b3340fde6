"""Runs a method on a copy of its module, to find whether it can be captured as a CUDA graph.

A capture that fails can leave PyTorch's generator and allocator unusable, so problems are looked for here first.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from canter.accel.dispatch import DispatchMode, mutated_arguments, named_arguments
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest, assembler
from canter.accel.restrictions import (
    DOES_NOT_REPEAT,
    READS_A_VALUE,
    USES_A_GENERATOR,
    refusing_side_effects,
    require_detached,
    restoring_generators,
)
from canter.core.random import ProxyRandom

aten = torch.ops.aten

_USES_THE_HOST = (
    "it uses a tensor on the CPU, or moves one between devices (in {}). "
    "Keep constants in buffers, and make new tensors with `device=` or `new_zeros`"
)


@dataclass(frozen=True)
class Rehearsal:
    draws: dict[tuple[int, str], list[int]]  # Their sizes, by the `Random`'s position among the leaves and by kind.
    operations: list[str]
    outside: list[Tensor]  # Globals and the like. A graph holds their addresses, so they must be kept alive.


def rehearse(function: Callable[..., Any], module: Any, arguments: Nest, device: torch.device) -> Rehearsal:
    """Calls `function` twice. Neither the module, the arguments nor any generator is changed."""
    require_detached(arguments)
    try:
        module_copy = copy.deepcopy(module)
    except Exception as error:
        raise NotCompilableError(f"its module cannot be copied ({error})") from error
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        first, second = (_run(function, module_copy, arguments, device) for _ in range(2))
    if (first.operations, first.draws) != (second.operations, second.draws):
        raise NotCompilableError(DOES_NOT_REPEAT)
    return second


def _run(function: Callable[..., Any], module: Any, arguments: Nest, device: torch.device) -> Rehearsal:
    draws: dict[tuple[int, str], list[int]] = {}

    def draw(position: int, kind: str, shape: Sequence[int]) -> Tensor:
        noise = (torch.randn if kind == "normal" else torch.rand)(tuple(shape), device=device)
        draws.setdefault((position, kind), []).append(noise.numel())
        return noise

    leaves = [
        leaf if isinstance(leaf, Tensor) else ProxyRandom(functools.partial(draw, position), device)
        for position, leaf in enumerate(arguments.leaves)
    ]
    args, kwargs = assembler(arguments.structure)(leaves)
    with refusing_side_effects(module, (args, kwargs)) as inventory:
        watch = _Watch(device, [slot.tensor for slot in inventory.slots], arguments.tensors)
        try:
            with restoring_generators(), watch:
                result = Nest(function(module, *args, **dict(kwargs)))
        finally:
            if watch.refusal:  # The method may have caught it.
                raise watch.refusal
    if not all(isinstance(leaf, Tensor) and leaf.device == device for leaf in result.leaves):
        raise NotCompilableError(f"it returns a `Random`, or a tensor that is not on {device}")
    return Rehearsal(draws, watch.operations, watch.outside)


class _Watch(DispatchMode):  # type: ignore[no-untyped-call]
    """Refuses, before it runs, an operation that would wait for the device or that a replay would not repeat."""

    def __init__(self, device: torch.device, state: list[Tensor], arguments: list[Tensor]) -> None:
        super().__init__()
        self.refusal: NotCompilableError | None = None
        self.operations: list[str] = []
        self.outside: list[Tensor] = []
        self._device = device
        self._own = {tensor.untyped_storage() for tensor in state if tensor.device == device}  # Or made by the call.
        self._given = {tensor.untyped_storage() for tensor in arguments}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        named = named_arguments(op, args, kwargs)
        if op is aten.lift_fresh.default and args[0].is_cpu:  # Made from Python numbers.
            self._own.add(args[0].untyped_storage())
        elif reason := self._objection(op, named):
            self.refusal = self.refusal or NotCompilableError(reason)
            raise self.refusal
        inputs = {tensor.untyped_storage(): tensor for tensor in _tensors(named)}
        self.outside += [each for key, each in inputs.items() if key not in self._own and key not in self._given]
        self.operations.append(repr([op, *(x.shape if isinstance(x, Tensor) else x for x in tree_leaves(named))]))
        result = op(*args, **kwargs)
        self._own.update({tensor.untyped_storage() for tensor in _tensors(result)} - inputs.keys())
        return result

    def _objection(self, op: Any, named: dict[str, Any]) -> str | None:
        tensors = _tensors(named)
        on_host = [tensor for tensor in tensors if tensor.device != self._device]
        target = named.get("device")
        on_device = len(on_host) < len(tensors) or (target is not None and target.type == self._device.type)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if any(tensor.untyped_storage() not in self._own for tensor in on_host) or (is_random and not on_device):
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
        if _depends_on_values(op, named):
            return f"the work of {op} depends on values. Use `torch.where` or a weight"
        if named.get("generator") is not None:
            return USES_A_GENERATOR
        written = _tensors([named.get(name) for name in mutated_arguments(op, named)])
        if any(tensor.untyped_storage() not in self._own for tensor in written):
            return "it changes an argument, or a tensor that its module does not hold. Change a clone, or a buffer"
        return None


def _depends_on_values(op: Any, named: dict[str, Any]) -> bool:
    if op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(named["indices"]))
    return torch.Tag.dynamic_output_shape in op.tags and named.get("output_size") is None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
