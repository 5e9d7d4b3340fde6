"""The stored form of a codec, as JSON."""

import dataclasses
import math
from typing import Any, get_args

import numpy as np

from canter.core.errors import FormatError
from canter.core.spaces import ActionPart, Leaf, sets_of
from canter.envs.codec.actions import ActionField, ActionGroup, ActionNode
from canter.envs.codec.observations import FLOAT32_MAX, ObsField
from canter.envs.codec.padding import Form, Kind
from canter.envs.codec.spaces import MAX_DEPTH, MAX_VALUES

_LEAF_DTYPES = {
    "number": ("float32", "float64"),
    "binary": ("uint8",),
    "category": ("int64",),
    "image": ("uint8", "float32"),
}
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_ACTION_DTYPES = {
    "choice": ("int", "bool", *_INTEGERS),
    "number": ("float16", "float32", "float64", np.dtype(np.longdouble).name, *_INTEGERS),
}
_MAX_AXES = 31  # NumPy 1 allows 32, and a batch adds one.
_OF_PADDING = {"of_set": "", "role": "value", "present": "", "links": ""}  # Left out where they are as here.


def to_json(fields: tuple[ObsField, ...], action: ActionNode, masked: bool, points_to: str) -> dict[str, Any]:
    stored = {"observation": list(map(_field_to_json, fields)), "action": _node_to_json(action), "masked": masked}
    return stored | ({"points_to": points_to} if points_to else {})


def _field_to_json(field: ObsField) -> dict[str, Any]:
    leaf = {name: x for name, x in _record_to_json(field.leaf).items() if _OF_PADDING.get(name, ...) != x}
    stored = {"path": list(field.path), **leaf, **_texts(field, "labels", "columns", "flags_path")}
    return stored | ({"form": _form_to_json(field.form)} if field.form else {})


def _form_to_json(form: Form) -> dict[str, Any]:
    texts = {"kind": form.kind, "name": form.name, "alphabet": form.alphabet}
    return texts | {"keys": list(form.keys), "members": list(map(_form_to_json, form.members))}


def _texts(field: ObsField | ActionField, *names: str) -> dict[str, list[str]]:
    return {name: list(texts) for name in names if (texts := getattr(field, name))}


def _record_to_json(record: Leaf | ActionPart) -> dict[str, Any]:
    """JSON has neither tuples nor infinities: a missing bound is null."""
    return {
        name: [item if math.isfinite(item) else None for item in value] if isinstance(value, tuple) else value
        for name, value in dataclasses.asdict(record).items()
    }


def _node_to_json(node: ActionNode) -> dict[str, Any]:
    if isinstance(node, ActionField):
        pinned = [list(pin) for pin in node.pinned]
        return {**_record_to_json(node.part), "dtype": node.dtype, "pinned": pinned, **_texts(node, "labels")}
    keys = None if node.keys is None else list(node.keys)
    return {"members": [_node_to_json(member) for member in node.members], "keys": keys}


def from_json(data: Any) -> tuple[tuple[ObsField, ...], ActionNode, bool, str]:
    """What is read may come from anywhere, so every value is checked before it is used."""
    try:
        fields = tuple(map(_obs_field, _items(data["observation"], dict)))
        action = _node(data["action"], depth=0)
        masked, points_to = _typed(data["masked"], bool), _typed(data.get("points_to", ""), str)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise _damaged(f"an entry is missing or of the wrong kind ({error!r:.80})") from None
    leaves, parts = [field.leaf for field in fields], [field.part for field in action.fields()]
    for records in (leaves, parts):
        _require(0 < len({record.name for record in records}) == len(records), "names are missing or repeated")
    sizes = sum(leaf.inputs for leaf in leaves), sum(sum(part.sizes) or part.size for part in parts)
    _require(max(sizes) <= MAX_VALUES, "its sizes are absurd")
    _check_sets(leaves, parts, points_to)
    _require(not all(leaf.critic_only for leaf in leaves), "the policy observes nothing")
    _require(not masked or any(part.sizes for part in parts), "it has masks but no discrete action")
    return fields, action, masked, points_to


def _check_sets(leaves: list[Leaf], parts: list[ActionPart], points_to: str) -> None:
    _require(all(leaf.shape for leaf in leaves if leaf.of_set or leaf.role == "text"), "a set has no axis")
    for viewed in (leaves, [leaf for leaf in leaves if not leaf.critic_only]):
        sets, shapes = sets_of(viewed), {leaf.name: leaf.shape for leaf in viewed if leaf.kind == "binary"}
        for leaf in viewed:
            rows = (sets[leaf.of_set].capacity,) if leaf.of_set else ()
            fits = leaf.shape[: len(rows)] == rows and (not leaf.present or shapes.get(leaf.present) == rows)
            fits &= leaf.role != "presence" or shapes.get(leaf.name) == rows
            fits &= leaf.role != "text" or (
                len(leaf.shape) == 1 and set(leaf.starts) == {0} and len(set(leaf.sizes)) == 1
            )
            if leaf.links:
                nodes = sets[leaf.links].capacity if leaf.links in sets else 0
                fits &= leaf.shape == (*rows, 2) and set(leaf.sizes) == {nodes} and bool(leaf.present)
            _require(fits, "a leaf does not fit its set")
        _require(all(each.features or each.links for each in sets.values()), "a set has no features")
    pointer = [(sets[points_to].capacity,)] if points_to in sets else None
    _require(not points_to or [part.sizes for part in parts] == pointer, "its action does not fit the set it points to")


