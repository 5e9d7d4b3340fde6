"""Gives objects the state that an outline's entries describe: in place wherever they have a fitting part."""

import copy
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.utils.prune  # So that its hooks are found, though the user's `learn` has yet to import it.
from torch import Tensor, nn

from canter.core.inspection import MISSING, REGISTRIES, is_function, is_users
from canter.state.code import name_of
from canter.state.kinds import CANTERS_RECORDS, decode, generator_with, is_plain
from canter.state.outline import Entry, Outline, parts_of
from canter.state.parts import (
    CONTAINERS,
    attributes_of,
    averaging_from,
    blank,
    class_of,
    fill,
    handle_for,
    hook_of,
    match_parametrizations,
    set_attribute,
    set_gradient_hooks,
)

_TORCHS_PARTS = ("torch.nn.modules.", "torch.nn.utils.", "torch.optim.", "torch.distributions.")
_CORE = ("records", "random", "spaces", "schedule")
_CANTERS_PARTS = ("canter.nets.", "canter.maths.", *(f"canter.core.{each}" for each in _CORE), *CANTERS_RECORDS)
_LOCKS = {"lock": threading.Lock, "RLock": threading.RLock}
_STANDARD = {name_of(each): each for each in (*CONTAINERS, np.ndarray, functools.partial, int, float, bool, str)}


