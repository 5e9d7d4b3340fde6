"""The one store of experience: a ring of rows, in the order in which observations arrived."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array, send_into
from canter.core.marks import as_table

Rows = TypeVar("Rows", Array, Tensor)

_SHARE_OF_FREE_MEMORY = 0.5  # The rest is for the batches and the updates.
_CHUNK_BYTES = 2**26  # Sent at a time, since pinned memory is scarce.


class Links:
    """Follows a storage's rows back along their streams. Rows are given as arrays, or to a `Ring` as tensors."""

    take: Callable[[str, Any], Any]
    _stack: Callable[..., Any]

    def ended(self, rows: Rows) -> Rows:
        return cast(Rows, self.take("terminated", rows) | self.take("truncated", rows))

    def previous(self, rows: Rows) -> Rows:
        """The row before each in its stream, in whatever episode. A stream's very first row gives itself."""
        return cast(Rows, rows - self.take("back", rows))

    def frames(self, rows: Rows, count: int) -> Rows:
        """The `count` rows that end at each, oldest first, padded with the episode's first. [...] -> [..., count]."""
        if count == 1:
            return rows[..., None]
        stack = [rows]
        for _ in range(count - 1):
            stack.append(stack[-1] - self.take("back", stack[-1]) * ~self.take("first", stack[-1]))
        return cast(Rows, self._stack(stack[::-1], -1))


class Ring(Links, nn.Module):
    """A storage as tensor-only code sees it. `span` holds its `start` and `stop` as of the last `Storage.show`."""

    _stack = staticmethod(torch.stack)

    def __init__(self, columns: dict[str, Tensor]) -> None:
        super().__init__()
        self.columns = {name: as_table(column) for name, column in columns.items()}
        some = next(iter(columns.values()))
        self.capacity, self.span = len(some), some.new_zeros(2, dtype=torch.int64)

    def take(self, name: str, rows: Tensor) -> Tensor:
        return self.columns[name][rows % self.capacity]


