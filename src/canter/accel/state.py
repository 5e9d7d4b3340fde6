"""Everything that a module holds, however deeply: its tensors, its other attributes, and a copy to trace."""

import copy
import functools
import logging
import random
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from canter.accel.graph import NotCompilableError
from canter.accel.nesting import CONSTANTS

_SHARED = (type, ModuleType, FunctionType, logging.Logger)  # A copy of a module refers to the same ones.


class Slot(NamedTuple):
    """Where a tensor is kept: `holder[key]`."""

    holder: Any
    key: Any
    path: str
    tensor: Tensor


class Inventory:
    """What is reachable from a module at one moment, parameters held in lists and optimisers included."""

    def __init__(self, module: Any) -> None:
        self.slots: list[Slot] = []
        self.arrays: list[np.ndarray] = []
        self.modules: list[nn.Module] = []
        self.attributes: dict[str, Any] = {}  # By path, something that compares unequal after a change.
        self._seen: set[int] = set()
        self._enter(module, "self")

    def _enter(self, value: Any, path: str) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._read(value, value.items(), path, "[]")
        elif isinstance(value, list | tuple | deque):
            self._read(value, enumerate(value), path, "[]")
        elif isinstance(value, set):
            self.attributes[path] = frozenset(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, np.random.Generator):
            self.attributes[path] = repr(value.bit_generator.state)
        elif isinstance(value, random.Random):
            self.attributes[path] = value.getstate()
        elif isinstance(value, MethodType):
            self._enter(value.__self__, path)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._enter(part, path)
        elif isinstance(value, _SHARED):
            self.attributes[path] = value
        elif hasattr(value, "__dict__"):
            self._read_object(value, path)

    def _read_object(self, value: Any, path: str) -> None:
        fields, self.attributes[path] = vars(value), type(value)
        if isinstance(value, nn.Module):
            self.modules.append(value)
            for registry in (value._parameters, value._buffers, value._modules):
                self._seen.add(id(registry))
                self._read(registry, registry.items(), path, ".")
            # Each mode has a program of its own, so a change of mode is not a change of attribute.
            self._read(fields, (item for item in fields.items() if item[0] != "training"), path, ".")
        else:
            self._read(fields, fields.items(), path, ".")

    def _read(self, holder: Any, items: Iterable[tuple[Any, Any]], parent: str, access: Literal[".", "[]"]) -> None:
        for position, (key, item) in enumerate(items):
            if isinstance(item, dict | set) and not item:
                continue
            label = key if type(key) in (str, int) else position  # An optimiser's keys are tensors.
            path = f"{parent}.{label}" if access == "." else f"{parent}[{label!r}]"
            if isinstance(item, CONSTANTS):
                self.attributes[path] = repr(item)
            elif isinstance(item, Tensor):
                self.slots.append(Slot(holder, key, path, item))
                self.attributes[path] = (item.data_ptr(), item.shape, item.stride(), item.dtype, item.requires_grad)
            else:
                self._enter(item, path)

    def grads(self) -> list[Tensor | None]:
        return [slot.tensor.grad for slot in self.slots]

    def difference(self, other: "Inventory") -> str | None:
        """The path of something that was added, removed or changed."""
        if self.attributes == other.attributes:
            return None
        mine, theirs = self.attributes, other.attributes
        return next(path for path in (*mine, *theirs) if mine.get(path) != theirs.get(path))


class ModuleCopy:
    """A copy of a module with memory of its own, so that tracing never touches the real one."""

    def __init__(self, module: Any, inventory: Inventory) -> None:
        self.originals: dict[torch.UntypedStorage, Slot] = {}  # The real tensor behind each storage of the copy.
        storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        copies: dict[int, Any] = {}
        for slot in inventory.slots:
            if not slot.tensor.is_leaf:
                raise NotCompilableError(f"{slot.path} was computed from weights in an earlier call. Detach it")
            real = slot.tensor.untyped_storage()
            if real not in storages:
                storages[real] = real.clone()  # type: ignore[no-untyped-call]
                self.originals[storages[real]] = slot
            if id(slot.tensor) not in copies:
                copies[id(slot.tensor)] = _same_view(slot.tensor, storages[real])
        for array in inventory.arrays:
            copies[id(array)] = array.view()
            copies[id(array)].flags.writeable = False
        prepared = set(copies)
        try:
            self.module = copy.deepcopy(module, copies)
        except Exception as error:
            raise NotCompilableError(f"its module cannot be copied for tracing ({error})") from error
        missed = (copies[identity] for identity in copies.keys() - prepared)
        # Tensors that the inventory missed and `deepcopy` found. A program could not reach the real ones.
        self.hidden = {tensor.untyped_storage() for tensor in missed if isinstance(tensor, Tensor)}

    def reset_integers(self) -> None:
        for storage, slot in self.originals.items():
            if not slot.tensor.is_floating_point():
                storage.copy_(slot.tensor.untyped_storage())


def _same_view(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = nn.Parameter(view, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else view
    view.requires_grad_(tensor.requires_grad)
    view.grad = tensor.grad  # The real one, which the recorder refuses to read.
    view._backward_hooks = tensor._backward_hooks
    view._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
    vars(view).update(vars(tensor))
    return view


def flat(tensor: Tensor) -> Tensor:
    """The whole of a tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def addresses(tensor: Tensor) -> range:
    """Those of all the bytes of a tensor's storage."""
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
