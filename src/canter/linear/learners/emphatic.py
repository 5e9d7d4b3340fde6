"""Emphatic methods, which weigh each update by the follow-on trace, or by a learned estimate of its mean.

Zhang and Whiteson, "Truncated Emphatic Temporal Difference Methods for Prediction and Control", JMLR 2022.

Zhang, Liu, Yao and Whiteson, "Provably Convergent Two-Timescale Off-Policy Actor-Critic with Function Approximation",
ICML 2020.

All need one unbroken trajectory. A termination clears the trace, which DeepRL carries into the next episode.
"""

from collections import deque
from typing import Annotated

import numpy as np

from canter.core import settings
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import NonNegative, Positive, Share, Within
from canter.linear import exact
from canter.linear.learners.base import Ball, Control, Learner, dot, softmax
from canter.linear.learners.td import TD
from canter.linear.task import Transition

Window = Annotated[int, Within(0, 1000)] | None


class FollowOnTrace:
    """The follow-on trace F = interest + factor * F, started `window` [B] steps ago.

    A trace of n steps is one step added to the last trace of n - 1. Keeping all lengths needs no division, which a
    ratio of 0 would spoil.
    """

    def __init__(self, window: Array) -> None:
        self.longest = int(window[np.isfinite(window)].max(initial=0))
        whole = self.longest + 1  # The row of the trace that is never cut.
        self._traces = np.zeros((whole + 1, len(window)))
        self._shorter = np.array([0, *range(self.longest), whole])  # For each row, the row that it extends.
        # For each stream, where its own window's trace lies in the flattened rows.
        self._wanted = np.minimum(window, whole).astype(np.intp) * len(window) + np.arange(len(window))

    def add(self, factor: Array, interest: Array) -> Array:
        self._traces = interest + factor * self._traces.take(self._shorter, 0)
        self._traces[0] = interest
        return self._traces.take(self._wanted)


class EmphaticTD(TD):
    """Truncated emphatic TD for state values (Zhang and Whiteson 2022).

        F = interest(s) + gamma rho_previous F_previous, begun `window` steps ago
        w += lr F rho (r + gamma x'.w - x.w) x

    A window of 0 is off-policy TD, and None is full emphatic TD. A termination clears the trace.
    """

    needs = "a trajectory"

    class Settings(TD.Settings):
        lr: NonNegative = 0.1 * 2**-8
        window: Window = 4  # How many ratios the trace keeps.
        trace_gamma: Share = 1.0  # Replaces the discount inside the trace, where it is lower: ETD(0, beta).

    def start(self) -> None:
        super().start()
        self.trace, self.factor = FollowOnTrace(self.settings.window), self.batched(0)

    def emphasis(self, t: Transition) -> Array:
        trace = self.trace.add(self.factor, self.task.interest[t.state])
        self.factor = np.minimum(t.discount, self.settings.trace_gamma) * t.rho
        return trace


class EmphaticSarsa(Control):
    """Truncated emphatic expected SARSA, whose target policy is a softmax of `y.w` (Zhang and Whiteson 2022).

        F = interest(s) + gamma rho F_previous, begun `window` steps ago
        w += lr F (r + gamma E[y'.w] - y.w) y

    Unlike `EmphaticTD`'s, the trace includes the present step's ratio, except at an episode's first step. By default,
    as in DeepRL, each ratio stays as it was first computed and the weights are not projected. The form that the paper
    analyses has `recompute=True` and a `radius`.
    """

    needs = "a trajectory"

    class Settings(Control.Settings):
        lr: NonNegative = 0.025
        window: Window = 4  # How many ratios the trace keeps.
        trace_gamma: Share = 1.0  # Replaces the discount inside the trace, where it is lower.
        temperature: Positive = 0.01  # The temperature of the target policy's softmax.
        recompute: bool = False  # Take the window's ratios from the present weights, not from those of their time.
        radius: Positive | None = None  # The weights are projected onto a ball of this radius.

        def __post_init__(self) -> None:
            if self.recompute and self.window is None:
                raise SettingError("recompute=True would go through all past steps at each step: set a window.")

    def start(self) -> None:
        super().start()
        self.trace, self.discount = FollowOnTrace(self.settings.window), self.batched(0)
        self.recent: deque[tuple[Transition, Array]] = deque(maxlen=self.trace.longest + 1)
        self.recomputes, self.ball = self.settings.recompute.any(), Ball(self.settings.radius)

    def update(self, t: Transition) -> None:
        s, y, next_q = self.settings, self.y(t.state, t.action), self.q(t.next_state, self.w)
        delta = t.reward + t.discount * dot(softmax(next_q / s.temperature), next_q) - dot(y, self.w)
        self.w = self.ball.project(self.w + s.lr * self.emphasis(t) * delta * y)

    def emphasis(self, t: Transition) -> Array:
        trace = self.trace.add(self.discount * self.ratio(t), self.task.interest[t.state])
        if self.recomputes:
            self.recent.append((t, self.discount))
            fresh_trace = FollowOnTrace(self.settings.window)
            for past, discount in self.recent:
                recomputed = fresh_trace.add(
                    discount * self.ratio(past, current_behaviour=True), self.task.interest[past.state]
                )
            trace = np.where(self.settings.recompute, recomputed, trace)
        self.discount = np.minimum(t.discount, self.settings.trace_gamma)  # 0 clears the window for a new episode.
        return trace

    def ratio(self, t: Transition, current_behaviour: bool = False) -> Array:
        """[B]: the present target policy over the behaviour, either the one that took the action or the current one."""
        behaviour = self.behaviour(t.state) if current_behaviour else None
        prob = t.behaviour_prob if behaviour is None else behaviour[t.action, self.streams]
        return np.asarray(softmax(self.scores(t.state) / self.settings.temperature)[t.action, self.streams] / prob)


