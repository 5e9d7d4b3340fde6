"""CrossQ (Bhatt et al. 2024): batch renormalisation takes the place of SAC's target networks."""

import functools
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.continuous.sac import SAC
from canter.agents.overrides import PerSample
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.settings import Count, CountOrZero, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.losses import td_error
from canter.nets.ensembles import EnsembleLinear, ensemble_mlp
from canter.nets.heads import SquashedPolicyNetwork
from canter.nets.norms import BatchRenorm, using_batch_statistics
from canter.nets.optimizers import Adam, Optimizer, Parameters
from canter.nets.values import Critics


class CrossQ(SAC):
    """SAC with batch renormalisation and no target networks, for bounded continuous actions."""

    takes = "continuous"

    class Settings(SAC.Settings):
        batch_size: Annotated[int, Within(2)] = 128
        actor_every_updates: Count = 3  # Updates of the critics for each of the actor and the temperature.
        adam_beta1: Annotated[float, Within(0, 0.999)] = 0.5  # The decay of Adam's mean gradient.
        renorm_after_batches: CountOrZero = 100_000  # Batches of plain batch normalisation, before renormalisation.

        def inapplicable(self) -> dict[str, str]:
            reasons = dict.fromkeys(("tau", "target_every_steps"), "it has no target networks; use sac")
            if self.optimizer not in ("adam", "radam"):
                reasons["adam_beta1"] = f"the optimiser is {self.optimizer}"
            return super().inapplicable() | reasons

    critics: Critics

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        del self.critics_target

    def make_layer(self, inputs: int, outputs: int, members: int | None = None) -> nn.Module:
        """Every linear layer has its input renormalised, the first included."""
        norm = BatchRenorm(inputs, members, warmup_batches=self.settings.renorm_after_batches)
        return nn.Sequential(norm, EnsembleLinear(members, inputs, outputs) if members else nn.Linear(inputs, outputs))

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return self.make_layer(features, outputs)

    def make_actor(self) -> nn.Module:
        body = self.make_body(linear=self.make_layer)
        return SquashedPolicyNetwork(body, self.make_head(body.features, 2 * self.spaces.numbers))

    def make_critics(self) -> Critics:
        settings, body = self.settings, self.make_body(hidden=(), critic=True)
        widths = [body.features + self.spaces.numbers, *settings.critic_widths, 1]
        linear = functools.partial(self.make_layer, members=2)
        return Critics(body, ensemble_mlp(2, widths, settings.activation, settings.layer_norm, linear=linear))

    def make_optimizer(self, parameters: Parameters, lr: Tensor) -> Optimizer:
        optimizer = super().make_optimizer(parameters, lr)
        if isinstance(optimizer, Adam):
            optimizer.betas = (self.settings.adam_beta1, optimizer.betas[1])
        return optimizer

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        for _ in range(self.settings.updates_per_round):
            batch = self.sample(experience)
            metrics = self.update_critics(batch, experience.random)
            if (experience.updates + 1) % self.settings.actor_every_updates == 0:
                metrics = metrics | self.update_actor(batch, experience.random)
            yield metrics

    def target(self, batch: Batch, random: Random) -> PerSample:
        """The soft Bellman target, from the critics' own values of the next action, which `batch.extras` has."""
        next_value = batch.extras["next_q"].amin(0) - self.alpha * batch.extras["next_log_prob"]
        return batch.reward + batch.discount * next_value

    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with torch.no_grad():
            next_action, log_prob = self.actor(batch.next_obs).sample(random)
        # Old actions and the actor's differ in distribution. In one pass, the statistics are those of the mixture.
        with using_batch_statistics(self.critics):
            q, next_q = self.critics.value_of(self.critics.jointly(batch, next_action))
        error = td_error(q, self.target(batch.with_extras(next_q=next_q, next_log_prob=log_prob), random))
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        return {"critic_loss": loss, "priority": error.abs().mean(0)}

    def update_actor(self, batch: Batch, random: Random) -> Metrics:
        with using_batch_statistics(self.actor):
            return super().update_actor(batch, random)
