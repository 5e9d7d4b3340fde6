"""An agent's tensors as arrays, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.agents.agent import Agent
from canter.core.arrival import Array
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target


def whole_state(agent: Agent) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in agent.state_dict().items()}


def learned_weights(agent: Agent) -> dict[str, Array]:
    """The state without what only training needs: optimisers and targets."""
    modules = agent.named_modules(remove_duplicate=False)
    left_out = tuple(f"{name}." for name, module in modules if isinstance(module, Optimizer | Target))
    return {name: array for name, array in whole_state(agent).items() if not name.startswith(left_out)}


def schedule_values(agent: Agent) -> dict[str, Array]:
    """These may be missing from a subclass's weights, if it made a constant of a schedule."""
    return {name: array for name, array in whole_state(agent).items() if name.startswith("scheduled.")}


def mismatch(needed: Mapping[str, Array], given: Mapping[str, Any]) -> str | None:
    """The first reason why `given` cannot fill `needed`, or None if it can."""
    for name, array in needed.items():
        if not isinstance(given.get(name), np.ndarray):
            return f"there are no weights for {name}"
        if (given[name].shape, given[name].dtype) != (array.shape, array.dtype):
            return f"{name} is {given[name].dtype} {given[name].shape} there, and {array.dtype} {array.shape} here"
    return None


def surplus(needed: Mapping[str, Array], given: Mapping[str, Any]) -> str | None:
    """Names a weight in `given` that the networks of `needed` lack. Further networks and schedules are allowed."""
    networks = {name.partition(".")[0] for name in needed} - {"scheduled"}
    unused = (name for name in given if name not in needed and name.partition(".")[0] in networks)
    return next((f"this agent has no place for {name}" for name in unused), None)


def load_arrays(agent: Agent, arrays: Mapping[str, Array]) -> None:
    """Loads in place, since compiled code holds the storage. Targets that `arrays` lack follow their networks."""
    agent.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, strict=False)
    for name, module in agent.named_modules():
        if isinstance(module, Target) and not any(key.startswith(f"{name}.") for key in arrays):
            module.follow()
