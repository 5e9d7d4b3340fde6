"""Bringing new environments back to the middle of their episodes.

The logged actions and calls are replayed from each episode's seed. `persistent_state.py` restores what that misses.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv

from canter.core.arrays import Array
from canter.core.serialization import tag_as_text, untag
from canter.envs.stepping.stepper import Stepper

MAX_ROUNDS = 200_000  # A longer episode would take too long to replay.
MAX_ACTION_BYTES = 64 * 2**20
MAX_CALL_BYTES = 8 * 2**20

_GYMNASIUMS_NAMES = {*dir(Wrapper), *dir(AsyncVectorEnv)}
_ONLY_READING = {"render", "render_mode", "metadata", "spec", "get_wrapper_attr", "has_wrapper_attr", "get_attr"}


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

    def __init__(self, stepper: Stepper, log: ActionLog, steps: int, reseed_every_steps: int) -> None:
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
