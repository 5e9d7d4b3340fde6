"""The sums over one played episode: of its costs, its reward's parts, and the numbers in `log_info`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.limits import COST
from canter.envs.channels import as_cost
from canter.envs.options import EnvOptions


class Totals:
    """A step that lacks an entry adds nothing. An entry named `cost` is summed whether or not it has a limit."""

    def __init__(self, options: EnvOptions) -> None:
        self.channels = options.channels
        self.keys = tuple(dict.fromkeys([*self.channels.costs, *options.log_info, COST]))  # Of `info`.
        self.sums: dict[str, float] = {}

    def clear(self) -> None:
        self.sums = {}

    def add_step(self, reward: Any, info: Mapping[str, Any]) -> float:
        """Gives the one reward."""
        weighed, parts = self.channels.weigh(reward)
        self.add(parts, info)
        return weighed

    def add(self, parts: Mapping[str, float], info: Mapping[str, Any]) -> None:
        sums = self.sums
        for key in self.keys:
            if (value := info.get(key)) is None:
                continue
            if key in self.channels.costs:
                sums[key] = sums.get(key, 0.0) + as_cost(value, key)
            elif isinstance(value, numbers.Real | np.bool_) or getattr(value, "shape", None) in ((), (1,)):
                sums[key] = sums.get(key, 0.0) + float(value.item() if hasattr(value, "item") else value)
        for name, part in parts.items():
            sums[name] = sums.get(name, 0.0) + part

    def items(self) -> tuple[tuple[str, float], ...]:
        return tuple(self.sums.items())
