"""Observations to try a policy on: a few that its run recorded, or else made-up ones.

They are arrays [rows, ...], under the names that their columns have in a run's storage.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import CanterError
from canter.core.seeds import derive_generator
from canter.core.spaces import Leaf, Spaces, sets_of
from canter.experience.storage import Storage
from canter.nets.statistics import Moments
from canter.runs.files import load_tree, save_tree
from canter.runs.folder import RunFolder

_KIND = "recorded"
_RECORDED_ROWS, _RECORDED_BYTES = 64, 2**18
_MADE_UP_ROWS = 16


def recent_observations(agent: Agent, storage: Storage) -> dict[str, Array]:
    """A spread of the newest observations, as the policy sees them."""
    names = list(_shapes(agent.spaces))
    count = np.clip(_RECORDED_BYTES // sum(storage.columns[name][:1].nbytes for name in names), 2, _RECORDED_ROWS)
    held = storage.held(storage.stop - 4096)
    rows = held[np.unique(np.linspace(0, len(held) - 1, min(count, len(held)), dtype=np.int64))]
    return {name: storage.take(name, rows) for name in names}


def save_recorded(folder: RunFolder, by_group: Sequence[Mapping[str, Array]]) -> None:
    save_tree(folder.recorded_path, {"groups": list(by_group)}, _KIND)


def load_recorded(folder: RunFolder, group: int, spaces: Spaces) -> dict[str, Array]:
    """Empty if the file is missing or damaged: observations can be made up instead."""
    with suppress(CanterError, LookupError, TypeError):
        recorded: dict[str, Array] = load_tree(folder.recorded_path, _KIND)["groups"][group]
        if isinstance(recorded, dict) and recorded_fit(recorded, spaces):
            return recorded
    return {}


def recorded_fit(recorded: Mapping[str, Array], spaces: Spaces) -> bool:
    shapes = {name: np.shape(array) for name, array in recorded.items()}
    rows = max((shape[0] for shape in shapes.values() if shape), default=0)
    return shapes == {name: (rows, *shape) for name, shape in _shapes(spaces).items()}


def recorded_or_made_up(agent: Agent, recorded: Mapping[str, Array]) -> Mapping[str, Array]:
    """Made-up numbers have the mean and deviation of those that the agent met, and made-up masks forbid some values."""
    if len(next(iter(recorded.values()), ())):
        return recorded
    generator, statistics = derive_generator(0, "made up"), agent.obs_statistics
    moments = dict(zip(statistics.names, statistics.moments, strict=True))
    rows = {f"obs/{leaf.name}": _leaf(leaf, moments.get(leaf.name), generator) for leaf in agent.spaces.policy_leaves}
    for each in (each for each in sets_of(agent.spaces.policy_leaves).values() if each.flags is None):
        rows[f"obs/{each.name}"][generator.random((_MADE_UP_ROWS, each.capacity)) < 0.5] = 0
    if agent.spaces.masked:
        scores = [generator.random((_MADE_UP_ROWS, size)) for size in agent.spaces.choices]
        rows["mask"] = np.concatenate([each >= each.max(1, keepdims=True) / 2 for each in scores], 1)
    return rows


def as_inputs(recorded: Mapping[str, Array]) -> tuple[dict[str, Tensor], Tensor | None]:
    """The leaves by name, and the mask if there is one."""
    tensors = {name: torch.tensor(rows) for name, rows in recorded.items()}
    mask = tensors.pop("mask", None)
    return {name.removeprefix("obs/"): rows for name, rows in tensors.items()}, mask


def _shapes(spaces: Spaces) -> dict[str, tuple[int, ...]]:
    leaves = {f"obs/{leaf.name}": leaf.shape for leaf in spaces.policy_leaves}
    return leaves | ({"mask": (sum(spaces.choices),)} if spaces.masked else {})


def _leaf(leaf: Leaf, moments: object, generator: np.random.Generator) -> Array:
    shape = (_MADE_UP_ROWS, *leaf.shape)
    if leaf.kind == "category":
        values = np.reshape(leaf.starts, leaf.shape) + generator.integers(
            np.reshape(leaf.sizes, leaf.shape), size=shape
        )
    elif isinstance(moments, Moments) and moments.count:
        values = generator.normal(moments.mean.cpu().numpy(), moments.variance.abs().sqrt().cpu().numpy(), shape)
    else:
        low, high = leaf.bounds or ((0, 2) if leaf.kind == "binary" else (-2, 2))
        values = generator.uniform(low, high, shape)
    return np.asarray(values.clip(0, 255) if leaf.dtype == "uint8" else values, leaf.dtype)
