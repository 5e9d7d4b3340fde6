"""SUNRISE (Lee et al. 2021): an ensemble of SAC learners, which explores and learns by their disagreement.

The members are one batched computation. They lie along the last axis, N, of every quantity for a sample.
"""

from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from canter.agents.acting import ActingOnly
from canter.agents.continuous.sac import SAC
from canter.agents.overrides import RowPerSample, Scalar
from canter.agents.settings import SmallCount
from canter.agents.targets import mix_targets
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.settings import NonNegative, Share, Within
from canter.core.spaces import Spaces
from canter.maths.losses import one_hot, select_row, td_error
from canter.nets.ensembles import EnsembleHead, EnsembleLinear, ensemble_mlp, using_only_member
from canter.nets.heads import SquashedPolicyNetwork
from canter.nets.values import Critics

Exploration = Literal["ucb", "random"]
Evaluation = Literal["mean", "random"]


class Sunrise(SAC):
    """An ensemble of SAC learners, for bounded continuous actions."""

    takes = "continuous"

    class Settings(SAC.Settings):
        members: SmallCount = 3  # How many learners there are, each with an actor, two critics and a temperature.
        mask_probability: Share = 0.5  # The chance that a member learns from a transition. One always does.
        backup_temperature: NonNegative = 20.0  # How steeply a target's weight falls as the critics disagree.
        disagreement: Literal["own-action", "each-action"] = "own-action"  # Which next actions critics compare at.
        exploration: ActingOnly[Exploration] = "ucb"  # The most promising proposal, or one member for each episode.
        optimism: ActingOnly[NonNegative] = 1.0  # What ucb adds to a proposal's mean value, in deviations.
        evaluation: ActingOnly[Evaluation] = "mean"  # The mean action, or a sample from a random member each step.
        member: ActingOnly[Annotated[int, Within(0)] | None] = None  # Only this one acts. They count from 0.

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.member is not None and self.member >= self.members:
                raise SettingError(f"There is no member={self.member}: they count from 0 to {self.members - 1}.")

        @property
        def critics_act(self) -> bool:
            return self.exploration == "ucb" and self.member is None

        def numbers_in_loss(self) -> int:
            compares_all = self.backup_temperature and self.disagreement == "each-action"
            return 2 * self.members**2 * max(self.critic_widths, default=0) if compares_all else 0

        def inapplicable(self) -> dict[str, str]:
            reasons = {} if self.exploration == "ucb" else {"optimism": 'it takes exploration="ucb"'}
            if self.member is not None:
                reasons = dict.fromkeys(("exploration", "optimism", "evaluation"), f"member {self.member} acts alone")
            if not self.backup_temperature:
                reasons["disagreement"] = "backup_temperature=0 ignores it"
            return super().inapplicable() | reasons

    critics: Critics

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        if settings.critics_act and spaces.policy_leaves != spaces.leaves:
            raise SettingError('critic_only cannot apply: ucb acts through the critics. Set exploration="random".')
        super().__init__(spaces, settings)
        self.log_alpha = nn.Parameter(self.log_alpha.detach().repeat(settings.members))
        self.alpha_optimizer = self.make_optimizer([self.log_alpha], self.settings.lr)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return EnsembleLinear(self.settings.members, features, outputs)

    def make_actor(self) -> nn.Module:
        """obs -> a SquashedGaussian of actions [..., N, D]."""
        settings, body = self.settings, self.make_body(hidden=())
        widths = [body.features, *settings.hidden, 2 * self.spaces.numbers]
        actors = ensemble_mlp(settings.members, widths, settings.activation, settings.layer_norm, head=self.make_head)
        return SquashedPolicyNetwork(body, EnsembleHead(actors))

    def make_critics(self) -> Critics:
        """Member i has critics i and N + i."""
        settings, body = self.settings, self.make_body(hidden=(), critic=not self.settings.critics_act)
        widths = [body.features + self.spaces.numbers, *settings.critic_widths, 1]
        return Critics(body, ensemble_mlp(2 * settings.members, widths, settings.activation, settings.layer_norm))

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """The member that plays the episode, one-hot and so all zeros at its start."""
        is_drawn = self.settings.exploration == "random" and self.settings.member is None
        return {"member": (self.settings.members,)} if is_drawn else {}

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        settings = self.settings
        with using_only_member(self.actor, settings.member):
            policy = self.actor(obs)
        if greedy and (settings.evaluation == "mean" or settings.member is not None):
            return Decision(policy.mode().mean(-2))
        proposals, _ = policy.sample(random)
        chosen = self.preference(obs, proposals, random, greedy).argmax(-1)
        mask = bootstrap_mask(random.uniform((*chosen.shape, settings.members)), settings.mask_probability)
        carry = {name: one_hot(chosen, settings.members).float() for name in self.carry_shapes()}
        return Decision(select_row(proposals, chosen), {"mask": mask}, carry)

    def preference(self, obs: Obs, proposals: Tensor, random: Random, greedy: bool) -> Tensor:
        """A score for each member's proposal, of which the highest is taken. [..., N, D] -> [..., N]."""
        if self.settings.critics_act and not greedy:
            q: Tensor = self.critics(obs, proposals)  # [2N, ..., N]
            return q.mean(0) + self.settings.optimism * q.std(0, correction=0)
        # The highest draw picks a member uniformly. Adding 2 keeps the episode's member, once there is one.
        draws = random.uniform(proposals.shape[:-1])
        return draws + 2 * obs.carry["member"] if "member" in obs.carry and not greedy else draws

    def with_next_values(self, batch: Batch, random: Random) -> Batch:
        """Adds the values of each member's next action, and a weight that falls as the target critics disagree."""
        action, log_prob = self.actor(batch.next_obs).sample(random)
        if self.settings.disagreement == "own-action":
            next_q = self.critics_target.network.paired(batch.next_obs, action)  # [2, ..., N]
            deviation = next_q.std((0, -1), correction=0)[..., None]
        else:
            every_q = self.critics_target(batch.next_obs, action)  # [2N, ..., N]
            next_q, deviation = every_q.unflatten(0, (2, -1)).diagonal(0, 1, -1), every_q.std(0, correction=0)
        weight = backup_weight(deviation, self.settings.backup_temperature)
        return batch.with_extras(next_q=next_q, next_log_prob=log_prob, backup_weight=weight)

    def target(self, batch: Batch, random: Random) -> RowPerSample:
        """Each member's own soft target. [..., N]."""
        next_value = batch.extras["next_q"].amin(0) - self.alpha * batch.extras["next_log_prob"]
        return batch.reward[..., None] + batch.discount[..., None] * next_value

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """`error` is [2, ..., N]. Each member learns from its own samples."""
        losses = batch.extras["backup_weight"] * error.square().sum(0) / 2
        return bootstrap_means(losses, batch.extras["mask"], batch.weight).sum()

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Scalar:
        """`action` is [..., N, D], and `log_prob` [..., N]."""
        losses = self.alpha * log_prob - self.critics.paired(batch.obs, action).amin(0)
        return bootstrap_means(losses, batch.extras["mask"], batch.weight).sum()

    def alpha_loss(self, entropy: Tensor) -> RowPerSample:
        """`entropy` is [..., N]. Each member's temperature learns from its own samples."""
        return super().alpha_loss(entropy)

    def update_critics(self, batch: Batch, random: Random) -> Metrics:
        with torch.no_grad():
            batch = self.with_next_values(batch, random)
            target, weight = self.target(batch, random), batch.extras["backup_weight"]
        q = self.critics(batch.obs, batch.action).unflatten(0, (2, -1)).movedim(1, -1)
        error = td_error(q, target)  # [2, B, N]
        loss = self.critic_loss(batch, error)
        self.critic_optimizer.step(loss)
        mix_targets(self.settings, self.critics_target)
        return {"critic_loss": loss, "backup_weight": weight.mean(), "priority": error.abs().mean((0, -1))}

    def update_alpha(self, batch: Batch, log_prob: Tensor) -> Metrics:
        entropy, weight = -log_prob.detach(), batch.weight / batch.weight.mean()
        if self.settings.learn_alpha:
            self.alpha_optimizer.step(bootstrap_means(self.alpha_loss(entropy), batch.extras["mask"], weight).sum())
        return {"entropy": (weight * entropy.mean(-1)).mean(), "alpha": self.alpha.mean()}

    def value(self, obs: Obs) -> Tensor:
        values = self.critics.paired(obs, self.actor(obs).mode()).amin(0)
        return values.mean(-1) if self.settings.member is None else values[..., self.settings.member]


def bootstrap_mask(draws: Tensor, probability: float) -> Tensor:
    """Which members learn from a sample: each with this probability, or if that leaves none, any one of them.

    `draws` are uniform, [..., N]. Always including the lowest changes nothing unless none is below the probability.
    """
    return (draws < probability) | one_hot(draws.argmin(-1), draws.shape[-1])


def bootstrap_means(losses: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """Each member's mean over its own samples, or zero if it has none. [..., N], [..., N], [...] -> [N].

    `weight` is a batch's, so it is zero on padding and makes up for that elsewhere.
    """
    is_real = (weight > 0)[..., None]
    own = (mask & is_real).flatten(0, -2).sum(0).clamp(min=1)
    return (weight[..., None] * mask * losses).flatten(0, -2).mean(0) * is_real.sum() / own


def backup_weight(deviation: Tensor, temperature: float) -> Tensor:
    """The weight of a target: one where the critics agree, and down to a half (Lee et al. 2021, equation 6)."""
    return (-temperature * deviation).sigmoid() + 0.5
