"""The places where Python keeps a value, such as an attribute or an item, and what a trace assumes of that value."""

import gc
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    EllipsisType,
    FunctionType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor

from canter.accel.nesting import CONSTANTS
from canter.core.inspection import WRAPPERS

ABSENT = object()  # The value of a name that is not there. Not `MISSING`, which traced code may itself read.
_IMMUTABLE = (*CONSTANTS, Number, slice, EllipsisType, frozenset, PurePath, re.Pattern, np.dtype, torch.memory_format)
_TRANSPARENT = (object, SimpleNamespace, dict, list, tuple, set, deque)


class Access(NamedTuple):
    """How to get from an owner and a key to a value."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None] | None = None
    is_fixed: bool = False  # The same owner always gives the same value.


def _write_item(owner: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        del owner[key]
    else:
        owner[key] = value


def _write_field(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        _write_item(vars(owner), name, value)
    elif value is ABSENT:
        type.__delattr__(owner, name)
    else:
        type.__setattr__(owner, name, value)


def _write_slot(owner: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def _read_cell(cell: CellType, _: None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


ROOT = Access(lambda _, value: value, is_fixed=True)
GLOBALS = Access(lambda _, namespace: namespace, is_fixed=True)  # Only the names that are used are watched.
ITEM = Access(lambda table, key: dict.get(table, key, ABSENT), _write_item)
NTH_KEY = Access(lambda table, n: list(dict.keys(table))[n], is_fixed=True)  # For keys such as weights.
NTH_MEMBER = Access(lambda members, n: list(members)[n], is_fixed=True)  # Of a set.
NTH_VALUE = Access(lambda table, n: list(dict.values(table))[n])
INDEX = Access(lambda sequence, n: sequence[n], _write_item)
MEMBER = Access(tuple.__getitem__, is_fixed=True)
FIELD = Access(lambda owner, name: vars(owner).get(name, ABSENT), _write_field)
FIELD_NAMES = Access(lambda owner, _: frozenset(vars(owner)))
SLOT = Access(lambda owner, name: getattr(owner, name, ABSENT), _write_slot)
PART = Access(getattr, is_fixed=True)  # Such as a method's `__self__`.
CELL = Access(_read_cell, lambda cell, _, value: _write_slot(cell, "cell_contents", value))
REFERENT = Access(lambda reference, _: reference())
PROXIED = Access(lambda proxy, _: gc.get_referents(proxy)[0], is_fixed=True)  # What a mapping proxy shows.
CLOSURE = Access(lambda function, position: function.__closure__[position], is_fixed=True)
FIXED_CELL = Access(_read_cell, is_fixed=True)  # Of a library's function.
RESULT = Access(lambda function, call: function(*call[0], **dict(call[1])))  # Of a function that has a cache.


@dataclass(eq=False)
class Place:
    """`access.read(the owner's value, key)`. Places are numbered in the order found, so an owner comes first."""

    owner: int
    access: Access
    key: Any
    label: str  # As the user would write it.
    is_own: bool  # Whether it was reached from `self`.
    description: object = None
    twins: tuple[int, ...] = ()  # For each of its value's `identities`, the first place that has it.
    is_input: bool = False  # Any value of its type will do.


def is_immutable(value: Any) -> bool:
    return issubclass(type(value), _IMMUTABLE)


def is_plain_key(value: Any) -> bool:
    return all(map(is_plain_key, value)) if type(value) in (tuple, frozenset) else is_immutable(value)


def holds_nothing(value: Any) -> bool:
    """A frozen set's members may change inside, and so may the attributes of an enumeration's."""
    if type(value) is frozenset:
        return is_plain_key(value)
    return value is ABSENT or (is_immutable(value) and not issubclass(type(value), Enum))


def is_numeric(value: Any) -> bool:
    """Whether it could be an input of a program."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "fiu"
    return type(value) in (int, float) or issubclass(type(value), np.floating | np.integer)


def describe(value: Any) -> object:
    """Equal for values that trace alike, provided that what they hold does."""
    kind = type(value)
    if issubclass(kind, Enum | type | ModuleType | CodeType | frozenset) or value is ABSENT:
        return kind, value
    if issubclass(kind, _IMMUTABLE):
        return kind, repr(value)  # The text tells -0.0 from 0.0, and a NaN equals itself.
    if issubclass(kind, Tensor):
        layout = value.shape, value.stride(), value.storage_offset(), value.untyped_storage().nbytes()
        return kind, value.dtype, value.device, value.requires_grad, layout
    if issubclass(kind, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if issubclass(kind, dict):
        return kind, tuple(key if is_immutable(key) else ABSENT for key in value)
    if issubclass(kind, list | tuple | deque):
        return kind, len(value)
    if issubclass(kind, set | bytearray):
        return kind, tuple(value)
    if kind is FunctionType:
        return kind, value.__code__, id(value.__code__), id(value.__globals__)  # The code is kept alive for its id.
    if kind is BuiltinFunctionType:
        return kind, value.__qualname__, value.__module__
    return kind if kind in WRAPPERS or kind in (CellType, ReferenceType) or is_transparent(kind) else (kind, id(value))


def is_transparent(kind: type) -> bool:
    """Whether its instances keep all their state in attributes and items, and none where only C can see it."""
    made_in_c = (each for each in kind.__mro__ if isinstance(vars(each).get("__new__"), BuiltinFunctionType))
    return kind is not object and next(made_in_c) in _TRANSPARENT and kind.__module__ != "builtins"


def describe_input(value: Any) -> object:
    return (value.dtype, value.shape) if type(value) is np.ndarray else type(value)


def identities(value: Any) -> tuple[int, ...]:
    """What two places may share, so that a change through one shows in the other: an object, and its memory."""
    if is_immutable(value) or value is ABSENT or issubclass(type(value), tuple):
        return ()
    return (id(value), value.untyped_storage()._cdata) if issubclass(type(value), Tensor) else (id(value),)
