"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Iterator
from typing import Literal, cast

import torch
from torch import Tensor

from canter.agents.overrides import PerSample, Scalar
from canter.agents.policy.adaptive_lambda import AdaptiveLambda
from canter.agents.policy.base import ActorCritic
from canter.agents.settings import Rate
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.core.settings import Count, NonNegative, Positive, Share
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import overshoot
from canter.maths.losses import approximate_kl, clipped_surrogate, is_clipped, standardize, td_error


class PPO(ActorCritic):
    """Proximal policy optimisation, for any actions."""

    class Settings(ActorCritic.Settings):
        lr: Rate = Schedule("1e-3:0")
        critic_lr: Rate | None = None  # Gives the critic an optimiser of its own. None: one for both networks.
        epochs: Count = 10  # Passes over each rollout.
        gae_lambda: Share | Literal["auto"] = "auto"  # type: ignore[assignment]  # auto adapts it, from 0.67 to 0.98.
        entropy_weight: Rate = Schedule("0.01:0")
        log_std_drop: Rate | None = Schedule("0:1.6")  # Caps the log deviation at initial_log_std less this.
        saturation_weight: NonNegative = 0.3  # The penalty on a Gaussian's mean that lies far beyond its bounds.
        clip: Rate = Schedule(0.2)  # How far from 1 the ratio of new to old probability is rewarded.
        clip_value: bool = False  # Clip the change of the critic's value by `clip` too.
        normalize_advantage: Literal["batch", "rollout", "off"] = "batch"  # Over what advantages are standardised.
        target_kl: Positive | None = None  # The policy takes no step once it is 1.5 times this far from the old.
        kl_mode: Literal["stop", "skip-actor"] = "stop"  # At target_kl: stop both networks, or only the actor.

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.shared and self.critic_lr is not None:
                raise SettingError(
                    "critic_lr cannot combine with shared: a body has one optimiser. Drop it, or set shared=False."
                )
            if self.kl_mode == "skip-actor" and (self.critic_lr is None or self.target_kl is None):
                raise SettingError('kl_mode="skip-actor" needs target_kl, and critic_lr for the critic to train apart.')

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        lr, critic_lr = self.settings.lr, self.settings.critic_lr
        self.optimizer = self.make_optimizer((self if critic_lr is None else self.actor).parameters(), lr)
        self.critic_optimizer = None if critic_lr is None else self.make_optimizer(self.critic.parameters(), critic_lr)
        if not (spaces.numbers and spaces.bounded):
            self.schedules.pop("log_std_drop", None)
        self.adapts_lambda = settings.gae_lambda == "auto"
        if self.adapts_lambda:  # As with a schedule, the setting is then a tensor with its current value.
            self.scheduled.gae_lambda = trace = AdaptiveLambda()
            vars(self.settings)["gae_lambda"] = trace.now

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        settings, rollout = self.settings, experience.rollout
        targets = self.target(rollout.batch)
        if settings.normalize_advantage == "rollout":
            targets["advantage"] = standardize(targets["advantage"], rollout.batch.weight)
        for _ in range(settings.epochs):
            for batch in rollout.minibatches(settings.batch_size, **targets):
                metrics = self.update(batch, experience.random)
                del batch  # One that is still held has to be saved before the next is gathered.
                yield metrics
                if settings.target_kl and settings.kl_mode == "stop" and not self.is_within_kl_limit(metrics["kl"]):
                    return

    def target(self, batch: Batch) -> dict[str, PerSample]:
        """The extras `value`, `advantage` and `return_`. With gae_lambda="auto", it also sets the next trace."""
        targets = super().target(batch)
        if self.adapts_lambda:
            trace = cast(AdaptiveLambda, self.scheduled.gae_lambda)
            with torch.enable_grad():  # A subclass may well make its targets without gradients.
                log_prob, head = self.actor(batch.obs).log_prob(batch.action), getattr(self.actor, "head", self.actor)
                trace.adapt(batch, targets["value"], targets["advantage"], log_prob, head.parameters())
        return targets

    @torch.no_grad()
    def narrow(self) -> None:
        """Applies `log_std_drop`. With wide noise, the best mean lies far beyond a bound, where it has no gradient."""
        log_std, drop = getattr(self.actor, "log_std", None), self.settings.log_std_drop
        if isinstance(log_std, Tensor) and drop is not None and "log_std_drop" in self.schedules:
            log_std.copy_(torch.minimum(log_std, self.settings.initial_log_std - drop))

    def idle_settings(self) -> dict[str, str]:
        reasons = super().idle_settings()
        if not (self.spaces.numbers and self.spaces.bounded):
            reasons |= dict.fromkeys(("log_std_drop", "saturation_weight"), "it is for bounded continuous actions")
        elif why := reasons.get("initial_log_std"):
            reasons |= {
                "log_std_drop": why,
                "saturation_weight": "it is only for an actor that gives Canter's Gaussian",
            }
        return reasons

    def is_within_kl_limit(self, kl: Tensor) -> Tensor | None:
        """None if there is no limit."""
        return None if self.settings.target_kl is None else kl <= 1.5 * self.settings.target_kl

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Scalar:
        """Minus the clipped surrogate. `log_ratio` is the logarithm of each action's new probability over its old.

        `batch.extras["advantage"]` is already standardised, as `normalize_advantage` says.
        """
        return -batch.mean(clipped_surrogate(log_ratio, batch.extras["advantage"], self.settings.clip))

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Half the squared error of the critic's `value`."""
        loss = td_error(value, batch.extras["return_"]).square()
        if self.settings.clip_value:
            old, clip = batch.extras["value"], self.settings.clip
            loss = torch.maximum(loss, td_error(value.clamp(old - clip, old + clip), batch.extras["return_"]).square())
        return batch.mean(loss / 2)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """One step on both losses and the entropy bonus."""
        settings, (policy, value) = self.settings, self.policy_and_value(batch.obs)
        log_ratio = policy.log_prob(batch.action) - batch.extras["log_prob"]
        if settings.normalize_advantage == "batch":
            batch = batch.with_extras(advantage=standardize(batch.extras["advantage"], batch.weight))
        actor_loss, critic_loss = self.actor_loss(batch, log_ratio), self.critic_loss(batch, value)
        entropy, kl = batch.mean(policy.entropy()), batch.mean(approximate_kl(log_ratio))
        actor_term, critic_term = actor_loss - settings.entropy_weight * entropy, settings.value_weight * critic_loss
        if settings.saturation_weight and self.spaces.bounded and (beyond := overshoot(policy)) is not None:
            actor_term = actor_term + settings.saturation_weight * batch.mean(beyond)
        within_limit = self.is_within_kl_limit(kl)
        if self.critic_optimizer is None:
            self.optimizer.step(actor_term + critic_term, when=within_limit)
        else:
            self.optimizer.step(actor_term, when=within_limit)
            self.critic_optimizer.step(critic_term, when=within_limit if settings.kl_mode == "stop" else None)
        self.narrow()
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy, "kl": kl}
        metrics["clip_fraction"] = batch.mean(is_clipped(log_ratio, settings.clip))
        return metrics | ({"gae_lambda": torch.as_tensor(settings.gae_lambda)} if self.adapts_lambda else {})
