"""An agent's state as arrays, and back.

A checkpoint has all of it: see `whole_state` and `load_whole`. A policy is written from an allow-list, since people
share it, and has none of the data that only learning keeps: see `learned_weights`, `load_learned` and `start_from`.

A built-in agent's state is its `state_dict`, called the registered state here. A user's agent may hold more, which
`canter.state` finds. Each such value has a place, which is its path, as in `self.q.scale`, and an entry that describes
it.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.building import build_agent, draws_for_building
from canter.agents.settings import AgentSettings
from canter.core.arrays import Array
from canter.core.errors import SettingError, warn
from canter.core.inspection import REGISTRIES
from canter.core.seeds import GlobalGenerators
from canter.core.spaces import Spaces
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target
from canter.state.code import name_of, only_observes
from canter.state.kinds import is_numeric
from canter.state.outline import Entry, Outline, ReadSet, parts_of
from canter.state.parts import HOOKS
from canter.state.tracked import (
    DATA,
    ENTRIES,
    MALFORMED,
    as_array,
    as_tensor,
    is_within,
    is_within_self,
    own_variables,
    pack,
    tracked,
    unpack,
    with_own_variables,
)
from canter.state.unregistered import frozen_copy

ACTING = ("act", "inspect", "value", "carry_shapes", "takes")  # The members of an agent that a policy uses.
ATTRIBUTES = (ENTRIES, DATA)  # The arrays that hold what is outside `state_dict`.
_CALLED_IN_LOADING = {*dir(nn.Module), "carry_shapes", "clone", "follow", "gaussian_heads"} - {"forward"}
_OTHER_SEED = 2**31 - 1  # No run is likely to have had it.
_Keeps = Callable[[str, Entry], bool]


def registered_state(module: nn.Module) -> dict[str, Array]:
    """The dense tensors of the `state_dict`, as arrays."""
    return {name: as_array(tensor) for name, tensor in _dense_tensors(module).items()}


def _dense_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The rest of a `state_dict` is stored with the attributes."""
    entries = module.state_dict().items()
    return {name: each for name, each in entries if isinstance(each, Tensor) and each.layout == torch.strided}


def whole_state(module: nn.Module) -> dict[str, Array]:
    """All that a checkpoint holds of a module: its registered state, and whatever else it holds."""
    known = tracked(module)
    outline = known.outline(module, known.guests)
    return registered_state(module) | pack(outline, known.state(outline, outline.entries, is_within_self))


def load_whole(module: nn.Module, state: Mapping[str, Array], edited: bool = False) -> None:
    """For a resume. With `edited`, the code may have changed, and its constants stand. A misfit is a ValueError."""
    known = tracked(module)
    gaps = known.restore(module, state, _keeping(module, edited), known.guests, known.guests_definitions)
    known.has_lost_hooks = any("_hooks" in place for place in gaps)
    registered = registered_state(module)
    state = {name: each for name, each in registered.items() if name.endswith(".grad_norm")} | dict(state)  # Format 1.
    if reason := mismatch(registered, state):
        raise ValueError(reason)
    _load_registered(module, state)
    if gaps:
        warn(
            f"The resume is not exact: {type(module).__name__}'s {_some(gaps)} could not be stored, and starts afresh."
        )


def registered_weights(agent: Agent) -> dict[str, Array]:
    """The agent's `state_dict` without what only training needs: optimisers and targets."""
    modules = agent.named_modules(remove_duplicate=False)
    left_out = tuple(f"{name}." for name, module in modules if isinstance(module, Optimizer | Target))
    return {name: array for name, array in registered_state(agent).items() if not name.startswith(left_out)}


def learned_weights(agent: Agent, also: Collection[str] = ()) -> dict[str, Array]:
    """What a policy holds. `also` are further places that acting reads."""
    acting = ActingState(agent, also)
    weights = {name: array for name, array in registered_state(agent).items() if acting.holds(name)}
    notes = {"withheld": acting.withheld or None, "seed": tracked(agent).seed}
    return weights | pack(acting.outline, acting.entries, **{k: v for k, v in notes.items() if v is not None})


def build_as_in_run(
    agent_class: type[Agent], spaces: Spaces, settings: AgentSettings, weights: Mapping[str, Array]
) -> Agent:
    """A new agent for these weights, whose constructors draw what they drew in the run."""
    seed = _note(weights, "seed")
    if not isinstance(seed, int):
        return build_agent(agent_class, spaces, settings, seed=0, advise=False)
    with draws_for_building(seed):
        return build_agent(agent_class, spaces, settings, seed, advise=False)


