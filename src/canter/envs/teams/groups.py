"""Which agents share a policy, and what that policy is shown."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.errors import EnvError, SettingError, suggestion
from canter.core.spaces import Leaf
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import leaf_names, observation_fields, reachable_keys, select_leaves
from canter.envs.codec.masks import has_masks
from canter.envs.codec.observations import ObsField
from canter.envs.codec.spaces import describe_leaf, describe_part, unused_name
from canter.envs.options import EnvOptions
from canter.envs.teams.team import AgentId, AgentSteps, Team, name_some

STATE_KEY = "state"


@dataclass(frozen=True)
class GroupSpec:
    """The agents that share one policy. A Gymnasium environment has one group, without a name or named agents."""

    codec: Codec
    name: str = ""
    agents: tuple[str, ...] = ()
    identity: str = ""  # The leaf that holds an agent's place in `agents`, if the policy is told it.
    state: tuple[str, ...] = ()  # The leaves that hold the environment's global state.

    @property
    def own_codec(self) -> Codec:
        """The codec of an agent's own observation, without the identity and the state."""
        own = tuple(field for field in self.codec.fields if field.leaf.name not in (self.identity, *self.state))
        return dataclasses.replace(self.codec, fields=own)


def float64_keys(groups: Iterable[GroupSpec]) -> tuple[str, ...]:
    return tuple(leaf.name for group in groups for leaf in group.codec.spaces.leaves if leaf.dtype == "float64")


def form_groups(team: Team, options: EnvOptions, first: AgentSteps) -> tuple[GroupSpec, ...]:
    """`first` is what a reset reported, which shows where there are masks."""
    spaces_by_agent = {agent: team.spaces(agent) for agent in team.agents}
    leaves = {agent: leaf_names(spaces_by_agent[agent][0]) for agent in team.agents}
    all_leaves = {name for names in leaves.values() for name in names}
    state = () if STATE_KEY in reachable_keys(all_leaves) else _state_fields(team, options)
    all_leaves |= {field.leaf.name for field in state}
    named = {setting: getattr(options, setting) for setting in ("critic_only", "drop_keys", "layouts")}
    named |= {"capacity": options.capacity if isinstance(options.capacity, dict) else ()}
    for setting, keys in (named | {"points_to": filter(None, [options.points_to])}).items():
        select_leaves(setting, keys, all_leaves)  # Refuses a key that no agent observes.

    groups = []
    for name, members in _members(spaces_by_agent, options).items():
        # A group that has yet to act is taken to be like the others.
        seen = [first[agent] for agent in members if agent in first and first[agent].asked]
        asked = seen or [report for report in first.values() if report.asked or not options.mask_name]
        masked = any(has_masks(report.obs, report.info, False, options.mask_name) for report in asked)
        try:
            codec = Codec.from_spaces(*spaces_by_agent[members[0]], options_for(options, leaves[members[0]]), masked)
        except EnvError as fault:
            raise EnvError(f"For agent {members[0]!r}: {fault}") from None
        identity = unused_name("identity", all_leaves) if options.identity and len(members) > 1 else ""
        added = (_identity_field(identity, len(members)), *state) if identity else state
        codec = dataclasses.replace(codec, fields=codec.fields + added)
        state_leaves = tuple(field.leaf.name for field in state)
        groups.append(GroupSpec(codec, name, tuple(map(str, members)), identity, state_leaves))
    return tuple(groups)


