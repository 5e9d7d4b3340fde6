"""Environments in tensors as a `Stepper`, which takes one step at a time and hands it over in arrays."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.core.random import Random
from canter.envs.codec.masks import refuse_mask_name
from canter.envs.codec.spaces import nested
from canter.envs.contract import located
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo, logged_numbers
from canter.envs.stepping.persistent_state import PersistentState
from canter.envs.stepping.stepper import EnvInfo, Seeds, Stepper, allocate
from canter.envs.stepping.writer import StepWriter
from canter.envs.tensors.streams import Seen, TensorStreams
from canter.envs.wrappers import call_or_read, no_such_method


class TensorStepper(Stepper):
    """`training/bursts.py` takes many steps of its `streams` at a time, where nothing has to see each."""

    seeds_each_episode = needs_replay = False

    def __init__(self, streams: TensorStreams, options: EnvOptions, seed: int) -> None:
        refuse_mask_name(
            options.mask_name,
            "a TensorEnv gives its legal actions from mask(state), and a simulator as 'action_mask' in its "
            "observation or info. Put them there, and leave the setting out.",
        )
        self.streams, self.count, self._options, self.episode_infos = streams, streams.count, options, {}
        shapes = {key: tuple(streams.info[key].shape[1:]) for key in options.info_keys}
        self.env_info = EnvInfo(streams.codec, shapes, tuple(streams.channels), [])
        self.time_step, self.actions = allocate(self.env_info, self.count)
        self.random = Random(seed, "environment", streams.device)
        self.reset({0: seed}, 0)

    def move_to(self, device: str) -> None:
        self.streams.move_to(torch.device(device))
        self.random.device = self.streams.device

    def reset(self, seeds: Seeds, steps: int) -> None:
        if (seed := seeds[0]) is not None:
            self.random.reseed(seed, "environment")
        with located(f"The environment, after step {steps}", "reset"):
            self.streams.start(self.random)
        if not self.streams.is_sound:
            raise self.fault(steps, has_stepped=False)
        self.restart(dict.fromkeys(range(self.count)), steps)

    def restart(self, seeds: Seeds, steps: int) -> list[int]:
        """The step has already reset these copies, so this only shows their first observations."""
        rows = list(seeds)
        self._show(self.streams.current, rows)
        self.time_step.mark_first(rows)
        return rows

    def advance(self, steps: int) -> None:
        try:
            self.streams.advance(self.random)
        except Exception:
            with located(f"The environment, at step {steps}", "step"):
                raise

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        streams, time_step = self.streams, self.time_step
        for name, part in self.actions.items():
            streams.actions[name].copy_(torch.from_numpy(part))
        self.advance(steps)
        if not streams.is_sound:
            raise self.fault(steps)
        self._show(streams.arrived, slice(None))
        time_step.first[:], time_step.reward[:] = False, _host(streams.reward)
        time_step.terminated[:], time_step.truncated[:] = _host(streams.terminated), _host(streams.truncated)
        for key, array in time_step.info.items():
            array[:] = _host(streams.info[key])
        for name, amounts in streams.channels.items():
            time_step.channels[name][:] = _host(amounts)
        ended: list[int] = (time_step.terminated | time_step.truncated).nonzero()[0].tolist()
        for index in ended:
            info = self.info_of(index)
            whole = info if self.keeps_whole_info else None
            self.episode_infos[index] = EpisodeInfo(logged_numbers(info, self._options.log_info), whole)
        return ended

    def _show(self, seen: Seen, rows: list[int] | slice) -> None:
        for name, leaf in self.time_step.obs.items():
            leaf[rows] = _host(seen.leaves[name])[rows]
        if self.time_step.mask is not None and seen.mask is not None:
            self.time_step.mask[rows] = _host(seen.mask)[rows]

    def info_of(self, index: int) -> dict[str, Any]:
        return {key: _host(values)[index].copy() for key, values in self.streams.info.items()}

    def latest_info(self, index: int) -> EpisodeInfo:
        return EpisodeInfo(whole=self.info_of(index))

    @property
    def logged_keys(self) -> dict[str, str]:
        """The entry of `info` behind each number that is logged when an episode ends."""
        info = {key: np.zeros(values.shape[1:]) for key, values in self.streams.info.items()}
        return {name: name if name in info else "success" for name in logged_numbers(info, self._options.log_info)}

    def fault(self, steps: int, has_stepped: bool = True) -> EnvError:
        """The error for results that failed the checks in tensors. It is found by repeating them in a `StepWriter`."""
        streams, time_step = self.streams, allocate(self.env_info, self.count)[0]
        options = dataclasses.replace(self._options, reward_weights=tuple(streams.weights.tolist()))
        writer = StepWriter(streams.codec, self.count, options, time_step)
        reward = streams.parts if len(streams.weights) else streams.reward
        writer.steps = steps
        try:
            for row in range(self.count if has_stepped else 0):
                obs, mask = self._row_of(streams.arrived, row)
                terminated, truncated = _host(streams.terminated)[row], _host(streams.truncated)[row]
                writer.put_step(row, obs, _host(reward)[row], terminated, truncated, self.info_of(row), mask)
            writer.check_finite()
            for row in range(self.count):
                obs, mask = self._row_of(streams.current, row)
                writer.put_reset(row, obs, {}, mask)
            writer.check_finite()
        except EnvError as fault:
            return fault
        return EnvError(f"The environment, at step {steps}: a number is too large for float32. Use larger units.")

    def _row_of(self, seen: Seen, row: int) -> tuple[Any, Array | None]:
        leaves = {field.path: _host(seen.leaves[field.leaf.name][row]) for field in self.streams.codec.fields}
        return nested(leaves), None if seen.mask is None else _host(seen.mask[row])

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        env = self.streams.env
        if not hasattr(env, name):
            raise no_such_method(name, [env])
        return [call_or_read(getattr(env, name), args, kwargs)] * self.count

    def watch_state(self) -> PersistentState:
        return PersistentState({} if self.streams.get_state() is None else {"tensors": [self.streams.env]})

    def get_state(self) -> dict[str, Any] | None:
        if (tensors := self.streams.get_state()) is None:
            return None
        return {
            "layout": _layout(tensors),
            "tensors": [_host(tensor.flatten().view(torch.uint8)).copy() for tensor in tensors.values()],
            "time_step": [array.copy() for array in self.time_step.arrays()],
            "random": self.random.state_dict(),
        }

    def set_state(self, state: Mapping[str, Any] | None) -> str | None:
        if (tensors := self.streams.get_state()) is None or state is None:
            return "the simulator keeps its state to itself"
        if state["layout"] != _layout(tensors):
            return "the environment's state has another structure than it had"
        for tensor, saved in zip(tensors.values(), state["tensors"], strict=True):
            tensor.copy_(torch.tensor(saved).view(tensor.dtype).view(tensor.shape))
        for array, saved in zip(self.time_step.arrays(), state["time_step"], strict=True):
            array[...] = saved
        self.random.load_state_dict(state["random"])
        return None

    def close(self) -> None:
        self.streams.close()


def _host(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


def _layout(tensors: Mapping[str, Tensor]) -> list[str]:
    return [f"{path} {tensor.dtype} {tuple(tensor.shape)}" for path, tensor in tensors.items()]
