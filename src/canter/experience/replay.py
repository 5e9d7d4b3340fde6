"""Replay of transitions, sequences or whole episodes, over one step or several."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.capturing import holds, is_capturing, note_input, spoil_capture
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.nests import leaves_of, with_leaves
from canter.core.records import Batch, Lender
from canter.experience.batches import BatchBuffer, BatchSpec, SequenceBuffer, TransitionBuffer, padding_weights
from canter.experience.priorities import Priorities
from canter.experience.sampler import MOST_TRIES, Choice, NothingToSampleError, Sampler
from canter.experience.storage import Storage
from canter.experience.transform import Pipeline
from canter.experience.windows import Episodes, Window, Windows

PREFETCH_BYTES = 2**18  # A smaller batch is gathered sooner than another thread is woken.
ROW = "replay_row"  # With priorities, the extra that says whose priority each transition counts toward. -1 on padding.


class BatchDraw(nn.Module):
    """Draws batches of one size into one buffer, by the random numbers in `shares`."""

    def __init__(self, sampler: Sampler, buffer: BatchBuffer, burn_in: int) -> None:
        super().__init__()
        self.sampler, self.buffer = sampler, buffer
        *self._steps, self.count = buffer.steps.weight.shape
        self.length = burn_in + self._steps[0] + 1 if self._steps else 2
        self._shares = torch.zeros(sampler.shares_for(self.count), dtype=torch.float64)
        self._has_any, self._has_plenty = torch.zeros((), dtype=torch.bool), torch.zeros((), dtype=torch.bool)
        self.shares, self.has_any, self.has_plenty = (
            each.numpy() for each in (self._shares, self._has_any, self._has_plenty)
        )

    @tensor_only
    def gather(self) -> None:
        self.buffer.gather(*self.choose())

    @tensor_only
    def choose(self) -> tuple[Any, ...]:
        """The arguments of the buffer's `gather`."""
        return self.arguments_for(self.sampler.choose(self._shares, self.count, self.length))

    def choose_in_python(self, newest: int, generator: np.random.Generator) -> tuple[Any, ...]:
        sampler, size = self.sampler, (self.count, self.length)
        if newest:
            return self.arguments_for(sampler.choose_newest(newest, *size, generator))
        return self.arguments_for(sampler.choose_in_rounds(self._shares, *size, generator))

    def arguments_for(self, choice: Choice) -> tuple[Any, ...]:
        (chain, found, window, weights), steps, sampler = choice, self._steps, self.sampler
        rows, sources = (chain[-steps[0] :], chain[: -steps[0]]) if steps else (chain[1], chain[0])
        if sampler.windows and (steps or window is None):
            window = sampler.windows.after(rows)
        if sampler.priorities:
            owners = torch.where(sampler.ring.take("first", rows), -1, chain[-1]) if steps else rows
            self.buffer.steps.added[ROW].copy_(owners)
        self._has_any.copy_(found > 0)
        self._has_plenty.copy_(4 * found >= 3 * self.count)
        return rows, sources, window, weights


