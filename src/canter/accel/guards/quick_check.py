"""The check before each call: that places hold the very same objects, and that those have not changed inside.

It compares words of CPython's and PyTorch's memory, since asking for their values would cost a small network's action
a third of its time. Where the address of a word is not known, it asks all the same.
"""

import ctypes
import functools
import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import repeat
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.accel.guards import places
from canter.accel.guards.places import ABSENT, Place, describe
from canter.core.inspection import REGISTRIES

CheckTable = Callable[[Any], int]
"""`unchanged` of `prelude.h`."""


_NO_VERSION = ctypes.c_int64(0)
_shape, _code = attrgetter("shape"), attrgetter("__code__")
_WORD = 8
_INLINE_AXES = 5  # PyTorch keeps the sizes of more axes elsewhere.
_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


class QuickCheck:
    """Sorts the places by how each can be checked most cheaply. `checker` then gives the check itself."""

    def __init__(
        self,
        all_places: list[Place],
        values: list[Any],
        indices: Iterable[int],
        used: Collection[int],
        check_table: CheckTable | None,
    ) -> None:
        """For the places at `indices`. Of tensors, only those that are `used` are looked into."""
        self._check_table = check_table
        self._words: list[int] = []  # The addresses of those that must stay as they are.
        self._alive: list[Any] = []  # What the words lie in or point to.
        self._holders: dict[int, Any] = {}  # Dicts and lists, by id.
        self._items: dict[int, dict[Any, Any]] = defaultdict(dict)  # What each must have under some keys.
        self._sizes: dict[int, int] = {}  # Of those that were read whole.
        self._slots: list[tuple[Any, str, Any]] = []
        self._others: list[tuple[Callable[[], Any], Any]] = []
        measured: dict[Callable[[Any], Any], list[Any]] = defaultdict(list)
        for index in indices:
            place, value = all_places[index], values[index]
            if place.access is places.FIELD_NAMES:
                measured[frozenset].append(vars(values[place.owner]))
            elif not place.access.is_fixed:
                self._add_link(place, values[place.owner], value)
            if place.twins[:1] == (index,) and (not issubclass(type(value), Tensor) or place.twins[1] in used):
                for measure in self._add_contents(place, value):
                    measured[measure].append(value)
        self._measures = [(measure, each, list(map(measure, each))) for measure, each in measured.items()]

    def _add_link(self, place: Place, owner: Any, value: Any) -> None:
        access, key = place.access, place.key
        if access is places.SLOT:
            self._add_slot(owner, key, value, _address_of_slot(owner, key))
        elif access in (places.FIELD, places.ITEM, places.NTH_VALUE) or type(owner) is list:
            holder = _fields_of(owner) if access is places.FIELD else owner
            if access is places.FIELD and id(holder) not in self._items and not isinstance(owner, type):
                self._add_slot(owner, "__dict__", holder, _address_of_fields(owner))
            self._holders[id(holder)] = holder
            self._items[id(holder)][places.NTH_KEY.read(owner, key) if access is places.NTH_VALUE else key] = value
        else:
            self._others.append((functools.partial(access.read, owner, key), value))

    def _add_slot(self, owner: Any, name: str, value: Any, address: int | None) -> None:
        if self._check_table and address:
            self._words.append(address)
            self._alive += [owner, value]
        else:
            self._slots.append((owner, name, value))

    def _add_contents(self, place: Place, value: Any) -> list[Callable[[Any], Any]]:
        """Gives what has to be measured of it."""
        kind: type = type(value)
        if issubclass(kind, Tensor):
            layout = _address_of_layout(value) if self._check_table else None
            self._words += layout or []
            self._alive += [value, value.untyped_storage()]
            return [] if layout else [Tensor.data_ptr, _shape, Tensor.stride]
        if issubclass(kind, dict) or kind is list:
            self._holders[id(value)], self._sizes[id(value)] = value, len(value)
            has_order = issubclass(kind, dict) and len(value) > 1 and place.key not in REGISTRIES
            return [tuple] if has_order else []
        if kind is FunctionType:  # A notebook that reloads a module gives its functions new code.
            self._words.append(_address_of_code(value))
            self._alive += [value, value.__code__]
            return [] if self._check_table else [_code]
        if issubclass(kind, np.ndarray | list | deque | set | bytearray):
            return [describe]
        if not places.is_transparent(kind):
            return []
        self._words.append(_address_of_type(value))
        self._alive.append(value)
        return [] if self._check_table else [type]

    def checker(self) -> Callable[[], bool]:
        check_table = self._check_table
        has_same_items = functools.partial(check_table, self._table()) if check_table else self._has_same_items
        owners, names, in_slots = list(zip(*self._slots, strict=True)) or ((), (), ())
        measures, absent = self._measures, repeat(ABSENT)

        def is_unchanged() -> bool:  # Through `self` it keeps alive all that the table points to.
            if not has_same_items() or (owners and not all(map(is_, map(getattr, owners, names, absent), in_slots))):
                return False
            for measure, values, expected in measures:
                if list(map(measure, values)) != expected:
                    return False
            return not self._others or all(read() is value for read, value in self._others)

        return is_unchanged

    def _has_same_items(self) -> bool:
        if any(len(self._holders[identity]) != size for identity, size in self._sizes.items()):
            return False
        for identity, items in self._items.items():
            holder = self._holders[identity]
            found = (
                map(holder.__getitem__, items)
                if type(holder) is list
                else map(dict.get, repeat(holder), items, repeat(ABSENT))
            )
            if not all(map(is_, found, items.values())):
                return False
        return True

    def _table(self) -> Any:
        """For C, which takes a fiftieth of the time."""
        table = [number for address in self._words for number in (address, _read_word(address), 0)]
        for identity, holder in self._holders.items():
            items, is_list = self._items.get(identity, {}).items(), type(holder) is list
            size, get = ("PyList_Size", "PyList_GetItem") if is_list else ("PyDict_Size", "PyDict_GetItemWithError")
            calls = [(size, 0, self._sizes[identity])] if identity in self._sizes else []
            calls += [(get, key if is_list else id(key), 0 if value is ABSENT else id(value)) for key, value in items]
            version = None if is_list else _address_of_version(holder)
            table += [version or ctypes.addressof(_NO_VERSION), -1, len(calls)]
            table += [number for name, key, expected in calls for number in (_address(name), identity, key, expected)]
        return (ctypes.c_int64 * (len(table) + 1))(*table)


