"""Deep deterministic policy gradients (Lillicrap et al. 2016).

By default, n-step returns and fast targets bring a late reward to the first steps sooner than in the paper. Long
returns favour the actions that were taken, so they shorten as the run goes on. SAC's defaults do the same.
"""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import NStep, Rate, ReplaySettings
from canter.agents.targets import SoftTargetSettings, Tau, copy_targets, mix_targets
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import NonNegative
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import ornstein_uhlenbeck
from canter.maths.losses import saturation, td_error
from canter.nets.ensembles import ensemble_mlp
from canter.nets.target import Target
from canter.nets.values import Critics


class DeterministicAgent(Agent):
    """What the agents with deterministic actors share: they explore by noise on the action."""

    takes = "continuous"

    class Settings(ReplaySettings, SoftTargetSettings, NoiseSettings):
        lr: Rate = Schedule("1e-3:1e-4")
        critic_lr: Rate | None = None  # The critic's own learning rate. None: as lr.
        hidden: tuple[int, ...] = (128, 128)
        batch_size: int = 128
        n_step: NStep = Schedule("5:1")
        tau: Tau = 0.02
        noise: Literal["gaussian", "pink", "ou"] = "gaussian"  # type: ignore[assignment]  # Fresh, or correlated in time.
        noise_std: Rate = Schedule("0.3:0.1")  # The exploration noise's deviation, with bounds at -1 and 1.
        saturation_weight: NonNegative = 0.01  # Keeps the actor off the flat ends of its tanh, where it would stick.

    @property
    def critic_lr(self) -> Tensor:
        return self.settings.lr if self.settings.critic_lr is None else self.settings.critic_lr

    def saturation_cost(self, action: Tensor) -> Tensor | float:
        """To take from the value that an actor climbs. [..., D] -> [...]."""
        weight = self.settings.saturation_weight
        return weight * saturation(action) if weight else 0.0

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """Half the square of `error` [K, ...], the target less each critic's value, summed over the critics."""
        return batch.mean(error.square().sum(0) / 2)

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"noise": (self.spaces.numbers,)} if self.settings.noise == "ou" else {}

    def explore(self, action: Tensor, obs: Obs, random: Random, greedy: bool) -> Decision:
        if greedy:
            return Decision(action)
        noise = self.settings.noise_std * random.normal(action.shape)
        if self.settings.noise != "ou":
            return Decision((action + noise).clamp(-1, 1))
        noise = ornstein_uhlenbeck(obs.carry["noise"], noise)
        return Decision((action + noise).clamp(-1, 1), carry={"noise": noise})


class DDPG(DeterministicAgent):
    """A deterministic actor that climbs its critic, for bounded continuous actions."""

    critic_count: ClassVar[int] = 1  # K, the number of critics that `make_critics` builds.

    def __init__(self, spaces: Spaces, settings: DeterministicAgent.Settings) -> None:
        super().__init__(spaces, settings)
        self.actor, self.critics = self.make_actor(), self.make_critics()
        self.actor_target, self.critics_target = Target(self.actor), Target(self.critics)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.critic_lr)

    def make_actor(self) -> nn.Module:
        """obs -> [..., D] in [-1, 1]."""
        body = self.make_body()
        return nn.Sequential(body, self.make_head(body.features, self.spaces.numbers), nn.Tanh())

    def make_critics(self) -> nn.Module:
        """(obs, action) -> [K, ...]."""
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.hidden, 1]
        return Critics(body, ensemble_mlp(self.critic_count, widths, settings.activation, settings.layer_norm))

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        return self.explore(self.actor(obs), obs, random, greedy)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.actor_target, self.critics_target)
        for _ in range(self.settings.updates_per_round):
            batch = self.sample(experience)
            yield self.update_critics(batch, experience.random) | self.update_actor(batch, experience.random)

    def target(self, batch: Batch, random: Random) -> PerSample:
        """The reward, plus the discounted value of the target actor's action."""
        next_value: Tensor = self.critics_target(batch.next_obs, self.actor_target(batch.next_obs))[0]
        return batch.reward + batch.discount * next_value

    def actor_loss(self, batch: Batch) -> Scalar:
        """Minus the first critic's value of the actor's action, plus `self.saturation_cost(action)`."""
        action = self.actor(batch.obs)
        return batch.mean(self.saturation_cost(action) - self.critics(batch.obs, action)[0])

    @tensor_only
    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        """Fits the critics to the target."""
        with torch.no_grad():
            target = self.target(batch, random)
        error = td_error(self.critics(batch.obs, batch.action), target)  # [K, B]
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        return {"critic_loss": loss, "priority": error.abs().mean(0)}

    @tensor_only
    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        """The actor's step, after which both targets follow."""
        loss = self.actor_loss(batch)
        self.actor_optimizer.step(loss)
        mix_targets(self.settings, self.actor_target, self.critics_target)
        return {"actor_loss": loss}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.critics(obs, self.actor(obs))
        return q.amin(0)
