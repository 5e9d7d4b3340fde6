"""Playing whole episodes with any callable as the policy."""

import functools
import operator
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.core.errors import EnvError, SettingError, warn
from canter.core.seeds import derive_seed
from canter.envs.chance import RandomPolicy
from canter.envs.contract import checked_reset, explain_step
from canter.envs.families import Env
from canter.envs.masks import find_mask, mask_method
from canter.envs.observations import as_finite_float32, as_numbers, select_leaves
from canter.envs.options import EnvOptions
from canter.envs.reader import as_flag, as_reward, logged_numbers
from canter.envs.slots import FirstSlot
from canter.envs.source import AnyEnv, parameters
from canter.envs.trees import name_paths, walk

MAX_EPISODE_STEPS = 100_000


@dataclass(frozen=True)
class Episode:
    return_: float
    length: int
    success: float | None  # The last step's info["is_success"], if it has one.
    capped: bool  # It was stopped before it had ended.


class Played(NamedTuple):
    """One step, as the environment returned it."""

    episode: int
    step: int  # From 1 in each episode.
    action: Any
    next_obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


def random_policy(env: AnyEnv, seed: int) -> RandomPolicy:
    """A policy that draws legal actions from a generator of its own."""
    return RandomPolicy(env.single_action_space if isinstance(env, VectorEnv) else env.action_space, seed)


def play(
    env: AnyEnv,
    policy: Callable[..., Any],
    *,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    stop_when_capped: bool = False,
    on_step: Callable[[Played], object] | None = None,
    options: EnvOptions | None = None,
) -> list[Episode]:
    """Episode k is seeded from (seed, k), so all policies meet the same ones. Of a vector, slot 0 plays.

    Warns if an episode is capped at `max_steps`, or if all are identical. Of `options`, `masks` and `drop_keys` apply.
    """
    limit = MAX_EPISODE_STEPS if max_steps is None else max_steps
    if episodes < 1 or limit < 1:
        raise SettingError(f"episodes={episodes} and max_steps={limit}: both must be at least 1.")
    player = _Player(FirstSlot(env) if isinstance(env, VectorEnv) else env, policy, options or EnvOptions(), on_step)
    played: list[tuple[Episode, int]] = []
    for number in range(episodes):
        played.append(player.play(number, derive_seed(seed, "evaluation", number), limit))
        if stop_when_capped and played[-1][0].capped:
            break
    results = [episode for episode, _ in played]
    if any(episode.capped for episode in results):
        warn(
            f"An episode had not ended after {limit:,} steps, so it was capped there and its return is partial. "
            + "No further ones were played. " * (len(played) < episodes)
            + "If it never ends, give the environment a time limit, as with gymnasium.wrappers.TimeLimit."
        )
    if len(played) > 1 and len(set(played)) == 1:
        warn(
            f"All {len(played)} episodes were identical, step for step, so their spread says nothing. "
            "If the environment should vary, draw its randomness from self.np_random after super().reset(seed=seed)."
        )
    return results


class _Player:
    def __init__(
        self, env: Env, policy: Callable[..., Any], options: EnvOptions, on_step: Callable[[Played], object] | None
    ) -> None:
        self._env = env
        self._policy = policy
        self._on_step = on_step
        self._takes_masks = options.masks and "mask" in parameters(policy) and getattr(policy, "masked", True)
        # The policy may be one that reads text or graphs, so no codec is made: only the arrays are looked at.
        names = name_paths(env.observation_space, "obs")
        dropped = select_leaves("drop_keys", options.drop_keys, names.values())
        self._arrays = [
            (path, f"observation {names[path]!r}" if path else "the observation")
            for path, end in walk(env.observation_space)
            if isinstance(end, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
            and names[path] not in dropped
        ]

    def play(self, number: int, seed: int, limit: int) -> tuple[Episode, int]:
        """The episode, and a checksum of all that was observed in it."""
        env, policy = self._env, self._policy
        where = f"Evaluation episode {number}, at step"
        obs, info = checked_reset(env, seed, f"{where} 0")
        method = mask_method(env, info)
        if hasattr(policy, "reset"):
            policy.reset()
        try:
            checksum = self._check(obs, 0)
        except EnvError as fault:
            raise EnvError(f"{where} 0: {fault}") from None

        return_ = 0.0
        for step in range(1, limit + 1):
            mask = find_mask(obs, info, method) if self._takes_masks else None
            action = policy(obs) if mask is None else policy(obs, mask=mask)
            try:
                obs, reward, terminated, truncated, info = env.step(action)
            except Exception as error:
                explain_step(error, f"{where} {step}")
                raise
            try:
                checksum = self._check(obs, checksum)
                reward = as_reward(reward)
                terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
            except EnvError as fault:
                raise EnvError(f"{where} {step}: {fault}") from None
            return_ += reward
            if self._on_step:
                self._on_step(Played(number, step, action, obs, reward, terminated, truncated and not terminated, info))
            if terminated or truncated:
                break
        success = logged_numbers(info, ()).get("is_success")
        return Episode(return_, step, success, capped=not (terminated or truncated)), checksum

    def _check(self, obs: Any, checksum: int) -> int:
        for path, label in self._arrays:
            try:
                array = as_numbers(functools.reduce(operator.getitem, path, obs), label)
            except (LookupError, TypeError):
                raise EnvError(f"{label} is missing. Return every key of the observation space, every time.") from None
            if array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes():
                as_finite_float32(array, label)  # Raises, and says where.
            checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum
