"""Exploration noise that is correlated in time."""

import torch
from torch import Tensor


def ornstein_uhlenbeck(previous: Tensor, shock: Tensor, theta: float = 0.15, dt: float = 0.01) -> Tensor:
    """One step of a random walk that is pulled toward zero. `shock` is Gaussian noise, already times its sigma."""
    return previous - theta * dt * previous + shock * dt**0.5  # type: ignore[no-any-return]


def zeta_steps(draws: Tensor, longest: int) -> Tensor:
    """Durations from 1 to `longest`, each as likely as one over its square. Uniform draws [...] -> [...]."""
    chances = torch.arange(1, longest + 1, device=draws.device).to(draws.dtype) ** -2
    return 1 + (draws[..., None] >= (chances.cumsum(0) / chances.sum())[:-1]).sum(-1).to(draws.dtype)
