"""Fingerprints of the user's own code, so that a run is not continued with other equations.

Whatever running may change is left out, because a resume must not be refused for it: variables that the
code assigns, the attributes of objects, and containers that the code does more than read.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from canter.runs import bytecode

_PYTHON = "the version of Python"  # Bytecode differs between minor versions.
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_HEAP_TYPE = 1 << 9  # The flag of every class made by a `class` statement.


def fingerprint_code(*objects: object) -> dict[str, str]:
    """A hash, by name, of each of the user's functions, classes and constants that `objects` lead to."""
    survey = _Walk(objects, assigned=set(), escaping=set())
    hashes = _Walk(
        objects,
        assigned={name for code in survey.codes for name in bytecode.assigned_names(code)},
        escaping={name for code in survey.codes for name in bytecode.escaping_names(code)},
    ).hashes
    return {**dict(sorted(hashes.items())), _PYTHON: "{}.{}".format(*sys.version_info)} if hashes else {}


def code_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What differs between two fingerprints, as phrases such as "MDQN.target changed"."""
    if old and new and old.get(_PYTHON) != new.get(_PYTHON):
        return [f"{_PYTHON} changed from {old.get(_PYTHON)} to {new.get(_PYTHON)}, so the code cannot be compared"]
    return [
        f"{name} {'is new' if name not in old else 'is gone' if name not in new else 'changed'}"
        for name in sorted({*old, *new} - {_PYTHON})
        if old.get(name) != new.get(name)
    ]


class _Walk:
    """Hashes everything reachable. Definitions refer to each other by name, so an edit shows only where it is."""

    def __init__(self, objects: Iterable[object], assigned: set[str], escaping: set[str]) -> None:
        self.hashes: dict[str, str] = {}
        self.codes: list[CodeType] = []
        self._assigned, self._escaping = assigned, escaping
        self._names: dict[int, str] = {}
        self._variables: dict[tuple[str, str], str] = {}
        self._pending: deque[FunctionType | type] = deque()
        for root in _flatten(objects):
            description = self._describe(root)
            if isinstance(root, functools.partial):  # Its arguments are written nowhere else.
                self._record(self._free_name(f"partial({self._describe(root.func)})"), description)
        while self._pending:
            item = self._pending.popleft()
            parts = self._class_parts(item) if isinstance(item, type) else self._function_parts(item)
            self._record(self._names[id(item)], "\n".join(parts))

    def _record(self, name: str, description: str) -> None:
        self.hashes[name] = hashlib.sha256(description.encode(errors="backslashreplace")).hexdigest()[:16]

    def _free_name(self, name: str) -> str:
        free, number = name, 1
        while free in self.hashes:
            number += 1
            free = f"{name} ({number})"
        self.hashes[free] = ""
        return free

    def _describe(self, value: Any) -> str:
        """Text that stands for a value in every process. The user's definitions in it are queued."""
        if isinstance(value, enum.Enum):
            return f"{self._describe(type(value))}({self._describe(value.value)})"
        if isinstance(value, np.generic):
            return repr(value.item())
        if type(value) in _SCALARS:
            return hex(value) if type(value) is int else repr(value)
        if isinstance(value, CodeType):
            count = value.co_argcount + value.co_kwonlyargcount
            steps = [f"{name} {self._describe(argument)}" for name, argument in bytecode.operations(value)]
            return f"code{value.co_varnames[:count]}{steps}"
        if isinstance(value, ModuleType):
            return "a module" if _is_own_module(value.__name__, vars(value)) else value.__name__
        if isinstance(value, type | FunctionType) and _is_own(value):
            if id(value) not in self._names:
                self._names[id(value)] = self._free_name(value.__qualname__.replace(".<locals>", ""))
                self._pending.append(value)
            return self._names[id(value)]
        if isinstance(value, frozenset):
            return str(sorted(map(self._describe, value)))
        if (contents := _fixed_contents(value)) is not None:
            return f"{self._describe(type(value))}{[self._describe(item) for item in contents]}"
        if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
            return str(getattr(value, "__name__", ""))  # Without its module, which libraries move between releases.
        return f"a {self._describe(type(value))}"

    def _function_parts(self, function: FunctionType) -> Iterator[str]:
        code = function.__code__
        self.codes.append(code)
        yield self._describe(code)
        yield self._describe((function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())))
        scope = {name: value for name, value in function.__globals__.items() if name not in code.co_freevars}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                scope[name] = cell.cell_contents
        for path in bytecode.outside_names(code):
            yield from self._follow(path, scope)

    def _follow(self, path: list[str], scope: Mapping[str, Any]) -> Iterator[str]:
        """Describe what a dotted name stands for, looking inside the user's own modules."""
        name, *attributes = path
        if name not in scope or name in self._assigned or name.startswith("__"):
            return
        value = scope[name]
        if attributes and isinstance(value, ModuleType) and _is_own_module(value.__name__, vars(value)):
            self._escaping.add(attributes[0])  # Uses through a module are not traced.
            yield from self._follow(attributes, vars(value))
        elif (constant := self._constant(name, value)) is not None:
            if (name, constant) not in self._variables:
                self._variables[name, constant] = self._free_name(name)
                self._record(self._variables[name, constant], constant)
            yield self._variables[name, constant]
        else:
            yield "a path" if _is_location(value) else self._describe(value)

    def _constant(self, name: str, value: Any) -> str | None:
        """Describe data that stays as it is while the code runs; None for anything else."""
        if _is_plain(value) and not _is_location(value):
            return self._describe(value)
        if name in self._escaping:
            return None
        if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":  # Rows would be views.
            return f"{value.dtype} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if type(value) in (list, set, dict):
            entries = value.values() if isinstance(value, dict) else value
            if all(_is_plain(entry) or isinstance(entry, type | FunctionType) for entry in entries):
                items = value.items() if isinstance(value, dict) else value
                return self._describe(frozenset(items) if isinstance(value, set) else tuple(items))
        return None

    def _class_parts(self, cls: type) -> Iterator[str]:
        yield self._describe(cls.__bases__)
        for name, value in sorted(vars(cls).items()):
            is_label = name.startswith("__") and not isinstance(value, FunctionType | classmethod | staticmethod)
            if not (is_label or name in self._assigned or _is_generated(name, value) or _is_location(value)):
                yield f"{name} = {self._describe(value)}"
        for field in vars(cls).get("__dataclass_fields__", {}).values():
            yield f"{field.name}: {self._describe((field.default, field.default_factory))}"


