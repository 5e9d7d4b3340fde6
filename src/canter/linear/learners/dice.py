"""Density ratios from data of an unknown behaviour, each by a saddle-point problem.

Zhang, Liu and Whiteson, "GradientDICE: Rethinking Generalized Offline Estimation of Stationary Values", ICML 2020.

The ratio `tau` of the target's occupancy to the data's is learned against a critic `f = y.k`. f' is the critic at the
successor and f0 at an independent start, each with an action drawn from the target. Both sides take simultaneous steps
of one size, and `ridge` applies to the ratio's weights alone.

The papers' processes never end. Here a termination leads to a start if gamma is 1. Otherwise the process is absorbed,
so the ratio's mean is below 1 and is not normalised.
"""

import numpy as np

from canter.core.arrays import Array
from canter.core.settings import NonNegative
from canter.envs.finite import FiniteMDP
from canter.linear import exact
from canter.linear.learners.base import Learner, dot
from canter.linear.task import RowSampler, Transition


def has_mean_one(mdp: FiniteMDP) -> bool:
    """Whether the true density ratio has a mean of 1 over the data."""
    return exact.single_gamma(mdp) == 1 or not mdp.terminated.any()


class DICE(Learner):
    """Learns the ratio's weights `w` against the critic's `k`, and a multiplier `eta` that normalises the ratio."""

    error_name = "Mean squared error of the ratio"

    class Settings(Learner.Settings):
        lr: NonNegative = 4**-3
        ridge: NonNegative = 0.0

    def start(self) -> None:
        task = self.task
        self.gamma = exact.single_gamma(task.mdp)
        self.starts = RowSampler((task.mdp.start[:, None] * task.target).ravel())
        self.has_mean_one = has_mean_one(task.mdp)
        self.w, self.k = self.random_pair_weights(2)
        self.eta = self.batched(0)

    def features(self, t: Transition) -> tuple[Array, Array, Array]:
        """y, gamma y' and (1 - gamma) y0, where the target policy acts in the successor and in a start state."""
        discount = 1.0 if self.gamma == 1 else t.discount
        next_y = self.y(t.onward_state, self.target_action(t.onward_state))
        start_y = self.y(*np.divmod(self.starts.draw(self.random), self.task.mdp.actions))
        return self.y(t.state, t.action), discount * next_y, (1 - self.gamma) * start_y

    def estimate(self) -> Array:
        return np.asarray(self.task.pair_features @ self.w)

    def truth(self) -> Array | float:
        return exact.density_ratio(self.task.mdp, self.task.target, self.task.pair_distribution)

    def error(self, gap: Array) -> Array:
        return np.asarray((gap[self.task.pair_distribution > 0] ** 2).mean(0))


class GradientDICE(DICE):
    """Estimates the density ratio as `tau = y.w`, by a convex-concave problem (Zhang, Liu and Whiteson 2020).

        min over tau, max over f and eta, of E[(1 - gamma) f0 + gamma tau f' - tau f - f^2/2 + N]
        N = normalization_weight (eta tau - eta - eta^2/2)

    The critic is `f = y.k`, and f0 is its value at a start. N is left out where episodes end and gamma < 1, since the
    true ratio's mean is then below 1. DeepRL's ridge lacks the factor 1/2, so double its values. The error is the mean
    squared error over the pairs that the data hold.
    """

    class Settings(DICE.Settings):
        normalization_weight: NonNegative = 1.0  # How hard the mean ratio is pushed towards 1.

    def update(self, t: Transition) -> None:
        s, (y, next_y, start_y) = self.settings, self.features(t)
        tau, f, weight = dot(y, self.w), dot(y, self.k), s.normalization_weight * self.has_mean_one
        self.w -= s.lr * ((dot(next_y, self.k) - f + weight * self.eta) * y + s.ridge * self.w)
        self.k += s.lr * (start_y + tau * next_y - (tau + f) * y)
        self.eta += s.lr * weight * (tau - 1 - self.eta)


class GenDICE(GradientDICE):
    """Estimates the density ratio as `tau = (y.w)^2`, by a chi-squared divergence (Zhang, Dai, Li and Schuurmans 2020).

        min over tau, max over f and eta, of E[(1 - gamma) f0 + gamma tau f' - tau (f + f^2/4) + N]

    The symbols are `GradientDICE`'s. The square makes the problem non-convex, and weights of 0 would never move.
    """

    def update(self, t: Transition) -> None:
        s, (y, next_y, start_y) = self.settings, self.features(t)
        root, f, weight = dot(y, self.w), dot(y, self.k), s.normalization_weight * self.has_mean_one
        tau = root**2
        self.w -= s.lr * ((dot(next_y, self.k) - f - f**2 / 4 + weight * self.eta) * 2 * root * y + s.ridge * self.w)
        self.k += s.lr * (start_y + tau * (next_y - (1 + f / 2) * y))
        self.eta += s.lr * weight * (tau - 1 - self.eta)

    def estimate(self) -> Array:
        return super().estimate() ** 2


class DualDICE(DICE):
    """Estimates the density ratio as `tau = y.w`, with no normalisation (Nachum, Chow, Dai and Li 2019).

        min over f, max over tau, of E[(f - gamma f') tau - |tau|^3/3 - (1 - gamma) f0]

    The symbols are `GradientDICE`'s. At gamma = 1 the estimate falls to 0. DeepRL omits the absolute value, without
    which there is no maximum over negative ratios.
    """

    def update(self, t: Transition) -> None:
        s, (y, next_y, start_y) = self.settings, self.features(t)
        tau = dot(y, self.w)
        self.w += s.lr * ((dot(y - next_y, self.k) - tau * abs(tau)) * y - s.ridge * self.w)
        self.k -= s.lr * (tau * (y - next_y) - start_y)
