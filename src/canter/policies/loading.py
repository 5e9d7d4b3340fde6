"""Builds a policy from its file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.agents.acting import acting_settings, with_changes
from canter.agents.agent import Agent
from canter.agents.footprint import SizeLimit, TooLargeError
from canter.agents.registry import ALGORITHMS, find_algorithm, registered_name
from canter.agents.settings import AgentSettings
from canter.core.arrays import Array
from canter.core.errors import FormatError, SettingError
from canter.core.settings import Code, settings_of
from canter.core.spaces import Spaces
from canter.envs.codec.codec import Codec
from canter.envs.options import Capacity
from canter.envs.teams.groups import GroupSpec
from canter.policies.policy import Policy, policy_of
from canter.policies.recorded import load_recorded, recorded_fit
from canter.policies.sharing import PolicyOrigin, with_private_settings
from canter.policies.steps import CompileMode
from canter.policies.weights import build_as_in_run, load_learned, resized, set_apart
from canter.runs.config_file import VALUES_BEFORE_THEY_EXISTED, how_to_give, require_code, restore_settings
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile, StoredGroup, find_policy_file, invalid_policy
from canter.runs.settings import RunSettings

_ALLOWANCE, _ALLOWANCE_FOR_OWN_CODE = 2**22, 2**26  # Elements that a network may take beyond those in its file.
_MOST_FOR_BLANKS = 2**28  # Elements for the blank observations on which encoders are tried.


def load(
    path: str | Path,
    *,
    best: bool = False,
    algorithm: str | type[Agent] | None = None,
    encoder: str | Code | None = None,
    sample: bool = False,
    seed: int = 0,
    compile: CompileMode = "auto",
    capacity: Capacity = None,
    **code: Any,
) -> Policy:
    """The policy in a run's folder or in a policy file: the final one, or the best-evaluated.

    Nothing that the file names is executed, so give your own `algorithm` or `encoder` again if the
    policy needs it, as well as any setting of that algorithm that held code or a path. With `sample`, the policy
    draws its actions as in training, with noise from `seed`. A setting that only says how the agent
    acts, such as sunrise's `member`, may be given anew. With several agents, `policy[agent]` is one seat's.
    The policy compiles itself once it is called often; with `compile="on"` at its first call, and with "off" never.
    `capacity` gives its sets room for other numbers of entities than in training.
    """
    file = find_policy_file(path, best)
    shared = PolicyFile.read(file)
    stored = with_private_settings(shared, file) or shared
    if algorithm is None and stored.stand_in not in ALGORITHMS:
        require_code({"algorithm": stored.algorithm}, {}, file)
    agent_class = find_algorithm(stored.stand_in if algorithm is None else algorithm)
    known = settings_of(agent_class.Settings)
    acting = acting_settings(agent_class.Settings)
    changes = {name: code.pop(name) for name in acting if name in code}
    code = code if encoder is None else {**code, "encoder": encoder}
    for name in code.keys() - (known.keys() & {*stored.code, *shared.withheld}):
        may_change = f" Of its settings, only {', '.join(acting)} may be changed." if acting else ""
        raise SettingError(f"{file} was not made with a {name!r} of your own, so load() does not take one.{may_change}")
    require_code({name: was for name, was in stored.code.items() if name in known}, code, file)
    if absent := [name for name in stored.withheld if name in known and name not in code]:
        raise SettingError(
            f"{file} leaves out its {' and '.join(absent)}, since a policy file holds no paths or secrets. Load it "
            f"from its run's folder, or give {how_to_give(absent)}."
        )

    # A setting that takes code would import whatever the file gave it.
    values = VALUES_BEFORE_THEY_EXISTED | stored.settings
    values = restore_settings({name: values[name] for name in known if name in values and not known[name].takes_code})
    if algorithm is None and stored.algorithm != stored.stand_in:
        values = understood_by(agent_class, values)
    try:
        settings = with_changes(agent_class.Settings(**values | code), changes)
    except SettingError as error:
        raise SettingError(f"Cannot load {file} as {agent_class.__name__}: {error}") from None
    groups = [group_of(each, file) for each in stored.groups]
    allowance = _ALLOWANCE if registered_name(agent_class) and not code else _ALLOWANCE_FOR_OWN_CODE
    agents = [
        _rebuild(agent_class, settings, bool(changes), group.codec.spaces, each, stored.algorithm, allowance, file)
        for group, each in zip(groups, stored.groups, strict=True)
    ]
    recorded = [recorded_for(shared, number, group.codec.spaces, file) for number, group in enumerate(groups)]
    origin = PolicyOrigin.of(stored)
    if capacity is not None:
        groups = _with_capacity(groups, settings_of(RunSettings)["capacity"].read(capacity))
        recorded = [{}] * len(groups)  # They have the old shapes.
        agents = [resized(agent, group.codec.spaces) for agent, group in zip(agents, groups, strict=True)]
    return policy_of(groups, agents, recorded, origin=origin, sample=sample, seed=seed, compile=compile)


def _with_capacity(groups: list[GroupSpec], capacity: int | dict[str, int]) -> list[GroupSpec]:
    leaves = [leaf for group in groups for leaf in group.codec.spaces.leaves if leaf.of_set]
    sets, edges = {leaf.of_set for leaf in leaves}, {leaf.of_set for leaf in leaves if leaf.links}
    given = dict.fromkeys(sets - edges or ["obs"], capacity) if isinstance(capacity, int) else capacity
    for name in given.keys() - sets:
        raise SettingError(
            f"capacity cannot apply to {name!r}: the policy's sets are {', '.join(sorted(sets)) or 'none'}."
        )
    return [replace(group, codec=group.codec.with_capacities(group.codec.with_edges(given))) for group in groups]


def understood_by(parent_class: type[Agent], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a subclass's settings that its parent has, with values that it allows too."""
    known = settings_of(parent_class.Settings)
    return {name: value for name, value in values.items() if name in known and known[name].accepts(value)}


