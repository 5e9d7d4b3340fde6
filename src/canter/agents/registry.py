"""The algorithms by name. Listing them imports nothing heavy."""

import importlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from canter.core.code import describe, load_object
from canter.core.errors import SettingError, suggestion
from canter.core.spaces import Spaces

if TYPE_CHECKING:
    from canter.agents.agent import Agent

MOST_COMBINATIONS = 4096


@dataclass(frozen=True)
class Entry:
    module: str  # Within canter.agents.
    class_name: str
    takes: Literal["discrete", "continuous", "any"]
    summary: str

    def load(self) -> "type[Agent]":
        agent: type[Agent] = getattr(importlib.import_module(f"canter.agents.{self.module}"), self.class_name)
        return agent


ALGORITHMS = {
    "dqn": Entry("value.dqn", "DQN", "discrete", "Deep Q-learning, plain or double"),
    "ppo": Entry("policy.ppo", "PPO", "any", "Proximal policy optimisation"),
    "sac": Entry("continuous.sac", "SAC", "continuous", "Soft actor-critic"),
}


def find_algorithm(algorithm: "str | type[Agent]") -> "type[Agent]":
    """The class for a name, for `file.py:Class` or `module:Class`, or the class itself."""
    if isinstance(algorithm, str) and ":" not in algorithm:
        if algorithm.lower() not in ALGORITHMS:
            raise SettingError(
                f"There is no algorithm {algorithm!r}.{suggestion(algorithm, ALGORITHMS)} "
                f"Choose from {', '.join(ALGORITHMS)}, or name your own as file.py:Class."
            )
        return ALGORITHMS[algorithm.lower()].load()
    from canter.agents.agent import Agent

    found = load_object(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise SettingError(f"{algorithm!r} is not an algorithm. Give a name, or a class derived from canter.Agent.")
    return found


def registered_name(agent_class: type) -> str | None:
    """The name of this very class, if it is one of Canter's."""
    place = (agent_class.__module__, agent_class.__name__)
    names = (name for name, entry in ALGORITHMS.items() if (f"canter.agents.{entry.module}", entry.class_name) == place)
    return next(names, None)


def parent_name(agent_class: type) -> str | None:
    """The name of the nearest of Canter's algorithms that the class is, or derives from."""
    return next(filter(None, map(registered_name, agent_class.__mro__)), None)


def algorithm_name(agent_class: type) -> str:
    return registered_name(agent_class) or describe(agent_class)


def misfit(takes: str, spaces: Spaces) -> str | None:
    """Why an agent cannot take these actions, or None if it can."""
    if takes == "discrete" and spaces.numbers:
        return "it takes only discrete actions, and these have continuous parts"
    if takes == "discrete" and len(spaces.choices) > 1 and spaces.combinations > MOST_COMBINATIONS:
        return (
            f"it scores every combination of choices, and these have about 10^{math.log10(spaces.combinations):.0f}, "
            f"past the limit of {MOST_COMBINATIONS:,}"
        )
    if takes == "continuous" and spaces.choices:
        return "it takes only continuous actions, and these have discrete parts"
    if takes == "continuous" and not spaces.bounded:
        return (
            "it squashes actions into their bounds, and these have none (give the action space a finite low and high)"
        )
    return None


def algorithms_that_fit(spaces: Spaces) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if misfit(entry.takes, spaces) is None]
