"""From an observation space to leaves, and from an observation to checked arrays."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.arrays import Array
from canter.core.errors import EnvError, SettingError, suggestion
from canter.core.spaces import Leaf
from canter.envs.codec.spaces import KeyPath, check_size, name_paths, walk
from canter.envs.contract import as_numbers
from canter.envs.options import EnvOptions

MASK_KEY = "action_mask"
_EXACT_IN_FLOAT32 = 2**24
FLOAT32_MAX = float(np.finfo(np.float32).max)  # Many environments write this for "no bound".


@dataclass(frozen=True)
class ObsField:
    """A leaf, and where in an observation it lies."""

    path: KeyPath
    leaf: Leaf
    is_declared_finer: bool = dataclasses.field(default=False, compare=False)  # Its space has more digits than float32.
    declared_dtype: str | None = dataclasses.field(default=None, compare=False)  # Its space's. It is not stored.
    # Of a leaf that was read from a table: the text of each category, or the column of each number.
    labels: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    is_action: bool = False  # It is a part of an action that Canter is told of, and reads as it would a leaf.

    @property
    def label(self) -> str:
        role, _, name = self.leaf.name.partition("/") if self.is_action else ("observation", "", self.leaf.name)
        return f"{role} {name!r}" if self.path else f"the {role}"

    def pick(self, obs: Any) -> Any:
        for key in self.path:
            try:
                obs = obs[key]
            except (LookupError, TypeError):
                holds = f"the keys {list(obs)}" if isinstance(obs, dict) else f"a {type(obs).__name__}"
                raise EnvError(
                    f"{self.label} is missing: found {holds} where {key!r} should be. "
                    "Return every key of the space, every time."
                ) from None
        return self._by_column(obs) if self.columns and hasattr(obs, "keys") else obs

    def _by_column(self, row: Any) -> list[Any]:
        cells = {as_label(name): cell for name, cell in row.items()}
        for name in self.columns:
            if as_label(name) not in cells:
                raise EnvError(f"{self.label} has no {name!r}. Give all of {', '.join(self.columns)}.")
        return [cells[as_label(name)] for name in self.columns]

    def convert(self, value: Any) -> Array:
        """A new array in the leaf's dtype, or an error that says what is wrong with the value."""
        leaf = self.leaf
        if self.labels and isinstance(value, str):
            if as_label(value) not in self.numbers_of_labels:
                raise EnvError(f"{self.label} is {value!r}, which was never logged. Give one of {list(self.labels)}.")
            value = self.numbers_of_labels[as_label(value)]
        array = as_numbers(value, self.label)
        if array.shape != leaf.shape:
            raise EnvError(
                f"{self.label} has shape {array.shape}, but its space declares {leaf.shape}. Make the two agree."
            )
        if leaf.is_float:
            rounded = as_finite_float32(array, self.label)
            return rounded if leaf.dtype == "float32" else array.astype(np.float64, order="C")
        if leaf.kind != "image" or array.dtype != np.uint8:
            low, high = self.allowed_range
            valid = (array >= low) & (array <= high)
            if array.dtype.kind == "f":
                valid &= array == np.floor(array)
            if not valid.all():
                raise EnvError(
                    f"{self.label} holds {_first(array, ~valid)}, which its space does not allow. "
                    "Return whole numbers within the declared range, or widen the space."
                )
        return array.astype(leaf.dtype, order="C")

    def precision_notices(self, obs: Any) -> list[str]:
        """For a leaf that is kept in float32, and is given numbers that do not fit in it."""
        with contextlib.suppress(EnvError):  # Reported later, with its place.
            array = as_numbers(self.pick(obs), self.label)
            is_rounded = self.leaf.kind == "number" and self.leaf.dtype == "float32" and array.dtype != np.float32
            if is_rounded and (large := beyond_float32(array)).any():
                return [
                    f"In float32, {self.label} cannot tell {_first(array, large)} from a number that is 1 larger. If "
                    "that matters, start a new run on a space with dtype=np.float64, and for a Learner finite bounds."
                ]
        return []

    @cached_property
    def numbers_of_labels(self) -> dict[str, int]:
        return {as_label(text): number for number, text in enumerate(self.labels)}

    @cached_property
    def allowed_range(self) -> tuple[Array | int, Array | int]:
        leaf = self.leaf
        if leaf.kind != "category":
            return 0, 255 if leaf.kind == "image" else 1
        starts = np.reshape(leaf.starts, leaf.shape)
        return starts, starts + (np.reshape(leaf.sizes, leaf.shape) - 1)


def as_label(text: object) -> str:
    """What a column's name or a category is known by, however it was typed."""
    return " ".join(str(text).split()).casefold()


def as_finite_float32(array: Array, label: str) -> Array:
    with np.errstate(over="ignore") if array.itemsize > 4 else contextlib.nullcontext():
        converted = array.astype(np.float32, order="C")
    finite = np.isfinite(converted)
    if 0 in finite.tobytes():  # Several times as quick as `all`.
        raise EnvError(
            f"{label} holds {_first(array, ~finite)}. Every value must be finite, and small enough for float32: "
            "look for a division by zero or a simulation that diverges."
        )
    return converted


def beyond_float32(array: Array) -> Array:
    """Where it cannot tell whole numbers apart, as with timestamps. What is larger still is a code, and no quantity."""
    sizes = abs(array.astype(np.float64))
    return np.asarray((sizes >= _EXACT_IN_FLOAT32) & (sizes < 2.0**63))


