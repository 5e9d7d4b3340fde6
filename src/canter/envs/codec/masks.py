"""Action masks: where an environment keeps them, and their many forms as one row of flags."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import EnvError, SettingError
from canter.envs.codec.actions import ActionGroup, ActionNode
from canter.envs.codec.observations import MASK_KEY, has_mask_key
from canter.envs.contract import as_numbers, is_mapping
from canter.envs.wrappers import layers

MASK_METHOD = "action_masks"
_LOOKS_LIKE_A_MASK = re.compile(
    r"(?!_|set_)(.*(action.*mask|mask.*action|(legal|valid|avail\w*)_(actions|moves))\w*|(get_|legal_)?masks?)"
)


def mask_method(env: Any, info: Mapping[str, Any], name: str | None = None) -> Callable[[], Any] | None:
    """Reads `action_masks`, a method or an attribute, unless the observation or the first `info` has the mask.

    With the `name` that `masks` gives, it reads that, unless that is a key.
    """
    if name is None and (has_mask_key(env.observation_space) or MASK_KEY in info):
        return None
    if not env.has_wrapper_attr(attribute := name or MASK_METHOD) or name in info:
        return None
    method: Callable[[], Any] = env.get_wrapper_attr(attribute)
    return method if callable(method) else lambda: env.get_wrapper_attr(attribute)


def find_mask(obs: Any, info: Mapping[str, Any], method: Callable[[], Any] | None, name: str | None = None) -> Any:
    """The mask as the environment wrote it, or None."""
    if is_mapping(obs) and (name or MASK_KEY) in obs:
        return obs[name or MASK_KEY]
    return method() if method else info.get(name or MASK_KEY)


def has_masks(obs: Any, info: Mapping[str, Any], has_method: bool, name: str | None) -> bool:
    """Whether the first reset shows a mask. Raises if `masks` names one that is not there."""
    if name is None:
        return has_method or MASK_KEY in info
    if not (has_method or name in info or (is_mapping(obs) and name in obs)):
        raise SettingError(
            f"masks={name!r} is not a method or an attribute of the environment, nor a key of its first info or "
            "observation. Name the one that gives the legal actions, or give true or false."
        )
    return True


def refuse_mask_name(name: str | None, remedy: str) -> None:
    """For an engine that reads masks from nowhere but their usual place."""
    if name not in (None, MASK_KEY):
        raise SettingError(f"masks={name!r} cannot apply: {remedy}")


def as_flags_if_listed(mask: Any, size: int, start: int, any_length: bool = False) -> Any:
    """What is named as a mask may list the legal values of one choice. From three on, that cannot look like flags.

    Where flags may have `any_length`, as a pointer's do, only a set or a number above 1 tells a list from them.
    """
    is_set = isinstance(mask, set | frozenset)
    array = as_numbers(sorted(mask) if is_set else mask, "the action mask")
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):  # NumPy reads an empty list as floats.
        return mask
    may_be_flags = not is_set and np.isin(array, (0, 1)).all() and (any_length or size < 3 or len(array) == size)
    flags = np.isin(np.arange(start, start + size), array)
    return mask if may_be_flags or flags.sum() != len(array) else flags


def missing_mask(name: str | None = None) -> EnvError:
    return EnvError(
        f"the action mask ({name or MASK_KEY!r}) is missing. Give one with every observation but a termination's, "
        "or ignore masks with masks=False."
    )


def missing_part(key: str) -> EnvError:
    return EnvError(f"the action mask lacks {key!r}, which it had before. Give it each time; None allows everything.")


def parts_covered(node: ActionNode, mask: Any) -> Iterator[str]:
    """The names of the choices that a mask speaks of: all, unless it is a dict that leaves keys out."""
    if isinstance(node, ActionGroup) and node.keys is not None and isinstance(mask, Mapping):
        for key, member in zip(node.keys, node.members, strict=True):
            yield from parts_covered(member, mask[key]) if key in mask else ()
    else:
        yield from (field.part.name for field in node.fields() if field.part.sizes)


def unexpected_mask() -> EnvError:
    return EnvError(
        f"info has an {MASK_KEY!r}, but there was none at the first reset. "
        "Return it from reset() too, or ignore masks with masks=False."
    )


def misnamed_mask_notices(env: Any, obs: Any, info: Mapping[str, Any]) -> list[str]:
    """For an environment in which no mask was found: a warning, if something in it is named like one."""
    attributes = (name for layer in layers(env) for name in dir(type(layer)))
    holders = {
        "info[{!r}]": info,
        "The observation's {!r}": obs if is_mapping(obs) else (),
        "The environment's {}": attributes,
    }
    found = ((place, name) for place, names in holders.items() for name in map(str, names))
    return [
        f"{place.format(name)} looks like an action mask, but is not read as one, so every action counts as legal. "
        f"Read it with masks={name!r}; or, to do without, set masks=False."
        for place, name in found
        if _LOOKS_LIKE_A_MASK.fullmatch(name)
    ][:1]


def flatten_mask(node: ActionNode, mask: Any) -> Array:
    """One flag for each value of each choice under `node`. In a Dict or Tuple, None allows everything."""
    size = node.flags
    if mask is None:
        return np.ones(size, bool)
    members = _split(node, mask) if isinstance(node, ActionGroup) else None
    if members is not None:
        return np.concatenate([np.ones(0, bool), *(flatten_mask(member, entry) for member, entry in members)])
    if (values := _ravel(mask)).size != size:
        raise EnvError(
            f"the action mask has {values.size} flags where {size} are needed. "
            "Give one for each value of each discrete choice, and so two for each bit of a MultiBinary."
        )
    return as_flags(values)


def as_flags(mask: Any) -> Array:
    values = _ravel(mask)
    flags = values.astype(bool)
    if 1 in (flags != values).tobytes():  # Several times as quick as `any`.
        raise EnvError(f"the action mask holds {values[flags != values][0]}. Use 1 for legal and 0 for illegal.")
    return flags


def _split(group: ActionGroup, mask: Any) -> list[tuple[ActionNode, Any]] | None:
    """Each member with its own mask; None if the mask is flat."""
    if group.keys is not None and isinstance(mask, Mapping):
        for key in mask:
            if key not in group.keys:
                raise EnvError(f"the action mask has the key {key!r}. Use the action's keys, {list(group.keys)}.")
        return [(member, mask.get(key)) for key, member in zip(group.keys, group.members, strict=True)]
    if isinstance(mask, tuple | list) and len(mask) == len(group.members) and not any(map(np.isscalar, mask)):
        return list(zip(group.members, mask, strict=True))
    return None


def _ravel(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_ravel(member) for member in mask])
    return as_numbers(mask, "the action mask").ravel()
