"""Plays a run's evaluations in a worker while training goes on.

An environment's own steps are a tenth of a default run or more, so batching an evaluation's episodes would not be
enough, and a batch rounds differently. A worker that imported PyTorch would be ready only as a short run ends, so this
one gets a `FrozenPolicy`: the compiled greedy call, with a copy of the weights.

Nobody waits for the worker. Whoever needs an evaluation plays the missing episodes, from the last to the first. An
episode has the same bits wherever it is played, so a worker that is slow, or dies, changes nothing but the time.
"""

import hashlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from canter.core.errors import EnvError
from canter.envs.contract import Env
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.wrappers import layers
from canter.evaluation.episodes import Played, PlayedEpisode, Player, warn_if_identical
from canter.policies.frozen import FrozenPolicy
from canter.workers.pickling import dumps
from canter.workers.process import Worker, WorkerSetup
from canter.workers.service import Message, Service


@dataclass(frozen=True)
class EpisodeSet:
    """The episodes of every evaluation. The environment must keep nothing from one for the next."""

    count: int
    seed: int
    time_limit: int
    options: EnvOptions

    def player(self, env: Env, policy: FrozenPolicy) -> Callable[[int], Played]:
        player = Player(env, policy, self.options, None)
        return lambda number: player.play(number, player.reset(number, self.seed), self.time_limit)


class SharedEvaluation:
    """One evaluation, whose episodes the run and the worker play between them."""

    def __init__(self, policy: FrozenPolicy, definition: bytes, count: int) -> None:
        self.policy, self.definition, self._count = policy, definition, count
        self.played: dict[int, Played] = {}  # By the episode's number.

    @property
    def missing(self) -> list[int]:
        return [number for number in range(self._count) if number not in self.played]


class EvaluationWorker:
    def __init__(self, episodes: EpisodeSet, env: Env, factory: EnvFactory, index: int, build_seed: int) -> None:
        """`env` is this process's copy, and the rest say how to make the worker's."""
        self.episodes, self._env = episodes, env
        self._unfinished: list[SharedEvaluation] = []
        self._worker: Worker | None = None
        self._is_busy = False
        self._given: SharedEvaluation | None = None  # The one that the worker is playing.
        with suppress(OSError, TypeError, pickle.PicklingError):  # Then this process plays alone.
            recipe = dumps((factory, index, build_seed))
            self._worker = Worker(_PlayingService(episodes), WorkerSetup())
            self._send(("open", recipe))

    def add(self, policy: FrozenPolicy) -> SharedEvaluation:
        self._unfinished.append(evaluation := SharedEvaluation(policy, _definition_of(self._env), self.episodes.count))
        return evaluation

    def poll(self, leave_half: bool = False) -> None:
        """Takes what the worker has played, and gives it more. With `leave_half`, this process keeps half to play."""
        if self._is_busy:
            self._receive()
        self._unfinished = [each for each in self._unfinished if each.missing]
        if self._worker and self._unfinished and not self._is_busy:
            self._given = oldest = self._unfinished[0]
            share = sum(len(each.missing) for each in self._unfinished) // 2 if leave_half else None
            if numbers := oldest.missing[:share]:
                self._send(("play", oldest.policy, oldest.definition, numbers))

    def finish(self, evaluations: Sequence[SharedEvaluation], give_way: Callable[[], None] = lambda: None) -> None:
        """Plays here whatever the worker has not played of these evaluations."""
        self.poll(leave_half=True)
        for evaluation in reversed(evaluations):
            play = self.episodes.player(self._env, evaluation.policy)
            while missing := evaluation.missing:
                give_way()
                evaluation.played[missing[-1]] = play(missing[-1])
                self.poll(leave_half=True)

    def result(self, evaluation: SharedEvaluation) -> list[PlayedEpisode]:
        warn_if_identical(played := [evaluation.played[number] for number in range(self.episodes.count)])
        return [episode for episode, _ in played]

    def close(self) -> None:
        worker, self._worker, self._is_busy = self._worker, None, False
        if worker:
            worker.kill()  # It holds nothing that needs tidying.
            worker.connection.close()

    def _send(self, call: Message) -> None:
        assert self._worker
        self._worker.send(call)
        self._is_busy = True

    def _receive(self) -> None:
        assert self._worker
        try:
            if not self._worker.connection.poll():
                return
            succeeded, played = self._worker.connection.recv()
        except (EOFError, OSError):
            succeeded = False
        self._is_busy = False
        if not succeeded:
            self.close()  # If an episode is at fault, it raises again when it is played here.
        elif self._given:
            self._given.played |= played


class _PlayingService(Service):
    def __init__(self, episodes: EpisodeSet) -> None:
        self._episodes = episodes

    def open(self, recipe: bytes) -> None:
        _take_only_spare_time()
        warnings.simplefilter("ignore")  # The run's own copy has given them.
        factory, index, seed = pickle.loads(recipe)
        self._env = factory.make(index, seed=seed)

    def play(self, policy: FrozenPolicy, definition: bytes, numbers: list[int]) -> dict[int, Played]:
        if definition != _definition_of(self._env):
            raise EnvError("The user's program has patched the environment, and this process lacks the patch.")
        return dict(zip(numbers, map(self._episodes.player(self._env, policy), numbers), strict=True))


def _take_only_spare_time() -> None:
    """Training, and the workers that step its environments, come first."""
    if hasattr(os, "nice"):
        os.nice(19)
    if sys.platform == "linux":
        with suppress(OSError):  # Linux may share the cores out among sessions first, and a worker has its own.
            Path("/proc/self/autogroup").write_text("19")
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _definition_of(env: Env) -> bytes:
    """A hash of the environment's classes and module, which differs in the worker if the program has patched them."""
    owners = [kind for layer in layers(env) for kind in type(layer).__mro__]
    tables = map(vars, [*owners, sys.modules[type(env.unwrapped).__module__]])
    facts = [{name: _fact(each) for name, each in sorted(table.items()) if _is_own(name, each)} for table in tables]
    return hashlib.blake2b(repr(facts).encode()).digest()


def _is_own(name: str, value: Any) -> bool:
    """Python adds other such entries by itself."""
    return isinstance(value, FunctionType) or not name.startswith("__")


def _fact(value: Any) -> object:
    if isinstance(value, FunctionType):
        return value.__code__.co_filename, value.__code__.co_firstlineno
    return value if isinstance(value, int | float | str | tuple | list | dict | np.ndarray | np.number) else type(value)
