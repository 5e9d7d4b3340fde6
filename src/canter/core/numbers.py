"""Numbers as people type them. Each parser raises ValueError saying what it expected."""

import math
import numbers
from decimal import Decimal

_MULTIPLIERS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_LARGEST_WHOLE = 2**63 - 1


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
