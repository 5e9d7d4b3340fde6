"""Replay of transitions, sequences or whole episodes, over one step or several."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from torch import Tensor

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.records import Batch, Lender
from canter.experience.batches import BatchSpec, Gather, SequenceBuffer, TransitionBuffer, padding_weights
from canter.experience.sampler import MOST_ROUNDS, NothingToSampleError, Priorities, Sampler, tries_for
from canter.experience.storage import Storage
from canter.experience.transform import Pipeline
from canter.experience.windows import Episodes, Window, Windows

PREFETCH_BYTES = 2**18  # A smaller batch is gathered sooner than another thread is woken.
ROW = "replay_row"  # With priorities, the extra that says whose priority each transition counts toward. -1 on padding.


class PlainBatches:
    """Single steps with single frames, drawn uniformly: the very batches that the general path gives.

    It makes as few NumPy calls as can be, since for a small batch their number is all that costs.
    """

    def __init__(self, storage: Storage, count: int, spec: BatchSpec, generator: np.random.Generator) -> None:
        self._storage, self._count, self._random = storage, count, generator.random
        self._first, self._back = storage.columns["first"], storage.columns["back"]
        self._shares, self._held = np.zeros(tries_for(count)), np.zeros(())
        self._tried = np.zeros(len(self._shares), np.int64)
        buffer = TransitionBuffer(storage, (count,), spec)
        self._lender, self._finish = buffer.lender, buffer.steps.finish_single_steps
        self._at_sources = _copies(buffer.obs.gathers)
        self._at_arrivals = _copies([buffer.steps.gather, *buffer.next_obs.gathers])

    def sample(self) -> Batch:
        count, arrivals = self._count, self._draw()
        if len(arrivals) < count:
            arrivals = self._draw_more(arrivals)
        arrivals = arrivals[:count]
        sources = arrivals - self._back.take(arrivals, 0, None, "wrap")
        self._lender.recall()
        for column, array in self._at_sources:
            column.take(sources, 0, array, "wrap")
        for column, array in self._at_arrivals:
            column.take(arrivals, 0, array, "wrap")
        self._finish()
        return self._lender.lend()

    def _draw(self) -> Array:
        """Slots at which a transition arrives. They count on past the ring's end, where `take` wraps them."""
        storage, tried, shares = self._storage, self._tried, self._shares
        start = storage.start
        self._held[()] = storage.stop - start
        tried[...] = np.multiply(self._random(out=shares), self._held, shares)
        if not (start or storage.gaps):
            return tried[~self._first[tried]]
        slots = tried + start % storage.capacity
        source_is_held = self._back.take(slots, 0, None, "wrap") <= tried
        return slots[source_is_held > self._first.take(slots, 0, None, "wrap")]

    def _draw_more(self, arrivals: Array) -> Array:
        for _ in range(MOST_ROUNDS - 1):
            arrivals = np.concatenate([arrivals, self._draw()])
            if len(arrivals) >= self._count:
                return arrivals
        raise NothingToSampleError


def _copies(gathers: list[Gather]) -> list[tuple[Array, Array]]:
    """Each column and its buffer, without the axis of frames."""
    return [(column, array.reshape(len(array), *column.shape[1:])) for each in gathers for column, array in each.copies]


class _Draw(NamedTuple):
    buffer: TransitionBuffer | SequenceBuffer
    spare: bool  # It is the second of a pair of buffers, which take turns.
    gather: Callable[[], None]