def _obs_field(data: dict[str, Any]) -> ObsField:
    leaf = Leaf(
        **_common(data, categorical=data["kind"] == "category"),
        dtype=data["dtype"],
        channels_last=_typed(data["channels_last"], bool),
        bounds=None if data["bounds"] is None else _brightness(data["bounds"]),
        critic_only=_typed(data["critic_only"], bool),
        **{name: _typed(data.get(name, usual), str) for name, usual in _OF_PADDING.items()},
    )
    _require(leaf.role in ("value", "presence", "text"), "an observation has an unknown role")
    _require(leaf.dtype in _LEAF_DTYPES[leaf.kind], "an observation has the wrong dtype")
    _require(leaf.kind != "image" or len(leaf.shape) in (2, 3), "an image has the wrong number of axes")
    _require(not leaf.channels_last or len(leaf.shape) == 3, "an observation has no axis for its channels")
    columns = _items(data.get("columns", []), str)
    _require(not columns or leaf.shape == (len(columns),), "an observation's columns do not fit it")
    form = _form(data["form"], depth=0) if "form" in data else None
    _require(form is None or leaf.name in form.names, "an observation is not part of its form")
    path, flags_path = _items(data["path"], str, int), _items(data.get("flags_path", []), str, int) or None
    return ObsField(path, leaf, labels=_labels(data, leaf), columns=columns, form=form, flags_path=flags_path)


def _form(data: dict[str, Any], depth: int) -> Form:
    _require(depth <= MAX_DEPTH and data["kind"] in get_args(Kind), "an observation has an unknown form")
    members = tuple(_form(member, depth + 1) for member in _items(data["members"], dict))
    name, alphabet, keys = _typed(data["name"], str), _typed(data["alphabet"], str), _items(data["keys"], str, int)
    counts = {"dict": [len(keys)], "one_of": [len(keys)], "sequence": [1], "stack": [0, 1], "graph": [2]}
    _require(len(members) in counts.get(data["kind"], [len(members)]), "a form does not fit its members")
    return Form(data["kind"], name, members, keys, alphabet)


def _labels(data: dict[str, Any], record: Leaf | ActionPart) -> tuple[str, ...]:
    labels = _items(data.get("labels", []), str)
    _require(not labels or (record.sizes, record.starts) == ((len(labels),), (0,)), "labels do not fit their category")
    return labels


def _brightness(data: Any) -> tuple[float, float]:
    low, high = _items(data, float, int)
    _require(-FLOAT32_MAX < low < high < FLOAT32_MAX, "an image has impossible bounds")
    return low, high


def _node(data: Any, depth: int) -> ActionNode:
    _require(depth <= MAX_DEPTH, "the action is nested too deep")
    if "members" not in data:
        return _action_field(data)
    members = tuple(_node(member, depth + 1) for member in _items(data["members"], dict))
    keys = None if data["keys"] is None else _items(data["keys"], str, int)
    _require(keys is None or len(set(keys)) == len(keys) == len(members), "the action's keys do not fit its members")
    return ActionGroup(members, keys)


def _action_field(data: dict[str, Any]) -> ActionField:
    low, high = (
        tuple(unbounded if bound is None else float(bound) for bound in _items(data[side], float, int, type(None)))
        for side, unbounded in (("low", -math.inf), ("high", math.inf))
    )
    part = ActionPart(**_common(data, categorical=data["kind"] == "choice"), low=low, high=high)
    dtype = data["dtype"]
    _require(dtype in _ACTION_DTYPES[part.kind] and (dtype != "int" or not part.shape), "an action has the wrong dtype")
    _require(len(low) == len(high) == (part.size if part.kind == "number" else 0), "an action's bounds do not fit it")
    _require(
        all(
            bottom <= top and bottom < FLOAT32_MAX and top > -FLOAT32_MAX for bottom, top in zip(low, high, strict=True)
        ),
        "an action has impossible bounds",
    )
    pinned = tuple((_typed(at, int), _typed(value, float, int)) for at, value in _items(data["pinned"], list))
    for position, value in pinned:
        _require(0 <= position < len(low) and math.isfinite(value), "a fixed action does not fit its part")
        np.array(value, dtype)  # Raises if the dtype cannot hold it.
    return ActionField(part, dtype, pinned, _labels(data, part))


def _common(data: dict[str, Any], *, categorical: bool) -> dict[str, Any]:
    """What a leaf and a part both have."""
    shape, sizes, starts = (_items(data[key], int) for key in ("shape", "sizes", "starts"))
    _require(len(shape) <= _MAX_AXES and all(0 < n <= MAX_VALUES for n in (*shape, *sizes)), "its sizes are absurd")
    _require(len(sizes) == len(starts) == (math.prod(shape) if categorical else 0), "categories do not fit their shape")
    _require(all(-(2**63) <= start <= 2**63 - n for start, n in zip(starts, sizes, strict=True)), "a start is absurd")
    return {"name": _typed(data["name"], str), "kind": data["kind"], "shape": shape, "sizes": sizes, "starts": starts}


def _items(values: Any, *kinds: type) -> tuple[Any, ...]:
    return tuple(_typed(value, *kinds) for value in _typed(values, list))


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"{type(value).__name__} in place of {kinds[0].__name__}")
    return value


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _damaged(otherwise)


def _damaged(reason: str) -> FormatError:
    return FormatError(f"The stored description of the spaces is damaged: {reason}. Use another copy of the file.")
