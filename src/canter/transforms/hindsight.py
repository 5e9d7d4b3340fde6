"""Replays a step as if its goal had been one that its episode went on to achieve (Andrychowicz et al. 2017)."""

import functools
from typing import Any

import numpy as np

from canter.agents.agent import Agent
from canter.agents.settings import ReplaySettings, Strategy
from canter.core.arrays import Array
from canter.core.errors import EnvError, SettingError
from canter.core.settings import Code
from canter.experience.batches import BatchSpec
from canter.experience.storage import Storage
from canter.experience.transform import Transform
from canter.experience.windows import Episodes, Goals, Window
from canter.transforms.context import Context

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_MOST_DIFFERING = 0.1  # Goals are stored as float32, which may move a few to the other side of a threshold.


class Hindsight(Transform):
    """Relabels as a batch is drawn. A stored copy would have no past for memory, and no future for n-step returns."""

    name, changes_goals = "hindsight", True

    def __init__(
        self,
        strategy: Strategy,
        share: float,
        compute_reward: Code,
        compute_terminated: Code | None = None,
        *,
        checks: bool = False,
        own_env: Any = None,
    ) -> None:
        """Without `compute_terminated`, a step ends as it really did. `checks` the first batch's rewards.

        `own_env` is the environment that was made for its methods, and is closed with this.
        """
        self.strategy, self.share = strategy, share
        self._reward = _GoalFunction(compute_reward, "compute_reward")
        self._terminated = compute_terminated and _GoalFunction(compute_terminated, "compute_terminated")
        self._is_checked, self._own_env = not checks, own_env

    def relabel(self, window: Window, episodes: Episodes, spec: BatchSpec, generator: np.random.Generator) -> Window:
        """For windows [B] or [T, B]. In a sequence, the steps of its last episode share one new goal.

        Steps of an unfinished episode keep theirs. A burn-in starts from a memory that was stored under the old goal.
        """
        storage, rows = episodes.storage, window.rows
        drawn = rows[0].reshape(-1, rows.shape[-1])[-1]
        chance, reach = generator.random((2, len(drawn)))
        chosen = episodes.finished(drawn) & (chance < self.share)
        achievers = np.where(chosen, episodes.later(drawn, reach if self.strategy == "future" else 1.0), drawn)
        since = np.where(chosen, episodes.origin(drawn), storage.stop)
        goals = Goals(DESIRED, storage.take(f"obs/{ACHIEVED}", achievers), since)

        reward, terminated = storage.take("reward", rows), storage.take("terminated", rows)
        if chosen.any():
            changed = (rows > since).nonzero()
            steps, new_goals = rows[changed], goals.values[changed[-1]]
            if not self._is_checked:
                self._check_rewards(storage, steps)
            reward[changed] = self._reward(storage, steps, new_goals)
            if self._terminated:
                otherwise = terminated[changed]  # An ending that the old goal did not cause, such as a crash, stays.
                if otherwise.any():
                    otherwise[otherwise] = self._terminated(storage, steps[otherwise]) == 0
                terminated[changed] = otherwise | (self._terminated(storage, steps, new_goals) != 0)
        # A window stops where the new goal ends the episode.
        ends = np.asarray(terminated.any(0))
        length = np.where(ends, terminated.argmax(0) + 1, window.length)
        rows = np.take_along_axis(rows, np.minimum(np.indices(rows.shape)[0], length - 1), 0)
        return Window(rows, length, window.complete, spec.clip_in_place(reward), ends, goals)

    def close(self) -> None:
        if self._own_env is not None:
            self._own_env.close()

    def _check_rewards(self, storage: Storage, steps: Array) -> None:
        self._is_checked = True
        computed, given = self._reward(storage, steps), storage.take("reward", steps)
        differs = ~np.isclose(computed, given, rtol=1e-3, atol=1e-3)
        if differs.sum() > max(1, _MOST_DIFFERING * len(steps)):
            raise EnvError(
                f"compute_reward gives {computed[differs][0]:.4g} for a step that earned {given[differs][0]:.4g} with "
                "the same goal, so hindsight would mix two kinds of reward. Make them agree: a wrapper that changes "
                "rewards needs its own compute_reward, and that gets only those entries of info that `info_keys` "
                "names. If they differ only by noise, set check_hindsight=False."
            )


