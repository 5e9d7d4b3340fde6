"""Soft actor-critic (Haarnoja et al. 2018), with a learned temperature."""

import math
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.settings import Rate, ReplaySettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import td_error
from canter.nets.heads import Critics, SquashedPolicyNetwork
from canter.nets.target import Target


class SAC(Agent):
    """Soft actor-critic, for bounded continuous actions."""

    takes = "continuous"

    class Settings(ReplaySettings):
        lr: Rate = Schedule(1e-3)
        hidden: tuple[int, ...] = (128, 128)
        batch_size: int = 128
        tau: Annotated[float, Within(0, 1, open_low=True)] = 0.005  # Share of the critics mixed into their targets.
        alpha: Positive = 0.1  # The temperature at the start: what a unit of entropy is worth.
        learn_alpha: bool = True  # Adjust the temperature to keep the entropy at its target.
        target_entropy: float | None = None  # None: minus the number of dimensions of an action.

        def inapplicable(self) -> dict[str, str]:
            idle = () if self.learn_alpha else ("target_entropy",)
            return super().inapplicable() | dict.fromkeys(idle, "the temperature is fixed; set learn_alpha=True")

    settings: Settings

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.actor, self.critics = self.make_actor(), self.make_critics()
        self.critics_target = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        self.target_entropy = -spaces.numbers if settings.target_entropy is None else settings.target_entropy
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.settings.lr)
        self.alpha_optimizer = self.make_optimizer([self.log_alpha], self.settings.lr)

    def make_actor(self) -> nn.Module:
        """obs -> a SquashedGaussian."""
        body = self.make_body()
        return SquashedPolicyNetwork(body, self.make_head(body.features, 2 * self.spaces.numbers))

    def make_critics(self) -> nn.Module:
        """(obs, action) -> [K, ...]."""
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        return Critics(body, self.spaces, 2, settings.hidden, settings.activation, settings.layer_norm)

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        return Decision(policy.mode() if greedy else policy.sample(random)[0])

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        for _ in range(self.settings.updates_per_round):
            yield self.update(self.sample(experience), experience.random)

    def target(self, batch: Batch, random: Random) -> Tensor:
        """The soft Bellman target."""
        action, log_prob = self.actor(batch.next_obs).sample(random)
        next_value: Tensor = self.critics_target(batch.next_obs, action).amin(0) - self.alpha * log_prob
        return batch.reward + batch.discount * next_value

    def critic_loss(self, batch: Batch, error: Tensor) -> Tensor:
        return batch.mean(error.square().sum(0) / 2)

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Tensor:
        return batch.mean(self.alpha * log_prob - self.critics(batch.obs, action).amin(0))

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        # 1. Fit the critics to the target.
        with torch.no_grad():
            target = self.target(batch, random)
        error = td_error(self.critics(batch.obs, batch.action), target)  # [K, B]
        critic_loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(critic_loss)
        # 2. Move the actor toward high value and high entropy.
        action, log_prob = self.actor(batch.obs).sample(random)
        actor_loss = self.actor_loss(batch, action, log_prob)
        self.actor_optimizer.step(actor_loss)
        # 3. Cool when entropy is above its target, warm when below; then let the target critics follow.
        entropy = -batch.mean(log_prob).detach() / batch.weight.mean()  # Priorities' weights average less than one.
        if self.settings.learn_alpha:
            self.alpha_optimizer.step(self.log_alpha * (entropy - self.target_entropy))
        self.critics_target.follow(self.settings.tau)
        losses = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        return losses | {"entropy": entropy, "alpha": self.alpha, "priority": error.abs().mean(0)}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.critics(obs, self.actor(obs).mode())
        return q.amin(0)
