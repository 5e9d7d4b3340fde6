"""The base classes of the linear learners, and their operations on vectors.

A learner advances B streams at once, one for each run of each variant of its settings. B is the last axis of every
array, so a number is [B], a vector is [F, B], and `lr * delta * x` reads as it does on paper. Each run has its own
generator, so adding one changes no other result. An overflow stays in its own column, and is reported afterwards.

The learners' equations share these conventions:

- x is the features of a state, and y those of a state-action pair. A prime marks the successor, and `x.w` is a dot
  product. gamma is the successor's discount, or 0 on termination. rho is the importance ratio of the action.
- The updates of one step are simultaneous, each using the old values, unless an order is given.
- `ridge` is the penalty `ridge / 2 * |w|^2`. It biases the answer, most in states that are rarely visited.
- The error is the Euclidean distance from the truth over all states or pairs, unless `error_name` says otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from canter.core import settings
from canter.core.arrays import Array
from canter.core.settings import NonNegative, Positive, Share
from canter.linear import exact
from canter.linear.task import BatchRandom, RowSampler, Task, Transition, require_task


def dot(left: Array, right: Array) -> Array:
    """The inner product of each pair of vectors: [F, B], [F, B] -> [B]."""
    product: Array = np.add.reduce(left * right)
    return product


def norm(vector: Array) -> Array:
    """[F, B] -> [B]."""
    return dot(vector, vector) ** 0.5


class Ball:
    """The vectors whose norm is at most `radius` [B], which may be infinite."""

    def __init__(self, radius: Array) -> None:
        self._radius, self._is_bounded = radius, bool(np.isfinite(radius).any())

    def project(self, vector: Array) -> Array:
        """The nearest point [F, B] in the ball."""
        return vector * np.fmin(1.0, self._radius / norm(vector)) if self._is_bounded else vector


def log_softmax(scores: Array) -> Array:
    """[A, B] -> [A, B]."""
    return np.asarray(scores - np.logaddexp.reduce(scores))


def softmax(scores: Array) -> Array:
    """[A, B] -> [A, B]."""
    weights = np.exp(scores - np.maximum.reduce(scores))
    return np.asarray(weights / np.add.reduce(weights))


class Learner(ABC):
    """The base class of linear learners: define `start`, `update`, `estimate` and `truth`.

    `self.settings` has each setting as an array [B]. None, which means no limit, arrives as infinity.
    """

    needs: ClassVar[Literal["a trajectory", "independent draws"] | None] = None
    error_name: ClassVar[str] = "Distance from the truth"

    class Settings(settings.Settings):
        lr: NonNegative = 0.01

    def __init__(self, task: Task, variants: Sequence[Settings], runs: int = 1, seed: int = 0) -> None:
        require_task(task)
        self.task, self.settings = task, SimpleNamespace()
        for name in variants[0].as_dict():
            values = [getattr(variant, name) for variant in variants]
            setattr(self.settings, name, np.repeat([np.inf if value is None else value for value in values], runs))
        self.random = BatchRandom(seed, "learner", runs, len(variants))
        self.streams = np.arange(len(variants) * runs)
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Makes the weights."""

    @abstractmethod
    def update(self, t: Transition) -> None:
        """Learns from one transition of each stream."""

    @abstractmethod
    def estimate(self) -> Array:
        """[..., B]: what has been learned."""

    @abstractmethod
    def truth(self) -> ArrayLike:
        """[...]: what the estimate should be."""

    def error(self, gap: Array) -> Array:
        """[B], from the estimate minus the truth."""
        return norm(gap.reshape(-1, gap.shape[-1]))

    def behaviour(self, state: Array) -> Array | None:
        """[A, B]: the probabilities of the next actions, if the learner chooses them and not the task."""
        return None

    def batched(self, value: ArrayLike) -> Array:
        """[...] -> [..., B]: a copy for each stream."""
        return np.repeat(np.asarray(value, dtype=np.float64)[..., None], len(self.streams), -1)

    def random_pair_weights(self, count: int) -> Array:
        """[count, G, B]: uniform within 1 / sqrt(F) of 0, as PyTorch initialises a linear layer."""
        signed = 2 * self.random.uniform(count, len(self.task.pair_weights)) - 1
        return np.asarray(signed / self.task.features.shape[1] ** 0.5)

    def x(self, state: Array) -> Array:
        """[F, B]: the features of states."""
        return self._x.take(state, -1)

    def y(self, state: Array, action: Array | None = None) -> Array:
        """[G, B]: the features of pairs. Without an action, those of all actions: [G, A, B]."""
        return self._y.take(state, -1) if action is None else self._y[:, action, state]

    def q(self, state: Array, weights: Array) -> Array:
        """[A, B]: each action's features times the weights [G, B]."""
        return dot(self.y(state), weights[:, None])

    def target_action(self, state: Array) -> Array:
        """[B]: a draw from the target policy."""
        return self._target.draw(self.random, state) % self.task.mdp.actions

    @cached_property
    def _x(self) -> Array:
        return self.task.features.T.copy()

    @cached_property
    def _y(self) -> Array:
        return self.task.pair_features.T.copy()

    @cached_property
    def _target(self) -> RowSampler:
        return RowSampler(self.task.target)


class Control(Learner):
    """The base class of learners that estimate the optimal action values as `y.w`.

    They ignore the task's target policy. With `behaviour_mix`, they choose that share of the behaviour's actions.
    """

    class Settings(Learner.Settings):
        behaviour_mix: Share = 0.0  # The share of the behaviour that is a softmax of `scores`. The rest is the task's.
        behaviour_temperature: Positive = 1.0  # The temperature of that softmax.

    def start(self) -> None:
        self.task.require_coverage(self.actions_to_cover(), "a learned policy")
        self.steers_behaviour = self.settings.behaviour_mix.any()
        self.w = self.batched(self.task.pair_weights)

    def actions_to_cover(self) -> Array:
        """[S, A]: positive for each action that the behaviour policy must be able to take."""
        return np.ones(self.task.target.shape)

    def scores(self, state: Array) -> Array:
        """[A, B]: how much the learner prefers each action."""
        return self.q(state, self.w)

    def behaviour(self, state: Array) -> Array | None:
        if not self.steers_behaviour:
            return None
        fixed = self.task.behaviour.T[:, state]
        learned = softmax(self.scores(state) / self.settings.behaviour_temperature)
        return np.asarray(fixed + self.settings.behaviour_mix * (learned - fixed))

    def estimate(self) -> Array:
        return self.task.pair_features @ self.w

    def truth(self) -> Array | float:
        return exact.action_values(self.task.mdp, exact.optimal_policy(self.task.mdp))
