"""Gymnasium's vector environments, in any autoreset mode: as streams of true transitions, or played in slot 0."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from canter.core.arrays import Array
from canter.envs.channels import Channels
from canter.envs.codec.actions import ActionField
from canter.envs.codec.codec import Codec
from canter.envs.codec.legal import LegalActions, pointer_of
from canter.envs.codec.masks import MASK_METHOD, find_mask, has_masks, mask_method, misnamed_mask_notices
from canter.envs.codec.observations import MASK_KEY, has_mask_key
from canter.envs.codec.spaces import branches
from canter.envs.contract import Env, as_numbers, checked_reset, explain_step, five_values
from canter.envs.options import EnvOptions
from canter.envs.random_actions import RandomPolicy
from canter.envs.stepping.generators import OwnGenerators, may_draw, seed_subprocesses
from canter.envs.stepping.resuming import PersistentState, ScatteredState
from canter.envs.stepping.stepper import EnvInfo, Seeds, Stepper, allocate
from canter.envs.stepping.time_step import EpisodeInfo, StepWriter, info_shapes, snapshot
from canter.envs.wrappers import call_or_read, check_normalizers, in_each_slot, layers, no_such_method

OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)  # Their slots are plain environments.

_in_this_subprocess: list[PersistentState] = []


class _PartialReset(dict[str, Any]):
    """The options that reset some slots. They still show the mask after the vector environment has popped it.

    Gymnasium's RecordEpisodeStatistics looks only then, and would take this for a reset of every slot.
    """

    def __init__(self, mask: Array) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *([self._mask] if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class VectorStepper(Stepper):
    """If the environment can reset chosen slots, Canter resets and seeds each episode itself, as for plain copies."""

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
                started = checked_reset(self._env, seed, where, options=_PartialReset(chosen))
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
                restarted = self._slots(*self._vector.reset(options=_PartialReset(ended)))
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


def stack(space: gymnasium.Space[Any], actions: list[Any]) -> Any:
    batch: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, batch)


def slot(batch: Any, index: int, space: gymnasium.Space[Any] | None) -> Any:
    """Of a space that is no array, a batch is a tuple of its members."""
    members = (branches(space) if space is not None else None) or {}
    if isinstance(batch, Mapping):
        return {key: slot(member, index, members.get(key)) for key, member in batch.items()}
    if type(batch) is tuple and members:
        return tuple(slot(member, index, members.get(place)) for place, member in enumerate(batch))
    return by_position(batch)[index]


def by_position(rows: Any) -> Any:
    """A pandas table would take a number for a label."""
    return getattr(rows, "iloc", rows)


def slot_info(infos: Any, index: int) -> dict[str, Any]:
    """Gymnasium puts an array beside each key, under "_key", that says which slots gave it."""
    if isinstance(infos, list):
        return dict(infos[index])
    info = {}
    for key, values in infos.items():
        is_presence = str(key).startswith("_") and key[1:] in infos
        if is_presence or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = slot_info(values, index)
        else:
            info[key] = by_position(values)[index] if getattr(values, "ndim", 0) or isinstance(values, list) else values
    return info


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because some classes share one `metadata` among all their instances.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def owner_of(env: VectorEnv, name: str) -> VectorEnv | None:
    """The outermost layer that has this method or attribute. A vector of copies has those that all its copies have."""
    if name not in dir(VectorWrapper):  # Those only lead inward.
        for layer in layers(env):
            if isinstance(layer, VectorWrapper) and hasattr(layer, name):
                return layer
    inner = env.unwrapped
    # The copies are asked first, since an error inside a subprocess would end it.
    has_it = all(inner.call("has_wrapper_attr", name)) if isinstance(inner, OF_COPIES) else hasattr(inner, name)
    return inner if has_it else None


def call_vector(owner: VectorEnv, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A vector of copies gives a result for each. Any other gives its one result."""
    if isinstance(owner, OF_COPIES):
        return owner.call(name, *args, **kwargs)
    return call_or_read(getattr(owner, name), args, kwargs)
