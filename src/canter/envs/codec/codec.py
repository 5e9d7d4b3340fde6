"""Any nested observation into named dense arrays, such arrays back into an action, and the stored form of both."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from canter.core.arrays import Array
from canter.core.errors import EnvError, FormatError
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.envs.codec.actions import ActionField, ActionGroup, ActionNode, action_leaves, action_tree, tolerated_bounds
from canter.envs.codec.masks import flatten_mask
from canter.envs.codec.observations import FLOAT32_MAX, MASK_KEY, ObsField, has_mask_key, observation_fields
from canter.envs.codec.spaces import MAX_DEPTH, MAX_VALUES, describe_part
from canter.envs.contract import as_numbers, is_mapping
from canter.envs.options import EnvOptions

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


@dataclass(frozen=True)
class Codec:
    """Changes structure and dtype, never units: scaling and one-hot encoding belong to the networks."""

    fields: tuple[ObsField, ...]
    action: ActionNode
    masked: bool
    observes_mask: bool = dataclasses.field(default=False, compare=False)  # Under `MASK_KEY`. It is not stored.

    @classmethod
    def from_spaces(
        cls, observation_space: Space[Any], action_space: Space[Any], options: EnvOptions, masked: bool
    ) -> "Codec":
        """`masked` says that masks will come from outside the observation; an `action_mask` key is seen here."""
        action = action_tree(action_space)
        in_obs = has_mask_key(observation_space)
        masked = (masked or in_obs) and options.masks and any(field.part.sizes for field in action.fields())
        fields = observation_fields(observation_space, options, without_mask=masked and in_obs)
        return cls(fields, action, masked, masked and in_obs)

    @classmethod
    def from_json(cls, data: Any) -> "Codec":
        """Rebuild a codec from untrusted data, or raise a FormatError."""
        return cls(*_from_json(data))

    def to_json(self) -> dict[str, Any]:
        return _to_json(self.fields, self.action, self.masked)

    @cached_property
    def spaces(self) -> Spaces:
        return Spaces(
            leaves=tuple(field.leaf for field in self.fields),
            parts=tuple(field.part for field in self.action.fields()),
            masked=self.masked,
        )

    @property
    def lacks_masks(self) -> bool:
        """Whether it has choices, all of which are taken to be legal."""
        return bool(self.spaces.choices) and not self.masked

    def encode(self, obs: Any, policy_only: bool = False) -> dict[str, Array]:
        """A checked copy of each leaf; with `policy_only`, of those that the policy sees."""
        return {
            field.leaf.name: field.convert(field.pick(obs))
            for field in self.fields
            if not (policy_only and field.leaf.critic_only)
        }

    def mask_in(self, obs: Any) -> Any:
        """The mask that an observation carries, as the environment wrote it, or None."""
        return obs.get(MASK_KEY) if self.masked and is_mapping(obs) else None

    def encode_mask(self, mask: Any) -> Array:
        """Flags [sum(choices)], checked to leave every choice at least one value."""
        flags, offsets = flatten_mask(self.action, mask), self._mask_offsets
        if not (1 in flags.tobytes() if len(offsets) == 1 else np.logical_or.reduceat(flags, offsets).all()):
            raise EnvError(
                "the action mask is all false for a choice, so no action is legal. "
                "Terminate the episode there, or always allow an action that does nothing."
            )
        return flags

    def decode(self, parts: Mapping[str, Array], index: int) -> Any:
        """Row `index` of the parts as a new member of the action space."""
        return self.action.decoder(parts)(index)

    def encode_action(self, action: Any, mask: Array | None) -> dict[str, Array]:
        """The parts of an action that was chosen elsewhere, or an error that says why it cannot be taken."""
        parts = {}
        for field, part in zip(self.action_leaves, self.spaces.parts, strict=True):
            value = field.pick(action)
            if not isinstance(value, str) and (value := as_numbers(value, field.label)).size == part.size:
                value = value.reshape(part.shape)
            parts[part.name] = array = field.convert(value)
            if part.kind == "number":
                low, high = self._tolerated[part.name]
                if ((array < low) | (array > high)).any():
                    raise EnvError(f"{field.label} is {array}, outside its {describe_part(part)}. Clip it to those.")
                array[...] = array.ravel().clip(part.low, part.high).reshape(part.shape)
        if mask is not None and not self.are_legal({name: each[None] for name, each in parts.items()}, mask[None])[0]:
            raise EnvError(f"the action is {action!r}, which the mask forbids. Choose among those that it allows.")
        return parts

    def are_legal(self, parts: Mapping[str, Array], masks: Array) -> Array:
        """For N actions, and their masks. -> [N]."""
        choices = (parts[part.name].reshape(len(masks), -1) - part.starts for part in self.spaces.parts if part.sizes)
        places: Array = np.hstack(list(choices)) + self._mask_offsets
        return np.asarray(np.take_along_axis(masks, places, 1).all(1))

    def observation(self, leaves: Mapping[str, Array], index: int, mask: Array | None) -> Any:
        """Row `index` of the leaves as a new observation, which lacks the keys that were dropped."""
        found: dict[Any, Any] = {}
        for field in self.fields:
            value = leaves[field.leaf.name][index, ...].astype(field.declared_dtype or field.leaf.dtype)
            place, (*keys, last) = found, ("obs", *field.path)
            for key in keys:
                place = place.setdefault(key, {})
            place[last] = value.item() if field.leaf.kind == "category" and not value.ndim else value
        if self.observes_mask and mask is not None:
            found["obs"].setdefault(MASK_KEY, mask.astype(np.int8))
        return _with_tuples(found["obs"])

    @cached_property
    def action_leaves(self) -> tuple[ObsField, ...]:
        return tuple(action_leaves(self.action))

    @cached_property
    def _tolerated(self) -> dict[str, tuple[Array, Array]]:
        return {part.name: tolerated_bounds(part) for part in self.spaces.parts if part.kind == "number"}

    @cached_property
    def _mask_offsets(self) -> Array:
        """Where each choice's flags begin."""
        return np.cumsum((0, *self.spaces.choices))[:-1]


