"""Deep Q-learning (Mnih et al. 2015).

Double Q-learning (van Hasselt et al. 2016), dueling heads, noisy layers, n-step returns and priorities are
settings. The last two are the replay's work, and reach this file only as a batch's discount and weight.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from canter.agents.settings import Rate, ReplaySettings
from canter.agents.value.base import QAgent
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import double_q_value, huber, select, td_error
from canter.nets.layers import Linear
from canter.nets.noisy import NoisyLinear, perturbed
from canter.nets.target import Target


class DQN(QAgent):
    """Deep Q-learning from replay, for discrete actions."""

    class Settings(QAgent.Settings, ReplaySettings):
        lr: Rate = Schedule("1e-3:1e-4")
        batch_size: int = 128
        hidden: tuple[int, ...] = (128, 128)
        max_grad_norm: Positive | None = 10.0
        update_every_steps: int = 4
        target_every_steps: Count = 500  # Steps between two copies of the network into the target.
        double: bool = True  # The network chooses the next action, and the target scores it.
        noisy: bool = False  # Explore by learned noise in the weights, instead of by epsilon.
        loss: Literal["huber", "squared"] = "huber"  # What is made of the error.

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | ({"epsilon": "noisy layers explore without it"} if self.noisy else {})

    settings: Settings

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.q_target = Target(self.q)

    @property
    def linear(self) -> Linear:
        return NoisyLinear if self.settings.noisy else nn.Linear

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        if greedy or not self.settings.noisy:
            return super().act(obs, random, greedy)
        with perturbed(self.q, random):
            return Decision(self.q(obs).argmax(-1))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        if experience.crossed(self.settings.target_every_steps):
            self.q_target.follow()
        for _ in range(self.settings.updates_per_round):
            yield self.update(self.sample(experience), experience.random)

    def target(self, batch: Batch) -> Tensor:
        """The reward, plus the discounted value of the best next action."""
        next_q = self.q_target(batch.next_obs)
        next_value = double_q_value(self.q(batch.next_obs), next_q) if self.settings.double else next_q.amax(-1)
        return batch.reward + batch.discount * next_value

    def critic_loss(self, batch: Batch, random: Random) -> tuple[Tensor, Tensor]:
        """Each sample's loss, and the size of its error, which becomes its priority."""
        with torch.no_grad():
            target = self.target(batch)
        error = td_error(select(self.q(batch.obs), batch.action), target)
        return huber(error) if self.settings.loss == "huber" else error.square() / 2, error.abs()

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        with perturbed(self, random):
            losses, priority = self.critic_loss(batch, random)
        loss = batch.mean(losses)
        self.optimizer.step(loss)
        return {"critic_loss": loss, "priority": priority}
