"""Off-policy TD(0), which can diverge; and TD and Q-learning with a target network, two projections and a ridge.

Zhang, Yao and Whiteson, "Breaking the Deadly Triad with a Target Network", ICML 2021.
"""

from types import SimpleNamespace

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import NonNegative, Positive, Share
from canter.envs.finite import FiniteMDP
from canter.linear import exact
from canter.linear.learners.base import Ball, Control, Learner, dot
from canter.linear.task import Transition


class TD(Learner):
    """Off-policy TD(0), which estimates the target policy's values as `x.w`. It can diverge.

    w += lr interest(s) rho (r + gamma x'.w - x.w) x
    """

    def start(self) -> None:
        self.w = self.batched(self.task.weights)

    def update(self, t: Transition) -> None:
        x = self.x(t.state)
        delta = t.reward + dot(t.discount * self.x(t.next_state) - x, self.w)
        self.w += self.settings.lr * self.emphasis(t) * t.rho * delta * x

    def emphasis(self, t: Transition) -> Array:
        """[B]: the weight of this step's update."""
        return self.task.interest[t.state]

    def estimate(self) -> Array:
        return self.task.features @ self.w

    def truth(self) -> Array:
        return exact.values(self.task.mdp, self.task.target)


class TargetSettings(Learner.Settings):
    tau: Share = 0.01  # Share of the weights mixed into the target at each step.
    ridge: NonNegative = 0.01
    inner_radius: Positive | None = None  # The weights are projected onto this ball before they are mixed in.
    outer_radius: Positive | None = None  # The target is then projected onto this ball.

    def __post_init__(self) -> None:
        if self.outer_radius is not None and self.outer_radius <= (self.inner_radius or 0):
            raise SettingError(f"outer_radius={self.outer_radius} must be above inner_radius={self.inner_radius}.")


class TargetUpdate:
    """Gives the target's next value: a step of `tau` towards the weights, between the two projections."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self._tau, self._inner, self._outer = settings.tau, Ball(settings.inner_radius), Ball(settings.outer_radius)

    def __call__(self, target: Array, w: Array) -> Array:
        return self._outer.project(target + self._tau * (self._inner.project(w) - target))


class TargetTD(TD):
    """Off-policy TD(0) with a target network and a ridge (Zhang, Yao and Whiteson 2021).

        w += lr (interest(s) rho (r + gamma x'.w_target - x.w) x - ridge w), and then
        w_target = project_outer(w_target + tau (project_inner(w) - w_target))

    With `tau=1` and `ridge=0` it is plain TD. The projections are off until their radii are given. DeepRL has none, and
    penalises `|w|` unsquared, so its curves differ. More ridge is not always more stable: on Baird's task the mean step
    is stable at 0, 0.01 and 0.3, and not at 0.1. `fixed_points.target_radius` tells which.
    """

    class Settings(TargetSettings):
        pass

    def start(self) -> None:
        super().start()
        self.w_target, self.follow = self.w.copy(), TargetUpdate(self.settings)

    def update(self, t: Transition) -> None:
        s, x = self.settings, self.x(t.state)
        delta = t.reward + t.discount * dot(self.x(t.next_state), self.w_target) - dot(x, self.w)
        self.w += s.lr * (self.emphasis(t) * t.rho * delta * x - s.ridge * self.w)
        self.w_target = self.follow(self.w_target, self.w)


class TargetQ(Control):
    """Q-learning with a target network and a ridge (Zhang, Yao and Whiteson 2021).

        w += lr ((r + gamma max y'.w_target - y.w) y - ridge w)

    The target then follows as in `TargetTD`, whose departures from DeepRL apply. With `tau=1` and `ridge=0` it is plain
    Q-learning. Any `behaviour_mix` acts on the target network's values.
    """

    class Settings(TargetSettings, Control.Settings):
        tau: Share = 0.001

    def start(self) -> None:
        super().start()
        self.w_target, self.follow = self.w.copy(), TargetUpdate(self.settings)

    def scores(self, state: Array) -> Array:
        return self.q(state, self.w_target)

    def update(self, t: Transition) -> None:
        s, y = self.settings, self.y(t.state, t.action)
        delta = t.reward + t.discount * self.scores(t.next_state).max(0) - dot(y, self.w)
        self.w += s.lr * (delta * y - s.ridge * self.w)
        self.w_target = self.follow(self.w_target, self.w)


class DiffTargetQ(TargetQ):
    """Differential Q-learning with a target network, for the best reward rate (Zhang, Yao and Whiteson 2021).

        w    += lr ((r - rate_target + max y'.w_target - y.w) y - ridge w)
        rate += lr (r + max y'.w_target - y.w_target - rate)

    The two targets then follow as one vector, as in `TargetTD`. There is no discount, and a termination leads to a
    start.
    """

    error_name = "Error of the reward rate"

    class Settings(TargetQ.Settings):
        tau: Share = 0.01

    def start(self) -> None:
        super().start()
        self.rate, self.rate_target = self.batched([0, 0])

    def update(self, t: Transition) -> None:
        s, y = self.settings, self.y(t.state, t.action)
        backup = t.reward + self.next_value(t.onward_state)
        self.w += s.lr * ((backup - self.rate_target - dot(y, self.w)) * y - s.ridge * self.w)
        self.rate += s.lr * (backup - dot(y, self.w_target) - self.rate)
        target = self.follow(np.vstack([self.rate_target, self.w_target]), np.vstack([self.rate, self.w]))
        self.rate_target, self.w_target = target[0], target[1:]

    def next_value(self, state: Array) -> Array:
        return np.asarray(self.scores(state).max(0))

    def estimate(self) -> Array:
        return np.asarray(self.rate)

    def truth(self) -> float:
        mdp = self.task.mdp.restarting()
        far_sighted = FiniteMDP(mdp.transitions, mdp.rewards, gamma=1 - 1e-7)  # Its best policy has the best rate.
        return exact.reward_rate(mdp, exact.optimal_policy(far_sighted))


class DiffTargetTD(DiffTargetQ):
    """Differential TD with a target network, for the target policy's reward rate (Zhang, Yao and Whiteson 2021).

    It is `DiffTargetQ` with the target policy's expectation in place of the maximum.
    """

    def actions_to_cover(self) -> Array:
        return self.task.target

    def next_value(self, state: Array) -> Array:
        return dot(self.task.target.T[:, state], self.scores(state))

    def truth(self) -> float:
        return exact.reward_rate(self.task.mdp, self.task.target)