def _flatten(objects: Iterable[object]) -> Iterator[object]:
    """The objects, those in their lists and dicts, and the environments that they wrap."""
    for item in objects:
        if isinstance(item, list | tuple | dict):
            yield from _flatten(item.values() if isinstance(item, dict) else item)
            continue
        yield item
        if hasattr(type(item), "unwrapped") and "env" in vars(item):
            yield from _flatten([vars(item)["env"]])


def _fixed_contents(value: Any) -> tuple[Any, ...] | None:
    """What an unchangeable container holds, or what a wrapper of a function wraps."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, *value.args, *sorted(value.keywords.items())
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)
    return None


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS or isinstance(value, np.generic)


def _is_location(value: object) -> bool:
    """Absolute paths tend to be made from `__file__`, and change when a project moves."""
    return isinstance(value, str) and os.path.isabs(value) and len(value) > 1


def _is_generated(name: str, value: object) -> bool:
    """Whether Python wrote this method, for a dataclass or for annotations."""
    if not isinstance(value, FunctionType):
        return False
    code = getattr(inspect.unwrap(value), "__code__", value.__code__)
    return name.startswith("__annotate") or code.co_qualname.startswith("__create_fn__")


def _is_own(definition: type | FunctionType) -> bool:
    if isinstance(definition, FunctionType):
        # The globals tell where it was written; `functools.wraps` overwrites `__module__`.
        return _is_own_module(definition.__globals__.get("__name__"), definition.__globals__)
    if not definition.__flags__ & _HEAP_TYPE:
        return False
    module = sys.modules.get(definition.__module__)
    if module is None or module.__name__ == "builtins":  # As after `exec`.
        return True
    return _is_own_module(module.__name__, vars(module))


def _is_own_module(name: object, namespace: Mapping[str, Any]) -> bool:
    if name == "__main__":
        return True
    if file := namespace.get("__file__"):
        return _is_own_file(str(file))
    return str(name).partition(".")[0] not in sys.stdlib_module_names and not any(
        not _is_own_file(str(folder)) for folder in namespace.get("__path__", ())
    )


@functools.cache
def _is_own_file(file: str) -> bool:
    path = Path(file).resolve()
    libraries = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not is_installed and not any(path.is_relative_to(library.resolve()) for library in libraries)
