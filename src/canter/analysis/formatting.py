"""Formats scores, p-values, counts and tables for people to read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_MOST_PRINTED = 30  # Rows of a table.


@dataclass(frozen=True)
class Sheet:
    """A table whose cells are already text."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        from rich.cells import cell_len, set_cell_size

        rows = [self.header, *self.rows[:_MOST_PRINTED]]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(["", *map(set_cell_size, row, widths)]).rstrip() for row in rows]
        more = [f"  and {len(self.rows) - _MOST_PRINTED:,} more"] * (len(self.rows) > _MOST_PRINTED)
        return "\n".join([self.title, *lines, *more])


def show_number(value: float, among: ArrayLike = ()) -> str:
    """To three figures; or with the decimals that give three to the largest of `among`, and two to their range."""
    if math.isnan(value):
        return ""
    values = np.asarray(among if np.size(among) else value, dtype=np.float64)
    largest, spread = np.nanmax(np.abs(values)), np.nanmax(values) - np.nanmin(values)
    if largest and not 1e-4 <= largest < 1e12:
        return f"{value:.2e}"
    needs = [figures - 1 - math.floor(math.log10(size)) for size, figures in ((largest, 3), (spread, 2)) if size]
    decimals = max(0, min(max(needs), needs[0] + 3)) if needs else 0
    return f"{value:z,.{decimals}f}"


def show_p(p: float) -> str:
    """Rounded up, so that a value just above a level is never shown as meeting it."""
    if math.isnan(p):
        return ""
    return "<0.001" if p < 0.001 else f"{math.ceil(round(p * 1000, 6)) / 1000:.3f}"


def p_in_words(p: float) -> str:
    """Such as "p = 0.031" or "p < 0.001"."""
    return f"p = {show_p(p)}".replace("= <", "< ")


def counted(count: int, noun: str) -> str:
    """Such as "1 seed" or "5 seeds"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_range(counts: Iterable[int], noun: str) -> str:
    """Such as "5 seeds" or "3 to 5 seeds"."""
    distinct = sorted(set(counts))
    return f"{distinct[0]:,} to " * (len(distinct) > 1) + counted(distinct[-1], noun)
