"""The records that agents and callbacks are given, and the lending of batches."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from canter.core.errors import SettingError
from canter.core.ranks import mean_over_ranks

Metrics = dict[str, Tensor]
_peek = object.__getattribute__


class MissingInfoError(SettingError, KeyError):
    __str__ = Exception.__str__  # A KeyError would show its text in quotes.


class Info(dict[str, Tensor]):
    """`batch.info`, whose error for a missing key says how to get it."""

    def __missing__(self, key: str) -> Tensor:
        raise MissingInfoError(f"batch.info has no {key!r}. To keep that entry of info, add info_keys=({key!r},).")


@dataclass(frozen=True, kw_only=True)
class History:
    """S consecutive observations of B streams, for a network with memory to read in order."""

    leaves: dict[str, Tensor]  # [S, B, ...]
    carry: dict[str, Tensor]  # [S, B, ...]: what the agent carried into each observation when it acted.
    linked: Tensor  # [S, B] bool: follows from the one before. Elsewhere memory starts from `carry`.
    burn_in: int = 0  # The first this many steps only refresh the memory, and pass no gradient.
    # The position, leaves and carry of each `Obs` that is known to hold just what the history does.
    agreeing: tuple[tuple[Tensor, ...], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """Nothing is known of a copy, which may be changed in place."""
        return vars(self) | {"agreeing": ()}


@dataclass(frozen=True, kw_only=True)
class Obs:
    """Observations with any leading axes, and what a network needs beside them. Hand it to a network whole."""

    leaves: dict[str, Tensor]  # Raw values, [..., frame_stack, *leaf.shape], oldest frame first.
    mask: Tensor | None = None  # [..., sum(choices)] bool: which actions are legal.
    carry: dict[str, Tensor] = field(default_factory=dict)  # What the agent carried into each observation.
    history: History | None = None  # With one, memory is recomputed instead of taken from `carry`.
    position: Tensor | None = None  # [T, B] or [B]: each one's index in the history. None: they are the whole of it.

    def at(self, time: int) -> "Obs":
        """Those of one step of sequences. [T, B] -> [B]."""
        history, position = self.history, self.position
        if history is not None and position is None:
            position = torch.ones_like(history.linked, dtype=torch.int64).cumsum(0) - 1
        return Obs(
            leaves={name: leaf[time] for name, leaf in self.leaves.items()},
            mask=None if self.mask is None else self.mask[time],
            carry={name: value[time] for name, value in self.carry.items()},
            history=history,
            position=None if position is None else position[time],
        )


def checked_mask(mask: Tensor | None, is_needed: bool) -> Tensor | None:
    """Where the environment has masks, the lack of one does not mean that every action is legal."""
    if mask is None and is_needed:
        raise SettingError(
            "A network was given an Obs without a mask, so it cannot tell which actions are legal. Make that Obs "
            "with dataclasses.replace(obs, leaves=...), which keeps the mask, or give it one."
        )
    return mask


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Transitions, with leading axes [B] or [T, B]."""

    obs: Obs  # What the agent saw, to hand to a network whole.
    action: Tensor  # As `act` gave it.
    reward: Tensor  # Already scaled.
    discount: Tensor  # The factor on the successor's value: zero after a termination.
    next_obs: Obs  # The true successor, never the observation after a reset.
    terminated: Tensor  # The task ended.
    truncated: Tensor  # The episode was cut short.
    continues: Tensor  # The next transition along T follows from this one.
    weight: Tensor  # Averages one over the batch, and is zero on padding.
    extras: dict[str, Tensor]  # What `act` asked to store, and what `learn` added.
    info: dict[str, Tensor]  # The entries of `info` that `info_keys` names, and limited costs, summed as `reward` is.
    channels: dict[str, Tensor] = field(default_factory=dict)  # Costs, summed as `reward` is but not scaled.

    def mean(self, per_sample: Tensor) -> Tensor:
        """The weighted mean that every loss should use. Under torchrun it covers the batches of all ranks."""
        if per_sample.shape != self.weight.shape:
            raise ValueError(
                f"batch.mean needs one value per sample, shape {tuple(self.weight.shape)}, but got "
                f"{tuple(per_sample.shape)}. Look for a [B, 1] that met a [B], or an axis left to sum."
            )
        return mean_over_ranks((self.weight * per_sample).mean())

    def at(self, time: int) -> "Batch":
        """One step of sequences, with its weights as they are. [T, B] -> [B]."""
        if self.weight.dim() != 2:
            raise SettingError("batch.at picks a step of sequences [T, B], and this batch has lone transitions [B].")
        rest = dataclasses.replace(self, obs=Obs(leaves={}), next_obs=Obs(leaves={}))
        step = _rebuilt(rest, {key: tensor[time] for key, tensor in _tensors_in(rest).items()})
        return cast(Batch, dataclasses.replace(step, obs=self.obs.at(time), next_obs=self.next_obs.at(time)))

    def join(self, *others: "Batch") -> "Batch":
        """Its samples and then those of the others, along B. Each keeps its weight, its memory and its row."""
        return cast(Batch, _joined((self, *others), self.weight.dim() - 1, "batch"))

    def with_extras(self, **extras: Tensor) -> "Batch":
        """The same batch with further `extras`: the way to hand more to a loss whose signature is fixed."""
        return dataclasses.replace(self, extras=self.extras | extras)


@dataclass(frozen=True)
class Decision:
    """What `act` returns."""

    action: Tensor  # For each stream: indices of choices, or numbers whose bounds count as -1 and 1.
    extras: dict[str, Tensor] = field(default_factory=dict)  # Stored, and given back as `batch.extras`.
    carry: dict[str, Tensor] = field(default_factory=dict)  # Given back as `obs.carry` at the next step.


