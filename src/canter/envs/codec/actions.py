"""From an action space to parts, and from parts back to a member of the space."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.core.spaces import ActionPart, Leaf
from canter.envs.codec.leaves import categories
from canter.envs.codec.observations import FLOAT32_MAX, ObsField
from canter.envs.codec.spaces import Key, KeyPath, branches, check_size, name_paths

MAX_INTEGER_CHOICES = 128  # An integer Box with a wider range is a number that gets rounded.
_ROUNDING = 1e-4  # Of a number's range.

Decoder: TypeAlias = Callable[[int], Any]  # From a stream's index to its action.


@dataclass(frozen=True)
class ActionField:
    """A part, and the form in which the environment wants it."""

    part: ActionPart
    dtype: str  # NumPy's name for the space's dtype, or "int" for the plain integer of a Discrete space.
    pinned: tuple[tuple[int, float], ...] = ()  # Position and value of elements whose range holds no float32.
    labels: tuple[str, ...] = ()  # Of one choice that was logged as text, and is given as text.

    def fields(self) -> Iterator["ActionField"]:
        yield self

    @cached_property
    def flags(self) -> int:
        """The number of flags in its mask."""
        return sum(self.part.sizes)

    @property
    def is_only_cast(self) -> bool:
        """Whether decoding is no more than a change of dtype."""
        return not self.pinned and (self.part.kind != "number" or np.dtype(self.dtype).kind == "f")

    def decoder(self, parts: Mapping[str, Array]) -> Decoder:
        """It reads `parts` when it is called, so one decoder serves arrays that are refilled in place."""
        batch = parts[self.part.name]
        if self.labels:
            return lambda index: self.labels[batch.item(index)]
        if self.dtype == "int":
            return batch.item
        dtype = np.dtype(self.dtype)
        if self.is_only_cast:
            return lambda index: batch[index, ...].astype(dtype)
        rounded = dtype.kind != "f"
        limits = np.iinfo(dtype) if rounded else np.finfo(np.float32)
        low, high = _float32_within(np.array([limits.min], dtype), np.array([limits.max], dtype))

        def decode(index: int) -> Array:
            numbers = batch[index].reshape(-1)
            action: Array = (np.rint(numbers) if rounded else numbers).clip(low, high).astype(dtype)
            for position, value in self.pinned:
                action[position] = value
            return action.reshape(self.part.shape)

        return decode


@dataclass(frozen=True)
class ActionGroup:
    """A Dict or a Tuple of actions."""

    members: tuple["ActionNode", ...]
    keys: tuple[Key, ...] | None  # None for a Tuple.

    def fields(self) -> Iterator[ActionField]:
        for member in self.members:
            yield from member.fields()

    @cached_property
    def flags(self) -> int:
        return sum(member.flags for member in self.members)

    def decoder(self, parts: Mapping[str, Array]) -> Decoder:
        decoders = [member.decoder(parts) for member in self.members]
        if self.keys is None:
            return lambda index: tuple([decode(index) for decode in decoders])
        keyed = list(zip(self.keys, decoders, strict=True))
        return lambda index: {key: decode(index) for key, decode in keyed}


ActionNode: TypeAlias = ActionField | ActionGroup


def action_tree(space: Space[Any]) -> ActionNode:
    names = name_paths(space, "action")

    def build(space: Space[Any], path: KeyPath) -> ActionNode:
        members = branches(space)
        if members is None:
            return _field(names[path], space)
        nodes = tuple(build(member, (*path, key)) for key, member in members.items())
        return ActionGroup(nodes, tuple(members) if isinstance(space, spaces.Dict) else None)

    if not names:
        raise EnvError(f"The action space {space} is empty: give the agent something to choose.")
    tree = build(space, ())
    check_size("An action", sum(sum(field.part.sizes) or field.part.size for field in tree.fields()))
    return tree


def action_leaves(node: ActionNode, path: KeyPath = ()) -> Iterator[ObsField]:
    """The parts of an action as leaves named `action/PART`, to read and check actions that the agent did not choose."""
    if isinstance(node, ActionGroup):
        for key, member in zip(node.keys or range(len(node.members)), node.members, strict=True):
            yield from action_leaves(member, (*path, key))
        return
    part, name = node.part, f"action/{node.part.name}"
    if part.kind == "number":
        leaf = Leaf(name=name, kind="number", shape=part.shape, dtype="float32")
    else:
        leaf = Leaf(name=name, kind="category", shape=part.shape, dtype="int64", sizes=part.sizes, starts=part.starts)
    yield ObsField(path, leaf, labels=node.labels, is_action=True)


def tolerated_bounds(part: ActionPart) -> tuple[Array, Array]:
    """A part's bounds, widened a little to allow for the rounding of a log or a rule."""
    low, high = np.reshape(part.low, part.shape), np.reshape(part.high, part.shape)
    margin = _ROUNDING * np.where(np.isfinite(high - low), high - low, 1)
    return low - margin, high + margin


def _field(name: str, space: Space[Any]) -> ActionField:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        dtype = "int" if isinstance(space, spaces.Discrete) else str(space.dtype)
        return ActionField(ActionPart(name=name, kind="choice", **categories(space)), dtype)
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not math.prod(space.shape):
        raise EnvError(
            f"Action {name!r} is {space}, which is not an array of fixed size. "
            "Use a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them."
        )
    shape, dtype = tuple(map(int, space.shape)), str(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        bits = math.prod(shape)
        return ActionField(
            ActionPart(name=name, kind="choice", shape=shape, sizes=(2,) * bits, starts=(0,) * bits), dtype
        )

    low, high = space.low.ravel(), space.high.ravel()
    if low.dtype.kind != "f":
        starts = tuple(map(int, low))
        sizes = tuple(int(top) - start + 1 for start, top in zip(starts, high, strict=True))
        if max(sizes) <= MAX_INTEGER_CHOICES:
            return ActionField(ActionPart(name=name, kind="choice", shape=shape, sizes=sizes, starts=starts), dtype)

    low32, high32 = _float32_within(low, high)
    too_narrow = low32 > high32
    high32[too_narrow] = low32[too_narrow]
    low32[~space.bounded_below.ravel() | (low32 <= -FLOAT32_MAX)] = -np.inf
    high32[~space.bounded_above.ravel() | (high32 >= FLOAT32_MAX)] = np.inf
    part = ActionPart(name=name, kind="number", shape=shape, low=tuple(low32.tolist()), high=tuple(high32.tolist()))
    return ActionField(part, dtype, tuple((int(at), low[at].item()) for at in np.flatnonzero(too_narrow)))


def _float32_within(low: Array, high: Array) -> tuple[Array, Array]:
    """The nearest float32 bounds that lie within the given ones."""
    with np.errstate(over="ignore"):
        low32, high32 = low.astype(np.float32), high.astype(np.float32)
        above, below = np.nextafter(low32, np.float32(np.inf)), np.nextafter(high32, np.float32(-np.inf))
    # Python's own numbers compare exactly, where NumPy would round a large integer first.
    return (
        np.where(low32.astype(object) < low.astype(object), above, low32),
        np.where(high32.astype(object) > high.astype(object), below, high32),
    )
