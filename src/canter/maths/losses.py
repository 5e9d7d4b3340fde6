"""Pieces of losses and of their gradients. A loss gives one value per sample, for the caller to weight."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from canter.core.ranks import mean_over_ranks, sum_over_ranks


def select(scores: Tensor, action: Tensor) -> Tensor:
    """The score of each sample's action. [..., A], [...] -> [...]."""
    return scores.gather(-1, action[..., None])[..., 0]


def select_row(table: Tensor, index: Tensor) -> Tensor:
    """Each sample's row, such as its action's distribution. [..., A, N], [...] -> [..., N]."""
    return table.gather(-2, index[..., None, None].expand(*index.shape, 1, table.shape[-1]))[..., 0, :]


def one_hot(index: Tensor, count: int) -> Tensor:
    """[...] -> [..., count] bool."""
    return index[..., None] == torch.arange(count, device=index.device)


def double_q_value(next_q: Tensor, next_q_target: Tensor) -> Tensor:
    """Online values choose, target values score (van Hasselt et al. 2016). [..., A], [..., A] -> [...]."""
    return select(next_q_target, next_q.argmax(-1))


def td_error(value: Tensor, target: Tensor) -> Tensor:
    """Target minus estimate; gradients reach only `value`. [K, ...] or [...], and [...] -> as `value`."""
    if value.shape != target.shape and value.shape[1:] != target.shape:
        raise ValueError(
            f"The target has shape {tuple(target.shape)}, but the values have {tuple(value.shape)}. "
            "It needs one value per sample: look for a [B, 1] that met a [B]."
        )
    return target.detach() - value


def huber(error: Tensor) -> Tensor:
    """Half the square within 1 of zero, and linear beyond."""
    slope = error.detach().clamp(-1, 1)
    return slope * (error - slope / 2)


def saturation(action: Tensor) -> Tensor:
    """Zero within 0.975 of zero. Beyond, it grows as the square of what a tanh was given. [..., D] -> [...]."""
    flatness = -(1 - action.square() + 1e-6).log()  # Minus the logarithm of the tanh's slope.
    return (flatness - 3).relu().square().sum(-1)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """PPO's pessimistic objective, to be maximised (Schulman et al. 2017, equation 7)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)  # type: ignore[arg-type]


def is_clipped(log_ratio: Tensor, clip: Tensor | float) -> Tensor:
    """1 where the ratio of new to old probability is further than `clip` from 1, and otherwise 0."""
    return ((log_ratio.exp() - 1).abs() > clip).to(log_ratio.dtype)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old || new) that is never negative."""
    return log_ratio.expm1() - log_ratio


def standardize(x: Tensor, weight: Tensor) -> Tensor:
    """Zero mean and unit sample deviation over the entries that have weight. A lone entry is left as it is."""
    count = sum_over_ranks((weight > 0).sum())
    centred = x - mean_over_ranks((weight * x).mean())
    variance = mean_over_ranks((weight * centred.square()).mean()) * count / (count - 1).clamp(min=1)
    return torch.where(count > 1, centred / (variance.sqrt() + 1e-8), x)


def gradients(value: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
    """One for each weight, with zeros for those that are frozen or that the value does not depend on."""
    free = [weight for weight in weights if weight.requires_grad]
    found = iter(torch.autograd.grad(value, free, create_graph=create_graph, materialize_grads=True) if free else ())
    return [next(found) if weight.requires_grad else torch.zeros_like(weight) for weight in weights]


def flat_gradient(value: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    """The `gradients` of all P weights as one vector. -> [P]."""
    return torch.cat([each.flatten() for each in gradients(value, weights, create_graph)])


def per_sample_gradients(values: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The gradient of each value in all P weights, from one batched pass whose work grows with N². [N] -> [N, P]."""
    one_each = torch.eye(len(values), dtype=values.dtype, device=values.device)
    grads = torch.autograd.grad(values, weights, one_each, retain_graph=True, allow_unused=True, is_grads_batched=True)
    rows = (
        values.new_zeros(len(values), weight.numel()) if grad is None else grad
        for weight, grad in zip(weights, grads, strict=True)
    )
    return torch.cat([each.reshape(len(values), -1) for each in rows], -1)


def folded_gradient(value: Tensor, weights: Iterable[Tensor], size: int) -> Tensor:
    """The gradient in all weights that are not frozen, cut into pieces of one size that are added up. -> [size]."""
    free = [weight for weight in weights if weight.requires_grad]
    if not (free and value.requires_grad):
        return value.new_zeros(size)
    flat = flat_gradient(value, free)
    return torch.cat([flat, flat.new_zeros(-len(flat) % size)]).reshape(-1, size).sum(0)
