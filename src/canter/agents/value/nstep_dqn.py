"""Synchronous n-step Q-learning (Mnih et al. 2016): parallel environments take the place of replay."""

from collections.abc import Iterator

from canter.agents.overrides import PerSample
from canter.agents.settings import Rate, WholeRolloutSettings
from canter.agents.targets import HardTargetSettings, copy_targets, mix_targets
from canter.agents.value.base import QAgent
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.core.settings import Positive
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.returns import lambda_return
from canter.nets.target import Target


class NStepDQN(QAgent):
    """Q-learning on short rollouts with a target network, for discrete actions."""

    class Settings(WholeRolloutSettings, QAgent.Settings, HardTargetSettings):
        num_envs: int = 8
        rollout_steps: int = 5
        lr: Rate = Schedule("2e-3:0")
        max_grad_norm: Positive | None = 5.0

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.q_target = Target(self.q)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.q_target)
        rollout = experience.rollout
        yield self.update(rollout.as_one_batch(return_=self.target(rollout.batch)), experience.random)

    @tensor_only
    def target(self, batch: Batch) -> PerSample:
        """The rewards to the end of the rollout or the episode, and the best value from there. [T, N]."""
        next_value = self.q_target(batch.next_obs).amax(-1)
        return lambda_return(batch.reward, batch.discount, batch.continues, next_value, trace=1.0)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """Fits the returns, after which a soft target follows."""
        metrics = self.fit(batch, batch.extras["return_"])
        mix_targets(self.settings, self.q_target)
        return metrics
