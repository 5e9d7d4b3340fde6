"""The quantile option architecture for continuous actions (Zhang et al. 2019).

No maximum over actions is at hand, so each window of the critic's quantiles gets an actor that climbs it. Option 0
is one more actor, which climbs their mean. With `options=1` that is the only one, and this is QR-DDPG.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from canter.agents.continuous.ddpg import DDPG
from canter.agents.options import OptionTracker
from canter.agents.overrides import RowPerSample, Scalar
from canter.agents.targets import copy_targets, mix_targets
from canter.agents.value.quota import QuotaSettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import select, select_row, td_error
from canter.maths.masks import epsilon_greedy
from canter.maths.returns import midpoints, quantile_loss, value_on_arrival, window_means
from canter.nets.ensembles import ensemble_mlp
from canter.nets.target import Target
from canter.nets.values import QuantileCritics


class QUOTAContinuous(DDPG):
    """Learns how optimistic to be while exploring, for bounded continuous actions."""

    class Settings(QuotaSettings, DDPG.Settings):
        option_ending: float = 1.0

        @property
        def actors(self) -> int:
            """A single window is the mean, and needs no second actor."""
            return self.options + (self.options > 1)

    critics: QuantileCritics

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.options, body = OptionTracker(settings.actors), self.make_body()
        self.option_q = nn.Sequential(body, nn.Linear(body.features, settings.actors))
        self.option_q_target = Target(self.option_q)
        self.option_optimizer = self.make_optimizer(self.option_q.parameters(), self.critic_lr)

    def make_actor(self) -> nn.Module:
        """obs -> [..., actors, D]."""
        body, shape = self.make_body(), (self.settings.actors, self.spaces.numbers)
        return nn.Sequential(
            body, self.make_head(body.features, shape[0] * shape[1]), nn.Tanh(), nn.Unflatten(-1, shape)
        )

    def make_critics(self) -> nn.Module:
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.hidden, settings.quantiles]
        return QuantileCritics(body, ensemble_mlp(1, widths, settings.activation, settings.layer_norm))

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().carry_shapes() | self.options.carry_shapes()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        option_q = self.option_q(obs)
        fresh = option_q.argmax(-1) if greedy else epsilon_greedy(option_q, self.settings.option_epsilon, random)
        chosen = self.options.choose(obs, self.settings.option_ending, fresh, random, greedy)
        noisy = self.explore(select_row(self.actor(obs), chosen.action), obs, random, greedy)
        return Decision(noisy.action, chosen.extras, chosen.carry | noisy.carry)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.option_q_target)
        yield from super().learn(experience)

    def target(self, batch: Batch, random: Random) -> RowPerSample:
        """Samples of the return, with the next action taken by the actor that climbs the mean. [..., N]."""
        next_action = self.actor_target(batch.next_obs)[..., 0, :]
        next_quantiles: Tensor = self.critics_target.network.outputs(batch.next_obs, next_action)[0]
        return batch.reward[..., None] + batch.discount[..., None] * next_quantiles

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` [1, ...] is the critic's quantile loss, summed over its quantiles."""
        return batch.mean(error[0])

    def option_loss(self, batch: Batch) -> Scalar:
        """Half the squared error of each step's option's value."""
        option = batch.extras["option"]
        on_arrival = value_on_arrival(self.option_q_target(batch.next_obs), self.settings.option_ending, option)
        error = td_error(select(self.option_q(batch.obs), option), batch.reward + batch.discount * on_arrival)
        return batch.mean(error.square() / 2)

    def actor_loss(self, batch: Batch) -> Scalar:
        """Every actor, on every sample, climbs its own window."""
        actions = self.actor(batch.obs)
        quantiles = self.critics.outputs(batch.obs, actions)[0]  # [..., actors, N]
        windows = window_means(quantiles, self.settings.options)
        own = [windows[..., k, k - 1] for k in range(1, self.settings.actors)]
        return batch.mean(self.saturation_cost(actions.flatten(-2)) - sum(own, quantiles[..., 0, :].mean(-1)))

    @tensor_only
    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with torch.no_grad():
            target = self.target(batch, random)
        quantiles = self.critics.outputs(batch.obs, batch.action)[0]
        losses = quantile_loss(quantiles, midpoints(self.settings.quantiles, quantiles.device), target)
        metrics = {"critic_loss": self.critic_loss(batch, losses[None]), "option_loss": self.option_loss(batch)}
        self.critic_optimizer.step(metrics["critic_loss"])
        self.option_optimizer.step(metrics["option_loss"])
        mix_targets(self.settings, self.option_q_target)
        return metrics | self.options.usage_metrics(batch) | {"priority": losses}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return {"option_q": self.option_q(obs), "proposals": self.actor(obs)}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.critics(obs, self.actor(obs)[..., 0, :])
        return q[0]
