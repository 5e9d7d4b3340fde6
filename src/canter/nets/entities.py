"""Layers over entities that come in any number and any order. `present` [..., N] says which are not padding.

Padding is removed with `where` and never multiplied away, since 0 times NaN is NaN.
"""

import torch
from torch import Tensor, nn

from canter.maths.masks import ILLEGAL
from canter.nets.layers import mlp

_HEADS = 2


def pool(entities: Tensor, present: Tensor) -> Tensor:
    """Their mean, their maximum and the logarithm of their count; all zeros for none. [..., N, F] -> [..., 2F + 1]."""
    count, is_there = present.to(entities.dtype).sum(-1, keepdim=True), present[..., None]
    mean = torch.where(is_there, entities, 0.0).sum(-2) / count.clamp(min=1)
    most = torch.where(is_there, entities, ILLEGAL).max(-2).values
    return torch.cat([mean, torch.where(count > 0, most, 0.0), (1 + count).log()], -1)


def at_nodes(nodes: Tensor, index: Tensor) -> Tensor:
    """For each edge, the row of one of its nodes. [B, N, F], [B, M] -> [B, M, F]."""
    return nodes.gather(1, index[..., None].expand(-1, -1, nodes.shape[-1]))


def sum_at_nodes(messages: Tensor, target: Tensor, like: Tensor) -> Tensor:
    """For each node, the sum of the messages that it is the `target` of. [B, M, F], [B, M] -> [B, N, F]."""
    return torch.zeros_like(like).scatter_add(1, target[..., None].expand_as(messages), messages)


class MessagePassing(nn.Module):
    """One round (Gilmer et al. 2017): each node takes in the sum of what comes along its incoming links."""

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__()
        self.norm, self.sender, self.receiver = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.edge = nn.Linear(edge_features, width, bias=False) if edge_features else None
        self.update = mlp([2 * width, width], "relu")

    def message(self, nodes: Tensor, edges: Tensor | None, links: Tensor) -> Tensor:
        """A layer on both nodes and the edge. Its nodes' shares are computed once, and not for each edge."""
        mixed = at_nodes(self.sender(nodes), links[..., 0]) + at_nodes(self.receiver(nodes), links[..., 1])
        return (mixed if self.edge is None else mixed + self.edge(edges)).relu()

    def forward(self, nodes: Tensor, edges: Tensor | None, links: Tensor, linked: Tensor) -> Tensor:
        """Nodes [B, N, F]; edges [B, M, E], with their `links` [B, M, 2] from a node to a node."""
        normed = self.norm(nodes)
        messages = torch.where(linked[..., None], self.message(normed, edges, links), 0.0)
        updated: Tensor = nodes + self.update(torch.cat([normed, sum_at_nodes(messages, links[..., 1], nodes)], -1))
        return updated


class SelfAttention(nn.Module):
    """A transformer block without positions, normalised before each part. [B, N, F] -> [B, N, F]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms, self.size = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), -(-width // _HEADS)
        self.project, self.merge = nn.Linear(width, 3 * _HEADS * self.size), nn.Linear(_HEADS * self.size, width)
        self.feed_forward = mlp([width, width], "relu").append(nn.Linear(width, width))

    def forward(self, entities: Tensor, present: Tensor) -> Tensor:
        projected = self.project(self.norms[0](entities)).reshape(-1, entities.shape[1], 3 * _HEADS, self.size)
        query, key, value = projected.transpose(1, 2).chunk(3, 1)
        scores = torch.where(present[:, None, None], query @ key.transpose(2, 3) / self.size**0.5, ILLEGAL)
        entities = entities + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        fed: Tensor = entities + self.feed_forward(self.norms[1](entities))
        return fed