class Storage(Links):
    """A row is an observation, with the step that led to it: its action, reward and endings.

    A transition is thus a row that is not `first`, together with the row before it in its stream. So each
    observation is stored once, an episode's final one included; streams may advance at different rates;
    and a row never changes once written, which lets checkpoints save only the new ones. Rows are
    addressed by their number since the run began. Frame stacks, n-step windows and sequences all follow the links
    between a stream's rows, so none can cross into another stream.

    A column `elapsed`, if there is one, says how many of the environment's steps each row's step stands for.

    Rows that a resume could not read leave a gap. Nothing arrives at them, and a row that followed one links to before
    `start`, just as if its past had been overwritten.
    """

    _stack = staticmethod(np.stack)

    def __init__(self, sources: dict[str, Array], capacity: int) -> None:
        """`sources` are arrays [N, ...] that the caller refills; `append` copies from them."""
        self._count = count = len(sources["first"])
        self._sources, self.capacity = sources, capacity
        self.stop = 0  # The number of the next row.
        self._floor = 0
        self.gaps: list[range] = []
        # Each stream's latest row is one of those added together from `_together` on, unless it has moved since.
        self._together = 0
        self._moved: dict[int, int | None] = dict.fromkeys(range(count))
        self._backs = np.zeros(count, np.int32)
        self._back = self._backs.data
        sources = {**sources, "stream": np.arange(count, dtype=np.int32), "back": self._backs}
        self.columns = {
            name: np.zeros((capacity, *each.shape[1:]), _stored(name, each)) for name, each in sources.items()
        }
        # A lone stream's number is the 0 that its column starts with.
        pairs = [(self.columns[name], source) for name, source in sources.items() if name != "stream" or count > 1]
        self._by_row = [_quickest(*pair) for pair in pairs]
        self._by_slice = [_quickest(*pair) if pair[0].dtype == pair[1].dtype else pair for pair in pairs]

    @classmethod
    def of(cls, columns: dict[str, Array]) -> "Storage":
        """One stream whose rows are these very columns, and that takes no more."""
        count = len(next(iter(columns.values())))
        storage = cls({"first": np.zeros(1, bool)}, 0)
        links = {"stream": np.zeros(count, np.int32), "back": (np.arange(count) > 0).astype(np.int32)}
        columns = {name: np.require(column, requirements=("C", "W")) for name, column in columns.items()}
        storage.columns, storage.capacity, storage.stop = links | columns, count, count
        return storage

    @staticmethod
    def bytes_per_row(sources: dict[str, Array]) -> int:
        return sum(source[:1].size * _stored(name, source).itemsize for name, source in sources.items()) + 8

    @property
    def start(self) -> int:
        """The number of the oldest row that is still held."""
        return max(self._floor, self.stop - self.capacity)

    @functools.cached_property
    def ring(self) -> Ring:
        return Ring({name: torch.from_numpy(column) for name, column in self.columns.items()})

    @functools.cached_property
    def _span(self) -> Any:
        return self.ring.span.numpy().data

    def show(self) -> None:
        """Lets the ring see which rows are held now."""
        span, stop = self._span, self.stop
        span[0], span[1] = max(self._floor, stop - self.capacity), stop

    @property
    def newest(self) -> list[int | None]:
        """Each stream's latest row."""
        return [self._moved.get(stream, self._together + stream) for stream in range(self._count)]

    @newest.setter
    def newest(self, rows: Sequence[int | None]) -> None:
        self._moved = dict(enumerate(rows))
        for stream, row in self._moved.items() if self.gaps else ():
            if row is not None and self._is_lost(row):
                self._moved[stream] = self.start - 1

    def sequel(self, capacity: int) -> "Storage":
        """An empty storage that goes on where this one stops, so that its rows can be written here later."""
        sequel = Storage(self._sources, capacity)
        sequel.clear(self.stop)
        sequel.newest = self.newest
        return sequel

    def holding(self, start: int, more: int) -> "Storage":
        """This storage or a larger copy, which can take `more` rows and lose none from `start` on."""
        start = max(start, self.start)
        if self.stop + more - start <= self.capacity:
            return self
        larger = self.sequel(2 * (self.stop + more - start))
        larger._floor = start
        larger.write(start, self.read(start, self.stop))
        return larger

    def append_all(self) -> None:
        """Adds a row for every stream."""
        if self._count == 1:
            self.append((0,))
            return
        stop, count, moved = self.stop, self._count, self._moved
        slot = stop % self.capacity
        if slot + count > self.capacity:
            self.append(range(count))
            return
        if len(moved) < count:
            self._backs.fill(stop - self._together)
        for stream, newest in moved.items():
            self._back[stream] = 0 if newest is None else stop + stream - newest
        moved.clear()
        slots = slice(slot, slot + count)
        for column, source in self._by_slice:
            column[slots] = source
        self._together, self.stop = stop, stop + count

    def append(self, streams: Sequence[int]) -> None:
        """Adds a row for each of these streams."""
        moved = self._moved
        for stream in streams:
            stop, newest = self.stop, moved.get(stream, self._together + stream)
            self._back[stream], slot = 0 if newest is None else stop - newest, stop % self.capacity
            for column, source in self._by_row:
                column[slot] = source[stream]
            moved[stream], self.stop = stop, stop + 1

    def extend(self, stream: int, rows: dict[str, Array]) -> None:
        """Adds consecutive rows of one stream, given as columns."""
        back, newest = np.ones(len(rows["first"]), np.int32), self.newest[stream]
        back[0] = 0 if newest is None else self.stop - newest
        self.write(self.stop, rows | {"back": back, "stream": np.full(len(back), stream, np.int32)})

    def slots(self, rows: Array) -> Array:
        """Where rows lie in the columns."""
        return rows if self.stop < self.capacity else rows % self.capacity

    def take(self, name: str, rows: Array) -> Array:
        return self.columns[name].take(self.slots(rows), 0)

    def held(self, start: int) -> Array:
        """The rows from `start` on that are neither overwritten nor lost."""
        rows = np.arange(max(start, self.start), self.stop)
        return rows[~self._is_lost(rows)] if self.gaps else rows

    def arrivals(self, start: int) -> Array:
        """The rows from `start` on that are held, and at which a transition arrives."""
        rows = self.held(start)
        return rows[~self.take("first", rows)]

    # What checkpoints need.

    @property
    def row_bytes(self) -> int:
        return sum(column[:1].nbytes for column in self.columns.values())

    def read(self, start: int, stop: int) -> dict[str, Array]:
        rows = np.arange(start, stop)
        return {name: self.take(name, rows) for name in self.columns}

    def clear(self, start: int) -> None:
        self.stop = self._floor = self._together = start
        self.gaps, self.newest = [], [None] * self._count

    def write(self, start: int, columns: dict[str, Array]) -> None:
        rows = np.arange(start, start + len(columns["first"]))
        places = slice(at, at + len(rows)) if (at := start % self.capacity) + len(rows) <= self.capacity else None
        for name, column in self.columns.items():
            column[places or rows % self.capacity] = columns[name]
        if self.gaps:
            self._unlink(rows[self._is_lost(rows - columns["back"])])
        self._moved.update(zip(columns["stream"].tolist(), rows.tolist(), strict=True))  # Each stream's last stays.
        self.stop = start + len(rows)

    def skip(self, stop: int) -> None:
        """Leaves a gap up to `stop`, in which any stream's latest row may have been."""
        rows = np.arange(self.stop, stop)
        self.columns["first"][rows % self.capacity] = True
        self._unlink(rows)
        self.gaps.append(range(self.stop, stop))
        self.stop, self.newest = stop, [self.start - 1] * self._count

    def _is_lost(self, rows: Array | int) -> Array:
        inside = np.array([(gap.start <= rows) & (rows < gap.stop) for gap in self.gaps])
        return np.asarray(inside.any(0))

    def _unlink(self, rows: Array) -> None:
        self.columns["back"][rows % self.capacity] = rows - (self.start - 1)


