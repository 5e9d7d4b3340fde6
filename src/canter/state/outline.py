"""Everything that some objects hold at one moment, as an entry for each place, and which of those a method may read."""

import json
import pickle
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.inspection import REGISTRIES, cached, functions_in, is_library, is_standard, is_users, package_of
from canter.state.code import Variable, name_of, names_set_by_libraries, uses_of, variables_of
from canter.state.kinds import encode, generator_kind, generator_state, is_plain, kind_of
from canter.state.parts import (
    FORWARD_HOOKS,
    WITH_KWARGS,
    attributes_of,
    averaging_recipe,
    class_of,
    gradient_hooks,
    hook_of,
)

Entry: TypeAlias = dict[str, Any]
"""JSON: the `kind` of value, and all about it but its bytes and what is in its `attributes` and `items`."""


THREAD_LOCAL = "threading.local"  # The name in the entry of one, whatever its class.
_MOST_SEPARATE_ITEMS = 16  # More plain values than this are written into their container's own entry.
_MOST_ITEMS_SKIMMED = 256
_CALLED_UNNAMED = (
    "forward",
    "__call__",
    "__get__",
    "__getitem__",
    "__iter__",
    "__next__",
    "__len__",
    "__matmul__",
    "__rmatmul__",
)


class Outline:
    """A place is named as Python would reach it: `self.layers[0].weight`.

    An object that is held in several places is described at one, which the others name. That is its name in
    `state_dict` if it has one, and otherwise its shortest.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        without: Collection[str] = (),
        elsewhere: Mapping[str, Any] | None = None,
        skim: bool = False,
    ) -> None:
        """The places in `without` are not entered. The objects in `elsewhere` are another's, and only named.

        With `skim`, an attribute that is a long container counts as empty, and is listed in `skimmed`.
        """
        self.skimmed: dict[str, Any] = {}
        self._skims = skim
        self.elsewhere = elsewhere or {}
        self.entries: dict[str, Entry] = {}
        self.values: dict[str, Any] = {}
        self.users: set[str] = set()  # The places that the user's code fills, and not Canter's or PyTorch's.
        self._registered = dict(_registered(roots, without))
        self._places = {id(value): place for place, value in self._registered.items()}
        self._places |= {id(value): place for place, value in self.elsewhere.items()}
        self._storages: dict[int, str] = {}
        self._without, self._waiting = without, deque[str]()
        for place, value in roots.items():
            self._add(place, value, by_user=True)
        while self._waiting:
            place = self._waiting.popleft()
            self.entries[place] = self._describe(place, self.values[place])
        for place, value in self.values.items():
            if self.entries[place]["kind"] == "tensor":
                self._note_view(place, value)

    def of_kind(self, *kinds: str) -> dict[str, Any]:
        return {place: self.values[place] for place, entry in self.entries.items() if entry["kind"] in kinds}

    def data(self, place: str) -> Array:
        """The bytes of a tensor or an array."""
        if isinstance(value := self.values[place], Tensor):
            dense = value.detach().resolve_conj().cpu()
            return torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten()).view(torch.uint8).numpy()
        return np.frombuffer(value.tobytes(), np.uint8)

    def mark(self, place: str, with_data: bool = True) -> str:
        """A checksum, which differs once the place has changed."""
        entry = self.entries[place]
        contents = _contents(self.values[place]) if entry["kind"] == "opaque" else b""
        data = self.data(place).data if with_data and entry["kind"] in ("tensor", "array") else b""
        return f"{zlib.crc32(repr(entry).encode()):x}.{zlib.crc32(contents or data):x}"

    def _add(self, place: str, value: Any, by_user: bool) -> None:
        self.values[place] = value
        if by_user:
            self.users.add(place)
        if is_plain(value):
            self.entries[place] = {"kind": "value", "value": encode(value)}
        elif (first := self._places.setdefault(id(value), place)) != place and not _is_fixed_code(value):
            self.entries[place] = {"kind": "same", "as": first}
        else:
            self._waiting.append(place)

    def _describe(self, place: str, value: Any) -> Entry:
        entry: Entry = {"kind": (kind := kind_of(value))}
        match kind:
            case "tensor":
                entry |= _describe_tensor(value)
                self._add_attributes(place, entry, vars(value) | _gradient_parts(value))
            case "sparse":
                entry |= {"shape": list(value.shape), "is_csr": not value.is_sparse}
                listed = value.detach().to_sparse_coo().coalesce()
                self._add_attributes(place, entry, {"indices": listed.indices(), "values": listed.values()})
            case "array":
                entry |= {"dtype": repr(np.lib.format.dtype_to_descr(value.dtype)), "shape": list(value.shape)}
            case "generator":
                entry |= {"of": generator_kind(value), "state": generator_state(value)}
            case "count":
                entry["from"] = json.loads(f"[{repr(value).partition('(')[2][:-1]}]")
            case "code":
                entry["name"] = name_of(value)
                self._add_attributes(place, entry, {} if _is_fixed_code(value) else attributes_of(value))
            case "averaging":
                entry["recipe"] = averaging_recipe(value)
            case "handle":
                self._add_attributes(place, entry, {"hook": hook_of(value)})
            case "method":
                entry["name"] = getattr(value, "__name__", "")
                self._add_attributes(place, entry, _parts_of_method(value))
            case "object":
                entry["name"] = name_of(class_of(value))
                self._add_attributes(place, entry, attributes_of(value))
                self._add_items(place, entry, value)
                if isinstance(value, nn.Module):
                    entry |= {name: list(vars(value)[name]) for name in REGISTRIES if vars(value)[name]}
                    entry["transient"] = sorted(value._non_persistent_buffers_set)
            case _:
                entry["name"] = THREAD_LOCAL if isinstance(value, threading.local) else type(value).__name__
        return entry

    def _add_attributes(self, place: str, entry: Entry, attributes: dict[str, Any]) -> None:
        if not attributes:
            return
        cls = type(self.values[place])
        is_all_users = place in self.users and (place not in self._registered or entry["kind"] == "sparse")
        entry["attributes"] = list(attributes)
        for name, value in attributes.items():
            if (inner := f"{place}.{name}") not in self._without:
                self._add(inner, value, is_all_users or _is_users_attribute(cls, name))

    def _add_items(self, place: str, entry: Entry, value: Any) -> None:
        if not isinstance(value, list | tuple | dict | set | frozenset | deque | bytearray | np.ndarray):
            return
        if self._skims and len(value) > _MOST_ITEMS_SKIMMED and "." in place and not place.endswith("]"):
            self.skimmed[place] = value
            return
        items = list(value.values() if isinstance(value, dict) else value)
        steps = [f"[{index}]" for index in range(len(items))]
        if isinstance(value, deque | np.ndarray):
            entry["maxlen"] = value.maxlen if isinstance(value, deque) else len(value)
        if isinstance(value, dict) and all(map(is_plain, value)):
            entry["keys"], steps = list(map(encode, value)), [f"[{key!r}]" for key in value]
        elif isinstance(value, dict):
            entry["keys"], items = None, [*value, *items]
            steps = [f".keys(){step}" for step in steps] + steps
        if isinstance(value, set | frozenset) and all(map(is_plain, items)):
            entry["values"] = sorted(map(encode, items), key=repr)
        elif len(items) > _MOST_SEPARATE_ITEMS and all(map(is_plain, items)):
            entry["values"] = list(map(encode, items))
        else:
            entry["items"] = steps
            for step, item in zip(steps, items, strict=True):
                self._add(place + step, item, place in self.users)

    def _note_view(self, place: str, tensor: Tensor) -> None:
        """A tensor that looks into the memory of another is stored as where it looks."""
        if not self._storages:
            tensors = sorted(self.of_kind("tensor").items(), key=lambda each: isinstance(each[1], nn.Parameter))
            self._storages = {0: ""} | {each.data_ptr(): place for place, each in tensors if _is_whole(each)}
        if not isinstance(tensor, nn.Parameter):
            base = self._storages.get(tensor.untyped_storage().data_ptr())
            if base and base != place and self.values[base].dtype == tensor.dtype:
                self.entries[place]["view"] = [base, list(tensor.stride()), tensor.storage_offset()]


def parts_of(place: str, entry: Entry) -> list[str]:
    """The places directly inside one."""
    return [f"{place}.{name}" for name in entry.get("attributes", ())] + [
        place + each for each in entry.get("items", ())
    ]


def _registered(roots: Mapping[str, Any], without: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The layers and weights that PyTorch knows of."""
    seen: set[int] = set()

    def within(place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if value is not None and id(value) not in seen and place not in without:
            seen.add(id(value))
            yield place, value
            if isinstance(value, nn.Module) and kind_of(value) == "object":
                for name, each in (item for registry in REGISTRIES for item in vars(value)[registry].items()):
                    yield from within(f"{place}.{name}", each)

    return within("self", roots.get("self"))


@cached
def _is_users_attribute(cls: type, name: str) -> bool:
    if issubclass(cls, nn.Module):
        return name not in names_set_by_libraries(cls)
    return not is_standard(cls) and not any(map(is_library, cls.__mro__))


def _is_fixed_code(value: Any) -> bool:
    """Only a function of the user's has state, in its closure."""
    return kind_of(value) == "code" and not (isinstance(value, FunctionType) and is_users(value))


def _parts_of_method(method: Any) -> dict[str, Any]:
    """With its function, if that is one of the user's that was bound by hand, and so cannot be found by name."""
    owner, function = method.__self__, getattr(method, "__func__", None)
    if isinstance(function, FunctionType) and is_users(function):
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        if not any(function in functions_in(vars(cls).get(function.__name__)) for cls in classes):
            return {"__self__": owner, "__func__": function}
    return {"__self__": owner}


def _describe_tensor(tensor: Tensor) -> Entry:
    entry = {"dtype": encode(tensor.dtype), "shape": list(tensor.shape)}
    entry |= {"parameter": isinstance(tensor, nn.Parameter), "requires_grad": tensor.is_leaf and tensor.requires_grad}
    # The order in memory decides the order of sums, and so their last bits.
    return entry if tensor.is_contiguous() else entry | {"order": list(tensor.dim_order())}


def _gradient_parts(tensor: Tensor) -> dict[str, Any]:
    parts = {"grad": tensor.grad, "grad_hooks": gradient_hooks(tensor) or None} if tensor.is_leaf else {}
    return {name: each for name, each in parts.items() if each is not None}


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes > 0


def _contents(value: Any) -> bytes:
    """Only to notice a change: these bytes are neither stored nor read."""
    try:
        return pickle.dumps(value.to_numpy() if hasattr(value, "iloc") else value)  # A table rearranges its blocks.
    except Exception:
        return b""


class ReadSet:
    """The places that these methods of `self` may read, judging by what they call and the names in their code."""

    def __init__(
        self,
        outline: Outline,
        methods: Iterable[str],
        variables: Mapping[str, Variable] | None = None,
        also: Iterable[str] = (),
    ) -> None:
        """The places in `also` count as read, and all that is in them."""
        self.places: set[str] = set()
        self.touched: set[str] = set()  # The attributes of `self` that its methods read or write.
        self._outline, self._root = outline, type(outline.values["self"])
        self._variables = {variable.key: place for place, variable in (variables or {}).items()}
        self._on_self: defaultdict[type, set[str]] = defaultdict(set, {self._root: set(methods)})
        self._on_others: dict[bool, set[str]] = {True: set(), False: set()}  # By whether a library reads them.
        self._functions: set[tuple[FunctionType, type]] = set()
        self._found = {"self", *also}
        self._whole = tuple(f"{place}{next_}" for place in also for next_ in ".[")
        while True:
            before = len(self._functions), len(self._found)
            self._spread()
            if before == (len(self._functions), len(self._found)):
                break

    def names_read(self, cls: type) -> set[str]:
        """The attributes that may be read of an object of this class."""
        return self._on_self[cls] | self._on_others[False]

    def _spread(self) -> None:
        waiting, self.places, classes = list(self._found), set(), set()
        while waiting:
            if (place := waiting.pop()) not in self.places and place in self._outline.entries:
                self.places.add(place)
                entry, value = self._outline.entries[place], self._outline.values[place]
                if entry["kind"] == "method":
                    self._read(getattr(value, "__func__", None), type(value.__self__))
                    if value.__self__ is self._outline.values["self"]:
                        continue
                elif entry["kind"] in ("object", "code"):
                    classes.add(self._read_code(value))
                waiting += filter(None, [entry.get("as"), *self._read_parts(place, value)])
        for cls in classes:
            self._read_methods(cls)

    def _read_parts(self, place: str, value: Any) -> list[str]:
        entry, cls = self._outline.entries[place], type(value)
        parts = parts_of(place, entry)
        is_foreign = not (is_users(cls) or package_of(cls) == "canter" or isinstance(value, nn.Module))
        is_foreign &= entry["kind"] != "tensor"
        if (is_foreign and not cls.__name__.endswith("Namespace")) or f"{place}.".startswith(self._whole):
            return parts
        names = self.names_read(cls) | {"_extra_state", *FORWARD_HOOKS, *WITH_KWARGS}
        is_layer = isinstance(value, nn.Module) and place != "self"
        if is_layer:
            names |= {name for registry in REGISTRIES for name in entry.get(registry, ())}
        elif place != "self" and any(map(is_library, cls.__mro__)):
            names |= self._on_others[True]
        unread = {f"{place}.{name}" for name in entry.get("attributes", ()) if name not in names}
        return [part for part in parts if part not in unread or (is_layer and part not in self._outline.users)]

    def _read_code(self, value: Any) -> type:
        """Gives the class whose methods may be called on it."""
        if isinstance(value, FunctionType):
            self._read(value, object)
        return value if isinstance(value, type) else type(value)

    def _read_methods(self, cls: type) -> None:
        for owner in cls.__mro__:
            if not (is_standard(owner) or package_of(owner) == "torch"):
                names = set(self._on_self[cls])
                if cls is not self._root:  # Or `distribution.sample()` would lead to an agent's `sample`.
                    names |= {
                        *_CALLED_UNNAMED,
                        *self._on_others[False],
                        *(self._on_others[True] if is_library(owner) else ()),
                    }
                for name in vars(owner).keys() & (names - {"__init__"}):
                    self._read(vars(owner)[name], cls)
                if is_users(owner):
                    self._find(Variable(owner, name) for name in names | self._on_others[False])

    def _read(self, member: Any, cls: type) -> None:
        for function in functions_in(member):
            if (function, cls) not in self._functions:
                self._functions.add((function, cls))
                uses = uses_of(function.__code__)
                self._on_self[cls] |= (spelled := self._starting_with(uses.prefixes, cls)) | uses.read_on_self
                self._on_others[is_library(function) and not is_users(function)] |= uses.read_on_others
                if cls is object:  # In a plain function, `self` may be any object.
                    self._on_others[False] |= uses.read_on_self
                if cls in (self._root, object):
                    self.touched |= uses.on_self | spelled
                if is_users(function):
                    self._read_variables([variable for variable, is_read in variables_of(function) if is_read])

    def _starting_with(self, prefixes: set[str], cls: type) -> set[str]:
        entries, values = self._outline.entries, self._outline.values
        places = [place for place, value in values.items() if type(value) is cls] if prefixes else []
        names = {name for place in places for name in entries[place].get("attributes", ())}
        return prefixes | {name for name in names if name.startswith(tuple(prefixes))}

    def _read_variables(self, variables: list[Variable]) -> None:
        self._find(variables)
        for value in (variable.get() for variable in variables):
            if isinstance(value, FunctionType) and is_users(value):
                self._read(value, object)
            elif isinstance(value, type) and is_users(value) and not issubclass(self._root, value):
                self._read_methods(value)

    def _find(self, variables: Iterable[Variable]) -> None:
        self._found.update(self._variables[each.key] for each in variables if each.key in self._variables)
