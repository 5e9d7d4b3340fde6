"""FlashSAC (Kim et al. 2026): SAC with categorical critics, and with every weight, feature and return kept bounded."""

import math
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.continuous.sac import SAC
from canter.agents.overrides import RowPerSample, Scalar
from canter.agents.settings import NStep, Rate, SmallCount, Width
from canter.agents.targets import Tau, copy_targets, mix_targets
from canter.agents.value.c51 import SupportSettings, warn_if_returns_leave_support
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import SquashedGaussian, zeta_steps
from canter.maths.losses import select_row
from canter.maths.returns import cross_entropy, project
from canter.nets.ensembles import Ensemble
from canter.nets.heads import SquashedPolicyNetwork
from canter.nets.norms import UnitLinear, project_weights, unit_trunk, using_batch_statistics
from canter.nets.statistics import RewardScale
from canter.nets.values import CategoricalCritics

_TARGET_STD = 0.15  # The default target entropy is that of a Gaussian with this deviation.
_LARGEST_RETURN = 5.0


class BoundedRewardScale(RewardScale):
    """Also keeps every discounted sum so far within `bound` once it is scaled, so that it fits a narrow support."""

    def __init__(self, bound: float) -> None:
        super().__init__()
        self.bound = bound

    def absorb(self, discounted_sums: Array) -> None:
        super().absorb(discounted_sums)
        self.divisor.clamp_(min=self.peak / self.bound)


class FlashActor(SquashedPolicyNetwork):
    def forward(self, obs: Obs, extra_obs: Obs | None = None) -> SquashedGaussian:
        """`extra_obs` only count toward the batch's statistics: the distribution is that of `obs`."""
        features = self.body(obs)
        if extra_obs is None:
            outputs = self.head(features)
        else:
            outputs = self.head(torch.stack([features, self.body(extra_obs)]))[0]
        mean, raw_log_std = outputs.chunk(2, -1)
        return SquashedGaussian(mean, -4 + 6 * raw_log_std.tanh())  # The log deviation lies in (-10, 2).


class FlashSAC(SAC):
    """SAC with normalised residual networks and categorical critics, for bounded continuous actions."""

    takes = "continuous"

    class Settings(SAC.Settings, SupportSettings):
        lr: Rate = Schedule("3e-4:1.5e-4")
        batch_size: Annotated[int, Within(2)] = 256
        hidden: tuple[int, ...] = (32, 32)  # The actor's residual blocks, which all have one width.
        critic_hidden: tuple[Width, ...] | None = (64, 64)  # The critics' residual blocks. None: as hidden.
        normalize_obs: bool = False
        n_step: NStep = 1
        tau: Tau = 0.01
        alpha: Positive = 0.01
        target_entropy: float | None = None  # None: that of a Gaussian with a deviation of 0.15.
        atoms: int = 101
        support: tuple[float, float] = (-_LARGEST_RETURN, _LARGEST_RETURN)
        actor_every_updates: Count = 2  # Updates of the critics for each of the actor and the temperature.
        longest_noise_steps: SmallCount = 16  # The most steps for which exploration repeats its noise.

        def __post_init__(self) -> None:
            super().__post_init__()
            for name, widths in {"hidden": self.hidden, "critic_hidden": self.critic_widths}.items():
                if len(set(widths)) != 1:
                    raise SettingError(
                        f"{name}={widths} does not fit flash-sac: give one width for each residual block, "
                        "and the same for all, as in (64, 64)."
                    )

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | {
                "layer_norm": "its layers are batch-normalised",
                "noise": "it holds its noise for up to longest_noise_steps",
            }

    critics: CategoricalCritics
    _has_warned = False

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        if settings.target_entropy is None:
            self.target_entropy = spaces.numbers / 2 * math.log(2 * math.pi * math.e * _TARGET_STD**2)
        self.reward_scale = BoundedRewardScale(_LARGEST_RETURN)
        project_weights(self)  # The targets' too, so that they start equal.

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return UnitLinear(features, outputs, bias=True)

    def make_actor(self) -> FlashActor:
        body, widths = self.make_body(hidden=()), self.settings.hidden
        trunk = unit_trunk(body.features, widths[0], len(widths), self.settings.activation)
        return FlashActor(body, nn.Sequential(*trunk, self.make_head(widths[0], 2 * self.spaces.numbers)))

    def make_critics(self) -> CategoricalCritics:
        settings, body, widths = self.settings, self.make_body(hidden=(), critic=True), self.settings.critic_widths
        trunk = unit_trunk(body.features + self.spaces.numbers, widths[0], len(widths), settings.activation, members=2)
        head = Ensemble(2, *trunk, UnitLinear(widths[0], settings.atoms, members=2, bias=True))
        return CategoricalCritics(body, head, torch.linspace(*settings.support, settings.atoms))

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """The noise, and for how many more steps it is held."""
        return {"noise": (self.spaces.numbers,), "held": ()}

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy, held = self.actor(obs), obs.carry["held"]
        if greedy:
            return Decision(policy.mode())
        noise = torch.where(held[..., None] > 0, obs.carry["noise"], random.normal(policy.mean.shape))
        held = torch.where(held > 0, held, zeta_steps(random.uniform(held.shape), self.settings.longest_noise_steps))
        return Decision(policy.at(noise)[0], carry={"noise": noise, "held": held - 1})

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.critics_target)
        for _ in range(self.settings.updates_per_round):
            batch, is_due = self.sample(experience), experience.updates % self.settings.actor_every_updates == 0
            metrics = self.update_actor(batch, experience.random) if is_due else {}
            yield metrics | self.update_critics(batch, experience.random)
        self._has_warned = self._has_warned or warn_if_returns_leave_support(self.settings, experience)

    def target(self, batch: Batch, random: Random) -> RowPerSample:
        """The soft return's distribution on the atoms, by the target critic with the lower mean. [..., N]."""
        next_action, log_prob = batch.extras["next_action"], batch.extras["next_log_prob"]
        with using_batch_statistics(self.critics_target):
            _, logits = self.critics_target.network.jointly(batch, next_action)
        lower = select_row(logits.movedim(0, -2), self.critics.value_of(logits).argmin(0))
        next_returns = self.critics.atoms - self.alpha * log_prob[..., None]
        returns = batch.reward[..., None] + batch.discount[..., None] * next_returns
        return project(returns, lower.softmax(-1), *self.settings.support)

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` [K, ...] is each critic's cross-entropy."""
        return batch.mean(error.mean(0))

    def alpha_loss(self, entropy: Tensor) -> Scalar:
        return self.log_alpha.exp() * (entropy - self.target_entropy)

    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        with using_batch_statistics(self.actor):
            action, log_prob = self.actor(batch.obs, extra_obs=batch.next_obs).sample(random)
        loss = self.actor_loss(batch, action, log_prob)
        self.actor_optimizer.step(loss)
        project_weights(self.actor)
        return {"actor_loss": loss} | self.update_alpha(batch, log_prob)

    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with torch.no_grad():
            next_action, log_prob = self.actor(batch.next_obs).sample(random)
            target = self.target(batch.with_extras(next_action=next_action, next_log_prob=log_prob), random)
        with using_batch_statistics(self.critics):
            error, divergence = cross_entropy(self.critics.jointly(batch, next_action)[0], target)
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        project_weights(self.critics)
        mix_targets(self.settings, self.critics_target)
        return {"critic_loss": loss, "priority": divergence.mean(0)}
