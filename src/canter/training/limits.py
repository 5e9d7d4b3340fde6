"""Holds a run to its `cost_limit`, by setting the price of each cost: the reward that one unit of it takes away.

Batches are charged as they are gathered, at the present price: no agent knows of costs, and nothing stored goes stale.

The price is a Lagrange multiplier, set by a PID controller (Stooke et al. 2020). The papers give each algorithm a
second critic, which follows a change of price at once, but is code in every algorithm and half as much work again in
every update. Here one critic learns the priced reward. The controller steers the price's logarithm, since the right
price may lie anywhere within several orders of magnitude.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from canter.core.limits import column_of
from canter.core.records import Episode
from canter.maths.control import PID

ADJUSTMENTS = 500  # In a run. An agent learns in about its budget, whatever that is, so the gains are set against it.

# The controller sees the excess as a share of the limit, so it knows no units.
_KP, _KI, _KD, _MOST = 4.0, 0.1, 0.4, 8.0
_LAST_KI_SHARE, _STANDARD_ERRORS = 0.2, 1.5
_FIRST_PRICE = 0.05  # Of the whole limit, in deviations of the return. Well above it, the price grows exponentially.
_RECENT_KEPT, _LASTING_KEPT = 0.9, 0.98  # Of past episodes' weight, at each adjustment.
_MOST_RECENT, _HALF_TRUSTED = 50, 10  # Episodes.


@dataclass
class FadingMoments:
    """The mean and deviation of values whose weight can be lessened as they age."""

    count: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # Of the deviations from the mean.

    def add(self, value: float) -> None:
        self.count += 1
        gap = value - self.mean
        self.mean += gap / self.count
        self.squares += gap * (value - self.mean)

    def fade(self, kept: float) -> None:
        self.count, self.squares = kept * self.count, kept * self.squares

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else 0.0


class Multiplier:
    """The Lagrange multiplier of one cost, from its totals in training episodes."""

    def __init__(self, limit: float) -> None:
        self.limit = self.unit = limit
        self.recent, self.lasting = FadingMoments(), FadingMoments()
        self.pid = PID(proportional=_KP, integral=_KI, derivative=_KD, most=_MOST)

    def add(self, cost: float) -> None:
        self.recent.add(cost)
        self.lasting.add(cost)
        self.unit = self.unit or self.recent.mean  # A limit of 0 is no unit; the first cost that was seen is.

    def adjust(self, progress: float) -> float:
        """The price of a unit of cost, in standard deviations of the return. `progress` goes from 0 to 1 in a run."""
        if not self.unit:
            return 0.0
        # Aim somewhat below the limit: a run that aimed at it would end over it half of the time.
        doubt = _STANDARD_ERRORS * self.lasting.deviation / math.sqrt(max(1.0, self.lasting.count))
        excess = (self.recent.mean + min(doubt, self.limit / 2) - self.limit) / self.unit
        # A mean of few episodes is mostly noise, which high gains would pass on to the agent.
        trust = self.recent.count / (self.recent.count + _HALF_TRUSTED)
        self.pid.proportional, self.pid.derivative = _KP * trust, _KD * trust
        # An agent answers more slowly as its learning rate falls, and an integral that kept its pace would swing.
        self.pid.integral = _KI * trust**0.5 * (1 - (1 - _LAST_KI_SHARE) * min(progress, 1.0))
        self.recent.fade(min(_RECENT_KEPT, _MOST_RECENT / self.recent.count))
        self.lasting.fade(_LASTING_KEPT)
        # The excess is at least -1. Unclipped, a cost of 40 limits would wind the price up 40 times faster than down.
        return _FIRST_PRICE * math.expm1(self.pid.step(min(excess, 1.0))) / self.unit

    def state_dict(self) -> dict[str, Any]:
        moments = {"recent": asdict(self.recent), "lasting": asdict(self.lasting)}
        return moments | {"pid": asdict(self.pid), "unit": self.unit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.recent, self.lasting = FadingMoments(**state["recent"]), FadingMoments(**state["lasting"])
        self.pid, self.unit = PID(**state["pid"]), state["unit"]


class CostLimits:
    """Hears of each training episode, and every `period` steps adjusts the `prices`."""

    def __init__(self, limits: Mapping[str, float], budget: int) -> None:
        self._budget, self.period = budget, -(-budget // ADJUSTMENTS)  # In steps.
        self._multipliers = {name: Multiplier(limit) for name, limit in limits.items()}
        self._returns = FadingMoments()
        self.prices = dict.fromkeys(limits, 0.0)

    def add_episode(self, episode: Episode) -> None:
        self._returns.add(episode.return_)
        for name, multiplier in self._multipliers.items():
            multiplier.add(episode.totals[name])

    def adjust(self, step: int) -> None:
        if self._returns.count:
            # The spread of returns gives prices the reward's units, and a constant in the reward does not change it.
            spread = max(self._returns.deviation, abs(self._returns.mean) / 1000) or 1.0
            self.prices = {name: spread * each.adjust(step / self._budget) for name, each in self._multipliers.items()}

    def measures(self) -> dict[str, float]:
        return {f"price/{column_of(name)}": price for name, price in self.prices.items()}

    def state_dict(self) -> dict[str, Any]:
        multipliers = {name: each.state_dict() for name, each in self._multipliers.items()}
        return {"multipliers": multipliers, "returns": asdict(self._returns), "prices": self.prices}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns = FadingMoments(**state["returns"])
        self.prices = {name: state["prices"][name] for name in self.prices}
        for name, multiplier in self._multipliers.items():
            multiplier.load_state_dict(state["multipliers"][name])
