"""Finds what a traced method has changed in Python, and puts that back.

A method is traced on the real objects, because a copy is not faithful: a closure would still reach the original.
"""

from collections import deque
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from canter.accel.guards.origins import CodeOrigin, origin
from canter.accel.guards.places import ABSENT, FIELD, ITEM, MEMBER, Place, describe
from canter.core.inspection import REGISTRIES


class Change(NamedTuple):
    label: str
    only_fills: bool  # Whether it puts values only where there were none, as a first call may.


class Undo:
    """Keeps copies of the containers that a trace reaches, and the stand-ins that were put into its places."""

    def __init__(self, all_places: list[Place], values: list[Any]) -> None:
        self._places, self._values = all_places, values
        self._copies: dict[int, tuple[int, Any, Any]] = {}  # By a container's id: its place, itself, and a copy.
        self._replacements: dict[int, Any] = {}  # By place.
        self._originals: dict[int, tuple[Any, Any]] = {}  # By a replacement's id: itself, and what it stands for.
        self._caches: set[int] = set()

    def let_grow(self, table: Any) -> None:
        """It may be a cache: new keys stay, and are no change."""
        self._caches.add(id(table))

    def keep(self, index: int) -> None:
        """Copies the contents of a place's value, but not what those hold."""
        value = self._values[index]
        if issubclass(type(value), nn.Module):
            fields = vars(value)
            for table in (fields, *(fields[name] for name in REGISTRIES)):
                self._keep(index, table)
            return
        self._keep(index, value)
        if origin(type(value).__module__) is CodeOrigin.USER and type(getattr(value, "__dict__", None)) is dict:
            self._keep(index, vars(value))

    def _keep(self, index: int, value: Any) -> None:
        if id(value) not in self._copies and (copied := _copy(value)) is not None:
            copied = {key: self._original(each) for key, each in copied.items()} if type(copied) is dict else copied
            self._copies[id(value)] = index, value, copied

    def before(self, container: Any) -> Any:
        return self._copies.get(id(container), [container])[-1]

    def value_before(self, place: Place) -> Any:
        """A module's attribute may be set for a while before it is first read."""
        owner = self._values[place.owner]
        if place.access is FIELD:
            return self._original(self.before(vars(owner)).get(place.key, ABSENT))
        return self._original(place.access.read(self.before(owner) if place.access is ITEM else owner, place.key))

    def is_replaced(self, index: int) -> bool:
        """As by way of another place: a global may also be reached as its module's attribute."""
        return id(self._read(self._places[index])) in self._originals

    def _original(self, value: Any) -> Any:
        return self._originals.get(id(value), [value])[-1]

    def can_replace(self, index: int) -> bool:
        place = self._places[index]
        if place.access is MEMBER:
            return self.can_replace(place.owner)
        return bool(place.access.write) and self._read(place) is self._replacements.get(index, self._values[index])

    def replace(self, index: int, value: Any) -> None:
        """Until `restore`. A tuple is replaced as a whole."""
        place = self._places[index]
        if place.access is MEMBER:
            items = list(whole := self._replacements.get(place.owner, self._values[place.owner]))
            items[place.key] = self._replacements[index] = value
            self.replace(place.owner, tuple.__new__(type(whole), items))
        else:
            self._replacements[index], self._originals[id(value)] = value, (value, self._values[index])
            self._write(place, value)

    def put_back(self, index: int) -> None:
        place = self._places[index]
        if index in self._replacements and place.access.write and self._read(place) is self._replacements[index]:
            self._write(place, self._values[index])

    def restore(self) -> list[Change]:
        """Gives each thing that the traced code left changed."""
        for index in self._replacements:
            self.put_back(index)
        changes = []
        for index, container, copied in self._copies.values():
            if not _are_same(container, copied):
                only_fills = _only_fills(container, copied)
                if not (only_fills and id(container) in self._caches):
                    changes.append(Change(self._label_of_change(index, container, copied), only_fills))
                    _refill(container, copied)
        for place, value in zip(self._places, self._values, strict=True):
            if place.access.write and self._read(place) is not value:
                changes.append(Change(place.label, value is ABSENT or value is None))
                self._write(place, value)
        return changes

    def _label_of_change(self, index: int, container: Any, copied: Any) -> str:
        place = self._places[index]
        if container is self._values[index]:
            return place.label
        names = (name for name in container | copied if container.get(name, ABSENT) is not copied.get(name, ABSENT))
        return f"{place.label}.{next(names)}"

    def _read(self, place: Place) -> Any:
        return place.access.read(self._values[place.owner], place.key)

    def _write(self, place: Place, value: Any) -> None:
        assert place.access.write
        place.access.write(self._values[place.owner], place.key, value)


def _copy(value: Any) -> Any:
    """None if it is no container. A tensor's copy only remembers which memory it had."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: dict.__getitem__(value, key) for key in value}
    return list(value) if isinstance(value, list | deque | set | bytearray) else None


def _are_same(container: Any, copied: Any) -> bool:
    if isinstance(container, Tensor):
        layouts = ((each.untyped_storage(), each.shape, each.stride(), each.dtype) for each in (container, copied))
        return next(layouts) == next(layouts)
    if isinstance(container, np.ndarray):
        return describe(container) == describe(copied)
    if isinstance(container, dict):
        is_ordered = type(container) is dict or list(map(id, container)) == list(map(id, copied))
        found = (dict.get(container, key, ABSENT) for key in copied)
        return is_ordered and len(container) == len(copied) and all(map(is_, found, copied.values()))
    return len(container) == len(copied) and all(map(is_, container, copied))


def _only_fills(container: Any, copied: Any) -> bool:
    if not isinstance(container, dict):
        return False
    return all(old is None or dict.get(container, key, ABSENT) is old for key, old in copied.items())


def _refill(container: Any, copied: Any) -> None:
    if isinstance(container, Tensor):
        container.data = copied
    elif isinstance(container, np.ndarray):
        container[...] = copied
    elif isinstance(container, dict):
        container.clear()
        for key, value in copied.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(copied)
