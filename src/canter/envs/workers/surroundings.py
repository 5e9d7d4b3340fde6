"""All that the copies of an environment may share with each other, and with the user's program.

That is whatever their maker, its arguments and their classes lead to: globals, closures, class attributes and the data
in those. A copy behaves alike in two processes while both have the same surroundings, and nothing changes them.
"""

import enum
import functools
import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from canter.core.inspection import is_routine, names_in
from canter.core.seeds import is_global_generator
from canter.envs.factory import EnvFactory
from canter.envs.stepping.references import dotted_names, is_library, package_of
from canter.envs.wrappers import layers

# These compute the same in any process, and keep nothing that another could miss.
PURE_PACKAGES = {"gymnasium", "numpy", "scipy", "builtins", "abc", "dataclasses", "enum", "typing", "warnings", "time"}
PURE_PACKAGES |= {"math", "cmath", "fractions", "numbers", "statistics", "random", "_random", "string", "copy"}
PURE_PACKAGES |= {"collections", "_collections", "functools", "_functools", "itertools", "operator", "_operator"}
PURE_PACKAGES |= {"bisect", "_bisect", "heapq", "_heapq", "csv", "_csv", "json", "pathlib", "posixpath", "genericpath"}
CONSTANTS = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.number,
    np.bool_,
    np.dtype,
    PurePath,
)

_SEE_EVERYTHING = {"globals", "eval", "exec", "__import__", "breakpoint"}
_OUTSIDE_STEPS = ("render", "draw", "close", "repr")  # Such methods matter only if another names them.
_MOST_VALUES, _MOST_BYTES = 10_000, 2**20  # They are all compared at every step.
_MISSING = object()


class NotSelfContainedError(Exception):
    """The copies may behave otherwise in another process, so they stay in this one."""