def _members(
    spaces_by_agent: Mapping[AgentId, tuple[Space[Any], Space[Any]]], options: EnvOptions
) -> dict[str, Sequence[AgentId]]:
    """The groups that the user named, and then the other agents by their spaces."""
    groups: dict[str, Sequence[AgentId]] = {}
    placed: dict[AgentId, str] = {}
    for name, patterns in options.groups.items():
        groups[name] = members = _matching(name, patterns, spaces_by_agent)
        for agent in members:
            if placed.setdefault(agent, name) != name:
                raise SettingError(f"groups puts {agent!r} in both {placed[agent]!r} and {name!r}: choose one.")
            for kind, own, firsts in zip(
                ("observes", "acts in"), spaces_by_agent[agent], spaces_by_agent[members[0]], strict=True
            ):
                if own != firsts:
                    raise SettingError(
                        f"The group {name!r} cannot share a policy: {members[0]!r} {kind} {firsts}, but {agent!r} "
                        f"{kind} {own}. Put them in different groups, or wrap the environment so that they agree."
                    )
    alike: list[list[AgentId]] = []
    for agent in spaces_by_agent:
        if agent not in placed:
            peers = next(
                (each for each in alike if options.share_policy and spaces_by_agent[each[0]] == spaces_by_agent[agent]),
                None,
            )
            if peers is None:
                alike.append(peers := [])
            peers.append(agent)
    for members in alike:
        first, stems = str(members[0]), {str(agent).rstrip("0123456789_- ") for agent in members}
        stem = stems.pop() if len(stems) == 1 < len(members) else ""  # "train", for train_0 and train_1.
        groups[stem if stem and stem not in groups else unused_name(first, groups)] = members
    return groups


def _matching(name: str, patterns: Iterable[Any], agents: Collection[AgentId]) -> list[AgentId]:
    chosen: set[AgentId] = set()
    for pattern in map(str, patterns):
        found = [agent for agent in agents if str(agent) == pattern]
        found = found or [agent for agent in agents if fnmatchcase(str(agent), pattern)]
        if not found:
            raise SettingError(
                f"groups puts {pattern!r} in {name!r}, but the agents are {name_some(agents)}."
                f"{suggestion(pattern, map(str, agents))}"
            )
        chosen.update(found)
    if not (name and chosen):
        raise SettingError(f"groups has {name!r} with {len(chosen)} agents: give each group a name, and some agents.")
    return [agent for agent in agents if agent in chosen]


def options_for(options: EnvOptions, leaves: Collection[str]) -> EnvOptions:
    """The options without the keys that are not among these leaves, since agents may observe different ones."""
    keys, capacity = reachable_keys(leaves), options.capacity
    return dataclasses.replace(
        options,
        critic_only=tuple(key for key in options.critic_only if key in keys),
        drop_keys=tuple(key for key in options.drop_keys if key in keys),
        layouts={name: layout for name, layout in options.layouts.items() if name in leaves},
        capacity={name: x for name, x in capacity.items() if name in keys} if isinstance(capacity, dict) else capacity,
        points_to=options.points_to if options.points_to in keys else None,
    )


def _state_fields(team: Team, options: EnvOptions) -> tuple[ObsField, ...]:
    if STATE_KEY not in options.critic_only:
        return ()
    try:
        state = team.env.state()
    except (NotImplementedError, AttributeError) as error:
        if getattr(error, "name", "metadata") != "metadata":  # PettingZoo's own refusal reads that attribute.
            raise
        raise SettingError(
            f"critic_only names {STATE_KEY!r}, but {team.name} has no state(), and no agent observes such a key. "
            "Give it a state() method and a state_space, or leave the setting out."
        ) from None
    declared = getattr(team.env, "state_space", None)
    space = spaces.Dict({STATE_KEY: spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared})
    own = dataclasses.replace(options_for(options, leaf_names(space)), critic_only=())
    fields = observation_fields(space, own, without_mask=False)
    return tuple(dataclasses.replace(field, leaf=dataclasses.replace(field.leaf, critic_only=True)) for field in fields)


def _identity_field(name: str, count: int) -> ObsField:
    return ObsField((name,), Leaf(name=name, kind="category", shape=(), dtype="int64", sizes=(count,), starts=(0,)))


def describe_groups(groups: Iterable[GroupSpec]) -> str:
    """The spaces of each on one line, after its agents if it has several."""
    words = []
    for group in groups:
        spaces = group.codec.spaces
        words += [f"for {name_some(group.agents)}"] * bool(group.agents)
        words += [f"{leaf.name}: {describe_leaf(leaf)}" for leaf in spaces.leaves]
        words += [f"{part.name}: {describe_part(part)}" for part in spaces.parts] + ["masks"] * spaces.masked
    return "; ".join(words)
