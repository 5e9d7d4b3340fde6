"""Late rewards: what the user's function is given of a finished episode, what it must give back, and where it runs."""

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np

from canter.core.arrays import Array
from canter.core.console import StopRequest
from canter.core.errors import EnvError, RunError, SettingError
from canter.core.settings import Code
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import FLOAT32_MAX
from canter.envs.contract import Step, as_flag, as_numbers, as_reward, five_values
from canter.envs.factory import AnyEnv
from canter.envs.options import EnvOptions
from canter.envs.wrappers import layers
from canter.workers import pickling
from canter.workers.process import WorkerDiedError, WorkerQueue, WorkerSetup, usable_cores
from canter.workers.service import Service

Components = dict[str, Array]
AwaitScore = Callable[[StopRequest], Components]

_LISTEN_EVERY_SECONDS = 0.25


class ScoringError(RunError):
    """The user's `late_reward` failed on an episode."""


class _Info(dict[str, Array]):
    def __missing__(self, key: str) -> Array:
        raise KeyError(f"The episode's info has no {key!r}. To keep that entry, add info_keys=({key!r},).")


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """An episode of T steps. For a nested space, `obs` or `action` is a dict of arrays, by the keys that lead there."""

    obs: Any  # [T + 1, ...], from the first observation to the final one.
    action: Any  # [T, ...], in the environment's units.
    reward: Array  # [T], what the environment itself gave.
    info: dict[str, Array]  # [T, ...], for each of `info_keys`.
    terminated: bool

    def __len__(self) -> int:
        return len(self.reward)

    @classmethod
    def of(cls, columns: Mapping[str, Array]) -> Self:
        """From T + 1 rows, each an observation with the step that led to it. The arrays are copied."""

        def group(prefix: str, start: int) -> dict[str, Array]:
            names = (name for name in columns if name.startswith(prefix))
            return {name.removeprefix(prefix): columns[name][start:].copy() for name in names}

        obs, parts = group("obs/", 0), group("parts/", 1)
        return cls(
            obs=obs["obs"] if list(obs) == ["obs"] else obs,
            action=parts["action"] if list(parts) == ["action"] else parts,
            reward=columns["reward"][1:].copy(),
            info=_Info(group("info/", 1)),
            terminated=bool(columns["terminated"][-1]),
        )


def score(late_reward: Code, trajectory: Trajectory, name: str) -> dict[str, Array]:
    """Calls `late_reward` on an episode, and returns its checked components, each [T]. Errors call it `name`."""
    try:
        result = late_reward(trajectory)
    except (Exception, SystemExit):
        raise ScoringError(f"late_reward failed on {name}:\n\n{traceback.format_exc()}") from None
    if not isinstance(result, Mapping):
        result = {"late": result}
    return {str(key): _per_step(values, len(trajectory), f"{key!r} for {name}") for key, values in result.items()}


def _per_step(given: Any, steps: int, label: str) -> Array:
    try:
        values = None if given is None else as_numbers(given, label).astype(np.float64)
    except EnvError:
        values = None
    if values is None or values.shape != (steps,):
        found = f"{given!r:.60}" if values is None or not values.ndim else f"values of shape {values.shape}"
        raise ScoringError(
            f"late_reward gave {found} as {label}, which has {steps} steps. Give one number for each step: "
            "a score for the whole episode goes on its last step, with zeros before it."
        )
    if not (np.abs(values) <= FLOAT32_MAX).all():
        raise ScoringError(f"late_reward gave a value that is not finite in {label}. Look for a division by zero.")
    return values


def with_late_reward(
    env: AnyEnv, late_reward: Code | None, codec: Codec | None = None, info_keys: Sequence[str] = ()
) -> AnyEnv:
    """Wraps an environment for evaluation, so that it pays each episode's late reward with the last step."""
    if late_reward is None:
        return env
    if not isinstance(env, gymnasium.Env):
        raise SettingError(
            "With late_reward, only a plain Gymnasium environment can be evaluated on. "
            "Give one as eval_env, or set eval_every_steps=0."
        )
    codec = codec or Codec.from_spaces(env.observation_space, env.action_space, EnvOptions(), masked=False)
    return _LateRewardWrapper(env, late_reward, codec, info_keys)