class Replay:
    sampler_class = Sampler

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
        recent: int = 0,
    ) -> None:
        """Each batch begins with the `newest` transitions. With `episodes`, it holds only that many, whole.

        `recent` is how many rows at most usually come between two rounds.
        """
        self.storage, self.spec, self.generator = storage, spec, generator
        self.n_step, self.burn_in, self.priorities = n_step, burn_in, priorities
        self.has_rows = priorities is not None  # Its batches have `ROW`.
        self._row_bytes = storage.row_bytes
        self._draws: dict[tuple[int, bool], BatchDraw] = {}  # By size, and whether it is the second of a pair.
        self._last: BatchDraw | None = None
        self.on_first_look: Callable[[Batch], None] | None = None  # For batches with priorities.
        self._gatherer: Executor | None = None
        self._ahead: dict[int, tuple[bool, Future[None]]] = {}  # By size.
        self._episode_buffers: dict[tuple[int, ...], TransitionBuffer] = {}  # By shape.
        self._newest, self._most_episodes, self._pipeline = newest, episodes, pipeline or Pipeline(storage, spec)
        self.windows = Windows(storage.ring, n_step) if n_step > 1 else None
        only_from = self._episodes if episodes else None
        self.sampler = self.sampler_class(storage, spec.frames, self.windows, priorities, only_from, recent)
        self._stays_in_tensors = not (newest or episodes or self._pipeline.revises)

    @functools.cached_property
    def _episodes(self) -> Episodes:
        return Episodes(self.storage, self._most_episodes)

    def follow(self, n_step: Tensor | None, importance_exponent: Tensor | None) -> None:
        """From now on these tensors say how many rewards a transition sums, and how far weights undo priorities."""
        if self.windows and n_step is not None and n_step is not self.windows.reach:
            self.windows.reach = n_step
        if self.priorities and importance_exponent is not None:
            self.priorities.importance_exponent = importance_exponent

    def take_in_rows(self) -> None:
        """Those that have come since the last call. A capture must do so whether or not some have."""
        sampler = self.sampler
        if sampler.catch_up() or (sampler.follows_rows and self._stays_in_tensors and is_capturing()):
            sampler.take_in_recent()

    def sample(self, batch_size: int) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T]."""
        return self._pipeline.finish(self.gather(batch_size).lend())

    def gather(self, batch_size: int) -> Lender:
        """Has the buffers of a batch, before the transforms' last stage."""
        if self.sampler.catch_up():
            self.sampler.take_in_recent()
        is_spare, gathered = self._ahead.pop(batch_size, (False, None))
        self._last = draw = self._draw_of(batch_size, is_spare)
        if gathered:
            gathered.result()
        elif self._stays_in_tensors and not self.sampler.draws_again:
            self._try(draw, draw.gather)
        else:
            draw.buffer.fill(*self._choose(draw))
        is_large = batch_size * self.spec.frames * self._row_bytes >= PREFETCH_BYTES
        if self._gatherer and is_large and not self._newest:  # The newest rows may be yet to come.
            following = self._draw_of(batch_size, not is_spare)
            filling = self._gatherer.submit(following.buffer.fill, *self._choose(following))
            self._ahead[batch_size] = not is_spare, filling
        return draw.buffer.lender

    def _try(self, draw: BatchDraw, attempt: Callable[[], Any]) -> Any:
        """What the first attempt gives that finds a transition."""
        draw.buffer.lender.recall()
        for _ in range(MOST_TRIES if self.storage.stop > self.storage.start else 0):
            if not self._newest:  # Which leave a number of samples that varies.
                self._fill_shares(draw.shares)
                note_input(draw.shares, self._fill_shares)
            result = attempt()
            if not draw.has_plenty:  # Another attempt may find none, which a capture could not make good.
                spoil_capture()
            if holds(draw.has_any):
                return result
        raise NothingToSampleError

    def _fill_shares(self, shares: Array) -> None:
        self.generator.random(out=shares)

    def _choose(self, draw: BatchDraw) -> tuple[Any, ...]:
        """The arguments of the buffer's `fill`, as the transforms have revised them."""
        spoil_capture()
        needs_python = self._newest or self._most_episodes or self.sampler.draws_again
        in_python = functools.partial(draw.choose_in_python, self._newest, self.generator)
        chosen = self._try(draw, in_python if needs_python else draw.choose)
        arrays = {place: tensor.numpy() for place, tensor in leaves_of(chosen).items()}
        rows, sources, window, weights = with_leaves(chosen, arrays)
        return rows, sources, self._revised(rows, window), weights

    def sample_episodes(self, count: int) -> Batch:
        """Finished episodes [T, count], all equally likely, as single steps from the first on. The rest is padding."""
        spoil_capture()
        if (drawn := self._episodes.draw(count, self.generator)) is None:
            raise NothingToSampleError
        rows, valid = drawn
        if rows.shape not in self._episode_buffers:
            unrolled = self.spec.sequence_steps is not None
            self._episode_buffers[rows.shape] = TransitionBuffer(self.storage, rows.shape, self.spec, unrolled=unrolled)
        buffer, weights = self._episode_buffers[rows.shape], padding_weights(torch.from_numpy(valid)).numpy()
        buffer.lender.recall()
        buffer.fill(rows, self.storage.previous(rows), self._revised(rows, None), weights)
        return self._pipeline.finish(buffer.lender.lend())

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Gathers each large batch in another thread, during the update before it. Call `rest` before adding rows."""
        with ThreadPoolExecutor(1, "canter-prefetch", _use_one_thread) as self._gatherer:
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
        rows = of if of is not None or self._last is None else self._last.buffer.steps.added[ROW]
        if rows is None or errors.shape != rows.shape:
            raise SettingError(
                f"`priority` has shape {tuple(errors.shape)}, but needs one value for each transition of a batch "
                "from replay.sample, in its order."
            )
        self.storage.show()
        self.priorities.assign(rows.cpu(), (errors.detach() if errors.requires_grad else errors).cpu())

    def _revised(self, rows: Array, window: Window | None) -> Window | None:
        if not self._pipeline.revises:
            return window
        return self._pipeline.revise(window or Window.single(rows), lambda: self._episodes, self.generator)

    def _draw_of(self, batch_size: int, is_spare: bool) -> BatchDraw:
        if (draw := self._draws.get((batch_size, is_spare))) is None:
            draw = self._draws[batch_size, is_spare] = BatchDraw(
                self.sampler, self._new_buffer(batch_size), self.burn_in
            )
        return draw

    def _new_buffer(self, batch_size: int) -> BatchBuffer:
        storage, spec, steps = self.storage, self.spec, self.spec.sequence_steps
        added = {ROW: torch.zeros(1, dtype=torch.int64)} if self.has_rows else {}
        buffer = (
            TransitionBuffer(storage, (batch_size,), spec, added=added)
            if steps is None
            else SequenceBuffer(storage, (steps, max(1, batch_size // steps)), spec, self.burn_in, self.n_step, added)
        )
        for rows in buffer.steps.added.values():
            rows.fill_(-1)
        buffer.lender.on_first_look = self.on_first_look
        return buffer


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first question sets its count, and would undo the next line.
    torch.set_num_threads(1)