def set_apart(agent: Agent, weights: Mapping[str, Array]) -> Agent:
    """The agent to load these weights into: with its own copies of any globals and class attributes that they set."""
    places = _note(weights, "places")
    return with_own_variables(agent, places) if places and isinstance(places, dict) else agent


def _note(weights: Mapping[str, Array], name: str) -> Any:
    """A fact stored beside the weights, such as the seed. None if the file is malformed, which loading then reports."""
    with suppress(*MALFORMED):
        return unpack(weights, name)


def load_learned(agent: Agent, weights: Mapping[str, Array], other_settings: bool = False) -> str | None:
    """Loads a policy's weights into an agent from `set_apart`. Returns why they do not fit, or None."""
    keeps = _keeping(agent, other_settings)
    try:
        if fault := unpack(weights, "fault"):
            return f"its run found that {fault!s:.400}"
        gaps = _drawn_but_absent(agent, weights)
        with own_variables(agent):
            gaps += tracked(agent).restore(agent, weights, lambda *each: _is_safe(*each) and keeps(*each))
        if reason := _load_needed(agent, schedule_values(agent) | dict(weights)):
            return reason
    except MALFORMED as error:
        return str(error)
    if gaps:
        warn(f"The policy may not act as it did in its run, since its file lacks {_some(gaps)}.")
    elif unpack(weights, "doubtful"):
        warn("The policy may not act as it did in its run, whose final one needed more than this file holds.")
    return None


def start_from(agent: Agent, weights: Mapping[str, Array], not_copied: tuple[str, ...]) -> str | None:
    """As `load_learned`, for a new run. It keeps its own layers, settings, generators and counts of learning."""
    keeps = _keeping(agent, edited=True)
    own = tuple(f"self.{each}" for each in ("settings", "given_settings", *not_copied))

    def is_copied(place: str, entry: Entry) -> bool:
        is_own = entry.get("idle") or entry["kind"] == "generator" or place.startswith(own)
        is_loaded = place.removeprefix("self.") in weights
        return not (is_own or is_loaded) and _is_safe(place, entry) and keeps(place, entry)

    try:
        if reason := _load_needed(agent, weights, not_copied):
            return reason
        gaps = _drawn_but_absent(agent, weights) + tracked(agent).restore(agent, weights, is_copied)
    except MALFORMED as error:
        return str(error)
    _follow_targets(agent, weights)
    if gaps:
        warn(f"The run may not start out as the policy in init_from acts, since that file lacks {_some(gaps)}.")
    return None


def _is_safe(place: str, entry: Entry) -> bool:
    """A stranger's policy may neither name code in a setting, nor put any in place of a method that loading calls."""
    if is_within(place, "self.settings", "self.given_settings"):
        return isinstance(entry.get("value"), int | float)
    is_data = entry["kind"] in ("value", "tensor", "array") or str(entry.get("name")).startswith("builtins:")
    return is_data or place.rpartition(".")[2] not in _CALLED_IN_LOADING


def _load_needed(agent: Agent, weights: Mapping[str, Array], not_copied: tuple[str, ...] = ()) -> str | None:
    """A target is among the weights only if the policy acts with it."""
    networks, withheld = registered_weights(agent), set(unpack(weights, "withheld"))
    needed = {
        name: array
        for name, array in registered_state(agent).items()
        if (name in networks or name in weights) and name not in withheld and not name.startswith(not_copied)
    }
    if reason := mismatch(needed, weights) or surplus(needed, weights):
        return reason
    _load_registered(agent, {name: weights[name] for name in needed})
    _follow_targets(agent, weights)
    return None


def _keeping(module: nn.Module, edited: bool) -> _Keeps:
    """Says which stored entries to restore. If the code may have been `edited`, its new constants win.

    A number that training never changed is restored only if it was drawn at random, which a build with another seed
    shows.
    """
    if not (edited and isinstance(module, Agent)):
        return lambda place, entry: True
    now, another = tracked(module).outline(module).entries, functools.cache(lambda: _another_build(module).entries)

    def keeps(place: str, entry: Entry) -> bool:
        if not entry.get("built") or "at" in entry or "state" in entry:
            return True
        return place in now and now[place] | {"built": True} != entry and another().get(place) != now[place]

    return keeps