def _with_tuples(nested: Any) -> Any:
    if not isinstance(nested, dict):
        return nested
    members = {key: _with_tuples(member) for key, member in nested.items()}
    return tuple(members.values()) if list(members) == list(range(len(members))) else members


def _to_json(fields: tuple[ObsField, ...], action: ActionNode, masked: bool) -> dict[str, Any]:
    observation = [
        {"path": list(field.path), **_record_to_json(field.leaf), **_texts(field, "labels", "columns")}
        for field in fields
    ]
    return {"observation": observation, "action": _node_to_json(action), "masked": masked}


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


def _from_json(data: Any) -> tuple[tuple[ObsField, ...], ActionNode, bool]:
    """What is read may come from anywhere, so every value is checked before it is used."""
    try:
        fields = tuple(map(_obs_field, _items(data["observation"], dict)))
        action = _node(data["action"], depth=0)
        masked = _typed(data["masked"], bool)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise _damaged(f"an entry is missing or of the wrong kind ({error!r:.80})") from None
    leaves, parts = [field.leaf for field in fields], [field.part for field in action.fields()]
    for records in (leaves, parts):
        _require(0 < len({record.name for record in records}) == len(records), "names are missing or repeated")
        _require(sum(sum(record.sizes) or record.size for record in records) <= MAX_VALUES, "its sizes are absurd")
    _require(not all(leaf.critic_only for leaf in leaves), "the policy observes nothing")
    _require(not masked or any(part.sizes for part in parts), "it has masks but no discrete action")
    return fields, action, masked


def _obs_field(data: dict[str, Any]) -> ObsField:
    leaf = Leaf(
        **_common(data, categorical=data["kind"] == "category"),
        dtype=data["dtype"],
        channels_last=_typed(data["channels_last"], bool),
        bounds=None if data["bounds"] is None else _brightness(data["bounds"]),
        critic_only=_typed(data["critic_only"], bool),
    )
    _require(leaf.dtype in _LEAF_DTYPES[leaf.kind], "an observation has the wrong dtype")
    _require(leaf.kind != "image" or len(leaf.shape) in (2, 3), "an image has the wrong number of axes")
    _require(not leaf.channels_last or len(leaf.shape) == 3, "an observation has no axis for its channels")
    columns = _items(data.get("columns", []), str)
    _require(not columns or leaf.shape == (len(columns),), "an observation's columns do not fit it")
    return ObsField(_items(data["path"], str, int), leaf, labels=_labels(data, leaf), columns=columns)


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
