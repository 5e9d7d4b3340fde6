"""The state of the user's objects that accompany an agent, such as callbacks, and what to say of the unstorable."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import SettingError, warn
from canter.core.inspection import is_users, package_of
from canter.state.code import name_of
from canter.state.outline import THREAD_LOCAL, Entry, Outline, ReadSet
from canter.state.parts import attributes_of, hook_tables
from canter.state.tracked import Tracked, is_within_self, pack, tracked, unpack, with_notes

_REMEDY = "Keep it as numbers, arrays, tensors or a NumPy generator, in any lists, dicts and objects of your own"
_CLOCKS = {"time": time.time, "monotonic": time.monotonic, "perf_counter": time.perf_counter}
_STORED_HOOKS = {"register_forward_hook", "register_forward_pre_hook", "register_hook"}
_LONGEST_WAIT = 365 * 86_400


class Companion:
    """Saves and restores an object of the user's, such as a teacher or a reward function.

    A checkpoint holds what the run has changed in it and its code reads again. A list that it only adds to is left out.
    """

    def __init__(
        self, name: str, thing: Any, methods: Collection[str], agents: Sequence[Agent], without: Collection[str] = ()
    ) -> None:
        """`methods` are those that the run calls."""
        self._name, self._thing, self._methods, self._agents = name, thing, methods, agents
        self._tracked = Tracked(thing, without)

    def check_storable(self) -> None:
        refuse_unstorable(self._name, self._tracked.outline(self._thing))

    def state_dict(self) -> dict[str, Array]:
        held = attributes_of(self._thing) if is_users(type(self._thing)) else {}
        logs = [f"self.{name}" for name in held.keys() - self._tracked.code.attributes_read]  # They may be long.
        outline = self._tracked.outline(self._thing, self._parts_of_agents(), logs)
        read = ReadSet(outline, self._methods, self._tracked.code.variables).places
        places = [place for place in outline.entries if place in read and not _is_the_runs(outline, place)]
        changes = self._tracked.changes(outline, places)
        return pack(outline, {place: self._as_stored(entry) for place, entry in changes.items()})

    def _as_stored(self, entry: Entry) -> Entry:
        return entry

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._warn_of(_behind_flag(unpack(state)) or self._restore(unpack(state), state))

    def _restore(self, entries: Mapping[str, Entry], state: Mapping[str, Array]) -> list[str]:
        return self._tracked.restore(self._thing, with_notes(state, places=entries), elsewhere=self._parts_of_agents())

    def _warn_of(self, gaps: list[str]) -> None:
        if gaps:
            warn(f"The resume is not exact: {self._name}'s {gaps[0]} could not be stored, and starts afresh.")

    def _parts_of_agents(self) -> dict[str, Any]:
        outlines = [Outline({"self": agent}, elsewhere=tracked(agent).guests, skim=True) for agent in self._agents]
        kinds = ("object", "tensor", "array", "generator", "code", "method")
        parts = ((number, *part) for number, each in enumerate(outlines) for part in each.of_kind(*kinds).items())
        return {f"agent {number}: {place}": value for number, place, value in parts}


class CallbackCompanion(Companion):
    """Some of a callback's attributes belong to its process: flags that say it has set itself up, and clocks."""

    def join_agents(self) -> None:
        self._began = {name: clock() for name, clock in _CLOCKS.items() if name in self._tracked.code.names}
        for known in map(tracked, self._agents):
            known.guests[f"callback {self._name}"] = self._thing
            known.guests_definitions |= self._tracked.code.definitions

    @property
    def steers(self) -> bool:
        """Whether it may change the course of training."""
        code = self._tracked.code
        agents = {each.key for agent in self._agents for each in tracked(agent).code.variables.values()}
        shares_variables = any(each.key in agents for each in code.variables.values())
        return shares_variables or not code.attributes_read.isdisjoint({"agent", "agents", "call_envs"})

    def _as_stored(self, entry: Entry) -> Entry:
        """A reading of a clock is taken anew on resuming, and a deadline is as far off as it was at the start."""
        if isinstance(value := entry.get("value"), float):
            for name, began in self._began.items():
                now = _CLOCKS[name]()
                if began <= value <= now + (_LONGEST_WAIT if name == "time" else 0):
                    return entry | {"clock": name, "value": value - began if value > now else 0.0}
        return entry

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        entries = {
            place: entry | {"value": entry["value"] + _CLOCKS[entry["clock"]]()} if "clock" in entry else entry
            for place, entry in unpack(state).items()
        }
        gaps = _behind_flag(entries) if self.steers else _unstorable(entries)
        flags = _flags(entries) if self._sets_up_again() else []
        if flags or gaps:
            self._take_back_hooks()
        gaps = gaps or self._restore({place: entry for place, entry in entries.items() if place not in flags}, state)
        self._warn_of(gaps if self.steers else [])

    def _sets_up_again(self) -> bool:
        """Whether a flag may stand for something that no checkpoint holds, such as a tracker or an unusual hook."""
        names = self._tracked.code.attributes_read
        hooks = {name for name in names if name == "watch" or (name.startswith("register_") and name.endswith("hook"))}
        has_lost_hooks = any(tracked(agent).has_lost_hooks for agent in self._agents)
        return not self.steers or bool(hooks if has_lost_hooks else hooks - _STORED_HOOKS)

    def _take_back_hooks(self) -> None:
        """Removes the hooks that it gave the agents, since it is about to add them again."""
        for agent in self._agents:
            own = self._tracked.code.definitions.keys() - tracked(agent).code.definitions.keys()
            for hooks in hook_tables(Outline({"self": agent}, skim=True).values.values()):
                for key in [key for key, hook in hooks.items() if name_of(getattr(hook, "__func__", hook)) in own]:
                    del hooks[key]


