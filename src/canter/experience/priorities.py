"""Prioritised replay (Schaul et al. 2016): a sum tree with a mass for each row. All of it is tensor-only."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.core.marks import as_table, tensor_only
from canter.experience.storage import Ring

_FAN = 32  # A wide tree is shallow, and so takes few operations.


def _sums(children: Tensor) -> Tensor:
    """From left to right, eager or compiled, so that a tree that is rebuilt from its leaves has the same bits."""
    return children.cumsum(-1)[..., -1]


class SumTree(nn.Module):
    """Masses that are set, and drawn from, many at a time in O(log n)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.levels: list[Tensor] = []  # The leaves first. Each row is one node's children.
        while not self.levels or size > 1:
            size = -(-size // _FAN)
            self.levels.append(as_table(torch.zeros(size, _FAN, dtype=torch.float64)))
        self.masses = self.levels[0].view(-1)

    def total(self) -> Tensor:
        return _sums(self.levels[-1][0])

    def set(self, slots: Tensor, masses: Tensor) -> None:
        """Parents are summed afresh from their children, so that rounding never builds up."""
        for level in self.levels:
            level.view(-1)[slots] = masses
            slots = slots // _FAN
            masses = _sums(level[slots])

    def find(self, positions: Tensor) -> Tensor:
        """The slot at each position of the masses laid end to end. It has no mass only if none has."""
        slots = torch.zeros_like(positions, dtype=torch.int64)
        for level in reversed(self.levels):
            masses = level[slots]
            ends = masses.cumsum(1)
            last = torch.where(masses > 0, torch.arange(_FAN), 0).amax(1)  # Rounding may carry a position past it.
            child = torch.minimum((ends <= positions[:, None]).sum(1), last)
            positions = (positions - (ends - masses).gather(1, child[:, None])[:, 0]).clamp(min=0)
            slots = slots * _FAN + child
        return slots


class Priorities(nn.Module):
    """A row's mass is its priority to the power `exponent`, or zero if it cannot be drawn."""

    def __init__(self, ring: Ring, exponent: float, offset: float) -> None:
        super().__init__()
        self.ring, self.exponent, self.offset = ring, exponent, offset
        self.tree = SumTree(ring.capacity + 1)  # The spare slot takes the writes that are not to count.
        self.highest = torch.ones((), dtype=torch.float64)
        self.importance_exponent = torch.ones(())

    def of(self, rows: Tensor) -> Tensor:
        return self.tree.masses[rows % self.ring.capacity]

    def set(self, rows: Tensor, masses: Tensor, counts: Tensor) -> None:
        capacity = self.ring.capacity
        self.tree.set(torch.where(counts, rows % capacity, capacity), torch.where(counts, masses, 0))

    def admit(self, rows: Tensor, whole: Tensor, counts: Tensor) -> None:
        """A new transition gets the highest priority so far, once it is whole, so that it is soon drawn."""
        self.set(rows, whole * self.highest**self.exponent, counts)

    @tensor_only
    def assign(self, rows: Tensor, errors: Tensor) -> None:
        """Of transitions [B] or sequences [T, B]. A row of -1 is padding."""
        sizes = errors.abs().double()
        if rows.dim() == 2:  # A sequence's is mostly the largest (Kapturowski et al. 2019).
            sizes = torch.where(valid := rows >= 0, sizes, 0)
            rows, sizes = rows.amax(0), 0.9 * sizes.amax(0) + 0.1 * sizes.sum(0) / valid.sum(0).clamp(min=1)
        held, priorities = rows >= self.ring.span[0], sizes + self.offset
        self.highest.copy_(torch.maximum(self.highest, torch.where(held, priorities, 0).amax()))
        self.set(rows, priorities**self.exponent, held)

    def draw(self, shares: Tensor) -> Tensor:
        """A row from each of as many equal slices of the total mass as there are shares, which lie in [0, 1)."""
        slots = self.tree.find((torch.arange(len(shares)) + shares) * (self.tree.total() / len(shares)))
        start = self.ring.span[0]
        return start + (slots - start) % self.ring.capacity

    def weights(self, masses: Tensor) -> Tensor:
        """Corrections for having drawn rows of these masses so often, the largest being 1."""
        return (masses.amin() / masses) ** self.importance_exponent.double()

    def get_state(self) -> dict[str, Any]:
        return {"masses": self.tree.masses.numpy(), "highest": self.highest.item()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.highest.fill_(state["highest"])
        masses = torch.tensor(state["masses"])
        for level in self.tree.levels:
            level.view(-1)[: len(masses)] = masses
            masses = _sums(level)
