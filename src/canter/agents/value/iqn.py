"""Implicit quantile networks (Dabney et al. 2018): learns the return's quantile at any fraction.

Unlike the paper it acts on evenly spaced fractions, not drawn ones, so that its policy is deterministic.
"""

from typing import Annotated

import torch
from torch import Tensor

from canter.agents.acting import ActingOnly
from canter.agents.overrides import PerSample, RowPerSample
from canter.agents.value.qr_dqn import QuantileAgent
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import Batch
from canter.core.settings import Within
from canter.maths.losses import select_row
from canter.maths.returns import PAIRWISE_TENSORS, quantile_loss
from canter.nets.layers import mlp
from canter.nets.values import ImplicitQuantileNetwork

Samples = Annotated[int, Within(1, 1024)]
Risk = Annotated[float, Within(0, 1, open_low=True)]


class IQN(QuantileAgent):
    """Q-learning with implicit quantiles, for discrete actions."""

    class Settings(QuantileAgent.Settings):
        hidden: tuple[int, ...] = (64, 64)  # The widths of the hidden layers. The last follows the fraction's entry.
        batch_size: int = 64
        quantiles: Samples = 8  # Fractions drawn for the prediction, and as many for the target.
        acting_quantiles: ActingOnly[Samples] = 32  # Fractions over which an action's value is averaged.
        risk: ActingOnly[Risk] = 1.0  # Act on this lowest share of returns (CVaR).

        def __post_init__(self) -> None:
            super().__post_init__()
            if not self.hidden:
                raise SettingError(
                    "iqn needs a hidden layer after the fraction enters: give hidden at least one width."
                )

        def numbers_in_loss(self) -> int:
            fractions = max(self.quantiles, self.acting_quantiles)
            return 2 * fractions * self.hidden[-1] + PAIRWISE_TENSORS * self.quantiles**2

    q: ImplicitQuantileNetwork

    def make_network(self) -> ImplicitQuantileNetwork:
        settings = self.settings
        body, width = self.make_body(settings.hidden[:-1], linear=self.linear), settings.hidden[-1]
        head = mlp([body.features, width], settings.activation, self.linear, settings.layer_norm)
        head.append(self.make_head(width, self.spaces.scores))
        return ImplicitQuantileNetwork(body, head, self.spaces, settings.acting_quantiles, settings.risk)

    def fractions(self, batch: Batch, count: int, random: Random) -> Tensor:
        return random.uniform((*batch.reward.shape, count))

    def target(self, batch: Batch, random: Random) -> RowPerSample:  # type: ignore[override]
        """Samples of the return, from the best next action. [..., N]."""
        chooser = self.q if self.settings.double else self.q_target
        next_q = chooser(batch.next_obs, self.fractions(batch, self.settings.acting_quantiles, random))
        fractions = self.fractions(batch, self.settings.quantiles, random)
        return self.quantile_target(batch, next_q, self.q_target.network.quantiles(batch.next_obs, fractions))

    def critic_loss(self, batch: Batch, random: Random) -> tuple[PerSample, PerSample]:
        """Each sample's quantile loss at drawn fractions, which is also its priority."""
        with torch.no_grad():
            target = self.target(batch, random)
        fractions = self.fractions(batch, self.settings.quantiles, random)
        quantiles = select_row(self.q.quantiles(batch.obs, fractions), batch.action)
        loss = quantile_loss(quantiles, fractions, target, smooth=self.settings.loss == "huber")
        return loss, loss
