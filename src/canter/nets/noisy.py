"""Layers that draw noise, but only in a block that hands them a `Random`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from canter.core.random import Random
from canter.nets.layers import overriding_attributes


class NoisyLinear(nn.Linear):
    """Weights with factorised Gaussian noise (Fortunato et al. 2018). Outside `using_weight_noise`, their means."""

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / inputs**0.5))
        self.noise: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.noise is None:
            return super().forward(input)
        input_noise, output_noise = self.noise
        # Equal to a product with the perturbed weights, which this never has to form.
        shift = nn.functional.linear(input * input_noise, self.weight_sigma, self.bias_sigma)
        return super().forward(input) + shift * output_noise


@contextmanager
def using_weight_noise(module: nn.Module, random: Random) -> Iterator[None]:
    """Draws fresh noise for each noisy layer of the module, and holds it for the block."""
    layers = [layer for layer in module.modules() if isinstance(layer, NoisyLinear)]
    for layer in layers:
        input_noise, output_noise = random.normal((layer.in_features,)), random.normal((layer.out_features,))
        layer.noise = _signed_root(input_noise), _signed_root(output_noise)
    try:
        yield
    finally:
        for layer in layers:
            layer.noise = None


def _signed_root(x: Tensor) -> Tensor:
    return x.sign() * x.abs().sqrt()


class Dropout(nn.Module):
    """Zeroes a share of its input inside `using_dropout`, afresh in each pass, and does nothing elsewhere."""

    random: Random | None = None

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        if self.random is None:
            return x
        return torch.where(self.random.uniform(x.shape) < self.share, 0, x * (1 / (1 - self.share)))


def using_dropout(module: nn.Module, random: Random) -> AbstractContextManager[None]:
    """In the block, the module's `Dropout` layers are active."""
    return overriding_attributes(module, Dropout, random=random)
