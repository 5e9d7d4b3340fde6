"""Checks that a policy's file will act as the agent that was trained, where that agent is more than Canter's weights.

At a run's start, `stand_in` decides whether the file can be loaded without the user's subclass. At its end,
`check_policy_file` loads it and tries it on recent observations, and adds whatever acting turns out to lack.
"""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.building import build_agent
from canter.agents.registry import ALGORITHMS, parent_name, registered_name
from canter.agents.settings import AgentSettings
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import CanterError, SettingError, warn
from canter.core.inspection import is_function, is_library, names_in, package_of
from canter.core.marks import active_engine
from canter.core.random import Random
from canter.core.seeds import GlobalGenerators
from canter.nets.layers import evaluating
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target
from canter.policies.loading import load, understood_by
from canter.policies.recorded import as_inputs
from canter.policies.weights import (
    ACTING,
    ActingState,
    build_as_in_run,
    copy_for_acting,
    learned_weights,
    load_learned,
    mismatch,
    registered_weights,
    schedule_values,
    set_apart,
)
from canter.runs.folder import Ledger, RunFolder
from canter.runs.policy_file import PolicyFile, StoredGroup
from canter.state.code import name_of
from canter.state.outline import Outline, parts_of
from canter.state.tracked import as_array, own_variables, tracked, with_notes

_ROWS = 16

_as_built: WeakKeyDictionary[Agent, Agent] = WeakKeyDictionary()
# Those with an encoder of the user's, kept so that a policy can be tried in them without building it once more.
_built_stand_ins: WeakKeyDictionary[Agent, Agent] = WeakKeyDictionary()


def keep_as_built(agent: Agent) -> None:
    """A copy to load into. Building another would run the user's constructors, which may start their logs afresh."""
    if tracked(agent).code.definitions:
        _as_built[agent] = agent.clone()


def stand_in(agent: Agent, settings: AgentSettings) -> str | None:
    """The name of one of Canter's algorithms that has this agent's networks and acts as it does, if any.

    `settings` are those that will be stored, whatever a subclass passed on to its parent.
    """
    name = parent_name(type(agent))
    if name is None or registered_name(type(agent)):
        return name
    parent_class = ALGORITHMS[name].load()
    used = _names_used(parent_class, ACTING)
    if any(_class_attribute(type(agent), each) is not _class_attribute(parent_class, each) for each in used):
        return None
    try:
        inherited = parent_class.Settings(**understood_by(parent_class, settings.as_dict()))
        with GlobalGenerators(0):  # An encoder may draw from them.
            parent = build_agent(parent_class, agent.spaces, inherited, seed=0)
    except SettingError:
        return None
    same_attributes = all(
        _signature(getattr(agent, each, None)) == _signature(getattr(parent, each, None)) for each in used
    )
    networks = dict(_networks(agent))
    same_networks = all(networks.get(place) == layer for place, layer in _networks(parent))
    fits = mismatch(registered_weights(parent), schedule_values(parent) | registered_weights(agent)) is None
    same_constants = _constants(parent).items() <= _constants(agent).items()
    if not (same_attributes and same_networks and same_constants and fits):
        return None
    if tracked(parent).code.definitions:
        _built_stand_ins[agent] = parent
    return name


def _constants(agent: Agent) -> dict[str, bytes]:
    """The buffers that no file stores, and that only the agent's own code can make again."""
    layers = [(place, layer) for place, layer in agent.named_modules() if package_of(type(layer)) == "canter"]
    return {
        f"{place}.{name}": as_array(layer.get_buffer(name)).tobytes()
        for place, layer in layers
        for name in layer._non_persistent_buffers_set
        if layer.get_buffer(name) is not None
    }


def _class_attribute(cls: type, name: str) -> Any:
    return inspect.getattr_static(cls, name, None)


def _names_used(cls: type, roots: tuple[str, ...]) -> set[str]:
    """The roots, and every attribute that they reach through the class's own methods."""
    used, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop()) not in used:
            used.add(name)
            member = _class_attribute(cls, name)
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            waiting.extend(names_in(code) if code else ())
    return used


def _networks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each layer's place, with its type, its shapes and its plain attributes."""
    for name, child in module.named_children():
        if not isinstance(child, Optimizer | Target) and name != "scheduled":
            shapes = [tuple(weight.shape) for weight in child.parameters(recurse=False)]
            held = {key: value for key, value in vars(child).items() if key != "training"}
            attributes = {key: _signature(value, is_library(type(child))) for key, value in held.items()}
            yield prefix + name, (type(child), shapes, attributes)
            yield from _networks(child, f"{prefix}{name}.")


def _signature(value: Any, with_numbers: bool = True) -> Any:
    """Plain values, functions' names, and the sizes of dicts, which include a layer's hooks and children.

    A policy holds the numbers in the user's own layers, so those may differ.
    """
    if isinstance(value, bool | int | float | str | None):
        return value if with_numbers or not isinstance(value, int | float) else float
    if isinstance(value, list | tuple):
        return [_signature(each, with_numbers) for each in value]
    if is_function(value):
        return name_of(getattr(value, "__func__", value))
    return len(value) if isinstance(value, dict) else None


