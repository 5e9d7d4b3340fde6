"""Networks and tables that value actions: every discrete one at once, or a continuous one in an ensemble."""

import math

import torch
from torch import Tensor, nn

from canter.core.errors import SettingError
from canter.core.records import Batch, Obs, checked_mask
from canter.core.spaces import Spaces
from canter.maths.masks import mask_combinations
from canter.maths.returns import midpoints
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble
from canter.nets.layers import Linear
from canter.nets.pointers import ChoosingNetwork, key_of, point

_MOST_ENTRIES = 10**7


class Dueling(nn.Module):
    """A value, plus advantages that average zero over the actions (Wang et al. 2016). -> [..., actions * width]."""

    def __init__(self, features: int, actions: int, width: int, linear: Linear) -> None:
        super().__init__()
        self.shape = (actions, width)
        self.value, self.advantage = linear(features, width), linear(features, actions * width)

    def forward(self, features: Tensor) -> Tensor:
        advantage = self.advantage(features).unflatten(-1, self.shape)
        q: Tensor = self.value(features)[..., None, :] + advantage - advantage.mean(-2, keepdim=True)
        return q.flatten(-2)


class QNetwork(ChoosingNetwork):
    """The value of every combination of choices, with illegal ones far below the rest. -> [..., A]."""

    def __init__(self, body: Body, head: nn.Module, spaces: Spaces) -> None:
        super().__init__(body)
        self.head, self.choices, self.scores = head, spaces.choices, spaces.scores
        self.needs_mask = spaces.masked

    def forward(self, obs: Obs) -> Tensor:
        features, keys = self.encode(obs)
        return self.masked(point(self.head(features), keys), obs)

    def rows(self, features: Tensor, keys: Tensor | None) -> Tensor:
        """Of a head with several outputs for each action. -> [..., A, N]."""
        rows: Tensor = self.head(features).unflatten(-1, (self.scores, -1))
        return rows if keys is None else keys @ rows

    def masked(self, q: Tensor, obs: Obs) -> Tensor:
        return mask_combinations(q, checked_mask(obs.mask, self.needs_mask), self.choices)


class CategoricalNetwork(QNetwork):
    """For each action, probabilities of returns on a fixed grid of atoms. Called, it gives their means."""

    atoms: Tensor

    def __init__(self, body: Body, head: nn.Module, spaces: Spaces, atoms: Tensor) -> None:
        super().__init__(body, head, spaces)
        self.register_buffer("atoms", atoms)

    def logits(self, obs: Obs) -> Tensor:
        """[..., A, N]."""
        return self.rows(*self.encode(obs))

    def forward(self, obs: Obs) -> Tensor:
        return self.masked((self.logits(obs).softmax(-1) * self.atoms).sum(-1), obs)


class QuantileNetwork(QNetwork):
    """For each action, N quantiles of the return. Called, it gives their means."""

    def quantiles(self, obs: Obs) -> Tensor:
        """[..., A, N]."""
        return self.rows(*self.encode(obs))

    def forward(self, obs: Obs) -> Tensor:
        return self.masked(self.quantiles(obs).mean(-1), obs)


class ImplicitQuantileNetwork(QNetwork):
    """For each action, the return's quantile at any fraction. Called, it gives their mean over some fractions."""

    frequencies: Tensor
    even_fractions: Tensor
    _COSINES = 64

    def __init__(self, body: Body, head: nn.Module, spaces: Spaces, samples: int, risk: float) -> None:
        super().__init__(body, head, spaces)
        self.embed, self.risk = nn.Linear(self._COSINES, body.features), risk
        self.register_buffer("frequencies", math.pi * torch.arange(1, self._COSINES + 1), persistent=False)
        self.register_buffer("even_fractions", midpoints(samples), persistent=False)

    def quantiles(self, obs: Obs, fractions: Tensor) -> Tensor:
        """Fractions [..., N] or [N] -> [..., A, N]."""
        embedded = self.embed((fractions[..., None] * self.frequencies).cos()).relu()
        features, keys = self.encode(obs)
        return point(self.head(features[..., None, :] * embedded), keys).transpose(-1, -2)

    def forward(self, obs: Obs, fractions: Tensor | None = None) -> Tensor:
        """Only the lowest share `risk` of the returns counts. Without fractions, they are evenly spaced."""
        fractions = self.even_fractions if fractions is None else fractions
        return self.masked(self.quantiles(obs, self.risk * fractions).mean(-1), obs)


class QTable(nn.Module):
    """A row for each combination of an observation's values, over all stacked frames. `Obs` [...] -> [..., A]."""

    values: Tensor
    starts: Tensor
    strides: Tensor

    def __init__(self, spaces: Spaces, frames: int, initial: float) -> None:
        super().__init__()
        self.leaves, self.choices, self.needs_mask = spaces.policy_leaves, spaces.choices, spaces.masked
        starts, strides, rows = [], [], 1
        for leaf in self.leaves:
            ranges = zip(leaf.starts, leaf.sizes, strict=True) if leaf.sizes else [(0, 2)] * leaf.size
            for start, size in list(ranges) * frames:
                starts.append(start)
                strides.append(rows)
                rows *= size
                if rows * spaces.combinations > _MOST_ENTRIES:
                    raise SettingError(
                        f"A table for these observations would have over {_MOST_ENTRIES:,} entries. Use dqn."
                    )
        self.register_buffer("values", torch.full((rows, spaces.combinations), initial))
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def row(self, obs: Obs) -> Tensor:
        digits = [obs.leaves[leaf.name].flatten(-1 - len(leaf.shape)).long() for leaf in self.leaves]
        return ((torch.cat(digits, -1) - self.starts) * self.strides).sum(-1)

    def forward(self, obs: Obs) -> Tensor:
        return mask_combinations(self.values[self.row(obs)], checked_mask(obs.mask, self.needs_mask), self.choices)

    def add(self, obs: Obs, action: Tensor, change: Tensor) -> None:
        """Changes that fall on the same entry are averaged, so that a learning rate of 1 never overshoots."""
        entry = (self.row(obs) * self.values.shape[1] + action).flatten()
        self.values.view(-1).scatter_add_(0, entry, change.flatten() / (entry == entry[:, None]).sum(-1))


class Critics(ChoosingNetwork):
    """K heads on one body, each of which reads the features and then the action.

    Called with actions [..., D], it gives their values [K, ...]; with several for each observation, [..., M, D],
    it gives [K, ..., M].
    """

    def __init__(self, body: Body, head: Ensemble) -> None:
        super().__init__(body)
        self.head = head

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
        features, keys = self.encode(obs)
        if action.dim() > features.dim():
            features = features[..., None, :].expand(*action.shape[:-1], -1)
        return torch.cat([features, key_of(action, keys)], -1)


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
