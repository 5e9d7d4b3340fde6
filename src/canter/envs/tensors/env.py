"""`TensorEnv`, and one copy of it as an ordinary Gymnasium environment."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from torch import Tensor

from canter.accel.cpu.accelerator import QuietAccelerator
from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.core.marks import active_engine
from canter.core.random import Random
from canter.core.seeds import derive_seed
from canter.envs.codec.observations import MASK_KEY
from canter.envs.codec.spaces import name_paths, walk
from canter.envs.contract import InTensors
from canter.envs.options import EnvOptions
from canter.envs.tensors.copies import TensorCopies
from canter.envs.tensors.stepper import TensorStepper


class TensorEnv:
    """An environment that steps all its copies at once, in tensor-only code, so that it compiles with the agent.

    The spaces are those of one copy, and every tensor has a row for each. All that changes is in the state, which is a
    tensor or any nesting of them. Canter does the resets and the time limit, and saves the state.
    """

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    max_episode_steps: int | None = None
    render_fps: float = 30

    def reset(self, count: int, random: Random) -> Any:
        """The first state of `count` copies."""
        raise EnvError(f"{type(self).__name__} must define reset(count, random), which returns a state.")

    def step(self, state: Any, action: Any, random: Random) -> tuple[Any, ...]:
        """The next state, the reward, whether the task has ended, and optionally a dict of info.

        The actions are members of the space, in its units. A reward or a flag that all share may be a plain value.
        """
        raise EnvError(f"{type(self).__name__} must define step(state, action, random).")

    def observe(self, state: Any) -> Any:
        """What the agent sees: by default, the state."""
        return state

    def mask(self, state: Any) -> Tensor | None:
        """Which actions are legal, with a flag for each value of each choice. By default, all are."""
        return None

    def render(self, state: Any) -> Any:
        """For videos: an RGB array of a state that has one row. It need not be tensor-only."""
        return None

    def as_gymnasium(self, render_mode: str | None = None) -> gymnasium.Env[Any, Any]:
        """One ordinary copy, for any other library."""
        return OneCopy(self, render_mode)


class OneCopy(gymnasium.Env[Any, Any], InTensors):
    """One copy of a `TensorEnv` behind Gymnasium's interface."""

    def __init__(self, env: TensorEnv, render_mode: str | None) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise EnvError(f"{type(env).__name__} has no {name}: set it to one of gymnasium.spaces, for one copy.")
        self.tensor_env, self.render_mode, self.max_episode_steps = env, render_mode, env.max_episode_steps
        self.observation_space, self.action_space = env.observation_space, env.action_space
        can_render = type(env).render is not TensorEnv.render
        self.metadata = {"render_modes": ["rgb_array"] * can_render, "render_fps": env.render_fps}
        for name in ("compute_reward", "compute_terminated"):  # Of a task with goals.
            if hasattr(env, name):
                setattr(self, name, functools.partial(_on_arrays, getattr(env, name)))
        self._stepper: TensorStepper | None = None  # A run takes `tensor_env`, and needs none.
        self._steps, self._accelerator = 0, QuietAccelerator()
        self.played_by: Any = None  # For `evaluation/tensor_episodes.py`.

    def stepper_for(self, count: int, options: EnvOptions, seed: int, owned: bool) -> TensorStepper:
        """Steps `count` copies of the tensor environment, in the place of as many like this one."""
        return TensorStepper(TensorCopies(self.tensor_env, count, options), options, seed)

    @property
    def stepper(self) -> TensorStepper:
        if self._stepper is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step() or render().")
        return self._stepper

    def engine(self) -> AbstractContextManager[Any]:
        """Outside a run its steps are compiled, since eager ones are ten times slower. In one, the run decides."""
        return self._accelerator if active_engine.get(self) is self else nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code stays behind."""
        return vars(self) | {"_accelerator": QuietAccelerator(), "played_by": None}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        own_seed = derive_seed(int(self.np_random.integers(2**62)) if seed is None else seed)
        if self._stepper is None:
            exact = EnvOptions(float64_keys=_float64_keys(self))
            self._stepper = TensorStepper(TensorCopies(self.tensor_env, 1, exact, restarts=False), exact, own_seed)
        else:
            self._stepper.reset({0: own_seed}, 0)
        self._steps = 0
        return self._seen({})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        stepper, self._steps = self.stepper, self._steps + 1
        for name, part in stepper.env_info.codec.encode_action(_within(self.action_space, action), None).items():
            stepper.actions[name][0] = part
        with self.engine():
            stepper.step(self._steps)
        obs, info = self._seen(stepper.info_of(0))
        arrived = stepper.time_step
        reward = np.concatenate(list(arrived.channels.values())) if arrived.channels else arrived.reward.item()
        return obs, reward, arrived.terminated.item(), arrived.truncated.item(), info

    def render(self) -> Any:
        return self.tensor_env.render(cast(TensorCopies, self.stepper.streams).state)

    def _seen(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        codec, time_step = self.stepper.env_info.codec, self.stepper.time_step
        mask = None if time_step.mask is None else time_step.mask[0]
        if mask is not None and not codec.observes_mask:
            info[MASK_KEY] = mask.astype("int8")
        return codec.observation(time_step.obs, 0, mask), info


def _on_arrays(method: Callable[..., Tensor], achieved: Array, desired: Array, info: Any) -> Array:
    """Gymnasium's convention is one pair of goals with its info, or a batch of pairs with an array of infos."""
    if isinstance(info, Mapping):
        return np.asarray(_on_arrays(method, np.asarray(achieved)[None], np.asarray(desired)[None], [info])[0])
    columns = {key: torch.tensor(np.array([each[key] for each in info])) for key in info[0]}
    return method(torch.tensor(achieved), torch.tensor(desired), columns).numpy(force=True)


def _float64_keys(env: gymnasium.Env[Any, Any]) -> tuple[str, ...]:
    names = name_paths(env.observation_space, "obs")
    return tuple(names[path] for path, end in walk(env.observation_space) if end.dtype == "float64")


def _within(space: gymnasium.Space[Any], action: Any) -> Any:
    """Other libraries' policies leave it to the environment to clip."""
    return np.clip(action, space.low, space.high) if isinstance(space, gymnasium.spaces.Box) else action
