"""What every way of stepping offers to `Envs`, and the ordinary way: plain copies, one after another."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.core.spaces import Spaces
from canter.envs.channels import Channels
from canter.envs.codec.codec import Codec
from canter.envs.codec.masks import has_masks, mask_method, misnamed_mask_notices
from canter.envs.contract import (
    SOFT_TERMINATION,
    Env,
    as_flag,
    as_info,
    beside_others,
    checked_reset,
    explain_step,
    five_values,
)
from canter.envs.options import EnvOptions
from canter.envs.random_actions import random_parts
from canter.envs.stepping.episode_info import EpisodeInfo, snapshot
from canter.envs.stepping.generators import OwnGenerators
from canter.envs.stepping.persistent_state import PersistentState, ScatteredState
from canter.envs.stepping.time_step import Allocate, Shape, TimeStep, new_time_step
from canter.envs.stepping.writer import StepWriter, info_shapes
from canter.envs.teams.groups import GroupSpec
from canter.envs.teams.team import Team
from canter.envs.wrappers import call_or_read, check_normalizers, layers, no_such_method

Copy = TypeVar("Copy", Env, Team)

Seeds: TypeAlias = Mapping[int, int | None]  # By stream. With None, its generator carries on.


@dataclass(frozen=True)
class EnvInfo:
    """The spaces, masks and shapes of `info` that an environment's first reset shows."""

    codec: Codec
    info_shapes: dict[str, Shape]
    channels: tuple[str, ...]  # The names of its costs, and of its reward's parts.
    warnings: list[str]
    team: tuple[GroupSpec, ...] = ()  # Of a PettingZoo environment. `codec` is then the first group's.

    @property
    def groups(self) -> tuple[GroupSpec, ...]:
        return self.team or (GroupSpec(self.codec),)


class Stepper(ABC):
    """Reads `actions`, steps environments and fills `time_step`. It keeps no clock, seeds or history.

    A new stepper has been reset once with its first seeds, and `time_step` holds the result. Each `steps` below
    is the run's clock, for messages.
    """

    count: int
    env_info: EnvInfo
    time_step: TimeStep
    actions: dict[str, Array]
    episode_infos: dict[int, EpisodeInfo]  # By stream, from its latest episode's end.
    keeps_whole_info = False
    seeds_each_episode = True  # False if only a reset of all streams at once takes a seed.
    needs_replay = True  # Or else `get_state` and `set_state` take the place of replaying actions.

    @abstractmethod
    def reset(self, seeds: Seeds, steps: int) -> None:
        """Start new episodes in all streams."""

    def restart(self, seeds: Seeds, steps: int) -> list[int]:
        """Start new episodes in these streams, and say in which. The others start by themselves at the next step."""
        self.reset(seeds, steps)
        return list(seeds)

    @abstractmethod
    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        """Step all streams and say which ended. With `only`, what becomes of the others does not matter."""

    @abstractmethod
    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Calls a method, or reads an attribute, and gives a result for each copy."""

    def keep_whole_info(self) -> None:
        self.keeps_whole_info = True

    def latest_info(self, index: int) -> EpisodeInfo:
        """The whole info of a stream's latest step, for an episode that is cut short from outside."""
        return EpisodeInfo()

    @property
    def swaps_generators(self) -> bool:
        """Whether a step replaces this process's global generators for a while."""
        return False

    def watch_state(self) -> PersistentState | ScatteredState:
        """Starts to track what changes in the environments, for a checkpoint to save."""
        return PersistentState({})

    def get_state(self) -> dict[str, Any] | None:
        """The environments' whole state, if it can be stored. Only that of a `TensorEnv` can."""
        return None

    def set_state(self, state: Mapping[str, Any] | None) -> str | None:
        """Goes back to what `get_state` gave, or returns the reason why it cannot."""
        raise NotImplementedError

    def move_to(self, device: str) -> None:  # noqa: B027
        """Moves environments in tensors to the device. Any others stay on the host."""

    def keep_at_home(self) -> None:  # noqa: B027
        """Takes back any copies that are lent to workers, and lends none again."""

    def holds(self, env: object) -> bool:
        """Whether this very environment, unwrapped, is among those stepped."""
        return False

    @abstractmethod
    def close(self) -> None: ...


