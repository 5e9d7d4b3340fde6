"""Runs the rounds of a race in a pool of processes, and notes each score as it arrives."""

import copy
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from canter.accel.cpu.program import TraceCache
from canter.core.console import StopRequest
from canter.core.errors import CanterError, DivergedError, RunError, SettingError, warn
from canter.core.limits import MIDWAY_LEEWAY, excess
from canter.core.seeds import derive_seed
from canter.envs.contract import is_from_env
from canter.envs.factory import opened, parameters
from canter.envs.late_reward import with_late_reward
from canter.envs.stepping.envs import Envs
from canter.runs.config import Config
from canter.runs.folder import RunFolder
from canter.runs.log_tables import episode_columns
from canter.studies.auto.folder import RaceFolder
from canter.studies.auto.portfolio import TaskTraits
from canter.studies.auto.race import Candidate, Race, Round, RoundScore, allowance_for, next_round
from canter.studies.job import Job, estimated_score
from canter.studies.pools import open_pool
from canter.training.callbacks import Callback
from canter.training.checkpointer import RunParts
from canter.training.evaluator import Evaluator
from canter.training.messages import without_advice
from canter.training.sources.environments import EnvSource
from canter.training.train import train_alone, train_until
from canter.workers.pool import LostWorkerError, PackedCall, Pool, as_finished
from canter.workers.service import SAVING_SECONDS

_MOST_EPISODES = 500

_PROCESS_BYTES = 500_000_000

_traces_of_process = functools.cache(TraceCache)  # They outlast a job, and end with the race.


class Failure(NamedTuple):
    """A failure of one candidate, which leaves the others in the race."""

    problem: str
    step: int  # It got no further.


@dataclass(frozen=True)
class RoundJob:
    """One candidate's part in one round, as a worker is sent it: it trains up to a step, is saved, and is judged."""

    job: Job
    step: int
    judging_steps: int
    count_was_given: bool
    deadline: float | None  # By `time.time`, on which all processes agree.
    shares_traces: bool = False  # With the other jobs of its process.

    def run(self) -> RoundScore | Failure | None:
        """None if a callback or the deadline stopped it. An error that any candidate would meet is raised."""
        RunFolder(self.job.folder).wait_until_free(SAVING_SECONDS)  # After a kill, its last worker saves it.
        seconds = None if self.deadline is None else max(self.deadline - time.time(), 1e-3)
        try:
            with warnings.catch_warnings(record=True, action="default"), without_advice():  # The winner will warn.
                config = self.job.config(stop_after_seconds=seconds)
                if config.is_offline:
                    return self._train_offline(config)
                # A trace keeps its run's experience in memory, and a replay is too large for that.
                traces = _traces_of_process() if self.shares_traces and not config.needs().replay else None
                parts = train_until(self.step, config, copy.deepcopy(self.job.callbacks), self.count_was_given, traces)
                return None if parts.clock.stopped or parts.clock.step < self.step else self._judge(config, parts)
        except DivergedError as error:
            return Failure(f"It diverged. {error}", error.step)
        except SettingError as error:
            return Failure(str(error), self.step if RunFolder(self.job.folder).has_episodes else 0)
        except Exception as error:
            if isinstance(error, CanterError | OSError) or is_from_env(error):
                raise
            return Failure(f"{type(error).__name__}: {error}", self.step)

    def _train_offline(self, config: Config) -> RoundScore | Failure | None:
        """It is judged on the `eval_env` if there is one, and otherwise by the estimate that it ends with."""
        run = train_alone(config, copy.deepcopy(self.job.callbacks), False)
        if not run.finished:
            return None
        try:
            if config.eval_source is None:
                score = estimated_score(RunFolder(run.path)).mean
            else:
                score = run.metrics["eval_return"].dropna().iloc[-1]
        except RunError as error:
            return Failure(str(error), run.steps)
        return RoundScore(run.steps, [float(score)], [math.nan] * 4, 0, 0, 0)

    def _judge(self, config: Config, parts: RunParts) -> RoundScore:
        """On the environment of training, so that an `eval_env` stays held out, and on episodes of this round alone."""
        run, longest = config.run, parts.means.longest_episode
        allowance = allowance_for(self.judging_steps, longest, self.step)
        seed = derive_seed(run.seed, "judging", self.step)
        judging = replace(run, seed=seed, eval_episodes=_MOST_EPISODES, eval_max_steps=allowance)
        episodes = episode_columns(RunFolder(self.job.folder).episodes_path)
        with (
            parts.engine,
            parts.execution.running(),
            opened(config.tasks[0], seed=run.seed, options=run.env_options) as made,
        ):
            env = with_late_reward(made, run.late_reward, parts.source.groups[0].codec, run.info_keys)
            judge = Evaluator(env, copy.copy(parts.policy), judging, StopRequest())
            judge.choose_opponent(lambda: episodes)
            judged = judge.score(longest)
        assert isinstance(parts.source, EnvSource)
        assert isinstance(parts.source.envs, Envs)
        return RoundScore(
            step=parts.clock.step,
            returns=judged.returns.tolist(),
            training=_by_quarter(episodes, parts.clock.step),
            judging_steps=judge.steps_taken,
            replay_steps=parts.source.envs.steps_to_replay,
            longest_episode=longest,
            excess=excess(judged.costs, judged.limits, MIDWAY_LEEWAY),
        )


