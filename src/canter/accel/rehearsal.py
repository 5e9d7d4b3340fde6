"""Runs a method on a copy of its module, to find whether a CUDA graph can stand for it.

A capture that fails can leave PyTorch's generator and allocator unusable, so all that can be is found here first.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest, assembler
from canter.accel.record import READS_A_VALUE
from canter.accel.state import Inventory
from canter.accel.trace import globals_kept, grads_in, require_same_attributes
from canter.core.random import Random

aten = torch.ops.aten

_USES_THE_HOST = (
    "it uses a tensor on the CPU, or moves one between devices (in {}). "
    "Keep constants in buffers, and make new tensors with `device=` or `new_zeros`"
)


class GivenNoise(Random):
    """Takes its draws from a function."""

    def __init__(self, device: torch.device, draw: Callable[[str, Sequence[int]], Tensor]) -> None:
        self.device, self._draw = device, draw

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._draw("normal", shape)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self._draw("uniform", shape)


@dataclass(frozen=True)
class Rehearsal:
    draws: dict[tuple[int, str], list[int]]  # The sizes, in order, by the `Random`'s place among the leaves and kind.
    operations: list[str]
    outside: list[Tensor]  # Globals and the like. A graph holds their addresses, so they must be kept alive.


def rehearse(function: Callable[..., Any], module: Any, arguments: Nest, device: torch.device) -> Rehearsal:
    """Calls `function` twice. Neither the module, the arguments nor any generator is changed."""
    if any(tensor.requires_grad for tensor in arguments.tensors):
        raise NotCompilableError("an argument requires a gradient. Detach it")
    try:
        twin = copy.deepcopy(module)
    except Exception as error:
        raise NotCompilableError(f"its module cannot be copied ({error})") from error
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        first, second = (_run(function, twin, arguments, device) for _ in range(2))
    if (first.operations, first.draws) != (second.operations, second.draws):
        raise NotCompilableError(
            "two calls of it differ, so it depends on something outside its tensors, such as a global counter, "
            "the clock or a generator. Keep that in a buffer, or pass it in"
        )
    return second


def _run(function: Callable[..., Any], twin: Any, arguments: Nest, device: torch.device) -> Rehearsal:
    draws: dict[tuple[int, str], list[int]] = {}

    def noise(position: int) -> Random:
        def draw(kind: str, shape: Sequence[int]) -> Tensor:
            made_up = (torch.randn if kind == "normal" else torch.rand)(tuple(shape), device=device)
            draws.setdefault((position, kind), []).append(made_up.numel())
            return made_up

        return GivenNoise(device, draw)

    leaves = [leaf if isinstance(leaf, Tensor) else noise(place) for place, leaf in enumerate(arguments.leaves)]
    args, kwargs = assembler(arguments.structure)(leaves)
    given, before = Nest((args, kwargs)), Inventory(twin)
    grads, watch = grads_in(before), _Watch(device, [slot.tensor for slot in before.slots], arguments.tensors)
    try:
        with globals_kept(), watch:
            result = Nest(function(twin, *args, **dict(kwargs)))
    finally:
        if watch.refusal:  # The method may have caught it.
            raise watch.refusal
    if not given.is_unchanged():
        raise NotCompilableError("it edits a list, dict or record among its arguments. Make a new one")
    if not all(isinstance(leaf, Tensor) and leaf.device == device for leaf in result.leaves):
        raise NotCompilableError(f"it returns a `Random`, or a tensor that is not on {device}")
    require_same_attributes(before, grads, Inventory(twin))
    return Rehearsal(draws, watch.operations, watch.outside)


class _Watch(TorchDispatchMode):
    """Refuses, before it runs, an operation that would wait for the device or that a replay would not repeat."""

    def __init__(self, device: torch.device, state: list[Tensor], arguments: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.refusal: NotCompilableError | None = None
        self.operations: list[str] = []
        self.outside: list[Tensor] = []
        self._device = device
        self._own = {tensor.untyped_storage() for tensor in state if tensor.device == device}  # Or made by the call.
        self._given = {tensor.untyped_storage() for tensor in arguments}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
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
            return "it draws from a `torch.Generator`. Draw from its `Random` argument"
        written = [
            named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        if torch.Tag.inplace_view not in op.tags and any(
            t.untyped_storage() not in self._own for t in _tensors(written)
        ):
            return "it changes an argument, or a tensor that its module does not hold. Change a clone, or a buffer"
        return None


def _depends_on_values(op: Any, named: dict[str, Any]) -> bool:
    if op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(named["indices"]))
    return torch.Tag.dynamic_output_shape in op.tags and named.get("output_size") is None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
