"""Steps the copies of a `TensorEnv`, with their resets and their time limit, in one tensor-only method."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from canter.core.errors import EnvError
from canter.core.marks import tensor_only
from canter.core.nests import leaves_of, with_leaves
from canter.core.random import Random
from canter.envs.codec.codec import Codec
from canter.envs.contract import located
from canter.envs.options import EnvOptions
from canter.envs.random_actions import random_parts
from canter.envs.tensors.streams import TensorStreams, where_ended
from canter.state.outline import Outline

if TYPE_CHECKING:
    from canter.envs.tensors.env import TensorEnv


class TensorCopies(TensorStreams):
    """The streams of a `TensorEnv`, whose state it holds."""

    def __init__(self, env: "TensorEnv", count: int, options: EnvOptions, restarts: bool = True) -> None:
        """It tries one step, which shows the shapes of `info`. Without `restarts`, only `start` begins episodes."""
        limit, random = env.max_episode_steps, Random(0)
        if limit is not None and not (isinstance(limit, Integral) and limit > 0):
            raise EnvError(f"max_episode_steps is {limit!r}. Give a whole number of steps, or None for no limit.")
        with located("The environment, at its first reset", "reset"), torch.random.fork_rng(devices=[]):
            state = _own_copy(env.reset(count, random), count)
            obs, mask = env.observe(state), env.mask(state)
            codec = Codec.from_spaces(env.observation_space, env.action_space, options, mask is not None)
            super().__init__(codec, count, obs)
            self._put_seen(self.current, obs, mask)
        self.env, self.state = env, state
        with located("The environment, at its first step", "step"), torch.random.fork_rng(devices=[]):
            self._choose_any_actions()
            _, reward, terminated, info = self._step(random)
            if not restarts and getattr(reward, "ndim", 0) == 2 and reward.shape[1] > 1:  # Its player weighs them.
                options = dataclasses.replace(options, reward_weights=(1.0,) * reward.shape[1])
            self.expect_info(info if isinstance(info, Mapping) else {}, options)
            self._put_step(reward, terminated, self.truncated, info)
        self._restarts, self._elapsed = restarts, self._zeros(torch.int64)

    def _choose_any_actions(self) -> None:
        generator, masks = np.random.default_rng(0), self.current.mask
        for row, mask in [(slice(None), None)] if masks is None else enumerate(masks.numpy()):
            legal = mask if mask is None or mask.any() else None  # An empty mask is reported later, with its place.
            for name, part in random_parts(self.codec.spaces, generator, legal).items():
                self.actions[name][row] = torch.from_numpy(part)[0]

    def _on_device(self) -> AbstractContextManager[Any]:
        """So that the environment's `torch.zeros` needs no `device`."""
        return nullcontext() if self.reward.is_cpu else self.reward.device

    def start(self, random: Random) -> None:
        with self._on_device():
            self._keep(self._checked(self.env.reset(self.count, random), "reset"))
            self._elapsed.zero_()
            self.is_sound.copy_(self._put_seen(self.current, self.env.observe(self.state), self.env.mask(self.state)))

    @tensor_only
    def advance(self, random: Random) -> None:
        env, limit = self.env, self.env.max_episode_steps
        with torch.no_grad(), self._on_device():
            state, reward, terminated, info = self._step(random)
            elapsed = self._elapsed + 1
            self._put_step(reward, terminated, elapsed >= (int(limit) if limit else torch.inf), info)
            seen = env.observe(state), env.mask(state)
            sound = [self._put_seen(self.arrived, *seen, self.terminated)]
            if self._restarts:  # Compiled code cannot branch, so all copies are reset, and most of that is dropped.
                ended = self.terminated | self.truncated
                fresh = self._checked(env.reset(self.count, random), "reset")
                state, elapsed = where_ended(ended, fresh, state), elapsed * ~ended
                seen = where_ended(ended, (env.observe(fresh), env.mask(fresh)), seen)
                sound.append(self._put_seen(self.current, *seen))
            self._keep(state)
            self._elapsed.copy_(elapsed)
            self._check_step(*sound)

    def _step(self, random: Random) -> tuple[Any, ...]:
        result = self.env.step(_own_copy(self.state, self.count), self._members(self._action), random)
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            count = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
            raise EnvError(
                f"step() returned {count}. Return (state, reward, terminated), and optionally a dict of info. "
                "For a time limit, set max_episode_steps."
            )
        return self._checked(result[0], "step"), *result[1:3], result[3] if result[3:] else {}

    def _checked(self, state: Any, method: str) -> Any:
        expected, found = (_layout(each) for each in (self.state, state))
        for path in expected | found:
            if expected.get(path) != found.get(path):
                raise EnvError(
                    f"{method}() changed the structure of the state: state{path} is {found.get(path, 'missing')}, and "
                    f"was {expected.get(path, 'missing')} at the first reset. Keep the same keys, shapes and dtypes."
                )
        return state

    def _keep(self, state: Any) -> None:
        new = leaves_of(state)
        for path, tensor in leaves_of(self.state).items():
            tensor.copy_(new[path])

    def get_state(self) -> dict[str, Tensor]:
        return leaves_of(self.state, path="state") | {"elapsed": self._elapsed}

    def move_to(self, device: torch.device) -> None:
        if device != self.device:  # With a copy of the environment: the user's may also be evaluated on, on the CPU.
            super().move_to(device)
            tensors = Outline(vars(self.env)).of_kind("tensor").values()
            self.env = copy.deepcopy(self.env, {id(each): each.to(device) for each in tensors})


def _layout(state: Any) -> dict[str, str]:
    return {
        path: f"{leaf.dtype} of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
        for path, leaf in leaves_of(state).items()
    }


def _own_copy(state: Any, count: int) -> Any:
    leaves = leaves_of(state)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (count,):
            raise EnvError(
                f"state{path} is {_layout(state)[path]}, but a state holds only tensors with a row for each of the "
                f"{count} copies. Keep what all share, and what never changes, in the environment's attributes."
            )
    return with_leaves(
        state, {path: leaf.detach().clone(memory_format=torch.contiguous_format) for path, leaf in leaves.items()}
    )
