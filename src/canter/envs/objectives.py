"""Wrappers that change what a task asks for, or how its episodes are scored.

Each also takes an id, so that a study file can name it as `env` or `eval_env`, with `env = "..."` among its keywords.
"""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.core.errors import SettingError
from canter.envs.codec.masks import find_mask, mask_method
from canter.envs.codec.observations import MASK_KEY, has_mask_key
from canter.envs.contract import Env, Step, as_numbers, as_reward, five_values
from canter.envs.factory import EnvFactory
from canter.envs.random_actions import RandomPolicy


class _Timed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Counts an episode's steps in `time`. A subclass changes each reward, a number or a vector, in `reward`."""

    def __init__(self, env: Env | str) -> None:
        made = EnvFactory(env).make() if isinstance(env, str) else env
        if not isinstance(made, gymnasium.Env):
            raise SettingError(f"{type(self).__name__} wraps one plain Gymnasium environment, not {made!r:.80}.")
        super().__init__(made)
        self.time = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.time = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        parts = as_numbers(reward, "the reward")
        reward = self.reward(parts.astype(float) if parts.size > 1 else as_reward(reward), terminated or truncated)
        self.time += 1
        return obs, reward, terminated, truncated, info

    def reward(self, reward: Any, ended: bool) -> Any:
        return reward


def _discount(gamma: float) -> float:
    if not 0 < gamma < 1:
        raise SettingError(f"gamma={gamma!r} is not a discount: it must be above 0 and below 1.")
    return gamma


class Discounted(_Timed):
    """An episode's return is the discounted one. For scoring only: an agent cannot learn from these rewards."""

    def __init__(self, env: Env | str, gamma: float = 0.99, *, flipped: bool = False) -> None:
        self.gamma = _discount(gamma)
        super().__init__(Flipped(env, gamma) if flipped else env)

    def reward(self, reward: Any, ended: bool) -> Any:
        return self.gamma**self.time * reward


class MeanValue(Discounted):
    """An episode's return is the mean, over its states, of the discounted return from each. For scoring only."""

    def reward(self, reward: Any, ended: bool) -> Any:
        counted = reward * (1 - self.gamma ** (self.time + 1)) / (1 - self.gamma)  # In the return of each state so far.
        self._total: Any = counted + (self._total if self.time else 0)
        return self._total / (self.time + 1) if ended else 0.0 * abs(reward)


class Excursions(Discounted):
    """The policy takes over after up to `longest` random steps, which may span episodes. Its return is discounted."""

    def __init__(self, env: Env | str, gamma: float = 0.99, longest: int = 999) -> None:
        if longest < 0:
            raise SettingError(f"longest={longest!r} is not a number of steps: it must be 0 or more.")
        super().__init__(env, gamma)
        self.longest = longest

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        policy = RandomPolicy(self.action_space, int(self.np_random.integers(2**32)))
        method = mask_method(self.env, info)
        for _ in range(self.np_random.integers(self.longest + 1)):
            action = policy(obs, mask=find_mask(obs, info, method))
            obs, _, terminated, truncated, info = five_values(self.env.step(action))
            if terminated or truncated:
                obs, info = self.env.reset()
        return obs, info


class Flipped(_Timed):
    """Rewards change sign from the step at which gamma^t falls to 0.05: a trap for an actor that does not discount."""

    def __init__(self, env: Env | str, gamma: float = 0.99) -> None:
        self.flips_at = math.floor(math.log(0.05, _discount(gamma)))
        super().__init__(env)

    def reward(self, reward: Any, ended: bool) -> Any:
        return reward if self.time < self.flips_at else -reward


class FiniteHorizon(_Timed):
    """The time limit is part of the task: `time` shows the share that is used, and reaching it terminates."""

    def __init__(self, env: Env | str, steps: int | None = None) -> None:
        if steps is not None and steps < 1:
            raise SettingError(f"steps={steps!r} is not a time limit: it must be 1 or more.")
        super().__init__(env)
        limit = steps or (self.env.spec and self.env.spec.max_episode_steps)
        if not limit:
            raise SettingError("FiniteHorizon needs a time limit, and this environment declares none. Give it `steps`.")
        self.steps = limit
        inner: Any = self.env.observation_space
        self._kept_keys = [MASK_KEY] if has_mask_key(inner) else []  # A mask is found only at the top level.
        kept = {key: inner[key] for key in self._kept_keys}
        self.observation_space = spaces.Dict({"obs": inner, "time": spaces.Box(0, 1, (1,), np.float32), **kept})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return self._with_time(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = super().step(action)
        is_over = self.time >= self.steps
        return self._with_time(obs), reward, terminated or is_over, truncated and not is_over, info

    def _with_time(self, obs: Any) -> dict[str, Any]:
        kept = {key: obs[key] for key in self._kept_keys}
        return {"obs": obs, "time": np.full(1, self.time / self.steps, np.float32), **kept}


class NoisyActions(_Timed):
    """Gaussian noise on every action, in the action's own units. It gives a deterministic task some risk."""

    def __init__(self, env: Env | str, std: float = 0.1) -> None:
        if not 0 <= std < math.inf:
            raise SettingError(f"std={std!r} is not a deviation: it must be finite, and 0 or more.")
        super().__init__(env)
        if not isinstance(self.env.action_space, spaces.Box):
            raise SettingError(f"NoisyActions adds noise to numbers, so it needs a Box, not {self.env.action_space}.")
        self.std, self._box = std, self.env.action_space

    def step(self, action: Any) -> Step:
        noisy = action + self.np_random.normal(0, self.std, self._box.shape)
        return super().step(np.clip(noisy, self._box.low, self._box.high).astype(self._box.dtype))
