"""Builds what batches are drawn from: a run's replay, and the examples that a warm start clones."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.experience.batches import BatchSpec
from canter.experience.experience import ReplayNeeds
from canter.experience.mixture import Mixture
from canter.experience.priorities import Priorities
from canter.experience.replay import Replay
from canter.experience.storage import Storage
from canter.experience.teams import PRESENT_COLUMN, TeamReplay
from canter.experience.transform import Pipeline
from canter.training.examples.logged import LoggedData

_EXAMPLES_BURN_IN = 8  # A rollout's stored states are soon out of date while an agent is cloned.


@dataclass(frozen=True)
class Stores:
    storage: Storage  # The run's own steps; or, offline, its data.
    spec: BatchSpec
    data: LoggedData | None
    data_share: float

    def replay(self, needs: ReplayNeeds, generator: np.random.Generator, pipeline: Pipeline, streams: int) -> Replay:
        storage, exponent = self.storage, needs.priority_exponent
        shared: dict[str, Any] = {"n_step": needs.window, "burn_in": self._burn_in(needs.burn_in)}
        own: dict[str, Any] = shared | {"newest": needs.newest, "episodes": needs.episodes, "pipeline": pipeline}
        own["recent"] = 2 * streams * -(-needs.every_steps // streams)  # A step may end an episode, and add two rows.
        own["priorities"] = Priorities(storage.ring, exponent, needs.priority_offset) if exponent else None
        if self.data is None or self.data.storage is storage:
            return (TeamReplay if PRESENT_COLUMN in storage.columns else Replay)(storage, self.spec, generator, **own)
        spec = replace(self.spec, mirror=None)
        data = Replay(self.data.storage, spec, generator, pipeline=pipeline.over(self.data.storage, spec), **shared)
        return Mixture(storage, self.spec, generator, data=data, share=self.data_share, **own)

    def held_out(self, generator: np.random.Generator) -> Replay | None:
        if self.data is None or self.data.held_out is None:
            return None
        return Replay(self.data.held_out, replace(self.spec, mirror=None), generator, burn_in=self._burn_in(0))

    def examples(self, generator: np.random.Generator, has_teacher: bool) -> Replay:
        """A teacher's actions on the run's own steps, the data, or both."""
        burn_in = self._burn_in(_EXAMPLES_BURN_IN)
        if self.data is None:
            return Replay(self.storage, self.spec, generator, burn_in=burn_in)
        data = Replay(self.data.storage, replace(self.spec, mirror=None), generator, burn_in=burn_in)
        return (
            Mixture(self.storage, self.spec, generator, burn_in=burn_in, data=data, share=self.data_share)
            if has_teacher
            else data
        )

    def _burn_in(self, least: int) -> int:
        return least if self.data is None else max(least, self.data.burn_in)