def _drawn_but_absent(agent: Agent, weights: Mapping[str, Array]) -> list[str]:
    """The random tensors that a new agent acts with and a policy lacks, as one in format 1 does."""
    if not tracked(agent).code.definitions:
        return []
    acting, stored = ActingState(agent), unpack(weights)
    numbers = acting.outline.of_kind("tensor", "array")
    if not (absent := [place for place in acting.entries if place in numbers and place not in stored]):
        return []
    another = _another_build(agent)
    return [place for place in absent if place in another.entries and another.mark(place) != acting.outline.mark(place)]


def _another_build(agent: Agent) -> Outline:
    with warnings.catch_warnings(action="ignore"), GlobalGenerators(_OTHER_SEED):
        twin = build_agent(type(agent), agent.spaces, agent.given_settings, _OTHER_SEED)
    return tracked(twin).outline(twin)


def _some(places: list[str]) -> str:
    return places[0] + (f" (and {len(places) - 1} more)" if places[1:] else "")


def schedule_values(agent: Agent) -> dict[str, Array]:
    """These may be missing from a subclass's weights, if it made a constant of a schedule."""
    return {f"scheduled.{name}": array for name, array in registered_state(agent.scheduled).items()}


def mismatch(needed: Mapping[str, Array], given: Mapping[str, Any]) -> str | None:
    """The first reason why `given` cannot fill `needed`, or None if it can."""
    for name, array in needed.items():
        if not isinstance(given.get(name), np.ndarray):
            return f"there are no weights for {name}"
        if (given[name].shape, given[name].dtype) != (array.shape, array.dtype):
            return f"{name} is {given[name].dtype} {given[name].shape} there, and {array.dtype} {array.shape} here"
    return None


def surplus(needed: Mapping[str, Array], given: Mapping[str, Any]) -> str | None:
    """Names a weight in `given` that the networks of `needed` lack. Further networks and schedules are allowed."""
    networks = {name.partition(".")[0] for name in needed} - {"scheduled"}
    unused = (name for name in given if name not in needed and name.partition(".")[0] in networks)
    return next((f"this agent has no place for {name}" for name in unused), None)


def load_arrays(agent: Agent, arrays: Mapping[str, Array]) -> None:
    """Loads a whole state or a policy's, that is known to fit. Targets that `arrays` lack follow their networks."""
    tracked(agent).restore(agent, arrays)
    _load_registered(agent, arrays)
    _follow_targets(agent, arrays)


def _load_registered(module: nn.Module, arrays: Mapping[str, Array]) -> None:
    """In place, since compiled code holds the storage."""
    held = _dense_tensors(module)
    given = {name: as_tensor(np.asarray(arrays[name]), held[name].dtype) for name in held if name in arrays}
    module.load_state_dict(given, strict=False)


def _follow_targets(agent: Agent, arrays: Mapping[str, Array]) -> None:
    for name, target in list(agent.named_modules()):
        if isinstance(target, Target) and not any(key.startswith(f"{name}.") for key in arrays):
            if _shapes(target.network) != _shapes(target.online):  # Its network was rebuilt in training.
                target.network = frozen_copy(target.online)
            target.follow()


def _shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, each.shape) for name, each in (*module.named_parameters(), *module.named_buffers())]


def outline_for_acting(agent: Agent) -> tuple[Outline, list[Any]]:
    """The agent's outline without the long containers that acting does not read, such as a user's replay; and those."""
    known = tracked(agent)
    outline = known.outline(agent, skim=True)
    if not outline.skimmed:
        return outline, []
    read = ReadSet(outline, ACTING, known.code.variables).places
    unread = {place: each for place, each in outline.skimmed.items() if place not in read and is_within_self(place)}
    return known.outline(agent, without=unread), list(unread.values())


def resized(agent: Agent, spaces: Spaces) -> Agent:
    """A new agent that acts as this one does, for spaces whose sets have other capacities."""
    weights = learned_weights(agent)
    twin = set_apart(build_as_in_run(type(agent), spaces, agent.given_settings, weights), weights)
    if reason := load_learned(twin, weights):
        raise SettingError(
            f"This policy cannot take another capacity, since {reason}. Train it with the capacity that it will need."
        )
    return twin.eval()


