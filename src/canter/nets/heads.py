"""The networks of actor-critics: a body, and a head that says what its features mean."""

import torch
from torch import Tensor, nn

from canter.core.records import Obs, checked_mask
from canter.core.spaces import Spaces
from canter.maths.distributions import (
    Categorical,
    ClippedGaussian,
    Distribution,
    Gaussian,
    Hybrid,
    MultiCategorical,
    SoftChoices,
    SquashedGaussian,
)
from canter.maths.masks import ILLEGAL, mask_scores
from canter.nets.actions import ActionMap, ChoiceGrid
from canter.nets.body import Body
from canter.nets.layers import orthogonal
from canter.nets.pointers import ChoosingNetwork, point

_LOG_STD_RANGE = (-20, 2)


class ValueNetwork(nn.Module):
    """The value of an observation. -> [...]."""

    output = 0  # Which of the head's outputs is the value.

    def __init__(self, body: Body, outputs: int = 1) -> None:
        super().__init__()
        self.body, self.head = body, orthogonal(nn.Linear(body.features, outputs), gain=1)

    def forward(self, obs: Obs) -> Tensor:
        return self.read(self.body(obs))

    def read(self, features: Tensor) -> Tensor:
        value: Tensor = self.head(features)
        return value[..., self.output]


class HorizonValues(ValueNetwork):
    """A value for each horizon from 1 step to `count`. Called, it gives that of `horizon`."""

    def __init__(self, body: Body, count: int, horizon: int) -> None:
        super().__init__(body, count)
        self.output = horizon - 1

    def all_horizons(self, obs: Obs) -> Tensor:
        values: Tensor = self.head(self.body(obs))
        return values


class DistributionBuilder(nn.Module):
    """Reads a head's outputs as a distribution over any action space: categorical choices, and Gaussian numbers."""

    bounds: Tensor | None  # Of the numbers, as the agent counts them: [2, D].

    def __init__(self, spaces: Spaces, clipped: bool = False) -> None:
        """With `clipped`, the greedy numbers allow for the clipping of samples to their bounds."""
        super().__init__()
        bounds = ActionMap(spaces, "any").agent_bounds() if clipped and spaces.numbers else None
        self.register_buffer("bounds", bounds, persistent=False)
        self.logits, one_choice = sum(spaces.choices), len(spaces.choices) == 1 and not spaces.numbers
        self.grid = ChoiceGrid(spaces.choices) if spaces.choices and not one_choice else None
        self.needs_mask = spaces.masked

    def build(self, output: Tensor, log_std: Tensor | None, mask: Tensor | None) -> Distribution:
        """`output` has each choice's logits, and then the means."""
        mask = checked_mask(mask, self.needs_mask)
        if self.grid is None:
            return Categorical(mask_scores(output, mask)) if log_std is None else self.gaussian(output, log_std)
        choices = MultiCategorical(self.grid(mask_scores(output[..., : self.logits], mask), ILLEGAL))
        return choices if log_std is None else Hybrid(choices, self.gaussian(output[..., self.logits :], log_std))

    def gaussian(self, mean: Tensor, log_std: Tensor) -> Gaussian:
        return Gaussian(mean, log_std) if self.bounds is None else ClippedGaussian(mean, log_std, *self.bounds)


class PolicyNetwork(ChoosingNetwork):
    """A distribution over any action space, in which the deviation of numbers is learned apart from the observation."""

    def __init__(
        self, body: Body, head: nn.Module, spaces: Spaces, log_std: float = 0.0, clipped: bool = False
    ) -> None:
        super().__init__(body)
        self.head, self.distributions = head, DistributionBuilder(spaces, clipped)
        self.log_std = nn.Parameter(torch.full((spaces.numbers,), log_std)) if spaces.numbers else None

    def forward(self, obs: Obs) -> Distribution:
        features, keys = self.encode(obs)
        return self.read(features, obs.mask, keys)

    def read(self, features: Tensor, mask: Tensor | None, keys: Tensor | None = None) -> Distribution:
        return self.distributions.build(point(self.head(features), keys), self.log_std, mask)


class BoundedMeans(nn.Module):
    """A policy's head, with the means that follow its logits kept within [-1, 1]."""

    def __init__(self, layer: nn.Module, logits: int) -> None:
        super().__init__()
        self.layer, self.logits = layer, logits

    def forward(self, features: Tensor) -> Tensor:
        output = self.layer(features)
        return torch.cat([output[..., : self.logits], output[..., self.logits :].tanh()], -1)


class SquashedPolicyNetwork(nn.Module):
    """A distribution over [-1, 1] whose deviation depends on the observation."""

    def __init__(self, body: Body, head: nn.Module) -> None:
        """The head gives the means, and then the logarithms of the deviations."""
        super().__init__()
        self.body, self.head = body, head

    def forward(self, obs: Obs) -> SquashedGaussian:
        mean, log_std = self.head(self.body(obs)).chunk(2, -1)
        return SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))


class SoftChoiceNetwork(ChoosingNetwork):
    """The same for actions that have choices. The head gives their logits, and then any means and log deviations."""

    def __init__(self, body: Body, head: nn.Module, spaces: Spaces) -> None:
        super().__init__(body)
        self.head, self.sizes, self.numbers, self.needs_mask = head, spaces.choices, spaces.numbers, spaces.masked
        self.grid = ChoiceGrid(spaces.choices) if len(spaces.choices) > 1 or spaces.numbers else None

    def forward(self, obs: Obs) -> SoftChoices:
        features, keys = self.encode(obs)
        logits, numbers = point(self.head(features), keys), None
        if self.numbers:
            logits, mean, log_std = logits.split_with_sizes([sum(self.sizes), self.numbers, self.numbers], -1)
            numbers = SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))
        logits = mask_scores(logits, checked_mask(obs.mask, self.needs_mask))
        choices = Categorical(logits) if self.grid is None else MultiCategorical(self.grid(logits, ILLEGAL))
        return SoftChoices(choices, self.sizes, numbers)


def linear_gaussians(module: nn.Module) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Of each policy network in it whose means are linear: its last weights, its biases and its `log_std`."""
    return [
        (actor.head.weight.T, actor.head.bias, actor.log_std)
        for actor in module.modules()
        if type(actor) is PolicyNetwork and type(actor.head) is nn.Linear and actor.log_std is not None
    ]
