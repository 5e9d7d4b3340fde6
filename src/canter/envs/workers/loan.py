"""Copies of an environment that are lent to workers, and can be taken back at any moment with the same bits.

A worker has a twin of each. A family's copy passes to its twin at a seeded reset, which is all its state. Any other's
state is packed and sent, and is fetched back from time to time. What the twin has done since is kept in a log, which
the copy repeats when it is taken back. So whatever is unusual in a worker, be it an error, a print or a death, only
ends the loan, and then happens in the run's own process.
"""

import itertools
import os
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_info

from canter.core.arrays import Array, copier
from canter.core.seeds import GlobalGenerators
from canter.envs.codec.codec import Codec
from canter.envs.contract import SOFT_TERMINATION, Env
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.random_actions import random_parts
from canter.envs.stepping.envs import make_copies
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.generators import may_draw
from canter.envs.stepping.persistent_state import PersistentState
from canter.envs.stepping.stepper import EnvInfo, PlainStepper, Seeds, digest
from canter.envs.stepping.time_step import Allocate
from canter.envs.workers.group import GroupService, SharedArrays, WorkerGroup, new_shared_arrays
from canter.envs.workers.state_pickler import StatePickler
from canter.envs.workers.surroundings import CONSTANTS, NotSelfContainedError, Surroundings
from canter.workers.confinement import Confinement
from canter.workers.pickling import pack, unpack
from canter.workers.process import THREAD_VARIABLES, Worker, WorkerSetup
from canter.workers.service import Message
from canter.workers.shared_memory import SharedMemory

_DRY_RUN_STEPS = 20


class Recipe(NamedTuple):
    """How the copies were made, and so how their twins are."""

    factory: EnvFactory
    options: EnvOptions
    seeds: Mapping[int, int]
    build_seed: int | None


