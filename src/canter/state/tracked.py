"""An object's state outside its `state_dict`, as two arrays, and back.

A policy also has its own values of the globals, enclosed variables and class attributes that its code reads.
"""

import ast
import json
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.inspection import MISSING
from canter.state.code import UsersCode
from canter.state.copying import independent_copy
from canter.state.kinds import decode, is_numeric
from canter.state.outline import Entry, Outline
from canter.state.restoring import Restoration, with_gone

ENTRIES, DATA = "$attributes", "$data"
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError, SyntaxError)
Module = TypeVar("Module", bound=nn.Module)
_ATTRIBUTE = "_own_variables"
_one_at_a_time = threading.RLock()


class Tracked:
    """Remembers an object as it was built, along with the variables that its code reads.

    Whoever loads the state builds the object anew. So what has changed since is stored, and so is whatever may have
    been drawn at random: the user's tensors, arrays, generators and numbers. Unchanged text may be a path or a
    password, so it is stored only if the constructor may have picked it at random.
    """

    def __init__(self, root: Any, without: Collection[str] = ()) -> None:
        self._without, alone = without, Outline({"self": root}, without)
        methods = [getattr(each, "__func__", None) for each in alone.of_kind("method").values()]
        self.code = UsersCode([*alone.of_kind("object", "code").values(), *methods])
        self.seed: int | None = None  # With which its run built it, if that seeded the global generators too.
        # While a run lasts: its callbacks and their definitions, which may end up in this object as hooks or layers.
        self.guests: dict[str, Any] = {}
        self.guests_definitions: dict[str, Any] = {}
        self.has_lost_hooks = False  # In resuming.
        self._built = self._marks(self.outline(root) if self.code.variables else alone)

    def outline(
        self, root: Any, elsewhere: Mapping[str, Any] | None = None, without: Collection[str] = (), skim: bool = False
    ) -> Outline:
        variables = {
            place: each for place, known in self.code.variables.items() if (each := known.get()) is not MISSING
        }
        return Outline({"self": root} | variables, {*self._without, *without}, elsewhere, skim)

    def _marks(self, outline: Outline) -> dict[str, tuple[str, list[str]]]:
        weights = weight_places(outline.values["self"])
        entries = outline.entries.items()
        return {
            place: (outline.mark(place, place not in weights), each.get("attributes", [])) for place, each in entries
        }

    def changes(self, outline: Outline, places: Iterable[str] | None = None) -> dict[str, Entry]:
        """The entries that differ from when it was built, among these places or all."""
        weights, changed = weight_places(outline.values["self"]), {}
        for place in outline.entries if places is None else places:
            mark, attributes = self._built.get(place, (None, []))
            is_iterator = outline.entries[place]["kind"] == "iterator"  # Nothing shows how far it has got.
            if mark is None or is_iterator or mark != outline.mark(place, place not in weights):
                changed[place] = with_gone(outline.entries[place], attributes)
        return changed

    def state(self, outline: Outline, places: Collection[str], drawn: Callable[[str], bool]) -> dict[str, Entry]:
        """The changes at these places, and where `drawn` says so what a new build might not repeat."""
        weights, changed = weight_places(outline.values["self"]), self.changes(outline, places)
        if not self.code.definitions:  # Canter's own code keeps its draws in weights.
            return changed
        as_built = (
            place for place in places if place in outline.users and place not in changed and place not in weights
        )
        kept = {
            place: outline.entries[place] for place in as_built if drawn(place) and self._may_be_drawn(outline, place)
        }
        return changed | {place: entry | {"built": True} for place, entry in kept.items()}

    def _may_be_drawn(self, outline: Outline, place: str) -> bool:
        entry, value = outline.entries[place], outline.values[place]
        if entry["kind"] == "value" or "values" in entry:
            items = [value] if entry["kind"] == "value" else value.values() if isinstance(value, dict) else value
            return value is not None and all(map(self._may_be_picked, items))
        if entry["kind"] == "array":
            return value.dtype.kind not in "SU" or self.code.options.issuperset(value.flat)
        if entry["kind"] == "code":
            return self.code.picks
        return entry["kind"] in ("tensor", "sparse", "generator", "same") or "items" in entry

    def _may_be_picked(self, value: Any) -> bool:
        """A device depends on the machine."""
        return value in self.code.options or (is_numeric(value) and not isinstance(value, torch.device))

    def restore(
        self,
        root: Any,
        packed: Mapping[str, Array],
        keeps: Callable[[str, Entry], bool] = lambda place, entry: True,
        elsewhere: Mapping[str, Any] | None = None,
        definitions: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Gives the places that could not be restored. `packed` also has any weights, named as in `state_dict`."""
        if ENTRIES not in packed:
            return []
        try:
            entries = {place: entry for place, entry in unpack(packed).items() if keeps(place, entry)}
            restoration = Restoration(
                self.outline(root, elsewhere),
                entries,
                lambda place: _read_data(place, entries[place], packed),
                {**(definitions or {}), **self.code.definitions},
                device_of(root),
            )
            restoration.value_at("self")
            for place, variable in self.code.variables.items():
                variable.set(restoration.value_at(place))
        except MALFORMED as error:
            raise ValueError(f"its attributes make no sense ({error!r:.200})") from error
        self._remember(root, entries)
        return [place for place in restoration.gaps if not entries[place].get("idle")]

    def _remember(self, root: Any, restored: Mapping[str, Entry]) -> None:
        """What counts as built is what the run's first process built."""
        if drawn := [place for place, entry in restored.items() if entry.get("built")]:
            marks = self._marks(self.outline(root))
            self._built |= {place: marks[place] for place in drawn if place in marks}
        for place in restored.keys() - drawn:
            if not is_within_self(place):  # It may have had this value already, from a run in this process.
                self._built.pop(place, None)


_tracked: WeakKeyDictionary[nn.Module, Tracked] = WeakKeyDictionary()


def tracked(module: nn.Module, like: nn.Module | None = None) -> Tracked:
    """The first call takes a module as it was built; or with `like`, as a copy of that one."""
    if module not in _tracked:
        _tracked[module] = Tracked(module) if like is None else tracked(like)
    return _tracked[module]


def is_within(place: str, *others: str) -> bool:
    return any(place == other or place.startswith((f"{other}.", f"{other}[")) for other in others)


def is_within_self(place: str) -> bool:
    return is_within(place, "self")


def weight_places(root: Any) -> set[str]:
    """Those of the tensors in its `state_dict`."""
    if not isinstance(root, nn.Module):
        return set()
    places = set()
    for prefix, module in root.named_modules(prefix="self", remove_duplicate=False):
        names = {*module._parameters.keys(), *module._buffers.keys()} - module._non_persistent_buffers_set
        places |= {f"{prefix}.{name}" for name in names}
    return places


def device_of(root: Any) -> torch.device:
    buffers = root.buffers() if isinstance(root, nn.Module) else ()
    return next((each.device for each in buffers), torch.device("cpu"))


def pack(outline: Outline, entries: Mapping[str, Entry], **notes: Any) -> dict[str, Array]:
    """Empty if there is nothing to store. Weights are left to the caller."""
    if not (entries or notes):
        return {}
    root, entries = outline.values["self"], dict(entries)
    weights, device, chunks, size = weight_places(root), device_of(root), [np.empty(0, np.uint8)], 0
    for place, entry in entries.items():
        if "view" in entry and (entry["view"][0] in entries or entry["view"][0] in weights):
            continue
        if entry["kind"] in ("tensor", "array") and place not in weights:
            entry = {name: each for name, each in entry.items() if name != "view"}
            chunks.append(outline.data(place))
            on_host = entry["kind"] == "tensor" and outline.values[place].device != device
            entries[place] = entry | {"at": size} | ({"on_host": True} if on_host else {})
            size += len(chunks[-1])
    return with_notes({DATA: np.concatenate(chunks)}, places=entries, **notes)


def with_notes(packed: Mapping[str, Array], **notes: Any) -> dict[str, Array]:
    before = json.loads(packed[ENTRIES].tobytes()) if ENTRIES in packed else {}
    text = json.dumps(before | notes, separators=(",", ":"), sort_keys=True)
    return {**packed, ENTRIES: np.frombuffer(text.encode(), np.uint8).copy()}


def unpack(packed: Mapping[str, Array], part: str = "places") -> Any:
    """The entries, or one of the notes. Empty if there is none."""
    return json.loads(packed[ENTRIES].tobytes()).get(part, {}) if ENTRIES in packed else {}


def _read_data(place: str, entry: Entry, packed: Mapping[str, Array]) -> Any:
    if "at" not in entry:
        weight = packed.get(place.removeprefix("self.")) if entry["kind"] == "tensor" else None
        return MISSING if weight is None else as_tensor(weight, decode(entry["dtype"]))
    dtype: Any = _numpy_dtype(entry["dtype"]) if entry["kind"] == "array" else decode(entry["dtype"])
    data = packed[DATA][entry["at"] : entry["at"] + math.prod(entry["shape"]) * dtype.itemsize]
    if entry["kind"] == "array":
        return np.frombuffer(data.tobytes(), dtype).reshape(entry["shape"])
    return (torch.tensor(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)).reshape(entry["shape"])


def _numpy_dtype(description: str) -> np.dtype:
    return np.lib.format.descr_to_dtype(ast.literal_eval(description))


def as_array(tensor: Tensor) -> Array:
    """In a type that NumPy and safetensors have, and that loses nothing."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_narrow = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    tensor = torch.tensor(array)
    return torch.view_as_complex(tensor) if dtype.is_complex else tensor.to(dtype)


@dataclass
class _OwnVariables:
    values: dict[str, Any]  # By place, so that it goes along when its module is copied or pickled.


def with_own_variables(module: Module, places: Collection[str], shallow: Collection[Any] = ()) -> Module:
    """A copy that shares no state with the rest of the program, and has its own of the variables at these places."""
    variables = tracked(module).code.variables
    values = {name: each.get() for name, each in variables.items() if any(is_within(place, name) for place in places)}
    defined = {name: each for name, each in values.items() if each is not MISSING}
    twin, copies = independent_copy((module, defined), shallow)
    tracked(twin, like=module)
    if values:
        vars(twin)[_ATTRIBUTE] = _OwnVariables(dict.fromkeys(values) | copies)
    return twin


def own_variables(module: nn.Module) -> AbstractContextManager[None]:
    """In the block, the variables have this module's values, if it has its own. Afterwards they are as they were."""
    own = vars(module).get(_ATTRIBUTE)
    return nullcontext() if own is None else _swapped(module, own.values)


@contextmanager
def _swapped(module: nn.Module, values: dict[str, Any]) -> Iterator[None]:
    variables = {name: each for name, each in tracked(module).code.variables.items() if name in values}
    with _one_at_a_time:
        outer = {name: each.get() for name, each in variables.items()}
        try:
            for name, each in variables.items():
                each.set(values[name])
            yield
        finally:
            for name, each in variables.items():
                values[name] = each.get()
                each.set(outer[name])
