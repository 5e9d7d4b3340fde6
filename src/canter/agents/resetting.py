"""Puts layers back to new initial weights, in place (Nikishin et al. 2022).

The new weights come from a new build of the agent, since only its own code knows how each layer starts.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.seeds import GlobalGenerators
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target, copies_in
from canter.nets.torch_optimizers import TorchOptimizer, forget_state
from canter.state.outline import Outline
from canter.state.unregistered import all_layers

_SEEDS = 2**24  # As many as a uniform draw has values.


def reset_parts(
    agent: nn.Module, build: Callable[[], nn.Module], parts: Sequence[Any], random: Random, keep: float
) -> None:
    if not 0 <= keep <= 1:
        raise SettingError(f"keep={keep!r} is not valid: it is the share of the old weights, from 0 to 1.")
    outline = Outline({"self": agent})
    places = {tensor: place for place, tensor in outline.of_kind("tensor").items()}
    tensors = list(dict.fromkeys(tensor for part in parts for tensor in _tensors_of(part, agent)))
    if any(tensor not in places for tensor in tensors):
        raise SettingError("reset_weights was given a layer that the agent does not hold. Give one such as self.actor.")
    with GlobalGenerators(int(random.uniform((1,)).item() * _SEEDS)):
        built = Outline({"self": build()}).values
    fresh = {tensor: built.get(places[tensor]) for tensor in tensors}
    for tensor, new in fresh.items():
        if not isinstance(new, Tensor) or new.shape != tensor.shape:
            raise SettingError(
                f"{places[tensor]} cannot be reset, since a new agent has no such weight to copy. Build its layer in "
                "__init__; or draw it yourself, and then call the optimiser's `reset` with its weights."
            )
    held = list(outline.of_kind("object").values())
    pairs = [(tensor, tensor) for tensor in tensors]
    pairs += [pair for each in held if isinstance(each, Target) for pair in copies_in(each) if pair[1] in fresh]
    with torch.no_grad():
        for tensor, online in pairs:
            new = fresh[online].to(tensor)  # type: ignore[union-attr]
            tensor.copy_(new.lerp(tensor, keep) if keep and tensor.is_floating_point() else new)
    _reset_optimizers(held, tensors)


def _tensors_of(part: Any, agent: nn.Module) -> list[Tensor]:
    """Its trained weights, and the buffers of the layers that have those. Normalisers of inputs have none."""
    found = [part] if isinstance(part, Tensor) and part.is_leaf and part.requires_grad else []
    for layer in all_layers(part) if isinstance(part, nn.Module) else ():
        weights = [weight for weight in layer.parameters(recurse=False) if weight.requires_grad]
        is_norm = isinstance(layer, nn.modules.batchnorm._NormBase) and layer.training
        found += [*weights, *(layer.buffers(recurse=False) if (weights or is_norm) and layer is not agent else ())]
    if not any(tensor.requires_grad for tensor in found):
        raise SettingError(
            f"reset_weights was given a {type(part).__name__}, which has no weight that gradients train. Give it "
            "networks, layers or parameters, each as an argument. Their targets and optimisers follow by themselves."
        )
    return found


def _reset_optimizers(held: Iterable[Any], weights: list[Tensor]) -> None:
    optimizers = [each for each in held if isinstance(each, torch.optim.Optimizer)]
    adapted = [each.inner for each in optimizers if isinstance(each, TorchOptimizer)]
    for optimizer in optimizers:
        if isinstance(optimizer, Optimizer):
            optimizer.reset(weights)
        elif optimizer not in adapted:
            for weight in optimizer.state.keys() & weights:
                forget_state(optimizer, weight)
