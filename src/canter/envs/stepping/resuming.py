"""Bringing new environments back to the middle of their episodes.

The logged actions and calls are replayed from each episode's seed. That misses state which outlives `reset`, so a
checkpoint also has a hash of each thing in an environment that has changed since it was opened, and the values of those
that are plain data. After the replay, what still differs is put back if all of it can be, and is named otherwise.
"""

import json
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv

from canter.core.arrays import Array
from canter.core.serialization import tag_as_text, untag
from canter.envs.contract import to_array
from canter.envs.stepping.inventory import Inventory, Item, generator_state
from canter.envs.stepping.references import package_of

if TYPE_CHECKING:
    from canter.envs.stepping.stepper import Stepper

MAX_ROUNDS = 200_000  # A longer episode would take too long to replay.
MAX_ACTION_BYTES = 64 * 2**20
MAX_CALL_BYTES = 8 * 2**20

_GYMNASIUMS_NAMES = {*dir(Wrapper), *dir(AsyncVectorEnv)}
_ONLY_READING = {"render", "render_mode", "metadata", "spec", "get_wrapper_attr", "has_wrapper_attr", "get_attr"}

_MOST_VALUES, _MOST_TEXT = 200_000, 2**21  # In one attribute that is stored.
_CONTAINERS = (list, dict, np.ndarray)
_TENSOR = "tensor"
_TENSOR_DTYPES = {f"torch.{name}" for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


class Start(NamedTuple):
    """When a stream was last seeded: how many rounds of steps, and how many calls, came before."""

    round: int
    calls: int


class Call(NamedTuple):
    round: int
    name: str
    arguments: str  # As JSON, which also keeps them from changing afterwards.

    def unpack(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = untag(json.loads(self.arguments))
        return args, kwargs


class ActionLog:
    """A log of all streams' actions that reaches back to the start of the oldest episode still running.

    A *round* is one step of every stream. A *call* is a callback's call of a method of every environment.
    """

    def __init__(self, actions: dict[str, Array], count: int) -> None:
        self.round = 0
        self.starts = [Start(0, 0)] * count
        self.rewards = np.zeros(count)  # Each stream's sum since its start, which a replay has to reach too.
        self.calls: list[Call] = []
        self.lost_calls: str | None = None  # Why `calls` is not the whole history, if it is not.
        self._call_bytes = 0
        self._actions = actions
        self._logs = {name: bytearray() for name in actions}
        self._appends = [(self._logs[name].extend, array.data) for name, array in actions.items()]
        self._oldest = 0  # The round with which the logs begin.
        self._capacity = max(1, min(MAX_ROUNDS, MAX_ACTION_BYTES // sum(array.nbytes for array in actions.values())))
        self._trim_every = self._next_trim = min(1024, self._capacity)

    def add_round(self) -> None:
        for append, actions in self._appends:
            append(actions)
        self.round += 1
        if self.round >= self._next_trim:
            self._trim()

    def add_starts(self, indices: Iterable[int]) -> None:
        start = Start(self.round, len(self.calls))
        for index in indices:
            self.starts[index], self.rewards[index] = start, 0

    def seeded_long_ago(self, indices: Iterable[int], round_: int, rounds: int) -> list[int]:
        """Those streams that, at `round_`, had played at least `rounds` on their seed."""
        return [index for index in indices if round_ - self.starts[index].round >= rounds]

    def add_call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if name in _ONLY_READING:
            return
        if not _may_be_repeated(name):
            self.lost_calls = f"{name} was called, and neither a private method nor one of Gymnasium's is repeated"
            return
        try:
            call = Call(self.round, name, tag_as_text((args, dict(kwargs))))
        except TypeError as error:
            self.lost_calls = f"{name} was called with an argument of type {error}, which cannot be stored"
            return
        self.calls.append(call)
        self._call_bytes += _size(call)
        if self._call_bytes > MAX_CALL_BYTES:
            # The latest call of each method still restores a curriculum's level, though not provably all else.
            latest = {call.name: call for call in self.calls if _size(call) < MAX_CALL_BYTES // 100}
            self.calls = sorted(latest.values(), key=lambda call: call.round)
            self._call_bytes = sum(map(_size, self.calls))
            self.lost_calls = f"the calls to the environments outgrew their log of {MAX_CALL_BYTES >> 20} MB"

    def forget_calls(self) -> None:
        self.calls, self._call_bytes, self.lost_calls = [], 0, None

    @property
    def first_needed(self) -> int:
        return min(start.round for start in self.starts)

    @property
    def rounds_left(self) -> int:
        """Before the oldest episode is too long to replay."""
        return max(0, self._capacity - (self.round - self.first_needed))

    @property
    def why_incomplete(self) -> str | None:
        """Why the log cannot bring the environments back, if it cannot."""
        if self.first_needed < self._oldest:
            return f"an episode had run for more than {self._capacity:,} steps, which is too long to replay"
        return self.lost_calls

    def restore_actions(self, round_: int) -> None:
        """Put a past round's actions back into the arrays."""
        for name, array in self._actions.items():
            offset = (round_ - self._oldest) * array.nbytes
            array[...] = np.frombuffer(self._logs[name], array.dtype, array.size, offset).reshape(array.shape)

    def _trim(self) -> None:
        oldest = max(self._oldest, self.first_needed, self.round - self._capacity)
        for name, log in self._logs.items():
            del log[: (oldest - self._oldest) * self._actions[name].nbytes]
        self._oldest = oldest
        self._next_trim = self.round + self._trim_every

    def state_dict(self) -> dict[str, Any]:
        self._trim()
        return {
            "round": self.round,
            "oldest": self._oldest,
            "starts": np.array(self.starts, np.int64),
            "rewards": self.rewards.copy(),
            "actions": np.frombuffer(b"".join(self._logs.values()), np.uint8).copy(),
            "calls": np.frombuffer(json.dumps(self.calls).encode(), np.uint8).copy(),
            "lost_calls": self.lost_calls,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.round, self._oldest, self.lost_calls = state["round"], state["oldest"], state["lost_calls"]
        self.starts = [Start(*start) for start in state["starts"].tolist()]
        self.rewards[:] = state["rewards"]
        calls = [Call(*call) for call in json.loads(state["calls"].tobytes())]
        self.calls = [call for call in calls if _may_be_repeated(call.name)]
        self._call_bytes = sum(map(_size, self.calls))
        rest = state["actions"]
        for name, log in self._logs.items():
            size = (self.round - self._oldest) * self._actions[name].nbytes
            log[:], rest = rest[:size].tobytes(), rest[size:]


def _size(call: Call) -> int:
    return len(call.name) + len(call.arguments) + 16


def _may_be_repeated(name: str) -> bool:
    """A checkpoint may name only the environment's own public methods."""
    return not name.startswith("_") and name not in _GYMNASIUMS_NAMES


class Playback:
    """Repeats the calls, seeded resets and steps in their order. Each call is made once, whatever else fails."""

    def __init__(self, stepper: "Stepper", log: ActionLog, steps: int, reseed_every_steps: int) -> None:
        self._stepper = stepper
        self._log = log
        self._steps = steps
        self._reseed_every_steps = reseed_every_steps
        self._calls = deque(log.calls)
        self.rewards = np.zeros(stepper.count)
        self.failure: str | None = None

    def replay_episodes(self, seeds: Mapping[int, int]) -> None:
        """Replay what each stream has played since it was reset with its entry of `seeds`."""
        try:
            self._run(seeds)
        except Exception as error:  # An environment that has gone another way may refuse a logged action.
            self.failure = f"the environment raised {error!r:.200} while its episode was replayed"

    def repeat_remaining_calls(self) -> None:
        while self._calls:
            self._next_call()

    def _run(self, seeds: Mapping[int, int]) -> None:
        stepper, log = self._stepper, self._log
        waiting = deque(sorted(seeds, key=log.starts.__getitem__))
        running: set[int] = set()
        for round_ in range(log.first_needed, log.round + 1):
            while waiting and (start := log.starts[waiting[0]]).round == round_:
                while len(log.calls) - len(self._calls) < start.calls:
                    self._next_call()
                together = {index: seeds[index] for index in waiting if log.starts[index] == start}
                (stepper.reset if len(together) == stepper.count else stepper.restart)(together, self._steps)
                self.rewards[list(together)] = 0
                running.update(waiting.popleft() for _ in together)
            while self._calls and self._calls[0].round <= round_:
                self._next_call()
            if round_ == log.round:
                return
            log.restore_actions(round_)
            ended = stepper.step(self._steps, running if waiting else None)
            self.rewards += stepper.time_step.reward
            reseeded = log.seeded_long_ago(ended, round_ + 1, self._reseed_every_steps)
            if stepper.seeds_each_episode and running.intersection(reseeded):
                self.failure = "an episode ended early when it was replayed"
                return
            if ended:
                stepper.restart(dict.fromkeys(ended), self._steps)

    def _next_call(self) -> None:
        call = self._calls.popleft()
        try:
            self._stepper.call(call.name, *call.unpack())
        except Exception as error:
            self.failure = f"{call.name} raised {error!r:.200} when it was called again"


class PersistentState:
    """Saves and restores the state that outlives `reset`. Each environment is given as its layers, under a key."""

    def __init__(self, layers: Mapping[str, list[Any]]) -> None:
        self._layers = layers
        self._at_first = self._inventories()

    def state_dict(self) -> dict[str, str]:
        """For each environment, as JSON: by path, the hash and how to put the value back."""
        saved = {}
        for key, now in self._inventories().items():
            before = self._at_first[key].items
            changes = {path: now.items.get(path) for path in _changed(before, now.items)}
            entries = {
                path: item and [item.digest, *(_stored(item, before.get(path)) if now.is_all_python else ())]
                for path, item in changes.items()
            }
            saved[key] = json.dumps(entries)
        return saved

    def restore(self, saved: Mapping[str, str]) -> str | None:
        """Puts back what still differs after a replay. Returns the reason if anything may differ even then."""
        entries = {key: json.loads(saved[key]) for key in self._layers if key in saved}
        inventories = self._inventories()
        differing = {key: self._differing(key, inventories[key], entries[key]) for key in entries}
        for key, paths in differing.items():
            own = [path for path in paths if path.startswith(tuple(f"{owner}." for owner in inventories[key].owners))]
            changes = [_change(path, entries[key].get(path), inventories[key]) for path in own]
            if all(changes):  # A position without the list that it points into would be worse than neither.
                _apply(changes)
        if any(differing.values()):
            inventories = self._inventories()
        for key in entries:
            if paths := self._differing(key, inventories[key], entries[key]):
                return _lost(paths)
        unseen = next(filter(None, (each.unseen for each in inventories.values())), None)
        return unseen and f"the environment holds {unseen}, whose state cannot be checked"

    def restore_idle(self, saved: Mapping[str, str]) -> str | None:
        """For environments that are reset before they are next used, so that most of what differs does not matter."""
        for key, now in self._inventories().items():
            entries = json.loads(saved.get(key, "{}"))
            _apply(_change(path, entry, now) for path, entry in entries.items())
            differing = (path for path, entry in entries.items() if entry and entry[0] != _digest(now.items, path))
            if paths := [path for path in differing if path in now.items and _outlasts_reset(now.items[path])]:
                return f"for evaluation, {_lost(paths)}"
        return None

    def originals(self, key: str) -> dict[str, Any]:
        """The containers that an environment had at first. One that it still has is put back in place."""
        items = self._at_first[key].items.items()
        return {path: item.value for path, item in items if item.is_own and isinstance(item.value, _CONTAINERS)}

    def replace_originals(self, key: str, originals: Mapping[str, Any]) -> None:
        """Tracks these copies of the `originals`, after the environment's whole state has been replaced by a copy."""
        items = self._at_first[key].items
        items |= {path: items[path]._replace(value=value) for path, value in originals.items()}

    def _inventories(self) -> dict[str, Inventory]:
        arrays: dict[int, Any] = {}
        return {key: Inventory(layers, arrays) for key, layers in self._layers.items()}

    def _differing(self, key: str, now: Inventory, entries: Mapping[str, Any]) -> list[str]:
        """What neither run has changed may differ, as a process's id does: it is no state."""
        paths = sorted({*entries, *_changed(self._at_first[key].items, now.items)})
        wanted = {path: entry and entry[0] for path, entry in entries.items()}
        return [path for path in paths if wanted.get(path, "") != _digest(now.items, path)]


class ScatteredState:
    """Several `PersistentState`s, which may be in other processes. `ask_all` calls a method of each, by its name."""

    def __init__(self, ask_all: Callable[..., list[Any]]) -> None:
        self._ask_all = ask_all

    def state_dict(self) -> dict[str, str]:
        return {key: state for share in self._ask_all("state_dict") for key, state in share.items()}

    def restore(self, saved: Mapping[str, str]) -> str | None:
        return next(filter(None, self._ask_all("restore", saved)), None)


def _outlasts_reset(item: Item) -> bool:
    """An iterator, or data that a class, a module or a closure holds."""
    is_data = isinstance(item.value, int | float | list | dict | np.ndarray) or generator_state(item.value) is not None
    return isinstance(item.value, Iterator) or (is_data and item.is_shared)


def _digest(items: Mapping[str, Item], path: str) -> str | None:
    return items[path].digest if path in items else None


def _changed(before: Mapping[str, Item], now: Mapping[str, Item]) -> list[str]:
    return sorted(path for path in {*before, *now} if _digest(before, path) != _digest(now, path))


def _stored(item: Item, at_first: Item | None) -> list[Any]:
    """Whether to refill the object that is there, which others may share, and with what. Empty if it is not data."""
    value = item.value
    if item.is_own and _is_plain_tensor(value):
        is_same = at_first is not None and at_first.value is value
        is_trained = value.requires_grad and value.is_leaf  # A new one would not be.
        return [is_same or _TENSOR, tag_as_text(to_array(value))] if is_same or not is_trained else []
    is_file = isinstance(value, str | Path) and os.sep in str(value)  # It may be gone by then.
    size = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, list | dict) else 0
    if not item.is_own or is_file or size > _MOST_VALUES:
        return []
    contents = _contents(value)
    is_same = at_first is not None and at_first.value is value and isinstance(value, _CONTAINERS)
    with suppress(TypeError, RecursionError):
        if len(text := tag_as_text(contents)) <= _MOST_TEXT:
            return [is_same or contents is not value, text]
    return []


def _is_plain_tensor(value: Any) -> bool:
    """One that an array stands for exactly."""
    if package_of(value) != "torch" or not hasattr(value, "detach") or value.numel() > _MOST_VALUES:
        return False
    return bool(value.is_cpu and not value.is_sparse and str(value.dtype) in _TENSOR_DTYPES)


def _contents(value: Any) -> Any:
    if isinstance(value, deque | set):
        return list(value)
    return dict(value) if isinstance(value, dict) and type(value) is not dict else generator_state(value) or value


def _refill(value: Any, contents: Any) -> None:
    match value:
        case np.random.Generator():
            value.bit_generator.state = contents
        case np.random.RandomState():
            value.set_state(contents)
        case random.Random():
            value.setstate(contents)
        case np.ndarray():
            value[...] = contents
        case list() | deque():
            value.clear()
            value.extend(contents)
        case dict() | set():
            value.clear()
            value.update(contents)
        case _ if _is_plain_tensor(value):
            value.detach().numpy()[...] = contents


def _change(path: str, entry: list[Any] | None, now: Inventory) -> Callable[[], object] | None:
    """What puts one value back, if anything can."""
    parent, _, name = path.rpartition(".")
    if not (now.is_all_python and parent in now.owners and entry and entry[1:]) or name.startswith("__"):
        return None
    _, in_place, text = entry
    if in_place == _TENSOR or not in_place:
        convert = sys.modules["torch"].from_numpy if in_place else lambda value: value
        return lambda: vars(now.owners[parent]).update({name: convert(untag(json.loads(text)))})
    return (lambda: _refill(now.items[path].value, untag(json.loads(text)))) if path in now.items else None


def _apply(changes: Iterable[Callable[[], object] | None]) -> None:
    for change in filter(None, changes):
        with suppress(TypeError, ValueError):  # It has become something else, and its hash will say so.
            change()


def _lost(paths: list[str]) -> str:
    return f"{', '.join(paths[:3])} outlived a reset, and cannot be put back"
