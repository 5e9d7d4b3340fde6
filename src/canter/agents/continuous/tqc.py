"""Truncated quantile critics (Kuznetsov et al. 2020): SAC whose pessimism is how many of the top quantiles it drops."""

from typing import Annotated

import torch
from torch import Tensor

from canter.agents.continuous.sac import SAC
from canter.agents.overrides import RowPerSample, Scalar
from canter.agents.targets import mix_targets
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import Batch, Metrics, Obs
from canter.core.settings import CountOrZero, Within
from canter.maths.returns import PAIRWISE_TENSORS, midpoints, quantile_loss
from canter.nets.ensembles import ensemble_mlp
from canter.nets.values import QuantileCritics


class TQC(SAC):
    """SAC with truncated quantile critics, for bounded continuous actions."""

    takes = "continuous"

    class Settings(SAC.Settings):
        critics: Annotated[int, Within(1, 64)] = 2  # How many critics there are.
        quantiles: Annotated[int, Within(1, 1024)] = 25  # How many quantiles each critic learns.
        dropped_quantiles: CountOrZero = 4  # How many of the highest pooled quantiles the target leaves out.

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.dropped_quantiles >= self.critics * self.quantiles:
                raise SettingError(
                    f"dropped_quantiles={self.dropped_quantiles} leaves none of the {self.critics} x {self.quantiles} "
                    "that the critics learn. Drop fewer: two for each critic is usual."
                )

        def numbers_in_loss(self) -> int:
            pooled = self.critics * self.quantiles
            return PAIRWISE_TENSORS * pooled * (pooled - self.dropped_quantiles)

    critics: QuantileCritics

    def make_critics(self) -> QuantileCritics:
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.critic_widths, settings.quantiles]
        return QuantileCritics(body, ensemble_mlp(settings.critics, widths, settings.activation, settings.layer_norm))

    def target(self, batch: Batch, random: Random) -> RowPerSample:
        """Samples of the soft return: all critics' quantiles pooled, without the highest. [..., kept]."""
        action, log_prob = self.actor(batch.next_obs).sample(random)
        pooled = self.critics_target.network.outputs(batch.next_obs, action).movedim(0, -2).flatten(-2)
        kept = pooled.sort(stable=True).values[..., : pooled.shape[-1] - self.settings.dropped_quantiles]
        next_returns: Tensor = kept - self.alpha * log_prob[..., None]
        return batch.reward[..., None] + batch.discount[..., None] * next_returns

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` [K, ...] is each critic's quantile loss, summed over its quantiles."""
        return batch.mean(error.mean(0) / self.settings.quantiles)

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Scalar:
        """The target is pessimistic already, so the actor sees the mean of all quantiles."""
        return batch.mean(self.alpha * log_prob - self.critics(batch.obs, action).mean(0))

    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with torch.no_grad():
            target = self.target(batch, random)
        quantiles, count = self.critics.outputs(batch.obs, batch.action), self.settings.quantiles
        error = quantile_loss(quantiles, midpoints(count, quantiles.device), target)
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        mix_targets(self.settings, self.critics_target)
        return {"critic_loss": loss, "priority": error.mean(0) / count}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.critics(obs, self.actor(obs).mode())
        return q.mean(0)
