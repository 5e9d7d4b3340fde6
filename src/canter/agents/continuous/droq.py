"""Dropout Q-functions (Hiraoka et al. 2022): dropout and layer normalisation let SAC take many updates a step."""

from collections.abc import Iterator
from typing import Annotated

from torch import Tensor

from canter.agents.continuous.sac import SAC
from canter.agents.overrides import Scalar
from canter.agents.targets import Tau, copy_targets
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.settings import Within
from canter.experience.experience import Experience
from canter.nets.ensembles import ensemble_mlp
from canter.nets.layers import using_dropout
from canter.nets.values import Critics


class DroQ(SAC):
    """SAC with dropout in its critics, which learn many times from each step. For bounded continuous actions."""

    takes = "continuous"

    class Settings(SAC.Settings):
        updates_per_round: int = 20  # Updates of the critics in each round. The actor gets one.
        tau: Tau = 0.005
        dropout: Annotated[float, Within(0, 0.9)] = 0.01  # The share of the critics' hidden units that a pass drops.
        critic_layer_norm: bool = True  # As layer_norm, for the critics alone.

    def make_critics(self) -> Critics:
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.critic_widths, 1]
        layer_norm = settings.critic_layer_norm or settings.layer_norm
        return Critics(body, ensemble_mlp(2, widths, settings.activation, layer_norm, dropout=settings.dropout))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.critics_target)
        for _ in range(self.settings.updates_per_round - 1):
            yield self.update_critics(self.sample(experience), experience.random)
        batch = self.sample(experience)
        yield self.update_critics(batch, experience.random) | self.update_actor(batch, experience.random)

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Scalar:
        """The mean of the critics, where the target has their minimum."""
        return batch.mean(self.alpha * log_prob - self.critics(batch.obs, action).mean(0))

    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with using_dropout(self, random):  # In the target critics too.
            return super().update_critics(batch, random)

    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        with using_dropout(self, random):
            return super().update_actor(batch, random)