class Surroundings:
    """Raises NotSelfContainedError if they hold what cannot be watched, such as a file or a library's object."""

    def __init__(self, factory: EnvFactory, envs: Iterable[Any]) -> None:
        self.objects: list[Any] = []  # Those with an identity, in an order that is the same in every process.
        self.places: dict[int, int] = {}  # In that list, by id.
        self._watched: list[tuple[Any, Any]] = []  # Containers, each with a copy.
        self._class_tables: list[tuple[type, Any]] = []  # Those of them that are a class's attributes.
        self._variables: list[tuple[Any, str, Any]] = []  # A module's globals or a cell, a name, and its value.
        self._arrays: list[tuple[Any, bytes]] = []
        self._hash, self._count = hashlib.blake2b(digest_size=16), 0
        self._named: set[str] = set()
        self._put_off: list[tuple[str, Any]] = []

        maker = [factory.maker.entry_point, *factory.maker.kwargs.values()] if factory.id else [factory.maker]
        if not factory.is_stock:
            self._add((*maker, *factory.env_kwargs.values(), *factory.wrappers))
        kinds = {kind: layer is env.unwrapped for env in envs for layer in layers(env) for kind in type(layer).__mro__}
        for kind, is_innermost in kinds.items():
            self._add_layer_class(kind, factory.is_stock, with_module=is_innermost)
        while due := [each for each in self._put_off if each[0] in self._named]:
            self._put_off = [each for each in self._put_off if each[0] not in self._named]
            self._add(tuple(due))
        self._add(sys.float_info.min / 2 == 0)  # Whether this process flushes subnormal numbers.
        self.digest = self._hash.digest()

    def have_changed(self) -> bool:
        try:
            for live, before in self._watched:
                if live != before and _without_bookkeeping(live) != _without_bookkeeping(before):
                    return True
            for holder, name, before in self._variables:
                if _value_of(holder, name) is not before:
                    return True
            return any(array.tobytes() != before for array, before in self._arrays) if self._arrays else False
        except Exception:  # Objects are compared only if one has replaced another, and arrays refuse to be.
            return True

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        """For repeating steps that were taken before a change."""
        if not self.have_changed():
            yield
            return
        now = (
            [(live, live.copy()) for live, _ in self._watched],
            [(holder, name, _value_of(holder, name)) for holder, name, _ in self._variables],
            [(array, array.tobytes()) for array, _ in self._arrays],
        )
        try:
            self._put(self._watched, self._variables, self._arrays)
            yield
        finally:
            self._put(*now)

    def _put(self, watched: list[tuple[Any, Any]], variables: list[Any], arrays: list[tuple[Any, bytes]]) -> None:
        classes = {id(live): kind for kind, live in self._class_tables}
        for live, contents in watched:
            _refill(classes.get(id(live), live), contents)
        for holder, name, value in variables:
            _assign(holder, name, value)
        for array, data in arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    def _add_layer_class(self, kind: type, is_stock: bool, with_module: bool) -> None:
        """A library's class is taken on trust, but a program may have patched it or its module's constants."""
        package = package_of(kind)
        if not (is_stock or package == "gymnasium"):
            self._add(kind)
        elif package not in sys.stdlib_module_names:
            tables = [self._watch_class(kind)]
            if with_module and kind is not gymnasium.Env:
                tables.append(self._watch(vars(sys.modules[kind.__module__])))
            for name, value in (item for table in tables for item in sorted(_without_bookkeeping(table).items())):
                if isinstance(value, FunctionType):
                    self._note(name, _code_digest(value.__code__))
                elif isinstance(value, (*CONSTANTS, list, tuple, dict, np.ndarray)):
                    self._note(name, value)

    def _add(self, value: Any) -> None:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise NotSelfContainedError("too many shared values")
        if isinstance(value, CONSTANTS) and not isinstance(value, enum.Enum):
            self._note(value)
        elif isinstance(value, tuple | frozenset):
            self._note(len(value))
            self._add_each([type(value), *(value if isinstance(value, tuple) else sorted(value, key=repr))])
        elif isinstance(value, ModuleType):
            self._add_library(value.__name__.partition(".")[0], value.__name__)
        elif type(value).__name__ == "_tuplegetter":  # A field of a named tuple.
            self._note(value.__reduce__()[1][0])
        elif isinstance(value, property):
            self._add((value.fget, value.fset))
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif is_routine(value) and not isinstance(getattr(value, "__self__", None), ModuleType | None):
            if not is_global_generator(value.__self__):  # Each copy has its own state of those.
                self._add((value.__name__, value.__self__, getattr(value, "__func__", None)))
        elif is_routine(value) and is_library(package_of(value)) and not getattr(value, "__closure__", None):
            self._add_library(package_of(value), getattr(value, "__name__", ""))
        elif id(value) in self.places:
            self._note(self.places[id(value)])
        else:
            self.places[id(value)] = len(self.objects)
            self.objects.append(value)
            self._add_contents(value)

    def _add_each(self, values: Iterable[Any]) -> None:
        for value in values:
            self._add(value)

    def _add_library(self, package: str, name: str) -> None:
        if package not in PURE_PACKAGES:
            raise NotSelfContainedError(f"it uses {package}")
        self._note(package, name)

    def _add_contents(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._add_function(value)
        elif isinstance(value, type):
            self._add(value.__bases__)
            for name, member in sorted(_without_bookkeeping(self._watch_class(value)).items()):
                if name.strip("_").startswith(_OUTSIDE_STEPS) and isinstance(member, FunctionType):
                    self._put_off.append((name, member))
                else:
                    self._add((name, member))
        elif kind is dict:
            self._add_each(self._watch(value).items())
        elif kind in (list, deque, set):
            self._add_each(sorted(self._watch(value), key=repr) if kind is set else self._watch(value))
        elif kind is np.ndarray and not value.dtype.hasobject:
            if value.nbytes + sum(len(data) for _, data in self._arrays) > _MOST_BYTES:
                raise NotSelfContainedError("its shared arrays are too large to watch")
            self._arrays.append((value, value.tobytes()))
            self._note(value.shape, value.dtype, hashlib.blake2b(self._arrays[-1][1]).digest())
        elif kind is functools.partial:
            self._add((value.func, value.args, value.keywords))
        elif isinstance(value, enum.Enum):
            self._add((kind, value.name, value.value))
        elif is_plain_object(value) and not isinstance(value, gymnasium.Env):  # Or the program holds a copy.
            self._add((kind, *sorted(self._watch(vars(value)).items())))
        else:
            raise NotSelfContainedError(f"it shares a {kind.__name__}")

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if is_library(package_of(function)):  # A decorated function, or one that a library made of the user's.
            self._add_library(package_of(function), function.__name__)
            held = (_value_of(cell, "") for cell in function.__closure__ or ())
            self._add_each(each for each in held if isinstance(each, FunctionType))
            return
        self._note(_code_digest(code))
        self._named.update(names_in(code))
        self._add((function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())))
        self._add_each(sorted(self._watch(vars(function)).items()))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, *attributes in sorted(dotted_names(code)):
            if name in _SEE_EVERYTHING:
                raise NotSelfContainedError(f"it calls {name}")
            if name == "import":
                self._add_library(attributes[0].partition(".")[0], attributes[0])
            elif name not in code.co_cellvars:
                value = self._watch_variable(cells.get(name, function.__globals__), name)
                while isinstance(value, ModuleType) and attributes and attributes[0] in vars(value):
                    value = self._watch_variable(vars(value), attributes.pop(0))
                if value is not _MISSING:
                    self._add(value)

    def _watch(self, container: Any) -> Any:
        self._watched.append((container, container.copy()))
        return container

    def _watch_class(self, kind: type) -> Any:
        self._class_tables.append((kind, table := self._watch(vars(kind))))
        return table

    def _watch_variable(self, holder: Any, name: str) -> Any:
        value = _value_of(holder, name)
        if not any(holder is each and name == known for each, known, _ in self._variables):
            self._variables.append((holder, name, value))
        return value

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())


