"""The double actor-critic (Zhang and Whiteson 2019): options, learned by an ordinary policy optimiser.

The same rollout is read as two tasks. In the high one the action is the option, and the previous option is part of
the state. In the low one the option is part of the state. One critic serves both.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.options import OptionTracker
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import GaussianSettings, Rate, RolloutSettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive, Share, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.cloning import cloning_loss
from canter.maths.distributions import Categorical, Distribution
from canter.maths.losses import clipped_surrogate, is_clipped, select, select_row, standardize, td_error
from canter.maths.returns import generalized_advantage, lambda_return
from canter.nets.body import Body
from canter.nets.ensembles import EnsembleHead, EnsembleLinear, ensemble_mlp, orthogonal_members
from canter.nets.heads import DistributionBuilder
from canter.nets.layers import Activation, Linear, evaluating, orthogonal
from canter.nets.pointers import ChoosingNetwork, point


class OptionActor(ChoosingNetwork):
    """A master that picks options, and each option's chance of ending and its policy. They share no hidden layer."""

    def __init__(self, body: Body, make_head: Linear, spaces: Spaces, settings: "DAC.Settings") -> None:
        super().__init__(body)

        def branches(members: int, outputs: int, head: Linear | None = None) -> EnsembleHead:
            widths = [body.features, *settings.hidden, outputs]
            ensemble = ensemble_mlp(members, widths, settings.activation, settings.layer_norm, head=head)
            return EnsembleHead(orthogonal_members(ensemble, last_gain=0.01))

        options = settings.options
        self.distributions = DistributionBuilder(spaces, settings.greedy_allows_for_clipping)
        self.master, self.endings = branches(1, options), branches(options, 1)
        self.policies = branches(options, spaces.policy_outputs, make_head)
        self.log_std = nn.Parameter(torch.zeros(options, spaces.numbers)) if spaces.numbers else None

    def master_and_ending(self, obs: Obs) -> tuple[Categorical, Tensor]:
        features = self.body(obs)
        return Categorical(self.master(features)[..., 0, :]), self.endings(features)[..., 0].sigmoid()

    def high(self, obs: Obs) -> Categorical:
        """The high policy: the previous option, if any, goes on, or it ends and the master picks."""
        master, ending = self.master_and_ending(obs)
        staying = obs.carry["option"] * (1 - ending)
        chances = staying + (1 - staying.sum(-1, keepdim=True)) * master.log_probs.exp()
        return Categorical(chances.clamp(min=1e-30).log())

    def low(self, obs: Obs, option: Tensor) -> Distribution:
        """The low policy: this option's distribution of actions."""
        log_std = None if self.log_std is None else select_row(self.log_std.expand(*option.shape, -1, -1), option)
        features, keys = self.encode(obs)
        return self.distributions.build(point(select_row(self.policies(features), option), keys), log_std, obs.mask)


