"""Q-learning with a network and nothing else: no replay and no target. A teaching baseline, which may diverge."""

from collections.abc import Iterator

import torch
from torch import Tensor

from canter.agents.overrides import PerSample
from canter.agents.settings import Rate, WholeRolloutSettings
from canter.agents.value.base import Epsilon, QAgent
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.experience.experience import Experience


class NaiveQ(QAgent):
    """One gradient step on each transition as it comes, for discrete actions."""

    class Settings(WholeRolloutSettings, QAgent.Settings):
        rollout_steps: int = 1
        hidden: tuple[int, ...] = (128,)
        lr: Rate = Schedule(1e-3)
        epsilon: Epsilon = Schedule("1:0.01@50%")

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        yield self.update(experience.rollout.as_one_batch(), experience.random)

    def target(self, batch: Batch) -> PerSample:
        """The reward, plus the discounted value of the best next action."""
        next_value: Tensor = self.q(batch.next_obs).amax(-1)
        return batch.reward + batch.discount * next_value

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """Fits the target."""
        with torch.no_grad():
            target = self.target(batch)
        return self.fit(batch, target)