def is_plain_object(value: Any) -> bool:
    """Whether it is all in its attributes, and is of the user's class, or a space."""
    kind = type(value)
    if kind is SimpleNamespace or (isinstance(value, gymnasium.Space) and package_of(kind) == "gymnasium"):
        return True
    bases = [each for each in kind.__mro__ if package_of(each) not in ("abc", "typing", "gymnasium")][:-1]
    return bool(bases) and not any(is_library(package_of(each)) or vars(each).get("__slots__") for each in bases)


def _without_bookkeeping(table: Any) -> Any:
    """Python adds such entries to classes and modules by itself."""
    if not hasattr(table, "items"):
        return table
    return {
        key: value
        for key, value in table.items()
        if isinstance(value, FunctionType | staticmethod)
        or not (isinstance(key, str) and key.startswith(("__", "_abc_")))
    }


def _code_digest(code: CodeType) -> bytes:
    constants = [
        _code_digest(each)
        if isinstance(each, CodeType)
        else sorted(map(repr, each))
        if type(each) is frozenset
        else each
        for each in code.co_consts
    ]
    return hashlib.blake2b(repr((code.co_code, code.co_names, constants)).encode(), digest_size=8).digest()


def _value_of(holder: Any, name: str) -> Any:
    if type(holder) is not CellType:
        return holder.get(name, _MISSING)
    try:
        return holder.cell_contents
    except ValueError:
        return _MISSING


def _assign(holder: Any, name: str, value: Any) -> None:
    if type(holder) is CellType:
        if value is _MISSING:
            with suppress(ValueError):
                del holder.cell_contents
        else:
            holder.cell_contents = value
    elif value is _MISSING:
        holder.pop(name, None)
    else:
        holder[name] = value


def _refill(container: Any, contents: Any) -> None:
    """Of a container, or of a class with its attributes."""
    if isinstance(container, type):
        present, contents = _without_bookkeeping(vars(container)), _without_bookkeeping(contents)
        for name in present.keys() - contents.keys():
            delattr(container, name)
        for name, value in contents.items():
            if present.get(name, _MISSING) is not value:
                setattr(container, name, value)
    elif isinstance(container, MutableMapping):  # It may be a module's, which another thread is using.
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
