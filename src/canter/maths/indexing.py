"""Picking each sample's own entry out of a batch."""

import torch
from torch import Tensor


def select(scores: Tensor, action: Tensor) -> Tensor:
    """The score of each sample's action. [..., A], [...] -> [...]."""
    return scores.gather(-1, action[..., None])[..., 0]


def select_row(table: Tensor, index: Tensor) -> Tensor:
    """Each sample's row, such as its action's distribution. [..., A, N], [...] -> [..., N]."""
    return table.gather(-2, index[..., None, None].expand(*index.shape, 1, table.shape[-1]))[..., 0, :]


def one_hot(index: Tensor, count: int) -> Tensor:
    """[...] -> [..., count] bool."""
    return index[..., None] == torch.arange(count, device=index.device)