def _flags(entries: Mapping[str, Entry]) -> list[str]:
    return [place for place, entry in entries.items() if isinstance(entry.get("value"), bool)]


def _unstorable(entries: Mapping[str, Entry]) -> list[str]:
    return [place for place, entry in entries.items() if entry["kind"] in ("outside", "opaque")]


def _behind_flag(entries: Mapping[str, Entry]) -> list[str]:
    """A flag may say that a file or a window is open, which is gone. Then its owner starts afresh as a whole."""
    return _unstorable(entries) if _flags(entries) else []


def _is_the_runs(outline: Outline, place: str) -> bool:
    """Such as `training`, which a hook is handed again."""
    return outline.entries[place]["kind"] == "outside" and package_of(type(outline.values[place])) == "canter"


def refuse_unstorable(owner: str, outline: Outline) -> None:
    for place in filter(is_within_self, outline.of_kind("iterator")):
        raise SettingError(
            f"Cannot store the {outline.entries[place]['name']} in {owner}'s {place}, so the run could not be resumed. "
            "Keep its items in a list and its position in a number, or draw with a NumPy generator."
        )
    for place in filter(is_within_self, outline.of_kind("outside")):
        if place in outline.users and outline.entries[place]["name"] == THREAD_LOCAL:
            raise SettingError(
                f"Cannot store the threading.local in {owner}'s {place}, since each thread sees other values in it, "
                "so the run could not be resumed. Use plain attributes, or a types.SimpleNamespace."
            )


def warn_of_unstorable(owner: str, state: Mapping[str, Array], known: set[str]) -> None:
    """Once for each attribute, which is then `known`. It is left out, since it is not worth the run."""
    for place, entry in unpack(state).items():
        is_lost = entry["kind"] in ("opaque", "iterator") or entry.get("name") == THREAD_LOCAL
        if is_lost and (attribute := place.partition("[")[0]) not in known:
            known.add(attribute)
            warn(f"Cannot store the {entry['name']} in {owner}'s {place}, so a resume will not be exact. {_REMEDY}.")


def warn_of_lost_state(agent: Agent, state: Mapping[str, Array]) -> None:
    """For a run that went on from a checkpoint of format 1, once it is clear what training changes."""
    changed = (place for place, entry in unpack(state).items() if not entry.get("built") and "attributes" not in entry)
    consulted, owner = tracked(agent).code.attributes_consulted, type(agent).__name__
    if place := next((each for each in changed if each.partition("[")[0].rpartition(".")[2] in consulted), None):
        warn(f"The resume may not be exact: its checkpoint was of an older format, which lacked {owner}'s {place}.")
