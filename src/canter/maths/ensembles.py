"""What keeps the members of an ensemble apart, and what their disagreement says. Members are the last axis, N."""

from torch import Tensor

from canter.maths.indexing import one_hot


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
