"""Logged transitions as the estimators take them, with the policy's actions, and random batches of them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.records import Obs
from canter.core.spaces import Leaf

Table: TypeAlias = dict[str, Array]  # Arrays with equally many rows, by leaf.

_CHUNK_VALUES, _CHUNK_ROWS = 2**22, 4096  # At most this much goes through a network at once.


@dataclass(frozen=True, kw_only=True)
class Sample:
    """B transitions, drawn independently. A pair is a state with an action, as one input of a network."""

    pair: Obs  # (s, a), as logged.
    reward: Tensor
    discount: Tensor  # gamma, or 0 after a termination. For a reward rate it is always 1.
    next_pair: Obs  # (s', a'), with a' from the policy.
    start_pair: Obs  # (s0, a0): an episode's first state and the policy's action, drawn apart from the rest.


@dataclass(frozen=True, kw_only=True)
class EstimatorData:
    """N transitions and S starts. At gamma = 1 the question is the reward rate, and terminations lead to a start."""

    leaves: tuple[Leaf, ...]  # Of a pair.
    gamma: float
    state: Table  # [N, ...]
    action: Table  # [N, ...]
    reward: Array  # [N]
    terminated: Array  # [N]
    query_state: Table  # [N + S, ...]: where the policy was asked: each transition's successor, then the starts.
    policy_action: Table  # [N + S, K, ...]: K draws of the policy's action at each of those.
    used: Array | None = None  # A flag for each of the log's transitions: whether it is among these N.
    leaving: Array | None = None  # [N + S]: the logged transition that leaves from each of `query_state`, or -1.
    points_to: str = ""  # The set of which the action, which is the last leaf, picks an entity.

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def discount(self) -> Array:
        return np.where(self.terminated & (self.gamma < 1), 0, self.gamma)

    @property
    def duration(self) -> Array:
        """The discounted time that a transition stands for: 1, plus all the rewardless future after a termination."""
        return (1 - self.discount) / (1 - self.gamma) if self.gamma < 1 else np.ones(len(self))

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest logged reward per step, which bound that of any policy."""
        per_step = self.reward / self.duration
        return float(per_step.min()), float(per_step.max())

    @property
    def starts(self) -> int:
        return len(next(iter(self.query_state.values()))) - len(self)

    @property
    def draws(self) -> int:
        return int(next(iter(self.policy_action.values())).shape[1])

    def standardized(self) -> tuple["EstimatorData", float, float]:
        """These transitions with rewards of mean 0 and deviation 1, and the mean per step and deviation removed."""
        mean = float(self.reward.mean() / self.duration.mean())
        excess = self.reward - mean * self.duration
        unit = float(excess.std())
        return dataclasses.replace(self, reward=excess / (unit or 1)), mean, unit

    def by_logged_row(self, values: Array) -> Array:
        """Values [N] in the places of their transitions in the log, with 0 for those that were left out."""
        if self.used is None:
            return values
        placed = np.zeros(len(self.used), values.dtype)
        placed[self.used] = values
        return placed

    def pairs(self) -> Iterator[Obs]:
        """All logged pairs in order, some at a time."""
        return map(as_obs, chunks(self.state | self.action))

    def start_pairs(self) -> Iterator[Obs]:
        """Every start with every draw of the policy's action."""
        states = rows_of(self.query_state, slice(len(self), None))
        for draw in range(self.draws):
            yield from map(as_obs, chunks(states | rows_of(self.policy_action, np.s_[len(self) :, draw])))

    def samples(self, size: int, generator: np.random.Generator) -> Iterator[Sample]:
        """Endless random batches. Each is the same object, refilled in place."""
        count, starts, draws = len(self), self.starts, self.draws
        steps = {"reward": self.reward, "discount": self.discount}
        scalars = TableRows({name: column.astype(np.float32) for name, column in steps.items()}, size)
        logged = TableRows(self.state | self.action, size)
        chosen = {name: column.reshape(-1, *column.shape[2:]) for name, column in self.policy_action.items()}
        next_and_start = [(TableRows(self.query_state, size), TableRows(chosen, size)) for _ in range(2)]
        next_pair, start_pair = (as_obs(state.arrays | action.arrays) for state, action in next_and_start)
        sample = Sample(pair=as_obs(logged.arrays), next_pair=next_pair, start_pair=start_pair, **scalars.tensors)
        restarts = self.terminated & (self.gamma == 1)
        while True:
            row = generator.integers(count, size=size)
            restart, start = count + generator.integers(starts, size=(2, size))
            scalars.fill(row)
            logged.fill(row)
            for (state, action), place in zip(
                next_and_start, (np.where(restarts[row], restart, row), start), strict=True
            ):
                state.fill(place)
                action.fill(place if draws == 1 else place * draws + generator.integers(draws, size=size))
            yield sample


class TableRows:
    """Fixed buffers for `size` rows of a table, which compiled code reads in place."""

    def __init__(self, table: Table, size: int) -> None:
        self._table = table
        self.arrays = {name: np.zeros((size, *column.shape[1:]), column.dtype) for name, column in table.items()}
        self.tensors = {name: torch.from_numpy(rows) for name, rows in self.arrays.items()}

    def fill(self, rows: Array) -> None:
        for name, array in self.arrays.items():
            self._table[name].take(rows, 0, array, "clip")  # Any mode but the default writes without a buffer between.


def as_obs(table: Table) -> Obs:
    return Obs(leaves={name: torch.from_numpy(rows)[:, None] for name, rows in table.items()})


def rows_of(table: Table, index: Any) -> Table:
    return {name: column[index] for name, column in table.items()}


def flat(table: Table) -> Array:
    return np.concatenate([column.reshape(len(column), -1) for column in table.values()], 1, dtype=np.float64)


def joined(*tables: Table) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def chunks(table: Table) -> Iterator[Table]:
    """The table in pieces that fit through a network. They are copies, since PyTorch warns of read-only arrays."""
    columns = list(table.values())
    size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // sum(column[0].size for column in columns)))
    for start in range(0, len(columns[0]), size):
        yield {name: column[start : start + size].copy() for name, column in table.items()}
