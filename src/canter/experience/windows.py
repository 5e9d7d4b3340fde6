"""Looks ahead of a transition within its stream: up to n steps, or to the end of its episode."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.marks import as_table
from canter.experience.storage import Ring, Storage


@dataclass(frozen=True)
class Goals:
    """Goals to show in place of the stored ones, one for each of a batch's last axis."""

    leaf: str
    values: Any  # [B, ...]
    since: Any  # [B]: the first row that shows it. For one that keeps its own goal, beyond all rows.


@dataclass(frozen=True)
class Window:
    """The steps of each sample's n-step return: as arrays for a transform, and as tensors while they are gathered."""

    rows: Any  # [n, ...]: each step's row. A window that is cut short repeats its last.
    length: Any  # [...]: how many steps it has.
    complete: Any  # [...]: it has all its steps, or has reached its episode's end.
    # What is to be read in place of the storage's own, if anything.
    reward: Any = None  # As `rows`. Clipped and shaped, but not scaled.
    terminated: Any = None  # [...]: of the last step.
    goals: Goals | None = None

    @classmethod
    def single(cls, rows: Array, reward: Array | None = None) -> "Window":
        """Windows of one step."""
        ones = np.ones(rows.shape, np.int64)
        return cls(rows[None], ones, ones > 0, None if reward is None else reward[None])

    def pick(self, which: Tensor) -> "Window":
        return Window(self.rows[:, which], self.length[which], self.complete[which])


class Windows(nn.Module):
    """The storage links rows only backward, so that they never change. This adds the links forward."""

    def __init__(self, ring: Ring, steps: int) -> None:
        super().__init__()
        self.ring, self.steps = ring, steps
        self.reach = torch.tensor(float(steps))  # Windows are cut short after this many steps, and keep their shape.
        # To the next step of the episode; 0 while that is still to come, and -1 if none will. The last is a spare.
        self._ahead = as_table(torch.zeros(ring.capacity + 1, dtype=torch.int32))

    def after(self, rows: Tensor) -> Window:
        chain, capacity, reach = [rows], self.ring.capacity, self.reach.round()
        for step in range(1, self.steps):
            chain.append(chain[-1] + self._ahead[chain[-1] % capacity].clamp(min=0) * (reach > step))
        steps = torch.stack(chain)
        length = (steps[:-1] != steps[1:]).sum(0) + 1
        return Window(steps, length, complete=(length == reach) | (self._ahead[chain[-1] % capacity] < 0))

    def link(self, rows: Tensor) -> None:
        """For all the held rows from some row on. It does no harm to link one again."""
        ring = self.ring
        self._ahead[rows % ring.capacity] = -ring.ended(rows).int()
        before = ring.previous(rows)
        slots = torch.where((before < rows) & (before >= ring.span[0]), before % ring.capacity, ring.capacity)
        self._ahead[slots] = torch.where(ring.take("first", rows) | ring.ended(before), -1, rows - before).int()