class Replay:
    def __init__(
        self,
        storage: Storage,
        spec: BatchSpec,
        generator: np.random.Generator,
        *,
        n_step: int = 1,
        burn_in: int = 0,
        priorities: Priorities | None = None,
        newest: int = 0,
        episodes: int | None = None,
        pipeline: Pipeline | None = None,
    ) -> None:
        """Each batch begins with the `newest` transitions. With `episodes`, it holds only that many, whole."""
        self.storage, self.spec, self.generator = storage, spec, generator
        self.n_step, self.burn_in, self.priorities = n_step, burn_in, priorities
        self.has_rows = priorities is not None  # Its batches have `ROW`.
        self.importance_exponent, self._row_bytes = 1.0, storage.row_bytes
        self._windows = Windows(storage, n_step) if n_step > 1 else None
        self._buffers: dict[tuple[int, bool], TransitionBuffer | SequenceBuffer] = {}  # By size, and which of a pair.
        self._last: _Draw | None = None
        self.on_first_look: Callable[[Batch], None] | None = None  # For batches with priorities.
        self._gatherer: Executor | None = None
        self._ahead: dict[int, tuple[_Draw, Future[None]]] = {}  # By size.
        self._episode_buffers: dict[tuple[int, ...], TransitionBuffer] = {}  # By shape.
        self._newest, self._most_episodes, self._pipeline = newest, episodes, pipeline or Pipeline(storage, spec)
        only_from = self._episodes if episodes else None
        self.sampler = Sampler(storage, spec.frames, generator, self._windows, priorities, only_from)
        extras = (self._windows, priorities, newest, episodes, not self._pipeline.is_empty, spec.sequence_steps)
        self._is_plain = spec.frames == 1 and spec.on_host and not any(extras)
        self._plain: dict[int, PlainBatches] = {}  # By size.

    @functools.cached_property
    def _episodes(self) -> Episodes:
        return Episodes(self.storage, self._most_episodes)

    def shorten_windows(self, steps: int) -> None:
        """From now on a transition sums this many rewards, which is at most `n_step`."""
        if self._windows:
            self._windows.reach = steps

    def sample(self, batch_size: int) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T]."""
        if batch_size in self._plain:
            return self._plain[batch_size].sample()
        if self._is_plain and not self._is_large(batch_size):
            self._plain[batch_size] = PlainBatches(self.storage, batch_size, self.spec, self.generator)
            return self.sample(batch_size)
        return self._pipeline.finish(self.gather(batch_size).lend())

    def gather(self, batch_size: int) -> Lender:
        """Has the buffers of a batch, before the transforms' last stage."""
        is_large = self._is_large(batch_size)
        if batch_size in self._ahead:
            self._last, gathered = self._ahead.pop(batch_size)
            gathered.result()
        else:
            self._last = self._draw(batch_size, spare=False)
            self._last.gather()
        gatherer = None if self._newest else self._gatherer  # The newest rows may be yet to come.
        if gatherer is not None and is_large:
            following = self._draw(batch_size, spare=not self._last.spare)
            self._ahead[batch_size] = following, gatherer.submit(following.gather)
        return self._last.buffer.lender

    def _is_large(self, batch_size: int) -> bool:
        return batch_size * self.spec.frames * self._row_bytes >= PREFETCH_BYTES

    def sample_episodes(self, count: int) -> Batch:
        """Finished episodes [T, count], all equally likely, as single steps from the first on. The rest is padding."""
        if (drawn := self._episodes.draw(count, self.generator)) is None:
            raise NothingToSampleError
        rows, valid = drawn
        if rows.shape not in self._episode_buffers:
            unrolled = self.spec.sequence_steps is not None
            self._episode_buffers[rows.shape] = TransitionBuffer(self.storage, rows.shape, self.spec, unrolled=unrolled)
        buffer = self._episode_buffers[rows.shape]
        buffer.lender.recall()
        buffer.fill(rows, self.storage.previous(rows), self._revised(rows, None), padding_weights(valid))
        return self._pipeline.finish(buffer.lender.lend())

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

    def prioritize(self, errors: Tensor, of: Tensor | None = None) -> None:
        """Sets priorities from an error for each transition. `of` is their batch's `ROW`: by default the last one's."""
        assert self.priorities is not None
        rows = of.numpy(force=True) if of is not None else self._last and self._last.buffer.steps.added[ROW]
        if rows is None or errors.shape != rows.shape:
            raise SettingError(
                f"`priority` has shape {tuple(errors.shape)}, but needs one value for each transition of a batch "
                "from replay.sample, in its order."
            )
        sizes = np.abs(errors.numpy(force=True))
        if rows.ndim == 2:  # A sequence's is mostly the largest (Kapturowski et al. 2019).
            sizes = np.where(valid := rows >= 0, sizes, 0)
            rows, sizes = rows.max(0), 0.9 * sizes.max(0) + 0.1 * sizes.sum(0) / valid.sum(0).clip(1)
        if (held := rows >= self.storage.start).any():
            self.priorities.assign(rows[held] % self.storage.capacity, sizes[held])

    def _draw(self, batch_size: int, spare: bool) -> _Draw:
        if (buffer := self._buffers.get((batch_size, spare))) is None:
            buffer = self._buffers[batch_size, spare] = self._new_buffer(batch_size)
        *steps, count = buffer.steps.weight.shape
        length = self.burn_in + steps[0] + 1 if steps else 2
        chain, window, weights = self.sampler.choose(count, length, self._newest, self.importance_exponent)
        rows = chain[-1]
        arrivals = np.stack(chain[-steps[0] :]) if steps else rows
        if self._windows and (steps or window is None):
            window = self._windows.after(arrivals)
        window = self._revised(arrivals, window)
        buffer.lender.recall()
        if self.priorities is not None:
            buffer.steps.added[ROW][...] = np.where(self.storage.take("first", arrivals), -1, rows) if steps else rows
        if isinstance(buffer, SequenceBuffer):
            return _Draw(buffer, spare, functools.partial(buffer.fill, np.stack(chain), window, weights))
        return _Draw(buffer, spare, functools.partial(buffer.fill, rows, chain[0], window, weights))

    def _revised(self, rows: Array, window: Window | None) -> Window | None:
        if self._pipeline.is_empty:
            return window
        return self._pipeline.revise(window or Window.single(rows), lambda: self._episodes, self.generator)

    def _new_buffer(self, batch_size: int) -> TransitionBuffer | SequenceBuffer:
        storage, spec, steps = self.storage, self.spec, self.spec.sequence_steps
        added: dict[str, Array] = {ROW: np.zeros(1, np.int64)} if self.has_rows else {}
        buffer = (
            TransitionBuffer(storage, (batch_size,), spec, added=added)
            if steps is None
            else SequenceBuffer(storage, (steps, max(1, batch_size // steps)), spec, self.burn_in, self.n_step, added)
        )
        buffer.steps.added.get(ROW, np.zeros(0))[...] = -1
        buffer.lender.on_first_look = self.on_first_look
        return buffer
