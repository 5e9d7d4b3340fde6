"""Logged transitions as checked columns, whatever they were read from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space

from canter.core.arrays import Array
from canter.core.errors import DataError, EnvError, suggestion, warn
from canter.core.spaces import Leaf
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import FLOAT32_MAX, MASK_KEY, ObsField, as_label
from canter.envs.codec.spaces import KeyPath
from canter.envs.contract import as_numbers

_GAP = "Fill it in, or leave the row out and end its episode there."
_LATE_REWARDS = " A row's reward must be the one that followed its action: if it is the one before, shift the column."


class Text(NamedTuple):
    """Of a column of text, which is held as each cell's place among the `labels`."""

    labels: tuple[str, ...]
    is_numbered: bool  # The user gave their order, so the places mean something.


@dataclass(frozen=True)
class Origin:
    """The user's own names for the data, their rows and their columns, for errors and for inferring spaces."""

    name: str = "the data"
    numbers: Array | None = None  # Of each row, where those are not its place from 0.
    headings: Mapping[str, str] = field(default_factory=dict)  # The user's name for each of the log's columns.
    texts: Mapping[str, Text] = field(default_factory=dict)
    vectors: tuple[str, ...] = ()  # The roles that were given as a list of columns, and not by key.
    unused: tuple[str, ...] = ()  # The user's columns that have no role.

    def row(self, place: int) -> str:
        return f"Row {place if self.numbers is None else self.numbers[place]:,} of {self.name}"


