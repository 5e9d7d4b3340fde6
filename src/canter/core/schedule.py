"""Schedules, and the numbers that they and other settings are written in: `1M`, `3e-4`, `1:0.05@100k`.

Each parser raises ValueError saying what it expected.
"""

import math
import numbers
import re
from decimal import Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from canter.core.arrays import Array

_MULTIPLIERS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_FEW_STEPS = 16
_LARGEST_WHOLE = 2**63 - 1
_FORM = re.compile(r"(?P<start>[^:@]+):(?P<end>[^:@]+?)(@(?P<length>[^:@]+?))?(?P<geometric>\s+exp)?")
_EXPECTED = 'a number or a schedule, such as "3e-4:0", "1:0.05@100k", "1:0.05@10%" or "1:0.05@100k exp"'


class Schedule:
    """A constant, or a value that moves from a start to an end and then stays there.

    `"3e-4:0"` is linear over the run, `"1:0.05@100k"` over 100,000 steps and `"1:0.05@10%"` over a tenth of
    the run. With ` exp` at the end it is geometric. Inside an agent, a setting of this type is a 0-d tensor
    that holds the current value, so that a change needs no recompiling.
    """

    def __init__(self, value: "float | str | Schedule") -> None:
        self.steps: int | None = None  # How long it moves; None for `share` of the run.
        self.share = 1.0
        self.geometric = False
        try:
            self._read(str(value).strip())
        except ValueError:
            raise ValueError(_EXPECTED) from None
        if self.geometric and min(self.start, self.end) <= 0:
            raise ValueError("a geometric schedule whose ends are both above zero")

    def _read(self, text: str) -> None:
        form = _FORM.fullmatch(text)
        if form is None:
            self.start = self.end = parse_real(text)
            return
        self.start, self.end = parse_real(form["start"]), parse_real(form["end"])
        self.geometric = bool(form["geometric"])
        length = form["length"] or "100%"
        if length.endswith("%"):
            self.share = parse_real(length[:-1]) / 100
        else:
            self.steps = parse_whole(length)
        if self.share <= 0 or (self.steps is not None and self.steps <= 0):
            raise ValueError

    @property
    def constant(self) -> bool:
        """Whether it never moves."""
        return self.start == self.end

    def at(self, step: int, budget: int) -> float:
        """Its value at this step of a run of `budget` steps."""
        progress = step / (self.steps or self.share * budget)
        if progress >= 1:
            return self.end
        if self.geometric:
            return float(self.start * (self.end / self.start) ** progress)
        return self.start + (self.end - self.start) * progress

    def at_each(self, steps: "Array", budget: int) -> "Array | list[float]":
        """The very same values, for many steps."""
        if self.geometric or len(steps) < _FEW_STEPS:  # NumPy's power may round differently.
            return [self.at(step, budget) for step in steps.tolist()]
        values: Array = self.start + (self.end - self.start) * (progress := steps / (self.steps or self.share * budget))
        values[progress >= 1] = self.end
        return values

    def __str__(self) -> str:
        if self.constant:
            return repr(self.start)
        length = f"@{self.steps}" if self.steps else "" if self.share == 1 else f"@{self.share * 100:.12g}%"
        return f"{self.start!r}:{self.end!r}{length}{' exp' if self.geometric else ''}"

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
