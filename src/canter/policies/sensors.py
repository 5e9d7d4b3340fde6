"""Carries a policy's weights over to observations that have gained or lost sensors.

A new sensor starts with no weight, so the policy acts as it did. A lost one counts as reading its mean.
Where the two observations could be matched in several ways, `changed_sensors` has to say which.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from canter.agents.agent import Agent
from canter.agents.building import bodies_of, build_agent
from canter.core.arrays import Array
from canter.core.spaces import Leaf, Spaces
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField, as_label
from canter.experience.dataset import Dataset
from canter.nets.encoders import DefaultEncoder
from canter.nets.set_encoder import SetEncoder
from canter.nets.statistics import UNMEASURED
from canter.policies.weights import registered_weights

Sources = dict[str, tuple[str, Array]]
"""For each new leaf that is not wholly new: the old one's name, and each element's place in that, or -1."""

_BY_LEAF = re.compile(r"(.*\b(?:inputs\.leaves|encoder\.branches|obs_statistics\.moments))\.(\d+)\.(.*)")


class MisfitError(Exception):
    """Its text is a reason and a remedy."""


def with_columns(codec: Codec, dataset: Dataset | None) -> Codec:
    """An environment's array has no names, but the data beside it may say what each of its numbers is."""
    names = (dataset.columns or {}).get("obs") if dataset else None
    if not isinstance(names, list | tuple) or [each.leaf.shape for each in codec.fields] != [(len(names),)]:
        return codec
    return dataclasses.replace(codec, fields=(dataclasses.replace(codec.fields[0], columns=tuple(map(str, names))),))


class _Changes:
    """The entries of `changed_sensors`. They are looked up and never parsed, since a name may hold any character."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries, self.unused = set(entries), set(entries)

    def has(self, entry: str) -> bool:
        self.unused.discard(entry)
        return entry in self._entries


def changes_for(group: str, groups: Sequence[str], changed: Sequence[str | int]) -> list[str]:
    """In a team, an entry of `changed_sensors` that begins with a group's name and a slash is for that group alone."""
    others = tuple(f"{each}/" for each in groups if each != group)
    return [each.removeprefix(f"{group}/") for each in map(str, changed) if not each.startswith(others)]


def match_sensors(before: Sequence[ObsField], after: Sequence[ObsField], changed: Sequence[str]) -> Sources:
    """By key, and within an array by column, if both were read from tables."""
    changes, old, new = _Changes(changed), *({each.leaf.name: each for each in fields} for fields in (before, after))
    if len(old) == len(new) == 1 and not (before[0].path and after[0].path):  # A bare array has no key to compare.
        earlier = dict(zip(new, old, strict=True))
    else:
        in_tuples = [each.leaf.name for each in (*before, *after) if any(isinstance(key, int) for key in each.path)]
        earlier = _earlier_names("keys", list(old), list(new), changes, in_tuples)
    sources = {
        now: (was, _places(old[was], new[now], changes, prefix=f"{now}:" * (len(new) > 1)))
        for now, was in earlier.items()
    }
    if changes.unused:
        raise MisfitError(
            f"changed_sensors has {sorted(changes.unused)}, and no such sensor was added, removed or renamed. "
            "Leave that out"
        )
    return sources