class CopiesStepper(Stepper, Generic[Copy]):
    """Holds the copies whose indices are the keys of `envs`: all of them, or one worker's share."""

    def __init__(self, envs: dict[int, Copy], options: EnvOptions, seeds: Mapping[int, int], *, owned: bool) -> None:
        self.episode_infos = {}
        self.envs: dict[int, Copy] = envs
        self._options = options
        self._owned = owned
        self._starts: dict[int, Any] = {}  # What each first reset gave, until there are arrays to write it into.
        self._generators: dict[int, OwnGenerators] = {i: OwnGenerators(envs[i], options.seed_globals) for i in envs}
        env_infos = {}
        for index in envs:
            with beside_others(f"Environment {index}") if index else contextlib.nullcontext():
                env_infos[index] = self._first_reset(index, seeds[index])
        self.env_info = common_env_info(env_infos)

    @abstractmethod
    def _first_reset(self, index: int, seed: int) -> EnvInfo: ...

    @abstractmethod
    def attach(self, time_step: TimeStep, actions: dict[str, Array]) -> None:
        """Take the arrays that `env_info` calls for, and write the first observations into them."""

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        results = []
        for index, env in self.envs.items():
            if not env.has_wrapper_attr(name):
                raise no_such_method(name, layers(env))
            with self._generators[index]:
                results.append(call_or_read(env.get_wrapper_attr(name), args, kwargs))
        return results

    @property
    def swaps_generators(self) -> bool:
        return any(own.state for own in self._generators.values())

    def watch_state(self) -> PersistentState:
        return PersistentState({str(index): self._layers_of(index) for index in self.envs})

    def _layers_of(self, index: int) -> list[Any]:
        return [*layers(self.envs[index]), self._generators[index]]

    def holds(self, env: object) -> bool:
        return any(own.unwrapped is env for own in self.envs.values())

    def close(self) -> None:
        if self._owned:
            close_all(self.envs)


class PlainStepper(CopiesStepper[Env]):
    """Steps ordinary Gymnasium environments one after another."""

    def _first_reset(self, index: int, seed: int) -> EnvInfo:
        env, options = self.envs[index], self._options
        notices = check_normalizers(env, options)
        where = f"Environment {index}, at its first reset"
        obs, info = self._reset_one(index, seed, where)
        method = mask_method(env, info, options.mask_name)
        masked = has_masks(obs, info, bool(method), options.mask_name)
        codec = Codec.from_spaces(env.observation_space, env.action_space, options, masked)
        method = self._generators[index].around(method) if method and codec.masked else None
        notices += misnamed_mask_notices(env, obs, info) if options.masks and codec.lacks_masks else []
        notices += (notice for field in codec.fields for notice in field.precision_notices(obs))
        first = obs, info

        if self._owned and not all(key in info for key in options.info_keys):
            # Only a step shows their shapes. An instance is never stepped on trial, and must give single numbers.
            writer = StepWriter(codec, index + 1, options, rows=range(index, index + 1))
            writer.write_reset(index, obs, info, method and method())
            mask = writer.time_step.legal(codec, index)
            action = codec.decode(random_parts(codec.spaces, np.random.default_rng(seed), mask), 0)
            try:
                with self._generators[index]:
                    _, _, _, _, info = five_values(env.step(action))
            except Exception as error:
                explain_step(error, f"Environment {index}, at its first step")
                raise
            first = self._reset_one(index, seed, where)
        self._starts[index] = method, tuple(map(snapshot, first))  # The copies may all fill one array.
        shapes = info_shapes({} if info is None else info, options.info_keys)
        return EnvInfo(codec, shapes, Channels.of(options).names, notices)

    def attach(self, time_step: TimeStep, actions: dict[str, Array]) -> None:
        self.time_step, self.actions, self.count = time_step, actions, len(time_step.first)
        rows = range(min(self.envs), max(self.envs) + 1)
        self._writer = StepWriter(self.env_info.codec, self.count, self._options, time_step, rows)
        self._infos: dict[int, Any] = {}
        self._decode = self.env_info.codec.action.decoder(actions)
        self._mask_methods = {index: method for index, (method, _) in self._starts.items()}
        self._streams = [
            (index, self._generators[index].around(env.step), self._mask_methods[index])
            for index, env in self.envs.items()
        ]
        asks = {index: getattr(env.unwrapped, SOFT_TERMINATION, None) for index, env in self.envs.items()}
        self._soft_terminations = [(index, ask) for index, ask in asks.items() if ask]
        for index in self.envs:
            self._put_start(index, *self._starts.pop(index)[1])
        self._writer.check_finite()

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._writer.steps = steps
        for index, seed in seeds.items():
            where = f"Environment {index}, after step {steps}"
            self._put_start(index, *self._reset_one(index, seed, where))
        self._writer.check_finite()

    def _reset_one(self, index: int, seed: int | None, where: str) -> tuple[Any, Any]:
        with self._generators[index].seeded(seed):
            return checked_reset(self.envs[index], seed, where)

    def _put_start(self, index: int, obs: Any, info: Any) -> None:
        method = self._mask_methods[index]
        self._writer.put_reset(index, obs, info, method and method())

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        writer, decode = self._writer, self._decode
        writer.steps = steps
        ended = []
        streams = self._streams if only is None else [stream for stream in self._streams if stream[0] in only]
        for index, step, method in streams:
            try:
                result = step(decode(index))
                obs, reward, terminated, truncated, info = result if len(result) == 5 else five_values(result)
                mask = None if method is None or as_flag(terminated, "terminated") else method()
            except Exception as error:
                explain_step(error, f"Environment {index}, at step {steps}")
                raise
            if writer.put_step(index, obs, reward, terminated, truncated, info, mask):
                ended.append(index)
                self.episode_infos[index] = writer.episode_info(index, info, self.keeps_whole_info)
            elif self.keeps_whole_info:
                self._infos[index] = info
        for index, has_terminated in self._soft_terminations:
            if has_terminated():
                self.time_step.terminated[index], self.time_step.truncated[index] = True, False
        writer.check_finite()
        return ended

    def latest_info(self, index: int) -> EpisodeInfo:
        return EpisodeInfo(whole=as_info(self._infos[index]))

    def state_holders(self, index: int) -> list[Any]:
        """The objects whose attributes are all of a copy's state. Stepping is bound to these very ones."""
        return [*self._layers_of(index), *filter(None, [self._generators[index].state])]


