"""The state of an environment that outlives `reset`, which a replay of its episode does not bring back.

A checkpoint has a hash of each thing in an environment that has changed since it was opened, and the values of those
that are plain data. After the replay, what still differs is put back if all of it can be, and is named otherwise.
"""

import json
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.serialization import tag_as_text, untag
from canter.envs.contract import to_array
from canter.envs.stepping.inventory import Inventory, Item, generator_state
from canter.envs.stepping.references import package_of

_MOST_VALUES, _MOST_TEXT = 200_000, 2**21  # In one attribute that is stored.
_CONTAINERS = (list, dict, np.ndarray)
_TENSOR = "tensor"
_TENSOR_DTYPES = {f"torch.{name}" for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


class PersistentState:
    """Saves and restores the state that outlives `reset`. Each environment is given as its layers, under a key."""

    def __init__(self, layers: Mapping[str, list[Any]]) -> None:
        self._layers = layers
        self._at_first = self._inventories()

    def state_dict(self) -> dict[str, str]:
        """For each environment, as JSON: by path, the hash and how to put the value back."""
        saved = {}
        for key, now in self._inventories().items():
            before = self._at_first[key].items
            changes = {path: now.items.get(path) for path in _changed(before, now.items)}
            entries = {
                path: item and [item.digest, *(_stored(item, before.get(path)) if now.is_all_python else ())]
                for path, item in changes.items()
            }
            saved[key] = json.dumps(entries)
        return saved

    def restore(self, saved: Mapping[str, str]) -> str | None:
        """Puts back what still differs after a replay. Returns the reason if anything may differ even then."""
        entries = {key: json.loads(saved[key]) for key in self._layers if key in saved}
        inventories = self._inventories()
        differing = {key: self._differing(key, inventories[key], entries[key]) for key in entries}
        for key, paths in differing.items():
            own = [path for path in paths if path.startswith(tuple(f"{owner}." for owner in inventories[key].owners))]
            changes = [_change(path, entries[key].get(path), inventories[key]) for path in own]
            if all(changes):  # A position without the list that it points into would be worse than neither.
                _apply(changes)
        if any(differing.values()):
            inventories = self._inventories()
        for key in entries:
            if paths := self._differing(key, inventories[key], entries[key]):
                return _lost(paths)
        unseen = next(filter(None, (each.unseen for each in inventories.values())), None)
        return unseen and f"the environment holds {unseen}, whose state cannot be checked"

    def restore_idle(self, saved: Mapping[str, str]) -> str | None:
        """For environments that are reset before they are next used, so that most of what differs does not matter."""
        for key, now in self._inventories().items():
            entries = json.loads(saved.get(key, "{}"))
            _apply(_change(path, entry, now) for path, entry in entries.items())
            differing = (path for path, entry in entries.items() if entry and entry[0] != _digest(now.items, path))
            if paths := [path for path in differing if path in now.items and _outlasts_reset(now.items[path])]:
                return f"for evaluation, {_lost(paths)}"
        return None

    def originals(self, key: str) -> dict[str, Any]:
        """The containers that an environment had at first. One that it still has is put back in place."""
        items = self._at_first[key].items.items()
        return {path: item.value for path, item in items if item.is_own and isinstance(item.value, _CONTAINERS)}

    def replace_originals(self, key: str, originals: Mapping[str, Any]) -> None:
        """Tracks these copies of the `originals`, after the environment's whole state has been replaced by a copy."""
        items = self._at_first[key].items
        items |= {path: items[path]._replace(value=value) for path, value in originals.items()}

    def _inventories(self) -> dict[str, Inventory]:
        arrays: dict[int, Any] = {}
        return {key: Inventory(layers, arrays) for key, layers in self._layers.items()}

    def _differing(self, key: str, now: Inventory, entries: Mapping[str, Any]) -> list[str]:
        """What neither run has changed may differ, as a process's id does: it is no state."""
        paths = sorted({*entries, *_changed(self._at_first[key].items, now.items)})
        wanted = {path: entry and entry[0] for path, entry in entries.items()}
        return [path for path in paths if wanted.get(path, "") != _digest(now.items, path)]


class ScatteredState:
    """Several `PersistentState`s, which may be in other processes. `ask_all` calls a method of each, by its name."""

    def __init__(self, ask_all: Callable[..., list[Any]]) -> None:
        self._ask_all = ask_all

    def state_dict(self) -> dict[str, str]:
        return {key: state for share in self._ask_all("state_dict") for key, state in share.items()}

    def restore(self, saved: Mapping[str, str]) -> str | None:
        return next(filter(None, self._ask_all("restore", saved)), None)


def _outlasts_reset(item: Item) -> bool:
    """An iterator, or data that a class, a module or a closure holds."""
    is_data = isinstance(item.value, int | float | list | dict | np.ndarray) or generator_state(item.value) is not None
    return isinstance(item.value, Iterator) or (is_data and item.is_shared)


def _digest(items: Mapping[str, Item], path: str) -> str | None:
    return items[path].digest if path in items else None


def _changed(before: Mapping[str, Item], now: Mapping[str, Item]) -> list[str]:
    return sorted(path for path in {*before, *now} if _digest(before, path) != _digest(now, path))


def _stored(item: Item, at_first: Item | None) -> list[Any]:
    """Whether to refill the object that is there, which others may share, and with what. Empty if it is not data."""
    value = item.value
    if item.is_own and _is_plain_tensor(value):
        is_same = at_first is not None and at_first.value is value
        is_trained = value.requires_grad and value.is_leaf  # A new one would not be.
        return [is_same or _TENSOR, tag_as_text(to_array(value))] if is_same or not is_trained else []
    is_file = isinstance(value, str | Path) and os.sep in str(value)  # It may be gone by then.
    size = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, list | dict) else 0
    if not item.is_own or is_file or size > _MOST_VALUES:
        return []
    contents = _contents(value)
    is_same = at_first is not None and at_first.value is value and isinstance(value, _CONTAINERS)
    with suppress(TypeError, RecursionError):
        if len(text := tag_as_text(contents)) <= _MOST_TEXT:
            return [is_same or contents is not value, text]
    return []


