"""A replay whose every batch has a fixed share of logged data (Ball et al. 2023).

Preloading one replay would not do, since the data's share would fall as the run's own steps come in.
"""

from typing import Any

import torch
from torch import Tensor

from canter.core.records import Batch, Lender
from canter.experience.batches import ROW
from canter.experience.replay import Replay
from canter.experience.sampler import NothingToSampleError


class Mixture(Replay):
    """Each store has its own windows and goals. Only the run's own steps have priorities."""

    def __init__(self, *own: Any, data: Replay, share: float, **options: Any) -> None:
        """The other arguments are those of the replay of the run's own steps."""
        super().__init__(*own, **options)
        self.data, self._share, data.is_numbered = data, share, False
        self._joined: dict[int, Lender] = {}  # By size.

    def _logged(self, count: int) -> int:
        """How many of so many samples come from the data."""
        logged = round(self._share * count)
        return min(max(logged, 1), count - 1) if count > 1 and self._share < 1 else logged

    def gather(self, batch_size: int) -> Lender:
        """The run's own samples come first. With memory, the share is of the sequences."""
        steps = self.spec.sequence_steps or 1
        count = max(1, batch_size // steps)
        if not (logged := self._logged(count)):
            return super().gather(batch_size)
        parts = [super().gather((count - logged) * steps)] if logged < count else []
        parts.append(self.data.gather(logged * steps))
        if batch_size not in self._joined:
            self._joined[batch_size] = self._new_buffer(batch_size).lender
        joined, axis, start = self._joined[batch_size], int(self.spec.sequence_steps is not None), 0
        joined.recall()
        for part in parts:
            width = part.buffers.weight.shape[axis]
            for whole, piece in zip(joined.tensors, part.tensors, strict=True):
                whole.narrow(axis, start, width).copy_(piece)
            start += width
        self._last_rows = joined.buffers.extras[ROW]
        return joined

    def gather_sequences(self, count: int, steps: int) -> Lender:
        logged = self._logged(count)
        parts = [super().gather_sequences(count - logged, steps)] if logged < count or not logged else []
        parts += [self.data.gather_sequences(logged, steps)] if logged else []
        joined = Batch.join(*(part.buffers for part in parts))
        self._last_rows = joined.extras[ROW]
        return Lender(joined)

    def rewards(self) -> Tensor:
        return torch.cat([super().rewards(), self.data.rewards()])

    def sample_episodes(self, count: int) -> Batch:
        """Episodes differ in length, so all of one call come from one store."""
        if self.generator.random() >= self._share:
            try:
                return super().sample_episodes(count)
            except NothingToSampleError:
                pass
        return self.data.sample_episodes(count)

    def follow(self, n_step: Tensor | None, importance_exponent: Tensor | None) -> None:
        super().follow(n_step, importance_exponent)
        self.data.follow(n_step, importance_exponent)