def pays_late_reward(env: AnyEnv) -> bool:
    return any(isinstance(layer, _LateRewardWrapper) for layer in layers(env))


class _LateRewardWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], late_reward: Code, codec: Codec, info_keys: Sequence[str]) -> None:
        super().__init__(env)
        self._late_reward, self._codec, self._info_keys = late_reward, codec, info_keys
        self._rows: list[dict[str, Any]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._rows = [self._leaves(obs)]
        return obs, info

    def step(self, action: Any) -> Step:
        parts = zip(self._codec.action_leaves, self._codec.spaces.parts, strict=True)
        row: dict[str, Any] = {f"parts/{part.name}": np.array(at.pick(action), part.dtype) for at, part in parts}
        obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        for key in self._info_keys:
            if key not in info:
                raise EnvError(f"info[{key!r}] is missing. For late_reward, an evaluation needs each of info_keys too.")
            row[f"info/{key}"] = as_numbers(info[key], f"info[{key!r}]").astype(np.float32)
        reward, terminated = as_reward(reward), as_flag(terminated, "terminated")
        self._rows.append(row | self._leaves(obs) | {"reward": reward, "terminated": terminated})
        late = 0.0
        if terminated or as_flag(truncated, "truncated"):
            self._rows[0] = self._rows[1] | self._rows[0]  # No step led to the first row, so any will do.
            trajectory = Trajectory.of({name: np.stack([row[name] for row in self._rows]) for name in self._rows[0]})
            late = sum(each.sum() for each in score(self._late_reward, trajectory, "an evaluation episode").values())
        return obs, reward + float(late), terminated, truncated, info

    def _leaves(self, obs: Any) -> dict[str, Any]:
        return {f"obs/{name}": leaf for name, leaf in self._codec.encode(obs).items()}


class Scorers:
    """Runs `late_reward` in so many worker processes: with None in one for each core, and with 0 in this one."""

    def __init__(self, late_reward: Code, workers: int | None) -> None:
        self._late_reward = late_reward
        count = usable_cores() if workers is None else workers
        self._workers = WorkerQueue(_ScoringService(late_reward), [WorkerSetup()] * count) if count else None

    def submit(self, trajectory: Trajectory, name: str) -> AwaitScore:
        """Gives a function that waits for the result. Without workers, that function does the work."""
        if self._workers is None:
            return functools.partial(self._score_here, trajectory, name)
        return functools.partial(_result, self._workers.submit(lambda ask: ask("score", trajectory, name)), name)

    def _score_here(self, trajectory: Trajectory, name: str, request: StopRequest) -> Components:
        request.give_way()
        return score(self._late_reward, trajectory, name)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()


class _ScoringService(Service):
    def __init__(self, late_reward: Code) -> None:
        try:
            self._packed = pickling.pack(late_reward)
        except Exception as error:
            raise SettingError(
                f"late_reward cannot be sent to a worker process: {error}. "
                "Create such objects inside the function, or set reward_workers=0."
            ) from None

    @functools.cached_property
    def _late_reward(self) -> Any:
        return pickling.unpack(self._packed)

    def score(self, trajectory: Trajectory, name: str) -> Components:
        # Unpacked within the call, so that a failure to load the function is reported as its own.
        return score(lambda episode: self._late_reward(episode), trajectory, name)


def _result(future: Future[Components], name: str, request: StopRequest) -> Components:
    while wait([future], _LISTEN_EVERY_SECONDS).not_done:
        request.give_way()
    try:
        return future.result()
    except WorkerDiedError:
        raise ScoringError(
            f"The process that ran late_reward on {name} died. It may have crashed, or run out of memory: "
            "lower reward_workers, or set reward_workers=0 to see it in this process."
        ) from None
