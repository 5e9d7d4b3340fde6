"""Plays a vector environment as a plain one, for evaluating, recording and collecting."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from canter.envs.codec.legal import LegalActions, pointer_of
from canter.envs.codec.masks import MASK_METHOD, find_mask
from canter.envs.codec.observations import MASK_KEY
from canter.envs.contract import as_numbers, five_values
from canter.envs.options import EnvOptions
from canter.envs.random_actions import RandomPolicy
from canter.envs.stepping.generators import seed_subprocesses
from canter.envs.stepping.slots import (
    PartialReset,
    autoreset_mode,
    by_position,
    call_vector,
    owner_of,
    slot,
    slot_info,
    stack,
)


class FirstSlot(gymnasium.Env[Any, Any]):
    """Slot 0 of a vector environment as a plain one. The other slots must step too, and do so at random."""

    def __init__(self, vector: VectorEnv, policy: Any = None, options: EnvOptions | None = None) -> None:
        """The policy of slot 0, and the options, say where the legal actions are found."""
        options = options or EnvOptions()
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._vector = vector
        self._mode = autoreset_mode(vector)
        self._mask_name = name = options.mask_name
        self._mask_owner = owner_of(vector, name or MASK_METHOD)
        pointer = pointer_of(policy, self.observation_space, self.action_space, options)
        self._legal = LegalActions(self.action_space, name, pointer)
        self._others = range(1, vector.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._random = RandomPolicy(self.action_space, seed or 0)
        if seed is not None and isinstance(self._vector.unwrapped, AsyncVectorEnv):
            seed_subprocesses(self._vector, [seed + index for index in range(self._vector.num_envs)])
        self._latest = self._slots(*self._vector.reset(seed=seed, options=options))
        return self._latest[0]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = stack(self.action_space, [action, *(self._at_random(*self._latest[index]) for index in self._others)])
        batch, rewards, terminated, truncated, infos = five_values(self._vector.step(actions))
        self._latest = self._slots(batch, infos)
        obs, info = self._latest[0]
        terminated, truncated = as_numbers(terminated, "terminated"), as_numbers(truncated, "truncated")
        ended = np.logical_or(terminated, truncated)
        if self._mode is AutoresetMode.SAME_STEP:
            if ended[0]:
                obs, info = info["final_obs"], info.get("final_info", info)
        elif ended.any() and not ended[0]:
            restarted: list[Any] = [(None, {})] * len(ended)  # A slot that resets ignores its action.
            if self._mode is AutoresetMode.DISABLED:
                restarted = self._slots(*self._vector.reset(options=PartialReset(ended)))
            for index in np.flatnonzero(ended):
                self._latest[index] = restarted[index]
        return obs, by_position(rewards)[0], terminated[0], truncated[0], info

    def _at_random(self, obs: Any, info: dict[str, Any]) -> Any:
        return self._random(None, self._legal(obs, find_mask(obs, info, None, self._mask_name)))

    def _slots(self, batch: Any, infos: Any) -> list[tuple[Any, dict[str, Any]]]:
        space, name = self.observation_space, self._mask_name
        slots = [(slot(batch, index, space), slot_info(infos, index)) for index in range(self._vector.num_envs)]
        if self._mask_owner is not None:
            for (_, info), mask in zip(slots, call_vector(self._mask_owner, name or MASK_METHOD), strict=True):
                info.setdefault(name or MASK_KEY, mask)
        return slots
