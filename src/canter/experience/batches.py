"""Gathers rows of the journal into batches. The buffers are refilled in place, where compiled code reads them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from canter.core.arrival import Array
from canter.core.records import Batch, History, Obs
from canter.experience.journal import Journal


@dataclass
class Reading:
    """How rows are to be read."""

    gamma: float
    frames: int = 1
    sequence_steps: int | None = None  # None for an agent without memory.
    reward_divisor: float = 1.0
    device: str = "cpu"


class Gather:
    """Buffers, each both an array and a tensor, that share leading axes."""

    def __init__(self, journal: Journal, shape: tuple[int, ...], device: str) -> None:
        self.journal, self.shape, self.device = journal, shape, device
        self._columns: list[tuple[Array, Array]] = []
        self._uploads: list[tuple[Tensor, Tensor]] = []

    def buffer(self, dtype: np.typing.DTypeLike, *trailing: int) -> tuple[Array, Tensor]:
        array = np.zeros((*self.shape, *trailing), dtype)
        shared = torch.from_numpy(array)
        tensor = shared.to(self.device)
        if tensor is not shared:
            self._uploads.append((tensor, shared))
        return array, tensor

    def column(self, name: str) -> tuple[Array, Tensor]:
        """A buffer that `fill` keeps filled from this column."""
        column = self.journal.columns[name]
        array, tensor = self.buffer(column.dtype, *column.shape[1:])
        self._columns.append((column, array))
        return array, tensor

    def group(self, prefix: str) -> dict[str, Tensor]:
        names = (name for name in self.journal.columns if name.startswith(prefix))
        return {name.removeprefix(prefix): self.column(name)[1] for name in names}

    def fill(self, rows: Array) -> None:
        slots = rows % self.journal.capacity
        for column, array in self._columns:
            column.take(slots, 0, array, "clip")  # Any mode but the default writes without a buffer between.

    def upload(self) -> None:
        for tensor, shared in self._uploads:
            tensor.copy_(shared)


class ObsBuffer:
    """Stacked observations, their masks, and what the agent carried into them."""

    def __init__(self, journal: Journal, shape: tuple[int, ...], reading: Reading) -> None:
        self.journal, self.frames = journal, reading.frames
        self._stacked = Gather(journal, (*shape, reading.frames), reading.device)
        self._single = Gather(journal, shape, reading.device)
        self.leaves, self.carry = self._stacked.group("obs/"), self._single.group("carry/")
        self.mask = self._single.column("mask")[1] if "mask" in journal.columns else None

    def fill(self, rows: Array) -> None:
        self._stacked.fill(self.journal.frames(rows, self.frames))
        self._stacked.upload()
        if self.carry or self.mask is not None:
            self._single.fill(rows)
            self._single.upload()

    def record(self, history: History | None = None, part: slice = slice(None), position: Tensor | None = None) -> Obs:
        return Obs(
            leaves={name: leaf[part] for name, leaf in self.leaves.items()},
            mask=None if self.mask is None else self.mask[part],
            carry={name: value[part] for name, value in self.carry.items()},
            history=history,
            position=position,
        )


class StepBuffer:
    """All of a batch but its observations."""

    def __init__(self, journal: Journal, shape: tuple[int, ...], reading: Reading) -> None:
        self.reading = reading
        self.gather = gather = Gather(journal, shape, reading.device)
        self._reward, reward = gather.column("reward")
        self._terminated, terminated = gather.column("terminated")
        self._discount, discount = gather.buffer(np.float32)
        self.continues, continues = gather.buffer(bool)
        self.weight, weight = gather.buffer(np.float32)
        self.weight[...] = 1
        self.extras, self._info = gather.group("extras/"), gather.group("info/")
        self._discounts = np.array([reading.gamma, 0], np.float32)
        self._fields = {
            "action": gather.column("action")[1],
            "reward": reward,
            "discount": discount,
            "terminated": terminated,
            "truncated": gather.column("truncated")[1],
            "continues": continues,
            "weight": weight,
        }

    def weigh(self, valid: Array) -> None:
        """Takes padding out of every mean."""
        self.weight[...] = valid * (valid.size / valid.sum())

    def fill(self, rows: Array) -> None:
        self.gather.fill(rows)
        if self.reading.reward_divisor != 1:
            self._reward /= self.reading.reward_divisor
        self._discounts.take(self._terminated.view(np.uint8), 0, self._discount, "clip")
        self.gather.upload()

    def record(self, obs: Obs, next_obs: Obs) -> Batch:
        return Batch(obs=obs, next_obs=next_obs, extras=dict(self.extras), info=self._info, **self._fields)


class Transitions:
    """A batch of the transitions that arrive at given rows. With two axes, the first is time."""

    def __init__(
        self,
        journal: Journal,
        shape: tuple[int, ...],
        reading: Reading,
        *,
        unrolled: bool = False,
        added: dict[str, Array] | None = None,
    ) -> None:
        """`unrolled` recomputes memory along the first axis. `added` are examples [M, ...] of further extras."""
        self.journal = journal
        self.steps = StepBuffer(journal, shape, reading)
        self._obs, self._next_obs = ObsBuffer(journal, shape, reading), ObsBuffer(journal, shape, reading)
        self._linked, linked = self.steps.gather.buffer(bool)
        self.added: dict[str, Array] = {}
        for name, example in (added or {}).items():
            self.added[name], self.steps.extras[name] = self.steps.gather.buffer(example.dtype, *example.shape[1:])
        history = History(leaves=self._obs.leaves, carry=self._obs.carry, linked=linked) if unrolled else None
        self.batch = self.steps.record(self._obs.record(history), self._next_obs.record())

    def fill(self, rows: Array, sources: Array | None = None) -> Batch:
        sources = self.journal.previous(rows) if sources is None else sources
        if rows.ndim == 2:
            self.steps.continues[:-1] = self._linked[1:] = sources[1:] == rows[:-1]
        self._obs.fill(sources)
        self._next_obs.fill(rows)
        self.steps.fill(rows)
        return self.batch


class Sequences:
    """A batch [T, B] of consecutive transitions, after a burn-in. `obs` and `next_obs` share one history."""

    def __init__(self, journal: Journal, steps: int, count: int, burn_in: int, reading: Reading) -> None:
        self.journal, self.burn_in = journal, burn_in
        length = burn_in + steps + 1
        self._obs = ObsBuffer(journal, (length, count), reading)
        self._steps = StepBuffer(journal, (steps, count), reading)
        self._links = Gather(journal, (length, count), reading.device)
        self._linked, linked = self._links.buffer(bool)
        history = History(leaves=self._obs.leaves, carry=self._obs.carry, linked=linked, burn_in=burn_in)
        position = torch.arange(length, device=reading.device)[:, None].repeat(1, count)
        parts = slice(burn_in, -1), slice(burn_in + 1, None)
        self.batch = self._steps.record(*(self._obs.record(history, part, position[part]) for part in parts))

    def fill(self, rows: Array) -> Batch:
        """`rows` are [burn_in + T + 1, B]. The jump from an episode's end to the next one's start is padding."""
        self._linked[1:] = ~self.journal.take("first", rows[1:])
        self._links.upload()
        valid = self._linked[self.burn_in + 1 :]
        self._steps.weigh(valid)
        self._steps.continues[:-1] = valid[:-1] & valid[1:]
        self._obs.fill(rows)
        self._steps.fill(rows[self.burn_in + 1 :])
        return self.batch
