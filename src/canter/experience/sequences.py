"""Draws sequences that run forward from a transition, for agents that need no memory to learn from them."""

import dataclasses
from typing import Any

import numpy as np
import torch

from canter.core.arrays import Array
from canter.experience.batches import ROW, BatchSpec, TransitionBuffer, padding_weights
from canter.experience.draws import BatchDraw
from canter.experience.sampler import Choice, Sampler
from canter.experience.storage import Storage
from canter.experience.windows import Window, Windows


class SequenceDraw(BatchDraw):
    """The sampler chooses each first step. A sequence is cut short at its episode's end, or at its newest step."""

    def __init__(self, sampler: Sampler, storage: Storage, spec: BatchSpec, shape: tuple[int, int], numbered: bool):
        added, has_memory = {ROW: torch.full((1,), -1)}, spec.sequence_steps is not None
        super().__init__(sampler, TransitionBuffer(storage, shape, spec, unrolled=has_memory, added=added), numbered)
        self.length = 2
        self._storage, self._windows, self._linked = storage, Windows(storage.ring, shape[0]), 0

    def catch_up(self) -> None:
        """Links the rows that have come."""
        storage = self._storage
        if (start := max(self._linked, storage.start)) < storage.stop:
            self._windows.link(torch.arange(start, storage.stop))
        self._linked = storage.stop

    def arguments_for(self, choice: Choice) -> tuple[Any, ...]:
        window = self._windows.after(first := choice.chain[-1])
        valid = torch.arange(len(window.rows))[:, None] < window.length
        self.note(choice, torch.where(valid, first, -1))
        weights = padding_weights(valid) * (1 if choice.weights is None else choice.weights)
        return window.rows, self.sampler.ring.previous(window.rows), None, weights

    def after_transforms(self, *arguments: Any) -> tuple[Any, ...]:
        *_, weights = arguments = cut_at_terminations(*arguments)
        self.rows.numpy()[weights == 0] = -1
        return arguments


def cut_at_terminations(rows: Array, sources: Array, window: Window | None, weights: Array) -> tuple[Any, ...]:
    """A new goal may end an episode early, and the rest of its sequence is then padding, as after a real ending.

    It takes and gives the arguments of a buffer's `fill`, for sequences [T, B] that each lie within one episode.
    """
    if window is None or window.terminated is None:
        return rows, sources, window, weights
    is_step = weights > 0
    kept = is_step & (window.terminated.cumsum(0) == window.terminated)
    time, column = np.indices(rows.shape)
    places = ..., np.minimum(time, kept.sum(0) - 1), column  # Padding repeats the last step.
    per_step: dict[str, Any] = {name: x[places] for name, x in vars(window).items() if isinstance(x, np.ndarray)}
    weights = weights * kept * (is_step.sum() / kept.sum())
    return rows[places], sources[places], dataclasses.replace(window, **per_step), weights
