"""Normalisations, and FlashSAC's residual networks (Kim et al. 2026), whose weights are held at a fixed length.

Each of those is one network on [..., width], or with `members` that many, on [K, B, width].
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from canter.nets.layers import ACTIVATIONS, Activation, overriding_attributes

_MOMENTUM = 0.01

_EXPANSION = 4
_FIRST_ITERATIONS = 15


def feature_shape(width: int, members: int | None) -> tuple[int, ...]:
    """The shape of a weight for each feature."""
    return (width,) if members is None else (members, 1, width)


class BatchNorm(nn.Module):
    """Batch normalisation (Ioffe and Szegedy 2015). Outside `using_batch_statistics` it uses its running statistics.

    It ignores `train()` and `eval()`, since one update passes through the same network in both ways.
    """

    mean: Tensor
    variance: Tensor
    uses_batch_statistics = False
    eps = 1e-5

    def __init__(self, width: int, members: int | None = None) -> None:
        super().__init__()
        shape, self.first_axis = feature_shape(width, members), int(members is not None)
        self.scale, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        if not self.uses_batch_statistics:
            return (x - self.mean) * (self.scale / (self.variance + self.eps).sqrt()) + self.shift
        axes, rows = tuple(range(self.first_axis, x.dim() - 1)), x.numel() // self.mean.numel()
        mean = x.mean(axes).view(self.mean.shape)
        centred = x - mean
        variance = centred.square().mean(axes).view(self.mean.shape)
        deviation = (variance + self.eps).sqrt()
        scale, shift = self.affine(mean.detach(), deviation.detach())
        self.mean.lerp_(mean.detach(), _MOMENTUM)
        self.variance.lerp_(variance.detach() * (rows / max(rows - 1, 1)), _MOMENTUM)
        return centred * (scale / deviation) + shift

    def affine(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """What scales and shifts a batch with these statistics, once it is standardised."""
        return self.scale, self.shift


class BatchRenorm(BatchNorm):
    """Batch renormalisation (Ioffe 2017): after some batches, corrects each toward the running statistics."""

    batches: Tensor
    eps = 1e-3

    def __init__(self, width: int, members: int | None = None, *, warmup_batches: int) -> None:
        super().__init__(width, members)
        self.warmup_batches = warmup_batches
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def affine(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        running_deviation, is_warm = (self.variance + self.eps).sqrt(), self.batches >= self.warmup_batches
        ratio = torch.where(is_warm, (deviation / running_deviation).clamp(1 / 3, 3), 1.0)
        offset = torch.where(is_warm, ((mean - self.mean) / running_deviation).clamp(-5, 5), 0.0)
        self.batches += 1
        return self.scale * ratio, self.scale * offset + self.shift


def using_batch_statistics(module: nn.Module) -> AbstractContextManager[None]:
    """In the block, the module's `BatchNorm`s use each batch's statistics, and move their running ones."""
    return overriding_attributes(module, BatchNorm, uses_batch_statistics=True)


class RMSNorm(nn.Module):
    """Divides each row by its root mean square (Zhang and Sennrich 2019)."""

    def __init__(self, width: int, members: int | None = None) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(feature_shape(width, members)))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.scale


class SpectralConv2d(nn.Conv2d):
    """Divides its weights, with a row for each output, by their largest singular value (Miyato et al. 2018).

    A pass that trains them takes one step of power iteration. Any other changes nothing.
    """

    direction: Tensor  # The estimate of the first left singular vector.

    def __init__(self, inputs: int, outputs: int, kernel: int, padding: int = 0) -> None:
        super().__init__(inputs, outputs, kernel, padding=padding)
        self.register_buffer("direction", torch.randn(outputs))
        for _ in range(_FIRST_ITERATIONS):
            self._iterate()

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.weight.requires_grad:
            self._iterate()
        result: Tensor = self._conv_forward(input, self.normalized_weight(), self.bias)
        return result

    def normalized_weight(self) -> Tensor:
        # A copy, since a second pass may move the direction before the first one's gradient is taken.
        return self.weight * _inverse_length(self._pulled_back(self.direction.clone()))

    @torch.no_grad()
    def _iterate(self) -> None:
        pushed = (self.weight.flatten(1) * self._pulled_back(self.direction)).sum(1)
        self.direction.copy_(pushed * _inverse_length(pushed))

    def _pulled_back(self, direction: Tensor) -> Tensor:
        return (direction[:, None] * self.weight.flatten(1)).sum(0)


def _inverse_length(vector: Tensor) -> Tensor:
    return vector.square().sum().clamp(min=1e-24).rsqrt()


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
