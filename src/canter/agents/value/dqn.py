"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) as a setting."""

from collections.abc import Iterator
from typing import Annotated, Literal

from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.settings import Rate, ReplaySettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import double_q_value, huber, select, td_error
from canter.maths.masks import epsilon_greedy
from canter.nets.heads import QNetwork
from canter.nets.target import Target


class DQN(Agent):
    """Deep Q-learning from replay, for discrete actions."""

    takes = "discrete"

    class Settings(ReplaySettings):
        lr: Rate = Schedule("1e-3:1e-4")
        batch_size: int = 128
        hidden: tuple[int, ...] = (128, 128)
        max_grad_norm: Positive | None = 10.0
        update_every_steps: int = 4
        epsilon: Annotated[Schedule, Within(0, 1)] = Schedule("1:0.05@20%")  # The share of random actions.
        target_every_steps: Count = 500  # Steps between two copies of the network into the target.
        double: bool = True  # The network chooses the next action, and the target scores it.
        loss: Literal["huber", "squared"] = "huber"  # What is made of the error.

    settings: Settings

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        body = self.make_body()
        self.q = QNetwork(body, self.make_head(body.features, spaces.combinations), spaces)
        self.q_target = Target(self.q)
        self.optimizer = self.make_optimizer(self.q.parameters())

    def make_head(self, features: int, actions: int) -> nn.Module:
        """[..., features] -> [..., actions]."""
        return nn.Linear(features, actions)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        q = self.q(obs)
        return Decision(q.argmax(-1) if greedy else epsilon_greedy(q, self.settings.epsilon, random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        if experience.crossed(self.settings.target_every_steps):
            self.q_target.follow()
        for _ in range(self.settings.updates_per_round):
            yield self.update(experience.replay.sample(self.settings.batch_size), experience.random)

    def target(self, batch: Batch) -> Tensor:
        """The reward, plus the discounted value of the best next action."""
        next_q = self.q_target(batch.next_obs)
        next_value = double_q_value(self.q(batch.next_obs), next_q) if self.settings.double else next_q.amax(-1)
        return batch.reward + batch.discount * next_value

    def critic_loss(self, error: Tensor) -> Tensor:
        return huber(error) if self.settings.loss == "huber" else error.square() / 2

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        q = select(self.q(batch.obs), batch.action)
        loss = batch.mean(self.critic_loss(td_error(q, self.target(batch))))
        self.optimizer.step(loss)
        return {"critic_loss": loss, "q": batch.mean(q)}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return {"q": self.q(obs)}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.q(obs)
        return q.amax(-1)
