"""Keeps synthetic transitions, such as a model's, and puts them in the place of some of a batch's real ones.

They are not rows of the storage: they follow from nothing, and would push real steps out and move the statistics.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array, send
from canter.core.memory import available_memory, format_bytes
from canter.core.nests import leaves_of
from canter.core.records import Batch, Lender, Obs
from canter.experience.batches import ROW, TEACHER_ACTION, BatchSpec
from canter.experience.misuse import misuse

_DEFAULT_ROWS, _DEFAULT_BYTES = 1_000_000, 10**9
_REWARD, _ACTION = ".reward", ".action"
_refusal = functools.partial(misuse, "add")


class MadeUp:
    """A ring with a column for each tensor of a batch. Rewards are held unscaled, since the scale moves."""

    def __init__(self, like: Batch, spec: BatchSpec) -> None:
        """`like` is a batch of one transition."""
        self._like, self._spec = like, spec
        self._columns = {path: tensor.numpy(force=True)[:0] for path, tensor in leaves_of(like, Tensor).items()}
        self._row_bytes = sum(tensor.nbytes for tensor in leaves_of(like, Tensor).values())
        self._tensors: dict[Lender, dict[str, Tensor]] = {}
        self.count = self._oldest = self._capacity = 0

    def add(self, given: dict[str, Any], where: Any, capacity: int | None) -> None:
        """`given` are the arguments of `Replay.add`."""
        if capacity is not None and not (isinstance(capacity, int | np.integer) and capacity > 0):
            raise _refusal(f"was given capacity={capacity!r}. Give how many transitions to keep: 1 or more.")
        columns = self._checked(given, where)
        columns[_REWARD] = columns[_REWARD] * self._spec.divisor.numpy()
        self._resize(int(capacity or self._capacity or min(_DEFAULT_ROWS, _DEFAULT_BYTES // self._row_bytes)))
        self._append(columns)

    def mix(self, lender: Lender, places: Array, generator: np.random.Generator) -> None:
        """Overwrites these samples of a gathered batch with ones that are drawn uniformly."""
        if lender not in self._tensors:
            self._tensors[lender] = leaves_of(lender.buffers, Tensor)
        slots = (self._oldest + generator.integers(self.count, size=len(places))) % self._capacity
        device = torch.device(self._spec.device)
        index = send(torch.from_numpy(places), device)
        for path, tensor in self._tensors[lender].items():
            values = self._columns[path].take(slots, 0)
            values = values / self._spec.divisor.numpy() if path == _REWARD else values
            tensor.index_copy_(0, index, send(torch.from_numpy(values), device))

    def get_state(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "columns": self._in_order()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count = 0
        self._resize(state["capacity"])
        self._append(state["columns"])

    def _in_order(self) -> dict[str, Array]:
        slots = (self._oldest + np.arange(self.count)) % max(self._capacity, 1)
        return {path: column.take(slots, 0) for path, column in self._columns.items()}

    def _resize(self, capacity: int) -> None:
        if capacity == self._capacity:
            return
        if (needed := capacity * self._row_bytes) > (available := available_memory()):
            raise _refusal(
                f"needs {format_bytes(needed)} of memory for capacity={capacity:_}, and {format_bytes(available)} is "
                "available. Lower it."
            )
        held = self._in_order()
        self._columns = {path: np.zeros((capacity, *each.shape[1:]), each.dtype) for path, each in held.items()}
        self.count, self._oldest, self._capacity = 0, 0, capacity
        self._append(held)

    def _append(self, columns: dict[str, Array]) -> None:
        capacity = self._capacity
        added = min(len(columns[_REWARD]), capacity)
        slots = (self._oldest + self.count + np.arange(added)) % capacity
        for path, column in self._columns.items():
            column[slots] = columns[path][len(columns[path]) - added :]
        self._oldest = (self._oldest + max(0, self.count + added - capacity)) % capacity
        self.count = min(self.count + added, capacity)

    def _checked(self, given: dict[str, Any], where: Any) -> dict[str, Array]:
        """A column [N, ...] for each of its own, of the transitions that `where` keeps."""
        for name in ("obs", "next_obs"):
            if not isinstance(given[name], Obs):
                raise _refusal(
                    f"was given a {type(given[name]).__name__} as {name}, which must be an Obs. Make one from a "
                    f"batch's, with dataclasses.replace(batch.obs, leaves=...). Its leaves: {[*self._like.obs.leaves]}."
                )
        # The leading axes are read from an observation, so that the fault of a [B, 1] is laid on what has it.
        name, leaf = next(iter(self._like.obs.leaves.items()))
        own = _array(given["obs"].leaves.get(name, given["reward"]), f".obs.leaves[{name!r}]")
        fits = own.ndim >= leaf.dim() and own.shape[1 - leaf.dim() :] == leaf.shape[1:]
        shape = own.shape[: 1 - leaf.dim()] if fits else _array(given["reward"], _REWARD).shape
        arrays = {path: _array(each, path) for path, each in leaves_of(self._completed(given, shape)).items()}
        if missing := [path[1:] for path in self._columns if path not in arrays]:
            raise _refusal(
                f"was given no {missing[0]}, which this run's batches have. Start from a real batch: change its "
                "observations with dataclasses.replace, and hand on its extras and its info."
            )
        kept = np.ones(shape, bool) if where is None else _array(where, ".where")
        if kept.shape != shape or kept.dtype != bool:
            raise _refusal(f"was given a where of {kept.dtype} {kept.shape}. It needs flags of shape {shape}.")
        return {path: self._fitted(path, array, kept) for path, array in arrays.items()}

    def _completed(self, given: dict[str, Any], shape: tuple[int, ...]) -> Batch:
        """With what was left out, where that is known."""
        like, terminated = self._like, _array(given["terminated"], ".terminated")
        terminated = np.broadcast_to(terminated, shape) if terminated.ndim == 0 else terminated
        if terminated.shape != shape:  # Or the fault would be laid on the discount that follows from it.
            raise _refusal(f"was given terminated of shape {terminated.shape}, but it needs {shape}.")
        never = np.zeros(shape, bool)
        info = dict.fromkeys(self._spec.prices, never) | dict(given["info"] or {})  # A price is in the reward already.
        taught = {name: given["action"] for name in like.extras if name == TEACHER_ACTION}
        fields: dict[str, Any] = {name: _array(given[name], f".{name}") for name in ("action", "reward")}
        fields |= {
            "terminated": terminated,
            "truncated": never,
            "continues": never,
            "weight": ~never,
            "discount": self._spec.gamma * (terminated == 0) if given["discount"] is None else given["discount"],
            "extras": taught | dict(given["extras"] or {}) | {ROW: np.full(shape, -1)},
            "info": info,
            "channels": {name: info[name] for name in like.channels if name in info},
        }
        lone = {name: dataclasses.replace(given[name], history=None, position=None) for name in ("obs", "next_obs")}
        return Batch(**fields | lone)

    def _fitted(self, path: str, array: Array, kept: Array) -> Array:
        name, column = path[1:], self._columns.get(path)
        if column is None:
            raise _refusal(f"was given {name}, which this run's batches do not have. Leave it out.")
        if array.shape != (expected := (*kept.shape, *column.shape[1:])):
            hint = " The axis after the batch's is for stacked frames." * (".leaves" in path)
            raise _refusal(f"was given {name} of shape {array.shape}, but it needs {expected}.{hint}")
        values = array[kept]
        with np.errstate(invalid="ignore", over="ignore"):
            stored = values.astype(column.dtype)
        if column.dtype.kind == "f" and not np.isfinite(stored).all():
            raise _refusal(f"was given {name} that is not finite. Clamp it, or leave those out with `where`.")
        if column.dtype.kind != "f" and (is_off := stored != values).any():
            raise _refusal(
                f"was given {values[is_off][0]:g} in {name}, which is {column.dtype}. Round it, or draw from it."
            )
        if (limits := self._limits.get(path)) and (is_off := (stored < limits[0]) | (stored > limits[1])).any():
            low, high = (np.broadcast_to(each, stored.shape)[is_off][0] for each in limits)
            hint = " Give actions as `act` does: choices from 0, and bounds as -1 and 1." * (path == _ACTION)
            raise _refusal(f"was given {stored[is_off][0]:g} in {name}, which lies from {low:g} to {high:g}.{hint}")
        return stored

    @functools.cached_property
    def _limits(self) -> dict[str, tuple[Any, Any]]:
        """The least and the greatest values of those columns that have some."""
        limits: dict[str, tuple[Any, Any]] = {".discount": (0, 1)}
        if (spaces := self._spec.spaces) is None:
            return limits
        reach = [1 if self._spec.squashes_actions else np.inf] * spaces.numbers
        each = ([0] * len(spaces.choices) + [-x for x in reach], [size - 1 for size in spaces.choices] + reach)
        limits[_ACTION] = (0, spaces.combinations - 1) if self._columns[_ACTION].ndim == 1 else each
        for leaf in (leaf for leaf in spaces.leaves if leaf.kind == "category" and leaf.sizes):
            low = np.reshape(leaf.starts, leaf.shape)
            high = low + np.reshape(leaf.sizes, leaf.shape) - 1
            if leaf.of_set or leaf.present:  # Padding is zero.
                low, high = low.clip(max=0), high.clip(min=0)
            limits |= {f".{role}.leaves[{leaf.name!r}]": (low, high) for role in ("obs", "next_obs")}
        return limits


def _array(value: Any, path: str) -> Array:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise _refusal(f"was given {value!r:.40} as {path[1:]}, which must be a tensor.")
    return array
