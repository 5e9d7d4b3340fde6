"""Uniform replay, of single transitions or of sequences."""

import numpy as np

from canter.core.arrival import Array
from canter.core.errors import RunError
from canter.core.records import Batch
from canter.experience.batches import Reading, Sequences, Transitions
from canter.experience.journal import Journal

_MOST_ROUNDS = 1000


class Replay:
    def __init__(self, journal: Journal, reading: Reading, generator: np.random.Generator, burn_in: int = 0) -> None:
        self.journal, self.reading, self.generator, self.burn_in = journal, reading, generator, burn_in
        self._transitions: dict[int, Transitions] = {}
        self._sequences: dict[int, Sequences] = {}

    def sample(self, batch_size: int) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T].

        The batch is refilled by the next call with the same size.
        """
        if (steps := self.reading.sequence_steps) is None:
            if batch_size not in self._transitions:
                self._transitions[batch_size] = Transitions(self.journal, (batch_size,), self.reading)
            sources, rows = self._draw(batch_size, 2)
            return self._transitions[batch_size].fill(rows, sources)
        count = max(1, batch_size // steps)
        if count not in self._sequences:
            self._sequences[count] = Sequences(self.journal, steps, count, self.burn_in, self.reading)
        return self._sequences[count].fill(np.stack(self._draw(count, self.burn_in + steps + 1)))

    def _draw(self, count: int, length: int) -> list[Array]:
        """`length` consecutive rows of `count` streams, oldest first, that end in a transition and are all held."""
        journal, start = self.journal, self.journal.start
        found: list[Array] = []
        for _ in range(_MOST_ROUNDS):
            # With some to spare, one round is nearly always enough.
            chain = [(self.generator.random(count + count // 4 + 4) * (journal.stop - start)).astype(np.int64) + start]
            for _ in range(length - 1):
                chain.insert(0, journal.previous(chain[0]))
            held = journal.frames(chain[0], self.reading.frames)[:, 0] >= start
            usable = (held > journal.take("first", chain[-1])).nonzero()[0]
            if not found and len(usable) >= count:
                return [rows.take(usable[:count]) for rows in chain]
            found.append(np.stack(chain)[:, usable])
            if sum(each.shape[1] for each in found) >= count:
                return list(np.concatenate(found, 1)[:, :count])
        raise RunError("The replay holds no whole transition to learn from. Raise replay_capacity or warmup_steps.")
