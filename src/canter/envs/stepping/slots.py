"""Reading the slots of Gymnasium's vector environments: their results, their methods and their resets."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from canter.core.arrays import Array
from canter.envs.codec.spaces import branches
from canter.envs.wrappers import call_or_read, layers

OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)  # Their slots are plain environments.


class PartialReset(dict[str, Any]):
    """The options that reset some slots. They still show the mask after the vector environment has popped it.

    Gymnasium's RecordEpisodeStatistics looks only then, and would take this for a reset of every slot.
    """

    def __init__(self, mask: Array) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *([self._mask] if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def stack(space: gymnasium.Space[Any], actions: list[Any]) -> Any:
    batch: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, batch)


def slot(batch: Any, index: int, space: gymnasium.Space[Any] | None) -> Any:
    """Of a space that is no array, a batch is a tuple of its members."""
    members = (branches(space) if space is not None else None) or {}
    if isinstance(batch, Mapping):
        return {key: slot(member, index, members.get(key)) for key, member in batch.items()}
    if type(batch) is tuple and members:
        return tuple(slot(member, index, members.get(place)) for place, member in enumerate(batch))
    return by_position(batch)[index]


def by_position(rows: Any) -> Any:
    """A pandas table would take a number for a label."""
    return getattr(rows, "iloc", rows)


def slot_info(infos: Any, index: int) -> dict[str, Any]:
    """Gymnasium puts an array beside each key, under "_key", that says which slots gave it."""
    if isinstance(infos, list):
        return dict(infos[index])
    info = {}
    for key, values in infos.items():
        is_presence = str(key).startswith("_") and key[1:] in infos
        if is_presence or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = slot_info(values, index)
        else:
            info[key] = by_position(values)[index] if getattr(values, "ndim", 0) or isinstance(values, list) else values
    return info


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because some classes share one `metadata` among all their instances.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def owner_of(env: VectorEnv, name: str) -> VectorEnv | None:
    """The outermost layer that has this method or attribute. A vector of copies has those that all its copies have."""
    if name not in dir(VectorWrapper):  # Those only lead inward.
        for layer in layers(env):
            if isinstance(layer, VectorWrapper) and hasattr(layer, name):
                return layer
    inner = env.unwrapped
    # The copies are asked first, since an error inside a subprocess would end it.
    has_it = all(inner.call("has_wrapper_attr", name)) if isinstance(inner, OF_COPIES) else hasattr(inner, name)
    return inner if has_it else None


def call_vector(owner: VectorEnv, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A vector of copies gives a result for each. Any other gives its one result."""
    if isinstance(owner, OF_COPIES):
        return owner.call(name, *args, **kwargs)
    return call_or_read(getattr(owner, name), args, kwargs)
