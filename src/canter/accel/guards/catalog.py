"""The places that a trace has reached, each with its value from before the call.

What keeps its state where no watch can see it, or would cost too much to watch, is refused.
"""

import builtins
import functools
from collections import deque
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor, nn

from canter.accel.graph import NotCompilableError
from canter.accel.guards import places
from canter.accel.guards.origins import CodeOrigin, is_generator, is_system, module_of, origin
from canter.accel.guards.places import (
    FIELD,
    ITEM,
    SLOT,
    Access,
    Place,
    describe,
    is_immutable,
    is_transparent,
)
from canter.accel.guards.symbols import CONVERSIONS, Formulas, pinned, stand_in_for_math
from canter.accel.guards.undo import Undo
from canter.accel.restrictions import restoring_generators
from canter.core.inspection import REGISTRIES, WRAPPERS

MAX_PLACES = 50_000
MAX_ARRAY_BYTES = 2**22  # Comparing more at each call would cost what compiling saves.

_UNDERSTOOD = (
    *(dict, list, tuple, set, frozenset, deque, bytearray, MappingProxyType, Tensor, np.ndarray),
    *(type, ModuleType, FunctionType, BuiltinFunctionType, CellType, ReferenceType),
)
_DESCRIPTORS = ("_descriptor", "method-wrapper", "_tuplegetter")
_STATELESS_LIBRARIES = ("torch", "numpy", "typing", "types", "operator")  # Where their objects are written in C.
Aside = Callable[..., None]
"""`aside(function, *args)` makes a call that is no part of the traced method, unless another thread asks."""

_CACHED_FUNCTION = type(functools.cache(len))
_BUILTINS = vars(builtins)
_OPERATORS = ("call", "iter", "next", "len", "getitem", "setitem", "contains", "enter", "exit", "str", "repr", "eq")