@functools.cache
def _address(function: str) -> int:
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value or 0


def _fields_of(owner: Any) -> dict[str, Any]:
    """A class shows only a proxy of its dict."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)  # type: ignore[no-any-return]


def _read_word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _address_of_type(value: Any) -> int:
    return id(value) + object.__basicsize__ - _WORD


def _address_of_fields(owner: Any) -> int | None:
    """It points to the object's `__dict__`."""
    address: int | None = _dict_pointer(ctypes.py_object(owner))
    return address


def _address_of_code(function: Any) -> int:
    return id(function) + _code_offset()


def _address_of_slot(owner: Any, name: str) -> int | None:
    """Known only for a tensor's tables of hooks."""
    offset = _hook_offsets().get(name) if issubclass(type(owner), Tensor) else None
    return offset and id(owner) + offset


def _address_of_version(table: dict[Any, Any]) -> int | None:
    """It counts the dict's changes (PEP 509), until Python 3.13."""
    return id(table) + object.__basicsize__ + _WORD if sys.version_info < (3, 13) else None


def _address_of_layout(tensor: Tensor) -> list[int] | None:
    """Those of its memory, offset, shape and strides. Each lies in an object that the ones before it point to."""
    offsets, axes = _layout_offsets(), tensor.dim()
    if offsets is None or axes > _INLINE_AXES:
        return None
    handle, storage, data, *numbers = offsets
    offset, count, sizes, strides = (tensor._cdata + each for each in numbers)
    pointers = [id(tensor) + handle, tensor._cdata + storage, tensor.untyped_storage()._cdata + data]
    return [*pointers, offset, count, *(start + _WORD * axis for start in (sizes, strides) for axis in range(axes))]


def _offset_of(part: Any, owner: Any, size: int) -> int | None:
    return next((offset for offset in range(0, size, _WORD) if _read_word(id(owner) + offset) == id(part)), None)


@functools.cache
def _code_offset() -> int:
    offset = _offset_of(_read_word.__code__, _read_word, type(_read_word).__basicsize__)
    assert offset
    return offset


@functools.cache
def _hook_offsets() -> dict[str, int | None]:
    probe, offsets = torch.empty(1, device="cpu", requires_grad=True), {}
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        setattr(probe, name, hooks := OrderedDict[int, Any]())
        offsets[name] = _offset_of(hooks, probe, torch._C.TensorBase.__basicsize__)
    return offsets


@functools.cache
def _layout_offsets() -> list[int] | None:
    """Found in a tensor whose numbers are all different."""
    probe = torch.empty(2**12, device="cpu").as_strided((7, 11, 13), (419, 29, 2), 17)
    storage, inside = probe.untyped_storage(), (probe._cdata, 20 * _WORD)
    sought = [
        (id(probe), torch._C.TensorBase.__basicsize__, [probe._cdata]),
        (*inside, [storage._cdata]),
        (storage._cdata, 5 * _WORD, [storage.data_ptr()]),
        *((*inside, numbers) for numbers in ([17], [3, 7], [7, 11, 13], [419, 29, 2])),
    ]
    offsets = [
        ctypes.string_at(start, size).find(bytes((ctypes.c_int64 * len(numbers))(*numbers)))
        for start, size, numbers in sought
    ]
    return None if -1 in offsets else offsets
