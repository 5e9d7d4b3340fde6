"""Keeping illegal actions out of maxima, softmaxes and draws."""

import torch
from torch import Tensor

from canter.core.random import Random

# Finite, because minus infinity turns an entropy into NaN, and small enough to square in float32.
ILLEGAL = -1e8


def mask_scores(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or action values with the illegal ones far below all others. [..., A] -> [..., A]."""
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)


def is_legal(scores: Tensor) -> Tensor:
    """The mask that `mask_scores` applied."""
    return scores != ILLEGAL


def mask_combinations(scores: Tensor, mask: Tensor | None, choices: tuple[int, ...]) -> Tensor:
    """As `mask_scores`, for a score of each combination of choices, which is legal if each of its choices is.

    The mask is [..., sum(choices)]. The scores are [..., prod(choices)], or several rows of those for each sample.
    """
    if mask is None:
        return scores
    combined, *others = mask.split_with_sizes(choices, -1)
    for other in others:
        combined = (combined[..., :, None] & other[..., None, :]).flatten(-2)
    return mask_scores(scores, combined if scores.dim() == mask.dim() else combined[..., None, :])


def uniform_choice(legal: Tensor, random: Random) -> Tensor:
    """One of the legal actions, each as likely as the others. [..., A] bool -> [...]."""
    return torch.where(legal, random.uniform(legal.shape), -1.0).argmax(-1)


def epsilon_greedy(q: Tensor, epsilon: Tensor | float, random: Random) -> Tensor:
    """A best action, or with probability `epsilon` any legal one. Ties are broken at random. [..., A] -> [...]."""
    explore = random.uniform(q.shape[:-1]) < epsilon
    best = ~(q < q.amax(-1, keepdim=True))  # Unlike ==, this leaves a legal choice when the values are NaN.
    return uniform_choice(is_legal(q) & (best | explore[..., None]), random)