def group_of(stored: StoredGroup, file: Path) -> GroupSpec:
    codec = Codec.from_json(stored.spaces)
    if stored.recorded and not recorded_fit(stored.recorded, codec.spaces):
        raise invalid_policy(file, "its observations do not fit its spaces")
    identity = [(leaf.shape, leaf.sizes, leaf.starts) for leaf in codec.spaces.leaves if leaf.name == stored.identity]
    if stored.identity and identity != [((), (len(stored.agents),), (0,))]:
        raise invalid_policy(file, "its identities do not fit its agents")
    return GroupSpec(codec, stored.name, stored.agents, stored.identity)


def recorded_for(stored: PolicyFile, group: int, spaces: Spaces, file: Path) -> dict[str, Array]:
    """A group's recorded observations: in the file in format 1, and otherwise beside it in its run's folder, if any."""
    if stored.groups[group].recorded or with_private_settings(stored, file) is None:
        return stored.groups[group].recorded
    return load_recorded(RunFolder(file.parent), group, spaces)


def _rebuild(
    agent_class: type[Agent],
    settings: AgentSettings,
    has_changes: bool,
    spaces: Spaces,
    stored: StoredGroup,
    algorithm: str,
    allowance: int,
    file: Path,
) -> Agent:
    """One group's agent, with its weights. A size limit stops a small file from making Canter build a huge network."""
    held = sum(array.size for array in stored.weights.values())
    # Each body tries its encoder on blank pictures, which may be far larger than its weights.
    pixels = sum(leaf.size for leaf in spaces.leaves if leaf.kind == "image")
    padded = sum(leaf.inputs for leaf in spaces.leaves if leaf.of_set)
    blanks = min(32 * settings.frame_stack * (pixels + padded), _MOST_FOR_BLANKS)
    try:
        with SizeLimit(16 * held + blanks + allowance) as limit:  # Optimisers and targets take a few times the weights.
            limit.spend(len(spaces.choices) * max(spaces.choices, default=0))  # Choices are padded to a grid.
            agent = build_as_in_run(agent_class, spaces, settings, stored.weights)
    except TooLargeError:
        raise FormatError(
            f"{file} calls for a far larger network than it holds. Restore it from a copy or from its run, "
            "and give any algorithm or encoder of your own as it was in training."
        ) from None
    agent = set_apart(agent, stored.weights)
    if reason := load_learned(agent, stored.weights, has_changes):
        raise FormatError(
            f"The weights in {file} do not fit {agent_class.__name__}: {reason}. "
            f"Load it with the algorithm ({algorithm}) and the encoder that it was trained with."
        )
    return agent.eval()
