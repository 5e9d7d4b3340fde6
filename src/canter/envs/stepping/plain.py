"""Stepping ordinary environments one after another, in this process."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.core.arrival import Array, Arrival
from canter.core.errors import EnvError, SettingError, suggestion
from canter.envs.chance import random_parts
from canter.envs.codec import Codec
from canter.envs.contract import checked_reset, explain_step, layers, normaliser_warnings
from canter.envs.families import Env
from canter.envs.masks import mask_method
from canter.envs.observations import MASK_KEY
from canter.envs.options import EnvOptions
from canter.envs.reader import Reader, logged_numbers
from canter.envs.source import EnvSource
from canter.envs.stepping.stepper import Seeds, Stepper, Survey, agreed


class PlainStepper(Stepper):
    """Holds the streams whose indices are the keys of `envs`: all of them, or one worker's share."""

    def __init__(self, envs: dict[int, Env], options: EnvOptions, seeds: Mapping[int, int], *, owned: bool) -> None:
        self.episode_infos = {}
        self._envs = envs
        self._options = options
        self._owned = owned
        self._starts: dict[int, tuple[Any, Any]] = {}
        self._mask_methods: dict[int, Any] = {}
        self.survey = agreed({index: self._survey(index, seeds[index]) for index in envs})

    def _survey(self, index: int, seed: int) -> Survey:
        env, options = self._envs[index], self._options
        where = f"Environment {index}, at its first reset"
        obs, info = self._starts[index] = checked_reset(env, seed, where)
        method = mask_method(env, info)
        codec = Codec.from_spaces(env.observation_space, env.action_space, options, bool(method) or MASK_KEY in info)
        method = self._mask_methods[index] = method if codec.masked else None

        if self._owned and not all(key in info for key in options.info_keys):
            # Only a step shows the shapes of these. An instance is not stepped on trial: its are single numbers.
            reader = Reader(codec, index + 1, options, rows=range(index, index + 1))
            reader.write_reset(index, obs, info, method and method())
            mask = None if reader.arrival.mask is None else reader.arrival.mask[index]
            action = codec.decode(random_parts(codec.spaces, np.random.default_rng(seed), mask), 0)
            try:
                _, _, _, _, info = env.step(action)
            except Exception as error:
                explain_step(error, f"Environment {index}, at its first step")
                raise
            self._starts[index] = checked_reset(env, seed, where)
        info_shapes = {key: np.shape((info or {}).get(key, 0)) for key in options.info_keys}
        return Survey(codec, info_shapes, normaliser_warnings(env))

    def attach(self, arrival: Arrival, actions: dict[str, Array]) -> None:
        """Take the arrays that the survey called for, and write the first observations into them."""
        self.arrival, self.actions, self.count = arrival, actions, len(arrival.first)
        rows = range(min(self._envs), max(self._envs) + 1)
        self._reader = Reader(self.survey.codec, self.count, self._options, arrival, rows)
        self._decode = self.survey.codec.action.decoder(actions)
        self._streams = [(index, env.step, self._mask_methods[index]) for index, env in self._envs.items()]
        games = {index: env.unwrapped for index, env in self._envs.items()}
        self._lives = [(i, game.take_lost_life) for i, game in games.items() if hasattr(game, "take_lost_life")]
        for index in self._envs:
            self._put_start(index, *self._starts.pop(index))
        self._reader.check_finite()

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._reader.steps = steps
        for index, seed in seeds.items():
            where = f"Environment {index}, after step {steps}"
            self._put_start(index, *checked_reset(self._envs[index], seed, where))
        self._reader.check_finite()

    def _put_start(self, index: int, obs: Any, info: Any) -> None:
        method = self._mask_methods[index]
        self._reader.put_reset(index, obs, info, method and method())

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        reader, decode = self._reader, self._decode
        reader.steps = steps
        ended = []
        streams = self._streams if only is None else [stream for stream in self._streams if stream[0] in only]
        for index, step, method in streams:
            try:
                obs, reward, terminated, truncated, info = step(decode(index))
                mask = None if method is None or terminated else method()
            except Exception as error:
                explain_step(error, f"Environment {index}, at step {steps}")
                raise
            if reader.put_step(index, obs, reward, terminated, truncated, info, mask):
                ended.append(index)
                try:
                    self.episode_infos[index] = logged_numbers(info, self._options.log_info)
                except EnvError as fault:
                    raise reader.located(index, fault) from None
        for index, take_lost_life in self._lives:
            if take_lost_life():
                self.arrival.terminated[index], self.arrival.truncated[index] = True, False
        reader.check_finite()
        return ended

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        results = []
        for env in self._envs.values():
            if not env.has_wrapper_attr(name):
                known = [attribute for layer in layers(env) for attribute in dir(layer)]
                raise SettingError(f"The environment has no method {name!r}.{suggestion(name, known)}")
            found = env.get_wrapper_attr(name)
            results.append(found(*args, **kwargs) if callable(found) else found)
        return results

    def holds(self, env: object) -> bool:
        return any(own.unwrapped is env for own in self._envs.values())

    def close(self) -> None:
        if self._owned:
            close_all(self._envs)


def make_plain(source: EnvSource, index: int) -> Env:
    env = source.make(index)
    if isinstance(env, VectorEnv):
        env.close()
        raise SettingError(
            f"{source.name} makes a vector environment, which steps its own copies. "
            "Set env_workers=0, or give a maker of one plain environment."
        )
    return env


def close_all(envs: dict[int, Env]) -> None:
    """Close and forget each, even if another raises."""
    with contextlib.ExitStack() as stack:
        while envs:
            stack.callback(envs.popitem()[1].close)
