"""Quantile-regression DQN (Dabney et al. 2018): learns evenly spaced quantiles of the return."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from canter.agents.overrides import PerSample, RowPerSample
from canter.agents.value.dqn import DQN
from canter.core.random import Random
from canter.core.records import Batch
from canter.core.settings import Positive, Within
from canter.maths.losses import select_row
from canter.maths.returns import PAIRWISE_TENSORS, midpoints, quantile_loss, soft_quantiles
from canter.nets.values import QuantileNetwork


class QuantileAgent(DQN):
    """What QR-DQN and IQN share."""

    class Settings(DQN.Settings):
        max_grad_norm: Positive | None = None
        loss: Literal["huber", "absolute"] = "huber"  # type: ignore[assignment]

    def quantile_target(self, batch: Batch, next_q: Tensor, next_quantiles: Tensor) -> Tensor:
        """Samples of the return, under the policy of `next_q`. [..., A], [..., A, N] -> [..., N]."""
        if self.settings.munchausen:
            next_returns = soft_quantiles(next_quantiles, next_q, self.settings.munchausen_temperature)
            return self.munchausen_reward(batch)[..., None] + batch.discount[..., None] * next_returns
        return batch.reward[..., None] + batch.discount[..., None] * select_row(next_quantiles, next_q.argmax(-1))


class QRDQN(QuantileAgent):
    """Q-learning by quantile regression, for discrete actions."""

    class Settings(QuantileAgent.Settings):
        quantiles: Annotated[int, Within(1, 4096)] = 16  # How many quantiles are learned for each action.

        def numbers_in_loss(self) -> int:
            return PAIRWISE_TENSORS * self.quantiles**2

    q: QuantileNetwork

    def make_network(self) -> QuantileNetwork:
        body = self.make_body(linear=self.linear)
        head = self.make_head(body.features, self.spaces.scores * self.settings.quantiles)
        return QuantileNetwork(body, head, self.spaces)

    def target(self, batch: Batch) -> RowPerSample:
        """Samples of the return: one for each quantile of the best next action. [..., N]."""
        next_q = (self.q if self.settings.double else self.q_target)(batch.next_obs)
        return self.quantile_target(batch, next_q, self.q_target.network.quantiles(batch.next_obs))

    def critic_loss(self, batch: Batch, random: Random) -> tuple[PerSample, PerSample]:
        """Each sample's quantile loss, which is also its priority."""
        with torch.no_grad():
            target = self.target(batch)
        quantiles = select_row(self.q.quantiles(batch.obs), batch.action)
        fractions = midpoints(self.settings.quantiles, quantiles.device)
        loss = quantile_loss(quantiles, fractions, target, smooth=self.settings.loss == "huber")
        return loss, loss