def common_env_info(env_infos: Mapping[int, EnvInfo]) -> EnvInfo:
    """What these environments, which are keyed by index, all show. Raises if they differ."""
    (first_index, first), *others = env_infos.items()
    for index, env_info in others:
        if (env_info.groups, env_info.info_shapes) != (first.groups, first.info_shapes):
            raise EnvError(
                f"Environments {first_index} and {index} differ in their spaces, masks or info_keys. "
                "Make every copy declare the same ones."
            )
    return first


def allocate(env_info: EnvInfo, count: int, zeros: Allocate = np.zeros) -> tuple[TimeStep, dict[str, Array]]:
    """The arrays that results come out of, and those that actions go into."""
    time_steps: list[TimeStep] = []
    actions: dict[str, Array] = {}
    for number, group in enumerate(env_info.groups):
        spaces, streams = group.codec.spaces, count * (len(group.agents) or 1)
        time_step = new_time_step(spaces, streams, env_info.info_shapes, env_info.channels, zeros)
        parts = {part.name: zeros((streams, *part.shape), part.dtype) for part in spaces.parts}
        if not env_info.team:
            return time_step, parts
        time_steps.append(replace(time_step, asked=zeros((streams,), "bool")))
        actions |= in_group(parts, number)
    joint = new_time_step(Spaces(leaves=(), parts=()), count, {}, env_info.channels, zeros)
    return replace(joint, groups=tuple(time_steps)), actions


def in_group(parts: Mapping[str, Array], number: int) -> dict[str, Array]:
    """A group's parts under the names that they have among a whole team's."""
    return {f"{number}/{name}": array for name, array in parts.items()}


def of_group(actions: Mapping[str, Array], number: int) -> dict[str, Array]:
    """The inverse of `in_group`."""
    return {name.partition("/")[2]: array for name, array in actions.items() if name.startswith(f"{number}/")}


def digest(arrays: Iterable[Array]) -> str:
    state = hashlib.blake2b(digest_size=16)
    for array in arrays:
        state.update(array.tobytes())
    return state.hexdigest()


def close_all(envs: dict[int, Any]) -> None:
    """Close and forget each, even if another raises."""
    with contextlib.ExitStack() as stack:
        while envs:
            stack.callback(envs.popitem()[1].close)
