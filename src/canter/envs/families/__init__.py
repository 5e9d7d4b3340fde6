"""Families of environments known by id: what each needs installed, and its standard protocol."""

import contextlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import missing_extra
from canter.envs.contract import Env
from canter.envs.families import zoo
from canter.envs.families.protocols import GridCodes, box2d_protocol, pettingzoo_protocol


@dataclass(frozen=True)
class Family:
    name: str
    package: str  # Where the entry points of its ids lie.
    extra: str | None = None  # Canter's extra that installs `modules`.
    modules: tuple[str, ...] = ()
    ids: str | None = None  # A pattern for ids that Gymnasium does not know until `package` has been imported.
    switch: str | None = None  # If two families share a package, the entry of `env_kwargs` that chooses this one.
    protocol: Callable[[Env], Env] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Agent settings that are part of the protocol.
    reseed_every_steps: int = 0  # Where seeding is slow, a copy plays at least this long on one seed.

    def require(self, env_id: str) -> None:
        if self.extra and not all(map(importlib.util.find_spec, self.modules)):
            raise missing_extra(self.extra, env_id)


_DM_CONTROL = Family(
    "dm-control", f"{__name__}.dm_control", extra="dm-control", modules=("dm_control", "shimmy"), ids="dm_control/"
)
FAMILIES = (
    Family("classic", "gymnasium.envs.classic_control"),
    Family("toy-text", "gymnasium.envs.toy_text"),
    Family("box2d", "gymnasium.envs.box2d", extra="box2d", modules=("Box2D",), protocol=box2d_protocol),
    Family("mujoco", "gymnasium.envs.mujoco", extra="mujoco", modules=("mujoco",)),
    Family(
        "minigrid", "minigrid", extra="minigrid", modules=("minigrid",), ids="minigrid-|babyai-", protocol=GridCodes
    ),
    Family(
        "atari",
        f"{__name__}.atari",
        extra="atari",
        modules=("ale_py",),
        ids=r"ale/|\w+noframeskip",
        settings={"frame_stack": 4, "clip_reward": True, "normalize_reward": False},
        reseed_every_steps=5_000,
    ),
    Family("minatar", f"{__name__}.minatar", extra="minatar", modules=("minatar",), ids="minatar/"),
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


def family_of(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> Family | None:
    module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else ""
    if isinstance(spec, zoo.TeamSpec) and spec.namespace == "mpe":  # Its entry points are functions of PettingZoo's.
        module = "mpe2"
    for family in FAMILIES:
        if f"{module}.".startswith(f"{family.package}.") and (not family.switch or env_kwargs.get(family.switch)):
            return family
    return None


@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Drops MuJoCo's notes on what is deprecated in the stock models.

    MuJoCo would write them to a file in the working directory, or log them once dm_control has been imported.
    """
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:  # The user's maker may be the first to import it, too late to be silenced.
        log = Path("MUJOCO_LOG.TXT")
        existed = log.exists()
        yield
        if not existed and "mujoco" in sys.modules:
            log.unlink(missing_ok=True)
        return
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)
