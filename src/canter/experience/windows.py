"""Looks up to n steps ahead of a transition, within its stream and its episode."""

from dataclasses import dataclass

import numpy as np

from canter.core.arrival import Array
from canter.experience.journal import Journal


@dataclass(frozen=True)
class Window:
    rows: Array  # [n, ...]: each step's row. A window that is cut short repeats its last.
    length: Array  # [...]: how many steps it has.
    complete: Array  # [...]: it has all its steps, or has reached its episode's end.


class Windows:
    """The journal links rows only backward, so that they never change. This adds the links forward."""

    def __init__(self, journal: Journal, steps: int) -> None:
        self.journal, self.steps = journal, steps
        self._ahead = np.zeros(journal.capacity, np.int32)  # Zero until the next row of the stream has come.
        self._linked = 0

    def after(self, rows: Array) -> Window:
        journal = self.journal
        self._link()
        chain, length, complete = [rows], np.ones(rows.shape, np.int64), np.ones(rows.shape, bool)
        for _ in range(self.steps - 1):
            rows = chain[-1]
            following = rows + self._ahead.take(rows % journal.capacity)
            ended = journal.take("terminated", rows) | journal.take("truncated", rows)
            complete &= ended | (following > rows)
            goes_on = (following > rows) & ~ended & ~journal.take("first", following)
            length += goes_on
            chain.append(np.where(goes_on, following, rows))
        return Window(np.stack(chain), length, complete)

    def _link(self) -> None:
        journal = self.journal
        if self._linked < journal.stop:
            rows = np.arange(max(self._linked, journal.start), journal.stop)
            before = journal.previous(rows)
            held = (before >= journal.start) & (before < rows)
            self._ahead[rows % journal.capacity] = 0
            self._ahead[before[held] % journal.capacity] = (rows - before)[held]
            self._linked = journal.stop
