"""Optimisers whose whole state is tensors, so that they compile, checkpoint and clone with their agent."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Optimizer(nn.Module):
    """Every gradient passes through here. A subclass says how one flat gradient moves the weights."""

    def __init__(self, parameters: Iterable[Tensor], max_grad_norm: float | None = None) -> None:
        super().__init__()
        # A plain list: the weights belong to their networks.
        self.weights = [weight for weight in dict.fromkeys(parameters) if weight.requires_grad]
        self.max_grad_norm = max_grad_norm

    def step(self, loss: Tensor, when: Tensor | None = None) -> None:
        """Descends the loss in this optimiser's weights and no others. Where `when` is false, nothing changes."""
        self.apply(torch.autograd.grad(loss, self.weights, allow_unused=True, materialize_grads=True), when)

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor], when: Tensor | None = None) -> None:  # type: ignore[override]
        """Takes a step along gradients that the caller computed, one for each weight."""
        if callable(grads):  # nn.Module has a method of this name, and calls it on its children.
            super().apply(grads)
            return
        gradient = torch.cat([grad.flatten() for grad in grads])
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / (gradient.square().sum().sqrt() + 1e-6)).clamp(max=1)
        if when is None:
            self.move(gradient)
            return
        before = {tensor: tensor.clone() for tensor in (*self.weights, *self.buffers())}
        self.move(gradient)
        for tensor, old in before.items():
            tensor.copy_(torch.where(when, tensor, old))

    def move(self, gradient: Tensor) -> None:
        raise NotImplementedError

    def per_weight(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each weight with its part of a flat vector."""
        parts = flat.split([weight.numel() for weight in self.weights])  # type: ignore[no-untyped-call]
        return [(weight, part.view(weight.shape)) for weight, part in zip(self.weights, parts, strict=True)]


class Adam(Optimizer):
    """Kingma and Ba 2015, on one flat vector."""

    count: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Tensor | float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(parameters, max_grad_norm)
        vars(self)["lr"] = lr  # Not registered: a schedule's value belongs to the agent.
        self.betas, self.eps = betas, eps
        size = sum(weight.numel() for weight in self.weights)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("square", torch.zeros(size))

    def move(self, gradient: Tensor) -> None:
        self.count.add_(1)
        self.mean.lerp_(gradient, 1 - self.betas[0])
        self.square.lerp_(gradient.square(), 1 - self.betas[1])
        mean_bias, square_bias = (1 - beta**self.count for beta in self.betas)
        change = self.lr / mean_bias * self.mean / (self.square.sqrt() * square_bias.rsqrt() + self.eps)
        for weight, part in self.per_weight(change):
            weight.sub_(part)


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

    def move(self, gradient: Tensor) -> None:
        for (index, key, is_tensor), buffer in zip(self.entries, self.buffers(), strict=True):
            self.inner.state[self.weights[index]][key] = buffer if is_tensor else buffer.item()
        for weight, part in self.per_weight(gradient):
            weight.grad = part
        self.inner.step()
        for weight in self.weights:
            weight.grad = None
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
