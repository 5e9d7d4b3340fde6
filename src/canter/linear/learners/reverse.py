"""Reverse TD: what was collected on the way to a state.

Zhang, Veeriah and Whiteson, "Learning Retrospective Knowledge with Reverse Reinforcement Learning", NeurIPS 2020.

The reverse return is G' = r + gamma(s) G, from 0 at an episode's start. The discount is that of the state left, and the
prediction updated is that of the state entered. Off-policy, updates are weighted by `state_ratio` [S], the ratio of the
two policies' state distributions. It is solved from the MDP and not learned; a subclass may put an estimate there.
"""

from collections.abc import Iterable

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import Count, NonNegative, Positive, Settings, Share
from canter.linear import exact
from canter.linear.learners.base import Learner, dot
from canter.linear.task import Transition


class AnomalyScore(Settings):
    """The predicted probability of a reverse return further than `width` from the observed one.

    With `width` and `sigma` at 1, it is never below 0.317.
    """

    width: Positive
    sigma: Positive  # Each quantile counts as a normal distribution of this deviation.

    def __call__(self, gap: Array) -> Array:
        """[N, ...] -> [...], from the reverse return minus each quantile."""
        from scipy.special import ndtr

        return np.asarray(1 - (ndtr((gap + self.width) / self.sigma) - ndtr((gap - self.width) / self.sigma)).mean(0))


class Reverse(Learner):
    """The base class of the scalar and the distributional form."""

    def start(self) -> None:
        self.state_ratio = exact.ratio(exact.stationary(self.task.mdp, self.task.target), self.task.distribution)

    def extend(self, t: Transition, collected: Array) -> Array:
        """What has been collected after this step, given what had been before it. A new episode starts from 0."""
        return np.asarray((t.reward + self.task.mdp.gamma[t.state] * collected) * ~t.terminated)

    def truth(self) -> Array:
        return exact.reverse_values(self.task.mdp, self.task.target)


class ReverseTD(Reverse):
    """Estimates the mean reverse return as `x.w` (Zhang, Veeriah and Whiteson 2020).

        target = r + gamma(s) ((1 - td_lambda) x.w + td_lambda G), where G is the reverse return so far
        w += lr rho state_ratio(s) (target - x'.w) x'

    The discount is that of the state left. `state_ratio` is exact, from the MDP. `td_lambda` above 0 is only for a
    trajectory of the target policy itself.
    """

    class Settings(Reverse.Settings):
        lr: NonNegative = 0.005
        td_lambda: Share = 0.0  # The share of the true reverse return in the target. The rest is the prediction.

    def start(self) -> None:
        super().start()
        task = self.task
        if self.settings.td_lambda.any() and not (task.is_trajectory and np.allclose(task.target, task.behaviour)):
            raise SettingError("td_lambda above 0 needs a trajectory of the target policy itself. Set td_lambda=0.")
        self.w, self.collected = self.batched(task.weights), self.batched(0)

    def update(self, t: Transition) -> None:
        s, before, next_x = self.settings, dot(self.x(t.state), self.w), self.x(t.onward_state)
        target = self.extend(t, before + s.td_lambda * (self.collected - before))
        self.w += s.lr * t.rho * self.state_ratio[t.state] * (target - dot(next_x, self.w)) * next_x
        self.collected = self.extend(t, self.collected)

    def estimate(self) -> Array:
        return self.task.features @ self.w


class QuantileReverseTD(Reverse):
    """Estimates N quantiles of the reverse return, with weights [F, N, B] (Zhang, Veeriah and Whiteson 2020).

    It descends the quantile Huber loss between r + gamma(s) q_j(s) and q_i(s'), averaged over all i and j, and weighted
    as in `ReverseTD`. That loss is quadratic within one unit of reward, so the quantiles do not settle at the truth. On
    `microdrone(target=0.1)` the error of the mean update is least after about 60,000 steps, and then rises to 0.36.
    """

    class Settings(Reverse.Settings):
        lr: NonNegative = 0.1
        quantiles: Count = 20

    def start(self) -> None:
        super().start()
        if np.ptp(self.settings.quantiles):
            raise SettingError("quantiles sets the shape of the weights, so it cannot be swept: give one number.")
        count = self.settings.quantiles[0]
        self.fractions = (np.arange(count)[:, None] + 0.5) / count
        self.w = self.batched(np.tile(self.task.weights[:, None], count))

    def quantiles(self, state: Array) -> Array:
        """[N, B]."""
        return dot(self.x(state)[:, None], self.w)

    def update(self, t: Transition) -> None:
        gap = self.extend(t, self.quantiles(t.state))[:, None] - self.quantiles(t.onward_state)  # [N targets, N, B]
        gradient = (abs(self.fractions - (gap < 0)) * gap.clip(-1, 1)).sum(0) / len(gap) ** 2
        self.w += self.settings.lr * t.rho * self.state_ratio[t.state] * gradient * self.x(t.onward_state)[:, None]

    def estimate(self) -> Array:
        return np.asarray(self.task.features @ self.w.mean(1))

    def anomaly_scores(self, transitions: Iterable[Transition], width: float = 1.0, sigma: float = 1.0) -> Array:
        """[T, B]: after each step of a trajectory, the chance of a reverse return more than `width` from the real one.

        Each quantile counts as a normal distribution of deviation `sigma`.
        """
        score, scores, collected = AnomalyScore(width=width, sigma=sigma), [], self.batched(0)
        for t in transitions if isinstance(transitions, Iterable) else [transitions]:
            if not isinstance(t, Transition):
                raise SettingError(f"Anomalies are scored on linear.transitions(task, steps=...), not on {t!r:.80}.")
            if len(t.state) not in (1, len(collected)):
                raise SettingError(f"These transitions have {len(t.state)} runs: give 1, or {len(collected)}.")
            collected = self.extend(t, collected)
            scores.append(score(collected - self.quantiles(t.onward_state)))
        return np.array(scores)
