"""The sums over one played episode: of its costs, its reward's parts, and the numbers in `log_info`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.limits import COST
from canter.envs.channels import Channels, as_cost, missing_cost
from canter.envs.options import EnvOptions


class Totals:
    """Sums one episode. An entry of `info` named `cost` is summed whether or not it has a limit.

    A cost that has a limit must be reported at every step of the episode, or at none.
    """

    def __init__(self, options: EnvOptions) -> None:
        self.channels = Channels.of(options)
        self.keys = tuple(dict.fromkeys([*self.channels.costs, *options.log_info, COST]))  # Of `info`.
        self.sums: dict[str, float] = {}
        self._lacked: set[str] = set()

    def clear(self) -> None:
        self.sums, self._lacked = {}, set()

    def add_step(self, reward: Any, info: Mapping[str, Any]) -> float:
        """Returns the reward as one number, with any parts weighed."""
        weighed, parts = self.channels.weigh(reward)
        self.add(parts, info)
        return weighed

    def add(self, parts: Mapping[str, float], info: Mapping[str, Any] | None) -> None:
        """An agent that did not act has no `info`."""
        sums = self.sums
        for key, value in ((key, info.get(key)) for key in self.keys) if info is not None else ():
            if key in self.channels.costs:
                self._add_cost(key, value)
            elif value is None:
                continue
            elif isinstance(value, numbers.Real | np.bool_) or getattr(value, "shape", None) in ((), (1,)):
                sums[key] = sums.get(key, 0.0) + float(value.item() if hasattr(value, "item") else value)
        for name, part in parts.items():
            sums[name] = sums.get(name, 0.0) + part

    def _add_cost(self, name: str, value: Any) -> None:
        if value is None:
            self._lacked.add(name)
        else:
            self.sums[name] = self.sums.get(name, 0.0) + as_cost(value, name)
        if name in self._lacked and name in self.sums:
            raise missing_cost(name, {})

    def items(self) -> tuple[tuple[str, float], ...]:
        return tuple(self.sums.items())
