"""Losses for doing as an example does. Each gives one value per sample."""

import math

import torch
from torch import Tensor

from canter.maths.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
    MultiCategorical,
    SoftChoices,
    SquashedGaussian,
)
from canter.maths.losses import one_hot, select
from canter.maths.masks import ILLEGAL


def cloning_loss(policy: Distribution | SquashedGaussian | SoftChoices, action: Tensor, noise: float = 0.0) -> Tensor:
    """Minus the log-probability of the action. With `noise`, of a teacher that errs, so that a clone still explores.

    Such a teacher's numbers have that deviation, and the square of it is the share of its choices made at random.
    """
    if isinstance(policy, Hybrid | SoftChoices):
        if policy.numbers is None:
            return cloning_loss(policy.choices, action, noise)
        count = policy.choices.log_probs.shape[-2]
        of_choices = cloning_loss(policy.choices, action[..., :count].long(), noise)
        return of_choices + cloning_loss(policy.numbers, action[..., count:], noise)
    if isinstance(policy, Gaussian | SquashedGaussian):
        spread = ((action - policy.mode()).square() + noise**2) * (-2 * policy.log_std).exp()
        return (spread / 2 + policy.log_std + math.log(2 * math.pi) / 2).sum(-1)
    if isinstance(policy, Categorical) and noise:
        loss = _divergence(policy.log_probs, action, noise**2)
        return loss.sum(-1) if isinstance(policy, MultiCategorical) else loss
    return -policy.log_prob(action)


def _divergence(log_probs: Tensor, action: Tensor, share: float) -> Tensor:
    """KL(teacher || policy), where the teacher draws this share of its choices from all that are legal."""
    legal = (log_probs > ILLEGAL / 2).float()
    teacher = (1 - share) * one_hot(action, log_probs.shape[-1]).float() + share * legal / legal.sum(-1, keepdim=True)
    return (teacher * (teacher.clamp(min=1e-30).log() - log_probs)).sum(-1)


def robust_cloning_loss(policy: Distribution, action: Tensor, degrees: float) -> Tensor:
    """As `cloning_loss`, less a constant, with Student's t for each Gaussian: it finds the usual, not the mean."""
    if isinstance(policy, Hybrid):
        count = policy.choices.log_probs.shape[-2]
        of_choices = cloning_loss(policy.choices, action[..., :count].long())
        return of_choices + robust_cloning_loss(policy.numbers, action[..., count:], degrees)
    if not isinstance(policy, Gaussian):
        return cloning_loss(policy, action)
    spread = (action - policy.mode()).square() * (-2 * policy.log_std).exp()
    return ((degrees + 1) / 2 * (1 + spread / degrees).log() + policy.log_std).sum(-1)


def margin_loss(q: Tensor, action: Tensor, margin: float) -> Tensor:
    """By how much the action's value falls short of leading by the margin (Hester et al. 2018). [..., A] -> [...]."""
    rivals = torch.where(one_hot(action, q.shape[-1]), q, q + margin)
    return select(rivals, rivals.argmax(-1)) - select(q, action)


def conservative_penalty(q: Tensor, action: Tensor) -> Tensor:
    """Lowers the values of all legal actions, and raises the logged one's (Kumar et al. 2020). [..., A] -> [...]."""
    return -select(q.log_softmax(-1), action)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The square, weighted by `expectile` where the target lies above, and by the rest where it lies below."""
    return torch.where(error < 0, 1 - expectile, expectile) * error.square()
