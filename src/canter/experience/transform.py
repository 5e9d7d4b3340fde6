"""What a transform is, and how a run's transforms revise a batch as it is gathered. Stored rows never change.

Nor are revised copies stored, as hindsight's might be: they would have no past for memory, and no future for n steps.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.records import Batch
from canter.experience.batches import ROW, BatchSpec, TransitionBuffer
from canter.experience.storage import Storage
from canter.experience.windows import Episodes, Goals, Window

_BULK = 256


class Transform:
    """Override what you need. A run has its own for each group of agents, and calls them in order."""

    name: str  # What messages and its metrics call it: by default, as its class.
    changes_goals = False  # `relabel` does, in a batch's observations, which are therefore gathered on the host.

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, context: Any) -> None:
        """`context` is the one in `transforms/context.py`."""

    def relabel(self, window: Window, episodes: Episodes, spec: BatchSpec, generator: np.random.Generator) -> Window:
        """First, and only in a replay: other goals, rewards or endings for the steps that were drawn."""
        return window

    def reward(self, steps: Batch) -> Tensor:
        """Then: new rewards [B] for single steps [B], in the environment's units, before scaling and n-step sums."""
        return steps.reward

    def batch(self, batch: Batch) -> Batch:
        """Last: what the agent gets in place of the gathered batch. Make that with `dataclasses.replace`."""
        return batch

    def before_learning(self) -> None:
        """Whenever rounds of learning are due. New rows have been stored since the last call."""

    def after_update(self) -> Mapping[str, Tensor | float]:
        """Its own learning, if it has any. What it gives is logged with the update's metrics."""
        return {}

    def measure(self, returns: Sequence[float]) -> dict[str, float]:
        """Further columns for a row of the metrics, from the returns of the latest episodes."""
        return {}

    def modules(self) -> Iterable[nn.Module]:
        """Its layers, of which those that standardise observations follow the agent's statistics."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, lists, dicts and NumPy arrays, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On resuming."""

    def close(self) -> None:
        """When the run ends."""


class Pipeline:
    """Passes what a replay or a rollout gathers through those transforms that override each stage."""

    def __init__(self, storage: Storage, spec: BatchSpec, transforms: Sequence[Transform] = ()) -> None:
        def overriding(stage: str) -> list[Transform]:
            return [each for each in transforms if getattr(type(each), stage) is not getattr(Transform, stage)]

        self.storage, self.relabellers, self._shapers = storage, overriding("relabel"), overriding("reward")
        self._transforms, self._finishers = transforms, overriding("batch")
        self.shapes_rewards = bool(self._shapers)
        self.revises = bool(self.relabellers or self._shapers)
        self._spec = spec
        self._step_spec = dataclasses.replace(spec, sequence_steps=None, divisor=torch.ones(()), prices={})
        self._buffers: dict[int, TransitionBuffer] = {}

    def over(self, storage: Storage, spec: BatchSpec) -> "Pipeline":
        """The same transforms, for the rows of another storage."""
        return Pipeline(storage, spec, self._transforms)

    def revise(self, window: Window, episodes: Callable[[], Episodes], generator: np.random.Generator) -> Window:
        """A replay's windows with new goals, and then with shaped rewards."""
        for transform in self.relabellers:
            window = transform.relabel(window, episodes(), self._spec, generator)
        return self._shape(window) if self._shapers else window

    def finish(self, batch: Batch) -> Batch:
        for transform in self._finishers:
            if not isinstance(batch := transform.batch(batch), Batch):
                raise SettingError(f"{transform.name}.batch must give a Batch, not {batch!r:.60}.")
        return batch

    def _shape(self, window: Window) -> Window:
        """The same windows, with a shaped reward for each of their steps."""
        rows, goals = window.rows.ravel(), window.goals
        steps = Window.single(rows, None if window.reward is None else window.reward.ravel())
        if goals is not None and window.terminated is not None:
            column = np.arange(len(rows)) % len(goals.since)
            terminated = window.terminated & (window.rows == window.rows[-1])
            goals = Goals(goals.leaf, goals.values[column], goals.since[column])
            steps = dataclasses.replace(steps, terminated=terminated.ravel(), goals=goals)
        return dataclasses.replace(window, reward=self._shaped(steps).reshape(window.rows.shape))

    def rewards(self, rows: Array) -> Array:
        """For any number of rows, in batches of one size."""
        padded = np.resize(rows, (-(-len(rows) // _BULK), _BULK))
        return np.array([self._shaped(Window.single(each)) for each in padded], np.float32).ravel()[: len(rows)]

    def _shaped(self, steps: Window) -> Array:
        storage, rows = self.storage, steps.rows[0]
        if len(rows) not in self._buffers:
            added = {ROW: torch.full((1,), -1)}
            self._buffers[len(rows)] = TransitionBuffer(storage, rows.shape, self._step_spec, added=added)
        # An episode's first row is no step, and comes here only as padding. No pair may span the reset before it.
        is_step = ~storage.take("first", rows)
        buffer = self._buffers[len(rows)]
        buffer.steps.added[ROW].numpy()[...] = rows
        buffer.fill(rows, np.where(is_step, storage.previous(rows), rows), steps)
        reward = buffer.lender.buffers.reward
        for transform in self._shapers:
            with torch.no_grad():
                shaped = transform.reward(buffer.lender.lend())
                buffer.lender.recall()
                reward.copy_(_checked(shaped, len(rows), transform.name))
        rewards = np.where(is_step, reward.numpy(force=True), np.float32(0))
        if not np.isfinite(rewards).all():
            names = " or ".join(each.name for each in self._shapers)
            raise SettingError(f"{names} gave a reward that is not finite. Look for a log or a division by zero.")
        return rewards


def _checked(result: Any, count: int, name: str) -> Tensor:
    if not isinstance(result, Tensor | np.ndarray) or result.shape != (count,):
        found = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else f"{result!r:.60}"
        raise SettingError(
            f"{name} must give a tensor with one reward for each step, of shape ({count},), but gave {found}. "
            "Start from batch.reward, and take an observation's newest frame with [:, -1]."
        )
    return torch.as_tensor(result)
