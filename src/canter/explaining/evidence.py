"""What the findings, the summary and the curve are made from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.agents.settings import AgentSettings
from canter.core.arrays import Array
from canter.core.limits import by_cost
from canter.evaluation.evaluate import Evaluation
from canter.evaluation.self_play import is_contest
from canter.runs.log_tables import Columns, agent_returns, filled

LEAST_EPISODES = 10


@dataclass(frozen=True, eq=False)
class AgentEvidence:
    """What one group's trained agent and its newest steps show."""

    prefix: str  # Of the names of its metrics.
    reward: Array
    terminated: Array
    reward_divisor: float | None  # None if it learns from other rewards than these.
    mean_value: float
    largest_gain: float  # Of a linear layer.
    greedy_numbers: Array  # [B, D]: continuous actions, whose bounds count as -1 and 1. NaN without bounds.
    has_choices: bool  # Beside those numbers.


@dataclass(frozen=True, eq=False)
class Evidence:
    """A run at its end. What is costly to find is a function, and is called only if a check needs it."""

    settings: dict[str, Any]
    agent_settings: AgentSettings
    step: int
    episodes: Columns
    metrics: Columns
    final: Evaluation | None = None  # Of the final policy.
    random: Evaluation | None = None  # On the same episodes.
    play_sampled: Callable[[], Evaluation] | None = None  # Those again, as in training. It costs an evaluation.
    look_at_agents: Callable[[], list[AgentEvidence]] = list
    since: int = 0  # The step at which a curriculum's current task began.
    is_held_out: bool = False
    against_random: bool = False  # The evaluations were of each seat against random opponents.
    has_reached_return: bool = False
    teacher: Evaluation | None = None  # On the same episodes.
    logged_returns: Array | None = None  # Of the episodes in its data.
    is_offline: bool = False

    @functools.cached_property
    def agents(self) -> list[AgentEvidence]:
        return self.look_at_agents()

    @functools.cached_property
    def is_self_play(self) -> bool:
        """Then the returns of training say nothing."""
        return self.against_random or is_contest(agent_returns(self.episodes))

    @property
    def limits(self) -> dict[str, float]:
        return by_cost(self.settings.get("cost_limit"))

    def uses(self, setting: str) -> bool:
        """Whether the algorithm has this setting, and the others leave it an effect."""
        return setting in self.settings and setting not in self.agent_settings.inapplicable()

    def may_try(self, setting: str, value: Any) -> bool:
        """Whether the algorithm would take this value, and has another."""
        try:
            changed = replace(self.agent_settings, **{setting: value})
        except Exception:  # A subclass may refuse in its own way.
            return False
        return self.settings[setting] != value and setting not in changed.inapplicable()

    def training(self, start: float, stop: float, column: str = "return") -> Array:
        """A column of the episodes that ended between these shares of the current task's steps."""
        if self.is_self_play:
            return np.zeros(0)
        return self.episodes[column][self._within(self.episodes["step"], start, stop)]

    def untrained(self, column: str = "return") -> Array:
        """The first episodes, which stand for random play. Empty if the agent did not begin from scratch."""
        if self.since or any(self.settings.get(name) is not None for name in ("init_from", "teacher", "data")):
            return np.zeros(0)
        # Of copies that start together, the very first to end are the shortest.
        whole, least = self.training(0, 1, column), max(LEAST_EPISODES, 2 * self.settings["num_envs"])
        return whole[: min(max(least, len(self.training(0, 0.02))), len(whole) // 2)]

    def trained(self, column: str = "return") -> Array:
        """The last episodes of training."""
        whole = self.training(0, 1, column)
        return whole[len(whole) - min(max(LEAST_EPISODES, len(self.training(0.9, 1))), len(whole) // 2) :]

    def logged(self, name: str, start: float = 0, stop: float = 1) -> tuple[Array, Array]:
        """The steps and values of a metric, between these shares of the current task's steps."""
        steps, values = filled(self.metrics, name)
        chosen = self._within(steps, start, stop)
        return steps[chosen], values[chosen]

    def _within(self, steps: Array, start: float, stop: float) -> Array:
        shares: Array = (steps - self.since) / max(1, self.step - self.since)
        return (start < shares) & (shares <= stop)
