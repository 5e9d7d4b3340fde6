"""Residual DDPG with a target network in both directions (Zhang, Boehmer and Whiteson 2020).

The backward loss would need two independent successors, so it is biased where transitions are random.
"""

from typing import Literal

import torch
from torch import Tensor

from canter.agents.continuous.ddpg import DDPG
from canter.agents.overrides import Scalar
from canter.agents.settings import NStep
from canter.core.records import Batch
from canter.core.settings import NonNegative
from canter.maths.losses import td_error


class BiResDDPG(DDPG):
    """DDPG whose critic also moves the successor's value, for bounded continuous actions."""

    class Settings(DDPG.Settings):
        n_step: NStep = 1
        residual_weight: NonNegative = 0.05  # The weight of the backward loss: 0 is DDPG, 1 the residual gradient.
        residual_form: Literal[  # The ablations have one error: the networks that value s', and then s.
            "bidirectional", "online-online", "target-online", "online-target", "target-target"
        ] = "bidirectional"

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` is the forward one: the target's value of the successor, against the online value."""
        with torch.no_grad():
            next_action = self.actor(batch.next_obs)
        weight, form = self.settings.residual_weight, self.settings.residual_form
        backed_up = batch.reward + batch.discount * self.critics(batch.next_obs, next_action)[0]
        value_target = self.critics_target(batch.obs, batch.action)[0]
        if form == "bidirectional":
            return super().critic_loss(batch, error) + weight * batch.mean(
                td_error(backed_up, value_target).square() / 2
            )
        value, (next_network, network) = self.critics(batch.obs, batch.action)[0], form.split("-")
        target = backed_up if next_network == "online" else error[0] + value
        delta = target - (value if network == "online" else value_target)
        return batch.mean(delta.detach() * (weight * backed_up - value))
