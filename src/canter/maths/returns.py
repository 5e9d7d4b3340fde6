"""Returns: along time, which is always the first axis, and their distributions on atoms or quantiles."""

import torch
from torch import Tensor

from canter.maths.losses import huber, select


def discounted_sum(term: Tensor, factor: Tensor) -> Tensor:
    """Solves x[t] = term[t] + factor[t] * x[t + 1], with nothing after the end. [T, ...] -> [T, ...].

    Each pass doubles how far every entry has looked ahead, so the graph grows with log T, not with T.
    """
    reach = 1
    while reach < len(term):
        beyond = torch.zeros_like(term[:reach])
        term = term + factor * torch.cat([term[reach:], beyond])
        factor = factor * torch.cat([factor[reach:], beyond])
        reach *= 2
    return term


def generalized_advantage(
    reward: Tensor, discount: Tensor, continues: Tensor, value: Tensor, next_value: Tensor, gae_lambda: Tensor | float
) -> Tensor:
    """Schulman et al. 2016. `discount` stops the bootstrap; `continues` only stops the trace. All [T, N]."""
    error = reward + discount * next_value - value
    return discounted_sum(error, gae_lambda * discount * continues)


def lengthened_advantage(
    advantage: Tensor, discount: Tensor, continues: Tensor, gae_lambda: Tensor | float, longer: Tensor | float
) -> Tensor:
    """The advantages with the trace `longer`, from those with `gae_lambda`. All [T, N]."""
    onward, next_advantage = discount * continues, torch.cat([advantage[1:], torch.zeros_like(advantage[:1])])
    return discounted_sum(advantage - gae_lambda * onward * next_advantage, longer * onward)


def lambda_return(reward: Tensor, discount: Tensor, continues: Tensor, next_value: Tensor, trace: float) -> Tensor:
    """Mixes each successor's value with its own return, by `trace`: one-step at 0, n-step at 1. All [T, N]."""
    onward = trace * continues.to(reward.dtype)
    return discounted_sum(reward + discount * (1 - onward) * next_value, discount * onward)


def value_on_arrival(q: Tensor, ending: Tensor | float, option: Tensor) -> Tensor:
    """U of Bacon et al. 2017: the option goes on, or with probability `ending` the best one takes over.

    [..., K], [..., K], [...] -> [...].
    """
    return select((1 - ending) * q + ending * q.amax(-1, keepdim=True), option)


def munchausen_bonus(q: Tensor, action: Tensor, temperature: float) -> Tensor:
    """The action's log-probability times the temperature, and no less than -1 (Vieillard et al. 2020).

    The policy is the softmax of the values over the temperature. [..., A], [...] -> [...].
    """
    return (temperature * select((q / temperature).log_softmax(-1), action)).clamp(-1, 0)


def soft_value(q: Tensor, temperature: float) -> Tensor:
    """The expected value of the policy `softmax(q / temperature)`, plus its entropy times the temperature.

    [..., A] -> [...].
    """
    return temperature * (q / temperature).logsumexp(-1)


def soft_quantiles(quantiles: Tensor, q: Tensor, temperature: float) -> Tensor:
    """The same for each quantile, under the policy of `q`. [..., A, N], [..., A] -> [..., N]."""
    log_prob = (q / temperature).log_softmax(-1)[..., None]
    return (log_prob.exp() * (quantiles - temperature * log_prob)).sum(-2)


PAIRWISE_TENSORS = 4  # How many of shape [..., N, M] `quantile_loss` holds at once.


def project(returns: Tensor, probabilities: Tensor, low: float, high: float) -> Tensor:
    """Shares each return's probability between the two atoms beside it, of N from `low` to `high`. All [..., N]."""
    last = returns.shape[-1] - 1
    position = (returns.clamp(low, high) - low) * (last / (high - low))
    # The upper neighbour is always one further, so a return that lands on an atom keeps its mass.
    below = position.nan_to_num().floor().clamp(max=last - 1)
    upper_share, index = position - below, below.long()
    lower = torch.zeros_like(probabilities).scatter_add(-1, index, probabilities * (1 - upper_share))
    return lower.scatter_add(-1, index + 1, probabilities * upper_share)


def cross_entropy(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy to the target, and the KL divergence, which unlike it can reach zero. [..., N] -> [...]."""
    loss = -(target * logits.log_softmax(-1)).sum(-1)
    return loss, loss + (target * target.clamp(min=1e-30).log()).sum(-1)


def midpoints(count: int, device: torch.device | None = None) -> Tensor:
    """The fractions in the middle of `count` equal slices of [0, 1]."""
    return (torch.arange(count, device=device) + 0.5) / count


def quantile_loss(quantiles: Tensor, fractions: Tensor, targets: Tensor, smooth: bool = True) -> Tensor:
    """Summed over the N quantiles and averaged over the M targets. [..., N], [..., N] or [N], [..., M] -> [...]."""
    error = targets.detach()[..., None, :] - quantiles[..., None]
    asymmetry = (fractions[..., None] - (error < 0).to(error.dtype)).abs()
    return (asymmetry * (huber(error) if smooth else error.abs())).mean(-1).sum(-1)


def window_means(quantiles: Tensor, windows: int) -> Tensor:
    """The means of equal runs of quantiles, from the lowest to the highest. [..., N] -> [..., windows]."""
    return torch.stack([window.mean(-1) for window in quantiles.chunk(windows, -1)], -1)
