"""Fresh transitions for on-policy agents."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.capturing import Refill, copy_into, note_input, spoil_capture
from canter.core.errors import SettingError, warn
from canter.core.marks import tensor_only
from canter.core.ranks import rank_count
from canter.core.records import Batch, Lender, borrowed
from canter.experience.batches import BatchSpec, RecalledBuffer, TransitionBuffer, padding_weights
from canter.experience.sampler import NothingToSampleError
from canter.experience.storage import Ring, Storage, by_stream
from canter.experience.transform import Pipeline
from canter.experience.windows import Window


class Fresh(nn.Module):
    """A rollout's steps, stream by stream: the rows at which they arrive, and their rewards if those are shaped."""

    def __init__(self, ring: Ring, steps: int, streams: int, is_shaped: bool) -> None:
        super().__init__()
        self.ring, self.steps, self.size = ring, steps, steps * streams
        self.rows = torch.zeros(self.size, dtype=torch.int64)
        self.shaped = torch.zeros(self.size) if is_shaped else None  # Fixed before anything is learned from them.


class Part(nn.Module):
    """Gathers the steps at `places` of a rollout into a buffer. A place beyond its size is padding."""

    def __init__(self, fresh: Fresh, buffer: TransitionBuffer) -> None:
        super().__init__()
        self.fresh, self.buffer, self.lender = fresh, buffer, buffer.lender
        self._places = torch.zeros(buffer.steps.weight.shape, dtype=torch.int64)
        self.places = self._places.numpy()

    def lend(self, places: Array, *extras: Tensor, refill: Refill | None = None) -> Batch:
        """`extras` are [T, N, ...], in the order of the buffer's. `refill` gives the places of all further calls."""
        self.lender.recall()
        self.places[...] = places
        if refill:
            note_input(self.places, refill)
        else:
            spoil_capture()
        self._gather(*extras)
        return self.lender.lend()

    @tensor_only
    def _gather(self, *extras: Tensor) -> None:
        fresh, places = self.fresh, self._places % self.fresh.size
        for buffer, values in zip(self.buffer.steps.added.values(), extras, strict=True):
            buffer.copy_(values[places % fresh.steps, places // fresh.steps])
        rows, window = fresh.rows[places], None
        if fresh.shaped is not None:
            window = Window(rows[None], torch.ones_like(rows), None, fresh.shaped[places][None])
        self.buffer.gather(rows, fresh.ring.previous(rows), window, padding_weights(self._places < fresh.size))


class Rollout:
    """The T x N transitions that came since the last rollout.

    Streams that keep in step get a column each. Otherwise they are packed one after another, and
    `batch.continues` marks the seams as it does the ends of episodes. So a rollout has no padding.
    """

    def __init__(
        self,
        storage: Storage,
        spec: BatchSpec,
        generator: np.random.Generator,
        steps: int,
        streams: int,
        *,
        uneven: bool = False,
        pipeline: Pipeline | None = None,
    ) -> None:
        """With `uneven`, a stream may stand still while the others go on."""
        self.storage, self.spec, self.generator, self.uneven = storage, spec, generator, uneven
        self.steps, self.streams, self.size = steps, streams, steps * streams
        self.used = 0  # Rows before this one were in earlier rollouts.
        self._pipeline = pipeline or Pipeline(storage, spec)
        self._fresh = Fresh(storage.ring, steps, streams, self._pipeline.shapes_rewards)
        self._rows = self._fresh.rows.numpy()
        self._whole = Part(self._fresh, TransitionBuffer(storage, (steps, streams), spec))
        self._batch = self._whole.lender.lend()
        self._grid = np.arange(self.size).reshape(streams, steps).T  # The place of each entry of `batch`.
        self._with_extras: dict[Any, Lender] = {}  # The buffers of `batch`, and some for extras.
        self._minibatches: dict[Any, tuple[Part, Refill]] = {}
        self._turn: Part | None = None

    @property
    def batch(self) -> Batch:
        """The whole rollout in order, [T, N]. Memory is as it was stored, so no gradient passes along time."""
        return self._batch

    def unused(self) -> Array:
        """The rows of the transitions that no rollout has had."""
        rows = self.storage.arrivals(self.used)
        if self.storage.gaps:  # Memory may be recomputed from the steps before, so those must be there too.
            reach = self.spec.frames + (self.spec.sequence_steps or 0)
            return rows[self.storage.frames(self.storage.previous(rows), reach)[:, 0] >= self.storage.start]
        if self.uneven:
            held = self.storage.frames(self.storage.previous(rows), self.spec.frames)[:, 0] >= self.storage.start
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
        return len(self.unused()) // self.size if self.storage.stop - self.used >= self.size else 0

    def advance(self) -> None:
        rows = self.unused()[: self.size]
        if len(rows) < self.size:  # A resume has lost some of them. The rest would be stale by the next round.
            self.used = self.storage.stop
            raise NothingToSampleError
        self.used = int(rows[-1]) + 1
        self._rows[...] = rows[by_stream(self.storage.take("stream", rows))]
        if self._fresh.shaped is not None:
            self._fresh.shaped.numpy()[...] = self._pipeline.rewards(self._rows)
        del self._batch  # So that it is saved only if the agent holds it.
        for lender in self._with_extras.values():
            lender.recall()
        self._batch = self._pipeline.finish(self._whole.lend(self._grid))

    def as_one_batch(self, **extras: Tensor) -> Batch:
        """The whole rollout to take one step on: `batch` with these extras, or with memory its sequences."""
        if self.spec.sequence_steps is not None:
            return next(self.minibatches((self.size + self.spec.sequence_steps) * rank_count(), **extras))
        if not extras:
            return self.batch
        whole: Batch = borrowed(self.batch)
        if whole is self.batch or any(each.requires_grad for each in extras.values()):
            return dataclasses.replace(self.batch, extras=self.batch.extras | extras)
        key = tuple((name, value.dtype, value.shape) for name, value in extras.items())
        if (lender := self._with_extras.get(key)) is None:
            buffers = {name: torch.empty_like(value) for name, value in extras.items()}
            self._with_extras[key] = lender = Lender(dataclasses.replace(whole, extras=whole.extras | buffers))
        lender.recall()
        for name, value in extras.items():
            copy_into(lender.buffers.extras[name], value)
        return lender.lend()

    def in_turn(self) -> Iterator[Batch]:
        """The steps in order, as batches [N] in which entry k is stream k's. One that took fewer steps is padded."""
        if self._turn is None:
            storage, count, spec = self.storage, self.streams, self.spec
            has_memory = spec.sequence_steps is not None
            buffer = RecalledBuffer(storage, count, spec) if has_memory else TransitionBuffer(storage, (count,), spec)
            self._turn = Part(self._fresh, buffer)
        counts = np.bincount(self.storage.take("stream", self._rows), minlength=self.streams)
        starts = counts.cumsum() - counts
        for step in range(counts.max()):
            yield self._pipeline.finish(self._turn.lend(np.where(step < counts, starts + step, self.size)))

    def minibatches(self, batch_size: int, **extras: Tensor) -> Iterator[Batch]:
        """One shuffled pass, as batches [B]; with memory, as whole sequences [T, B / T].

        `extras` are tensors [T, N, ...] to hand out with it, in `batch.extras`. The last batch is padded.
        Under torchrun, `batch_size` counts all ranks.
        """
        values = [(value.detach() if value.requires_grad else value).cpu() for value in extras.values()]
        for name, value in zip(extras, values, strict=True):
            if value.shape[:2] != (self.steps, self.streams):
                raise SettingError(
                    f"minibatches was given {name} of shape {tuple(value.shape)}. It needs a value for each step of "
                    f"the rollout: make it from rollout.batch, so that it begins with {(self.steps, self.streams)}."
                )
        places = self._shuffled(own_size := batch_size // rank_count())
        key = (own_size, *((name, value.dtype, value.shape) for name, value in extras.items()))
        if key not in self._minibatches:
            added = {name: value[0] for name, value in zip(extras, values, strict=True)}
            buffer = TransitionBuffer(self.storage, places.shape[1:], self.spec, unrolled=places.ndim > 2, added=added)
            self._minibatches[key] = Part(self._fresh, buffer), functools.partial(self._fill_with_passes, own_size)
        part, refill = self._minibatches[key]
        for each in places:
            yield self._pipeline.finish(
                part.lend(each, *values, refill=refill if len(self._minibatches) == 1 else None)
            )

    def _shuffled(self, batch_size: int) -> Array:
        """The places in each of K minibatches, [K, B] or [K, T, B / T]."""
        length = min(self.spec.sequence_steps or 1, self.size)
        chunks = -(-self.size // length)
        width = min(max(1, batch_size // length), chunks)
        order = self.generator.permutation(chunks)
        if chunks % width:
            order = np.concatenate([order, chunks + np.arange(-chunks % width)])
        places = order.reshape(-1, width)
        return places if self.spec.sequence_steps is None else places[:, None] * length + np.arange(length)[:, None]

    def _fill_with_passes(self, batch_size: int, places: Array) -> None:
        while len(places):
            one = self._shuffled(batch_size).ravel()
            places[: len(one)], places = one, places[len(one) :]