class Emphasis:
    """GEM's weights and update, as a part of any learner with the settings `ridge` and `emphasis_init_std`."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        # `x.w` estimates the emphasis, and `x.k` its mean TD error.
        self.w, self.k = learner.settings.emphasis_init_std * learner.random.normal(2, len(learner.task.weights))

    def at(self, state: Array) -> Array:
        return dot(self.learner.x(state), self.w)

    def update(self, t: Transition, rho: Array, lr: Array) -> None:
        next_x = self.learner.x(t.onward_state)
        x_diff = next_x - t.discount * rho * self.learner.x(t.state)
        delta, mean_delta = self.learner.task.interest[t.onward_state] - dot(x_diff, self.w), dot(next_x, self.k)
        self.k += lr * (delta - mean_delta) * next_x
        self.w += lr * (mean_delta * x_diff - self.learner.settings.ridge * self.w)


class EmphasisSettings(Learner.Settings):
    ridge: NonNegative = 0.0  # Even 1e-4 halves the emphasis on Baird's counterexample.
    emphasis_init_std: NonNegative = 1.0  # The standard deviation of the emphasis's initial weights.


class FollowOn(Learner):
    """Estimates each state's emphasis as the follow-on trace at its latest visit. It has no step size.

        F = interest(s) + gamma rho_previous F_previous

    It is the baseline for `GEM` in Zhang, Liu, Yao and Whiteson 2020. The error is the mean absolute error over the
    data.
    """

    needs = "a trajectory"
    error_name = "Mean error of the emphasis"

    class Settings(settings.Settings):
        pass

    def start(self) -> None:
        self.latest, self.carried = self.batched(self.task.interest), self.batched(0)

    def update(self, t: Transition) -> None:
        trace = self.latest[t.state, self.streams] = self.task.interest[t.state] + self.carried
        self.carried = t.discount * t.rho * trace

    def estimate(self) -> Array:
        return self.latest

    def truth(self) -> Array:
        return exact.emphasis(self.task.mdp, self.task.target, self.task.distribution, self.task.interest)

    def error(self, gap: Array) -> Array:
        return np.asarray(self.task.distribution @ abs(gap))


class GEM(FollowOn):
    """Gradient emphasis learning, which estimates the emphasis as `x.w` (Zhang, Liu, Yao and Whiteson 2020).

        h = x'.k, which learns the mean of interest(s') + gamma rho x.w - x'.w
        w += lr (h (x' - gamma rho x) - ridge w)

    It is gradient TD run backwards in time: the successor's estimate moves. After a termination x' is the new start's.
    The error is the mean absolute error over the data.
    """

    class Settings(EmphasisSettings):
        lr: NonNegative = 0.0125

    def start(self) -> None:
        self.gem = Emphasis(self)

    def update(self, t: Transition) -> None:
        self.gem.update(t, t.rho, self.settings.lr)

    def estimate(self) -> Array:
        return np.asarray(self.task.features @ self.gem.w)


class GEMETD(TD):
    """Emphatic TD with GEM's estimate in place of the follow-on trace (Zhang, Liu, Yao and Whiteson 2020).

        GEM takes a step of `emphasis_lr`, and then
        w += lr emphasis(s) rho (r + gamma x'.w - x.w) x

    `ridge` applies to GEM's weights alone.
    """

    needs = "a trajectory"

    class Settings(EmphasisSettings):
        lr: NonNegative = 0.1 * 2**-8
        emphasis_lr: NonNegative = 0.025

    def start(self) -> None:
        super().start()
        self.gem = Emphasis(self)

    def emphasis(self, t: Transition) -> Array:
        self.gem.update(t, t.rho, self.settings.emphasis_lr)
        return self.gem.at(t.state)
