"""Replay of whole teams' steps, from a storage that gets a row for every member at every step."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.records import Batch, Lender
from canter.experience.misuse import misuse
from canter.experience.replay import Replay
from canter.experience.sampler import Choice, Sampler
from canter.experience.storage import Storage
from canter.experience.windows import Window
from canter.maths.losses import select
from canter.nets.mixers import PRESENT

PRESENT_COLUMN = f"carry/{PRESENT}"


def is_present(storage: Storage, rows: Array) -> Array:
    """Whether each row's member is there. One who is away still gets rows, which only keep its team's in step."""
    column = storage.columns[PRESENT_COLUMN]
    flags: Array = column[storage.slots(rows), storage.take("stream", rows) % column.shape[1]]
    return flags


def without_absent(storage: Storage, rows: Array) -> Array:
    return rows[is_present(storage, rows)] if PRESENT_COLUMN in storage.columns else rows


class MemberSampler(Sampler):
    """Draws the steps of single members, and only those that they were there to take."""

    def _are_whole(self, rows: Tensor) -> tuple[Tensor, Window | None]:
        whole, window = super()._are_whole(rows)
        flags = self.ring.take(PRESENT_COLUMN, self.ring.previous(rows))
        return whole & select(flags, self.ring.take("stream", rows).long() % flags.shape[-1]), window


class MemberReplay(Replay):
    """For what learns from single steps beside a mixer, as curiosity does."""

    sampler_class = MemberSampler


class TeamSampler(Sampler):
    """Draws a row, and gives those of its whole team, which lie side by side."""

    @property
    def size(self) -> int:
        return self.ring.columns[PRESENT_COLUMN].shape[1]

    def shares_for(self, count: int) -> int:
        return super().shares_for(count // self.size)

    def choose(self, shares: Tensor, count: int, length: int) -> Choice:
        chain, found, _, weights = super().choose(shares, count // self.size, length)
        weights = None if weights is None else weights[:, None].expand(-1, self.size).flatten()
        return Choice((chain[..., None] + torch.arange(self.size)).flatten(1), found * self.size, None, weights)

    def chains_to(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """`rows` names each team once for every member."""
        chain, is_usable = super().chains_to(rows, length)
        return chain + torch.arange(len(rows)) % self.size, is_usable

    def _look_back(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """From the first member's rows, which are the first to be overwritten."""
        return super()._look_back(rows - self.ring.take("stream", rows) % self.size, length)


class TeamReplay(Replay):
    """A batch's size counts the steps of teams. Along its last axis, each has a sample for every member."""

    sampler_class = TeamSampler
    sampler: TeamSampler

    def gather(self, batch_size: int) -> Lender:
        steps = self.spec.sequence_steps or 1
        return super().gather(max(1, batch_size // steps) * steps * self.sampler.size)

    def gather_sequences(self, count: int, steps: int) -> Lender:
        return super().gather_sequences(count * self.sampler.size, steps)

    def rows(self, newest: int | None = None) -> Tensor:
        """The first member's. To `take`, any member's row stands for its team's step."""
        size = self.sampler.size
        return super().rows(newest * size if isinstance(newest, Integral) and newest > 0 else newest)[::size]

    def take(self, rows: Tensor, steps: int | None = None) -> Batch:
        rows = torch.as_tensor(rows)
        return super().take(rows.repeat_interleave(self.sampler.size) if rows.dim() == 1 else rows, steps)

    def add(self, *transitions: Any, **more: Any) -> None:
        raise misuse("add", "cannot combine with mixer: a made-up transition has no team. Use team_reward=True.")

    def sample_episodes(self, count: int) -> Batch:
        raise misuse("sample_episodes", "gives the episodes of single agents, and a mixer needs teams. Use sample.")
