"""The off-policy actor-critic (Degris, White and Sutton 2012), in the deep form of Zhang et al. 2019.

Training acts uniformly at random throughout, and each step is weighted by how much likelier the policy is to take it.
The other agents of this family change the weight of the state, which here is 1.
"""

import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import Rate, ReplaySettings, RolloutSettings
from canter.agents.targets import HardTargetSettings, copy_targets, mix_targets
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import CountOrZero, Positive
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import uniform_log_prob
from canter.maths.losses import td_error
from canter.nets.heads import BoundedMeans, PolicyNetwork, ValueNetwork
from canter.nets.layers import orthogonal
from canter.nets.optimizers import OptimizerName
from canter.nets.target import Target

Traces: TypeAlias = dict[str, Tensor]
"""What each of N streams hands on from one update to the next, as tensors [..., N]."""


def at_most(rho: Tensor, limit: float | None) -> Tensor:
    return rho if limit is None else rho.clamp(max=limit)


def forward_td_loss(batch: Batch, network: nn.Module, next_target: Tensor, start_target: Tensor | float) -> Tensor:
    """TD for a quantity that flows forward in time: fits each successor, and each episode's first state."""
    goes_on, is_first = ~(batch.terminated | batch.truncated), batch.obs.carry["time"] == 0
    start_error = td_error(network(batch.obs), start_target * torch.ones_like(next_target))
    next_error = td_error(network(batch.next_obs), next_target)
    return batch.mean(goes_on * next_error.square() + is_first * start_error.square()) / 2


class OffPAC(Agent):
    """Importance-weighted policy gradients from random behaviour, for discrete and bounded actions."""

    squashes_actions = True  # Uniformly random behaviour has no density without bounds.

    class Settings(RolloutSettings, ReplaySettings, HardTargetSettings):
        num_envs: int = 10
        rollout_steps: int = 1
        batch_size: int = 100
        optimizer: OptimizerName = "rmsprop"
        lr: Rate = Schedule(1e-3)
        random_steps: CountOrZero | Literal["all"] | None = "all"
        target_every_steps: int = 2_000
        entropy_weight: Rate = Schedule(0.0)  # The weight of the entropy bonus.
        rho_clip: Positive | None = 2.0  # The largest importance ratio in the actor's step.
        value_rho_clip: Positive | None = 1.0  # The largest importance ratio in the critic's step.

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | {
                "random_steps": "importance ratios need the behaviour's density, known only while it is uniform",
                "n_step": "only one step of the behaviour is corrected for",
                "priority_exponent": "the states must come as often as the behaviour meets them",
            }

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        body = self.make_body().init_orthogonal()
        self.actor = PolicyNetwork(body, self.make_head(body.features, spaces.policy_outputs), spaces, math.log(0.7))
        self.critics = nn.ModuleDict(self.make_critics())
        self.critics_target = Target(self.critics)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.settings.lr)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.actor_optimizer.max_grad_norm = None  # Clipping would undo the emphasis.

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """The means are bounded: one that left the bounds would never meet the behaviour's actions again."""
        return BoundedMeans(orthogonal(nn.Linear(features, outputs), gain=0.01), sum(self.spaces.choices))

    def make_critics(self) -> dict[str, nn.Module]:
        """By name, each obs -> [...]."""
        return {"value": ValueNetwork(self.make_body(critic=True).init_orthogonal())}

    def make_positive_critic(self) -> nn.Module:
        return nn.Sequential(ValueNetwork(self.make_body(critic=True).init_orthogonal()), nn.Softplus())

    def initial_traces(self, streams: int) -> Traces:
        return {}

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        return Decision(policy.mode() if greedy else policy.sample(random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        if experience.step <= self.settings.warmup_steps:
            return
        copy_targets(self.settings, experience, self.critics_target)
        for fresh in experience.rollout.in_turn():
            for _ in range(self.settings.updates_per_round):
                self.update_critics(self.sample(experience))
            critic_metrics = self.update_critics(fresh)
            traces = experience.kept or self.initial_traces(len(fresh.weight))
            actor_metrics, experience.kept = self.update_actor(fresh, traces)
            yield critic_metrics | actor_metrics

    def rho(self, batch: Batch, log_prob: Tensor) -> Tensor:
        """The policy's probability of each action, over the behaviour's.

        Its mean is below 1 for continuous actions, since a Gaussian has mass outside the bounds.
        """
        return (log_prob.detach() - uniform_log_prob(self.spaces, batch.obs.mask)).exp()

    def target(self, batch: Batch) -> PerSample:
        """The reward, plus the discounted value of the successor."""
        next_value: Tensor = self.critics_target.network["value"](batch.next_obs)
        return batch.reward + batch.discount * next_value

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Half the squared error of the critic's `value`, weighted by the importance ratio."""
        error, rho = td_error(value, self.target(batch)), batch.extras["rho"]
        return batch.mean(at_most(rho, self.settings.value_rho_clip) * error.square() / 2)

    def emphasis(self, batch: Batch, rho: Tensor, traces: Traces) -> Tensor:
        """The weight of each state in the policy gradient. It may replace entries of `traces`."""
        return torch.ones_like(rho)

    def actor_loss(self, batch: Batch, log_prob: Tensor) -> Scalar:
        """`log_prob` is of each action. Its weights are the state's emphasis and the importance ratio."""
        error, emphasis = td_error(self.value(batch.obs), self.target(batch)).detach(), batch.extras["emphasis"]
        return -batch.mean(emphasis * at_most(batch.extras["rho"], self.settings.rho_clip) * error * log_prob)

    def with_traced_gradient(self, loss: Tensor, batch: Batch, log_prob: Tensor, traces: Traces) -> Tensor:
        """The actor's loss, with any term that earlier steps add to its gradient. It may change `traces`."""
        return loss

    @tensor_only
    def update_critics(self, batch: Batch) -> Metrics:
        """One step of all critics."""
        rho = self.rho(batch, self.actor(batch.obs).log_prob(batch.action))
        loss = self.critic_loss(batch.with_extras(rho=rho), self.value(batch.obs))
        self.critic_optimizer.step(loss)
        return {"critic_loss": loss}

    @tensor_only
    def update_actor(self, batch: Batch, before: Traces) -> tuple[Metrics, Traces]:
        """On one fresh step of each stream. One that took no step keeps its traces."""
        policy, traces = self.actor(batch.obs), dict(before)
        log_prob, entropy = policy.log_prob(batch.action), batch.mean(policy.entropy())
        with torch.no_grad():
            rho = self.rho(batch, log_prob)
            emphasis = self.emphasis(batch, rho, traces)
        loss = self.actor_loss(batch.with_extras(rho=rho, emphasis=emphasis), log_prob)
        loss = self.with_traced_gradient(loss, batch, log_prob, traces)
        self.actor_optimizer.step(loss - self.settings.entropy_weight * entropy)
        mix_targets(self.settings, self.critics_target)
        metrics = {"actor_loss": loss, "entropy": entropy, "rho": batch.mean(rho), "emphasis": batch.mean(emphasis)}
        stepped = batch.weight > 0
        return metrics, {name: torch.where(stepped, new, before[name]) for name, new in traces.items()}

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())

    def value(self, obs: Obs) -> Tensor:
        value: Tensor = self.critics["value"](obs)
        return value
