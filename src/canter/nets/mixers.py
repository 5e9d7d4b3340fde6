"""A team's value from its members': VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018).

It never falls when a member's value rises, so the team's best action is each member's own best, and acting needs no
mixer. In a batch, the M members of a team lie side by side along the last axis.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.records import Obs
from canter.nets.body import Body

MixerKind = Literal["vdn", "qmix"]
PRESENT = "team_present"  # In `obs.carry`, [..., M] bool: which members of this one's team have a value here.
_WIDTH = 32


def presence(obs: Obs) -> Tensor:
    """[..., teams, M]."""
    flags = obs.carry[PRESENT]
    return torch.unflatten(flags, -2, (-1, flags.shape[-1]))[..., 0, :]


def team_mean(values: Tensor, obs: Obs) -> Tensor:
    """For each member, the mean over those of its team who are present. [..., teams * M] -> the same."""
    present = presence(obs)
    total = torch.where(present, values.view_as(present), 0).sum(-1) / present.sum(-1).clamp(min=1)
    return total[..., None].expand_as(present).flatten(-2)


class VDN(nn.Module):
    """The sum."""

    def forward(self, q: Tensor, obs: Obs) -> Tensor:
        """For each member, the value of its team. Those who are away count as 0. [..., teams * M] -> the same."""
        present = presence(obs)
        return self.mix(torch.where(present, q.view_as(present), 0), obs)[..., None].expand_as(present).flatten(-2)

    def mix(self, q: Tensor, obs: Obs) -> Tensor:
        """[..., teams, M] -> [..., teams]."""
        return q.sum(-1)


class QMIX(VDN):
    """A network on the members' values, whose weights are computed from the state, and are never negative.

    The state is the mean of what `body` makes of each member's observation. Unlike in the paper, a member's row of the
    first layer comes from its own features beside the state, so that no weight depends on the team's size.
    """

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body
        self.of_member, self.of_state = nn.Linear(body.features, _WIDTH), nn.Linear(body.features, 3 * _WIDTH + 1)

    def mix(self, q: Tensor, obs: Obs) -> Tensor:
        features = torch.where(presence(obs)[..., None], self.body(obs).unflatten(-2, q.shape[-2:]), 0)
        shared, bias, second, value = self.of_state(features.mean(-2)).split(_WIDTH, -1)
        first = self.of_member(features) + shared[..., None, :]  # [..., M, width]
        hidden = nn.functional.elu((q[..., None] * first.abs()).sum(-2) + bias)
        mixed: Tensor = (hidden * second.abs()).sum(-1) + value[..., 0]
        return mixed


def make_mixer(kind: MixerKind, make_body: Callable[..., Body]) -> VDN:
    """`make_body` is the agent's. Like a critic, QMIX also sees the `critic_only` keys."""
    return VDN() if kind == "vdn" else QMIX(make_body((2 * _WIDTH,), critic=True))
