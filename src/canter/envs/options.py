"""The settings that say how an environment's data is read."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from canter.core.errors import SettingError, suggestion
from canter.core.limits import CostLimit, by_cost
from canter.core.settings import Count

SET = "set"  # As a layout, it may go on with a colon and the leaf that has the set's flags.
LAYOUTS = ("channels_first", "channels_last", "vector", SET)

Capacity: TypeAlias = Count | dict[str, Count] | None


@dataclass(frozen=True)
class EnvOptions:
    masks: bool | str = True  # Obey an action mask, if the environment has one; or where it is, by name.
    critic_only: tuple[str, ...] = ()  # Observation keys that the policy does without.
    drop_keys: tuple[str, ...] = ()  # Observation keys that nothing sees.
    info_keys: tuple[str, ...] = ()  # Entries of `info` that are stored with each step.
    log_info: tuple[str, ...] = ()  # Entries of `info` that are logged when an episode ends.
    cost_limit: CostLimit = None  # Its entries of `info` are read at each step.
    reward_weights: tuple[float, ...] = ()  # Of a reward that is a vector.
    seed_globals: bool = True  # Each environment has seeded states of its own for the global generators.
    allow_normalizing_wrappers: bool = False
    float64_keys: tuple[str, ...] | None = ()  # Leaves that float32 is too coarse for. None: as the first reset shows.
    layouts: dict[str, str] = field(default_factory=dict)  # By leaf: overrides the guess of what is an image.
    capacity: Capacity = None  # The most entities of each Sequence or Graph.
    points_to: str | None = None  # The set of which an action picks an entity.
    mission: bool = True  # Read MiniGrid's.
    groups: dict[str, list[Any]] = field(default_factory=dict)  # By name: agents that share a policy.
    share_policy: bool = True  # Agents outside `groups` share a policy if their spaces are equal.
    identity: bool = False  # A shared policy is told which agent it acts for.

    @property
    def mask_name(self) -> str | None:
        return self.masks if isinstance(self.masks, str) else None

    @property
    def limits(self) -> dict[str, float]:
        return by_cost(self.cost_limit)

    def __post_init__(self) -> None:
        for name in ("critic_only", "drop_keys", "info_keys", "log_info"):
            keys = getattr(self, name)
            if isinstance(keys, str):
                raise SettingError(f"{name} takes several keys, not one string: write {name}=({keys!r},).")
        for name, layout in self.layouts.items():
            if layout not in LAYOUTS and not str(layout).startswith(f"{SET}:"):
                raise SettingError(
                    f"layouts gives {layout!r} for {name!r}: choose one of {', '.join(LAYOUTS)}."
                    f"{suggestion(str(layout), LAYOUTS)}"
                )


OPTION_SETTINGS = tuple(each.name for each in fields(EnvOptions) if each.name != "float64_keys")  # Those a user sets.
