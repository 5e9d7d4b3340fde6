"""The methods of off-policy evaluation, in three families. None needs the behaviour's probabilities.

Fitted Q evaluation learns action values. The differential methods learn a reward rate with them. The DICE methods learn
a density ratio, and reweight the rewards. `canter.linear` has the linear forms of the last two, and the papers' titles.

In the equations, q is a network's output at a logged pair, q' that at its successor and q0 that at a start, each with
the policy's action. A time limit is bootstrapped through. Unlike in the papers, observations, actions and rewards are
standardised, so that their units do not matter.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.errors import SettingError, warn
from canter.core.marks import tensor_only
from canter.core.records import Obs
from canter.core.settings import Count, NonNegative
from canter.maths.losses import td_error
from canter.nets.target import Target
from canter.offline.fitting import BootstrapSettings, Estimator, FitSettings, Minimax, MinimaxSettings, Scalar
from canter.offline.transitions import EstimatorData, Sample

_MAX_TAIL = 0.05  # The share of the discounted future that may lie beyond the last refresh.
_HORIZONS = 5  # Unless told otherwise, it looks this many times 1 / (1 - gamma) steps ahead, and misses under 1%.
_MOST_UPDATES = 2_000_000  # Unasked. That takes about ten minutes for each seed.


class FQE(Estimator):
    """Fitted Q evaluation: learns the policy's action values, and averages them over the starts (Le et al. 2019).

        q -> r + gamma q_target', with nothing after a termination

    The paper (Le, Voloshin and Yue, "Batch Policy Learning under Constraints") solves each regression in turn. Here one
    network takes `target_every_updates` steps on each, and its bootstrapped values are clipped to what the logged
    rewards allow. Each refresh of the target looks one step further ahead, so by default `updates` grows with the
    horizon.
    """

    answers = ("return",)

    class Settings(BootstrapSettings):
        updates: Count = 20_000

    def __init__(self, data: EstimatorData, settings: Settings) -> None:
        super().__init__(data, settings)
        gamma, self.q = data.gamma, self.make_network()
        self.q_target, self.optimizer = Target(self.q), self.make_optimizer(self.q)
        self.scale = math.sqrt(1 - gamma**2)  # Scaled so, a discounted sum of independent rewards has a deviation of 1.
        self.lowest, self.highest = (self.scale * reward / (1 - gamma) for reward in data.reward_range)
        if gamma ** (refreshes := settings.updates // settings.target_every_updates) > _MAX_TAIL:
            warn(
                f"Fitted Q evaluation looks one step further at each refresh of its target, and {refreshes:,} are too "
                f"few for gamma={gamma}. Raise updates to {3 * settings.target_every_updates / (1 - gamma):,.0f}."
            )

    @classmethod
    def settings_for(cls, gamma: float, given: Mapping[str, Any]) -> FitSettings:
        settings = cls.Settings(**given)
        needed = round(_HORIZONS / (1 - gamma)) * settings.target_every_updates
        if "updates" in given or settings.updates != FQE.Settings().updates or needed <= settings.updates:
            return settings
        if needed > _MOST_UPDATES:
            raise SettingError(
                f"gamma={gamma} looks so far ahead that fitted Q evaluation needs {needed:,} updates. "
                f"Give updates={needed} to wait for that, lower gamma, or ask for the reward per step with rate."
            )
        return cls.Settings(**given, updates=needed)

    def target(self, sample: Sample) -> Tensor:
        next_q: Tensor = self.q_target(sample.next_pair).clamp(self.lowest, self.highest)
        return sample.reward * self.scale + sample.discount * next_q

    @tensor_only
    def update(self, sample: Sample) -> Tensor:
        with torch.no_grad():
            target = self.target(sample)
        loss = td_error(self.q(sample.pair), target).square().mean() / 2
        self.optimizer.step(loss)
        return loss

    def estimate(self, data: EstimatorData) -> float:
        return float((1 - self.gamma) * self.outputs(self.q, data.start_pairs()).mean() / self.scale)


class Differential(Estimator):
    """Learns differential action values `q` and a reward `rate`, with no discount. A termination leads to a start."""

    answers = ("rate",)

    def __init__(self, data: EstimatorData, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.q, self.rate = self.make_network(), Scalar()

    def estimate(self, data: EstimatorData) -> float:
        return self.rate.value.item()


class DiffSGQ(Differential):
    """The semi-gradient method for the reward rate, which can diverge (Zhang, Wan, Sutton and Whiteson 2021).

        q -> r - rate_target + q_target';  rate -> the mean of r + q_target' - q_target

    Unlike the linear form, it bootstraps from target networks, as fitted Q evaluation does.
    """

    class Settings(BootstrapSettings):
        pass

    def __init__(self, data: EstimatorData, settings: Settings) -> None:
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
    """Finds the reward rate by descending the projected Bellman error (Zhang, Wan, Sutton and Whiteson 2021).

        min over q and rate, max over h, of E[h (r - rate + q' - q) - h^2/2]

    `h` learns each pair's expected TD error. The gradient flows through q' too, so there is no target network.
    """

    def __init__(self, data: EstimatorData, settings: FitSettings) -> None:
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
    """DiffGQ1 on the difference of two transitions, in which the rate cancels (Zhang, Wan, Sutton and Whiteson 2021).

        min over q, max over h, of E[h1 (g1 - g2) - h1^2/2], where g = r + q' - q;  rate -> the mean of g

    The second transition is the next row of the same batch, where the paper draws a second sample.
    """

    def objective(self, sample: Sample) -> Tensor:
        h, rate_sample = self.h(sample.pair), self.rate_sample(sample)
        other = torch.cat([rate_sample[1:], rate_sample[:1]])  # Rows are drawn independently, so a neighbour will do.
        objective: Tensor = h * (rate_sample - other) - h.square() / 2
        return objective + td_error(self.rate(), rate_sample.mean()).square() / 2


class RatioEstimator(Minimax):
    """Learns `tau`, how much more often the policy meets each pair than the data do, against a critic `f`.

    The papers' processes never end, so here a termination leads to a start, and the true ratio has a mean of 1. With a
    discount that only scales the visits, and `estimate` undoes the scale. An absorbing state has the same exact
    solution, but networks can then meet the normalisation by putting nearly all weight on the terminations.

    The ratio starts at 1. In the estimate it is normalised, and counts as 0 where it is negative. A deterministic
    policy with continuous actions has no such ratio, so its estimates are mostly bias.
    """

    def __init__(self, data: EstimatorData, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.tau, self.f = self.make_network(start=1), self.make_network()

    def ratio(self, pair: Obs) -> Tensor:
        tau: Tensor = self.tau(pair)
        return tau

    def inflow(self, sample: Sample, tau: Tensor) -> Tensor:
        """The mean of f over where the policy arrives, from the starts and from the reweighted data."""
        onward: Tensor = sample.discount * tau * self.f(sample.next_pair)
        starting = 1 - self.gamma + (self.gamma - sample.discount) * tau
        return onward + starting * self.f(sample.start_pair) if self.gamma < 1 else onward

    def ratios(self, data: EstimatorData) -> Array:
        """[N]. Negative ones count as 0, since a few on terminations could cancel the denominator of `estimate`."""
        return self.outputs(self.ratio, data.pairs()).clip(0)

    def estimate(self, data: EstimatorData) -> float:
        """The weighted rewards, over the weighted time that they stand for."""
        tau = self.ratios(data)
        return float((tau @ data.reward) / (tau @ data.duration))


class GradientDICE(RatioEstimator):
    """Learns the density ratio by a saddle-point problem, and normalises it (Zhang, Liu and Whiteson 2020).

        min over tau, max over f and eta, of E[(1 - gamma) f0 + gamma tau f' - tau f - f^2/2 + N]
        N = normalization_weight (eta tau - eta - eta^2/2)

    There is no ridge. `RatioEstimator` has the departures that all DICE methods share, such as the handling of endings.
    """

    answers = ("return", "rate")

    class Settings(MinimaxSettings):
        normalization_weight: NonNegative = 1.0  # How hard the mean ratio is pushed toward 1.

    settings: Settings

    def __init__(self, data: EstimatorData, settings: Settings) -> None:
        super().__init__(data, settings)
        self.eta = Scalar()
        self.set_players(minimizers=[self.tau], maximizers=[self.f, self.eta])

    def penalty(self, tau: Tensor, f: Tensor) -> Tensor:
        return f.square() / 2

    def objective(self, sample: Sample) -> Tensor:
        tau, f, eta = self.ratio(sample.pair), self.f(sample.pair), self.eta()
        normalization = self.settings.normalization_weight * (eta * tau - eta - eta.square() / 2)
        objective: Tensor = self.inflow(sample, tau) - tau * f - self.penalty(tau, f) + normalization
        return objective


class GenDICE(GradientDICE):
    """Learns the density ratio as a square, by a chi-squared divergence (Zhang, Dai, Li and Schuurmans 2020).

    It is `GradientDICE` with the network's output squared, and with tau f^2/4 in place of f^2/2.
    """

    def ratio(self, pair: Obs) -> Tensor:
        return super().ratio(pair).square()

    def penalty(self, tau: Tensor, f: Tensor) -> Tensor:
        return tau * f.square() / 4


class DualDICE(RatioEstimator):
    """Learns the density ratio without normalising it, so it needs gamma < 1 (Nachum, Chow, Dai and Li 2019).

        min over f, max over tau, of E[(f - gamma f') tau - |tau|^3/3 - (1 - gamma) f0]

    Here f is the paper's nu, and tau its zeta. `RatioEstimator` has the departures that all DICE methods share.
    """

    answers = ("return",)

    def __init__(self, data: EstimatorData, settings: FitSettings) -> None:
        super().__init__(data, settings)
        self.set_players(minimizers=[self.f], maximizers=[self.tau])

    def objective(self, sample: Sample) -> Tensor:
        tau = self.ratio(sample.pair)
        objective: Tensor = tau * self.f(sample.pair) - self.inflow(sample, tau) - tau.abs() ** 3 / 3
        return objective