class Restoration:
    """A place without an entry keeps what it has. Nothing is imported, and no constructor runs."""

    def __init__(
        self,
        present: Outline,
        entries: Mapping[str, Entry],
        read_data: Callable[[str], Any],
        definitions: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        """`read_data` gives a place's tensor or array, or MISSING. `definitions` is the user's code, by name."""
        self.gaps: list[str] = []  # The places that could not be given their value.
        self._present, self._entries, self._read_data, self._device = present, entries, read_data, device
        self._definitions = definitions
        self._done: dict[str, Any] = dict(present.elsewhere)

    def value_at(self, place: str) -> Any:
        """Restores all that is at a place and within it, and gives what belongs there."""
        if place not in self._done:
            present = self._present.entries.get(place, {"kind": "nothing"})
            entry, old = self._entries.get(place, present), self._present.values.get(place, MISSING)
            own = MISSING if present["kind"] != entry["kind"] or present.get("view") != entry.get("view") else old
            self._done[place] = old  # For a part that refers back to it.
            if (value := self._restore(place, entry, own)) is not MISSING:
                self._done[place] = value
            elif place in self._entries and entry["kind"] != "outside" and not entry.get("built"):
                self.gaps.append(place)
        return self._done[place]

    def _restore(self, place: str, entry: Entry, own: Any) -> Any:
        """`own` is what the place has now, if that is of the right kind and not another place's."""
        is_stored = place in self._entries
        match entry["kind"]:
            case "same":
                if (value := self.value_at(entry["as"])) is MISSING:
                    return self._done[place]  # The gap is the other place's.
                return value
            case "object" | "code":
                return self._object(place, entry, own)
            case "tensor":
                return self._tensor(place, entry, own)
            case "sparse" if f"{place}.values" in self._entries:
                parts = [self.value_at(part) for part in parts_of(place, entry)]
                listed = torch.sparse_coo_tensor(parts[0], parts[1], entry["shape"], check_invariants=True).coalesce()
                return listed.to_sparse_csr() if entry["is_csr"] else listed
            case "method":
                owner = self.value_at(f"{place}.__self__")
                if "__func__" in entry.get("attributes", ()):
                    return _bound(self.value_at(f"{place}.__func__"), owner, own)
                return _method(owner, entry["name"], own)
            case "handle":
                hook = self.value_at(f"{place}.hook")
                return own if own is not MISSING and hook_of(own) is hook else handle_for(hook, self._done.values())
            case "averaging" if is_stored:
                return averaging_from(entry["recipe"])
            case "value" if is_stored:
                value = decode(entry["value"])
                return own if type(own) is type(value) and repr(own) == repr(value) else value
            case "array" if is_stored:
                return _array(self._read_data(place), own)
            case "generator" if is_stored:
                return generator_with(entry["state"], entry["of"], own)
            case "count" if is_stored:
                return itertools.count(*entry["from"])
            case "outside" if is_stored and own is MISSING and entry["name"] in _LOCKS:
                return _LOCKS[entry["name"]]()
            case "outside" if is_stored and own is MISSING and entry["name"] == "ReferenceType":
                return None  # As if what it referred to had gone.
        return self._read_data(place) if is_stored else own

    @torch.no_grad()
    def _tensor(self, place: str, entry: Entry, own: Any) -> Any:
        tensor = own
        if "view" in entry:
            base, stride, offset = entry["view"]
            if not isinstance(whole := self.value_at(base), Tensor):
                return MISSING
            if own is MISSING or own.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
                tensor = whole.detach().as_strided(entry["shape"], stride, offset)
        elif place in self._entries:
            if not isinstance(data := self._read_data(place), Tensor):
                return MISSING
            tensor = self._filled(entry, data, own)
        if tensor is MISSING:
            return MISSING
        self._done[place] = tensor
        if place in self._entries and tensor.is_leaf and tensor.requires_grad != entry["requires_grad"]:
            tensor.requires_grad_(entry["requires_grad"])
        parts = {name: self.value_at(f"{place}.{name}") for name in entry.get("attributes", ())}
        for name, value in (dict.fromkeys(entry.get("gone", ()), MISSING) | parts).items():
            if name not in ("grad", "grad_hooks") and not hasattr(type(tensor), name):
                set_attribute(tensor, name, value)
        if parts.get("grad", MISSING) is not MISSING:
            tensor.grad = parts["grad"]
        if (hooks := parts.get("grad_hooks", () if "grad_hooks" in entry.get("gone", ()) else MISSING)) is not MISSING:
            set_gradient_hooks(tensor, hooks)
        return tensor

    def _filled(self, entry: Entry, data: Tensor, own: Any) -> Tensor:
        is_alike = isinstance(own, Tensor) and isinstance(own, nn.Parameter) == entry["parameter"]
        device = own.device if isinstance(own, Tensor) else "cpu" if entry.get("on_host") else self._device
        if is_alike and (own.shape, own.dtype) == (data.shape, data.dtype):
            with suppress(RuntimeError):  # Several of an expanded tensor's elements are one.
                own.detach().copy_(data)
                return own  # type: ignore[no-any-return]
        order = entry.get("order", range(data.dim()))
        tensor = torch.empty_permuted(data.shape, list(order), dtype=data.dtype, device=device).copy_(data)
        return nn.Parameter(tensor, entry["requires_grad"]) if entry["parameter"] else tensor

    def _object(self, place: str, entry: Entry, own: Any) -> Any:
        present = self._present.entries.get(place, {})
        may_be_renamed = place == "self" or (entry.get("built") and entry["kind"] == "object")
        is_alike = own is not MISSING and (present["name"] == entry["name"] or may_be_renamed)
        definition = (own if entry["kind"] == "code" else class_of(own)) if is_alike else self._find(entry["name"])
        if definition is MISSING:
            return MISSING
        if isinstance(definition, type) and entry["kind"] == "object":
            if issubclass(definition, tuple | frozenset | functools.partial):
                return self._immutable(place, entry, definition, own if is_alike else MISSING)
            fits = is_alike and present.get("maxlen") == entry.get("maxlen")
            target = own if fits else blank(definition, entry.get("maxlen"))
        else:
            target = own if is_alike else _function(definition, entry)
            if not (isinstance(target, FunctionType) and is_users(target)):
                return target  # A file must not write into a module, a class or a library's function.
        self._done[place] = target
        if self._lacks_a_part(place, entry, is_new=target is not own):
            self._done[place] = self._present.values.get(place, MISSING)
            return MISSING
        if "items" in entry or ("values" in entry and place in self._entries):
            _fill(target, self._keys_and_items(place, entry))
        return self._with_attributes(place, entry, target, is_new=target is not own)

    def _lacks_a_part(self, place: str, entry: Entry, is_new: bool) -> bool:
        """An object that is there already does without an attribute. A container cannot, nor can a new object."""
        parts = parts_of(place, entry) if is_new else [place + step for step in entry.get("items", ())]
        absent = [part for part in parts if self.value_at(part) is MISSING]
        return not self._entries.keys().isdisjoint(absent)

    def _with_attributes(self, place: str, entry: Entry, target: Any, is_new: bool) -> Any:
        values = {name: self.value_at(f"{place}.{name}") for name in entry.get("attributes", ())}
        values = {name: value for name, value in values.items() if value is not MISSING}
        if isinstance(target, nn.Module) and place in self._entries and not entry.get("built"):
            _register(target, entry, values)
        held = attributes_of(target) if values or "gone" in entry else {}
        changes = {name: value for name, value in values.items() if not _is_same(held.get(name, MISSING), value)}
        changes |= {name: MISSING for name in entry.get("gone", ()) if name in held}
        if "_extra_state" in values and f"{place}._extra_state" in self._entries:
            changes["_extra_state"] = values["_extra_state"]
        is_frozen = getattr(getattr(type(target), "__dataclass_params__", None), "frozen", False)
        if changes and is_frozen and not is_new:  # Others may hold it, and count on that.
            target = copy.copy(target)
        for name, value in changes.items():
            set_attribute(target, name, value)
        if isinstance(target, nn.Module):
            match_parametrizations(target)
        return target

    def _immutable(self, place: str, entry: Entry, cls: type, own: Any) -> Any:
        if issubclass(cls, functools.partial):
            function, args, keywords = (self.value_at(f"{place}.{name}") for name in ("func", "args", "keywords"))
            if own is not MISSING and own.func is function and own.args is args and own.keywords is keywords:
                return own
            if not is_function(function):  # A file must not choose the arguments of a constructor.
                return MISSING
            return functools.partial(function, *args, **keywords)
        if self._lacks_a_part(place, entry, is_new=False):
            return MISSING
        items = self._keys_and_items(place, entry)
        if own is not MISSING and _is_same(tuple(own), tuple(items)):
            return own
        base: Any = tuple if issubclass(cls, tuple) else frozenset
        return base.__new__(cls, items)

    def _keys_and_items(self, place: str, entry: Entry) -> list[Any]:
        """A dict's are pairs."""
        if "values" in entry:
            items = list(map(decode, entry["values"]))
        else:
            items = [None if (item := self.value_at(place + step)) is MISSING else item for step in entry["items"]]
        if "keys" not in entry:
            return items
        if entry["keys"] is None:
            return list(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        return list(zip(map(decode, entry["keys"]), items, strict=True))

    def _find(self, name: str) -> Any:
        """Among the user's code, what is there already, and the libraries' layers, optimisers and activations."""
        if found := self._definitions.get(name) or _STANDARD.get(name) or self._held_definitions.get(name):
            return found
        module, _, last = name.partition(":")
        if module.startswith((*_TORCHS_PARTS, *_CANTERS_PARTS)) and module in sys.modules:
            found = vars(sys.modules[module]).get(last)
            return found if isinstance(found, type) and name_of(found) == name else MISSING
        found = vars(nn.functional).get(last) if module.startswith("torch.") else None
        found = vars(torch).get(last) if module == "torch" and hasattr(Tensor, f"{last}_") else found
        return found if is_function(found) and name_of(found) == name else MISSING

    @functools.cached_property
    def _held_definitions(self) -> dict[str, Any]:
        return _definitions_in(self._present)


def carry_over(source: Outline, target: Outline, places: Iterable[str], device: torch.device) -> None:
    """Gives one object what another has at these places."""
    entries = {place: source.entries[place] for place in places}
    for place in entries.keys() & target.entries.keys():
        entries[place] = with_gone(entries[place], target.entries[place].get("attributes", ()))
    Restoration(target, entries, source.values.get, _definitions_in(source), device).value_at("self")


def with_gone(entry: Entry, attributes: Iterable[str]) -> Entry:
    """Notes which of these attributes the object has lost."""
    gone = [name for name in attributes if name not in entry.get("attributes", ())]
    return entry | {"gone": gone} if gone else entry


def _definitions_in(outline: Outline) -> dict[str, Any]:
    held = [*map(class_of, outline.of_kind("object").values()), *outline.of_kind("code").values()]
    return {name_of(each): each for each in held}


def _is_same(old: Any, new: Any) -> bool:
    """Hooks are listed in a new tuple each time."""
    if type(old) is type(new) is tuple and old is not new:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (is_plain(old) and type(old) is type(new) and repr(old) == repr(new))


def _method(owner: Any, name: str, own: Any) -> Any:
    """A file may choose only among the user's own methods."""
    if own is not MISSING and getattr(own, "__name__", "") == name:
        return own if own.__self__ is owner else getattr(owner, name, MISSING)
    function = getattr(type(owner), name, None)
    is_known = name == "forward" or (isinstance(function, FunctionType) and is_users(function))
    return getattr(owner, name, MISSING) if is_known else MISSING


def _bound(function: Any, owner: Any, own: Any) -> Any:
    if own is not MISSING and own.__self__ is owner and getattr(own, "__func__", None) is function:
        return own
    is_known = isinstance(function, FunctionType) and is_users(function) and owner is not MISSING
    return MethodType(function, owner) if is_known else MISSING


def _array(data: Any, own: Any) -> Any:
    if own is not MISSING and (own.shape, own.dtype) == (data.shape, data.dtype):
        if own.flags.writeable:
            own[...] = data
        if own.flags.writeable or np.array_equal(own, data):
            return own
    return data.copy()


def _function(definition: Any, entry: Entry) -> Any:
    """A function with a closure of its own, if it has state; any other code as it is."""
    if isinstance(definition, FunctionType) and definition.__closure__ and "attributes" in entry:
        cells = zip(definition.__code__.co_freevars, definition.__closure__, strict=True)
        closure = tuple(CellType() if name in entry["attributes"] else cell for name, cell in cells)
        return FunctionType(definition.__code__, definition.__globals__, None, definition.__defaults__, closure)
    if isinstance(definition, tuple):
        code, scope = definition
        return FunctionType(code, scope, closure=tuple(CellType([]) for _ in code.co_freevars))
    return definition


def _fill(container: Any, items: list[Any]) -> None:
    held = list(container.items() if isinstance(container, dict) else container)
    if not _is_same(tuple(held), tuple(items)):
        fill(container, items)


def _register(module: nn.Module, entry: Entry, values: Mapping[str, Any]) -> None:
    """Says which attributes are weights, buffers and layers, and in what order."""
    for registry in REGISTRIES:
        held, wanted = vars(module)[registry], [name for name in entry.get(registry, ()) if name in values]
        if [name for name in held if name in values] != wanted:
            for name in [name for name in held if name in values]:
                del held[name]
            for name in wanted:
                vars(module).pop(name, None)
                held[name] = values[name]
    module._non_persistent_buffers_set.update(entry["transient"])