class Episodes:
    """Lists the steps of each episode side by side, once it has ended. A lost life ends one too.

    No answer depends on a row that is overwritten, so a resumed run builds this anew and gets the same ones.
    """

    def __init__(self, storage: Storage, most: int | None = None) -> None:
        """Only the newest `most` episodes count as kept."""
        self.storage = storage
        # A ring of rows. Between a row's listing and its overwriting, only rows held at either time are listed.
        self._listed = np.zeros(2 * storage.capacity, np.int64)
        self._count = self._seen = 0
        self._place = np.zeros(storage.capacity, np.int64)  # By slot: where it is listed, or -1.
        self._left = np.zeros(storage.capacity, np.int32)  # How many steps of its episode follow it.
        self._origin = np.zeros(storage.capacity, np.int64)  # The row from which its episode's first step leaves.
        self._running: dict[int, list[int]] = {}  # By stream.
        self._newest: deque[tuple[int, int, int]] = deque(maxlen=most)  # The place, length and origin of each.
        self._table: Array | None = None  # The same, as an array.

    def finished(self, rows: Array) -> Array:
        """Whether each row is a step of an episode that has ended."""
        self._catch_up()
        return self._place.take(rows % self.storage.capacity) >= 0

    def ended_since(self, row: int) -> Array:
        """The steps of the episodes that ended at this row or later."""
        rows = self.storage.held(row)
        origins = self.origin(rows[self.finished(rows) & self.storage.ended(rows)])
        rows = self.storage.held(origins.min(initial=self.storage.stop))
        return rows[self.finished(rows) & np.isin(self.origin(rows), origins)]

    def origin(self, rows: Array) -> Array:
        return self._origin.take(rows % self.storage.capacity)

    def later(self, rows: Array, share: Array | float) -> Array:
        """For finished rows: the step that lies this share, in [0, 1], of the way from each to its episode's end."""
        slots = rows % self.storage.capacity
        left = self._left.take(slots)
        ahead = np.minimum((share * (left + 1)).astype(np.int64), left)
        return self._rows_at(self._place.take(slots) + ahead)

    def kept(self, rows: Array) -> Array:
        """Whether each row is a step of one of the newest episodes, none of which has been overwritten."""
        self._catch_up()
        oldest = self._newest[0][0] if self._newest else self._count
        return (self._place.take(rows % self.storage.capacity) >= oldest) & (self.origin(rows) >= self.storage.start)

    def steps_at(self, shares: Array) -> Array:
        """The rows at these shares, in [0, 1), of the kept episodes laid end to end. Any row if none is kept."""
        places, lengths = self._kept()
        if not len(places):
            return np.full(len(shares), self.storage.start)
        ends = lengths.cumsum()
        drawn = (shares * ends[-1]).astype(np.int64)
        which = ends.searchsorted(drawn, "right")
        return self._rows_at(places[which] + lengths[which] + drawn - ends[which])

    def draw(self, count: int, generator: np.random.Generator) -> tuple[Array, Array] | None:
        """Kept episodes as rows [T, count], padded with their last, and which rows are not padding.

        T is a power of two, so that compiled code meets few shapes.
        """
        places, lengths = self._kept()
        if not len(places):
            return None
        which = generator.integers(len(places), size=count)
        time = np.arange(1 << int(lengths[which].max() - 1).bit_length())[:, None]
        rows = self._rows_at(places[which] + np.minimum(time, lengths[which] - 1))
        return rows, time < lengths[which]

    def _rows_at(self, places: Array) -> Array:
        return self._listed.take(places % len(self._listed))

    def _kept(self) -> tuple[Array, Array]:
        self._catch_up()
        if self._table is None:
            self._table = np.array(self._newest, np.int64).reshape(-1, 3)
        places, lengths, _ = self._table[self._table[:, 2] >= self.storage.start].T
        return places, lengths

    def _catch_up(self) -> None:
        storage = self.storage
        if self._seen == storage.stop:
            return
        rows, self._seen = np.arange(max(self._seen, storage.start), storage.stop), storage.stop
        self._place[rows % storage.capacity] = -1
        unlinked = storage.previous(rows) < storage.start
        columns = (rows, storage.take("stream", rows), storage.take("first", rows), unlinked, storage.ended(rows))
        for row, stream, first, lost_its_past, ended in zip(*(column.tolist() for column in columns), strict=True):
            if first or lost_its_past:  # An episode that was dropped halfway never finishes.
                self._running[stream] = []
            if first:
                continue
            steps = self._running.setdefault(stream, [])
            steps.append(row)
            if ended:
                self._list(np.array(self._running.pop(stream)))
            elif len(steps) > 2 * storage.capacity:  # An endless episode.
                del steps[: storage.capacity]
        while self._newest and self._newest[0][2] < storage.start:
            self._newest.popleft()
            self._table = None

    def _list(self, rows: Array) -> None:
        rows = rows[rows >= self.storage.start]
        slots, places = rows % self.storage.capacity, self._count + np.arange(len(rows))
        origin = self.storage.previous(rows[:1]).item()
        self._listed[places % len(self._listed)] = rows
        self._place[slots], self._left[slots], self._origin[slots] = places, places[-1] - places, origin
        self._newest.append((self._count, len(rows), origin))
        self._count, self._table = self._count + len(rows), None
