"""Slow copies of networks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from canter.state.outline import Outline
from canter.state.unregistered import Follower, frozen_copy


class Target(nn.Module):
    """A frozen copy of a network, called like it, that follows it when told to."""

    online: nn.Module
    network: Any  # Of the online network's class.

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network = frozen_copy(online)
        self._attributes = Follower.of(online)
        vars(self)["online"] = online  # Not a submodule: its weights are stored, and trained, elsewhere.

    def forward(self, *inputs: Any) -> Any:
        """The slow copy's output."""
        return self.network(*inputs)

    @torch.no_grad()
    def follow(self, tau: float = 1.0) -> None:
        """Mixes a share `tau` of the online weights into the copy's. Buffers and other attributes are copied whole."""
        for mine, online in zip(self.network.parameters(), self.online.parameters(), strict=True):
            if tau == 1:
                mine.copy_(online)
            elif online.requires_grad:
                mine.lerp_(online, tau)
        for my_buffer, online_buffer in zip(self.network.buffers(), self.online.buffers(), strict=True):
            my_buffer.copy_(online_buffer)
        if self._attributes is not None:
            self._attributes.follow(self.network, self.online, tau)


def copies_in(target: Target) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of its tensors, with the online one that it follows."""
    mine, online = (Outline({"self": each}).of_kind("tensor") for each in (target.network, target.online))
    return ((tensor, online[place]) for place, tensor in mine.items() if place in online)
