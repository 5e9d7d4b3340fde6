"""Estimators of the reward rate that learn differential action values (Zhang, Wan, Sutton and Whiteson 2021)."""

import torch
from torch import Tensor

from canter.core.marks import tensor_only
from canter.maths.losses import td_error
from canter.nets.target import Target
from canter.offline.fitting import Estimator, FitSettings, Game, Scalar, TargetSettings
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
            ahead = sample.reward + self.q_target(sample.next_pair)
            target, gain = ahead - self.rate_target(), (ahead - self.q_target(sample.pair)).mean()
        loss = (td_error(self.q(sample.pair), target).square().mean() + td_error(self.rate(), gain).square()) / 2
        self.optimizer.step(loss)
        return loss


class DiffGQ1(Differential, Game):
    """Descends the mean squared projected Bellman error, with `h` learning each pair's expected error."""

    def __init__(self, data: Transitions, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.h = self.make_network()
        self.play(minimizers=[self.q, self.rate], maximizers=[self.h])

    def gain(self, sample: Sample) -> Tensor:
        """With the true values, its expectation is the rate, at every pair."""
        gain: Tensor = sample.reward + self.q(sample.next_pair) - self.q(sample.pair)
        return gain

    def objective(self, sample: Sample) -> Tensor:
        h: Tensor = self.h(sample.pair)
        objective: Tensor = h * (self.gain(sample) - self.rate()) - h.square() / 2
        return objective


class DiffGQ2(DiffGQ1):
    """Measures each gain against that of a second, independent transition, so the values never depend on the rate."""

    def objective(self, sample: Sample) -> Tensor:
        h, gain = self.h(sample.pair), self.gain(sample)
        other = torch.cat([gain[1:], gain[:1]])  # Rows are drawn independently, so a neighbour will do.
        objective: Tensor = h * (gain - other) - h.square() / 2 + td_error(self.rate(), gain.mean()).square() / 2
        return objective
