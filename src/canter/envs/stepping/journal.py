"""The actions and calls that bring freshly seeded environments back to where they are now."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.core.arrival import Array

MAX_ROUNDS = 200_000  # A longer episode would take too long to replay.
MAX_ACTION_BYTES = 64 * 2**20
MAX_CALL_BYTES = 8 * 2**20


class Start(NamedTuple):
    """When a stream was last seeded: how many rounds of steps, and how many calls, came before."""

    round: int
    calls: int


class Call(NamedTuple):
    round: int
    name: str
    arguments: str  # As JSON, which also keeps them from changing afterwards.

    def unpack(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _from_json(json.loads(self.arguments))
        return args, kwargs


class Journal:
    """One log of all streams' actions, a round at a time, reaching back to the oldest episode still running."""

    def __init__(self, actions: dict[str, Array], count: int) -> None:
        self.round = 0
        self.starts = [Start(0, 0)] * count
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
            self.starts[index] = start

    def seeded_long_ago(self, indices: Iterable[int], round_: int, rounds: int) -> list[int]:
        """Those streams that, at `round_`, had played at least `rounds` on their seed."""
        return [index for index in indices if round_ - self.starts[index].round >= rounds]

    def add_call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if name.startswith("_"):
            self.lost_calls = f"the private method {name} was called, and a checkpoint may name only public ones"
            return
        try:
            call = Call(self.round, name, json.dumps(_to_json((args, dict(kwargs)))))
        except TypeError as error:
            self.lost_calls = f"{name} was called with {error}, which cannot be stored"
            return
        self.calls.append(call)
        self._call_bytes += _size(call)
        if self._call_bytes > MAX_CALL_BYTES:
            # The latest call of each method still restores a curriculum's level, though not provably all else.
            latest = {call.name: call for call in self.calls if _size(call) < MAX_CALL_BYTES // 100}
            self.calls = sorted(latest.values(), key=lambda call: call.round)
            self._call_bytes = sum(map(_size, self.calls))
            self.lost_calls = f"the calls to the environments outgrew their log of {MAX_CALL_BYTES >> 20} MB"

    @property
    def first_needed(self) -> int:
        return min(start.round for start in self.starts)

    @property
    def gap(self) -> str | None:
        """Why the journal cannot bring the environments back, if it cannot."""
        if self.first_needed < self._oldest:
            return f"an episode had run for more than {self._capacity:,} steps, which is too long to replay"
        return self.lost_calls

    def recall(self, round_: int) -> None:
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
            "actions": np.frombuffer(b"".join(self._logs.values()), np.uint8).copy(),
            "calls": np.frombuffer(json.dumps(self.calls).encode(), np.uint8).copy(),
            "lost_calls": self.lost_calls,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.round, self._oldest, self.lost_calls = state["round"], state["oldest"], state["lost_calls"]
        self.starts = [Start(*start) for start in state["starts"].tolist()]
        calls = [Call(*call) for call in json.loads(state["calls"].tobytes())]
        self.calls = [call for call in calls if not call.name.startswith("_")]
        self._call_bytes = sum(map(_size, self.calls))
        rest = state["actions"]
        for name, log in self._logs.items():
            size = (self.round - self._oldest) * self._actions[name].nbytes
            log[:], rest = rest[:size].tobytes(), rest[size:]


def _size(call: Call) -> int:
    return len(call.name) + len(call.arguments) + 16


def _to_json(value: Any) -> Any:
    """Containers and arrays are tagged, so that each comes back as the type that it was."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, [_to_json(item) for item in value]]
    if type(value) is dict:
        return ["dict", [_to_json(item) for item in value.items()]]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.ravel().tolist(), value.dtype.name, value.shape]
    raise TypeError(f"an argument of type {type(value).__name__}")


def _from_json(value: Any) -> Any:
    match value:
        case ["list" | "tuple" | "dict" as kind, items]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind](map(_from_json, items))
        case [kind, items, dtype, shape]:
            array = np.array(items, dtype).reshape(shape)
            return array if kind == "array" else array[()]
    return value
