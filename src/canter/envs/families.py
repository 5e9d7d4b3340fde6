"""Families of environments known by id: what each needs installed, and its standard protocol."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import missing_extra

Env: TypeAlias = gymnasium.Env[Any, Any]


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


def _box2d_protocol(env: Env) -> Env:
    return FreshWorld(env) if type(env.unwrapped).__name__ == "BipedalWalker" else env


@dataclass(frozen=True)
class Family:
    name: str
    package: str  # Where the entry points of its ids lie.
    extra: str | None = None  # Canter's extra that installs `module`.
    module: str | None = None
    prefixes: tuple[str, ...] = ()  # Of ids that exist only once `module` has been imported.
    protocol: Callable[[Env], Env] | None = None

    def require(self, env_id: str) -> None:
        if self.module and self.extra:
            try:
                importlib.import_module(self.module)
            except ImportError:
                raise missing_extra(self.extra, env_id) from None


FAMILIES = (
    Family("classic", "gymnasium.envs.classic_control"),
    Family("toy-text", "gymnasium.envs.toy_text"),
    Family("box2d", "gymnasium.envs.box2d", extra="box2d", module="Box2D", protocol=_box2d_protocol),
    Family("mujoco", "gymnasium.envs.mujoco", extra="mujoco", module="mujoco"),
    Family(
        "minigrid",
        "minigrid.",
        extra="minigrid",
        module="minigrid",
        prefixes=("minigrid-", "babyai-"),
        protocol=GridCodes,
    ),
)


def register_family(env_id: str) -> None:
    """Import the package that registers this id, if it is one of a known family."""
    for family in FAMILIES:
        if env_id.lower().startswith(family.prefixes):
            family.require(env_id)


def family_of(spec: EnvSpec) -> Family | None:
    entry_point = spec.entry_point if isinstance(spec.entry_point, str) else ""
    return next((family for family in FAMILIES if entry_point.startswith(family.package)), None)


@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Gymnasium's models draw deprecation notes from MuJoCo, which would log them into the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:  # The user's maker may be the first to import it, too late to be silenced.
        log = Path("MUJOCO_LOG.TXT")
        existed = log.exists()
        yield
        if not existed and "mujoco" in sys.modules:
            log.unlink(missing_ok=True)
        return
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(handler or (lambda message: None))
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)