class _GoalFunction:
    """A method of a goal environment. By convention it takes whole batches, but many take one step only."""

    def __init__(self, function: Code, name: str) -> None:
        self._function, self._name, self._takes_batches = function, name, True

    def __call__(self, storage: Storage, steps: Array, desired: Array | None = None) -> Array:
        """For the steps that arrive at these rows: with these goals, or with those that they pursued."""
        achieved = storage.take(f"obs/{ACHIEVED}", steps)
        if desired is None:
            desired = storage.take(f"obs/{DESIRED}", storage.previous(steps))
        columns = [name for name in storage.columns if name.startswith("info/")]
        info = {name.removeprefix("info/"): storage.take(name, steps) for name in columns}
        if achieved.dtype == np.uint8:  # A difference would wrap around.
            achieved, desired = achieved.astype(np.int16), desired.astype(np.int16)
        count = len(achieved)
        infos = [{key: values[index] for key, values in info.items()} for index in range(count)]
        result: Any = None
        if self._takes_batches:
            try:
                result = self._function(achieved.copy(), desired.copy(), np.array(infos))  # It may change them.
            except Exception:  # A real fault is raised again below.
                result = None
            self._takes_batches = np.shape(result) == (count,)
        if not self._takes_batches:
            result = list(map(self._one, achieved, desired.copy(), infos))
        values = np.asarray(result, np.float32)
        if values.shape != (count,) or not np.isfinite(values).all():
            found = result[np.isfinite(values).reshape(count, -1).all(1).argmin()]
            raise EnvError(f"{self._name} must give one finite number for each pair of goals, not {found!r:.60}.")
        return values

    def _one(self, achieved: Array, desired: Array, info: dict[str, Any]) -> Any:
        try:
            return self._function(achieved, desired, info)
        except KeyError as error:
            error.add_note(f"With hindsight, {self._name} gets only those entries of info that `info_keys` names.")
            raise


def hindsight_if_asked(context: Context) -> Hindsight | None:
    """The methods come from one more copy of the environment, since those in training may be in other processes."""
    agent, config = context.agent, context.config
    settings, run = agent.given_settings, config.run
    if not (isinstance(settings, ReplaySettings) and settings.hindsight):
        if run.compute_reward is not None:
            raise SettingError(
                'compute_reward cannot apply without hindsight. Add hindsight="future" to a replay agent.'
            )
        return None
    _check_goals(agent)
    if run.late_reward is not None:
        raise SettingError("hindsight cannot combine with late_reward: a score cannot be redone for each new goal.")
    make = functools.partial(Hindsight, settings.hindsight, settings.hindsight_share, checks=settings.check_hindsight)
    if run.compute_reward is not None:
        return make(run.compute_reward)
    remedy = "Give a function of (achieved_goal, desired_goal, info) as compute_reward=."
    if len(config.tasks) != 1:
        place = "a curriculum has several" if config.tasks else "a Learner has none"
        raise SettingError(f"hindsight needs one environment's compute_reward, and {place}. {remedy}")
    source = config.tasks[0]
    env = source.make(context.streams + 1)
    own_env = None if source.is_instance else env
    reward, terminated = (_method(env, name) for name in ("compute_reward", "compute_terminated"))
    if reward is None:
        if own_env is not None:
            own_env.close()
        raise SettingError(f"hindsight cannot apply: {source.name} has no method compute_reward. {remedy}")
    return make(reward, terminated, own_env=own_env)


def _method(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has one."""
    while not hasattr(env, name) and env is not env.unwrapped:
        env = env.env
    return getattr(env, name, None)


def _check_goals(agent: Agent) -> None:
    leaves = {leaf.name: leaf for leaf in agent.spaces.leaves}
    if not {ACHIEVED, DESIRED} <= leaves.keys():
        raise SettingError(
            f"hindsight cannot apply: it needs a Dict observation with the arrays {ACHIEVED!r} and {DESIRED!r}, "
            f"and this one has {', '.join(leaves)}. Add them, and keep them out of drop_keys."
        )
    achieved, desired = ((leaves[name].dtype, leaves[name].shape) for name in (ACHIEVED, DESIRED))
    if achieved != desired:
        raise SettingError(f"hindsight needs goals of one space, but {ACHIEVED} is {achieved} and {DESIRED} {desired}.")
