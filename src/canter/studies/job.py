"""What a worker is sent: one run of a study or a tuning, which it trains or resumes, and then scores."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from canter.accel.cpu.program import TraceCache
from canter.accel.engine import Engine, EngineChoices
from canter.agents.agent import Agent
from canter.core.code import load_object
from canter.core.errors import CanterError, RunError, SettingError
from canter.core.settings import settings_of
from canter.envs.curriculum import split_tasks
from canter.envs.factory import AnyEnv, EnvFactory, opened
from canter.envs.late_reward import with_late_reward
from canter.envs.stepping.envs import open_envs
from canter.envs.teams.team import Team
from canter.evaluation.episodes import MAX_EPISODE_STEPS, Players, random_policy
from canter.evaluation.evaluate import Evaluation, evaluate_on
from canter.evaluation.self_play import is_contest, play_each_seat
from canter.policies.loading import load
from canter.policies.policy import Policy
from canter.runs.config import Config, resolve_config
from canter.runs.config_file import read_config, stored_settings
from canter.runs.folder import RunFolder
from canter.runs.log_tables import filled, metric_columns
from canter.runs.logs import read_findings
from canter.runs.policy_file import PolicyFile
from canter.runs.settings import RunSettings
from canter.studies.folder import ESTIMATED, Member, Score, clear_outcome, tracked_as, write_member, write_score
from canter.training.callbacks import Callback
from canter.training.messages import without_advice
from canter.training.train import train_alone

_RANDOM_EPISODES = 20  # Enough to tell whether a game of several agents is a contest.


@dataclass(frozen=True)
class Scoring:
    """How a run is scored. Training and its evaluations never meet these episodes; `canter eval` plays the same."""

    episodes: int = 100
    episode_seed: int = 0
    best: bool = False  # The best-evaluated policy, in place of the final one.
    sampled: bool = False

    @property
    def policy(self) -> str:
        return "sampling " * self.sampled + ("best" if self.best else "final")

    def matches(self, score: Score) -> bool:
        """Whether a stored score was made in this way."""
        if score.policy == ESTIMATED:
            return True
        played = len(score.returns)
        is_whole = played == self.episodes or (score.capped > 0 and played < self.episodes)  # A cap ends the scoring.
        return is_whole and (score.policy, score.episode_seed) == (self.policy, self.episode_seed)

    def play(self, policy: Players, env: AnyEnv, step: int, settings: RunSettings) -> Score:
        """Plays the episodes. In a contest between agents, the policy takes each seat in turn against random opponents.

        Whether it is a contest is decided from random play, so that all methods are scored alike.
        """

        def play(players: Players, episodes: int = self.episodes) -> Evaluation:
            seed, options = self.episode_seed, settings.env_options
            return evaluate_on(players, env, episodes=episodes, seed=seed, max_steps=MAX_EPISODE_STEPS, options=options)

        opponent = settings.eval_opponent
        if isinstance(env, Team) and opponent == "auto":
            shares = play(random_policy(env, self.episode_seed), _RANDOM_EPISODES).agent_returns
            opponent = "random" if is_contest(list(shares.values())) else "self"
        result = (
            play_each_seat(policy, env.agents, play) if isinstance(env, Team) and opponent == "random" else play(policy)
        )
        score = Score(result.returns.tolist(), step, self.policy, self.episode_seed, result.success_rate, result.capped)
        return replace(
            score, totals={name: each.tolist() for name, each in result.totals.items()}, limits=result.limits
        )


@dataclass(frozen=True)
class Job:
    """One run to train and score. It holds all that a worker needs, since the worker may be on another machine."""

    folder: Path
    algorithm: str | type[Agent]
    env: Any
    settings: Mapping[str, Any]  # As keywords of `train`, the seed among them.
    scoring: Scoring = Scoring()
    callbacks: tuple[Callback, ...] = ()  # Each run gets copies.
    trained: bool = False  # The folder is known to hold this run, finished, so only the scoring is left.
    stored: Mapping[str, Any] = field(default_factory=dict)  # What its method's earlier runs had, for all not given.
    tuning: Path | None = None  # Of a trial's run: the tuning's folder.

    @classmethod
    def of(cls, folder: Path, config: Config, scoring: Scoring) -> Self:
        """The job takes the settings by value, so that editing a settings file meanwhile changes no run."""
        settings = {name: value for name, value in config.values().items() if name in config.given}
        if config.run.eval_env is not None and config.eval_source is not None:
            settings["eval_env"] = _loaded_env(config.run.eval_env, config.eval_source)
        tasks = None if config.is_offline else list(map(_loaded_env, split_tasks(config.env), config.tasks))
        return cls(folder.absolute(), config.agent_class, tasks, settings, scoring, stored=config.stored)

    def config(self, **changes: Any) -> Config:
        """The run's config. It takes no more cores than it was given, since other runs train beside it."""
        settings = {**self.settings, "out": self.folder, "restart": False, "progress": False} | changes
        stored = stored_settings(settings["out"], checked=False) | dict(self.stored)
        config = resolve_config(self.algorithm, self.env, settings, stored=stored)
        workers = (config.run.reward_workers or 0) if config.run.late_reward else None
        run = replace(config.run, threads=config.run.threads or 1, reward_workers=workers)
        return replace(config, run=run, tracked_as=tracked_as(self.folder, self.tuning) if run.track else None)

    def train(self, callbacks: Iterable[Callback], pause_step: float = math.inf, **changes: Any) -> None:
        with without_advice():
            train_alone(self.config(**changes), callbacks, "num_envs" in self.settings, pause_step)

    def run(self) -> Score:
        """Goes on from whatever is in the folder, and stores the score beside it."""
        if not self.trained:
            self.train(copy.deepcopy(self.callbacks))
        return self.score()

    def score(self, traces: TraceCache | None = None) -> Score:
        config, folder = self.config(), RunFolder(self.folder)
        if config.eval_source is None and config.is_offline:
            return _store_score(self.folder, replace(estimated_score(folder), episode_seed=self.scoring.episode_seed))
        compiled = read_config(folder.config_path)[1].compiled
        engine = Engine(EngineChoices("cpu", 1, compiled), config.run.seed, traces)
        if not config.learns_with_users_code:
            engine.assume_unchanged()
        with engine, scoring_env(self.env, config.run) as env:
            policy, step = self._policy(config), PolicyFile.read(folder.policy_path).step
            score = self.scoring.play(policy, env, step, config.run)
            if score.limits and not policy.sample:
                policy.sample = True
                costs = self.scoring.play(policy, env, step, config.run).costs
                score = replace(score, sampled_costs={name: costs[name] for name in score.limits})
        return _store_score(self.folder, score)

    def _policy(self, config: Config) -> Policy:
        own_code = config.split().code.keys() & settings_of(config.agent_class.Settings).keys()
        code = {name: getattr(config.agent, name) for name in own_code}
        best, sample, mode = self.scoring.best, self.scoring.sampled, config.run.compile
        return load(self.folder, best=best, sample=sample, compile=mode, algorithm=config.agent_class, **code)