def _earlier_names(
    kind: str, known: Sequence[str], wanted: Sequence[str], changes: _Changes, in_tuples: Collection[str] = ()
) -> dict[str, str]:
    """What the policy called each of the `wanted` sensors that it had."""
    renamed = [(now, was) for was in known for now in wanted if changes.unused and changes.has(f"{was}={now}")]
    if any(len(set(names)) < len(renamed) for names in zip(*renamed, strict=True)):
        raise MisfitError(f"changed_sensors has one of the {kind} in two renamings. Leave one of those out")
    moved = {was for _, was in renamed}
    earlier = {name: name for name in wanted if name in known and name not in moved} | dict(renamed)
    if not earlier:
        raise MisfitError(
            f"it has the {kind} {known}, and this run has none of them. Give them the names that they had, or list "
            f"each that was renamed, as in changed_sensors={[f'{known[0]}={wanted[0]}']}"
        )
    lost = [name for name in known if name not in earlier.values() and not changes.has(name)]
    gained = [name for name in wanted if name not in earlier and not changes.has(name)]
    if lost and gained:
        raise MisfitError(
            f"this run lacks its {kind} {lost} and has {gained}, which may be the same sensors. List each in "
            f"changed_sensors: as {f'{lost[0]}={gained[0]}'!r} if it was renamed, or as {gained[0]!r} if it is new"
        )
    if unclear := [name for name in lost + gained if name in in_tuples]:
        raise MisfitError(
            f"a Tuple has {'lost' if lost else 'gained'} {unclear}, and its other members may have moved. List in "
            f"changed_sensors each that was {'removed' if lost else 'added'}, such as {unclear[0]!r}, and each that "
            "has moved as 'old=new'"
        )
    return earlier


def _places(was: ObsField, now: ObsField, changes: _Changes, prefix: str) -> Array:
    """In `changes`, the places of an array without columns come after its `prefix`."""
    if was.columns and now.columns:
        spellings = {as_label(name): name for name in was.columns}
        wanted = [spellings.get(as_label(name), name) for name in now.columns]
        earlier = _earlier_names("columns", list(was.columns), wanted, changes)
        return np.array([was.columns.index(earlier[name]) if name in earlier else -1 for name in wanted])
    old, new = was.leaf, now.leaf
    if old.size == new.size:
        return np.arange(new.size)
    if {old.kind, new.kind} - {"number", "binary"} or old.kind != new.kind or len(old.shape) + len(new.shape) > 2:
        raise MisfitError(
            f"its {old.name!r} has the shape {old.shape}, not {new.shape}. Only a row of numbers may change its length"
        )
    shorter, longer = sorted((old.size, new.size))
    kept = np.array([place for place in range(longer) if not changes.has(f"{prefix}{place}")])
    if len(kept) != shorter:
        last = [f"{prefix}{place}" if prefix else place for place in range(shorter, longer)]
        raise MisfitError(
            f"its {old.name!r} has {old.size} numbers, not {new.size}, and nothing says which {longer - shorter} "
            f"{'this run adds' if new.size > old.size else 'this run lacks'}. List their places in the longer array, "
            f"from 0: if they are its last, changed_sensors={last}"
        )
    places = np.full(longer, -1)
    places[kept] = np.arange(shorter)
    return kept if new.size < old.size else places


def is_unchanged(sources: Sources, before: Spaces, after: Spaces) -> bool:
    pairs = zip(before.leaves, after.leaves, strict=False)
    return len(before.leaves) == len(after.leaves) and all(
        sources.get(new.name, ("",))[0] == old.name and np.array_equal(sources[new.name][1], np.arange(old.size))
        for old, new in pairs
    )


