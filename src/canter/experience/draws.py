"""Joins a sampler's choice of rows to the buffer that they are gathered into."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.marks import tensor_only
from canter.experience.batches import ROW, BatchBuffer
from canter.experience.sampler import Choice, Sampler


class BatchDraw(nn.Module):
    """Draws batches of one size into one buffer, by the random numbers in `shares`."""

    def __init__(self, sampler: Sampler, buffer: BatchBuffer, numbered: bool, burn_in: int = 0) -> None:
        """Unless `numbered`, its batches' `ROW` stays -1."""
        super().__init__()
        self.sampler, self.buffer, self._numbered = sampler, buffer, numbered
        self.rows = buffer.steps.added[ROW].fill_(-1)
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
        (chain, _, window, weights), steps, sampler = choice, self._steps, self.sampler
        rows, sources = (chain[-steps[0] :], chain[: -steps[0]]) if steps else (chain[1], chain[0])
        if sampler.windows and (steps or window is None):
            window = sampler.windows.after(rows)
        self.note(choice, torch.where(sampler.ring.take("first", rows), -1, chain[-1]) if steps else rows)
        return rows, sources, window, weights

    def after_transforms(self, *arguments: Any) -> tuple[Any, ...]:
        """The last word on the arguments of the buffer's `fill`, once transforms have revised their window."""
        return arguments

    def note(self, choice: Choice, drawn: Tensor) -> None:
        """`drawn` is the batch's `ROW`."""
        if self._numbered:
            self.rows.copy_(drawn)
        self._has_any.copy_(choice.found > 0)
        self._has_plenty.copy_(4 * choice.found >= 3 * self.count)
