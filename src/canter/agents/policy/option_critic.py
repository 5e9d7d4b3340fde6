"""The option-critic architecture (Bacon et al. 2017), on n-step rollouts (Harb et al. 2018)."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.options import OptionTracker
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import Rate, WholeRolloutSettings
from canter.agents.targets import HardTargetSettings, copy_targets, mix_targets
from canter.agents.value.base import Epsilon
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs, checked_mask
from canter.core.schedule import Schedule
from canter.core.settings import Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import Categorical
from canter.maths.losses import select, select_row, td_error
from canter.maths.masks import epsilon_greedy, mask_combinations
from canter.maths.returns import lambda_return, value_on_arrival
from canter.nets.body import Body
from canter.nets.layers import orthogonal
from canter.nets.optimizers import OptimizerName
from canter.nets.pointers import ChoosingNetwork, point
from canter.nets.target import Target


class OptionNetwork(ChoosingNetwork):
    """Each option's value [..., O], its probability of ending [..., O], and its policy's logits [..., O, A]."""

    def __init__(self, body: Body, policies: nn.Module, spaces: Spaces, options: int) -> None:
        super().__init__(body)
        self.choices, self.options, self.needs_mask = spaces.choices, options, spaces.masked
        self.q, self.ending = nn.Linear(body.features, options), nn.Linear(body.features, options)
        self.policies = policies

    def forward(self, obs: Obs) -> tuple[Tensor, Tensor, Tensor]:
        (features, keys), mask = self.encode(obs), checked_mask(obs.mask, self.needs_mask)
        logits = point(self.policies(features).unflatten(-1, (self.options, -1)), keys)
        return self.q(features), self.ending(features).sigmoid(), mask_combinations(logits, mask, self.choices)


class OptionCritic(Agent):
    """Learns options, when to end them and which to start, for discrete actions."""

    takes = "discrete"

    class Settings(WholeRolloutSettings, HardTargetSettings):
        num_envs: int = 8
        rollout_steps: int = 5
        optimizer: OptimizerName = "rmsprop"
        optimizer_eps: Positive = 1e-5
        lr: Rate = Schedule("1e-3:0")
        max_grad_norm: Positive | None = 5.0
        options: Annotated[int, Within(1, 256)] = 2  # How many options are learned.
        epsilon: Epsilon = Schedule("1:0.1@10%")  # The share of options that are chosen at random.
        switching_cost: float = 0.01  # What ending an option is charged; more makes options longer.
        entropy_weight: Rate = Schedule(0.01)  # The weight of the entropy bonus within options.

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        body = self.make_body().init_orthogonal()
        policies = self.make_head(body.features, settings.options * spaces.scores)
        self.network = OptionNetwork(body, policies, spaces, settings.options)
        self.network_target = Target(self.network)
        self.optimizer = self.make_optimizer(self.network.parameters(), self.settings.lr)
        self.options = OptionTracker(settings.options)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return orthogonal(nn.Linear(features, outputs), gain=0.01)

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.options.carry_shapes()

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        q, ending, logits = self.network(obs)
        fresh = q.argmax(-1) if greedy else epsilon_greedy(q, self.settings.epsilon, random)
        chosen = self.options.choose(obs, ending, fresh, random, greedy)
        policy = Categorical(select_row(logits, chosen.action))
        return dataclasses.replace(chosen, action=policy.mode() if greedy else policy.sample(random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.network_target)
        rollout = experience.rollout
        yield self.update(rollout.as_one_batch(return_=self.target(rollout.batch)), experience.random)

    @tensor_only
    def target(self, batch: Batch) -> PerSample:
        """Bootstraps from the value of arriving in the option: going on with it, or ending it for the best. [T, N]."""
        q, ending, _ = self.network_target(batch.next_obs)
        on_arrival = value_on_arrival(q, ending, batch.extras["option"])
        return lambda_return(batch.reward, batch.discount, batch.continues, on_arrival, trace=1.0)

    def actor_loss(self, batch: Batch, log_prob: Tensor) -> Scalar:
        """`log_prob` is of each action, within its option."""
        return -batch.mean(log_prob * batch.extras["advantage"])

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """`value` is that of each step's option."""
        return batch.mean(td_error(value, batch.extras["return_"]).square() / 2)

    def ending_loss(self, batch: Batch, q: Tensor, ending: Tensor) -> Scalar:
        """The termination gradient: the better the previous option is than a fresh choice, the less it should end."""
        value = torch.lerp(q.amax(-1), q.mean(-1), self.settings.epsilon)
        advantage = (q - value[..., None] + self.settings.switching_cost).detach()
        return batch.mean((batch.obs.carry["option"] * ending * advantage).sum(-1))

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """One step on the three losses and the entropy bonus."""
        (q, ending, logits), option = self.network(batch.obs), batch.extras["option"]
        policy, value = Categorical(select_row(logits, option)), select(q, option)
        batch = batch.with_extras(advantage=td_error(value, batch.extras["return_"]).detach())
        losses = {
            "critic_loss": self.critic_loss(batch, value),
            "actor_loss": self.actor_loss(batch, policy.log_prob(batch.action)),
            "ending_loss": self.ending_loss(batch, q, ending),
        }
        entropy = batch.mean(policy.entropy())
        self.optimizer.step(sum(losses.values()) - self.settings.entropy_weight * entropy)
        mix_targets(self.settings, self.network_target)
        return losses | {"entropy": entropy} | self.options.usage_metrics(batch)

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        _, ending, logits = self.network(obs)
        return {"probabilities": logits.softmax(-1), "ending": ending}

    def value(self, obs: Obs) -> Tensor:
        q: Tensor = self.network(obs)[0]
        return q.amax(-1)
