"""A copy of an agent that acts while the agent itself learns."""

import itertools
from collections.abc import Mapping

import torch

from canter.agents.agent import Agent
from canter.core.arrival import Array
from canter.nets.optimizers import Optimizer


class Snapshot:
    """Follows all of the agent's tensors but its optimisers', in place, since compiled code holds their storage."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent.clone()
        self._links = {
            f"{path}.{name}": (tensor, original, name)
            for (path, copy), original in zip(self.agent.named_modules(), agent.modules(), strict=True)
            if not isinstance(copy, Optimizer)
            for name, tensor in itertools.chain(copy.named_parameters(recurse=False), copy.named_buffers(recurse=False))
        }

    @torch.no_grad()
    def refresh(self) -> None:
        for tensor, original, name in self._links.values():
            tensor.copy_(getattr(original, name))

    def state_dict(self) -> dict[str, Array]:
        return {path: tensor.numpy(force=True) for path, (tensor, _, _) in self._links.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        for path, (tensor, _, _) in self._links.items():
            tensor.copy_(torch.from_numpy(state[path]))
