"""Off-policy actor-critics. The critic is `y.w`, and the policy a softmax of `y.theta`; both are tables by default.

Zhang, Tachet des Combes and Laroche, "Global Optimality and Finite Sample Analysis of Softmax Off-Policy Actor Critic
under State Distribution Mismatch", JMLR 2022.

Zhang, Liu, Yao and Whiteson, "Provably Convergent Two-Timescale Off-Policy Actor-Critic with Function Approximation",
ICML 2020.
"""

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import NonNegative, Positive, Share
from canter.linear import exact
from canter.linear.learners.base import Control, dot, log_softmax, norm, softmax
from canter.linear.learners.emphatic import Emphasis, EmphasisSettings
from canter.linear.task import RowSampler, Transition


class LinearActorCritic(Control):
    """The estimate is the policy [S, A], and the error is the optimal return minus that policy's exact return.

    A policy that never ends an episode of an undiscounted task has an infinite error.
    """

    error_name = "Return below the optimum"

    def start(self) -> None:
        super().start()
        self.theta = np.zeros_like(self.w)
        self.optimal_policy = exact.optimal_policy(self.task.mdp)

    def scores(self, state: Array) -> Array:
        return self.q(state, self.theta)

    def step_actor(self, state: Array, step: Array) -> None:
        """Moves the actor, given a step [A, B] for the logits of this state."""
        self.theta += np.add.reduce(self.y(state) * step, 1)

    def score_function(self, action: Array, policy: Array) -> Array:
        """[A, B]: the gradient of the action's log-probability in the logits."""
        return np.asarray((np.arange(len(policy))[:, None] == action) - policy)

    def estimate(self) -> Array:
        return softmax((self.task.pair_features @ self.theta).swapaxes(0, 1)).swapaxes(0, 1)

    def truth(self) -> Array:
        return self.optimal_policy

    def error(self, gap: Array) -> Array:
        mdp, policies = self.task.mdp, np.moveaxis(self.estimate(), -1, 0)
        returns = [self._return_of(policy) for policy in policies]
        return np.subtract(exact.discounted_return(mdp, self.optimal_policy), returns)

    def _return_of(self, policy: Array) -> float:
        try:
            return exact.discounted_return(self.task.mdp, policy)
        except SettingError:  # The policy has overflowed or, with no discount, never ends an episode.
            return -np.inf


class OffPACKL(LinearActorCritic):
    """Off-policy actor-critic with a decaying KL regulariser (Zhang, Tachet des Combes and Laroche 2022).

        w     += lr (r + gamma E[y'.w] - y.w) y
        theta += actor_lr (rho clip(y.w) grad log pi(a|s) - regularization grad KL(uniform || pi))

    The state distribution is not corrected, and there is no baseline. `clip` keeps a value within the largest that the
    rewards allow. Each of `lr`, `actor_lr` and `regularization` is divided by `step + offset_steps` to the power of its
    decay. The policy's return is solved exactly, where DeepRL samples episodes. DeepRL's temperature multiplies the
    logits, so its 0.1 is a `behaviour_temperature` of 10.
    """

    class Settings(LinearActorCritic.Settings):
        lr: NonNegative = 101.0
        lr_decay: NonNegative = 0.501
        actor_lr: NonNegative = 100.0
        actor_lr_decay: NonNegative = 0.751
        regularization: NonNegative = 0.025
        regularization_decay: NonNegative = 1 / 16
        offset_steps: NonNegative = 1e5
        behaviour_mix: Share = 0.9
        behaviour_temperature: Positive = 10.0

    def start(self) -> None:
        super().start()
        mdp, self.step = self.task.mdp, 0
        noise, self.theta = self.random_pair_weights(2)
        self.w += noise
        self.horizon = 1 / max(1 - mdp.gamma.max(), 1e-12)
        self.value_limit = abs(mdp.rewards).max() * self.horizon  # No value is larger.

    def update(self, t: Transition) -> None:
        s, y, self.step = self.settings, self.y(t.state, t.action), self.step + 1
        time = self.step + s.offset_steps
        weight = s.regularization / time**s.regularization_decay
        delta = t.reward + t.discount * self.value(t.next_state, weight) - dot(y, self.w)
        self.step_actor(t.state, s.actor_lr / time**s.actor_lr_decay * self.actor_gradient(t, weight))
        self.w += s.lr / time**s.lr_decay * delta * y

    def value(self, state: Array, weight: Array) -> Array:
        """[B]: the state's value under the actor. `weight` is the present strength of the regulariser."""
        return dot(softmax(self.scores(state)), self.q(state, self.w))

    def actor_gradient(self, t: Transition, weight: Array) -> Array:
        """[A, B], in the logits. The second term descends KL(uniform || policy), which is not an entropy bonus."""
        policy = softmax(self.scores(t.state))
        q = dot(self.y(t.state, t.action), self.w).clip(-self.value_limit, self.value_limit)
        rho = policy[t.action, self.streams] / t.behaviour_prob
        return np.asarray(rho * q * self.score_function(t.action, policy) + weight * (1 / len(policy) - policy))


