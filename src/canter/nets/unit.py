"""FlashSAC's residual networks (Kim et al. 2026), whose weights are held at a fixed length.

With `members`, each is that many networks, on [K, B, ...].
"""

import torch
from torch import Tensor, nn

from canter.nets.layers import ACTIVATIONS, Activation
from canter.nets.norms import BatchNorm, RMSNorm, feature_shape

_EXPANSION = 4


class UnitLinear(nn.Module):
    """A linear layer that starts orthogonal. `project_weights` gives each output's weights length one."""

    def __init__(self, inputs: int, outputs: int, members: int | None = None, *, bias: bool = False) -> None:
        super().__init__()
        weights = torch.stack([nn.init.orthogonal_(torch.empty(inputs, outputs)) for _ in range(members or 1)])
        self.weight = nn.Parameter(weights if members else weights[0])
        self.bias = nn.Parameter(torch.zeros(feature_shape(outputs, members))) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int, activation: Activation, members: int | None) -> None:
        super().__init__()
        for inputs, outputs in ((width, _EXPANSION * width), (_EXPANSION * width, width)):
            self.extend([UnitLinear(inputs, outputs, members), BatchNorm(outputs, members), ACTIVATIONS[activation]()])

    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + change


def unit_trunk(
    inputs: int, width: int, blocks: int, activation: Activation, members: int | None = None
) -> list[nn.Module]:
    """The layers from [..., inputs] to [..., width]."""
    layers = [BatchNorm(inputs, members), UnitLinear(inputs, width, members)]
    return [*layers, *(ResidualBlock(width, activation, members) for _ in range(blocks)), RMSNorm(width, members)]


@torch.no_grad()
def project_weights(module: nn.Module) -> None:
    """Gives each output of a `UnitLinear` weights of length one, and each normalisation's a mean square of one."""
    for layer in module.modules():
        if isinstance(layer, UnitLinear):
            _divide_by_root([layer.weight], layer.weight.square().sum(-2, keepdim=True))
        elif isinstance(layer, BatchNorm):
            squares = layer.scale.square() + layer.shift.square()
            _divide_by_root([layer.scale, layer.shift], squares.mean(-1, keepdim=True))
        elif isinstance(layer, RMSNorm):
            _divide_by_root([layer.scale], layer.scale.square().mean(-1, keepdim=True))


def _divide_by_root(weights: list[Tensor], square: Tensor) -> None:
    factor = square.clamp(min=1e-16).rsqrt()
    for weight in weights:
        weight.mul_(factor)
