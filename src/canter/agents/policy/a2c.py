"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from collections.abc import Iterator

from torch import Tensor

from canter.agents.overrides import Scalar
from canter.agents.policy.base import ActorCritic
from canter.agents.settings import Rate, WholeRolloutSettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import td_error
from canter.nets.optimizers import OptimizerName


class A2C(ActorCritic):
    """One policy-gradient step on each short rollout, for any actions."""

    class Settings(ActorCritic.Settings, WholeRolloutSettings):
        rollout_steps: int = 5
        optimizer: OptimizerName = "rmsprop"
        lr: Rate = Schedule(7e-4)
        gae_lambda: float = 1.0
        value_weight: float = 1.0

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.optimizer = self.make_optimizer(self.parameters(), self.settings.lr)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        rollout = experience.rollout
        yield self.update(rollout.as_one_batch(**self.target(rollout.batch)), experience.random)

    def actor_loss(self, batch: Batch, log_prob: Tensor) -> Scalar:
        """`log_prob` is of each action."""
        return -batch.mean(log_prob * batch.extras["advantage"])

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Half the squared error of the critic's `value`."""
        return batch.mean(td_error(value, batch.extras["return_"]).square() / 2)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """One step on both losses and the entropy bonus."""
        settings, (policy, value) = self.settings, self.policy_and_value(batch.obs)
        actor_loss, critic_loss = self.actor_loss(batch, policy.log_prob(batch.action)), self.critic_loss(batch, value)
        entropy = batch.mean(policy.entropy())
        self.optimizer.step(actor_loss + settings.value_weight * critic_loss - settings.entropy_weight * entropy)
        return {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
