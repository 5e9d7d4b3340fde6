"""Follows the names that traced code uses, to every place that it can read or change."""

import builtins
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable
from enum import Enum
from operator import attrgetter, methodcaller
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import ReferenceType

from torch import Tensor, nn

from canter.accel.guards import places
from canter.accel.guards.catalog import Aside, Catalog
from canter.accel.guards.origins import CodeOrigin, Line, makes_generator, module_of, origin
from canter.accel.guards.places import ABSENT, FIELD, SLOT, is_immutable
from canter.accel.guards.symbols import Formulas
from canter.core.inspection import REGISTRIES, WRAPPERS, is_users_file

# With any of these, code may read an attribute that it does not name.
_REFLECTION = {
    *("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter"),
    *("methodcaller", "format", "format_map", "AttributeError"),
    *("asdict", "astuple", "fields", "replace", "copy", "deepcopy"),
}
_AUTOGRAD = {"grad", "backward", "requires_grad", "requires_grad_"}
_GRADIENT_SLOTS = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")
# What every module is asked for, and nobody replaces on one.
_MACHINERY = {"__class__", "__module__", "__setattr__", "_call_impl", "_compiled_call_impl", "modules", "named_modules"}
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__annotations__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_READ_BY_NAME = ("torch.", "canter.", "numpy", "collections", "functools", "enum")