def _is_plain_tensor(value: Any) -> bool:
    """One that an array stands for exactly."""
    if package_of(value) != "torch" or not hasattr(value, "detach") or value.numel() > _MOST_VALUES:
        return False
    return bool(value.is_cpu and not value.is_sparse and str(value.dtype) in _TENSOR_DTYPES)


def _contents(value: Any) -> Any:
    if isinstance(value, deque | set):
        return list(value)
    return dict(value) if isinstance(value, dict) and type(value) is not dict else generator_state(value) or value


def _refill(value: Any, contents: Any) -> None:
    match value:
        case np.random.Generator():
            value.bit_generator.state = contents
        case np.random.RandomState():
            value.set_state(contents)
        case random.Random():
            value.setstate(contents)
        case np.ndarray():
            value[...] = contents
        case list() | deque():
            value.clear()
            value.extend(contents)
        case dict() | set():
            value.clear()
            value.update(contents)
        case _ if _is_plain_tensor(value):
            value.detach().numpy()[...] = contents


def _change(path: str, entry: list[Any] | None, now: Inventory) -> Callable[[], object] | None:
    """What puts one value back, if anything can."""
    parent, _, name = path.rpartition(".")
    if not (now.is_all_python and parent in now.owners and entry and entry[1:]) or name.startswith("__"):
        return None
    _, in_place, text = entry
    if in_place == _TENSOR or not in_place:
        convert = sys.modules["torch"].from_numpy if in_place else lambda value: value
        return lambda: vars(now.owners[parent]).update({name: convert(untag(json.loads(text)))})
    return (lambda: _refill(now.items[path].value, untag(json.loads(text)))) if path in now.items else None


def _apply(changes: Iterable[Callable[[], object] | None]) -> None:
    for change in filter(None, changes):
        with suppress(TypeError, ValueError):  # It has become something else, and its hash will say so.
            change()


def _lost(paths: list[str]) -> str:
    return f"{', '.join(paths[:3])} outlived a reset, and cannot be put back"
