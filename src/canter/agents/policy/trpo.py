"""Trust region policy optimisation (Schulman et al. 2015), with generalised advantages.

The line search tries all of its lengths and keeps the first that is good, so that the update has no branch.
"""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from canter.agents.overrides import Scalar
from canter.agents.policy.base import ActorCritic
from canter.agents.settings import Rate, SmallCount
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.ranks import mean_over_ranks
from canter.core.records import Batch, Metrics
from canter.core.schedule import Schedule
from canter.core.settings import Count, Positive, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.distributions import Distribution, kl_divergence
from canter.maths.losses import flat_gradient, standardize, td_error
from canter.maths.natural_gradient import hessian_product, natural_step
from canter.nets.layers import evaluating
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target


class Placer(Optimizer):
    """Sets its weights to given values, as a line search must."""

    @torch.no_grad()
    def place(self, flat: Tensor) -> None:
        for weight, values in self.per_weight(flat):
            weight.copy_(values)


class TRPO(ActorCritic):
    """One natural-gradient step on each rollout, of a bounded divergence, for any actions."""

    class Settings(ActorCritic.Settings):
        rollout_steps: int = 256
        batch_size: int = 128  # Transitions in one update of the critic. The actor's has the whole rollout.
        lr: Rate = Schedule(1e-3)  # The critic's learning rate.
        epochs: Count = 10  # The critic's passes over each rollout.
        max_kl: Rate = Schedule(0.01)  # The mean KL divergence from the old policy that a step may have.
        damping: Positive = 0.1  # Added to the diagonal of the Fisher matrix.
        cg_steps: SmallCount = 15  # Iterations of the conjugate gradients that find the step's direction.
        search_steps: Annotated[int, Within(1, 32)] = 10  # How many step lengths the line search tries.
        search_factor: Annotated[float, Within(0.01, 0.99)] = 0.8  # The line search's backtracking factor.

        def inapplicable(self) -> dict[str, str]:
            apart = "actor and critic take steps of different kinds, so they share nothing; use ppo"
            return super().inapplicable() | dict.fromkeys(("shared", "value_weight"), apart)

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self.old_actor, self.actor_optimizer = Target(self.actor), Placer(self.actor.parameters())
        self.critic_optimizer = self.make_optimizer(self.critic.parameters(), self.settings.lr)

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        rollout, random = experience.rollout, experience.random
        targets = self.target(rollout.batch)
        metrics = self.update_actor(rollout.as_one_batch(**targets), random)
        for _ in range(self.settings.epochs):
            for batch in rollout.minibatches(self.settings.batch_size, **targets):
                yield metrics | self.update_critics(batch, random)
                metrics = {}

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Scalar:
        """Minus the surrogate. `log_ratio` is the logarithm of each action's new probability over its old.

        `batch.extras["advantage"]` is already standardised.
        """
        return -batch.mean(log_ratio.exp() * batch.extras["advantage"])

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Half the squared error of the critic's `value`."""
        return batch.mean(td_error(value, batch.extras["return_"]).square() / 2)

    def measure(self, batch: Batch, old: Distribution) -> Metrics:
        """The actor as it now is. `loss` is what its step descends."""
        policy = self.actor(batch.obs)
        actor_loss = self.actor_loss(batch, policy.log_prob(batch.action) - batch.extras["log_prob"])
        entropy, kl = batch.mean(policy.entropy()), batch.mean(kl_divergence(old, policy, batch.action))
        loss = actor_loss - self.settings.entropy_weight * entropy
        return {"loss": loss, "actor_loss": actor_loss, "entropy": entropy, "kl": kl}

    @tensor_only
    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        """The natural step and its line search, on the whole rollout."""
        settings, weights = self.settings, self.actor_optimizer.weights
        batch = batch.with_extras(advantage=standardize(batch.extras["advantage"], batch.weight))
        self.old_actor.follow()
        with evaluating(self):  # Every pass must meet the same function, so nothing is dropped out.
            old, start = self.old_actor(batch.obs), torch.cat([weight.flatten() for weight in weights])

            def divergence() -> Tensor:
                return batch.mean(kl_divergence(old, self.actor(batch.obs), batch.action))

            def fisher_product(vector: Tensor) -> Tensor:
                return hessian_product(divergence, weights, vector) + settings.damping * vector

            # 1. The step that gains most, if the loss were linear and the divergence quadratic.
            with torch.enable_grad():
                before = self.measure(batch, old)
                ascent = -mean_over_ranks(flat_gradient(before["loss"], weights))
            self.actor_optimizer.log_gradient(ascent)
            step = natural_step(fisher_product, ascent, settings.max_kl, settings.cg_steps)
            # 2. The longest share of it that really gains and stays within the region, or else none.
            kept = {name: each.detach() for name, each in before.items()} | {"step_share": step.new_zeros(())}
            for share in (settings.search_factor**k for k in range(settings.search_steps)):
                self.actor_optimizer.place(start + share * step)
                tried = self.measure(batch, old) | {"step_share": step.new_full((), share)}
                is_good = (kept["step_share"] == 0) & (tried["loss"] < kept["loss"]) & (tried["kl"] <= settings.max_kl)
                kept = {name: torch.where(is_good, tried[name], each) for name, each in kept.items()}
            self.actor_optimizer.place(start + kept["step_share"] * step)
        return {name: each for name, each in kept.items() if name != "loss"}

    @tensor_only
    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        """One step on a minibatch."""
        loss = self.critic_loss(batch, self.critic(batch.obs))
        self.critic_optimizer.step(loss)
        return {"critic_loss": loss}