@dataclass(frozen=True)
class Log:
    """N transitions. A nested column is a dict or tuple of columns, a list of rows, or several named `obs.key`."""

    columns: Mapping[str, Any]
    observation_space: Space[Any] | None = None  # Where the source or the user declares them.
    action_space: Space[Any] | None = None
    codec: Codec | None = None  # In their place, of a run's replay.
    origin: Origin = Origin()
    rows: Array | None = None  # [N]: where each transition is in the columns, unless all rows are, in order.
    successors: Array | None = None  # [N]: where its `next_obs` is in `obs`, unless that has a column of its own.
    notes: tuple[str, ...] = ()  # What was inferred or dropped.

    def __len__(self) -> int:
        return self.height if self.rows is None else len(self.rows)

    @cached_property
    def height(self) -> int:
        """The number of rows in the columns, not all of which need be transitions."""
        column: Any = next((self.columns[name] for name in ("reward", "terminated") if name in self.columns), None)
        if column is None:
            column = self.columns[next(name for name in self.columns if role_of(name) == "action")]
            while isinstance(column, Mapping | tuple):
                column = next(iter(column.values() if isinstance(column, Mapping) else column))
        if not (height := len(column) if hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0 else 1):
            raise DataError("The data hold no transitions. Log at least one episode.")
        return height

    def has(self, role: str) -> bool:
        return any(role_of(name) == role for name in self.columns)

    def require_roles(self, *roles: str) -> None:
        unused = self.origin.unused
        for role in (each for each in roles if not self.has(each)):
            raise DataError(
                f"The data have no column {role!r}.{suggestion(role, unused)} Say which of yours it is, as "
                f"columns={{{role!r}: ...}}. Those without a role are {', '.join(unused) or 'none':.300}."
            )

    def only(self, chosen: Array) -> Self:
        """The log with only these of its transitions."""
        rows = np.arange(self.height) if self.rows is None else self.rows
        return replace(self, rows=rows[chosen], successors=None if self.successors is None else self.successors[chosen])

    @cached_property
    def given_order(self) -> Array:
        """[N]: the transitions in the order of the user's rows, which values given or returned for each one follow."""
        return np.arange(self.height) if self.rows is None else np.argsort(self.rows)

    @cached_property
    def reward(self) -> Array:
        self.require_roles("reward")
        return self.numbers("reward")

    @cached_property
    def terminated(self) -> Array:
        return self.flags("terminated")

    @cached_property
    def truncated(self) -> Array:
        return self.flags("truncated") if "truncated" in self.columns else np.zeros(len(self), bool)

    def find(self, name: str, path: KeyPath = ()) -> Any:
        """A column, or one leaf of it, as it was given. None if it is not there."""
        if names := self.names_of(name, path):
            return self.columns[names[0]] if len(names) == 1 else tuple(self.columns[each] for each in names)
        for depth in range(len(path)):
            try:
                return _leaf_of(self.columns[".".join(map(str, (name, *path[:depth])))], path[depth:])
            except (LookupError, TypeError):
                continue
        return None

    def names_of(self, name: str, path: KeyPath = ()) -> list[str]:
        """The column of a leaf, or those of its elements in order."""
        wanted = as_label(".".join(map(str, (name, *path))))
        whole = [each for each in self.columns if as_label(each) == wanted]
        found = whole[:1] or [each for each in self.columns if as_label(each).startswith(f"{wanted}.")]
        if not found and name in self.origin.vectors and len(path) == 1 and isinstance(path[0], int):
            return self.names_of(name)[path[0] : path[0] + 1]
        return found

    def numbers(self, name: str, shape: tuple[int, ...] = (), field: ObsField | None = None) -> Array:
        """Finite numbers [N, *shape]: of a whole column, or of the leaf that `field` says."""
        source, rows = self._place_of(name)
        path, names = field.path if field else (), self._names_for(source, field)
        label = ".".join(map(str, (name, *path)))
        if len(names) > 1:
            if len(names) != np.prod(shape):
                listed = ", ".join(self.origin.headings.get(each, each) for each in names)
                raise DataError(
                    f"The data's {label} has the {len(names)} columns {listed:.200}, and its space has the shape "
                    f"{shape}. Name one column for each number, in the space's order."
                )
            cells = [self._cells(each, self.columns[each], (), None) for each in names]
            array = np.empty((len(self), len(cells)), np.result_type(*cells))
            for place, column in enumerate(cells):
                array[:, place] = column[rows]
            array = array.reshape(len(self), *shape)
        else:
            array = self._cells(names[0] if names else label, self.find(source, path), shape, field)[rows]
        if array.dtype.kind == "f" and not -FLOAT32_MAX <= array.min() <= array.max() <= FLOAT32_MAX:
            remedy = f"Every value must be finite. {_GAP}" + _LATE_REWARDS * (name == "reward")
            self.require(np.abs(array) <= FLOAT32_MAX, array, name, remedy, field)
        return array

    def flags(self, name: str, shape: tuple[int, ...] = (), field: ObsField | None = None) -> Array:
        column = self.numbers(name, shape, field)
        self.require((column == 0) | (column == 1), column, name, "It must be true or false.", field)
        return column.astype(bool)

    def leaves(self, name: str, fields: Iterable[ObsField]) -> dict[str, Array]:
        """Each leaf of a column, as [N, *shape] in its dtype. It is refused unless every row lies in its space."""
        return {each.leaf.name: self._leaf(name, each) for each in fields}

    def has_masks(self) -> bool:
        return self.has("mask") or self.find("obs", (MASK_KEY,)) is not None

    def masks(self, size: int) -> tuple[Array, Array]:
        """[N, size] for `obs` and for `next_obs`. After a termination nothing is chosen, so all is allowed."""
        found = []
        for name, beside in (("mask", "obs"), ("next_mask", "next_obs")):
            if self.has(self._place_of(name)[0]):
                found.append(self.flags(name, (size,)))
            elif self.find(self._place_of(beside)[0], (MASK_KEY,)) is not None:
                leaf = Leaf(name=MASK_KEY, kind="binary", shape=(size,), dtype="uint8")
                found.append(self.flags(beside, (size,), ObsField((MASK_KEY,), leaf)))
            else:
                raise DataError(
                    "The policy acts with action masks, and the data have none. Give the columns mask and "
                    f"next_mask; a Minari dataset holds them as {MASK_KEY!r} in its infos or observations."
                )
        return found[0], found[1] | self.terminated[:, None]

    def require(self, valid: Array, values: Array, name: str, remedy: str, field: ObsField | None = None) -> None:
        """Names the first value that is not `valid`, by the row and the column that the user knows."""
        if valid.all():
            return
        step, element = divmod(int(valid.argmin()), valid[0].size)
        source, rows = self._place_of(name)
        names = self._names_for(source, field) or [".".join(map(str, (source, *(field.path if field else ()))))]
        heading = self.origin.headings.get(column := names[element % len(names)], column)
        place = f"{heading}[{element}]" if len(names) < valid[0].size else heading
        value = values[step].ravel()[element]
        shown = "no number (a gap or a NaN)" if np.isnan(value) else f"{value:g}"
        if column in self.origin.texts and not np.isnan(value):
            shown = repr(self.origin.texts[column].labels[int(self.columns[column][rows][step])])
        raise DataError(f"{self.origin.row(np.arange(self.height)[rows][step])} has {shown} in {place}. {remedy}")

    def episode_starts(self, obs: dict[str, Array], next_obs: dict[str, Array], *, in_order: bool) -> Array:
        """[N]: which rows begin an episode. With `in_order`, each other row must follow from the one before it."""
        follows = self.follows(obs, next_obs)
        if "first" in self.columns:
            first = self.flags("first")
            if not first.any():
                raise DataError("No row of the data is marked first. Mark those whose obs begins an episode.")
            if not in_order:
                return first
            remedy = "This needs whole episodes, each in order and with its first row marked."
            follows[0] = False
        else:
            first = np.append(True, (self.terminated | self.truncated)[:-1])
            remedy = (
                "Put each episode's rows in order, and mark its last as terminated or truncated; "
                "or add a column `first` that marks the rows whose obs begins an episode."
            )
        if not (follows | first).all():
            row = self.origin.row(np.arange(self.height)[self._place_of("obs")[1]][np.argmin(follows | first)])
            raise DataError(f"{row} neither begins an episode nor follows from the last row. {remedy}")
        return first

    def true_successors(self, obs: dict[str, Array], next_obs: dict[str, Array]) -> Array:
        """[N]: which rows have a true `next_obs`. After a time limit, some logs have the next episode's first."""
        cut: Array = self.truncated & ~self.terminated
        after_cut = self.follows(obs, next_obs)[1:][cut[:-1]]
        if self.successors is not None or len(after_cut) <= 2 or not after_cut.all():
            return np.ones(len(self), bool)
        finding = "After every time limit, next_obs is the next episode's first observation"
        # They may be a cycle's true last steps, or most of the data. Then nothing else could stand in for them.
        if cut.mean() >= 0.5 or all((column[cut] == column[cut][0]).all() for column in obs.values()):
            warn(f"{finding}. If the environment was reset there, log its final observation instead.")
            return np.ones(len(self), bool)
        warn(f"{finding}, so those {cut.sum():,} transitions are left out. Log each episode's final one instead.")
        return ~cut

    def follows(self, obs: dict[str, Array], next_obs: dict[str, Array]) -> Array:
        """[N]: which rows start from the observation at which the one before them arrived."""
        follows = np.ones(len(self), bool)
        for name, column in obs.items():
            follows[1:] &= (column[1:] == next_obs[name][:-1]).all(tuple(range(1, column.ndim)))
        return follows

    def _place_of(self, name: str) -> tuple[str, Array | slice]:
        """The column that has a role's values, and the rows of it."""
        if name.startswith("next_") and self.successors is not None:
            return name.removeprefix("next_"), self.successors
        return name, slice(None) if self.rows is None else self.rows

    def _names_for(self, source: str, field: ObsField | None) -> list[str]:
        """A policy that knows its columns finds them in any order."""
        names = self.names_of(source, field.path if field else ())
        own = [each for name in (field.columns if field else ()) for each in self.names_of(source, (name,))]
        return own if field and own and len(own) == len(field.columns) else names

    def _cells(self, name: str, given: Any, shape: tuple[int, ...], field: ObsField | None) -> Array:
        cells = per_row(given, name, self.height, shape)
        if (text := self.origin.texts.get(name)) is None:
            return cells
        if field and field.labels:
            places = np.array([field.numbers_of_labels.get(as_label(each), -1) for each in text.labels])
            return np.where(np.isnan(cells), np.nan, places[np.nan_to_num(cells).astype(np.int64)])
        if not text.is_numbered:
            heading = self.origin.headings[name]
            raise DataError(
                f"The column {heading} holds text, and nothing says which number of its space each text stands for. "
                f"List {list(text.labels)} in the space's order, as columns={{'categories': {{{heading!r}: [...]}}}}."
            )
        return cells + (field.leaf.starts[0] if field and field.leaf.starts else 0)

    def _leaf(self, name: str, field: ObsField) -> Array:
        if field.form is not None:
            return self._with_padded(self._place_of(name)[0], field)._leaf(name, field.as_column)
        leaf = field.leaf
        column = self.numbers(name, leaf.shape, field)
        if not leaf.is_float:
            low = np.reshape(leaf.starts, leaf.shape) if leaf.sizes else 0
            high = low + np.reshape(leaf.sizes, leaf.shape) if leaf.sizes else 256 if leaf.kind == "image" else 2
            valid = (column >= low) & (column < high) & (column.dtype.kind != "f" or column % 1 == 0)
            remedy = "The policy's space does not allow that: use data from its own environment."
            self.require(valid, column, name, remedy, field)
        return np.asarray(column, leaf.dtype, "C")

    def _with_padded(self, source: str, field: ObsField) -> Self:
        """With a column for this leaf of a Sequence, Graph, OneOf or Text. A run's replay has one already."""
        if (name := f"{source}.{field.as_column.path[0]}") in self.columns:
            if (leaf := field.leaf).of_set and (room := self.columns[name].shape[1]) != leaf.shape[0]:
                raise DataError(
                    f"The data have room for {room:,} entities in {leaf.of_set!r}, and this run for {leaf.shape[0]:,}. "
                    f"Give capacity={{{leaf.of_set!r}: {room}}}."
                )
            return self
        values, rows = self.find(source, field.path), list[Array]()
        if text := self.origin.texts.get(next(iter(self.names_of(source, field.path)), "")):
            values = ["" if np.isnan(place) else text.labels[int(place)] for place in values]
        if values is None or isinstance(values, Mapping) or len(values) != self.height:
            raise DataError(f"The data's {source} needs {field.label} in every row, as the environment gives it.")
        try:
            rows.extend(map(field.pad, values))
        except EnvError as fault:
            raise DataError(f"{self.origin.row(len(rows))}: {fault}") from None
        return replace(self, columns={**self.columns, name: np.stack(rows)})


def role_of(column: str) -> str:
    return column.partition(".")[0]


def per_row(given: Any, label: str, rows: int, shape: tuple[int, ...] = ()) -> Array:
    """Numbers [rows, *shape]. Axes of length one may be added or left out."""
    array, wanted = as_array(given, label), (rows, *shape)
    if [size for size in array.shape if size != 1] != [size for size in wanted if size != 1]:
        raise DataError(
            f"The data's {label} has shape {array.shape}, where {wanted} is needed. "
            "Give one row for each reward, in the spaces that the policy was trained with."
        )
    return array.reshape(wanted)


def _leaf_of(column: Any, path: KeyPath) -> Any:
    if not path:
        return column
    is_rows = not isinstance(column, Mapping | tuple)
    return _leaf_of([row[path[0]] for row in column] if is_rows else column[path[0]], path[1:])


def as_array(given: Any, label: str) -> Array:
    if given is None:
        raise DataError(f"The data have no {label}. Log every part of the spaces that the policy was trained with.")
    try:  # A table's column of arrays has the dtype object.
        return as_numbers(list(given) if getattr(given, "dtype", None) == np.object_ else given, f"The data's {label}")
    except EnvError:
        raise DataError(f"The data's {label} is not an array of numbers with rows of one shape.") from None
