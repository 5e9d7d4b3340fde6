"""Choosing one of any number of entities (Vinyals et al. 2015): a head gives a query, and each entity a key.

The query takes the place of a last layer's scores, and presence joins the mask, so no algorithm's equations change.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from canter.core.records import Obs
from canter.core.spaces import QUERY_SIZE, EntitySet
from canter.nets.body import Body


class ChoosingNetwork(nn.Module):
    """The base of networks that score discrete actions, which lets any of them follow `points_to`."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body
        self.key_layer = nn.Linear(body.entity_features, QUERY_SIZE - 1) if body.points_to else None

    def encode(self, obs: Obs) -> tuple[Tensor, Tensor | None]:
        """The body's features [..., F], and with `points_to` the keys [..., N, Q] to give to `point`.

        Keys average zero over the legal entities, and end in a 1. So a score is a value plus an advantage.
        """
        if self.key_layer is None:
            return self.body(obs), None
        features, entities = self.body.with_entities(obs)
        legal = obs.mask if obs.mask is not None else legal_entities(self.body.pointed_set, obs.leaves, None)
        keys, is_legal = self.key_layer(entities) / (QUERY_SIZE - 1) ** 0.5, legal[..., None]
        mean = torch.where(is_legal, keys, 0.0).sum(-2, keepdim=True) / is_legal.float().sum(-2, keepdim=True).clamp(
            min=1
        )
        return features, torch.cat([keys - mean, torch.ones_like(keys[..., :1])], -1)


def point(queries: Tensor, keys: Tensor | None) -> Tensor:
    """Each entity's score: [..., Q] -> [..., N], or [..., M, Q] -> [..., M, N]. Without keys, they are scores."""
    if keys is None:
        return queries
    return (queries[..., None, :] * keys).sum(-1) if queries.dim() < keys.dim() else queries @ keys.transpose(-1, -2)


def key_of(one_hot: Tensor, keys: Tensor | None) -> Tensor:
    """A choice as a network's input: the chosen entity's key. [..., N] -> [..., Q]. Without keys, it stays one-hot."""
    return one_hot if keys is None else (one_hot[..., None] * keys).sum(-2)


def legal_entities(entities: EntitySet | None, leaves: Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
    """Those that are in the newest frame, and that a mask allows. If none is: what it allows, or else the first row."""
    assert entities is not None
    present: Tensor = entities.presence(leaves)[..., -1, :]
    legal = present if mask is None else present & mask
    for fallback in ([] if mask is None else [mask]) + [torch.arange(entities.capacity, device=present.device) == 0]:
        legal = legal | (fallback & ~legal.any(-1, keepdim=True))
    return legal
