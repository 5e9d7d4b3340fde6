"""Families of environments known by id: what each needs installed, and its standard protocol."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import SettingError, missing_extra, warn
from canter.envs.contract import Env
from canter.envs.families import zoo
from canter.envs.families.tensor import TensorSpec


@dataclass(frozen=True)
class Family:
    name: str
    package: str  # Where the entry points of its ids lie.
    extra: str | None = None  # Canter's extra that installs `modules`.
    modules: tuple[str, ...] = ()
    ids: str | None = None  # A pattern for ids that Gymnasium does not know until `package` has been imported.
    switch: str | None = None  # If two families share a package, the entry of `env_kwargs` that chooses this one.
    protocol: Callable[[Env], Env] | None = None
    stepper: str | None = None  # "module:Class" of a `Stepper` that steps unwrapped copies in one call.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Agent settings that are part of the protocol.
    reseed_every_steps: int = 0  # Where seeding is slow, a copy plays at least this long on one seed.

    def require(self, env_id: str) -> None:
        if self.extra and not all(map(importlib.util.find_spec, self.modules)):
            raise missing_extra(self.extra, env_id)


def minigrid_protocol(env: Env) -> Env:
    from canter.envs.families.minigrid import GridCodes

    return GridCodes(env)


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


_DM_CONTROL = Family(
    "dm-control", f"{__name__}.dm_control", extra="dm-control", modules=("dm_control", "shimmy"), ids="dm_control/"
)
FAMILIES = (
    Family("classic", "gymnasium.envs.classic_control"),
    Family("toy-text", "gymnasium.envs.toy_text"),
    Family("box2d", "gymnasium.envs.box2d", extra="box2d", modules=("Box2D",), protocol=box2d_protocol),
    Family("mujoco", "gymnasium.envs.mujoco", extra="mujoco", modules=("mujoco",)),
    Family(
        "minigrid",
        "minigrid",
        extra="minigrid",
        modules=("minigrid",),
        ids="minigrid-|babyai-",
        protocol=minigrid_protocol,
    ),
    Family(
        "atari",
        f"{__name__}.atari",
        extra="atari",
        modules=("ale_py",),
        ids=r"ale/|\w+noframeskip",
        stepper=f"{__name__}.atari:AtariStepper",
        settings={"frame_stack": 4, "clip_reward": True, "normalize_reward": False},
        reseed_every_steps=5_000,
    ),
    Family("minatar", f"{__name__}.minatar", extra="minatar", modules=("minatar",), ids="minatar/"),
    Family("tensor", f"{__name__}.tensor", ids="tensor/"),
    replace(_DM_CONTROL, name="dm-control-pixels", switch="pixels", settings={"frame_stack": 3}),
    _DM_CONTROL,
    Family("mpe", "mpe2", extra="multi-agent", modules=("pettingzoo", "mpe2"), ids="mpe/"),
    Family(
        "pettingzoo",
        "pettingzoo",
        extra="multi-agent",
        modules=("pettingzoo",),
        ids="(classic|butterfly|sisl)/",
        protocol=pettingzoo_protocol,
    ),
    Family("flatland", f"{__name__}.flatland", extra="flatland", modules=("flatland", "pettingzoo")),
)


def known_specs(env_id: str) -> dict[str, EnvSpec]:
    """Gymnasium's registry and the ids of the family that `env_id` may be of. Canter's own adapters come first."""
    for family in FAMILIES:
        if family.ids and re.match(family.ids, env_id, re.IGNORECASE):
            family.require(env_id)
            package = importlib.import_module(family.package)
            if family.package.startswith(__name__):
                return {**gymnasium.registry, **package.specs()}
    return dict(gymnasium.registry) if env_id in gymnasium.registry else {**zoo.specs(env_id), **gymnasium.registry}


def warn_if_off_protocol(spec: EnvSpec) -> None:
    if spec.entry_point == "ale_py.env:AtariEnv":
        warn(f"{spec.id} skips a random number of frames, so it gets no protocol or preset. Use its NoFrameskip-v4 id.")


def family_of(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> Family | None:
    module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else ""
    if isinstance(spec, zoo.TeamSpec) and spec.namespace == "mpe":  # Its entry points are functions of PettingZoo's.
        module = "mpe2"
    if isinstance(spec, TensorSpec):
        module = TensorSpec.__module__
    for family in FAMILIES:
        if f"{module}.".startswith(f"{family.package}.") and (not family.switch or env_kwargs.get(family.switch)):
            return family
    return None


def require_integers(low: int, high: int, /, **arguments: object) -> None:
    """Checks the `env_kwargs` of one of Canter's own adapters. Each keyword is an argument's name."""
    for name, value in arguments.items():
        if type(value) is not int or not low <= value <= high:
            raise _refusal(name, value, f"a whole number from {low} to {high:,}")


def require_probabilities(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise _refusal(name, value, "a number from 0 to 1")


def require_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, bool):
            raise _refusal(name, value, "true or false")


def _refusal(name: str, value: object, wanted: str) -> SettingError:
    return SettingError(f"env_kwargs has {name}={value!r}: give {wanted}.")
