"""Gradients that are not those of one loss."""

from collections.abc import Sequence

import torch
from torch import Tensor


def per_sample_gradients(values: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The gradient of each value in all P weights, from one batched pass whose work grows with N². [N] -> [N, P]."""
    one_each = torch.eye(len(values), dtype=values.dtype, device=values.device)
    grads = torch.autograd.grad(values, weights, one_each, retain_graph=True, allow_unused=True, is_grads_batched=True)
    rows = (
        values.new_zeros(len(values), weight.numel()) if grad is None else grad
        for weight, grad in zip(weights, grads, strict=True)
    )
    return torch.cat([each.reshape(len(values), -1) for each in rows], -1)
