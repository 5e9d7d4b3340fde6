"""An ensemble of actors, and a learned model in which their proposals are searched."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.core.records import Obs
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble
from canter.nets.layers import Activation, mlp


def _concatenate(latent: Tensor, action: Tensor) -> Tensor:
    """The action may have further axes in front."""
    return torch.cat([latent.expand(*action.shape[:-1], -1), action], -1)


class LatentModel(nn.Module):
    """An action's value, its reward and its successor, all from a latent state."""

    def __init__(
        self,
        latent: int,
        numbers: int,
        hidden: Sequence[int],
        activation: Activation,
        layer_norm: bool,
        can_search: bool,
    ) -> None:
        """Without `can_search`, it has only the value: no reward and no successor."""
        super().__init__()
        widths = [latent + numbers, *hidden]
        self.value_head = mlp(widths, activation, layer_norm=layer_norm).append(nn.Linear(widths[-1], 1))
        if can_search:
            self.reward_head = mlp(widths, activation, layer_norm=layer_norm).append(nn.Linear(widths[-1], 1))
            self.drift, self.effect = nn.Linear(latent, latent), nn.Linear(latent + numbers, latent)

    def value(self, latent: Tensor, action: Tensor) -> Tensor:
        value: Tensor = self.value_head(_concatenate(latent, action))
        return value[..., 0]

    def reward(self, latent: Tensor, action: Tensor) -> Tensor:
        reward: Tensor = self.reward_head(_concatenate(latent, action))
        return reward[..., 0]

    def successor(self, latent: Tensor, action: Tensor) -> Tensor:
        drifted: Tensor = latent + self.drift(latent).tanh()
        return drifted + self.effect(_concatenate(drifted, action)).tanh()  # type: ignore[no-any-return]


class SearchNetwork(nn.Module):
    """Called, it gives the latent state."""

    def __init__(self, body: Body, actors: Ensemble, model: LatentModel, gamma: float) -> None:
        super().__init__()
        self.body, self.actors, self.model, self.gamma = body, actors, model, gamma

    def forward(self, obs: Obs) -> Tensor:
        latent: Tensor = self.body(obs)
        return latent

    def propose(self, latent: Tensor) -> Tensor:
        """[..., F] -> [K, ..., D]."""
        actions: Tensor = self.actors(latent)
        return actions.tanh()

    def search(self, latent: Tensor, action: Tensor, depth: int) -> Tensor:
        """The action's value after `depth` steps of the model, along the best proposals. All leaves are one batch."""
        if depth == 0:
            return self.model.value(latent, action)
        successor = self.model.successor(latent, action)
        with torch.no_grad():
            proposals = self.propose(successor)
        return self.model.reward(latent, action) + self.gamma * self.search(successor, proposals, depth - 1).amax(0)