def rewired(weights: Mapping[str, Array], before: Spaces, sources: Sources, agent: Agent) -> dict[str, Array]:
    """The stored `weights`, as `agent` would hold them."""

    def built(leaves: Sequence[Leaf]) -> Agent:
        spaces = dataclasses.replace(agent.spaces, leaves=tuple(leaves))
        return build_agent(type(agent), spaces, agent.given_settings, seed=0, advise=False)

    if not (bodies := list(bodies_of(agent))) or any(body.has_custom_encoder for body in bodies):
        raise MisfitError(
            "its observations were others, and only Canter's own encoder can gain or lose one. Give it those"
        )
    if SetEncoder.is_needed([*before.leaves, *agent.spaces.leaves]):
        raise MisfitError(
            "its observations were others, and with sets or text only their capacity can change. Give it those"
        )
    old, fresh = built(before.leaves), registered_weights(agent)
    result = {name: array for name, array in weights.items() if not _BY_LEAF.fullmatch(name)}
    for name, blank in fresh.items():
        if found := _BY_LEAF.fullmatch(name):
            result[name] = _of_leaf(
                found, blank, weights, sources, _leaf_names(old, found[1]), _leaf_names(agent, found[1])
            )

    # The weights that read the encoded observation are those that grow with one more number in it.
    def readers(critic_only: bool) -> dict[str, int]:
        extra = Leaf(name="\0", kind="binary", shape=(1,), dtype="uint8", critic_only=critic_only)
        larger = registered_weights(built([*agent.spaces.leaves, extra]))
        grown = {name: np.not_equal(larger[name].shape, each.shape) for name, each in fresh.items()}
        return {name: int(differs.argmax()) for name, differs in grown.items() if differs.any()}

    of_critics = readers(critic_only=True) if any(body.critic for body in bodies) else {}
    for name, axis in readers(critic_only=False).items():
        if name in weights:
            was, now = (_features(each, name in of_critics) for each in (old, agent))
            result[name] = _moved(
                weights[name], axis, _feature_places(was, now, sources), sum(each.size for each in was.values())
            )
    return result


def _leaf_names(agent: Agent, owner: str) -> list[str]:
    if owner == "obs_statistics.moments":
        return agent.obs_statistics.names
    return list(agent.get_submodule(owner.rsplit(".", 2)[0] + ".inputs").names)  # type: ignore[arg-type]


def _of_leaf(
    found: re.Match[str], blank: Array, weights: Mapping[str, Array], sources: Sources, old: list[str], new: list[str]
) -> Array:
    owner, number, rest = found.groups()
    name, places = sources.get(new[int(number)], ("", np.zeros(0, np.int64)))
    if name not in old or (array := weights.get(f"{owner}.{old.index(name)}.{rest}")) is None:
        return blank
    if rest == "count" or owner.endswith("branches") or np.array_equal(places, np.arange(array.size)):
        return array
    unknown = UNMEASURED if rest == "variance" else blank.ravel()
    return np.where(places >= 0, array.ravel()[places], unknown).astype(blank.dtype).reshape(blank.shape)


@torch.no_grad()
def _features(agent: Agent, critic: bool) -> dict[str, Array]:
    """Where each leaf lies in what the encoder gives, as [frames, elements]; an image's features are one row."""
    body = next((each for each in bodies_of(agent) if each.critic == critic), None) or next(bodies_of(agent))
    assert isinstance(body.encoder, DefaultEncoder)
    found, start, frames = {}, 0, agent.given_settings.frame_stack
    for (name, shape), branch in zip(body.inputs.shapes.items(), body.encoder.branches, strict=True):
        width = branch(torch.zeros(1, *shape)).shape[1]
        found[name] = (start + np.arange(width)).reshape(frames if isinstance(branch, torch.nn.Flatten) else 1, -1)
        start += width
    return found


def _feature_places(old: dict[str, Array], new: dict[str, Array], sources: Sources) -> Array:
    found = []
    for name, features in new.items():
        was, places = sources.get(name, ("", features))
        if was not in old:
            found.append(np.full(features.size, -1))
        else:
            is_by_element = len(places) == features.shape[1]
            found.append((np.where(places >= 0, old[was][:, places], -1) if is_by_element else old[was]).ravel())
    return np.concatenate(found)


def _moved(array: Array, axis: int, places: Array, width: int) -> Array:
    """What lies beyond the `width` of the old features, such as a critic's action, stays at the end."""
    if array.ndim <= axis or array.shape[axis] < width:
        return array  # It is of another network, which loading goes on to say.
    places = np.append(places, np.arange(width, array.shape[axis]))
    moved = np.where(places >= 0, np.moveaxis(array, axis, -1)[..., places], 0)
    return np.ascontiguousarray(np.moveaxis(moved, -1, axis), array.dtype)
