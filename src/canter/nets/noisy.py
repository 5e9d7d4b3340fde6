"""Noisy layers (Fortunato et al. 2018), with factorised Gaussian noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from canter.core.random import Random


class NoisyLinear(nn.Linear):
    """A linear layer whose weights are perturbed inside `perturbed`, and are their means elsewhere."""

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / inputs**0.5))
        self.noise: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.noise is None:
            return super().forward(input)
        of_inputs, of_outputs = self.noise
        # Equal to a product with the perturbed weights, which this never has to form.
        shift = nn.functional.linear(input * of_inputs, self.weight_sigma, self.bias_sigma)
        return super().forward(input) + shift * of_outputs


@contextmanager
def perturbed(module: nn.Module, random: Random) -> Iterator[None]:
    """Draws fresh noise for each noisy layer of the module, and holds it for the block."""
    layers = [layer for layer in module.modules() if isinstance(layer, NoisyLinear)]
    for layer in layers:
        of_inputs, of_outputs = random.normal((layer.in_features,)), random.normal((layer.out_features,))
        layer.noise = _signed_root(of_inputs), _signed_root(of_outputs)
    try:
        yield
    finally:
        for layer in layers:
            layer.noise = None


def _signed_root(x: Tensor) -> Tensor:
    return x.sign() * x.abs().sqrt()
