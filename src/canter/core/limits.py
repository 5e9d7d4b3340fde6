"""Limits on the mean cost of an episode: how far a policy is over them, and what their columns are called."""

from collections.abc import Mapping
from typing import TypeAlias

from canter.core.settings import NonNegative

COST = "cost"  # The entry of `info` that a bare limit is for.
PART = "reward/"  # Starts the name of each part of a vector reward, which ends in its place.
MIDWAY_LEEWAY = 0.1  # Of a limit, for choosing among runs whose prices have yet to settle.

CostLimit: TypeAlias = NonNegative | dict[str, NonNegative] | None


def by_cost(limit: CostLimit) -> dict[str, float]:
    return {} if limit is None else dict(limit) if isinstance(limit, Mapping) else {COST: limit}


def column_of(name: str) -> str:
    """Of a cost or a reward's part, in the logs. No name of the user's can then be taken for a metric's."""
    return name if name == COST or name.startswith(PART) else f"{COST}/{name}"


def excess(costs: Mapping[str, float], limits: Mapping[str, float], leeway: float = 0.0) -> float:
    """0 within all limits. Otherwise the sum of what lies above each, as a share of it; or above 0, as it is."""
    known = ((costs[name], limit) for name, limit in limits.items() if name in costs)
    return sum((max(0.0, cost - (1 + leeway) * limit) / (limit or 1) for cost, limit in known), 0.0)
