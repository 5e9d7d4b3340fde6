"""Ensembles of networks that value a continuous action, as a number or as a distribution."""

import torch
from torch import Tensor, nn

from canter.core.records import Batch, Obs
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble


class Critics(nn.Module):
    """K heads on one body, each of which reads the features and then the action.

    Called with actions [..., D], it gives their values [K, ...]; with several for each observation, [..., M, D],
    it gives [K, ..., M].
    """

    def __init__(self, body: Body, head: Ensemble) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, obs: Obs, action: Tensor) -> Tensor:
        return self.value_of(self.outputs(obs, action))

    def value_of(self, outputs: Tensor) -> Tensor:
        """What a head's outputs mean. [..., O] -> [...]."""
        return outputs.flatten(-2)

    def outputs(self, obs: Obs, action: Tensor) -> Tensor:
        """[K, ..., O]."""
        outputs: Tensor = self.head(self._inputs(obs, action))
        return outputs

    def jointly(self, batch: Batch, next_action: Tensor) -> Tensor:
        """The outputs for both ends of each transition, from one pass with one set of statistics. [2, K, ..., O]."""
        both = torch.stack([self._inputs(batch.obs, batch.action), self._inputs(batch.next_obs, next_action)])
        outputs: Tensor = self.head(both)
        return outputs.transpose(0, 1)

    def paired(self, obs: Obs, actions: Tensor) -> Tensor:
        """Critic k values only action k mod M. [..., M, D] -> [K / M, ..., M]."""
        inputs = self._inputs(obs, actions).movedim(-2, 0)
        repeats = self.head.members // len(inputs)
        values = self.value_of(self.head.each(inputs.expand(repeats, *inputs.shape).flatten(0, 1)))
        return values.reshape(repeats, *inputs.shape[:-1]).movedim(1, -1)

    def _inputs(self, obs: Obs, action: Tensor) -> Tensor:
        features = self.body(obs)
        if action.dim() > features.dim():
            features = features[..., None, :].expand(*action.shape[:-1], -1)
        return torch.cat([features, action], -1)


class QuantileCritics(Critics):
    """Each head gives quantiles of the return, and the value is their mean."""

    def value_of(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)


class CategoricalCritics(Critics):
    """Each head gives the logits of returns on a fixed grid of atoms, and the value is their mean."""

    atoms: Tensor

    def __init__(self, body: Body, head: Ensemble, atoms: Tensor) -> None:
        super().__init__(body, head)
        self.register_buffer("atoms", atoms)

    def value_of(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.atoms).sum(-1)
