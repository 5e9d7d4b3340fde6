"""Starts a new agent from the weights of a stored policy.

Weights of the right shape may still mean something else in a new run. This finds where, and mends what it can.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from canter.agents.agent import Agent
from canter.agents.settings import MEANING_SETTINGS
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.settings import plain
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.envs.codec.codec import Codec
from canter.nets.actions import ActionMap
from canter.nets.ensembles import EnsembleLinear
from canter.nets.heads import DistributionBuilder
from canter.nets.layers import evaluating
from canter.nets.values import Critics
from canter.policies.loading import group_of, recorded_for
from canter.policies.policy import why_unnumbered
from canter.policies.recorded import as_inputs, recorded_or_made_up
from canter.policies.sensors import MisfitError, Sources, is_unchanged, match_sensors, rewired
from canter.policies.sharing import PolicyOrigin
from canter.policies.weights import mismatch, registered_weights, start_from
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.runs.starting import is_handed_over

_BYTES_AND_SHARES = {("uint8", (0, 255)), ("float32", (0, 1))}  # The two usual ways to write one picture.
_LEEWAY = 0.01  # Of an action's old half range.
_SAME_SPACES = "Give the environment the spaces that the policy had, with a wrapper if need be"
_SAME_BOUNDS = (
    "Declare the old bounds to keep its actions as they are; to stretch them over the new ones, wrap the environment "
    "in gymnasium.wrappers.RescaleAction with the old bounds"
)
_DECLARE_OBSERVATIONS = (
    "That was inferred from its data. Train it again on canter.Dataset(..., observation_space=env.observation_space)"
)
_DECLARE_ACTIONS = (
    "Those were inferred from its data. Train it again on canter.Dataset(..., action_space=env.action_space), or go "
    "on with another algorithm, which then has it as a teacher"
)


def init_from(agent: Agent, codec: Codec, path: str, changed_sensors: Sequence[str] = (), group: str = "") -> bool:
    """Gives a new agent the weights and normalisers of a stored policy. Its optimisers and schedules start afresh.

    Of a stored team's several groups, it takes the one with the same name. Returns whether the agent now acts as that
    policy does. It may not if the policy is of an offline algorithm and the agent of another, which takes only the
    networks that fit.
    """
    stored = PolicyFile.read(file := find_policy_file(path))
    names = [each.name for each in stored.groups]
    if len(names) > 1 and group not in names:
        raise SettingError(
            f"init_from={path!r} has a policy for each of the groups {names}, and none for "
            f"{repr(group) if group else 'a lone agent'}. Give this run's agents the same `groups`."
        )
    number = names.index(group) if len(names) > 1 else 0
    weights, before = stored.groups[number].weights, group_of(stored.groups[number], file).codec
    before = before.with_capacities(codec.capacities)
    spaces, acts_alike, from_data = before.spaces, True, PolicyOrigin.of(stored).is_data
    handed_over = is_handed_over(stored, type(agent))
    can_rescale = bool(agent.gaussian_heads()) and _choices(spaces) == _choices(agent.spaces)
    keeps_actions = spaces.parts == agent.spaces.parts or can_rescale or not handed_over
    not_copied = ("scheduled.",) if agent.settings.normalize_reward else ("scheduled.", "reward_scale.")
    try:
        if (reason := why_unnumbered(before)) and before.action != codec.action:
            raise MisfitError(reason)
        _check_settings(agent, stored.settings)
        sources = match_sensors(before.fields, codec.fields, changed_sensors)
        _check_meaning(agent, before, codec, sources, _DECLARE_OBSERVATIONS if from_data else _SAME_SPACES)
        if keeps_actions:
            _check_alike(spaces.parts, agent.spaces.parts, agent, _DECLARE_ACTIONS if from_data else _SAME_SPACES)
        recorded = recorded_for(stored, number, spaces, file)
        if not is_unchanged(sources, spaces, agent.spaces):
            weights, recorded = rewired(weights, spaces, sources, agent), {}
        if handed_over:
            usable = {
                name: each for name, each in weights.items() if keeps_actions or name.startswith("obs_statistics.")
            }
            weights, acts_alike = _networks_that_fit(usable, agent)
        if reason := start_from(agent, weights, not_copied):
            raise MisfitError(
                f"{reason}. Use the same algorithm and spaces, and the same hidden, memory, normalize_obs and "
                "normalize_pixels"
            )
        if handed_over:  # Its fresh networks have yet to hear of the statistics.
            agent.obs_statistics.hand_to(agent.modules())
        if keeps_actions:
            _keep_real_units(agent, spaces, recorded, from_data)
    except MisfitError as misfit:
        whose = f"a policy of {stored.algorithm} for {stored.env}"
        scope = f" An entry that begins with '{group}/' is for this group alone."
        is_scoped = bool(group) and "changed_sensors" in str(misfit)
        raise SettingError(f"init_from={path!r}, {whose}, does not fit: {misfit}.{scope * is_scoped}") from None
    return acts_alike


def _choices(spaces: Spaces) -> list[ActionPart]:
    return [part for part in spaces.parts if part.sizes]


def _networks_that_fit(weights: Mapping[str, Array], agent: Agent) -> tuple[dict[str, Array], bool]:
    """The agent's own weights, with each whole network that the stored ones have too; and whether the actor is one."""
    own = registered_weights(agent)

    def of(network: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array for name, array in arrays.items() if name.partition(".")[0] == network}

    networks = {name.partition(".")[0] for name in own}
    fitting = {each for each in networks if of(each, own).keys() == of(each, weights).keys()}
    fitting = {each for each in fitting if not mismatch(of(each, own), weights)}
    taken = own | {name: array for each in fitting for name, array in of(each, weights).items()}
    return taken, bool(fitting & {"actor", "q"})