def _by_quarter(episodes: dict[str, np.ndarray], step: int) -> list[float]:
    quarters = np.ceil(episodes["step"] * 4 / step)
    parts = (episodes["return"][quarters == number] for number in (1, 2, 3, 4))
    return [float(part.mean()) if len(part) else math.nan for part in parts]


@dataclass(frozen=True)
class Rounds:
    race: Race
    folder: RaceFolder
    shared: Config
    task: TaskTraits
    deadline: float | None  # By `time.time`.
    say: Callable[[str], None]
    vectorize: bool = False

    @property
    def is_out_of_time(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline

    def run(self, title: str, job_of: Callable[[Candidate], Job], callbacks: Iterable[Callback]) -> Candidate | None:
        """Runs the rounds that are left. Returns the candidate that was stopped, if one was."""
        if (round_ := self._next()) is None:
            return None
        race, folder, copies = self.race, self.folder, tuple(filter(_can_be_copied, callbacks))
        jobs = {each: replace(job_of(each), callbacks=copies) for each in race.candidates}
        demands = [job.config().run for job in jobs.values()]
        limit = self._limit_on_jobs(jobs[race.candidates[0]])
        with open_pool(limit, None, folder.path, runs=demands, memory_each=self._memory_each()) as pool:
            self.say(
                f"{'Continuing' if any(each.scores for each in race.candidates) else 'Training'} {title} in "
                f"{folder.path}: {len(jobs)} candidates share {self.shared.run.steps:,} {self.shared.unit}, "
                f"{min(pool.size, len(jobs))} at a time"
            )
            try:
                while round_ is not None:
                    if stopped := self._run_round(pool, round_, jobs):
                        return stopped
                    folder.publish_leader(race)
                    round_ = self._next()
            except (KeyboardInterrupt, SystemExit):
                pool.close()
                folder.publish_leader(race)
                folder.say_how_to_continue()
                raise
            finally:
                _traces_of_process.cache_clear()
        return None

    def _next(self) -> Round | None:
        return next_round(self.race, self.shared.run.steps, self.shared.run.stop_at_return)

    def _memory_each(self) -> int:
        """The bytes that a candidate with a replay may take. A replay stops growing at its default size."""
        row_bytes = self.task.pixels + 4 * (self.task.size - self.task.pixels)
        return _PROCESS_BYTES + min(row_bytes * self.race.rounds[-1][1], 2**31)

    def _limit_on_jobs(self, job: Job) -> int | None:
        source = self.shared.source
        if source and not (self.race.jobs or source.id) and "index" in parameters(source.maker):
            self.say("Candidates take turns, since copies with one `index` may need one port. If not, give `jobs`.")
            return 1
        try:
            PackedCall.of(job.config, b"")
        except SettingError as error:
            self.say(f"Candidates take turns. {str(error).partition(' Create such objects')[0]}")
            return 1
        return self.race.jobs or None

    def _run_round(self, pool: Pool, round_: Round, jobs: Mapping[Candidate, Job]) -> Candidate | None:
        stopped: list[Candidate] = []

        def stages() -> Iterator[RoundJob]:
            for number, candidate in enumerate(round_.waiting):
                if stopped or (number and self.is_out_of_time):
                    stopped.append(candidate)
                    return
                counted = "num_envs" in self.race.settings
                yield RoundJob(
                    jobs[candidate], round_.step, round_.judging_steps, counted, self.deadline, self.vectorize
                )

        for stage, future in as_finished(pool, RoundJob.run, stages()):
            candidate = self.race.named(stage.job.folder.name)
            try:
                outcome = future.result()
            except LostWorkerError as error:
                outcome = Failure(str(error), round_.step)
            if outcome is None:
                stopped.append(candidate)
            else:
                self._note(candidate, outcome)
        return min(stopped, key=round_.waiting.index, default=None)

    def _note(self, candidate: Candidate, outcome: RoundScore | Failure) -> None:
        if isinstance(outcome, RoundScore):
            candidate.scores.append(outcome)
            self.say(f"  {candidate.name}: {outcome} at step {outcome.step:,}")
        else:
            candidate.problem, candidate.failed_at = outcome
            self.say(f"  {candidate.name} is dropped: {outcome.problem}")
        self.race.write(self.folder.run.race_path)


def _can_be_copied(callback: Callback) -> bool:
    try:
        copy.deepcopy(callback)
    except Exception as error:
        warn(f"{type(callback).__name__} cannot be copied ({error}), so it sees only the winner, after the race.")
        return False
    return True