def bounded_beyond_float32(space: Space[Any]) -> tuple[str, ...]:
    """The leaves whose spaces declare more digits than float32 has, and bounds that need them."""
    names = name_paths(space, "obs")
    boxes = ((path, end) for path, end in walk(space) if isinstance(end, spaces.Box) and _is_finer(end))
    return tuple(names[path] for path, box in boxes if beyond_float32(np.stack([box.low, box.high])).any())


def _is_finer(space: Space[Any]) -> bool:
    return not np.can_cast(np.dtype(space.dtype), np.float32)


def _first(array: Array, wrong: Array) -> str:
    position = np.argwhere(wrong)[0].tolist()
    value = array[tuple(position)]
    return ("NaN" if np.isnan(value) else str(value)) + (f" at {position}" if position else "")


def has_mask_key(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def observation_fields(space: Space[Any], options: EnvOptions, *, without_mask: bool) -> tuple[ObsField, ...]:
    names = name_paths(space, "obs")
    dropped = select_leaves("drop_keys", options.drop_keys, names.values())
    critic_only = select_leaves("critic_only", options.critic_only, names.values())
    for name in options.layouts:
        _require_known("layouts", name, names.values())
    ends = [(path, end) for path, end in walk(space) if names[path] not in dropped and end.shape != (0,)]
    if without_mask:
        ends = [(path, end) for path, end in ends if path[0] != MASK_KEY] or ends  # The mask may be all there is.

    fields = []
    for path, end in ends:
        leaf = _leaf(names[path], end, options.layouts.get(names[path]))
        if leaf.kind == "number" and leaf.name in (options.float64_keys or ()):
            leaf = dataclasses.replace(leaf, dtype="float64")
        if leaf.size:
            is_finer = leaf.kind == "number" and _is_finer(end)
            leaf = dataclasses.replace(leaf, critic_only=leaf.name in critic_only)
            fields.append(ObsField(path, leaf, is_finer, str(end.dtype)))
    if all(field.leaf.critic_only for field in fields):
        raise SettingError("The policy is left with nothing to observe: keep a key out of drop_keys and critic_only.")
    check_size("An observation", sum(sum(field.leaf.sizes) or field.leaf.size for field in fields))
    return tuple(fields)


def select_leaves(setting: str, keys: Iterable[str], names: Collection[str]) -> set[str]:
    """The leaves that lie at or under any of the keys."""
    reachable = reachable_keys(names)
    for key in keys:
        _require_known(setting, key, reachable)
    return {name for name in names for key in keys if f"{name}.".startswith(f"{key}.")}


def reachable_keys(names: Iterable[str]) -> set[str]:
    """The names of these leaves, and of all that holds them."""
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _require_known(setting: str, key: str, valid: Collection[str]) -> None:
    if key not in valid:
        raise SettingError(
            f"{setting} names {key!r}, but the observation has only {', '.join(sorted(valid))}.{suggestion(key, valid)}"
        )


def categories(space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> dict[str, Any]:
    """The `shape`, `sizes` and `starts` of a leaf or an action's part."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {
        "shape": np.shape(sizes),
        "sizes": tuple(np.ravel(sizes).tolist()),
        "starts": tuple(np.ravel(space.start).tolist()),
    }


def _leaf(name: str, space: Space[Any], layout: str | None) -> Leaf:
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete):
        raise EnvError(
            f"Observation {name!r} is a {type(space).__name__} space, which is not an array of fixed size. "
            f"Leave it out with drop_keys=({name!r},), or turn it into numbers with a wrapper."
        )
    is_dense = isinstance(space, spaces.Box | spaces.MultiBinary)
    shape = tuple(map(int, space.shape or ()))
    if layout not in (None, "vector") and not (is_dense and len(shape) in (2, 3)):
        raise SettingError(f"layouts makes {name!r} an image, but it is {space}: an image is a Box of 2 or 3 axes.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Leaf(name=name, kind="category", dtype="int64", **categories(space))

    is_binary = isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_
    layout = layout or _guess_layout(space)
    if layout != "vector":
        return Leaf(
            name=name,
            kind="image",
            shape=shape,
            dtype="uint8" if is_binary or space.dtype == np.uint8 else "float32",
            channels_last=layout == "channels_last" and len(shape) == 3,
            bounds=_brightness(space) if isinstance(space, spaces.Box) else (0.0, 1.0),
        )
    if is_binary:
        return Leaf(name=name, kind="binary", shape=shape, dtype="uint8")
    return Leaf(name=name, kind="number", shape=shape, dtype="float32")


def _brightness(space: spaces.Box) -> tuple[float, float] | None:
    low, high = float(space.low.min()), float(space.high.max())
    return (low, high) if -FLOAT32_MAX < low < high < FLOAT32_MAX else None


def _guess_layout(space: spaces.Box | spaces.MultiBinary) -> str:
    shape = space.shape
    if not isinstance(space, spaces.Box) or len(shape) not in (2, 3) or not math.prod(shape):
        return "vector"
    # Pixels share one finite range. Bounds that differ from element to element mean quantities in real units.
    one_range = _brightness(space) and (space.low == space.low.flat[0]).all() and (space.high == space.high.max()).all()
    if not one_range or not (space.dtype == np.uint8 or space.low.dtype.kind in "bf"):
        return "vector"
    if len(shape) == 2:
        return "channels_first" if space.dtype == np.uint8 and min(shape) >= 8 else "vector"
    first, middle, last = shape
    # Two equal sides are height and width; failing that, there are fewer channels than pixels in a side.
    channels_last = first == middle or (middle != last and last <= first)
    if min(middle, first if channels_last else last) < 4:
        return "vector"
    return "channels_last" if channels_last else "channels_first"
