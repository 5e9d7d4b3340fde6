"""Schedules, and the numbers that they and other settings are written in: `1M`, `3e-4`, `1:0.05@100k`.

Each parser raises ValueError saying what it expected.
"""

import math
import numbers
import re
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from canter.core.arrays import Array

_MULTIPLIERS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_FEW_STEPS = 16
_LARGEST_WHOLE = 2**63 - 1
_MOST_PIECES = 100
_PIECE = re.compile(r"(?P<end>[^@]+?)(@(?P<arrival>[^@]+?))?(\s+(?P<shape>exp|cos))?\s*")
_EXPECTED = (
    'a number or a schedule, such as "3e-4:0", "1:0.05@100k", "1:0.05@10%", "1:0.05@100k exp", '
    'or with a warm-up and a cosine "0:3e-4@5k:0 cos"'
)


class Schedule:
    """A constant, or a value that moves from a start through one or more ends, and then stays at the last.

    `"3e-4:0"` is linear over the run, `"1:0.05@100k"` arrives at step 100,000 and `"1:0.05@10%"` after a tenth of
    the run. With ` exp` after it a piece is geometric, and with ` cos` half a cosine. Each further `:END` is another
    piece, so `"0:3e-4@5k:0 cos"` warms up until step 5,000 and then falls for the rest of the run. Inside an agent,
    a setting of this type is a 0-d tensor that holds the current value, so that a change needs no recompiling.
    """

    # A schedule is its last piece, and the schedule that comes before that.
    _before: Any = None  # Annotated as a Schedule, it would read as a setting does.
    cosine = False

    def __init__(self, value: "float | str | Schedule") -> None:
        self.steps: int | None = None  # When it arrives at its end; None for after `share` of the run.
        self.share = 1.0
        self.geometric = False
        start, *pieces = str(value).strip().split(":")
        if len(pieces) > _MOST_PIECES:
            raise ValueError(f"a schedule of at most {_MOST_PIECES} pieces")
        if pieces[1:]:
            self._before = Schedule(":".join([start, *pieces[:-1]]))
        try:
            self.start = self.end = parse_real(start)
            if pieces:
                self._read_piece(pieces[-1])
        except ValueError:
            raise ValueError(_EXPECTED) from None
        if self.geometric and min(self._origin, self.end) <= 0:
            raise ValueError("a schedule in which a geometric piece has both ends above zero")
        if pieces[1:] and "@" not in pieces[-2]:
            raise ValueError('a schedule that says when each end but the last is reached, as in "0:3e-4@5k:0"')
        alike = [each.steps or each.share for each in self._pieces() if (each.steps is None) == (self.steps is None)]
        if alike != sorted(alike):
            raise ValueError('a schedule whose times count from the start and so never fall, as in "1:0.5@10k:0@30k"')

    def _read_piece(self, text: str) -> None:
        if (piece := _PIECE.fullmatch(text)) is None:
            raise ValueError
        self.end, arrival = parse_real(piece["end"]), piece["arrival"] or "100%"
        self.geometric, self.cosine = piece["shape"] == "exp", piece["shape"] == "cos"
        if arrival.endswith("%"):
            self.share = parse_real(arrival[:-1]) / 100
        else:
            self.steps = parse_whole(arrival)
        if self.share <= 0 or (self.steps is not None and self.steps <= 0):
            raise ValueError

    def _pieces(self) -> list["Schedule"]:
        return [*(self._before._pieces() if self._before else ()), self]

    @property
    def _origin(self) -> float:
        """Of the last piece."""
        return float(self._before.end if self._before else self.start)

    @property
    def values(self) -> list[float]:
        """Its start, and the end of each piece. It never leaves their range."""
        return [self.start, *(each.end for each in self._pieces())]

    @property
    def constant(self) -> bool:
        """Whether it never moves."""
        return len(set(self.values)) == 1

    @property
    def level(self) -> float:
        """The one number that stands for it: its start, or of several pieces the peak."""
        return max(self.values, key=abs) if self._before else self.start

    def with_level(self, level: float) -> "Schedule":
        """One of the same shape, scaled to that level."""
        values = [level if each == self.level else float(f"{each * level / self.level:.12g}") for each in self.values]
        return Schedule(self._text(values))

    def arrival(self, budget: int) -> float:
        """The step at which it reaches its last end. A piece that is due before the one before it is a jump."""
        own = self.steps or self.share * budget
        return max(own, float(self._before.arrival(budget))) if self._before else own

    def at(self, step: int, budget: int) -> float:
        """Its value at this step of a run of `budget` steps."""
        elapsed: float
        origin, length, elapsed = self.start, self.steps or self.share * budget, step
        if self._before:
            if step < (began := self._before.arrival(budget)):
                return float(self._before.at(step, budget))
            origin, length, elapsed = self._before.end, length - began, step - began
        if elapsed >= length:
            return self.end
        progress = elapsed / length
        if self.geometric:
            return float(origin * (self.end / origin) ** progress)
        return origin + (self.end - origin) * ((1 - math.cos(math.pi * progress)) / 2 if self.cosine else progress)

    def at_each(self, steps: "Array", budget: int) -> "Array | list[float]":
        """The very same values, for many steps."""
        if self.geometric or self.cosine or self._before or len(steps) < _FEW_STEPS:  # NumPy may round differently.
            return [self.at(step, budget) for step in steps.tolist()]
        values: Array = self.start + (self.end - self.start) * (progress := steps / (self.steps or self.share * budget))
        values[progress >= 1] = self.end
        return values

    def _text(self, values: list[float]) -> str:
        text = repr(values[0])
        for piece, end in zip(self._pieces(), values[1:], strict=True):
            is_implied = piece is self and piece.share == 1
            arrival = f"@{piece.steps}" if piece.steps else "" if is_implied else f"@{piece.share * 100:.12g}%"
            text += f":{end!r}{arrival}{' exp' * piece.geometric}{' cos' * piece.cosine}"
        return text

    def __str__(self) -> str:
        return repr(self.start) if self.constant else self._text(self.values)

    def __repr__(self) -> str:
        return f"Schedule({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    if TYPE_CHECKING:
        # Tells type checkers what an agent reads from such a setting.
        def __get__(self, settings: object, owner: type) -> Tensor: ...


def parse_whole(value: object) -> int:
    """Takes 1000, 1e3, "1_000", "1k" and "0.001M" alike."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("a whole number")
    text = str(value).strip()
    multiplier = _MULTIPLIERS.get(text[-1:], 1)
    try:
        number = Decimal(text if multiplier == 1 else text[:-1])
        if abs(number) <= Decimal(_LARGEST_WHOLE) / multiplier and (number * multiplier) % 1 == 0:
            return int(number * multiplier)
    except ArithmeticError:  # Decimal raises one for text that is no number.
        pass
    raise ValueError("a whole number, such as 5000, 100k, 1M or 1e6")


def parse_real(value: object) -> float:
    if not isinstance(value, bool) and isinstance(value, str | numbers.Real):
        try:
            if math.isfinite(number := float(value)):
                return number
        except (ValueError, OverflowError):
            pass
    raise ValueError("a finite number, such as 0.5 or 3e-4")