@dataclass(frozen=True)
class BaselineJob:
    folder: Path  # Never made. It says where the score goes.
    policy: Callable[..., Any] | None  # None acts at random.
    env: Any
    settings: RunSettings  # Only those that build the environment matter.
    seed: int
    scoring: Scoring
    fingerprint: str

    def run(self) -> Score:
        with Engine(EngineChoices("cpu", 1, compiled=False), self.seed), scoring_env(self.env, self.settings) as env:
            # A copy, so that what a baseline remembers never depends on which runs shared its process.
            policy = random_policy(env, self.seed) if self.policy is None else copy.deepcopy(self.policy)
            score = self.scoring.play(policy, env, 0, self.settings)
        return _store_score(self.folder, replace(score, fingerprint=self.fingerprint))


def estimated_score(folder: RunFolder) -> Score:
    """An offline run's score without an environment: its estimated return or, without rewards, held-out likelihood."""
    metrics, step = metric_columns(folder.metrics_path), PolicyFile.read(folder.policy_path).step
    steps, values = filled(metrics, "estimated_return" if "logged_return" in metrics else "final_held_out_log_prob")
    if not len(steps) or steps[-1] != step:
        why = "".join(f" {each}" for each in read_findings(folder, step) or ())
        raise RunError(f"Its data gave no estimate of its policy. Give an eval_env to score it on.{why}")
    return Score([float(values[-1])], step, ESTIMATED)


def scoring_source(env: Any, settings: RunSettings) -> EnvFactory:
    """`eval_env`, or else the environment of training; of a curriculum, the last."""
    if settings.eval_env is not None:
        return EnvFactory(settings.eval_env, settings.eval_env_kwargs, settings.wrappers)
    if env is None:
        raise SettingError("A fixed policy needs an environment to play in. Give the study an eval_env.")
    return EnvFactory(split_tasks(env)[-1], settings.env_kwargs | settings.eval_env_kwargs, settings.wrappers)


@contextmanager
def scoring_env(env: Any, settings: RunSettings) -> Iterator[AnyEnv]:
    """A score includes the late reward, as the evaluations during training do."""
    source = scoring_source(env, settings)
    codec = None
    if settings.late_reward is not None:  # First, since a simulator may allow only one copy at a time.
        with open_envs(source, settings.env_options, count=1, seed=0) as sample:
            codec = sample.groups[0].codec
    with opened(source, options=settings.env_options) as made:
        yield made if codec is None else with_late_reward(made, settings.late_reward, codec, settings.info_keys)


def _loaded_env(env: Any, source: EnvFactory) -> Any:
    """The object behind "file.py:name". Anything else stays as it is."""
    return load_object(env) if isinstance(env, str) and not source.id else env


def _store_score(folder: Path, score: Score) -> Score:
    clear_outcome(folder)
    write_score(folder, score)
    return score


@dataclass(frozen=True)
class TrialJob:
    """One seed of one trial, up to the end of a stage. It is here so that workers need not have Optuna."""

    job: Job
    member: Member  # Its position is the trial's number.
    step: int  # Where the stage ends.

    def run(self) -> Score:
        """Trains up to `step`, and gives the score there. Schedules span the whole run, so a pause leaves no trace."""
        if self.prepare():
            self.job.train(copy.deepcopy(self.job.callbacks), self.step)
        return self.score()

    def prepare(self) -> bool:
        """Records the run, and returns whether it has yet to train: it may have reached `step` before a stop."""
        write_member(self.job.folder, self.member)
        with suppress(CanterError):
            return PolicyFile.read(RunFolder(self.job.folder).policy_path).step < self.step
        return True

    def score(self, traces: TraceCache | None = None) -> Score:
        score = self.job.score(traces)
        if self.step < self.member.steps:
            clear_outcome(self.job.folder)  # A report would take it for a finished run's.
        if not math.isfinite(score.mean):
            raise RunError(f"Its score is {score.mean}. Check the rewards of the environment that it is scored on.")
        return score
