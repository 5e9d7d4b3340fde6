"""Munchausen targets (Vieillard et al. 2020), whose policy is the softmax of the values over a temperature."""

from torch import Tensor

from canter.maths.indexing import select


def munchausen_bonus(q: Tensor, action: Tensor, temperature: float) -> Tensor:
    """The action's log-probability times the temperature, and no less than -1. [..., A], [...] -> [...]."""
    return (temperature * select((q / temperature).log_softmax(-1), action)).clamp(-1, 0)


def soft_value(q: Tensor, temperature: float) -> Tensor:
    """The policy's expected value, plus its entropy times the temperature. [..., A] -> [...]."""
    return temperature * (q / temperature).logsumexp(-1)


def soft_quantiles(quantiles: Tensor, q: Tensor, temperature: float) -> Tensor:
    """The same for each quantile, under the policy of `q`. [..., A, N], [..., A] -> [..., N]."""
    log_prob = (q / temperature).log_softmax(-1)[..., None]
    return (log_prob.exp() * (quantiles - temperature * log_prob)).sum(-2)
