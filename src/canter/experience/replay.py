"""Replay of transitions or of sequences, drawn uniformly or by priority, over one step or several."""

from typing import Any

import numpy as np
from torch import Tensor

from canter.core.arrival import Array
from canter.core.records import Batch
from canter.experience.batches import Reading, Sequences, Transitions
from canter.experience.journal import Journal
from canter.experience.priorities import Priorities
from canter.experience.windows import Windows

_MOST_ROUNDS = 200


class NothingToSampleError(Exception):
    """No transition is whole yet, as at the very start of a run with n-step returns."""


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
        self._transitions: dict[int, Transitions] = {}
        self._sequences: dict[int, Sequences] = {}
        self._drawn = self._waiting = np.zeros(0, np.int64)  # The last batch's rows; rows not yet given a priority.
        self._seen = 0  # Rows before this one have a priority, are waiting for one, or never will.

    def sample(self, batch_size: int) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T].

        The batch is refilled by the next call with the same size.
        """
        if (steps := self.reading.sequence_steps) is None:
            if batch_size not in self._transitions:
                self._transitions[batch_size] = Transitions(self.journal, (batch_size,), self.reading)
            sources, rows = self._draw(batch_size, 2)
            window = self._windows.after(rows) if self._windows else None
            return self._transitions[batch_size].fill(rows, sources, window, self._weights())
        count = max(1, batch_size // steps)
        if count not in self._sequences:
            self._sequences[count] = Sequences(self.journal, (steps, count), self.reading, self.burn_in, self.n_step)
        chain = np.stack(self._draw(count, self.burn_in + steps + 1))
        window = self._windows.after(chain[-steps:]) if self._windows else None
        return self._sequences[count].fill(chain, window, self._weights())

    def prioritize(self, errors: Tensor) -> None:
        """Sets the priorities of the last batch from its errors, one for each transition."""
        assert self.priorities is not None
        sizes = np.abs(errors.detach().cpu().numpy())
        if self.reading.sequence_steps is not None:  # Mostly the largest (Kapturowski et al. 2019).
            valid = self._sequences[len(self._drawn)].valid
            sizes = np.where(valid, sizes, 0)
            sizes = 0.9 * sizes.max(0) + 0.1 * sizes.sum(0) / valid.sum(0)
        if (held := self._drawn >= self.journal.start).any():
            self.priorities.assign(self._drawn[held] % self.journal.capacity, sizes[held])

    def _weights(self) -> Array | None:
        if self.priorities is None:
            return None
        return self.priorities.weights(self._drawn % self.journal.capacity, self.importance_exponent)

    def _draw(self, count: int, length: int) -> list[Array]:
        """`length` consecutive rows, oldest first, for each of `count` draws."""
        chain = (
            self._draw_uniformly(count, length) if self.priorities is None else self._draw_by_priority(count, length)
        )
        self._drawn = chain[-1]
        return chain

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
