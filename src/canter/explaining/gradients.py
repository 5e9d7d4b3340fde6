"""The size of each layer's gradient. Optimisers sum the squares inside their steps, but only once they are asked to."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from canter.nets.optimizers import Optimizer


def optimizers_of(agent: nn.Module) -> list[Optimizer]:
    return [each for each in agent.modules() if isinstance(each, Optimizer) and each.weights]


def measure_gradients(agent: nn.Module) -> None:
    """From now on. The sums are an attribute of each optimiser, so a checkpoint has them."""
    for optimizer in optimizers_of(agent):
        if optimizer.gradient_sums is None:
            optimizer.gradient_sums = optimizer.weights[0].new_zeros(len(optimizer.weights) + 1, dtype=torch.float64)


def stop_measuring_gradients(agent: nn.Module) -> None:
    for optimizer in optimizers_of(agent):
        vars(optimizer).pop("gradient_sums", None)


def take_gradient_norms(agent: nn.Module) -> dict[str, float]:
    """For each layer that has been stepped since the last call: the root mean square of its gradient's length."""
    layers, squares = _layer_names(agent), defaultdict[str, float](float)
    for optimizer in optimizers_of(agent):
        if optimizer.gradient_sums is None:
            continue
        *sums, steps = optimizer.gradient_sums.tolist()
        optimizer.gradient_sums.zero_()
        for weight, total in zip(optimizer.weights, sums, strict=True):
            if steps and weight.requires_grad:
                squares[layers.get(weight, "others")] += total / steps
    return {f"grad_norm/{layer}": math.sqrt(square) for layer, square in squares.items()}


def _layer_names(agent: nn.Module) -> dict[Tensor, str]:
    """A weight that lies beside layers, as `log_std` does, counts as a layer of its own."""
    names: dict[Tensor, str] = {}
    for name, weight in agent.named_parameters():
        owner = name.rpartition(".")[0]
        names[weight] = name if any(True for _ in agent.get_submodule(owner).children()) else owner
    return names
