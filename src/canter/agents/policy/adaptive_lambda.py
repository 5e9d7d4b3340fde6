"""`gae_lambda="auto"`: a trace that is as short as it can be without losing what later rewards say of an action.

A long trace buries an action's effect in the noise of later steps, and a short one trusts the critic with all that
comes late. Each rollout gives the policy gradient that a longer trace would add. If successive rollouts agree on it,
the critic is missing something, and the trace grows. If they do not, it is noise, and the trace shrinks.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from canter.core.ranks import mean_over_ranks
from canter.core.records import Batch
from canter.maths.losses import folded_gradient
from canter.maths.returns import lengthened_advantage

SHORTEST, FIRST, LONGEST = 3, 20, 50  # Horizons in steps, 1 / (1 - lambda).
_LONGER = 4  # The trace that is compared reaches this many times as far.
_DECAY = 0.9  # The running sums cover about ten rollouts.
_SPEED = 0.1  # How far the horizon's logarithm may fall after one rollout. It may rise twice as far.
_ENOUGH = 1.6  # The agreement that holds the trace where it is. Unrelated gradients have 1 on average.
_SIZE = 251  # A prime, so that the rows of a layer do not fold onto each other.


class AdaptiveLambda(nn.Module):
    """Its parameter `now` is the current value of `gae_lambda`."""

    direction: Tensor  # The decayed sum of gradients, each of length one.
    count: Tensor  # What its squared length would be if they were unrelated.
    unexplained: Tensor  # The share of the returns' variance that the critic does not predict.

    def __init__(self) -> None:
        super().__init__()
        # Unlike a buffer, a parameter keeps its identity when the agent changes device.
        self.now = nn.Parameter(torch.tensor(1 - 1 / FIRST), requires_grad=False)
        self.register_buffer("direction", torch.zeros(_SIZE))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("unexplained", torch.zeros(()))

    def adapt(
        self, batch: Batch, value: Tensor, advantage: Tensor, log_prob: Tensor, weights: Iterable[Tensor]
    ) -> None:
        """From a whole rollout, [T, N], whose advantages used the present trace. `log_prob` depends on `weights`."""
        longer = lengthened_advantage(
            advantage, batch.discount, batch.continues, self.now, 1 - (1 - self.now) / _LONGER
        )
        added = batch.mean(_centred(batch, longer - advantage).detach() * log_prob)
        gradient = mean_over_ranks(folded_gradient(added, weights, _SIZE))
        with torch.no_grad():
            unexplained = _variance(batch, longer) / (_variance(batch, value + longer) + 1e-12)
            self.unexplained.lerp_(unexplained.clamp(max=1), 1 - _DECAY)
            self._move(self._agreement(gradient))

    def _agreement(self, gradient: Tensor) -> Tensor:
        self.direction.mul_(_DECAY).add_(gradient / (gradient.square().sum().sqrt() + 1e-20))
        self.count.mul_(_DECAY**2).add_(1)
        return self.direction.square().sum() / self.count

    def _move(self, agreement: Tensor) -> None:
        log_horizon = -(1 - self.now).log() + _SPEED * (agreement - _ENOUGH).clamp(-1, 2)
        # Where the critic predicts the returns well there is little noise to save, so the trace stays long.
        least = math.log(SHORTEST) - 1.5 * (self.unexplained + 1e-9).log()
        self.now.copy_(1 - (-torch.maximum(log_horizon, least).clamp(max=math.log(LONGEST))).exp())


def _centred(batch: Batch, x: Tensor) -> Tensor:
    return x - batch.mean(x)


def _variance(batch: Batch, x: Tensor) -> Tensor:
    return batch.mean(_centred(batch, x).square())