def _check_settings(agent: Agent, settings: Mapping[str, Any]) -> None:
    """`settings` are the stored policy's."""
    now = agent.given_settings.as_dict()
    for name in MEANING_SETTINGS:
        if name in now and name in settings and settings[name] != plain(now[name]):
            raise MisfitError(f"its {name} is {settings[name]}, not {plain(now[name])}. Give {name}={settings[name]!r}")


def _check_meaning(agent: Agent, before: Codec, after: Codec, sources: Sources, remedy: str) -> None:
    old = {field.leaf.name: field for field in before.fields}
    for was, field in ((old[sources[each.leaf.name][0]], each) for each in after.fields if each.leaf.name in sources):
        _check_alike([was.leaf], [field.leaf], agent, remedy)
        if field.labels and was.labels != field.labels:
            raise MisfitError(
                f"its {was.leaf.name!r} has the categories {list(was.labels)}, not {list(field.labels)}. "
                "List the old ones under `categories`, in `columns`"
            )


def _check_alike(
    before: Sequence[Leaf | ActionPart], after: Sequence[Leaf | ActionPart], agent: Agent, remedy: str
) -> None:
    old, new = [each.name for each in before], [each.name for each in after]
    if len(old) != len(new) or sum(map(str.__ne__, old, new)) > 1:  # A single new name is plainly the old one's.
        raise MisfitError(f"it has the keys {old} in that order, not {new}. {remedy}")
    for was, now in zip(before, after, strict=True):
        if change := _change(was, now, agent):
            raise MisfitError(f"its {was.name!r} has {change}. {remedy}")


def _change(old: Leaf | ActionPart, new: Leaf | ActionPart, agent: Agent) -> str | None:
    if (old.sizes, old.starts) != (new.sizes, new.starts):
        return f"{_values(old)}, not {_values(new)}"
    if isinstance(old, Leaf) and isinstance(new, Leaf) and "image" in (old.kind, new.kind):
        if old.kind != new.kind or (old.shape == new.shape and old.channels_last != new.channels_last):
            return "another layout (see `layouts`)"
        is_scaled = new.name not in agent.obs_statistics.names
        is_converted = {(old.dtype, old.bounds), (new.dtype, new.bounds)} == _BYTES_AND_SHARES
        if old.bounds != new.bounds and is_scaled != is_converted:
            return f"pixels within {old.bounds}, not {new.bounds}"
    elif old.size == new.size and [n for n in old.shape if n > 1] != [n for n in new.shape if n > 1]:
        return f"the shape {old.shape}, not {new.shape}"
    return None


