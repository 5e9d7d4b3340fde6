"""Does for the tensors and layers in plain attributes what PyTorch does for registered ones.

That is moving them between devices, switching their modes, and keeping a target network's up to date.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.inspection import MISSING, is_library, is_users
from canter.core.marks import is_tensor_only
from canter.state.code import names_set_by_libraries
from canter.state.copying import independent_copy
from canter.state.kinds import is_plain
from canter.state.outline import Outline, ReadSet
from canter.state.parts import MODULE_INTERNALS, attributes_of, set_attribute


def _has_users_layers(module: nn.Module) -> bool:
    return not all(is_library(type(layer)) for layer in module.modules())


def all_layers(module: nn.Module) -> list[nn.Module]:
    """As `modules()`, with those that the user's own layers keep in plain lists, tuples and dicts."""
    found = dict.fromkeys(module.modules())
    waiting = [layer for layer in found if not is_library(type(layer))]
    while waiting:
        fields = vars(holder := waiting.pop())
        names = [name for name in fields if name not in MODULE_INTERNALS and _has_layers([fields[name]])]
        held = [getattr(holder, name) for name in names]  # So that a trace knows of them before their modes change.
        for layer in (layer for each in _layers_among(held) for layer in each.modules() if layer not in found):
            found[layer] = None
            waiting.append(layer)
    return list(found)


def _has_layers(values: Iterable[Any], depth: int = 3) -> bool:
    return next(_layers_among(values, depth), None) is not None


def _layers_among(values: Iterable[Any], depth: int = 3) -> Iterator[nn.Module]:
    """A container that starts with no layer is passed over, since it may be a long history."""
    for value in values:
        if isinstance(value, nn.Module):
            yield value
        elif depth and isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            if _has_layers(itertools.islice(items, 8), depth - 1):
                yield from _layers_among(items, depth - 1)


def convert_unregistered(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `module.to`, for plain tensors that the networks compute with. What only Python uses stays on the host."""
    probe = torch.zeros(1, device=next(module.buffers(), torch.zeros(())).device)
    if not _has_users_layers(module) or convert(probe) is probe:
        return
    outline, cls = Outline({"self": module}), type(module)
    methods = ["act", "inspect", "value", *(name for name in dir(cls) if is_tensor_only(getattr(cls, name, None)))]
    read, registered = ReadSet(outline, methods).places, set(itertools.chain(module.parameters(), module.buffers()))
    for place, tensor in outline.of_kind("tensor").items():
        if place in read and tensor not in registered:
            tensor.data = convert(tensor.data)


def set_unregistered_modes(module: nn.Module, training: bool) -> None:
    for layer in set(all_layers(module)).difference(module.modules()):
        layer.training = training


def frozen_copy(module: nn.Module) -> nn.Module:
    """An independent copy that takes no gradients and is in evaluation mode, as a target network is."""
    twin = independent_copy(module).requires_grad_(False).eval()
    set_unregistered_modes(twin, training=False)
    if _has_users_layers(twin):
        for tensor in Outline({"self": twin}).of_kind("tensor").values():
            tensor.requires_grad_(False)
    return twin


@dataclass
class Follower:
    """Keeps a copy of a network up to date in the plain attributes that its layers read."""

    names: dict[str, list[str]]  # By layer.
    last: dict[tuple[str, str], Any]  # A number is passed on when it changes, so a copy may be given one of its own.

    @classmethod
    def of(cls, network: nn.Module) -> Self | None:
        """None if it has no layer of the user's."""
        if not _has_users_layers(network):
            return None
        reading, names = ReadSet(Outline({"self": network}), ["forward", *vars(type(network))]), {}
        last: dict[tuple[str, str], Any] = {}
        for place, layer in network.named_modules():
            taken = {*layer._parameters, *layer._buffers, *layer._modules, *names_set_by_libraries(type(layer))}
            read = () if is_library(type(layer)) else reading.names_read(type(layer)) - taken - set(dir(nn.Module))
            if own := sorted(name for name in read if not callable(getattr(type(layer), name, None))):
                names[place] = own
                last |= {(place, name): each for name in own if is_plain(each := vars(layer).get(name, MISSING))}
        return cls(names, last) if names else None

    def follow(self, copy: nn.Module, original: nn.Module, tau: float) -> None:
        mine, theirs = dict(copy.named_modules()), dict(original.named_modules())
        for place in self.names.keys() & mine.keys() & theirs.keys():
            for name in vars(theirs[place]).keys() & self.names[place]:
                old, new = vars(mine[place]).get(name, MISSING), vars(theirs[place])[name]
                if is_plain(new):
                    if self.last.get((place, name), MISSING) != new:
                        self.last[place, name] = vars(mine[place])[name] = new
                elif (followed := _followed(old, new, tau, {id(each) for each in theirs.values()})) is not old:
                    vars(mine[place])[name] = followed


def _followed(old: Any, new: Any, tau: float, seen: set[int]) -> Any:
    """`old` brought up to date, or what takes its place. A generator keeps its own draws."""
    if is_plain(new):
        return old if type(old) is type(new) and old == new else new
    if id(new) in seen or old is new:
        return old
    seen.add(id(new))
    if isinstance(new, Tensor):
        if not isinstance(old, Tensor) or (old.shape, old.dtype) != (new.shape, new.dtype):
            return new.detach().clone()
        if old.is_contiguous() or 0 not in old.stride():  # An expanded tensor cannot be written to.
            if new.is_leaf and new.requires_grad and tau != 1:
                old.lerp_(new, tau)
            else:
                old.copy_(new)
    elif type(old) is not type(new) or (isinstance(new, list | tuple | dict) and _keys(old) != _keys(new)):
        return independent_copy(new)
    elif isinstance(new, np.ndarray):
        return old if np.array_equal(old, new) else new.copy()
    elif isinstance(new, list | tuple | dict):
        items = {key: _followed(old[key], new[key], tau, seen) for key in _keys(new)}
        changed = {key: item for key, item in items.items() if item is not old[key]}
        if changed and isinstance(old, tuple):
            return tuple.__new__(type(old), items.values())
        for key, item in changed.items():
            old[key] = item
    elif isinstance(new, nn.Module) or is_users(type(new)) or type(new).__name__ == "SimpleNamespace":
        held = attributes_of(old)
        for name, value in attributes_of(new).items():
            was = held.get(name, MISSING)
            if name != "training" and (followed := _followed(was, value, tau, seen)) is not was:
                set_attribute(old, name, followed)
    return old


def _keys(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))
