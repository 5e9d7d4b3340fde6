"""Off-policy actor-critics. The critic is `y.w`, and the policy a softmax of `y.theta`; both are tables by default."""

import numpy as np

from canter.core.arrival import Array
from canter.core.settings import NonNegative, Positive, Share
from canter.linear import exact
from canter.linear.control import Control
from canter.linear.gem import Emphasis, EmphasisSettings
from canter.linear.learner import dot, log_softmax, norm, softmax
from canter.linear.sampling import Lottery, Transition


class ActorCritic(Control):
    """Its estimate is its policy [S, A], and its error the exact return that this policy falls short by."""

    error_name = "Return below the optimum"

    def start(self) -> None:
        super().start()
        self.theta = np.zeros_like(self.w)
        self.optimal_policy = exact.optimal_policy(self.task.mdp)

    def scores(self, state: Array) -> Array:
        return self.q(state, self.theta)

    def improve(self, state: Array, step: Array) -> None:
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
        returns = [exact.discounted_return(mdp, each) if np.isfinite(each).all() else -np.inf for each in policies]
        return np.subtract(exact.discounted_return(mdp, self.optimal_policy), returns)


class OffPACKL(ActorCritic):
    """Corrects for actions and not for states, with a fading pull towards the uniform policy.

    Zhang, Tachet des Combes and Laroche 2022. Each of `lr`, `actor_lr` and `regularization` is divided by
    `step + offset_steps` to the power of its decay.
    """

    class Settings(ActorCritic.Settings):
        lr: NonNegative = 101.0
        lr_decay: NonNegative = 0.501
        actor_lr: NonNegative = 100.0
        actor_lr_decay: NonNegative = 0.751
        regularization: NonNegative = 0.025
        regularization_decay: NonNegative = 1 / 16
        offset_steps: NonNegative = 1e5
        own_share: Share = 0.9
        own_temperature: Positive = 10.0

    def start(self) -> None:
        super().start()
        mdp, self.step = self.task.mdp, 0
        noise, self.theta = (2 * self.random.uniform(2, len(self.w)) - 1) / self.task.features.shape[1] ** 0.5
        self.w += noise
        self.horizon = 1 / max(1 - mdp.gamma.max(), 1e-12)
        self.limit = abs(mdp.rewards).max() * self.horizon  # No value is larger.

    def update(self, t: Transition) -> None:
        s, y, self.step = self.settings, self.y(t.state, t.action), self.step + 1
        time = self.step + s.offset_steps
        weight = s.regularization / time**s.regularization_decay
        delta = t.reward + t.discount * self.value(t.next_state, weight) - dot(y, self.w)
        self.improve(t.state, s.actor_lr / time**s.actor_lr_decay * self.direction(t, weight))
        self.w += s.lr / time**s.lr_decay * delta * y

    def value(self, state: Array, weight: Array) -> Array:
        return dot(softmax(self.scores(state)), self.q(state, self.w))

    def direction(self, t: Transition, weight: Array) -> Array:
        """[A, B], in the logits. The second term descends KL(uniform || policy), which is not an entropy bonus."""
        policy, q = softmax(self.scores(t.state)), dot(self.y(t.state, t.action), self.w).clip(-self.limit, self.limit)
        rho = policy[t.action, self.streams] / t.chance
        return np.asarray(rho * q * self.score_function(t.action, policy) + weight * (1 / len(policy) - policy))


class ExpectedSAC(OffPACKL):
    """The same paper's soft actor-critic: an entropy bonus, and an actor that sums over all actions."""

    def start(self) -> None:
        super().start()
        self.limit += self.settings.regularization * np.log(self.task.mdp.actions) * self.horizon

    def value(self, state: Array, weight: Array) -> Array:
        log_policy = log_softmax(self.scores(state))
        return dot(np.exp(log_policy), self.q(state, self.w) - weight * log_policy)

    def direction(self, t: Transition, weight: Array) -> Array:
        log_policy = log_softmax(self.scores(t.state))
        policy, soft_q = (
            np.exp(log_policy),
            (self.q(t.state, self.w) - weight * log_policy).clip(-self.limit, self.limit),
        )
        return np.asarray(policy * (soft_q - dot(policy, soft_q)))


class COFPAC(ActorCritic):
    """The off-policy policy gradient, with GEM's emphasis and a gradient-TD critic (Zhang et al. 2020)."""

    needs = "a trajectory"

    class Settings(EmphasisSettings, ActorCritic.Settings):
        lr: NonNegative = 0.05
        actor_lr: NonNegative = 1e-3
        ridge: NonNegative = 1e-6
        spread: NonNegative = 0.0
        radius: Positive | None = None  # The actor slows down while either critic's weights are longer than this.

    def start(self) -> None:
        super().start()
        self.gem, self.k, self.actions = Emphasis(self), np.zeros_like(self.w), Lottery(self.task.behaviour)

    def update(self, t: Transition) -> None:
        s, y, policy = self.settings, self.y(t.state, t.action), softmax(self.scores(t.state))
        rho = policy[t.action, self.streams] / t.chance
        drop = y - t.discount * self.next_features(t.next_state)
        delta, guess = t.reward - dot(drop, self.w), dot(y, self.k)
        push = self.damping(self.gem.w) * self.damping(self.w) * rho * self.gem.at(t.state) * dot(y, self.w)
        self.improve(t.state, s.actor_lr * push * self.score_function(t.action, policy))
        self.gem.update(t, rho, s.lr)
        self.k += s.lr * (delta - guess) * y
        self.w += s.lr * (guess * drop - s.ridge * self.w)

    def next_features(self, state: Array) -> Array:
        """rho' y', for an action of the task's behaviour policy."""
        action = self.actions.draw(self.random, state) % self.task.mdp.actions
        rho = softmax(self.scores(state))[action, self.streams] / self.task.behaviour[state, action]
        return np.asarray(rho * self.y(state, action))

    def damping(self, weights: Array) -> Array:
        return np.asarray(np.minimum(1.0, (1 + self.settings.radius) / (1 + norm(weights))))
