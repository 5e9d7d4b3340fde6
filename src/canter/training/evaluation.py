"""Scores a policy on whole episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.analysis.intervals import mean_interval
from canter.core.arrival import Array
from canter.core.errors import SettingError
from canter.core.numbers import parse_whole
from canter.envs.episodes import MAX_EPISODE_STEPS, Episode, play
from canter.envs.options import EnvOptions
from canter.envs.source import AnyEnv, EnvSource
from canter.envs.trees import name_paths
from canter.runs.policy import Policy


@dataclass(frozen=True, eq=False)
class Evaluation:
    returns: Array  # Each episode's undiscounted sum of raw rewards.
    lengths: Array
    success_rate: float | None  # The mean of info["is_success"] at the episodes' ends, if there is one.
    capped: int  # How many episodes were stopped before they had ended.

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Evaluation":
        successes = [episode.success for episode in episodes if episode.success is not None]
        return cls(
            returns=np.array([episode.return_ for episode in episodes]),
            lengths=np.array([episode.length for episode in episodes]),
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
        )

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% t-interval of the mean."""
        return mean_interval(self.returns)

    def __str__(self) -> str:
        count = len(self.returns)
        spread = "95% interval {} to {}; ".format(*map(show_return, self.interval)) if count > 1 else ""
        success = "" if self.success_rate is None else f"; {self.success_rate:.0%} successes"
        capped = f"; {self.capped} capped" if self.capped else ""
        return f"{show_return(self.mean)} ({spread}{count} episode{'s' * (count > 1)}{success}{capped})"


def show_return(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def evaluate(
    policy: Callable[..., Any],
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] = (),
    max_steps: int = MAX_EPISODE_STEPS,
) -> Evaluation:
    """Plays `episodes` episodes, which are the same for every policy that is given the same `seed`.

    The policy is any callable from an observation to an action. If it has a `reset` method, that is called at
    each episode's start; if it has a `mask` parameter, it is given the environment's mask.
    """
    with opened(EnvSource(env, env_kwargs, wrappers)) as made:
        return evaluate_on(policy, made, episodes=episodes, seed=seed, max_steps=max_steps)


def evaluate_on(policy: Callable[..., Any], env: AnyEnv, *, episodes: int, seed: int, max_steps: int) -> Evaluation:
    if not callable(policy):
        raise SettingError(f"{policy!r} is not a policy. Give a callable, such as canter.load(folder).")
    given = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    try:
        episodes, seed, max_steps = map(parse_whole, given.values())
    except ValueError as expected:
        raise SettingError(f"Each of {given} must be {expected}.") from None
    unseen: set[str] = set()
    if isinstance(policy, Policy):
        policy.check_fit(env)
        policy.reset(seed=seed)
        space = env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space
        unseen = set(name_paths(space, "obs").values()) - {leaf.name for leaf in policy.codec.spaces.policy_leaves}
    endless = max_steps == MAX_EPISODE_STEPS  # An episode that long will hardly be the only one.
    options = EnvOptions(drop_keys=tuple(unseen))
    return Evaluation.of(
        play(env, policy, episodes=episodes, seed=seed, max_steps=max_steps, stop_when_capped=endless, options=options)
    )


@contextmanager
def opened(source: EnvSource, index: int = 0, render_mode: str | None = None) -> Iterator[AnyEnv]:
    """One environment, closed afterwards unless it is the user's own instance."""
    env = source.make(index, render_mode)
    try:
        yield env
    finally:
        if not source.is_instance:
            env.close()
