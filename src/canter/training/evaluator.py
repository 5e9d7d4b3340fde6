"""Evaluation during a run, on an environment and episodes of its own."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from canter.agents.agent import Agent
from canter.core.errors import EnvError
from canter.core.seeds import derive_seed
from canter.envs.codec import Codec
from canter.envs.episodes import Played, play, random_policy
from canter.envs.source import AnyEnv
from canter.envs.trees import name_paths, walk
from canter.runs.policy import Policy
from canter.runs.settings import RunSettings
from canter.training.evaluation import Evaluation
from canter.training.signals import StopRequest

_LEAST_CAP = 10_000


class AbandonedError(Exception):
    """A signal came during an evaluation, which is then still due when the run goes on."""


class Evaluator:
    def __init__(self, env: AnyEnv, agent: Agent, codec: Codec, settings: RunSettings, request: StopRequest) -> None:
        self.env, self.policy, self.settings, self.request = env, Policy(agent, codec), settings, request
        self.policy.check_fit(env)
        _check_observations(env, codec)
        self.seed = derive_seed(settings.seed, "evaluation")

    def score(self, longest_episode: int) -> Evaluation:
        return self._play(self.policy, longest_episode)

    def score_random(self, longest_episode: int) -> Evaluation:
        return self._play(random_policy(self.env, self.seed), longest_episode)

    def _play(self, policy: Callable[..., Any], longest_episode: int) -> Evaluation:
        """Episodes are capped at twice training's longest, or the time limit. If none has ended, one capped will do."""
        own_limit = getattr(self.env.unwrapped, "max_episode_steps", 0)  # An Atari game keeps its own.
        time_limit = getattr(self.env.spec, "max_episode_steps", None) or own_limit or 0
        cap = max(_LEAST_CAP, 2 * longest_episode, time_limit)
        with _global_generators_kept():
            played = play(
                self.env,
                policy,
                episodes=self.settings.eval_episodes,
                seed=self.seed,
                max_steps=cap,
                stop_when_capped=not longest_episode,
                on_step=self._give_way,
                options=self.settings.env_options,
            )
        return Evaluation.of(played)

    def _give_way(self, played: Played) -> None:
        if self.request.signal is not None:
            raise AbandonedError


def _check_observations(env: AnyEnv, codec: Codec) -> None:
    space = env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space
    names = name_paths(space, "obs")
    shapes = {names[path]: end.shape for path, end in walk(space)}
    for leaf in codec.spaces.policy_leaves:
        if shapes.get(leaf.name) != leaf.shape:
            raise EnvError(
                f"eval_env observes {space}, but the policy needs {leaf.name!r} with shape {leaf.shape}. "
                "Give it the observation space of the environment in training."
            )


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """An environment that seeds one of these in `reset` would otherwise set training back to the same episodes."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