class Catalog:
    """Until `undo` puts them back, it swaps some of the values for stand-ins, which report how they are used."""

    def __init__(
        self, formulas: Formulas, varying: Collection[str], enter: Callable[[int], None], aside: Aside
    ) -> None:
        """Numbers whose labels are `varying` become symbols. `enter` is given each place whose value holds more."""
        self.places: list[Place] = []
        self.values: list[Any] = []
        self.undo = Undo(self.places, self.values)
        self.first: dict[int, int] = {}  # The first place of each of the values' `identities`.
        self.in_library: set[int] = set()  # Places that only a library's own code reads. They are never refused.
        self._formulas, self._varying, self._enter, self._aside = formulas, varying, enter, aside
        self._known: dict[tuple[int, int, Any], int] = {}
        self._left_real: set[int] = set()  # Globals that name a built-in type as a value.

    def has(self, owner: int, access: Access, key: Any) -> bool:
        return (owner, id(access), key) in self._known

    def root(self, value: Any, label: str, *, is_own: bool = False) -> int:
        key = -1, id(value), None
        if key not in self._known:
            self._known[key] = len(self.places)
            self._found(Place(-1, places.ROOT, value, label, is_own), value)
        return self._known[key]

    def add(self, owner: int, access: Access, key: Any, label: str = "", in_library: bool | None = None) -> int:
        if not self.has(owner, access, key):
            self._known[owner, id(access), key] = index = len(self.places)
            if in_library or (in_library is None and owner in self.in_library):
                self.in_library.add(index)
            parent = self.places[owner]
            place = Place(owner, access, key, label or _label(parent, access, key), parent.is_own)
            self._found(place, self.undo.value_before(place))
        return self._known[owner, id(access), key]

    def add_global(self, namespace: dict[str, Any], name: str, in_library: bool = False) -> int:
        key = -1, id(namespace), places.GLOBALS
        if key not in self._known:
            self._known[key] = len(self.places)
            self.places.append(Place(-1, places.GLOBALS, namespace, "", is_own=False))
            self.values.append(namespace)
        return self.add(self._known[key], ITEM, name, name, in_library)

    def add_builtin(self, shadow: int, is_called: bool) -> None:
        """`shadow` is the absent global of its name. A stand-in for `float` is good for calling, but is not `float`."""
        name = self.places[shadow].key
        self.add_global(_BUILTINS, name)
        if not (self._varying and name in CONVERSIONS):
            return
        if not is_called:
            self._left_real.add(shadow)
            self.undo.put_back(shadow)
        elif shadow not in self._left_real and self.undo.can_replace(shadow):
            self.undo.replace(shadow, CONVERSIONS[name])
        if name == "type" and shadow in self._left_real:
            raise NotCompilableError("it may ask for the exact type of a number")

    def _found(self, place: Place, value: Any) -> None:
        index, undo = len(self.places), self.undo
        require_describable(place, value, index)
        self.places.append(place)
        self.values.append(value)
        place.description = describe(value)
        place.twins = tuple(self.first.setdefault(each, index) for each in places.identities(value))
        varies = place.label in self._varying and places.is_numeric(value)
        if varies and self._swap(index, lambda: self._formulas.variable(index, value)):
            place.is_input, place.description = True, places.describe_input(value)
            return
        if places.holds_nothing(value):
            return
        if index not in self.in_library:
            if type(value) is _CACHED_FUNCTION and self._swap(index, lambda: self._reporting_results(index)):
                return
            if not (is_immutable(value) or self._is_watchable(index)):
                return
            if self._varying and (stand_in := stand_in_for_math(value)) and undo.can_replace(index):
                undo.replace(index, stand_in)
        if place.twins[:1] in ((), (index,)):
            self._enter(index)

    def _is_watchable(self, index: int) -> bool:
        """What is not is refused. If it only lies in a container, the refusal waits until it is used."""
        place, value = self.places[index], self.values[index]
        try:
            require_watchable(place, value)
        except NotCompilableError:
            refuse = functools.partial(self._aside, require_watchable, place, value)
            may_wait = not (self._is_named(place) or isinstance(value, Tensor | nn.Module))
            if may_wait and self._swap(index, lambda: tripwire(value, refuse)):
                return False
            raise
        return True

    def _is_named(self, place: Place) -> bool:
        """Whether it was found because the code reads that very place."""
        if place.owner < 0 or self.places[place.owner].access is places.GLOBALS:
            return True
        return issubclass(type(self.values[place.owner]), nn.Module | CellType)

    def _swap(self, index: int, make: Callable[[], Any]) -> bool:
        """Whether the place has a stand-in afterwards."""
        if self.undo.is_replaced(index):
            return True
        if can_replace := self.undo.can_replace(index):
            self.undo.replace(index, make())
        return can_replace

    def _reporting_results(self, index: int) -> Callable[..., Any]:
        """Stands for a function under `functools.cache`. Each result is a place, and is read by calling it again."""

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = pinned((args, kwargs))
            self._aside(self._add_result, index, args, kwargs)
            return self.values[index](*args, **kwargs)

        return call

    def _add_result(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function, label = self.values[index], self.places[index].label
        if not all(map(places.is_plain_key, (*args, *kwargs.values()))):
            raise NotCompilableError(f"it uses the cache of {label}, whose keys are not plain constants")
        was_empty, before = not function.cache_info().currsize, torch.get_rng_state()
        try:
            with restoring_generators():
                self.add(index, places.RESULT, (args, tuple(kwargs.items())), f"{label}()")
                if not torch.equal(before, torch.get_rng_state()):
                    raise NotCompilableError(f"it fills the cache of {label} at random")
        except NotCompilableError:
            if was_empty:  # The eager call draws again.
                function.cache_clear()
            raise


def _label(parent: Place, access: Access, key: Any) -> str:
    if access is FIELD and key in REGISTRIES:
        return parent.label
    if access in (FIELD, SLOT) or (access is ITEM and parent.key in REGISTRIES):
        return f"{parent.label}.{key}"
    is_indexed = access in (ITEM, places.INDEX, places.MEMBER, places.NTH_VALUE)
    return f"{parent.label}[{key!r}]" if is_indexed else parent.label


def require_describable(place: Place, value: Any, index: int) -> None:
    if index == MAX_PLACES or (type(value) is np.ndarray and value.nbytes > MAX_ARRAY_BYTES):
        raise _refusal(place, "is too large to watch for changes. Keep it in a tensor")
    if issubclass(type(value), Tensor) and value.layout != torch.strided:
        raise _refusal(place, "is sparse")


def require_watchable(place: Place, value: Any) -> None:
    if is_generator(value):
        raise NotCompilableError(f"it draws from `{place.label}`. Draw from its `Random` argument")
    kind = type(value)
    if issubclass(kind, Tensor) and not value.is_leaf:
        raise _refusal(
            place,
            "was computed from weights in an earlier call. Detach it, or compute it where it is used, "
            "as `torch.nn.utils.parametrize` does",
        )
    if issubclass(kind, torch.jit.ScriptModule):
        raise _refusal(place, "is scripted, and so hides its attributes. Use the plain module")
    if _hides_state(value):
        raise _refusal(place, "may read or change what compiled code cannot follow. Use it outside the method")


def _hides_state(value: Any) -> bool:
    kind = type(value)
    if is_system(value) or (kind is BuiltinFunctionType and origin(value.__module__) is CodeOrigin.USER):
        return True
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return not all(map(is_immutable, value.flat))
    is_known = issubclass(kind, _UNDERSTOOD) or kind in WRAPPERS or kind.__name__.endswith(_DESCRIPTORS)
    return not (is_known or is_transparent(kind) or (module_of(value) or "").startswith(_STATELESS_LIBRARIES))


def _refusal(place: Place, fault: str) -> NotCompilableError:
    return NotCompilableError(f"it uses {place.label}, which {fault}")


def tripwire(value: Any, alarm: Callable[[], None]) -> Any:
    """Calls `alarm` before any use of the value. A config may hold a logger that the method never touches."""

    def forwarding(function: Callable[..., Any]) -> Callable[..., Any]:
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            alarm()
            return function(value, *args, **kwargs)

        return method

    functions: dict[str, Any] = {
        "__getattribute__": getattr,
        "__setattr__": setattr,
        "__bool__": bool,
        "__hash__": hash,
    }
    functions |= {f"__{name}__": getattr(type(value), f"__{name}__", None) for name in _OPERATORS}
    return type("Tripwire", (), {name: forwarding(each) for name, each in functions.items() if each})()