class DAC(Agent):
    """Learns options with PPO or A2C, for any actions."""

    class Settings(RolloutSettings, GaussianSettings, NoiseSettings):
        num_envs: int = 8
        lr: Rate = Schedule("1e-3:0")
        activation: Activation = "tanh"
        max_grad_norm: Positive | None = 0.5
        optimizer_eps: Positive = 1e-5
        options: Annotated[int, Within(1, 256)] = 4  # How many options are learned.
        base: Literal["ppo", "a2c"] = "ppo"  # What trains both levels.
        epochs: Count = 5  # Passes over each rollout, for each level.
        clip: Rate = Schedule(0.2)  # How far from 1 the ratio of new to old probability is rewarded.
        gae_lambda: Share = 0.95  # GAE's lambda: from one-step errors at 0 to whole returns at 1.
        entropy_weight: Rate = Schedule(0.0)  # The weight of the entropy bonus within options.
        option_entropy_weight: Rate = Schedule(0.01)  # The weight of the entropy bonus for the choice of option.

        def inapplicable(self) -> dict[str, str]:
            idle = ("epochs", "clip", "batch_size") if self.base == "a2c" else ()
            return super().inapplicable() | dict.fromkeys(idle, 'base="a2c" takes one step on each whole rollout')

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.options = OptionTracker(settings.options)
        self.actor = OptionActor(self.make_body(hidden=()).init_orthogonal(), self.make_head, spaces, settings)
        body = self.make_body(critic=True).init_orthogonal()
        self.q = nn.Sequential(body, orthogonal(nn.Linear(body.features, settings.options), gain=1))
        self.optimizer = self.make_optimizer(self.parameters(), self.settings.lr)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return EnsembleLinear(self.settings.options, features, outputs)

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.options.carry_shapes()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        master, ending = self.actor.master_and_ending(obs)
        chosen = self.options.choose(obs, ending, master.mode() if greedy else master.sample(random), random, greedy)
        policy = self.actor.low(obs, chosen.action)
        if greedy:
            return dataclasses.replace(chosen, action=policy.mode())
        action = policy.sample(random)
        stored = {"log_prob": policy.log_prob(action), "high_log_probs": self.actor.high(obs).log_probs}
        return Decision(action, chosen.extras | stored, chosen.carry)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        settings, rollout = self.settings, experience.rollout
        targets = self.target(rollout.batch)
        if settings.base == "a2c":
            yield self.update(rollout.as_one_batch(**targets), high=True, low=True)
            return
        high_first = bool(experience.random.uniform((1,)) < 0.5)
        for high in (high_first, not high_first):
            for _ in range(settings.epochs):
                for batch in rollout.minibatches(settings.batch_size, **targets):
                    yield self.update(batch, high=high, low=not high)

    @tensor_only
    def target(self, batch: Batch) -> dict[str, PerSample]:
        """For a whole rollout: each level's advantages, and the return, which is the same for both. All [T, N]."""
        steps, trace = (batch.reward, batch.discount, batch.continues), self.settings.gae_lambda
        with evaluating(self):
            q, next_high = self.q(batch.obs), self.value(batch.next_obs)
        low, high = select(q, batch.extras["option"]), (batch.extras["high_log_probs"].exp() * q).sum(-1)
        # Where the next option was never drawn, its expected value stands in.
        next_low = torch.where(batch.continues, torch.cat([low[1:], low[:1]]), next_high)
        advantages = {
            "high_advantage": generalized_advantage(*steps, high, next_high, trace),
            "low_advantage": generalized_advantage(*steps, low, next_low, trace),
        }
        if self.settings.base == "ppo":
            advantages = {name: standardize(each, batch.weight) for name, each in advantages.items()}
        return advantages | {"return_": lambda_return(*steps, next_high, trace=1.0)}

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Scalar:
        """Of either level. `log_ratio` is of the new probability of its choice to the old."""
        advantage = batch.extras["advantage"]
        if self.settings.base == "a2c":
            return -batch.mean(log_ratio * advantage)
        return -batch.mean(clipped_surrogate(log_ratio, advantage, self.settings.clip))

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Half the squared error of the critic's `value`."""
        return batch.mean(td_error(value, batch.extras["return_"]).square() / 2)

    @tensor_only
    def update(self, batch: Batch, high: bool, low: bool) -> Metrics:
        """One step on the losses of the high level, of the low one, or of both."""
        settings, stored, q = self.settings, batch.extras, self.q(batch.obs)
        option, loss, metrics = stored["option"], q.new_zeros(()), {}
        if high:
            master = self.actor.high(batch.obs)
            log_ratio = master.log_prob(option) - select(stored["high_log_probs"], option)
            metrics["option_loss"] = self.actor_loss(batch.with_extras(advantage=stored["high_advantage"]), log_ratio)
            metrics["option_entropy"] = batch.mean(master.entropy())
            loss += metrics["option_loss"] - settings.option_entropy_weight * metrics["option_entropy"]
            loss += self.critic_loss(batch, (stored["high_log_probs"].exp() * q).sum(-1))
        if low:
            policy = self.actor.low(batch.obs, option)
            log_ratio = policy.log_prob(batch.action) - stored["log_prob"]
            metrics["actor_loss"] = self.actor_loss(batch.with_extras(advantage=stored["low_advantage"]), log_ratio)
            metrics["critic_loss"] = self.critic_loss(batch, select(q, option))
            metrics["entropy"] = batch.mean(policy.entropy())
            if settings.base == "ppo":
                metrics["clip_fraction"] = batch.mean(is_clipped(log_ratio, settings.clip))
            loss += metrics["actor_loss"] + metrics["critic_loss"] - settings.entropy_weight * metrics["entropy"]
        self.optimizer.step(loss)
        return metrics | self.options.usage_metrics(batch)

    def imitation_loss(self, obs: Obs, action: Tensor, noise: float, random: Random) -> Tensor:
        """Of an option drawn at random, so that all are taught."""
        option = random.uniform(obs.carry["option"].shape).argmax(-1)
        return cloning_loss(self.actor.low(obs, option), action, noise)

    def gaussian_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        if type(self).act is not DAC.act:
            return []
        layer, log_std = self.actor.policies.ensemble[-1], self.actor.log_std
        return [(layer.weight, layer.bias, log_std)] if type(layer) is EnsembleLinear and log_std is not None else []

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return {"options": self.actor.high(obs).log_probs.exp(), "ending": self.actor.master_and_ending(obs)[1]}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.q(obs)
        return (self.actor.high(obs).log_probs.exp() * q).sum(-1)