class Reach:
    """Each name is followed before the code that uses it runs, so a place is seen with its value from before the call.

    A module's attributes are reported as they are read. For other objects, an attribute counts as read if the code
    that has run so far names it.
    """

    def __init__(self, formulas: Formulas, varying: Collection[str], aside: Aside) -> None:
        self.catalog = Catalog(formulas, varying, self._enter, aside)
        self.functions: set[CodeType] = set()  # The user's, whose closures are watched.
        self._values, self._add, self._root = self.catalog.values, self.catalog.add, self.catalog.root
        self._in_library = self.catalog.in_library
        # The places that a new name may lead on from.
        self._objects: list[int] = []
        self._closures: list[int] = []
        self._tensors: list[int] = []
        # The names that have been used so far.
        self._users_names: set[str] = set()
        self._library_names: set[str] = set()
        self._assigned: set[str] = set()
        self._variables: set[str] = set()
        self._reflects = self._differentiates = False

    def follow_line(self, line: Line, namespace: dict[str, Any], is_installed: bool) -> None:
        """For the user's code. An installed package's private globals may be caches, and `sys` tells it the version."""
        self._follow_names(line.attributes, line.assigned, line.matches or bool(line.names & _REFLECTION))
        if new := line.variables - self._variables:
            self._variables |= new
            for function in list(self._closures):
                self._follow_cells(function, new)
        for name in sorted(line.imports & sys.modules.keys()):
            self._root(sys.modules[name], name)
        for name, *attributes in line.globals:
            if is_installed and name.startswith("_"):
                self.catalog.undo.let_grow(self._values[self.catalog.add_global(namespace, name, in_library=True)])
            elif is_installed and name == "sys" and attributes and not attributes[0].startswith("std"):
                continue
            elif not makes_generator(namespace, name, attributes):
                self.follow_global(namespace, name, attributes, name not in line.uncalled or "isinstance" in line.names)

    def follow_global(self, namespace: dict[str, Any], name: str, attributes: Iterable[str], is_called: bool) -> None:
        index = self.catalog.add_global(namespace, name)
        value = self._values[index]
        if value is ABSENT and name in vars(builtins):
            self.catalog.add_builtin(index, is_called)
        for attribute in attributes:
            if not isinstance(value, ModuleType) or origin(value.__name__) is not CodeOrigin.LIBRARY:
                break
            value, name = getattr(value, attribute, None), f"{name}.{attribute}"
            self._root(value, name)

    def follow_function(self, code: CodeType) -> None:
        """For the user's. Python may have called it unnamed, as it does `backward`."""
        self._follow_names({code.co_name}, set(), reflects=False)

    def follow_library_function(self, code: CodeType, namespace: dict[str, Any], globals_: Iterable[str]) -> None:
        if new := {name for name in code.co_names if not name.startswith("__")} - self._library_names:
            self._library_names |= new
            for index in list(self._objects):
                if _has_library_class(self._values[index]):
                    self._follow_attributes(index, new)
            self._follow_gradients(new)
        for name in globals_:
            self.catalog.add_global(namespace, name, in_library=True)

    def follow_attribute(self, index: int, name: str, by_user: bool) -> None:
        """Of a module, which is being read."""
        module = self._values[index]
        if name == "__dict__":
            if by_user:
                for each in list(vars(module)):
                    self.follow_attribute(index, each, by_user)
                self._add(index, places.FIELD_NAMES, None)
        elif not self.catalog.has(index, FIELD, name) and name not in _MACHINERY:
            is_in_class = self._follow_class_attribute(type(module), name)
            if self._values[self._add(index, FIELD, name)] is ABSENT and not is_in_class:
                self._follow_class_attribute(type(module), name, even_if_absent=True)
                for registry in REGISTRIES:
                    self._add(index, FIELD, registry)

    def _enter(self, index: int) -> None:
        """Follows what it holds: all the items of a container, and the attributes that are named."""
        value = self._values[index]
        if isinstance(value, Enum) and self.catalog.places[index].access is not places.ROOT:
            self._root(value, str(value))  # Once, as members may refer to each other.
            return
        self.catalog.undo.keep(index)
        self._enter_contents(index, value)
        kind = type(value)
        if issubclass(kind, type):
            self._enter_class(index, value)
        elif issubclass(kind, nn.Module):  # It reports its attributes as they are read.
            self._enter_type(kind)
        elif _has_attributes(value):
            self._enter_type(kind)
            self._objects.append(index)
            library_names = self._library_names if _has_library_class(value) else set()
            self._follow_attributes(index, self._users_names | library_names)

    def _enter_contents(self, index: int, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            for position, key in enumerate(list(dict.keys(self.catalog.undo.before(value)))):
                for access in (places.ITEM,) if is_immutable(key) else (places.NTH_KEY, places.NTH_VALUE):
                    self._add(index, access, key if access is places.ITEM else position)
        elif issubclass(kind, list | deque | tuple):
            for position in range(len(value)):
                self._add(index, places.MEMBER if issubclass(kind, tuple) else places.INDEX, position)
        elif issubclass(kind, set | frozenset):
            for position, member in enumerate(value):
                if not places.is_plain_key(member):
                    self._add(index, places.NTH_MEMBER, position)
        elif kind is FunctionType:
            self._enter_function(index, value)
        elif kind in WRAPPERS or (kind is BuiltinFunctionType and value.__module__ is None):
            for part in WRAPPERS.get(kind, ["__self__"]):
                self._add(index, places.PART, part)
        elif kind in (attrgetter, methodcaller):
            self._follow_names(set(), set(), reflects=True)
        elif kind in (ReferenceType, MappingProxyType):
            self._add(index, places.REFERENT if kind is ReferenceType else places.PROXIED, None)
        elif issubclass(kind, Tensor):
            self._tensors.append(index)
            self._follow_gradient_slots(index)

    def _enter_type(self, kind: type) -> None:
        if origin(kind.__module__) is CodeOrigin.USER:
            self._root(kind, kind.__name__)

    def _enter_class(self, index: int, kind: type) -> None:
        if index in self._in_library or not (origin(kind.__module__) is CodeOrigin.USER or _is_canters(kind)):
            return
        self._objects.append(index)
        own = (
            each
            for owner in kind.__mro__
            if origin(owner.__module__) is CodeOrigin.USER
            for each in vars(owner).items()
        )
        special = {name for name, member in own if name.startswith("__") and isinstance(member, FunctionType)}
        self._follow_attributes(index, self._users_names | special)

    def _enter_function(self, index: int, function: FunctionType) -> None:
        if origin(module_of(function)) is not CodeOrigin.USER:  # It may wrap one of the user's.
            self._in_library.add(index)
            self._follow_cells(index, function.__code__.co_freevars)
            return
        self._in_library.discard(index)
        self.functions.add(function.__code__)
        self._closures.append(index)
        self._follow_cells(index, self._variables)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add(index, SLOT, name)

    def _follow_cells(self, index: int, names: Collection[str]) -> None:
        for position, name in enumerate(self._values[index].__code__.co_freevars):
            if name in names:
                access = places.FIXED_CELL if index in self._in_library else places.CELL
                self._add(self._add(index, places.CLOSURE, position), access, None, name)

    def _follow_names(self, names: set[str], assigned: set[str], reflects: bool) -> None:
        new = (names - self._users_names) | (assigned - self._assigned)
        if new or reflects > self._reflects:
            self._users_names |= names
            self._assigned |= assigned
            self._reflects |= reflects
            for index in list(self._objects):
                self._follow_attributes(index, new)
            self._follow_gradients(new)

    def _follow_attributes(self, index: int, names: set[str]) -> None:
        value = self._values[index]
        kind, fields = type(value), getattr(value, "__dict__", None)
        reads_any = self._reflects and index not in self._in_library
        if reads_any and fields is not None and not _is_code(value):
            self._add(index, places.FIELD_NAMES, None)
            names = names | {name for name in fields if not name.startswith("__")}
        if isinstance(value, type):
            for name in sorted(names):
                self._follow_class_attribute(value, name, even_if_absent=name in self._assigned)
            return
        classes = () if issubclass(kind, Tensor | FunctionType | ModuleType) else kind.__mro__[:-1]
        if reads_any:
            own = (owner for owner in classes if origin(owner.__module__) is CodeOrigin.USER)
            names = names | {name for owner in own for name in vars(owner) if not name.startswith(("__", "_abc"))}
        inherited = {name for owner in classes for name in names & vars(owner).keys()}
        for name in sorted(inherited | (names & self._assigned) | (names & set(fields or ()))):
            if name in inherited:
                self._follow_class_attribute(kind, name)
            if isinstance(getattr(kind, name, None), MemberDescriptorType) and name != "__dict__":
                self._add(index, SLOT, name)
            elif fields is not None:
                self._add(index, FIELD, name)

    def _follow_class_attribute(self, kind: type, name: str, even_if_absent: bool = False) -> bool:
        """In every base, for `super()`. Returns whether any has it."""
        is_there = any(name in vars(owner) for owner in kind.__mro__)
        for owner in kind.__mro__ if (is_there or even_if_absent) and name not in _BOOKKEEPING else ():
            is_users = origin(owner.__module__) is CodeOrigin.USER
            if is_users or (
                name in vars(owner) and owner.__module__.startswith(("canter.", "torch.nn.", "torch.optim."))
            ):
                self._add(self._root(owner, owner.__name__), FIELD, name, in_library=not is_users)
        return is_there

    def _follow_gradients(self, names: set[str]) -> None:
        if not self._differentiates and names & _AUTOGRAD:
            self._differentiates = True
            for index in list(self._tensors):
                self._follow_gradient_slots(index)

    def _follow_gradient_slots(self, index: int) -> None:
        tensor = self._values[index]
        if self._differentiates and tensor.is_floating_point() and tensor.is_leaf:
            for name in ("requires_grad", *_GRADIENT_SLOTS * tensor.requires_grad):
                self._add(index, SLOT, name)


def _has_attributes(value: Any) -> bool:
    """That could change, unlike those of a library's modules, functions and operators."""
    kind = type(value)
    if issubclass(kind, ModuleType | FunctionType):
        return origin(module_of(value)) is CodeOrigin.USER
    if kind in (OrderedDict, defaultdict, deque) or kind in WRAPPERS or kind.__module__ == "torch._ops":
        return False
    return places.is_transparent(kind) or issubclass(kind, Tensor | Enum)


def _is_canters(kind: type) -> bool:
    return kind.__module__.startswith("canter.")


def _is_code(value: Any) -> bool:
    """Whether its attributes are taken to be read only by name. An installed module's lead to whole libraries."""
    if type(value) is ModuleType:
        return not is_users_file(vars(value).get("__file__") or "")
    return isinstance(value, Tensor | FunctionType) or (isinstance(value, type) and _is_canters(value))


def _has_library_class(value: Any) -> bool:
    """Whether a library's code may know its attributes by name."""
    kinds = () if isinstance(value, type | Tensor) else type(value).__mro__
    return any(kind.__module__.startswith(_READ_BY_NAME) for kind in kinds)
