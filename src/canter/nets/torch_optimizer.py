"""The adapter for `torch.optim` optimisers."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from canter.nets.optimizers import Optimizer


class TorchOptimizer(Optimizer):
    """Any `torch.optim` optimiser, with its state held in buffers from the start."""

    def __init__(self, inner: torch.optim.Optimizer, max_grad_norm: float | None = None) -> None:
        super().__init__((weight for group in inner.param_groups for weight in group["params"]), max_grad_norm)
        self.inner = inner
        self.entries: list[tuple[int, str, bool]] = []  # Which weight, which key, and whether it is a tensor.
        for index, state in enumerate(self._starting_state()):
            for key, value in state.items():
                self.entries.append((index, key, isinstance(value, Tensor)))
                self.register_buffer(f"state{index}_{key}", torch.as_tensor(value))
        self._lend_state()

    def _lend_state(self) -> None:
        """Points the inner optimiser's state at this module's buffers."""
        for (index, key, is_tensor), buffer in zip(self.entries, self.buffers(), strict=True):
            self.inner.state[self.weights[index]][key] = buffer if is_tensor else buffer.item()

    def move(self, gradient: Tensor) -> None:
        self._lend_state()  # Again, since a change of device replaces buffers.
        for weight, part in self.per_weight(gradient):
            weight.grad = part
        self.inner.step()
        self.zero_grad()
        for (index, key, _), buffer in zip(self.entries, self.buffers(), strict=True):
            if (value := self.inner.state[self.weights[index]][key]) is not buffer:
                buffer.copy_(torch.as_tensor(value))

    def _starting_state(self) -> list[dict[str, Any]]:
        """Optimisers make their state in their first step, so watch a copy take one."""
        twin, weights = copy.deepcopy((self.inner, self.weights))
        twin.state = defaultdict(_FirstValues, {weight: _FirstValues(state) for weight, state in twin.state.items()})
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        twin.step()
        return [twin.state[weight].first for weight in weights]


class _FirstValues(dict[str, Any]):
    """Remembers the first number or tensor that each key was given."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.first: dict[str, Any] = {}
        for key, value in (state or {}).items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first and isinstance(value, Tensor | int | float):
            self.first[key] = copy.deepcopy(value)
        super().__setitem__(key, value)
