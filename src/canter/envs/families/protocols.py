"""The wrappers that families put around environments which Canter does not adapt itself."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.envs.contract import Env


class GridCodes(gymnasium.ObservationWrapper[Any, Any, Any]):
    """MiniGrid without its text, and with each cell declared as the codes of an object, a colour and a state."""

    def __init__(self, env: Env) -> None:
        from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

        super().__init__(env)
        members: Any = env.observation_space
        sizes = np.broadcast_to([len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)], members["image"].shape)
        self.observation_space = spaces.Dict(
            direction=members["direction"], image=spaces.MultiDiscrete(sizes, dtype=np.uint8)
        )

    def observation(self, observation: Any) -> Any:
        return {"direction": observation["direction"], "image": observation["image"]}


class FreshWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Rebuilds BipedalWalker's physics at each reset. Otherwise an episode depends on those before it."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        walker: Any = self.unwrapped
        walker._destroy()
        walker.world = type(walker.world)()
        return self.env.reset(seed=seed, options=options)


def box2d_protocol(env: Env) -> Env:
    return FreshWorld(env) if type(env.unwrapped).__name__ == "BipedalWalker" else env


def pettingzoo_protocol(env: Any) -> Any:
    """Restarts the timer of knights_archers_zombies at each reset. Otherwise an episode depends on those before it."""
    from pettingzoo.utils import BaseParallelWrapper

    class FreshTimer(BaseParallelWrapper):  # type: ignore[misc]
        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            self.unwrapped.zombie_spawn_interval.reset()
            return self.env.reset(seed=seed, options=options)

    return FreshTimer(env) if hasattr(env.unwrapped, "zombie_spawn_interval") else env
