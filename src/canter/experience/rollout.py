"""Fresh transitions for on-policy agents."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from canter.core.arrival import Array
from canter.core.errors import warn
from canter.core.ranks import rank_count
from canter.core.records import Batch
from canter.experience.batches import Reading, RecalledTransitions, Transitions, padding_weights
from canter.experience.journal import Journal
from canter.experience.shaping import Shaper
from canter.experience.windows import Window


class Rollout:
    """The T x N transitions that came since the last rollout.

    Streams that keep in step get a column each. Otherwise they are packed one after another, and
    `batch.continues` marks the seams as it does the ends of episodes. So a rollout has no padding.
    """

    def __init__(
        self,
        journal: Journal,
        reading: Reading,
        generator: np.random.Generator,
        steps: int,
        streams: int,
        *,
        uneven: bool = False,
        shaper: Shaper | None = None,
    ) -> None:
        """With `uneven`, a stream may stand still while the others go on."""
        self.journal, self.reading, self.generator, self.uneven = journal, reading, generator, uneven
        self.steps, self.streams, self.size = steps, streams, steps * streams
        self.used = 0  # Rows before this one were in earlier rollouts.
        self._whole = Transitions(journal, (steps, streams), reading)
        self._minibatches: dict[Any, Transitions] = {}
        self._rows = np.zeros(0, np.int64)  # Stream by stream.
        self._grid = np.arange(self.size).reshape(streams, steps).T  # Where in those each entry of `batch` is.
        self._turn: Transitions | None = None
        self._shaper = shaper
        self._shaped: Array | None = None  # Their rewards, fixed before anything is learned from them.

    @property
    def batch(self) -> Batch:
        """The whole rollout in order, [T, N]. Memory is as it was stored, so no gradient passes along time."""
        return self._whole.batch

    def unused(self) -> Array:
        """The rows of the transitions that no rollout has had."""
        rows = self.journal.arrivals(self.used)
        if self.uneven:
            held = self.journal.frames(self.journal.previous(rows), self.reading.frames)[:, 0] >= self.journal.start
            if not held.all():
                warn(
                    "An agent went so long between two decisions that the first was forgotten, so that step is "
                    "not learned from. Raise rollout_steps, or let it decide more often."
                )
                rows = rows[held]
        return rows

    @property
    def waiting(self) -> int:
        """How many whole rollouts those would make."""
        return len(self.unused()) // self.size if self.journal.stop - self.used >= self.size else 0

    def advance(self) -> None:
        rows = self.unused()[: self.size]
        self.used = int(rows[-1]) + 1
        self._rows = rows[np.argsort(self.journal.take("stream", rows), kind="stable")]
        if self._shaper is not None:
            self._shaped = self._shaper.rewards(self._rows)
        grid = self._rows[self._grid]
        self._whole.fill(grid, self.journal.previous(grid), self._window(self._grid))

    def _window(self, places: Array) -> Window | None:
        return None if self._shaped is None else Window.single(self._rows[places], self._shaped[places])

    def as_one_batch(self, **extras: Tensor) -> Batch:
        """The whole rollout to take one step on: `batch` with these extras, or with memory its sequences."""
        if self.reading.sequence_steps is None:
            return dataclasses.replace(self.batch, extras=self.batch.extras | extras) if extras else self.batch
        return next(self.minibatches((self.size + self.reading.sequence_steps) * rank_count(), **extras))

    def in_turn(self) -> Iterator[Batch]:
        """The steps in order, as batches [N] in which entry k is stream k's. One that took fewer steps is padded."""
        if self._turn is None:
            journal, count, reading = self.journal, self.streams, self.reading
            has_memory = reading.sequence_steps is not None
            self._turn = (
                RecalledTransitions(journal, count, reading) if has_memory else Transitions(journal, (count,), reading)
            )
        counts = np.bincount(self.journal.take("stream", self._rows), minlength=self.streams)
        starts = counts.cumsum() - counts
        for step in range(counts.max()):
            places = np.where(valid := step < counts, starts + step, 0)
            rows = self._rows[places]
            yield self._turn.fill(rows, self.journal.previous(rows), self._window(places), padding_weights(valid))

    def minibatches(self, batch_size: int, **extras: Tensor) -> Iterator[Batch]:
        """One shuffled pass, as batches [B]; with memory, as whole sequences [T, B / T].

        `extras` are tensors [T, N, ...] to hand out with it, in `batch.extras`. The last batch is padded.
        Under torchrun, `batch_size` counts all ranks.
        """
        added = {name: value.detach().transpose(0, 1).flatten(0, 1).cpu().numpy() for name, value in extras.items()}
        length = min(self.reading.sequence_steps or 1, self.size)
        chunks = -(-self.size // length)
        width = min(max(1, batch_size // rank_count() // length), chunks)
        unrolled = self.reading.sequence_steps is not None
        key = (width, *((name, value.dtype, value.shape) for name, value in added.items()))
        if key not in self._minibatches:
            shape = (length, width) if unrolled else (width,)
            self._minibatches[key] = Transitions(self.journal, shape, self.reading, unrolled=unrolled, added=added)
        buffer = self._minibatches[key]

        order = np.concatenate([self.generator.permutation(chunks), chunks + np.arange(-chunks % width)])
        places = order.reshape(-1, 1, width) * length + np.arange(length)[:, None]
        places = places if unrolled else places[:, 0]
        valid, places = places < self.size, places % self.size
        padded = not valid.all()
        rows = self._rows[places]
        sources = self.journal.previous(rows)
        for k, place in enumerate(places):
            for name, values in added.items():
                values.take(place, 0, buffer.added[name], "clip")
            yield buffer.fill(rows[k], sources[k], self._window(place), padding_weights(valid[k]) if padded else None)
