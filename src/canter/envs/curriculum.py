"""A list of tasks that share a run's budget in equal consecutive parts."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from canter.core.arrays import Array
from canter.core.errors import SettingError, warn
from canter.core.seeds import derive_seed
from canter.envs.contract import SecondCopyError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import Envs, SpareCores, open_envs
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.persistent_state import PersistentState
from canter.envs.stepping.stepper import allocate
from canter.envs.stepping.time_step import TimeStep
from canter.envs.teams.groups import describe_groups, float64_keys


def split_tasks(env: Any) -> list[Any]:
    """The tasks in a list, or in a text with commas. Any other environment is the only task."""
    if isinstance(env, str) and "," in env and not Path(env.rpartition(":")[0]).is_file():
        return [name.strip() for name in env.split(",")]
    return list(env) if isinstance(env, list | tuple) else [env]


def task_factories(env: Any, env_kwargs: Mapping[str, Any], wrappers: Iterable[Any]) -> tuple[EnvFactory, ...]:
    tasks = tuple(EnvFactory(task, env_kwargs, wrappers) for task in split_tasks(env))
    if not tasks:
        raise SettingError("The list of environments is empty: give at least one.")
    if len(tasks) > 1 and any(task.is_instance for task in tasks):
        raise SettingError("A curriculum builds each task when its turn comes, so list ids or makers, not instances.")
    return tasks


class Curriculum:
    """Has the interface of `Envs`, with one `time_step` for all tasks. Only the current task's environments are open.

    `on_task(factory, begins)` is told of each later task: as it begins, or as a resumed run goes back to it.
    """

    def __init__(
        self,
        tasks: Sequence[EnvFactory],
        options: EnvOptions,
        *,
        budget: int,
        count: int,
        seed: int,
        workers: int | SpareCores = 0,
        threads: int = 1,
        on_task: Callable[[EnvFactory, bool], object] = lambda factory, begins: None,
    ) -> None:
        self._tasks, self._budget, self._on_task = tasks, budget, on_task
        self.fingerprint, options = _check_tasks(tasks, options, seed)
        self._open: Callable[[int], Envs] = lambda index: open_envs(
            tasks[index], options, count=count, seed=derive_seed(seed, "task", index), workers=workers, threads=threads
        )
        self.index = 0  # Of the current task.
        self._envs = self._open(0)
        self.codec, self.groups, self.count = self._envs.codec, self._envs.groups, self._envs.count
        if budget < len(tasks) * self.count:
            self.close()
            raise SettingError(
                f"steps={budget} leaves no step for some of the {len(tasks)} tasks, with {self.count} parallel "
                f"environments. Give at least {len(tasks) * self.count:,}."
            )
        self.time_step = allocate(self._envs.env_info, self.count)[0]
        self.taken = 0
        self.ended: list[int] = []
        self._cut = False  # The latest step was its task's last.
        self._keeps_whole_info = False

    @property
    def steps(self) -> int:
        return self._envs.steps

    @property
    def inexact_reason(self) -> str | None:
        return self._envs.inexact_reason

    @property
    def swaps_generators(self) -> bool:
        return self._envs.swaps_generators

    def reset(self) -> TimeStep:
        self._envs.reset()
        self._copy_time_step()
        return self.time_step

    def step(self, parts: Mapping[str, Array]) -> TimeStep:
        self._envs.step(parts)
        self._copy_time_step()
        self.taken, self.ended = self._envs.taken, self._envs.ended
        self._cut = self.taken > 0 and self._due_index() > self.index
        if self._cut:
            time_step = self.time_step
            time_step.truncated[:] = ~(time_step.terminated | time_step.first)
            self.ended = [stream for stream in range(self.count) if not time_step.first[stream]]
        return self.time_step

    def restart(self) -> list[int]:
        if self._cut:
            self._switch(self._due_index(), begins=True)
            self.reset()
            return list(range(self.count))
        if restarted := self._envs.restart():
            self._copy_time_step()
        return restarted

    def keep_whole_info(self) -> None:
        self._keeps_whole_info = True
        self._envs.keep_whole_info()

    def save_also(self, persistent: PersistentState) -> None:
        self._envs.save_also(persistent)

    def episode_info(self, index: int) -> EpisodeInfo:
        return self._envs.episode_info(index)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(name, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.index, "budget": self._budget, "envs": self._envs.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        if state["task"] != self.index:
            self._switch(state["task"], begins=False)
        exact = self._envs.load_state_dict(state["envs"] | {"withhold_calls": state.get("withhold_calls")})
        self._copy_time_step()
        if state["budget"] != self._budget:
            until = max(self.steps, self._budget * (self.index + 1) // len(self._tasks))
            warn(
                f"The curriculum's boundaries move to equal parts of {self._budget:,} steps, and it never goes back: "
                f"task {self.index + 1} of {len(self._tasks)}, {self._tasks[self.index].name}, "
                f"now lasts until step {until:,}."
            )
        return exact

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _due_index(self) -> int:
        """The task for the present step. Steps beyond the budget belong to the last."""
        return min(self.steps * len(self._tasks) // self._budget, len(self._tasks) - 1)

    def _switch(self, index: int, *, begins: bool) -> None:
        steps = self.steps
        self._envs.close()
        self.index, self._envs, self._cut = index, self._open(index), False
        self._envs.steps = steps
        if self._keeps_whole_info:
            self._envs.keep_whole_info()
        self._on_task(self._tasks[index], begins)

    def _copy_time_step(self) -> None:
        self.time_step.fill_from(self._envs.time_step)


def _check_tasks(tasks: Sequence[EnvFactory], options: EnvOptions, seed: int) -> tuple[str | None, EnvOptions]:
    """Refuses tasks that one agent cannot share.

    Returns a hash of their first observations, if those repeat, and the options as the first task settles them.
    """
    trials = []
    for task in tasks:
        try:  # Asking for two copies shows whether a vector environment has a count of its own.
            envs = open_envs(task, options, count=2, seed=seed)
        except SecondCopyError:
            envs = open_envs(task, options, count=1, seed=seed)
        envs.close()
        trials.append(envs)
        options = replace(options, float64_keys=float64_keys(envs.groups))
        if _interface(envs) != _interface(trials[0]):
            raise SettingError(
                "A curriculum's tasks must have the same spaces, masks and info_keys, and as many copies.\n"
                f"  {tasks[0].name} has {_describe(trials[0])}\n  {task.name} has {_describe(envs)}\n"
                "Wrap them to agree, or give env_kwargs that make them (such as full_action_space=True), "
                "or train on each in a run of its own."
            )
    fingerprints = [trial.fingerprint for trial in trials]
    digest = hashlib.blake2b(repr(fingerprints).encode(), digest_size=16).hexdigest()
    return None if None in fingerprints else digest, options


def _interface(envs: Envs) -> tuple[Any, ...]:
    return [(group.agents, group.codec.spaces) for group in envs.groups], envs.count, envs.env_info.info_shapes


def _describe(envs: Envs) -> str:
    infos = [f"info[{key!r}]: shape {shape}" for key, shape in envs.env_info.info_shapes.items()]
    return "; ".join([describe_groups(envs.groups), *infos])