class Loan:
    """Starts the workers, and does not wait for them. Any exception of its methods means that it must be ended."""

    def __init__(
        self, home: PlainStepper, recipe: Recipe, shares: Sequence[range], watch: PersistentState | None
    ) -> None:
        self._home, self._watch, self._group = home, watch, WorkerGroup()
        self.logs: dict[int, list[Message]] = {}  # For each copy that is away, the calls that it lags behind.
        self.at_home: Collection[int] = set(home.envs)
        self.has_begun = False
        self._seeds: dict[int, int | None] = {}  # Of the resets in progress.
        self._dry_runs: set[str] = set()  # For a family's environment, the hash of each worker's dry run.
        self._away: dict[Worker, list[int]] = {}
        self._copy_results: list[Callable[[], object]] = []

        factory = recipe.factory
        _check_movable(home, recipe)
        self.surroundings = Surroundings(factory, home.envs.values())
        self._picklers = {} if factory.is_stock else _picklers_of(home, itertools.chain(*shares), self.surroundings)
        for pickler in self._picklers.values():
            pickler.pack()  # Before any process is started for it.
        packed = pack(recipe, with_registry=not factory.is_stock)
        setup = WorkerSetup(variables={} if factory.is_stock else _blas_threads())
        with closing(SharedMemory()) as memory:
            layout = partial(_arrays, home.env_info, home.count, len(packed))
            self._shared, recipe_bytes = memory.arrays(layout)
            recipe_bytes[:] = np.frombuffer(packed, np.uint8)  # A long message would wait for the worker to start.
            try:
                for rows in shares:
                    self._group.rows[Worker(_BorrowingService(memory, layout), setup)] = rows
            except BaseException:
                self.end()
                raise
        self._group.attach(self._shared)
        self._copy_actions = [copier(self._shared.actions[name], array) for name, array in home.actions.items()]
        self._group.send(
            {worker: ("open", rows, home.keeps_whole_info, np.geterr()) for worker, rows in self._group.rows.items()}
        )

    @property
    def is_complete(self) -> bool:
        return len(self.logs) == sum(map(len, self._group.rows.values()))

    def begin_if_ready(self) -> None:
        if not all(worker.has_answered for worker in self._group.rows):
            return
        digests, self._dry_runs = map(set, zip(*self._group.collect(), strict=True))
        if digests != {self.surroundings.digest} or self.surroundings.have_changed():
            raise NotSelfContainedError("a fresh process has other code or values")
        if self._picklers:
            for index, pickler in self._picklers.items():
                pickler.originals = self._watch and self._watch.originals(str(index))
            packed = {worker: {i: self._picklers[i].pack() for i in rows} for worker, rows in self._group.rows.items()}
            self._group.ask({worker: ("take", own) for worker, own in packed.items()})
            self._send_away(self._picklers)
        self.has_begun = True

    def start_step(self, steps: int) -> None:
        for copy in self._copy_actions:
            copy()
        self._group.start_step(steps, self._away)

    def finish_step(self) -> list[int]:
        """After the copies at home have taken theirs. Says which ended."""
        call = ("step", self._group.steps, [array.tobytes() for array in self._home.actions.values()])
        infos = self._group.finish_step()
        self._check_surroundings()
        for log in self.logs.values():
            log.append(call)
        for copy in self._copy_results:
            copy()
        for index, logged, whole in infos:
            self._home.episode_infos[index] = EpisodeInfo(logged, whole)
        return [index for index, _, _ in infos]

    def start_reset(self, seeds: Seeds, steps: int) -> Seeds:
        """Has the workers reset their share, and returns the seeds of those that are left to reset at home."""
        shares = self._group.holders_of([i for i, seed in seeds.items() if i in self.logs or seed is not None])
        self._seeds, self._group.steps = {i: seeds[i] for own in shares.values() for i in own}, steps
        if self._seeds and not self.logs:  # The first to leave, whose episode is over.
            first = self._home.envs[min(self._seeds)]
            if self._dry_runs != {_dry_run(first, self._home.env_info.codec)}:
                raise NotSelfContainedError("its twin plays otherwise")
        self._group.send({worker: ("reset", steps, {i: seeds[i] for i in own}) for worker, own in shares.items()})
        return {index: seed for index, seed in seeds.items() if index not in self._seeds}

    def finish_reset(self) -> None:
        self._group.collect()
        self._check_surroundings()
        if leaving := self._seeds.keys() - self.logs.keys():
            self._send_away(leaving)
        for index, seed in self._seeds.items():
            if seed is not None and not self._picklers:
                self.logs[index].clear()
            self.logs[index].append(("reset", self._group.steps, {index: seed}))
        for copy in self._copy_results:
            copy()

    def fetch(self) -> None:
        """Brings the copies at home up to date, if they are of a kind that can be packed. The loan goes on."""
        if self._picklers and any(self.logs.values()):
            for share in self._group.ask(dict.fromkeys(self._group.rows, ("give",))):
                for index, packed in share.items():
                    self._picklers[index].unpack(packed)
                    self.logs[index].clear()
                    if self._watch:
                        self._watch.replace_originals(str(index), self._picklers[index].originals)

    def end(self) -> None:
        """Nothing in a worker needs closing, so none is waited for."""
        workers, self._group.rows = self._group.rows, {}
        for worker in workers:
            worker.kill()
            worker.connection.close()

    def catch_up(self) -> None:
        """After `end`, has each copy at home repeat its log. The time step ends up as it was."""
        home = self._home
        actions = [array.tobytes() for array in home.actions.values()]
        with self.surroundings.as_they_were():
            for index, log in self.logs.items():
                for method, steps, given in log:
                    if method == "reset":
                        PlainStepper.reset(home, given, steps)
                    else:
                        _put_actions(home.actions, given)
                        PlainStepper.step(home, steps, (index,))
        _put_actions(home.actions, actions)

    def _check_surroundings(self) -> None:
        if self._picklers and self.surroundings.have_changed():  # The twins should have seen that.
            raise NotSelfContainedError("a copy changed what they share")

    def _send_away(self, indices: Collection[int]) -> None:
        self.logs |= {index: [] for index in indices}
        self.at_home = self._home.envs.keys() - self.logs.keys()
        self._away = self._group.holders_of(self.logs)
        runs = [slice(min(self.logs), None)] if self.is_complete else [slice(index, index + 1) for index in self.logs]
        pairs = list(zip(self._home.time_step.arrays(), self._shared.time_step.arrays(), strict=True))
        self._copy_results = [copier(ours[rows], theirs[rows]) for rows in runs for ours, theirs in pairs]


