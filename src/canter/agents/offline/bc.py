"""Behaviour cloning (Pomerleau 1988). With a teacher, whose action is the label whoever acted, it is DAgger (Ross et
al. 2011).

On logs it holds some episodes out, and ends with the weights that predicted those best.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from canter.agents.agent import Agent
from canter.agents.overrides import Scalar
from canter.agents.settings import Rate, ReplaySettings
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Positive, Within
from canter.core.spaces import Spaces
from canter.experience.batches import TEACHER_ACTION
from canter.experience.experience import CloningNeeds, Experience, Needs
from canter.maths.cloning import cloning_loss
from canter.nets.heads import PolicyNetwork, linear_gaussians
from canter.nets.layers import evaluating
from canter.nets.target import Target

_CHECK_EVERY_UPDATES, _CHECKED_BATCHES = 200, 8
_OF_REWARDS = ("n_step", "priority_exponent", "hindsight", "curiosity", "risk_aversion", "clip_reward")


class BC(Agent):
    """Does as the data or a teacher do, for any actions. It needs no rewards."""

    class Settings(ReplaySettings):
        lr: Rate = Schedule("1e-3:0")
        hidden: tuple[int, ...] = (128, 128)
        normalize_reward: bool = False
        least_std: Positive = 0.01  # The smallest deviation of the cloned continuous actions.
        held_out_share: Annotated[float, Within(0, 0.5)] = 0.1  # The share of episodes kept for validation.
        best_share: Annotated[float, Within(0, 1, open_low=True)] = 1.0  # Clone only this share, the best by return.

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | dict.fromkeys(_OF_REWARDS, "cloning learns from no rewards; use iql")

        def needs(self) -> Needs:
            cloning = CloningNeeds(held_out_share=self.held_out_share, best_share=self.best_share)
            return replace(super().needs(), cloning=cloning)

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        body = self.make_body()
        self.actor = PolicyNetwork(body, self.make_head(body.features, spaces.policy_outputs), spaces, log_std=-1.0)
        self.best = Target(self.actor)
        self.optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        policy = self.actor(obs)
        return Decision(policy.mode() if greedy else policy.sample(random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        for _ in range(self.settings.updates_per_round):
            metrics = self.update(self.sample(experience), experience.random)
            if experience.held_out and (experience.crossed(_CHECK_EVERY_UPDATES) or experience.is_last):
                batches = (experience.held_out.sample(self.settings.batch_size) for _ in range(_CHECKED_BATCHES))
                now, best = torch.stack([self.log_probs(batch) for batch in batches]).mean(0)
                if now >= best:
                    self.best.follow()
                elif experience.is_last:
                    self.actor.load_state_dict(self.best.network.state_dict())
                metrics = metrics | {"held_out_log_prob": now}
            yield metrics

    def actor_loss(self, batch: Batch) -> Scalar:
        """Minus the log-probability of the logged action, or of the teacher's."""
        action = batch.extras.get(TEACHER_ACTION, batch.action)
        return batch.mean(cloning_loss(self.actor(batch.obs), action, self.settings.least_std))

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """One step on that loss."""
        loss = self.actor_loss(batch)
        self.optimizer.step(loss)
        return {"actor_loss": loss}

    @tensor_only
    def log_probs(self, batch: Batch) -> Tensor:
        """The mean log-probability of the actions: now, and by the best weights so far. -> [2]."""
        with evaluating(self):
            return torch.stack([batch.mean(each(batch.obs).log_prob(batch.action)) for each in (self.actor, self.best)])

    def gaussian_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return linear_gaussians(self)

    def inspect(self, obs: Obs) -> dict[str, Tensor]:
        return dict(self.actor(obs).describe())
