"""Exploration noise that is correlated in time."""

from torch import Tensor


def ornstein_uhlenbeck(previous: Tensor, shock: Tensor, theta: float = 0.15, dt: float = 0.01) -> Tensor:
    """One step of a random walk that is pulled toward zero. `shock` is Gaussian noise, already times its sigma."""
    return previous - theta * dt * previous + shock * dt**0.5  # type: ignore[no-any-return]
