"""What learners of a policy share: they ignore the task's target, and may have a say in the behaviour."""

import numpy as np

from canter.core.arrival import Array
from canter.core.settings import Positive, Share
from canter.linear import exact
from canter.linear.learner import Learner, softmax


class Control(Learner):
    """Estimates the optimal action values as `y.w`."""

    class Settings(Learner.Settings):
        own_share: Share = 0.0  # Of the behaviour that is a softmax of the learner's scores. The rest is the task's.
        own_temperature: Positive = 1.0  # Of that softmax.

    def start(self) -> None:
        self.task.require_coverage(self.wanted_actions(), "a learned policy")
        self.acts = self.settings.own_share.any()
        self.w = self.batched(self.task.pair_weights)

    def wanted_actions(self) -> Array:
        """[S, A]: above 0 where the behaviour must be."""
        return np.ones(self.task.target.shape)

    def scores(self, state: Array) -> Array:
        """[A, B]: how much the learner prefers each action."""
        return self.q(state, self.w)

    def behaviour(self, state: Array) -> Array | None:
        if not self.acts:
            return None
        usual, own = self.task.behaviour.T[:, state], softmax(self.scores(state) / self.settings.own_temperature)
        return np.asarray(usual + self.settings.own_share * (own - usual))

    def estimate(self) -> Array:
        return self.task.pair_features @ self.w

    def truth(self) -> Array | float:
        return exact.action_values(self.task.mdp, exact.optimal_policy(self.task.mdp))
