"""From an observation to the checked array of each of its leaves."""

import contextlib
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.core.spaces import Leaf
from canter.envs.codec.padding import Form, write
from canter.envs.codec.spaces import KeyPath
from canter.envs.contract import as_numbers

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
    form: Form | None = None  # Of the Sequence, Graph, OneOf or Text that `path` leads to, if the leaf is part of one.
    flags_path: KeyPath | None = None  # Of an array whose rows are entities: where its flags are.

    @property
    def is_padded(self) -> bool:
        """Whether `pick` makes a new array."""
        return self.form is not None or self.flags_path is not None

    @property
    def label(self) -> str:
        role, _, name = self.leaf.name.partition("/") if self.is_action else ("observation", "", self.leaf.name)
        name = name.removesuffix(".present") if self.form else name  # The user gave the set, and not its flags.
        return f"{role} {name!r}" if self.path or self.form else f"the {role}"

    def pick(self, obs: Any) -> Any:
        """Its value, which has yet to be checked."""
        value = self.locate(obs)
        if self.form is not None:
            return self.pad(value)
        if self.flags_path is not None:
            array, flags = as_numbers(value, self.label), as_numbers(self.locate(obs, self.flags_path), "a set's flags")
            if array.shape == self.leaf.shape and flags.shape == array.shape[:1]:
                return np.where(flags.reshape(-1, *[1] * (array.ndim - 1)), array, self._padding)
        return value

    def pad(self, value: Any) -> Array:
        """This leaf's padded array, from the whole Sequence, Graph, OneOf or Text that it is part of."""
        assert self.form is not None
        try:
            write(self.form, value, self.leaf.name, padded := self._padding.copy())
        except EnvError as fault:
            raise EnvError(f"{self.label} {fault}") from None
        return padded

    @cached_property
    def as_column(self) -> "ObsField":
        """The field that reads this leaf from a log, which holds it already padded."""
        return self if self.form is None else dataclasses.replace(self, path=(f"#{self.leaf.name}",), form=None)

    @cached_property
    def _padding(self) -> Array:
        """A leaf of nothing but padding. Its dtype is wide, so that a bad value survives until it is checked."""
        leaf = self.leaf
        if leaf.kind == "category":
            return np.reshape(leaf.starts, leaf.shape).astype(np.int64 if leaf.role == "text" else np.float64)
        return np.zeros(leaf.shape, bool if self.form and leaf.role == "presence" else np.float64)

    def locate(self, obs: Any, path: KeyPath | None = None) -> Any:
        """What lies at its path, as the environment gave it."""
        for key in self.path if path is None else path:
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
        wanted = (cells[as_label(name)] for name in self.columns)
        # A `Dict` space usually gives a single number as a `Box` of one.
        return [cell[0] if getattr(cell, "shape", None) == (1,) else cell for cell in wanted]

    def convert(self, value: Any) -> Array:
        """A new array in the leaf's dtype, or an error that says what is wrong with the value."""
        leaf = self.leaf
        if self.labels and isinstance(value, str):
            if as_label(value) not in self.numbers_of_labels:
                raise EnvError(f"{self.label} is {value!r}, which was never logged. Give one of {list(self.labels)}.")
            value = self.numbers_of_labels[as_label(value)]
        array = as_numbers(value, self.label)
        if array.shape != leaf.shape:
            if not (self.path and is_one_number(array.shape, leaf.shape)):
                raise EnvError(
                    f"{self.label} has shape {array.shape}, but its space declares {leaf.shape}. Make the two agree."
                )
            array = array.reshape(leaf.shape)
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


def is_one_number(*shapes: tuple[int, ...] | None) -> bool:
    """A log has a plain number where a `Dict` space usually has a `Box` of one. Either stands for the other."""
    return set(shapes) <= {(), (1,)}


def beyond_float32(array: Array) -> Array:
    """Where float32 cannot tell whole numbers apart, as with timestamps. From 2^63 on, a value is a sentinel."""
    sizes = abs(array.astype(np.float64))
    return np.asarray((sizes >= _EXACT_IN_FLOAT32) & (sizes < 2.0**63))


def _first(array: Array, wrong: Array) -> str:
    position = np.argwhere(wrong)[0].tolist()
    value = array[tuple(position)]
    return ("NaN" if np.isnan(value) else str(value)) + (f" at {position}" if position else "")


def has_mask_key(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
