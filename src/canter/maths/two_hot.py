"""Numbers of any size as distributions over fixed bins (Hafner et al. 2025)."""

import torch
from torch import Tensor


def symexp(x: Tensor) -> Tensor:
    """Linear near zero, and exponential far from it on both sides."""
    return x.sign() * x.abs().expm1()


def two_hot(x: Tensor, bins: Tensor) -> Tensor:
    """Shares each number between the two rising bins beside it, so that the mean is exact. [...], [N] -> [..., N]."""
    passed = ((x[..., None] - bins[:-1]) / (bins[1:] - bins[:-1])).clamp(0, 1)  # How much of each gap lies below it.
    one = torch.ones_like(passed[..., :1])
    return torch.cat([one, passed], -1) - torch.cat([passed, 1 - one], -1)
