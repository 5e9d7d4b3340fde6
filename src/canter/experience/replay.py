"""Replay of transitions or of sequences, drawn uniformly or by priority, over one step or several."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter.core.arrival import Array
from canter.core.errors import SettingError
from canter.core.records import Batch
from canter.experience.batches import Reading, Sequences, Transitions
from canter.experience.journal import Journal
from canter.experience.priorities import Priorities
from canter.experience.windows import Windows

_MOST_ROUNDS = 200
PREFETCH_BYTES = 2**18  # A smaller batch is gathered sooner than another thread is woken.


class NothingToSampleError(Exception):
    """No transition is whole yet, as at the very start of a run with n-step returns."""


class _Draw(NamedTuple):
    rows: Array
    buffer: Transitions | Sequences
    spare: bool  # It is the second of a pair of buffers, which take turns.
    gather: Callable[[], Batch]


class Replay:
    """What is drawn is a row at which a transition arrives: a lone one, or the last of a sequence."""

    def __init__(
        self,
        journal: Journal,
        reading: Reading,
        generator: np.random.Generator,
        *,
        n_step: int = 1,
        burn_in: int = 0,
        priorities: Priorities | None = None,
    ) -> None:
        self.journal, self.reading, self.generator = journal, reading, generator
        self.n_step, self.burn_in, self.priorities = n_step, burn_in, priorities
        self.importance_exponent = 1.0
        self._windows = Windows(journal, n_step) if n_step > 1 else None
        self._buffers: dict[tuple[int, bool], Transitions | Sequences] = {}  # By size, and which of a pair.
        self._last: _Draw | None = None
        self._gatherer: Executor | None = None
        self._ahead: dict[int, tuple[_Draw, Future[Batch]]] = {}  # By size.
        self._waiting = np.zeros(0, np.int64)  # Rows that will get a priority once they are whole.
        self._seen = 0  # Rows before this one have a priority, are waiting for one, or never will.

    def sample(self, batch_size: int) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T].

        The batch is valid until the next call with the same size.
        """
        if batch_size in self._ahead:
            self._last, gathered = self._ahead.pop(batch_size)
            batch = gathered.result()
        else:
            self._last = self._draw(batch_size, spare=False)
            batch = self._last.gather()
        if self._gatherer is not None and batch_size * self.reading.frames * self.journal.row_bytes >= PREFETCH_BYTES:
            following = self._draw(batch_size, spare=not self._last.spare)
            self._ahead[batch_size] = following, self._gatherer.submit(following.gather)
        return batch

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Gathers each large batch in another thread, during the update before it. Call `rest` before adding rows."""
        with ThreadPoolExecutor(1, "canter-prefetch") as self._gatherer:
            try:
                yield
            finally:
                self._gatherer, self._ahead = None, {}

    def rest(self) -> None:
        for _, gathered in self._ahead.values():
            gathered.result()

    def prioritize(self, errors: Tensor) -> None:
        """Sets the priorities of the last batch from its errors, one for each transition."""
        assert self.priorities is not None
        if self._last is None or errors.shape != self._last.buffer.batch.weight.shape:
            raise SettingError(
                f"`priority` has shape {tuple(errors.shape)}, but needs one value for each transition of the batch "
                "that was sampled last, in its order."
            )
        rows, buffer, sizes = self._last.rows, self._last.buffer, np.abs(errors.detach().cpu().numpy())
        if isinstance(buffer, Sequences):  # Mostly the largest (Kapturowski et al. 2019).
            sizes = np.where(buffer.valid, sizes, 0)
            sizes = 0.9 * sizes.max(0) + 0.1 * sizes.sum(0) / buffer.valid.sum(0)
        if (held := rows >= self.journal.start).any():
            self.priorities.assign(rows[held] % self.journal.capacity, sizes[held])

    def _draw(self, batch_size: int, spare: bool) -> _Draw:
        buffer = self._buffers.get((batch_size, spare)) or self._new_buffer(batch_size, spare)
        *steps, count = buffer.batch.weight.shape
        choose = self._draw_uniformly if self.priorities is None else self._draw_by_priority
        chain = choose(count, self.burn_in + steps[0] + 1 if steps else 2)  # Consecutive rows, oldest first.
        rows, weights = chain[-1], None
        if self.priorities is not None:
            weights = self.priorities.weights(rows % self.journal.capacity, self.importance_exponent)
        window = self._windows.after(np.stack(chain[-steps[0] :]) if steps else rows) if self._windows else None
        if isinstance(buffer, Sequences):
            return _Draw(rows, buffer, spare, functools.partial(buffer.fill, np.stack(chain), window, weights))
        return _Draw(rows, buffer, spare, functools.partial(buffer.fill, rows, chain[0], window, weights))

    def _new_buffer(self, batch_size: int, spare: bool) -> Transitions | Sequences:
        journal, reading, steps = self.journal, self.reading, self.reading.sequence_steps
        self._buffers[batch_size, spare] = buffer = (
            Transitions(journal, (batch_size,), reading)
            if steps is None
            else Sequences(journal, (steps, max(1, batch_size // steps)), reading, self.burn_in, self.n_step)
        )
        return buffer

    def _draw_uniformly(self, count: int, length: int) -> list[Array]:
        start, stop = self.journal.start, self.journal.stop
        found: list[Array] = []
        for _ in range(_MOST_ROUNDS):
            # With some to spare, one round is nearly always enough.
            rows = (self.generator.random(count + count // 4 + 4) * (stop - start)).astype(np.int64) + start
            chain, held = self._look_back(rows, length)
            usable = (held & self._is_whole(rows)).nonzero()[0]
            if not found and len(usable) >= count:
                return [each.take(usable[:count]) for each in chain]
            found.append(np.stack(chain)[:, usable])
            if sum(each.shape[1] for each in found) >= count:
                return list(np.concatenate(found, 1)[:, :count])
        raise NothingToSampleError

    def _draw_by_priority(self, count: int, length: int) -> list[Array]:
        assert self.priorities is not None
        start, capacity = self.journal.start, self.journal.capacity
        self._admit_new_rows(self.priorities)
        while self.priorities.tree.total > 0:
            slots = self.priorities.draw(count, self.generator)
            chain, held = self._look_back(start + (slots - start) % capacity, length)
            if held.all():
                return chain
            self.priorities.tree.set(slots[~held], 0.0)  # What came before them has been overwritten.
        raise NothingToSampleError

    def _admit_new_rows(self, priorities: Priorities) -> None:
        journal = self.journal
        if self._seen == journal.stop:
            return
        new, self._seen = np.arange(max(self._seen, journal.start), journal.stop), journal.stop
        rows = np.concatenate([self._waiting[self._waiting >= journal.start], new])
        whole = self._is_whole(rows)
        self._waiting = rows[~whole & ~journal.take("first", rows)]
        priorities.admit(rows % journal.capacity, whole)

    def _look_back(self, rows: Array, length: int) -> tuple[list[Array], Array]:
        """The rows that lead up to each, and whether they are all still held, with their stacked frames."""
        chain = [rows]
        for _ in range(length - 1):
            chain.insert(0, self.journal.previous(chain[0]))
        return chain, self.journal.frames(chain[0], self.reading.frames)[:, 0] >= self.journal.start

    def _is_whole(self, rows: Array) -> Array:
        arrives = ~self.journal.take("first", rows)
        return arrives & self._windows.after(rows).complete if self._windows else arrives

    def state_dict(self) -> dict[str, Any]:
        if self.priorities is None:
            return {}
        return {"priorities": self.priorities.state_dict(), "seen": self._seen, "waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.priorities is not None:
            self.priorities.load_state_dict(state["priorities"])
            self._seen, self._waiting = state["seen"], state["waiting"]
