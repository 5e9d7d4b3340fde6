"""Soft actor-critic (Haarnoja et al. 2018), with a learned temperature.

Over choices, its expectations are exact sums (Christodoulou 2019). The networks see to that, so the equations are one.
The temperature starts low, since more entropy would outweigh a scaled reward that comes only once in an episode.
"""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import NStep, Rate, ReplaySettings, Width
from canter.agents.targets import SoftTargetSettings, Tau, copy_targets, mix_targets
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import EveryChoice, SoftChoices
from canter.maths.losses import td_error
from canter.nets.choice_critics import ChoiceCritics, lowest_value
from canter.nets.ensembles import ensemble_mlp
from canter.nets.heads import SoftChoiceNetwork, SquashedPolicyNetwork
from canter.nets.target import Target
from canter.nets.values import Critics


class SAC(Agent):
    """Soft actor-critic, for discrete actions, bounded continuous ones, and both together."""

    squashes_actions = values_actions = True
    critic_count: ClassVar[int] = 2  # K, the number of critics that `make_critics` builds.
    target_entropy: float  # As the settings and the actions make it.

    class Settings(ReplaySettings, SoftTargetSettings, NoiseSettings):
        lr: Rate = Schedule("1e-3:1e-4")
        hidden: tuple[int, ...] = (128, 128)
        batch_size: int = 128
        n_step: NStep = Schedule("5:1")
        tau: Tau = 0.02
        critic_hidden: tuple[Width, ...] | None = None  # The widths of the critics' hidden layers. None: as hidden.
        alpha: Positive = 0.02  # The temperature at the start: what a unit of entropy is worth.
        learn_alpha: bool = True  # Adjust the temperature to keep the entropy at its target.
        target_entropy: float | None = None  # None: -1 for each continuous dimension, and see entropy_share.
        entropy_share: Annotated[float, Within(0, 0.99)] = 0.5  # Discrete target entropy, as a share of its most.

        @property
        def critic_widths(self) -> tuple[int, ...]:
            return self.hidden if self.critic_hidden is None else self.critic_hidden

        def inapplicable(self) -> dict[str, str]:
            reasons = {} if self.target_entropy is None else {"entropy_share": "target_entropy takes its place"}
            if not self.learn_alpha:
                fixed = "the temperature is fixed; set learn_alpha=True"
                reasons = dict.fromkeys(("target_entropy", "entropy_share"), fixed)
            return super().inapplicable() | reasons

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        if not spaces.choices and settings.entropy_share != type(settings).entropy_share:
            raise SettingError("entropy_share cannot apply: no action is discrete. Set target_entropy.")
        self.actor, self.critics = self.make_actor(), self.make_critics()
        self.critics_target = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        usual_entropy = settings.entropy_share * math.log(spaces.combinations) - spaces.numbers
        self.target_entropy = usual_entropy if settings.target_entropy is None else settings.target_entropy
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.settings.lr)
        self.alpha_optimizer = self.make_optimizer([self.log_alpha], self.settings.lr)

    def make_actor(self) -> nn.Module:
        """obs -> a Reparameterized distribution, or where actions have choices SoftChoices."""
        body, spaces = self.make_body(), self.spaces
        head = self.make_head(body.features, spaces.policy_outputs + spaces.numbers)
        return SoftChoiceNetwork(body, head, spaces) if spaces.choices else SquashedPolicyNetwork(body, head)

    def make_critics(self) -> nn.Module:
        """(obs, action) -> [K, ...]."""
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.critic_widths, self.spaces.scores]
        heads = ensemble_mlp(self.critic_count, widths, settings.activation, settings.layer_norm)
        return ChoiceCritics(body, heads, self.spaces) if self.spaces.choices else Critics(body, heads)

    @property
    def alpha(self) -> Tensor:
        """The temperature, without a gradient."""
        return self.log_alpha.detach().exp()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        if greedy:
            return Decision(policy.mode())
        return Decision(policy.draw(random) if isinstance(policy, SoftChoices) else policy.sample(random)[0])

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.critics_target)
        for _ in range(self.settings.updates_per_round):
            yield self.update(self.sample(experience), experience.random)

    def target(self, batch: Batch, random: Random) -> PerSample:
        """reward + discount * (the lowest target critic's value - alpha * log_prob), of a sample at `next_obs`."""
        action, log_prob = self.actor(batch.next_obs).sample(random)
        next_value: Tensor = lowest_value(self.critics_target, batch.next_obs, action) - self.alpha * log_prob
        return batch.reward + batch.discount * next_value

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """Half the square of `error` [K, ...], the target less each critic's value, summed over the critics."""
        return batch.mean(error.square().sum(0) / 2)

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Scalar:
        """alpha * log_prob, less the lowest critic's value. `action` is a fresh sample, with gradients."""
        return batch.mean(self.alpha * log_prob - lowest_value(self.critics, batch.obs, action))

    def alpha_loss(self, entropy: Tensor) -> Scalar:
        """Lowers the temperature when the entropy is above its target, and raises it when it is below."""
        return self.log_alpha * (entropy - self.target_entropy)

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """The critics' step, and then the actor's."""
        return self.update_critics(batch, random) | self.update_actor(batch, random)

    @tensor_only
    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        """Fits the critics to the target, and lets the target critics follow."""
        with torch.no_grad():
            target = self.target(batch, random)
        error = td_error(self.critics(batch.obs, batch.action), target)  # [K, B]
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        mix_targets(self.settings, self.critics_target)
        return {"critic_loss": loss, "priority": error.abs().mean(0)}

    @tensor_only
    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        """Moves the actor toward high value and high entropy, and then adjusts the temperature."""
        action, log_prob = self.actor(batch.obs).sample(random)
        loss = self.actor_loss(batch, action, log_prob)
        self.actor_optimizer.step(loss)
        if isinstance(action, EveryChoice):
            batch = batch.with_extras(legal_choices=action.legal)
        return {"actor_loss": loss} | self.update_alpha(batch, log_prob)

    def update_alpha(self, batch: Batch, log_prob: Tensor) -> Metrics:
        settings, total = self.settings, batch.weight.mean()  # Priorities' weights average less than one.
        entropy = credited = -batch.mean(log_prob).detach() / total
        if "legal_choices" in batch.extras and settings.target_entropy is None:  # It cannot have what a mask forbids.
            forbidden = (self.spaces.combinations / batch.extras["legal_choices"]).log()
            credited = entropy + settings.entropy_share * batch.mean(forbidden) / total
        if settings.learn_alpha:
            self.alpha_optimizer.step(self.alpha_loss(credited))
        return {"entropy": entropy, "alpha": self.alpha}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.critics(obs, self.actor(obs).mode())
        return q.amin(0)
