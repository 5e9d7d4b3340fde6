"""Chooses the rows of a replay's batch: uniformly or by priority, the newest first if asked."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.marks import tensor_only
from canter.experience.priorities import Priorities
from canter.experience.storage import Storage
from canter.experience.windows import Episodes, Window, Windows

MOST_TRIES = 200
_BULK = 4096  # Rows that are taken in at a time, where many have come.


class NothingToSampleError(Exception):
    """No transition is whole yet, as at the very start of a run with n-step returns."""


class Choice(NamedTuple):
    chain: Tensor  # [length, count]: consecutive rows of each sample's stream, oldest first. The last were drawn.
    found: Tensor  # How many of the rows that were tried could be used. If too few, they repeat.
    window: Window | None = None  # After the last, where choosing has already found it.
    weights: Tensor | None = None


class Sampler(nn.Module):
    """What is drawn is a row at which a transition arrives: a lone one, or the last of a sequence."""

    def __init__(
        self,
        storage: Storage,
        frames: int,
        windows: Windows | None,
        priorities: Priorities | None,
        episodes: Episodes | None,
        recent: int,
    ) -> None:
        """With `episodes`, only the steps of those that it keeps are drawn, and choosing is not tensor-only.

        `recent` is how many rows at most usually come between two batches.
        """
        super().__init__()
        self._storage, self.ring, self._frames, self._recent = storage, storage.ring, frames, recent
        self.windows, self.priorities, self._episodes = windows, priorities, episodes
        self.draws_again = False  # Where too few rows can be used. A run of format 1 goes on doing so.
        self.follows_rows = windows is not None or priorities is not None
        self._seen = torch.zeros((), dtype=torch.int64)  # Rows before this one have been taken in.
        self._seen_array, self._has_links = self._seen.numpy(), False

    def catch_up(self) -> bool:
        """Shows the ring the rows that have come. Gives whether some are left to `take_in_recent`."""
        storage = self._storage
        storage.show()
        if not self.follows_rows:
            return False
        new: int = storage.stop - self._seen_array.item()
        if self._has_links and new <= (0 if self._episodes else self._recent):
            return new > 0
        seen = self._seen_array.item()
        for rows in self._held_from(seen if self._has_links else 0) if self.windows else ():
            self.windows.link(rows)  # type: ignore[union-attr]
        for rows in self._held_from(seen) if self.priorities else ():
            self._admit(rows)
        if self.priorities and self._episodes:
            rows = torch.from_numpy(self._episodes.ended_since(seen))
            self.priorities.admit(rows, everywhere := torch.ones_like(rows, dtype=torch.bool), everywhere)
        self._seen_array[()], self._has_links = storage.stop, True
        return False

    def _held_from(self, start: int) -> list[Tensor]:
        start, stop = max(start, self._storage.start), self._storage.stop
        return [torch.arange(first, min(first + _BULK, stop)) for first in range(start, stop, _BULK)]

    @tensor_only
    def take_in_recent(self) -> None:
        start, stop = self.ring.span
        rows = torch.maximum(stop + torch.arange(-self._recent, 0), start)
        if self.windows:
            self.windows.link(rows)
        if self.priorities:
            self._admit(rows)
        self._seen.copy_(stop)

    def _admit(self, rows: Tensor) -> None:
        """Those that are new, and the steps before them whose windows they may have completed."""
        assert self.priorities
        chain = [rows]
        for _ in range(self.windows.steps - 1 if self.windows else 0):
            chain.append(self.ring.previous(chain[-1]))
        earlier = torch.stack(chain)
        is_open = (earlier >= self._seen) | (self.priorities.of(earlier) == 0)
        counts = (rows >= self._seen) & (earlier >= self.ring.span[0]) & is_open
        self.priorities.admit(earlier, self._are_whole(earlier)[0], counts)

    def shares_for(self, count: int) -> int:
        """How many random numbers `choose` takes. With some to spare, nearly always enough rows can be used."""
        return count if self.priorities else count + count // 4 + 4

    def choose(self, shares: Tensor, count: int, length: int) -> Choice:
        """`count` chains of `length` rows, by shares in [0, 1)."""
        priorities = self.priorities
        if priorities is None:
            chain, held = self._look_back(rows := self._uniform(shares), length)
            whole, window = self._are_whole(rows)
            which, found = _first_usable(held & whole, count)
            return Choice(chain[:, which], found, window and window.pick(which))
        chain, held = self._look_back(rows := priorities.draw(shares), length)
        masses = priorities.of(rows)
        priorities.set(rows, torch.zeros_like(masses), ~held)  # What came before them has been overwritten.
        which, found = _first_usable(held & (masses > 0), count)
        return Choice(chain[:, which], found, None, priorities.weights(masses[which]))

    def _uniform(self, shares: Tensor) -> Tensor:
        if self._episodes:
            return torch.from_numpy(self._episodes.steps_at(shares.numpy()))
        start, stop = self.ring.span.unbind()
        places = shares * (stop - start)
        if self.draws_again:
            return start + places.long()
        # Up to half of all rows begin an episode. The digits that rounding leaves of a share make a second try.
        return start + torch.cat([places, (places - places.floor()) * (stop - start)]).long()

    def choose_in_rounds(self, shares: Tensor, count: int, length: int, generator: np.random.Generator) -> Choice:
        """Like `choose`, but it follows `draws_again`, and so is not tensor-only."""
        choice = self.choose(shares, count, length)
        for _ in range(MOST_TRIES if self.draws_again else 0):
            if choice.found >= count:
                break
            more = torch.from_numpy(generator.random(self.shares_for(count)))
            choice = self.choose(shares := more if self.priorities else torch.cat([shares, more]), count, length)
        return choice

    def choose_newest(self, newest: int, count: int, length: int, generator: np.random.Generator) -> Choice:
        """The first chains end at the newest transitions, and have weight 1. It is not tensor-only."""
        forced, weights = self.newest(min(newest, count), length), torch.ones(count, dtype=torch.float64)
        if (rest := count - forced.shape[1]) == 0:
            return Choice(forced, torch.tensor(count), None, weights)
        drawn = self.choose_in_rounds(
            torch.from_numpy(generator.random(self.shares_for(rest))), rest, length, generator
        )
        weights[-rest:] = 1 if drawn.weights is None else drawn.weights
        return Choice(torch.hstack([forced, drawn.chain]), drawn.found, None, weights)

    def newest(self, count: int, length: int) -> Tensor:
        """[length, count], or fewer if there are not yet as many."""
        storage, reach = self._storage, 4 * count
        while True:
            rows = torch.arange(max(storage.start, storage.stop - reach), storage.stop)
            chain, held = self._look_back(rows, length)
            usable = chain[:, held & self._are_whole(rows)[0]]
            if usable.shape[1] >= count or len(rows) < reach:
                return usable[:, -count:]
            reach *= 8

    def chains_to(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The chains that end at any numbers, and which of those are rows that could be drawn."""
        start, stop = self.ring.span.unbind()
        chain, held = self._look_back(inside := rows.clamp(start, stop - 1), length)
        return chain, held & (inside == rows) & self._are_whole(inside)[0]

    def _look_back(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The rows that lead up to each, and whether they are all still held, with their stacked frames."""
        chain = [rows]
        for _ in range(length - 1):
            chain.insert(0, self.ring.previous(chain[0]))
        held = self.ring.frames(chain[0], self._frames)[:, 0] >= self.ring.span[0]
        if self._episodes:
            held &= torch.from_numpy(self._episodes.kept(rows.numpy()))
        return torch.stack(chain), held

    def _are_whole(self, rows: Tensor) -> tuple[Tensor, Window | None]:
        episodes, window = self._episodes, self.windows.after(rows) if self.windows else None
        whole = torch.from_numpy(episodes.finished(rows.numpy())) if episodes else ~self.ring.take("first", rows)
        return whole & window.complete if window else whole, window

    def get_state(self) -> dict[str, Any]:
        own = {"priorities": self.priorities.get_state(), "seen": self._seen.item()} if self.priorities else {}
        return own | {"draws_again": self.draws_again}

    def set_state(self, state: dict[str, Any]) -> None:
        self.draws_again = state.get("draws_again", True)
        if self.priorities:
            self.priorities.set_state(state["priorities"])
            self._seen.fill_(state["seen"])


def _first_usable(usable: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The places of the first `count` that are usable, and how many are. The shapes do not depend on that."""
    ranks, places = usable.cumsum(0), torch.arange(len(usable))
    in_order = places.new_zeros(len(usable) + 1).scatter_(0, ranks * usable, places)
    return in_order[torch.arange(count) % ranks[-1].clamp(min=1) + 1], ranks[-1]
