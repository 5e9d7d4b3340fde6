"""The step that gains most within a given divergence, from products with its Hessian and never the matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from canter.core.ranks import mean_over_ranks
from canter.core.scan import scan
from canter.maths.losses import flat_gradient

Product = Callable[[Tensor], Tensor]
"""A symmetric positive definite matrix, as its product with a vector. [P] -> [P]."""

_TINY = 1e-30
_SOLVED = 1e-10  # The share of the squared residual that is rounding. Going on from there would only amplify it.


def hessian_product(function: Callable[[], Tensor], weights: Sequence[Tensor], vector: Tensor) -> Tensor:
    """Of a mean over a batch, in these weights (Pearlmutter 1994). [P] -> [P]."""
    with torch.enable_grad():
        slope = (flat_gradient(function(), weights, create_graph=True) * vector).sum()
        return mean_over_ranks(flat_gradient(slope, weights))


def conjugate_gradient(product: Product, target: Tensor, steps: int) -> Tensor:
    """The x whose product is `target`. It is exact after as many steps as the matrix has different eigenvalues."""
    first_size = target.square().sum()

    def step(state: tuple[Tensor, ...], _: None) -> tuple[tuple[Tensor, ...], None]:
        x, residual, direction, size = state
        moved = product(direction)
        length = torch.where(size > _SOLVED * first_size, size / ((direction * moved).sum() + _TINY), 0)
        residual = residual - length * moved
        next_size = residual.square().sum()
        return (x + length * direction, residual, residual + next_size / (size + _TINY) * direction, next_size), None

    solution: Tensor = scan(step, (torch.zeros_like(target), target, target, first_size), steps)[0][0]
    return solution


def natural_step(product: Product, gradient: Tensor, divergence: Tensor | float, steps: int) -> Tensor:
    """Along the inverse of the matrix times the gradient, as far as makes half of x . product(x) this divergence."""
    direction = conjugate_gradient(product, gradient, steps)
    return direction * (2 * divergence / ((direction * product(direction)).sum().clamp(min=0) + _TINY)).sqrt()