class ExpectedSAC(OffPACKL):
    """Expected soft actor-critic (Zhang, Tachet des Combes and Laroche 2022).

    It is `OffPACKL` with the soft values `y.w - regularization log pi` in the critic's target and in the actor's step,
    and no KL term. The actor sums over all actions, so it needs no importance ratio.
    """

    def start(self) -> None:
        super().start()
        self.value_limit += self.settings.regularization * np.log(self.task.mdp.actions) * self.horizon

    def value(self, state: Array, weight: Array) -> Array:
        log_policy = log_softmax(self.scores(state))
        return dot(np.exp(log_policy), self.q(state, self.w) - weight * log_policy)

    def actor_gradient(self, t: Transition, weight: Array) -> Array:
        log_policy = log_softmax(self.scores(t.state))
        policy = np.exp(log_policy)
        soft_q = (self.q(t.state, self.w) - weight * log_policy).clip(-self.value_limit, self.value_limit)
        return np.asarray(policy * (soft_q - dot(policy, soft_q)))


class COFPAC(LinearActorCritic):
    """The off-policy policy gradient, with GEM's emphasis and a gradient-TD critic (Zhang, Liu, Yao and Whiteson 2020).

        h = y.k, which learns the mean of r + gamma rho' y'.w - y.w, with the next action drawn from the behaviour
        w     += lr (h (y - gamma rho' y') - ridge w)
        theta += actor_lr damping rho emphasis(s) (y.w) grad log pi(a|s)

    GEM shares `lr` and `ridge`. The step sizes are constant, whereas the paper's proof has them decay. DeepRL has no
    linear form of this method to compare with.
    """

    needs = "a trajectory"

    class Settings(EmphasisSettings, LinearActorCritic.Settings):
        lr: NonNegative = 0.05
        actor_lr: NonNegative = 1e-3
        ridge: NonNegative = 1e-6
        emphasis_init_std: NonNegative = 0.0
        radius: Positive | None = None  # The actor slows down while either critic's weights are longer than this.

    def start(self) -> None:
        super().start()
        self.gem, self.actions = Emphasis(self), RowSampler(self.task.behaviour)
        self.k = np.zeros_like(self.w)  # Gradient TD's second weights: `y.k` estimates the mean TD error.

    def update(self, t: Transition) -> None:
        s, y, policy = self.settings, self.y(t.state, t.action), softmax(self.scores(t.state))
        rho = policy[t.action, self.streams] / t.behaviour_prob
        y_diff = y - t.discount * self.next_features(t.next_state)
        delta, mean_delta = t.reward - dot(y_diff, self.w), dot(y, self.k)
        scale = self.damping(self.gem.w) * self.damping(self.w) * rho * self.gem.at(t.state) * dot(y, self.w)
        self.step_actor(t.state, s.actor_lr * scale * self.score_function(t.action, policy))
        self.gem.update(t, rho, s.lr)
        self.k += s.lr * (delta - mean_delta) * y
        self.w += s.lr * (mean_delta * y_diff - s.ridge * self.w)

    def next_features(self, state: Array) -> Array:
        """rho' y', for an action of the task's behaviour policy."""
        action = self.actions.draw(self.random, state) % self.task.mdp.actions
        rho = softmax(self.scores(state))[action, self.streams] / self.task.behaviour[state, action]
        return np.asarray(rho * self.y(state, action))

    def damping(self, weights: Array) -> Array:
        """[B]: 1 while the weights are within the radius, and falling towards 0 beyond it."""
        return np.asarray(np.minimum(1.0, (1 + self.settings.radius) / (1 + norm(weights))))
