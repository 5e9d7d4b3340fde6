"""Implicit Q-learning (Kostrikov et al. 2022), which never values an action that is not in the data.

It departs from the paper in three ways. Critics read choices one-hot, so it takes any actions. Advantages are divided
by their root mean square, so that one `advantage_weight` serves rewards of any size. And continuous actions are fitted
with heavy tails, since a Gaussian's mean is pulled aside by the overrides and mishaps that real logs have.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import Rate, ReplaySettings
from canter.agents.targets import SoftTargetSettings, Tau, copy_targets, mix_targets
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import NonNegative, Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.cloning import cloning_loss, expectile_loss, robust_cloning_loss
from canter.maths.losses import td_error
from canter.nets.actions import ActionInput
from canter.nets.ensembles import ensemble_mlp
from canter.nets.heads import PolicyNetwork, ValueNetwork, linear_gaussians
from canter.nets.target import Target
from canter.nets.values import Critics

_LARGEST_WEIGHT = 100


class IQL(Agent):
    """Clones the better of the logged actions, for any actions."""

    class Settings(ReplaySettings, SoftTargetSettings, NoiseSettings):
        lr: Rate = Schedule("1e-3:0")
        hidden: tuple[int, ...] = (128, 128)
        tau: Tau = 0.02
        expectile: Annotated[float, Within(0.5, 1)] = 0.8  # From the logged actions' mean value at 0.5 to their best.
        advantage_weight: NonNegative = 1.5  # How much more a better action is cloned. 0 is plain cloning.
        normalize_advantage: bool = True  # Without it, advantage_weight is the paper's beta, per unit of reward.
        degrees_of_freedom: Positive | None = 1.0  # Fit actions with a Student's t of this many. None: a Gaussian.
        least_std: Positive = 0.25  # The smallest deviation of continuous actions. Without an environment: 0.05.

        @classmethod
        def offline_defaults(cls) -> dict[str, Any]:
            return super().offline_defaults() | {"least_std": 0.05}

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.actor, self.critics = self.make_actor(), self.make_critics()
        self.state_value, self.critics_target = ValueNetwork(self.make_body(critic=True)), Target(self.critics)
        self.action_input = ActionInput(spaces)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.settings.lr)
        self.value_optimizer = self.make_optimizer(self.state_value.parameters(), self.settings.lr)

    def make_actor(self) -> PolicyNetwork:
        """obs -> a distribution."""
        body = self.make_body()
        return PolicyNetwork(body, self.make_head(body.features, self.spaces.policy_outputs), self.spaces, log_std=-1.0)

    def make_critics(self) -> nn.Module:
        """(obs, action) -> [K, ...]."""
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.policy_outputs, *settings.hidden, 1]
        return Critics(body, ensemble_mlp(2, widths, settings.activation, settings.layer_norm))

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        return Decision(policy.mode() if greedy else policy.sample(random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.critics_target)
        for _ in range(self.settings.updates_per_round):
            yield self.update(self.sample(experience), experience.random)

    def target(self, batch: Batch) -> PerSample:
        """The reward, plus the discounted value of the successor."""
        next_value: Tensor = self.state_value(batch.next_obs)
        return batch.reward + batch.discount * next_value

    def cloning_weight(self, batch: Batch, advantage: Tensor) -> Tensor:
        if self.settings.normalize_advantage:
            advantage = advantage / (batch.mean(advantage.square()).sqrt() + 1e-8)
        return (self.settings.advantage_weight * advantage).clamp(max=math.log(_LARGEST_WEIGHT)).exp()

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` [K, ...] is the target less each critic's value."""
        return batch.mean(error.square().mean(0))

    def actor_loss(self, batch: Batch) -> Scalar:
        """Cloning, weighted by each action's advantage."""
        policy, degrees = self.actor(batch.obs), self.settings.degrees_of_freedom
        loss = (
            cloning_loss(policy, batch.action)
            if degrees is None
            else robust_cloning_loss(policy, batch.action, degrees)
        )
        return batch.mean(self.cloning_weight(batch, batch.extras["advantage"]) * loss)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """A step of the value, of the critics and of the actor."""
        action = self.action_input(batch.action)
        with torch.no_grad():
            logged_q, target = self.critics_target(batch.obs, action).amin(0), self.target(batch)
        # 1. The value rises toward the better of the logged actions.
        advantage = td_error(self.state_value(batch.obs), logged_q)
        value_loss = batch.mean(expectile_loss(advantage, self.settings.expectile))
        self.value_optimizer.step(value_loss)
        # 2. The critics bootstrap from that value, and so from no action at all.
        error = td_error(self.critics(batch.obs, action), target)  # [K, B]
        critic_loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(critic_loss)
        mix_targets(self.settings, self.critics_target)
        # 3. The actor clones, the more so where an action was better than the value.
        actor_loss = self.actor_loss(batch.with_extras(advantage=advantage.detach()))
        self.actor_optimizer.step(actor_loss)
        self.keep_exploring()
        losses = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        return losses | {"priority": error.abs().mean(0)}

    @torch.no_grad()
    def keep_exploring(self) -> None:
        if (log_std := self.actor.log_std) is not None:
            log_std.copy_(log_std.clamp(min=math.log(self.settings.least_std)))

    def gaussian_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return linear_gaussians(self)

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        value: Tensor = self.state_value(obs)
        return value