class Lent(Batch):
    """A batch that nobody has looked into. The first look turns it into a plain `Batch` with tensors of its own."""

    def __getattribute__(self, name: str) -> Any:
        fields = _peek(self, "__dict__")
        lender, saved = fields.pop("lender"), fields.pop("saved", None)
        fields.update(vars(lender.copy(saved)))
        object.__setattr__(self, "__class__", Batch)
        if lender.on_first_look is not None:
            lender.on_first_look(self)
        return getattr(self, name)


def borrowed(value: Any) -> Any:
    """The buffers behind a lent batch, for code that neither keeps nor changes them. Anything else is given back."""
    if type(value) is Lent and "saved" not in (fields := _peek(value, "__dict__")):
        return fields["lender"].buffers
    return value


class Lender:
    """Lets every batch be its holder's own, while compiled code reads one set of buffers that is refilled in place.

    A batch is handed out empty. Compiled code, which neither keeps nor changes its arguments, is given the buffers
    behind it. Python gets a copy at its first look. Copying every batch would cost as much as a small update.
    Call `recall` before refilling the buffers.
    """

    on_first_look: Callable[[Batch], None] | None = None

    def __init__(self, buffers: Batch) -> None:
        self.buffers = buffers
        self._out: Callable[[], Batch | None] = lambda: None

    def lend(self) -> Batch:
        batch = object.__new__(Lent)
        _peek(batch, "__dict__")["lender"] = self
        self._out = weakref.ref(batch)
        return batch

    def recall(self) -> None:
        """Saves the values of the last batch, if that is still held and has none of its own."""
        if type(batch := self._out()) is Lent:
            memory, fields = self._memory, _peek(batch, "__dict__")
            if "saved" not in fields:  # Mostly a loop's variable holds it and never looks, so this has to be quick.
                fields["saved"] = b"".join(memory) if memory else [tensor.clone() for tensor in self.tensors]

    def copy(self, saved: bytes | list[Tensor] | None = None) -> Batch:
        """Of the buffers as they are, or as they were saved."""
        with torch.inference_mode(False):  # Or a first look in that mode would leave tensors that autograd refuses.
            tensors = _unpacked(saved, self._memory) if isinstance(saved, bytes) else saved or self.tensors
            copies = dict(zip(map(id, self.tensors), map(Tensor.clone, tensors), strict=True))
        batch: Batch = _rebuilt(self.buffers, copies)
        return batch

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return list(_tensors_in(self.buffers).values())

    @functools.cached_property
    def _memory(self) -> list[memoryview]:
        """Empty unless all of it is contiguous, and of a kind that NumPy can view."""
        with contextlib.suppress(TypeError):
            if all(tensor.is_contiguous() for tensor in self.tensors):
                return [tensor.numpy().data for tensor in self.tensors]
        return []


def _unpacked(saved: bytes, like: list[memoryview]) -> Iterator[Tensor]:
    starts = itertools.accumulate((view.nbytes for view in like), initial=0)
    for start, array in zip(starts, map(np.asarray, like), strict=False):
        yield torch.from_numpy(np.frombuffer(saved, array.dtype, array.size, start).reshape(array.shape).copy())


def _parts(value: Any) -> dict[str, Any]:
    """What a copy is made from: a dict's entries, or the state that a record gives to `copy.copy`."""
    if isinstance(value, Batch | Obs | History):
        return cast(dict[str, Any], value.__getstate__())
    return value if isinstance(value, dict) else {}


def _tensors_in(value: Any) -> dict[int, Tensor]:
    if isinstance(value, Tensor):
        return {id(value): value}
    return {key: tensor for part in _parts(value).values() for key, tensor in _tensors_in(part).items()}


def _rebuilt(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` starts with those of the tensors. This takes a third of the time of `copy.deepcopy`."""
    if id(value) not in copies:
        parts = {name: _rebuilt(part, copies) for name, part in _parts(value).items()}
        copies[id(value)] = type(value)(parts) if isinstance(value, dict) else type(value)(**parts) if parts else value
    return copies[id(value)]


def _joined(values: Sequence[Any], axis: int, path: str) -> Any:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"{value.dtype} {['B' if place == axis else size for place, size in enumerate(value.shape)]}"
        return sorted(_parts(value)) if isinstance(value, Batch | Obs | History | dict) else value

    first = values[0]
    for other in (each for each in values if outline(each) != outline(first)):
        raise SettingError(
            f"Batches cannot be joined, since {path} is {outline(first)!s:.200} in one and {outline(other)!s:.200} in "
            "another. Draw them alike, and give the same extras to all."
        )
    if isinstance(first, Tensor):
        return torch.cat(list(values), axis)
    axis, parts = 1 if isinstance(first, History) else axis, [_parts(each) for each in values]
    joined = {name: _joined([each[name] for each in parts], axis, f"{path}.{name}") for name in parts[0]}
    return type(first)(joined) if isinstance(first, dict) else type(first)(**joined) if joined else first


@dataclass(frozen=True)
class Episode:
    step: int  # The run's clock when it ended.
    return_: float  # The undiscounted sum of raw rewards, late ones included.
    length: int
    info: dict[Any, Any] = field(default_factory=dict)  # The last step's; with several agents, each one's by its id.
    components: dict[str, float] = field(default_factory=dict)  # The sum of each component of its late reward.
    agent_returns: dict[str, float] = field(default_factory=dict)  # With several agents: each one's share.
    totals: dict[str, float] = field(default_factory=dict)  # The sum of each cost, and of each part of the reward.

    @property
    def logged_info(self) -> dict[str, float]:
        """The entries of `info` that `log_info` names, and `is_success`."""
        return getattr(self.info, "logged", self.info)
