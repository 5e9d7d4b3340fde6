"""Results as people read them."""

import math
from collections.abc import Iterable


def show_number(value: float) -> str:
    """To three figures, or to the unit if there are more before the point. Empty for NaN."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def show_p(p: float) -> str:
    """Rounded up, so that a value just above a level is never shown as meeting it."""
    if math.isnan(p):
        return ""
    return "<0.001" if p < 0.001 else f"{math.ceil(round(p * 1000, 6)) / 1000:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spanned(counts: Iterable[int], noun: str) -> str:
    """Such as "5 seeds" or "3 to 5 seeds"."""
    least, *_, most = sorted([*counts] * 2)
    return counted(most, noun) if least == most else f"{least:,} to {counted(most, noun)}"
