"""Steps Gymnasium's vector environments, in any autoreset mode, as streams of true transitions."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.envs.channels import Channels
from canter.envs.codec.actions import ActionField
from canter.envs.codec.codec import Codec
from canter.envs.codec.masks import MASK_METHOD, has_masks, mask_method, misnamed_mask_notices
from canter.envs.codec.observations import MASK_KEY, has_mask_key
from canter.envs.contract import Env, checked_reset, explain_step, five_values
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo, snapshot
from canter.envs.stepping.generators import OwnGenerators, may_draw, seed_subprocesses
from canter.envs.stepping.persistent_state import PersistentState, ScatteredState
from canter.envs.stepping.slots import (
    OF_COPIES,
    PartialReset,
    autoreset_mode,
    by_position,
    call_vector,
    owner_of,
    slot,
    slot_info,
    stack,
)
from canter.envs.stepping.stepper import EnvInfo, Seeds, Stepper, allocate
from canter.envs.stepping.writer import StepWriter, info_shapes
from canter.envs.wrappers import check_normalizers, in_each_slot, layers, no_such_method

_in_this_subprocess: list[PersistentState] = []


class VectorStepper(Stepper):
    """If the environment can reset chosen slots, Canter resets and seeds each episode itself, as for plain copies.

    Any other is seeded once, so a resume has to replay its whole run.
    """

    def __init__(self, env: VectorEnv, options: EnvOptions, seeds: Seeds, *, owned: bool) -> None:
        self.count = env.num_envs
        self.episode_infos = {}
        self._env, self._space = env, env.single_observation_space
        self._owned = owned
        self._mode = autoreset_mode(env)
        self.seeds_each_episode = _resets_chosen_slots(env, self._mode)
        self._upcoming: dict[int, tuple[Any, Any, Any]] = {}  # First observations that came with a last step.
        self._idle: Collection[int] = ()  # Slots whose next step is only a reset.

        notices = check_normalizers(env, options)
        self._inside = VectorCopies(env, options.seed_globals)
        self._step = self._inside.generators.around(env.step)
        obs, infos = self._reset_all(seeds, "The vector environment, at its first reset")
        info = slot_info(infos, 0)
        space, name = env.single_observation_space, options.mask_name
        in_results = name in info if name else MASK_KEY in info or has_mask_key(space)
        self._mask_method = name or MASK_METHOD
        owner = None if in_results else owner_of(env, self._mask_method)
        has_method = owner is not None
        codec = Codec.from_spaces(space, env.single_action_space, options, has_masks(obs, info, has_method, name))
        self._mask_owner = owner if codec.masked else None
        notices += misnamed_mask_notices(env, obs, info) if options.masks and codec.lacks_masks else []
        self.env_info = EnvInfo(codec, info_shapes(info, options.info_keys), Channels.of(options).names, notices)
        if self._mode is AutoresetMode.SAME_STEP:
            self._inside.keep_endings(self._mask_owner is not None, name)
        self.time_step, self.actions = allocate(self.env_info, self.count)
        self._writer = StepWriter(codec, self.count, options, self.time_step)
        self._decode = codec.action.decoder(self.actions)
        self._put_starts(seeds, obs, infos)

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._writer.steps, self._idle = steps, ()
        self._put_starts(seeds, *self._reset_all(seeds, f"The vector environment, after step {steps}"))

    def restart(self, seeds: Seeds, steps: int) -> list[int]:
        self._writer.steps = steps
        if self.seeds_each_episode or self._mode is AutoresetMode.DISABLED:
            chosen = np.isin(np.arange(self.count), list(seeds))
            seed = [seeds.get(index) for index in range(self.count)] if self.seeds_each_episode else None
            where = f"Environments {list(seeds)}, after step {steps}"
            with self._inside.seeded(seeds if self.seeds_each_episode else {}):
                started = checked_reset(self._env, seed, where, options=PartialReset(chosen))
            self._put_starts(seeds, *started)
        elif self._mode is AutoresetMode.SAME_STEP:
            for index in seeds:
                self._writer.put_reset(index, *self._upcoming.pop(index))
            self._writer.check_finite()
        else:
            self._idle = set(seeds)
            return []
        return list(seeds)

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        writer = self._writer
        writer.steps = steps
        if only is not None:
            self._make_legal([index for index in range(self.count) if index not in only])
        actions = self._batch_of_actions()
        try:
            batch, rewards, terminated, truncated, infos = five_values(self._step(actions))
        except Exception as error:
            explain_step(error, f"The vector environment, at step {steps}")
            raise
        self._infos, masks = infos, self._masks()
        ended = []
        one_by_one: Collection[int] = range(self.count)
        if writer.put_steps(batch, rewards, terminated, truncated, infos):
            one_by_one = sorted({*self._idle, *(terminated | truncated).nonzero()[0].tolist()})
        else:
            rewards, terminated, truncated = map(by_position, (rewards, terminated, truncated))
        for index in one_by_one:
            obs, info, mask = slot(batch, index, self._space), slot_info(infos, index), masks[index]
            if index in self._idle:
                writer.put_reset(index, obs, info, mask)
                continue
            if self._mode is AutoresetMode.SAME_STEP and (terminated[index] or truncated[index]):
                self._upcoming[index] = obs, info, mask
                obs, info = info["final_obs"], info.get("final_info", info)
                mask = None  # By now the method gives the next episode's, so the last one has to be in the info.
            if writer.put_step(index, obs, rewards[index], terminated[index], truncated[index], info, mask):
                ended.append(index)
                self.episode_infos[index] = writer.episode_info(index, info, self.keeps_whole_info)
        self._idle = ()
        writer.check_finite()
        return ended

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        if (owner := owner_of(self._env, name)) is None:
            raise no_such_method(name, layers(self._env))
        with self._inside.generators:
            result = call_vector(owner, name, *args, **kwargs)
        return list(result) if isinstance(owner, OF_COPIES) else [result] * self.count

    def latest_info(self, index: int) -> EpisodeInfo:
        return EpisodeInfo(whole=slot_info(self._infos, index))

    def holds(self, env: object) -> bool:
        inner = self._env.unwrapped
        return inner is env or (isinstance(inner, SyncVectorEnv) and any(own.unwrapped is env for own in inner.envs))

    @property
    def swaps_generators(self) -> bool:
        return self._inside.generators.state is not None

    def watch_state(self) -> ScatteredState:
        return self._inside.watch_state()

    def close(self) -> None:
        self._inside.release()
        if self._owned:
            self._env.close()

    def _reset_all(self, seeds: Seeds, where: str) -> tuple[Any, Any]:
        takes_a_list = isinstance(self._env.unwrapped, OF_COPIES)
        with self._inside.seeded(seeds):
            return checked_reset(self._env, [seeds[i] for i in range(self.count)] if takes_a_list else seeds[0], where)

    def _put_starts(self, indices: Collection[int], batch: Any, infos: Any) -> None:
        masks = self._masks()
        for index in indices:
            self._writer.put_reset(index, slot(batch, index, self._space), slot_info(infos, index), masks[index])
        self._writer.check_finite()

    def _batch_of_actions(self) -> Any:
        space, action = self._env.single_action_space, self.env_info.codec.action
        if isinstance(action, ActionField) and action.is_only_cast:
            return self.actions[action.part.name].astype(space.dtype)
        return stack(space, list(map(self._decode, range(self.count))))

    def _masks(self) -> Any:
        return [None] * self.count if self._mask_owner is None else call_vector(self._mask_owner, self._mask_method)

    def _make_legal(self, indices: list[int]) -> None:
        """All slots must step, so those whose results do not matter take the first action that their masks allow."""
        if self.time_step.mask is None:
            return
        offset = 0
        for part in self.env_info.codec.spaces.parts:
            choices = self.actions[part.name].reshape(self.count, -1)
            for position, (start, size) in enumerate(zip(part.starts, part.sizes, strict=True)):
                choices[indices, position] = start + self.time_step.mask[indices, offset : offset + size].argmax(1)
                offset += size


def _resets_chosen_slots(env: VectorEnv, mode: AutoresetMode) -> bool:
    inner = env.unwrapped
    if any(isinstance(layer, wrappers.vector.NormalizeObservation) for layer in layers(env)):
        return False  # It refuses a partial reset.
    if isinstance(inner, AsyncVectorEnv):
        # Without shared memory, a subprocess that has been reset still resets again at its next step.
        return bool(inner.shared_memory) or mode is not AutoresetMode.NEXT_STEP
    return isinstance(inner, SyncVectorEnv)


class VectorCopies:
    """Gives the copies inside a vector environment what plain ones have: generators, and a watch on their state."""

    def __init__(self, vector: VectorEnv, seed_globals: bool) -> None:
        self._vector, self._inner = vector, vector.unwrapped
        self._is_remote = isinstance(self._inner, AsyncVectorEnv)
        self._seeds_subprocesses = seed_globals and self._is_remote and any(in_each_slot(vector, may_draw))
        self.generators = OwnGenerators(vector, seed_globals)  # For its own code, and that of its wrappers.
        self._slots: list[Any] = self._inner.envs if isinstance(self._inner, SyncVectorEnv) else []
        self._bare_slots = list(self._slots)
        if self.generators.state:
            self._slots[:] = map(_WithOwnGenerators, self._slots)

    def seeded(self, seeds: Seeds) -> OwnGenerators:
        """Encloses a reset of these slots."""
        if self._seeds_subprocesses and seeds:
            seed_subprocesses(self._vector, [seeds.get(index) for index in range(self._vector.num_envs)])
        return self.generators.seeded(seeds[min(seeds)] if seeds else None)

    def keep_endings(self, with_masks: bool, name: str | None) -> None:
        """For slots that reset within the step that ends their episode."""
        in_each_slot(self._vector, partial(_keep_ending, with_mask=with_masks, name=name))

    def release(self) -> None:
        self._slots[:] = self._bare_slots

    def watch_state(self) -> ScatteredState:
        keys = [str(index) for index in range(self._vector.num_envs)]
        outer = [layer for layer in layers(self._vector) if isinstance(layer, VectorEnv)]
        slots = {key: list(layers(env)) for key, env in zip(keys, self._slots, strict=False)}
        here = PersistentState({"vector": [*outer, self.generators], **slots})
        if self._is_remote:
            in_each_slot(self._vector, _watch, keys)

        def ask_all(*call: Any) -> list[Any]:
            method = methodcaller(*call)
            return [method(here), *(in_each_slot(self._vector, partial(_ask_watch, method)) if self._is_remote else ())]

        return ScatteredState(ask_all)


class _WithOwnGenerators(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._generators = OwnGenerators(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with self._generators.seeded(seed):
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self._generators:
            return self.env.step(action)


def _keep_ending(env: Env, with_mask: bool, name: str | None) -> None:
    """An AsyncVectorEnv's slot cannot be wrapped any more, so its `step` is replaced."""
    vars(env)["step"] = partial(_step_keeping_ending, env, with_mask, name)


def _step_keeping_ending(env: Env, with_mask: bool, name: str | None, action: Any) -> Any:
    """The reset that follows would refill the final observation's array, and change what the mask method says."""
    obs, reward, terminated, truncated, info = type(env).step(env, action)
    if terminated or truncated:
        method = mask_method(env, info, name) if with_mask and not terminated else None
        obs, info = snapshot(obs), snapshot(info | ({name or MASK_KEY: method()} if method else {}))
    return obs, reward, terminated, truncated, info


def _watch(env: Env, key: str) -> None:
    _in_this_subprocess[:] = [PersistentState({key: list(layers(env))})]


def _ask_watch(method: Callable[[PersistentState], Any], env: Env) -> Any:
    return method(_in_this_subprocess[0])
