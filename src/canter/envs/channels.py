"""What a step gives beside one reward: its costs, and the parts of a reward that is a vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from canter.core.errors import EnvError, suggestion
from canter.core.limits import PART
from canter.envs.codec.observations import FLOAT32_MAX
from canter.envs.contract import as_numbers, as_reward
from canter.envs.options import EnvOptions


@dataclass(frozen=True)
class Channels:
    """Reads a step's costs from its info, and weighs the parts of its reward."""

    costs: tuple[str, ...] = ()  # Entries of `info`.
    weights: tuple[float, ...] = ()  # Of a reward's parts.

    @classmethod
    def of(cls, options: EnvOptions) -> "Channels":
        return cls(tuple(options.limits), options.reward_weights)

    @cached_property
    def parts(self) -> tuple[str, ...]:
        return tuple(f"{PART}{place}" for place in range(len(self.weights)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.costs, *self.parts)

    def weigh(self, reward: Any) -> tuple[float, dict[str, float]]:
        """The weighted sum of the reward's parts, and those parts by name."""
        if not self.weights:
            return as_reward(reward), {}
        array = as_numbers(reward, "the reward")
        if array.size != len(self.weights):
            raise EnvError(
                f"the reward has shape {array.shape}, and reward_weights has {len(self.weights)} weights. "
                "Give one weight for each of its parts."
            )
        parts = list(map(as_reward, array.ravel().tolist()))
        total = sum(weight * part for weight, part in zip(self.weights, parts, strict=True))
        return as_reward(total), dict(zip(self.parts, parts, strict=True))

    def costs_in(self, info: Mapping[str, Any]) -> dict[str, float]:
        for name in self.costs:
            if name not in info:
                raise missing_cost(name, info)
        return {name: as_cost(info[name], name) for name in self.costs}


def missing_cost(name: str, info: Mapping[str, Any]) -> EnvError:
    return EnvError(
        f"info[{name!r}] is missing. Every step must give each cost that cost_limit names, even if it is 0. For a cost "
        f"under another key, write cost_limit={{key: limit}}.{suggestion(name, map(str, info))}"
    )


def as_cost(value: Any, name: str) -> float:
    if type(value) is not float:
        array = as_numbers(value, f"info[{name!r}]")
        if array.size != 1:
            raise EnvError(f"info[{name!r}] has shape {array.shape}. A cost is one number: give each its own key.")
        value = float(array.item())
    if not 0 <= value <= FLOAT32_MAX:
        remedy = "put a gain into the reward" if value < 0 else "look for a division by zero or an overflow"
        shown = "NaN" if math.isnan(value) else value
        raise EnvError(f"info[{name!r}] is {shown}. A cost must be finite, and 0 or more: {remedy}.")
    return value  # type: ignore[no-any-return]
