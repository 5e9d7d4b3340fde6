"""The one store of experience: a ring of rows, in the order in which observations arrived."""

from collections.abc import Sequence

import numpy as np

from canter.core.arrival import Array


class Journal:
    """A row is an observation, with the step that led to it: its action, reward and endings.

    A transition is thus a row that is not `first`, together with the row before it in its stream. So each
    observation is stored once, an episode's final one included; streams may advance at different rates;
    and a row never changes once written, which lets checkpoints save only the new ones. Rows are
    addressed by their number since the run began.

    A column `elapsed`, if there is one, says how many of the environment's steps each row's step stands for.
    """

    def __init__(self, sources: dict[str, Array], capacity: int) -> None:
        """`sources` are arrays [N, ...] that the caller refills; `append` copies from them."""
        count = len(sources["first"])
        self._sources, self.capacity = sources, capacity
        self.stop = 0  # The number of the next row.
        self._floor = 0
        self.newest: list[int | None] = [None] * count  # Each stream's latest row.
        self._back = np.zeros(count, np.int32)
        sources = {**sources, "stream": np.arange(count, dtype=np.int32), "back": self._back}
        self.columns = {name: np.zeros((capacity, *each.shape[1:]), _stored(each)) for name, each in sources.items()}
        self._copies = [(self.columns[name], source) for name, source in sources.items()]

    @staticmethod
    def bytes_per_row(sources: dict[str, Array]) -> int:
        return sum(source[:1].size * _stored(source).itemsize for source in sources.values()) + 8

    @property
    def start(self) -> int:
        """The number of the oldest row that is still held."""
        return max(self._floor, self.stop - self.capacity)

    def sequel(self, capacity: int) -> "Journal":
        """An empty journal that goes on where this one stops, so that its rows can be written here later."""
        sequel = Journal(self._sources, capacity)
        sequel._floor = sequel.stop = self.stop
        sequel.newest = list(self.newest)
        return sequel

    def holding(self, start: int, more: int) -> "Journal":
        """This journal or a larger copy, which can take `more` rows and lose none from `start` on."""
        start = max(start, self.start)
        if self.stop + more - start <= self.capacity:
            return self
        larger = self.sequel(2 * (self.stop + more - start))
        larger._floor = start
        larger.write(start, self.read(start, self.stop))
        return larger

    def append_all(self) -> None:
        """Adds a row for every stream."""
        slot, count = self.stop % self.capacity, len(self.newest)
        if slot + count > self.capacity:
            self.append(range(count))
            return
        back, stop, slots = self._back.data, self.stop, slice(slot, slot + count)
        for stream, newest in enumerate(self.newest):
            back[stream] = 0 if newest is None else stop + stream - newest
        for column, source in self._copies:
            column[slots] = source
        self.stop += count
        self.newest = list(range(stop, self.stop))

    def append(self, streams: Sequence[int]) -> None:
        """Adds a row for each of these streams."""
        for stream in streams:
            newest, self.newest[stream] = self.newest[stream], self.stop
            self._back[stream] = 0 if newest is None else self.stop - newest
            for column, source in self._copies:
                column[self.stop % self.capacity] = source[stream]
            self.stop += 1

    def extend(self, stream: int, rows: dict[str, Array]) -> None:
        """Adds consecutive rows of one stream, given as columns."""
        back, newest = np.ones(len(rows["first"]), np.int32), self.newest[stream]
        back[0] = 0 if newest is None else self.stop - newest
        self.write(self.stop, rows | {"back": back, "stream": np.full(len(back), stream, np.int32)})

    def take(self, name: str, rows: Array) -> Array:
        return self.columns[name].take(rows % self.capacity, 0)

    def arrivals(self, start: int) -> Array:
        """The rows from `start` on that are held, and at which a transition arrives."""
        rows = np.arange(max(start, self.start), self.stop)
        return rows[~self.take("first", rows)]

    def ended(self, rows: Array) -> Array:
        ended: Array = self.take("terminated", rows) | self.take("truncated", rows)
        return ended

    def previous(self, rows: Array) -> Array:
        """The row before each in its stream, in whatever episode. A stream's very first row gives itself."""
        return rows - self.take("back", rows)

    def frames(self, rows: Array, count: int) -> Array:
        """The `count` rows that end at each, oldest first, padded with the episode's first. [...] -> [..., count]."""
        stack = [rows]
        for _ in range(count - 1):
            stack.append(np.where(self.take("first", stack[-1]), stack[-1], self.previous(stack[-1])))
        return rows[..., None] if count == 1 else np.stack(stack[::-1], -1)

    # What checkpoints need.

    @property
    def row_bytes(self) -> int:
        return sum(column[:1].nbytes for column in self.columns.values())

    def read(self, start: int, stop: int) -> dict[str, Array]:
        rows = np.arange(start, stop)
        return {name: self.take(name, rows) for name in self.columns}

    def clear(self, start: int) -> None:
        self._floor = self.stop = start
        self.newest = [None] * len(self.newest)

    def write(self, start: int, columns: dict[str, Array]) -> None:
        rows = np.arange(start, start + len(columns["first"]))
        for name, column in self.columns.items():
            column[rows % self.capacity] = columns[name]
        streams, from_end = np.unique(columns["stream"][::-1], return_index=True)
        for stream, row in zip(streams, rows[::-1][from_end].tolist(), strict=True):
            self.newest[stream] = row
        self.stop = start + len(rows)


def _stored(source: Array) -> np.dtype[np.generic]:
    return np.dtype(np.float32) if source.dtype == np.float64 else source.dtype
