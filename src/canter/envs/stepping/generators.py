"""Gives an environment that may draw from the global generators a seeded state of its own for them."""

import functools
import gc
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.vector import async_vector_env
from gymnasium.vector.utils import CloudpickleWrapper

from canter.core.inspection import is_routine, names_in
from canter.core.seeds import GlobalGenerators, derive_seed, is_global_generator, seed_global_generators
from canter.envs.contract import Env
from canter.envs.stepping.references import SIMULATORS, class_members, is_library, package_of, referred_to
from canter.envs.wrappers import in_each_slot, layers

_NEVER_DRAW = {"canter", "numpy", "gymnasium", "pettingzoo", "minatar", "pygame"}
_NEVER_DRAW |= sys.stdlib_module_names - {"random"}
_DRAW = {id(each) for each in (np, np.random, np.random.seed, np.random.sample, np.random.ranf)}  # Not bound to one.
_MOST_OBJECTS = 20_000
_builds: list[int] = []  # The seeds of the environments that are being built.


class OwnGenerators:
    """Swaps one environment's states of the global generators in for a block. If it cannot draw, that is skipped.

    A swap costs about 3 microseconds a step. Spaces that the environment samples are seeded with each episode too.
    """

    def __init__(self, env: Any, enabled: bool = True) -> None:
        self.state = GlobalGenerators(0) if enabled and may_draw(env) else None
        self._spaces = _sampled_spaces(env) if enabled else []

    def __enter__(self) -> None:
        if self.state:
            self.state.swap()

    def __exit__(self, *exception: object) -> None:
        if self.state:
            self.state.swap()

    def seeded(self, seed: int | None) -> "OwnGenerators":
        """Seeds them for a reset, unless the seed is None, and returns itself to enclose that reset."""
        if self.state and seed is not None:
            with self.state:
                seed_global_generators(seed % 2**31)
        if seed is not None:
            for place, space in enumerate(self._spaces):
                space.seed(derive_seed(seed, "space", place))
        return self

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if (state := self.state) is None:
            return function

        def enclosed(*args: Any) -> Any:
            with state:
                return function(*args)

        return enclosed


def _sampled_spaces(env: Any) -> list[gymnasium.Space[Any]]:
    """The spaces whose `sample` the user's code may call. Each has a generator that `reset` does not seed."""
    names = {
        name
        for layer in layers(env)
        for kind in type(layer).__mro__
        if not is_library(package_of(kind))
        for _, member in class_members(kind)
        if isinstance(member, FunctionType)
        for name in names_in(member.__code__)
    }
    kinds = [kind for kind in ("observation_space", "action_space") if {kind, "sample"} <= names]
    found = (getattr(layer, kind, None) for layer in layers(env) for kind in kinds)
    return list({id(space): space for space in found if isinstance(space, gymnasium.Space)}.values())


def seed_subprocesses(vector: Any, seeds: list[int | None]) -> None:
    """Seeds the global generators in each subprocess of an AsyncVectorEnv."""
    in_each_slot(vector, _seed_process, seeds)


def _seed_process(env: Env, seed: int | None) -> None:
    if seed is not None:
        seed_global_generators(seed % 2**31)


def may_draw(env: Any) -> bool:
    """False only if all the code and objects that it reaches are known not to. A needless True costs 3 us a step."""
    waiting, seen = [env], {}
    while waiting:
        value = waiting.pop()
        if type(value) in (int, float, str, bool, *weakref.ProxyTypes) or id(value) in seen:
            continue
        seen[id(value)] = value
        if len(seen) > _MOST_OBJECTS or id(value) in _DRAW or is_global_generator(value):
            return True
        package, is_code = package_of(value), isinstance(value, ModuleType) or is_routine(value)
        if package in SIMULATORS:
            continue
        if package not in _NEVER_DRAW and (is_library(package) or isinstance(value, ModuleType)):
            return True
        if isinstance(value, FunctionType) and package not in _NEVER_DRAW:
            waiting += (each for _, each in referred_to(value))
        elif isinstance(value, type) and package not in _NEVER_DRAW:
            waiting += [*value.__bases__, *(member for _, member in class_members(value))]
        elif is_code:
            waiting += (getattr(value, name, None) for name in ("__self__", "__func__"))
        else:
            waiting += [type(value), *gc.get_referents(value)]
    return False


@contextmanager
def building(seed: int | None) -> Iterator[None]:
    """Seeds what a constructor draws, also in the processes that it starts. None leaves the generators alone."""
    if seed is None:
        yield
        return
    _builds.append(seed)
    usual, vars(async_vector_env)["CloudpickleWrapper"] = vars(async_vector_env)["CloudpickleWrapper"], _SeededMaker
    try:
        with GlobalGenerators(seed):
            yield
    finally:
        _builds.pop()
        vars(async_vector_env)["CloudpickleWrapper"] = usual


class _SeededMaker(CloudpickleWrapper):
    """An AsyncVectorEnv pickles these where it does not fork: on macOS, on Windows, and from Python 3.14 on."""

    def __getstate__(self) -> bytes:
        _count_fork()
        return bytes(cloudpickle.dumps(functools.partial(_make_seeded, self.fn, _builds[-1] if _builds else None)))


def _make_seeded(make: Callable[[], Env], seed: int | None) -> Env:
    if seed is not None:
        seed_global_generators(seed)
    return make()


def _count_fork() -> None:
    if _builds:
        _builds[-1] = random.Random(_builds[-1]).getrandbits(31)


def _seed_fork() -> None:
    """Unseeded, an AsyncVectorEnv's slots would all draw the same from NumPy, and anything at all from `random`."""
    if _builds:
        seed_global_generators(_builds[-1])
        _builds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_seed_fork)
