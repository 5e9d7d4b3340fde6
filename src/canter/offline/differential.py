"""Estimators of the reward rate that learn differential action values (Zhang, Wan, Sutton and Whiteson 2021)."""

import torch
from torch import Tensor

from canter.core.marks import tensor_only
from canter.maths.losses import td_error
from canter.nets.target import Target
from canter.offline.fitting import Estimator, FitSettings, Minimax, Scalar, TargetSettings
from canter.offline.transitions import Sample, Transitions


class Differential(Estimator):
    answers = ("rate",)

    def __init__(self, data: Transitions, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.q, self.rate = self.make_network(), Scalar()

    def estimate(self, data: Transitions) -> float:
        return self.rate.value.item()


class DiffSGQ(Differential):
    """The semi-gradient method: fitted Q evaluation with the rate taken from each reward. It can diverge."""

    class Settings(TargetSettings):
        pass

    def __init__(self, data: Transitions, settings: Settings) -> None:
        super().__init__(data, settings)
        self.q_target, self.rate_target = Target(self.q), Target(self.rate)
        self.optimizer = self.make_optimizer(self.q, self.rate)

    @tensor_only
    def update(self, sample: Sample) -> Tensor:
        with torch.no_grad():
            backup = sample.reward + self.q_target(sample.next_pair)
            target, rate_sample = backup - self.rate_target(), (backup - self.q_target(sample.pair)).mean()
        loss = (td_error(self.q(sample.pair), target).square().mean() + td_error(self.rate(), rate_sample).square()) / 2
        self.optimizer.step(loss)
        return loss


class DiffGQ1(Differential, Minimax):
    """Descends the mean squared projected Bellman error, with `h` learning each pair's expected error."""

    def __init__(self, data: Transitions, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.h = self.make_network()
        self.set_players(minimizers=[self.q, self.rate], maximizers=[self.h])

    def rate_sample(self, sample: Sample) -> Tensor:
        """r + q' - q. With the true values, its expectation is the rate, at every pair."""
        rate_sample: Tensor = sample.reward + self.q(sample.next_pair) - self.q(sample.pair)
        return rate_sample

    def objective(self, sample: Sample) -> Tensor:
        h: Tensor = self.h(sample.pair)
        objective: Tensor = h * (self.rate_sample(sample) - self.rate()) - h.square() / 2
        return objective


class DiffGQ2(DiffGQ1):
    """DiffGQ1 on the difference of two independent transitions, so the values never depend on the rate."""

    def objective(self, sample: Sample) -> Tensor:
        h, rate_sample = self.h(sample.pair), self.rate_sample(sample)
        other = torch.cat([rate_sample[1:], rate_sample[:1]])  # Rows are drawn independently, so a neighbour will do.
        objective: Tensor = h * (rate_sample - other) - h.square() / 2
        return objective + td_error(self.rate(), rate_sample.mean()).square() / 2