def by_stream(streams: Array) -> Array:
    """The order that puts each stream's rows together. NumPy sorts short integers several times as fast."""
    return streams.astype(np.min_scalar_type(streams.max(initial=0))).argsort(kind="stable")


def _stored(name: str, source: Array) -> np.dtype[np.generic]:
    return np.dtype(np.float32) if source.dtype == np.float64 and not name.startswith("obs/") else source.dtype


def _quickest(column: Array, source: Array) -> tuple[Any, Any]:
    """For a few numbers, a memoryview is three times as quick to write as an array. It has only one axis."""
    fits = source.ndim == 1 and all(each.data.format in set("?bBhHiIlLqQfd") for each in (column, source))
    return (column.data, source.data) if fits else (column, source)


class Mirror:
    """The stored observations on a GPU, so that each crosses to it once and batches are gathered there.

    It is a copy and no more: the storage stays whole for checkpoints and samplers, and no result depends on this.
    """

    def __init__(self, storage: Storage, device: str) -> None:
        self._storage, self._seen, self.device = storage, 0, torch.device(device)
        self._hosts = _observations(storage)
        self.columns = {name: torch.empty_like(host, device=device) for name, host in self._hosts.items()}

    def catch_up(self) -> None:
        """Sends the rows that have come since the last call."""
        storage = self._storage
        if self._seen == storage.stop:
            return
        row, most = max(self._seen, storage.start), max(1, _CHUNK_BYTES // storage.row_bytes)
        while row < storage.stop:
            slot = row % storage.capacity
            count = min(storage.stop - row, storage.capacity - slot, most)
            for name, column in self.columns.items():
                send_into(column[slot : slot + count], self._hosts[name][slot : slot + count])
            row += count
        self._seen = row


def mirror_if_it_fits(storage: Storage, device: str) -> Mirror | None:
    if device == "cpu":
        return None
    free, _ = torch.get_device_module(device).mem_get_info(device)
    needed = sum(column.nbytes for column in _observations(storage).values())
    return Mirror(storage, device) if needed <= _SHARE_OF_FREE_MEMORY * free else None


def _observations(storage: Storage) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in storage.columns.items() if name.startswith("obs/")}
