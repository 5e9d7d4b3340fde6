"""The networks of actor-critics: a body, and a head that says what its features mean."""

import torch
from torch import Tensor, nn

from canter.core.records import Obs
from canter.core.spaces import Spaces
from canter.maths.distributions import Categorical, Distribution, Gaussian, Hybrid, MultiCategorical, SquashedGaussian
from canter.maths.masks import ILLEGAL, mask_scores
from canter.nets.actions import ChoiceGrid
from canter.nets.body import Body
from canter.nets.layers import orthogonal


class ValueNetwork(nn.Module):
    """The value of an observation. -> [...]."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body, self.head = body, orthogonal(nn.Linear(body.features, 1), gain=1)

    def forward(self, obs: Obs) -> Tensor:
        return self.read(self.body(obs))

    def read(self, features: Tensor) -> Tensor:
        value: Tensor = self.head(features)
        return value[..., 0]


class PolicyNetwork(nn.Module):
    """A distribution over any action space: categorical choices, and Gaussian numbers with a learned deviation."""

    def __init__(self, body: Body, head: nn.Module, spaces: Spaces, log_std: float = 0.0) -> None:
        """The head gives `spaces.policy_outputs` numbers: each choice's logits, and then the means."""
        super().__init__()
        self.body, self.head, self.logits = body, head, sum(spaces.choices)
        self.log_std = nn.Parameter(torch.full((spaces.numbers,), log_std)) if spaces.numbers else None
        one_choice = len(spaces.choices) == 1 and not spaces.numbers
        self.grid = ChoiceGrid(spaces.choices) if spaces.choices and not one_choice else None

    def forward(self, obs: Obs) -> Distribution:
        return self.read(self.body(obs), obs.mask)

    def read(self, features: Tensor, mask: Tensor | None) -> Distribution:
        output = self.head(features)
        if self.grid is None:
            return Categorical(mask_scores(output, mask)) if self.log_std is None else Gaussian(output, self.log_std)
        choices = MultiCategorical(self.grid(mask_scores(output[..., : self.logits], mask), ILLEGAL))
        return choices if self.log_std is None else Hybrid(choices, Gaussian(output[..., self.logits :], self.log_std))


class SquashedPolicyNetwork(nn.Module):
    """A distribution over [-1, 1] whose deviation depends on the observation."""

    def __init__(self, body: Body, head: nn.Module) -> None:
        """The head gives the means, and then the logarithms of the deviations."""
        super().__init__()
        self.body, self.head = body, head

    def forward(self, obs: Obs) -> SquashedGaussian:
        mean, log_std = self.head(self.body(obs)).chunk(2, -1)
        return SquashedGaussian(mean, log_std.clamp(-20, 2))