def check_policy_file(folder: RunFolder, agents: Sequence[Agent], seen: Sequence[Mapping[str, Array]]) -> None:
    """Rewrites the run's policy files, if a load would not act as the trained `agents` do on the observations `seen`.

    It adds what acting lacks, or withdraws the stand-in, or as a last resort marks the file so that it refuses to load.
    """
    if not any(map(_is_more_than_weights, agents)):
        return
    stored = PolicyFile.read(folder.policy_path)
    with undisturbed():
        trials = [_Trial(*each) for each in zip(agents, seen, stored.groups, strict=True)]
        if stored.stand_in and _stand_in_passes(folder.policy_path, stored, trials):
            return
        is_sound = all(trial.loads(trial.group.weights) for trial in trials)
        groups = stored.groups if is_sound else [trial.mended() for trial in trials]
    loads_as = stored.stand_in if stored.algorithm == stored.stand_in else ""
    if is_sound and loads_as == stored.stand_in:
        return
    ledger = Ledger(folder.ledger_path)
    with ledger.replacing(folder.policy_path) as path:
        replace(stored, stand_in=loads_as).holding(groups, stored.step).write(path)
    if ledger.owns(folder.best_policy_path):  # What it was made from is gone, so it cannot be checked.
        best = PolicyFile.read(folder.best_policy_path)
        groups = [
            each if is_sound else replace(each, weights=with_notes(each.weights, doubtful=True)) for each in best.groups
        ]
        with ledger.replacing(folder.best_policy_path) as path:
            replace(best, stand_in=loads_as).holding(groups, best.step).write(path)
    for fault in filter(None, (trial.fault for trial in trials)):
        warn(f"{folder.policy_path} will refuse to load, since {fault}. `run.policy` is as it was trained.")


def _is_more_than_weights(agent: Agent) -> bool:
    known = tracked(agent)
    return bool(known.code.definitions or known.changes(known.outline(agent)))


def _stand_in_passes(path: Path, stored: PolicyFile, trials: Sequence["_Trial"]) -> bool:
    """Whether it may be loaded as one of Canter's algorithms."""
    if stored.code.keys() & trials[0].agent.given_settings.as_dict().keys():
        return all(trial.loads(trial.group.weights, _built_stand_ins.get(trial.agent)) for trial in trials)
    try:
        policy = load(path)
    except CanterError:
        return False
    return all(trial.passes((policy[trial.group.agents[0]] if stored.team else policy).agent) for trial in trials)


class _Trial:
    """What one trained agent does with some observations, for loaded copies of it to be compared with."""

    def __init__(self, agent: Agent, seen: Mapping[str, Array], group: StoredGroup) -> None:
        self.agent, self.group, self.fault = agent, group, ""
        for count in (_ROWS, 1):  # The user's `act` may take only one stream.
            self._seen = as_inputs({name: rows[-count:] for name, rows in seen.items()})
            self._expected = self._live_behaviour()
            if self._expected:
                break

    def passes(self, agent: Agent) -> bool:
        """Whether this agent acts as the trained one does. If that does not even repeat itself, anything passes."""
        return _agree(self._expected, self._behaviour(agent)) or not _agree(self._expected, self._live_behaviour())

    def loads(self, weights: Mapping[str, Array], built: Agent | None = None) -> bool:
        """Whether a new agent passes once it has these weights: one like `built`, or else of the live one's class."""
        live, built = self.agent, built or _as_built.get(self.agent)
        agent = _redrawn(built) if built else build_as_in_run(type(live), live.spaces, live.given_settings, weights)
        agent = set_apart(agent, weights)
        return load_learned(agent, weights) is None and self.passes(agent.eval())

    def mended(self) -> StoredGroup:
        """With any further attributes that acting turns out to read, or failing that with a note that stops a load."""
        acting = ActingState(self.agent)
        entries = acting.outline.entries
        parts = {part for place in acting.read for part in parts_of(place, entries[place])}
        needed = sorted(parts - acting.read)
        if not self.loads(learned_weights(self.agent, needed)):
            kinds = ("opaque", "iterator", "outside", "code")
            lost = [place for place, entry in acting.entries.items() if entry["kind"] in kinds]
            cause = f", for lack of {lost[0]}. Make that in the agent's or the encoder's own code" if lost else ""
            self.fault = f"it does not act as the policy that was trained{cause}"
            return replace(self.group, weights=with_notes(self.group.weights, fault=self.fault))
        for place in list(needed):
            if self.loads(learned_weights(self.agent, fewer := [each for each in needed if each != place])):
                needed = fewer
        return replace(self.group, weights=learned_weights(self.agent, needed))

    def _live_behaviour(self) -> list[Tensor]:
        return self._behaviour(copy_for_acting(self.agent))

    def _behaviour(self, agent: Agent) -> list[Tensor]:
        """Two steps, so that memory counts: one that explores, and one at its best. As far as it gets."""
        stateful, found = StatefulPolicy(agent, critics=False), list[Tensor]()
        leaves, mask = self._seen
        memory, noise = stateful.initial_memory(len(next(iter(leaves.values())))), Random(0)
        on_copies = tracked(self.agent).code.on_copies()
        with undisturbed(), on_copies, own_variables(agent), evaluating(agent), suppress(Exception):
            for greedy in (False, True):
                actions, memory = stateful.step(leaves, mask, memory, noise, greedy)
                found += [*actions.values(), *memory.values()]
            found += agent.inspect(stateful.observe(leaves, mask, memory)).values()
        return found


def _redrawn(built: Agent) -> Agent:
    """As another build would be at worst, with other numbers in all the user's tensors and arrays."""
    outline = Outline({"self": (agent := built.clone())})
    for place, value in outline.of_kind("tensor", "array").items():
        if place in outline.users:
            with suppress(RuntimeError, TypeError, ValueError):
                value.data.add_(1) if isinstance(value, Tensor) else np.add(value, 1, out=value)
    return agent


def _agree(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    return len(expected) == len(found) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-4, 1e-6, equal_nan=True)
        for a, b in zip(expected, found, strict=True)
    )


@contextmanager
def undisturbed() -> Iterator[None]:
    """In the block, code runs eagerly, without warnings, and on global generators that always start alike."""
    compiling = active_engine.set(None)
    try:
        with GlobalGenerators(0), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        active_engine.reset(compiling)