def _values(record: Leaf | ActionPart) -> str:
    ranges = [f"{start} to {start + size - 1}" for start, size in zip(record.starts, record.sizes, strict=True)]
    return f"the values {', '.join(ranges):.80}" if ranges else "numbers"


@torch.no_grad()
def _keep_real_units(agent: Agent, spaces: Spaces, recorded: Mapping[str, Array], from_data: bool) -> None:
    """Makes an agent that has the weights of a policy for these `spaces` give that policy's actions and values.

    A policy `from_data` was fitted to actions within its bounds, and so cannot have come to rely on being clipped.
    """
    old, new = ActionMap(spaces, agent.takes), ActionMap(agent.spaces, agent.takes)
    if torch.equal(old.low, new.low) and torch.equal(old.high, new.high):
        return
    bounds = (
        f"its actions lie between {_show(old.low)} and {_show(old.high)}, not {_show(new.low)} and {_show(new.high)}"
    )
    heads = agent.gaussian_heads()
    if not heads or old.low.shape != new.low.shape:
        remedy = _DECLARE_ACTIONS if from_data else _SAME_BOUNDS
        raise MisfitError(f"{bounds}, and the bounds are part of what its networks have learned. {remedy}")

    wanted = old.centre + old.half_range * _numbers_chosen(agent, recorded)
    was, will_be = wanted.clamp(old.low, old.high).clamp(new.low, new.high), wanted.clamp(new.low, new.high)
    if not from_data and ((will_be - was).abs() > _LEEWAY * old.half_range).any():
        place = (will_be - was).abs().argmax()
        raise MisfitError(
            f"{bounds}, and it relies on being clipped there: where it gives {was.flatten()[place]:.3g} it would give "
            f"{will_be.flatten()[place]:.3g}. {_SAME_BOUNDS}"
        )

    unit = torch.where(new.half_range > 0, new.half_range, 1.0)
    factor, shift, first = old.half_range / unit, (old.centre - new.centre) / unit, sum(spaces.choices)
    for weight, bias, log_std in heads:
        weight[..., first:] *= factor
        bias[..., first:] = bias[..., first:] * factor + shift
        log_std += factor.log().nan_to_num(neginf=0)
    inverse = torch.where(factor > 0, 1 / factor, 0.0)
    for critics in (each for each in agent.modules() if isinstance(each, Critics)):
        layer = next(each for each in critics.head.modules() if isinstance(each, EnsembleLinear))
        of_numbers = layer.weight[:, -len(factor) :]
        layer.bias.sub_((shift * inverse)[None] @ of_numbers)
        of_numbers *= inverse[:, None]


def _numbers_chosen(agent: Agent, recorded: Mapping[str, Array]) -> Tensor:
    """The continuous part of the best actions before any clipping, in the agent's own units. [rows, numbers]."""
    agent = agent.clone()
    for builder in (each for each in agent.modules() if isinstance(each, DistributionBuilder)):
        builder.bounds = None
    leaves, mask = as_inputs(recorded_or_made_up(agent, recorded))
    stateful = StatefulPolicy(agent, critics=False)
    memory = stateful.initial_memory(len(next(iter(leaves.values()))))
    with evaluating(agent):
        action: Tensor = stateful(leaves, mask, memory, Random(0), True)[0].action
    return action[:, len(agent.spaces.choices) :]


def _show(bounds: Tensor) -> str:
    numbers = [f"{each:g}" if math.isfinite(each) else "no bound" for each in bounds.tolist()]
    return numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers):.80}]"
