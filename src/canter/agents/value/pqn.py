"""Parallelised Q-networks (Gallici et al. 2025): layer normalisation takes the place of replay and target."""

from collections.abc import Iterator

from canter.agents.overrides import PerSample
from canter.agents.settings import Rate, RolloutSettings
from canter.agents.value.base import QAgent
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive, Share
from canter.experience.experience import Experience
from canter.maths.returns import lambda_return
from canter.nets.layers import evaluating
from canter.nets.optimizers import OptimizerName


class PQN(QAgent):
    """Q(lambda) on rollouts with layer normalisation, for discrete actions."""

    class Settings(QAgent.Settings, RolloutSettings):
        num_envs: int = 8
        rollout_steps: int = 32
        batch_size: int = 64
        hidden: tuple[int, ...] = (128, 128)
        layer_norm: bool = True
        optimizer: OptimizerName = "radam"
        lr: Rate = Schedule("5e-4:0")
        max_grad_norm: Positive | None = 10.0
        epochs: Count = 4  # Passes over each rollout.
        q_lambda: Share = 0.65  # From one-step targets at 0 to whole returns at 1.

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        rollout = experience.rollout
        return_ = self.target(rollout.batch)
        for _ in range(self.settings.epochs):
            for batch in rollout.minibatches(self.settings.batch_size, return_=return_):
                yield self.update(batch, experience.random)

    @tensor_only
    def target(self, batch: Batch) -> PerSample:
        """From the network as it was during the rollout. Exploratory actions do not cut the trace. [T, N]."""
        with evaluating(self):
            next_value = self.q(batch.next_obs).amax(-1)
        return lambda_return(batch.reward, batch.discount, batch.continues, next_value, self.settings.q_lambda)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """Fits the returns of one minibatch."""
        return self.fit(batch, batch.extras["return_"])
