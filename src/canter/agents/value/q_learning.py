"""Tabular Q-learning (Watkins 1989)."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from canter.agents.agent import Agent
from canter.agents.overrides import PerSample
from canter.agents.settings import NETWORK_SETTINGS, Rate, WholeRolloutSettings
from canter.agents.value.base import Epsilon
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.spaces import Spaces
from canter.experience.experience import Experience, Needs
from canter.maths.losses import select, td_error
from canter.maths.masks import epsilon_greedy
from canter.nets.values import QTable


class QLearning(Agent):
    """Q-learning with a table, for discrete observations and actions."""

    sees, takes = "discrete", "discrete"

    class Settings(WholeRolloutSettings):
        rollout_steps: int = 1
        lr: Rate = Schedule(0.1)
        normalize_obs: bool = False
        normalize_reward: bool = False
        epsilon: Epsilon = Schedule("1:0.01@50% exp")  # The share of random actions.
        initial_q: float = 0.0  # What the table starts with. A high value makes every action get tried.

        def inapplicable(self) -> dict[str, str]:
            reasons = super().inapplicable() | dict.fromkeys(NETWORK_SETTINGS, "a table is not a network; use dqn")
            return reasons | {"memory": "a table has no recurrent state; use frame_stack, or dqn"}

        def needs(self) -> Needs:
            return replace(super().needs(), any_actions=True)

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.q = QTable(spaces, settings.frame_stack, settings.initial_q)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        q = self.q(obs)
        return Decision(q.argmax(-1) if greedy else epsilon_greedy(q, self.settings.epsilon, random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        yield self.update(experience.rollout.batch, experience.random)

    def target(self, batch: Batch) -> PerSample:
        """The reward, plus the discounted value of the best next action."""
        next_value: Tensor = self.q(batch.next_obs).amax(-1)
        return batch.reward + batch.discount * next_value

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """Moves the table's entries toward the target."""
        error = td_error(select(self.q(batch.obs), batch.action), self.target(batch))
        self.q.add(batch.obs, batch.action, self.settings.lr * error)
        return {"error": batch.mean(error.abs())}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return {"q": self.q(obs)}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.q(obs)
        return q.amax(-1)
