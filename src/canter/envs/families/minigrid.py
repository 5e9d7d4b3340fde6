"""MiniGrid and BabyAI, with their cells declared as categories and their missions as text."""

import re
import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

from canter.envs.codec.spaces import Mission
from canter.envs.contract import Env

# BabyAI declares no length. By the name of a level: room for its four instructions, for one with two objects, or one.
_LONGEST = {"Seq|Boss|TwoDoors|DoorsOrder|MoveTwo": 384, "PutNext|Synth": 96, "": 48}


class GridCodes(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Each cell has the codes of an object, a colour and a state. A mission that never changes is left out."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        given: Any = env.observation_space
        sizes = np.broadcast_to([len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)], given["image"].shape)
        members = {"direction": given["direction"], "image": spaces.MultiDiscrete(sizes, dtype=np.uint8)}
        if length := _longest_mission(env.unwrapped, given["mission"]):
            members["mission"] = Mission(length, charset=string.ascii_lowercase + " ,")
        self.observation_space, self._keys = spaces.Dict(members), tuple(members)

    def observation(self, observation: Any) -> Any:
        return {key: observation[key] for key in self._keys}


def _longest_mission(level: Any, space: Any) -> int:
    """0 if there is only one."""
    if type(space).__name__ == "BabyAIMissionSpace":
        return next(length for pattern, length in _LONGEST.items() if re.search(pattern, type(level).__name__))
    choices = space.ordered_placeholders
    return len(space.mission_func(*(max(each, key=len) for each in choices))) if choices else 0
