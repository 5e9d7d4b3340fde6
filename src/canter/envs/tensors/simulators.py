"""Vector environments that take and return tensors, as those of Isaac Lab, mjlab and ManiSkill do.

All reset within the step that ends an episode, and each has its own way to give that episode's last observation.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from canter.core.errors import EnvError
from canter.core.nests import leaves_of, with_leaves
from canter.core.random import Random
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import MASK_KEY
from canter.envs.contract import InTensors
from canter.envs.options import EnvOptions
from canter.envs.tensors.stepper import TensorStepper
from canter.envs.tensors.streams import TensorStreams, by_copy, where_ended


class Simulator(VectorEnv[Any, Any, Any], InTensors):
    """Any of them as a Gymnasium vector environment, whose `final_obs` and `final_info` cover all copies."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any, inner: Any) -> None:
        """`inner` is `env`, or what that wraps, and has the spaces and the settings."""
        self.env, self.num_envs, self.device = env, inner.num_envs, torch.device(inner.device)
        self.single_observation_space = _as_space(inner.single_observation_space)
        self.single_action_space = _as_space(inner.single_action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._settings = getattr(inner, "cfg", None)
        self._resets_on_request = hasattr(self._settings, "auto_reset")
        # mjlab then returns the last observation, and Isaac Lab keeps it.
        wanted = {"auto_reset": False, "compute_final_obs": True}
        self._wanted = {name: value for name, value in wanted.items() if hasattr(self._settings, name)}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed)
        return obs, self._by_copy(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        sent = {path: torch.as_tensor(each, device=self.device) for path, each in leaves_of(actions).items()}
        obs, reward, terminated, truncated, info = self._step_with_settings(with_leaves(actions, sent))
        last_info = self._by_copy(info.get("final_info", info))
        if not (ended := terminated | truncated).any():
            return obs, reward, terminated, truncated, self._by_copy(info)
        if self._resets_on_request:  # A reset may fill the same buffers again.
            last, reward, terminated, truncated, last_info = _cloned((obs, reward, terminated, truncated, last_info))
            obs, info = self.env.reset(env_ids=ended.nonzero()[:, 0])
            obs = where_ended(ended, obs, last)
        elif (last := info.get("final_obs", info.get("final_observation"))) is None:
            raise EnvError(
                "an episode ended, and the simulator did not give its last observation. It must reset within that step "
                'and put the whole batch in info["final_obs"], as Isaac Lab does from 3.0 on. Of ManiSkill, give '
                "ManiSkillVectorEnv(env)."
            )
        ending = {"final_obs": where_ended(ended, last, obs), "final_info": last_info}
        return obs, reward, terminated, truncated, self._by_copy(info) | ending

    def _step_with_settings(self, actions: Any) -> Any:
        """They are put back at once, since the simulator may be the user's own instance."""
        before = {name: getattr(self._settings, name) for name in self._wanted}
        try:
            for name, value in self._wanted.items():
                setattr(self._settings, name, value)
            return self.env.step(actions)
        finally:
            for name, value in before.items():
                setattr(self._settings, name, value)

    def _by_copy(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key: x for key, x in by_copy(info, self.num_envs).items() if not key.startswith(("_", "final_"))}

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def stepper_for(self, count: int, options: EnvOptions, seed: int, owned: bool) -> TensorStepper:
        """`count` is ignored, since the simulator has its own."""
        return TensorStepper(_SimulatedStreams(self, options, owned), options, seed)


class _SimulatedStreams(TensorStreams):
    def __init__(self, simulator: Simulator, options: EnvOptions, owned: bool) -> None:
        (obs, info), space = simulator.reset(seed=0), simulator.single_observation_space
        if isinstance(space, spaces.Dict) and "critic" in space.spaces and {"policy", "actor"} & space.spaces.keys():
            options = dataclasses.replace(options, critic_only=options.critic_only or ("critic",))
        codec = Codec.from_spaces(space, simulator.single_action_space, options, MASK_KEY in info)
        super().__init__(codec, simulator.num_envs, obs)
        # Some entries come only with a step, and are then taken to be one number.
        asked = {key: self._zeros(torch.float32) for key in (*options.info_keys, *options.log_info, *options.limits)}
        self.expect_info(
            asked | {key: x for key, x in info.items() if key in (*asked, "is_success", "success")}, options
        )
        super().move_to(simulator.device)
        self.env, self._simulator, self._owned = simulator.env, simulator, owned

    def start(self, random: Random) -> None:
        obs, info = self._simulator.reset(seed=int(2**24 * random.on_host("uniform", (1,))))
        self.is_sound.copy_(self._put_seen(self.current, obs, info.get(MASK_KEY)))

    def advance(self, random: Random) -> None:
        with torch.no_grad():
            obs, reward, terminated, truncated, info = self._simulator.step(self._members(self._action))
            last_info = info.get("final_info", info)
            self._put_step(reward, terminated, truncated, last_info)
            arrived = self._put_seen(self.arrived, info.get("final_obs", obs), last_info.get(MASK_KEY), terminated)
            self._check_step(arrived, self._put_seen(self.current, obs, info.get(MASK_KEY)))

    def move_to(self, device: torch.device) -> None:
        """It stays where the simulator is."""

    def close(self) -> None:
        if self._owned:
            self._simulator.close()


def _cloned(value: Any) -> Any:
    return with_leaves(value, {path: tensor.clone() for path, tensor in leaves_of(value, Tensor).items()})


def _as_space(space: Any) -> Space[Any]:
    """mjlab has a Dict and a Box of its own."""
    if isinstance(space, Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _as_space(member) for key, member in space.spaces.items()})
    low, high = (np.broadcast_to(np.asarray(bound, space.dtype), space.shape) for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=np.dtype(space.dtype).type)
