"""Lets modules that differ only in the values of their tensors, as the seeds of one agent do, use one trace."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from canter.accel.machine import Plan
from canter.accel.program import Program
from canter.accel.state import Inventory, addresses
from canter.accel.trace import Trace


class _Original(NamedTuple):
    description: tuple[Any, ...]
    inventory: Inventory
    trace: Trace
    plan: Plan


class TraceCache:
    """Give the same one to several accelerators. A key is a method and the signature of its call."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, list[_Original]] = {}

    def add(self, key: Hashable, inventory: Inventory, trace: Trace, plan: Plan) -> None:
        if not trace.sources.outside:  # Such a tensor may belong to this module alone, through a NumPy array.
            self._originals.setdefault(key, []).append(_Original(_describe(inventory), inventory, trace, plan))

    def program_for(self, key: Hashable, inventory: Inventory) -> Program | None:
        """The trace of an equal module, bound to the tensors of this one."""
        description = _describe(inventory)
        original = next((each for each in self._originals.get(key, ()) if each.description == description), None)
        if original is None:
            return None
        counterparts = dict(zip(map(id, original.inventory.slots), inventory.slots, strict=True))
        sources = original.trace.sources
        state = {buffer: counterparts[id(slot)] for buffer, slot in sources.state.items()}
        trace = dataclasses.replace(original.trace, sources=dataclasses.replace(sources, state=state))
        return Program(trace, original.plan)


def _describe(inventory: Inventory) -> tuple[Any, ...]:
    """All that a trace can depend on: the attributes, how the tensors lie in their memory, and what arrays hold."""
    attributes = dict(inventory.attributes)
    storages: dict[range, int] = {}
    for _, _, path, tensor in inventory.slots:
        storage = addresses(tensor)
        place = storages.setdefault(storage, len(storages)), len(storage), tensor.storage_offset()
        attributes[path] = place, tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    arrays = [
        None if any(array.ctypes.data in storage for storage in storages) else (array.shape, array.tobytes())
        for array in inventory.arrays
    ]
    return attributes, [slot.path for slot in inventory.slots], arrays