class _BorrowingService(GroupService):
    """Has the twins of one worker. They are never closed, since the copies at home are."""

    def __init__(self, memory: SharedMemory, layout: Callable[[Allocate], tuple[SharedArrays, Array]]) -> None:
        super().__init__(memory)
        self._layout = layout

    def open(self, rows: range, keeps_whole_info: bool, numpy_errors: Any) -> tuple[bytes, str]:
        """Builds the twins. Returns hashes of their surroundings and of a dry run, to compare with the copies'."""
        self._confinement = Confinement()
        np.seterr(**numpy_errors)
        shared, recipe_bytes = self._memory.arrays(self._layout)
        factory, options, seeds, build_seed = unpack(recipe_bytes.tobytes())
        if not factory.is_stock:
            self._confinement.forbid_side_effects()
        envs: dict[int, Any] = dict(make_copies(factory, rows, build_seed))
        self._stepper = PlainStepper(envs, options, seeds, owned=True)
        self._stepper.attach(shared.time_step, shared.actions)
        self._stepper.keeps_whole_info = keeps_whole_info
        self.join(shared, rows.start)
        self._surroundings = Surroundings(factory, envs.values())
        self._picklers = {} if factory.is_stock else _picklers_of(self._stepper, rows, self._surroundings)
        dry_run = _dry_run(envs[rows.start], self._stepper.env_info.codec) if factory.is_stock else ""
        self._confinement.has_spoken = False  # The copies at home have said the same.
        self._check()
        return self._surroundings.digest, dry_run

    def take(self, packed: Mapping[int, bytes]) -> None:
        for index, state in packed.items():
            self._picklers[index].unpack(state)

    def give(self) -> dict[int, bytes]:
        return {index: pickler.pack() for index, pickler in self._picklers.items()}

    def step(self, steps: int, only: list[int]) -> list[tuple[int, Any, Any]]:
        stepper = self._stepper
        ended = stepper.step(steps, only)
        self._check()
        if not ended:
            return []
        infos = [(i, stepper.episode_infos[i].logged, dict(stepper.episode_infos[i])) for i in ended]
        pickle.dumps(infos)  # What cannot travel as it is ends the loan, and not the worker.
        return infos

    def reset(self, steps: int, seeds: Seeds) -> None:
        self._stepper.reset(seeds, steps)
        self._check()

    def _check(self) -> None:
        confinement = self._confinement
        if confinement.has_spoken or confinement.was_stopped or (self._picklers and self._surroundings.have_changed()):
            raise NotSelfContainedError("it had an effect outside itself")


def _check_movable(home: PlainStepper, recipe: Recipe) -> None:
    factory = recipe.factory
    envs = home.envs.values()
    if any(env.render_mode or hasattr(env.unwrapped, SOFT_TERMINATION) for env in envs):
        raise NotSelfContainedError("it is drawn, or asked for more than its steps")
    if not recipe.options.seed_globals and any(map(may_draw, envs)):
        raise NotSelfContainedError("it shares the global generators")
    if factory.is_stock and not all(map(_is_constant, (factory.maker.kwargs | factory.env_kwargs).values())):
        raise NotSelfContainedError("an argument may have changed since the copies were built")


def _dry_run(env: Env, codec: Codec) -> str:
    """A hash of a few steps. It shows what the program has changed deep in a library, such as a hook of MuJoCo's."""
    generator, seen = np.random.default_rng(0), []
    with GlobalGenerators(0):
        env.reset(seed=0)
        for _ in range(_DRY_RUN_STEPS):
            action = codec.decode(random_parts(codec.spaces, generator, None), 0)
            obs, reward, terminated, truncated, _ = env.step(action)
            seen += [np.array(reward), *(np.array(field.pick(obs)) for field in codec.fields)]
            if terminated or truncated:
                break
    return digest(seen)


def _is_constant(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return not os.path.exists(value)
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, CONSTANTS)


def _picklers_of(stepper: PlainStepper, indices: Iterable[int], surroundings: Surroundings) -> dict[int, StatePickler]:
    return {index: StatePickler(stepper.state_holders(index), surroundings) for index in indices}


def _blas_threads() -> dict[str, str]:
    """NumPy's sums depend on their number, which the program may have limited."""
    counts = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    return dict.fromkeys(THREAD_VARIABLES, str(min(counts))) if counts else {}


def _arrays(env_info: EnvInfo, count: int, recipe_size: int, zeros: Allocate) -> tuple[SharedArrays, Array]:
    return new_shared_arrays(env_info, count, zeros), zeros((recipe_size,), "uint8")


def _put_actions(actions: Mapping[str, Array], data: Sequence[bytes]) -> None:
    for array, each in zip(actions.values(), data, strict=True):
        array.data.cast("B")[:] = each
