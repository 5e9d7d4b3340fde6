"""One slot's share of what a Gymnasium vector environment returns."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.envs.masks import MASK_METHOD


def slot(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: slot(member, index) for key, member in batch.items()}
    # A tuple is a Tuple space's members, unless it holds the batch's own texts.
    if type(batch) is tuple and not any(isinstance(member, str) for member in batch):
        return tuple(slot(member, index) for member in batch)
    return batch[index]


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
            info[key] = values[index] if getattr(values, "ndim", 0) or isinstance(values, list) else values
    return info


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because some classes share one `metadata` among all their instances.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def has_mask_method(env: VectorEnv) -> bool:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return all(inner.call("has_wrapper_attr", MASK_METHOD))
    return hasattr(inner, MASK_METHOD)


def ask_for_masks(env: VectorEnv) -> Any:
    inner: Any = env.unwrapped
    return inner.call(MASK_METHOD) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else inner.action_masks()
