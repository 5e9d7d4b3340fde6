"""Layers, and the few ways to stack and initialise them. Those that draw noise do so only in a block that asks."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from canter.core.random import Random
from canter.state.unregistered import all_layers

Module = TypeVar("Module", bound=nn.Module)
Linear = Callable[[int, int], nn.Module]
Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "leaky_relu"]
ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}


def mlp(
    widths: Sequence[int], activation: Activation, linear: Linear = nn.Linear, layer_norm: bool = False
) -> nn.Sequential:
    """A linear layer, a normalisation if asked for, and an activation between each two neighbouring widths."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
    return layers


def orthogonal(module: Module, gain: float = math.sqrt(2)) -> Module:
    """Gives the module's linear and convolutional layers orthogonal weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


@contextmanager
def overriding_attributes(module: nn.Module, kind: type[nn.Module], **attributes: Any) -> Iterator[None]:
    """In the block, the module's layers of this kind have these attributes. Afterwards the class's defaults apply."""
    layers = [vars(layer) for layer in module.modules() if isinstance(layer, kind)]
    for layer in layers:
        layer.update(attributes)
    try:
        yield
    finally:
        for layer, name in itertools.product(layers, attributes):
            layer.pop(name, None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradients, no dropout, and frozen batch statistics. Afterwards each layer has the mode that it had."""
    training = [layer for layer in all_layers(module) if layer.training] if module.training else []
    for layer in training:
        vars(layer)["training"] = False
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in training:
            vars(layer)["training"] = True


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


def avoid_fused_attention(module: nn.Module) -> None:
    """Keeps its layers from the fused kernels that PyTorch uses only in evaluation mode.

    Unlike learning and compiled code, those zero padded rows, give NaN for a step that may see nothing, and take a bias
    for a mask.
    """
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
        if isinstance(layer, nn.MultiheadAttention):
            layer.register_forward_pre_hook(_with_additive_masks, with_kwargs=True)


def _with_additive_masks(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def additive(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.bool):
            return value
        return torch.zeros_like(value, dtype=(args[0] if args else kwargs["query"]).dtype).masked_fill(value, -math.inf)

    return tuple(map(additive, args)), {name: additive(value) for name, value in kwargs.items()}
