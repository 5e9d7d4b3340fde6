"""What the value-based agents share: a Q-network, and epsilon-greedy acting on it."""

from dataclasses import replace
from typing import Annotated

from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.settings import AgentSettings
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Within
from canter.core.spaces import Spaces
from canter.experience.experience import Needs
from canter.maths.losses import select, td_error
from canter.maths.masks import epsilon_greedy
from canter.nets.layers import Linear
from canter.nets.values import Dueling, QNetwork

Epsilon = Annotated[Schedule, Within(0, 1)]


class QAgent(Agent):
    takes = "discrete"

    class Settings(AgentSettings):
        epsilon: Epsilon = Schedule("1:0.05@20%")  # The share of random actions.
        dueling: bool = False  # Learn the observation's value and each action's advantage apart.

        def needs(self) -> Needs:
            return replace(super().needs(), any_actions=True)

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.q = self.make_network()
        self.optimizer = self.make_optimizer(self.q.parameters(), self.settings.lr)

    @property
    def linear(self) -> Linear:
        """What builds the fully connected layers."""
        return nn.Linear

    def make_network(self) -> nn.Module:
        """obs -> [..., A], with illegal actions masked."""
        body = self.make_body(linear=self.linear)
        return QNetwork(body, self.make_head(body.features, self.spaces.scores), self.spaces)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """[..., features] -> [..., outputs]: a value for each action, or as many values for each, side by side."""
        if not self.settings.dueling or self.spaces.points_to:  # A pointer's scores are always of that form.
            return self.linear(features, outputs)
        return Dueling(features, self.spaces.scores, outputs // self.spaces.scores, self.linear)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        q = self.q(obs)
        return Decision(q.argmax(-1) if greedy else epsilon_greedy(q, self.settings.epsilon, random))

    def fit(self, batch: Batch, target: Tensor) -> Metrics:
        """One step down half the squared error of the chosen actions' values."""
        loss = batch.mean(td_error(select(self.q(batch.obs), batch.action), target).square() / 2)
        self.optimizer.step(loss)
        return {"critic_loss": loss}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return {"q": self.q(obs)}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.q(obs)
        return q.amax(-1)
