"""A target policy's reward rate and differential action values `y.w`.

Zhang, Wan, Sutton and Whiteson, "Average-Reward Off-Policy Policy Evaluation with Function Approximation", ICML 2021.

There is no discount, and a termination leads to a start state. The action in y' is drawn from the target policy. The
error is that of the rate, which starts at 0. The weights start at the task's, where DeepRL draws small random ones.
"""

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import NonNegative
from canter.linear import exact
from canter.linear.learners.base import Learner, dot
from canter.linear.learners.dice import GradientDICE
from canter.linear.task import Transition


class DiffSGQ(Learner):
    """Estimates the reward rate by semi-gradient differential TD (Zhang, Wan, Sutton and Whiteson 2021).

        delta = r - rate + y'.w - y.w;  w += lr delta y;  rate += lr delta

    It can diverge, as it does on `tasks.two_state`. DeepRL calls it FQE.
    """

    error_name = "Error of the reward rate"

    class Settings(Learner.Settings):
        lr: NonNegative = 2**-6

    def start(self) -> None:
        self.w, self.rate = self.batched(self.task.pair_weights), self.batched(0)

    def features(self, t: Transition) -> tuple[Array, Array]:
        """y and y - y', where the target policy acts in the successor."""
        y = self.y(t.state, t.action)
        return y, y - self.y(t.onward_state, self.target_action(t.onward_state))

    def update(self, t: Transition) -> None:
        y, y_diff = self.features(t)
        delta = t.reward - self.rate - dot(y_diff, self.w)
        self.w += self.settings.lr * delta * y
        self.rate += self.settings.lr * delta

    def estimate(self) -> Array:
        return self.rate

    def truth(self) -> float:
        return exact.reward_rate(self.task.mdp, self.task.target)


class DiffGQ1(DiffSGQ):
    """Gradient TD on the reward rate and the weights together (Zhang, Wan, Sutton and Whiteson 2021).

        h = k0 + y.k, which learns the mean of DiffSGQ's delta
        w += lr (h (y - y') - ridge w);  rate += lr h

    DeepRL's loss is twice this one's, so double its step sizes.
    """

    class Settings(DiffSGQ.Settings):
        ridge: NonNegative = 0.0  # On the weights, and not on the rate.

    def start(self) -> None:
        super().start()
        self.k, self.k0 = np.zeros_like(self.w), self.batched(0)

    def update(self, t: Transition) -> None:
        s, (y, y_diff) = self.settings, self.features(t)
        delta, mean_delta = t.reward - self.rate - dot(y_diff, self.w), self.k0 + dot(y, self.k)
        self.k0 += s.lr * (delta - mean_delta)
        self.k += s.lr * (delta - mean_delta) * y
        self.w += s.lr * (mean_delta * y_diff - s.ridge * self.w)
        self.rate += s.lr * mean_delta


class DiffGQ2(DiffSGQ):
    """Gradient TD on the difference of two samples, in which the rate cancels (Zhang, Wan, Sutton and Whiteson 2021).

        g = r + y'.w - y.w, for each of two independent samples
        h = y1.k, which learns the mean of g1 - g2
        w += lr (h ((y1 - y1') - (y2 - y2')) - ridge w);  rate += lr rate_lr_factor ((g1 + g2) / 2 - rate)

    It updates at every second step, and needs a task with a `state_distribution` or a `dataset`.
    """

    needs = "independent draws"

    class Settings(DiffSGQ.Settings):
        ridge: NonNegative = 0.0
        rate_lr_factor: NonNegative = 1.0  # The rate's step size, as a multiple of lr.

    def start(self) -> None:
        super().start()
        self.k = np.zeros_like(self.w)
        self.pending: Transition | None = None

    def update(self, t: Transition) -> None:
        if self.pending is None:
            self.pending = t
            return
        s, first, self.pending = self.settings, self.pending, None
        (y, y_diff), (_, other_y_diff) = self.features(first), self.features(t)
        rate_sample, other_rate_sample = first.reward - dot(y_diff, self.w), t.reward - dot(other_y_diff, self.w)
        mean_delta = dot(y, self.k)
        self.k += s.lr * (rate_sample - other_rate_sample - mean_delta) * y
        self.w += s.lr * (mean_delta * (y_diff - other_y_diff) - s.ridge * self.w)
        self.rate += s.lr * s.rate_lr_factor * ((rate_sample + other_rate_sample) / 2 - self.rate)


class DiffDICE(GradientDICE):
    """Estimates the reward rate from GradientDICE's ratios: the baseline of Zhang, Wan, Sutton and Whiteson 2021.

        rate += lr (tau r - rate)

    It needs gamma = 1. Unlike `GradientDICE`'s, its weights start at 0.
    """

    error_name = DiffSGQ.error_name

    class Settings(GradientDICE.Settings):
        lr: NonNegative = 2**-6

    def start(self) -> None:
        super().start()
        if self.gamma < 1:
            raise SettingError(f"DiffDICE estimates a reward rate, so its MDP needs gamma=1, not {self.gamma:g}.")
        self.w, self.k, self.rate = 0 * self.w, 0 * self.k, self.batched(0)

    def update(self, t: Transition) -> None:
        self.rate += self.settings.lr * (dot(self.y(t.state, t.action), self.w) * t.reward - self.rate)
        super().update(t)

    def estimate(self) -> Array:
        return self.rate

    def truth(self) -> float:
        return exact.reward_rate(self.task.mdp, self.task.target)

    def error(self, gap: Array) -> Array:
        return abs(gap)
