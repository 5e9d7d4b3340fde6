"""Quantile-regression DQN (Dabney et al. 2018): learns evenly spaced quantiles of the return."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from canter.agents.value.dqn import DQN
from canter.core.random import Random
from canter.core.records import Batch
from canter.core.settings import Positive, Within
from canter.maths.distributional import midpoints, quantile_loss, select_row
from canter.nets.values import QuantileNetwork


class QRDQN(DQN):
    """Q-learning by quantile regression, for discrete actions."""

    class Settings(DQN.Settings):
        max_grad_norm: Positive | None = None
        quantiles: Annotated[int, Within(1, 4096)] = 16  # How many are learned for each action.
        loss: Literal["huber", "absolute"] = "huber"  # type: ignore[assignment]

    settings: Settings
    q: QuantileNetwork

    def make_network(self) -> QuantileNetwork:
        body = self.make_body(linear=self.linear)
        head = self.make_head(body.features, self.spaces.combinations * self.settings.quantiles)
        return QuantileNetwork(body, head, self.spaces)

    def target(self, batch: Batch) -> Tensor:
        """Samples of the return: one for each quantile of the best next action. [..., N]."""
        best = (self.q if self.settings.double else self.q_target)(batch.next_obs).argmax(-1)
        next_quantiles = select_row(self.q_target.network.quantiles(batch.next_obs), best)
        return batch.reward[..., None] + batch.discount[..., None] * next_quantiles

    def critic_loss(self, batch: Batch, random: Random) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            target = self.target(batch)
        quantiles = select_row(self.q.quantiles(batch.obs), batch.action)
        fractions = midpoints(self.settings.quantiles).to(quantiles)
        loss = quantile_loss(quantiles, fractions, target, smooth=self.settings.loss == "huber")
        return loss, loss
