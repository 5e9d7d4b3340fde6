"""Evaluation during a run, on an environment and episodes of its own."""

from collections.abc import Callable
from typing import Any

import torch

from canter.agents.agent import Agent
from canter.core.seeds import derive_seed
from canter.envs.codec import Codec
from canter.envs.episodes import Played, play, random_policy
from canter.envs.source import AnyEnv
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
        self.seed = derive_seed(settings.seed, "evaluation")

    def score(self, longest_episode: int) -> Evaluation:
        return self._play(self.policy, longest_episode)

    def score_random(self, longest_episode: int) -> Evaluation:
        return self._play(random_policy(self.env, self.seed), longest_episode)

    def _play(self, policy: Callable[..., Any], longest_episode: int) -> Evaluation:
        """Episodes are capped at twice training's longest, or the time limit. If none has ended yet, one is tried."""
        time_limit = getattr(self.env.spec, "max_episode_steps", None) or 0
        cap = max(_LEAST_CAP, 2 * longest_episode, time_limit)

        def episodes(count: int) -> Evaluation:
            with torch.random.fork_rng(devices=[]):
                played = play(
                    self.env,
                    policy,
                    episodes=count,
                    seed=self.seed,
                    max_steps=cap,
                    on_step=self._give_way,
                    options=self.settings.env_options,
                )
            return Evaluation.of(played)

        if not (longest_episode or time_limit) and (trial := episodes(1)).capped:
            return trial
        return episodes(self.settings.eval_episodes)

    def _give_way(self, played: Played) -> None:
        if self.request.signal is not None:
            raise AbandonedError