def copy_for_acting(agent: Agent) -> Agent:
    """A copy on the CPU and in evaluation mode, with its own values of the variables that the run has changed."""
    outline, unread = outline_for_acting(agent)
    changed = tracked(agent).changes(outline, itertools.filterfalse(is_within_self, outline.entries))
    return with_own_variables(agent, changed, unread).cpu().eval()


class ActingState:
    """Chooses what a policy file holds of an agent.

    That is every network but the targets, since a new run may start from it, and beyond them only what acting reads.
    """

    def __init__(self, agent: Agent, also: Collection[str] = ()) -> None:
        """`also` are places that acting reads, though its code does not name them."""
        self._agent, known = agent, tracked(agent)
        self.outline = outline = known.outline(agent) if also else outline_for_acting(agent)[0]
        is_plain = not (known.code.definitions or known.changes(outline))
        self.read = set() if is_plain else ReadSet(outline, ACTING, known.code.variables, also).places
        observers = [place for place in self.read if place not in also and self._only_observes(place)]
        self.read -= {place for place in self.read if is_within(place, *observers)} if observers else set()
        modules = [(f"self.{name}", module) for name, module in agent.named_modules(remove_duplicate=False)]
        self._for_training = tuple(
            f"{place}."
            for place, module in modules
            if isinstance(module, Optimizer) or (isinstance(module, Target) and place not in self.read)
        )
        self.withheld = [name for name, buffer in agent.named_buffers() if self._looks_observed(f"self.{name}", buffer)]
        read = [place for place in outline.entries if place in self.read and self._may_be_stored(place)]
        self.entries: dict[str, Entry] = known.state(outline, read, self._may_be_drawn)
        self.entries |= {place: entry | {"idle": True} for place, entry in known.changes(outline, self._idle()).items()}

    def holds(self, name: str) -> bool:
        """Whether a policy has this entry of the `state_dict`."""
        return not f"self.{name}".startswith(self._for_training) and name not in self.withheld

    def _only_observes(self, place: str) -> bool:
        """Whether these are a layer's hooks, none of which is the agent's own code or bears on its actions."""
        if place.rpartition(".")[2] not in HOOKS:
            return False
        hooks = [getattr(each, "__func__", each) for each in self.outline.values[place]]
        own = tracked(self._agent).code.definitions
        return all(
            isinstance(each, FunctionType) and name_of(each) not in own and only_observes(each) for each in hooks
        )

    def _may_be_drawn(self, place: str) -> bool:
        """Not the numbers in a global list or dict, which may hold much that has nothing to do with acting."""
        kind = self.outline.entries[place]["kind"]
        return is_within_self(place) or kind in ("tensor", "array") or (kind == "value" and "[" not in place)

    def _looks_observed(self, place: str, buffer: Tensor) -> bool:
        """Whether this is a buffer of the user's that acting does not read, with rows shaped like observations."""
        shapes = (leaf.shape for leaf in self._agent.spaces.leaves)
        has_rows = any(buffer.dim() > len(each) and buffer.shape[buffer.dim() - len(each) :] == each for each in shapes)
        return has_rows and place in self.outline.users and place not in self.read

    def _idle(self) -> set[str]:
        """What acting does not read, yet a policy has: how its other networks are built, and single numbers."""
        outline, places = self.outline, set[str]()
        for place, module in outline.of_kind("object").items():
            if isinstance(module, nn.Module) and (place in self.read or place in places) and self._may_be_stored(place):
                entry = outline.entries[place]
                registered = {f"{place}.{name}" for registry in REGISTRIES for name in entry.get(registry, ())}
                for part in (outline.entries.keys() & parts_of(place, entry)) - self.read:
                    if self._may_be_stored(part) and (part in registered or self._is_number(part)):
                        places.add(part)
        return places

    def _may_be_stored(self, place: str) -> bool:
        """Whether a policy file may hold this place. Gradients and `training` flags are of no use to acting."""
        name = place.removeprefix("self.")
        return (
            self.holds(f"{name}.")
            and name not in self.withheld
            and not place.endswith((".training", ".grad"))
            and ".grad_hooks" not in place
        )

    def _is_number(self, place: str) -> bool:
        value, kind = self.outline.values[place], self.outline.entries[place]["kind"]
        is_scalar = kind == "value" and is_numeric(value) and not isinstance(value, tuple | frozenset)
        return is_scalar or (kind == "tensor" and value.dim() == 0)
