"""Trains a tuning's trials in a pool, and prunes those that fall behind.

A trial trains in stages. All its seeds pause at the same fixed steps and are scored there, so that pruning goes by the
mean of several seeds. Workers only train and score: the journal is touched by the user's process alone.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field, replace

from canter.core.errors import RunError
from canter.core.limits import MIDWAY_LEEWAY, excess
from canter.core.settings import settings_of
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder
from canter.studies.folder import Score, record_failure
from canter.studies.job import TrialJob
from canter.studies.seed_batches import TrialBatchJob
from canter.studies.settings import FIRST_TRIAL_SEED, TuningSettings
from canter.studies.tuning.journal import (
    Status,
    Trial,
    TrialJournal,
    TuningFolder,
)
from canter.studies.tuning.search_space import SearchSpace, show_settings
from canter.workers.pool import Pool, keep_busy

_STAGES = 3
_MOST_FAILURES_IN_A_ROW = 10


@dataclass
class _Stage:
    """A trial on its way to its next pause, with the scores of the seeds that have arrived."""

    trial: Trial
    pending: int  # Jobs that have not ended.
    scores: list[Score] = field(default_factory=list)
    problem: str = ""

    def outcome(self, is_last: bool) -> tuple[float, float]:
        """The mean return of its seeds, and how far their mean costs are over the limits."""
        limits = self.scores[0].limits
        costs = {name: statistics.fmean(each.costs[name] for each in self.scores) for name in limits}
        leeway = 0 if is_last else MIDWAY_LEEWAY
        return statistics.fmean(each.mean for each in self.scores), excess(costs, limits, leeway)


class Search:
    def __init__(
        self,
        folder: TuningFolder,
        journal: TrialJournal,
        space: SearchSpace,
        settings: TuningSettings,
        template: TrialJob,
    ) -> None:
        """Every job is made from `template`, which is a whole run with the default settings."""
        self._folder, self._journal, self._space = folder, journal, space
        self._settings, self._template = settings, template
        self._seeds = range(FIRST_TRIAL_SEED, FIRST_TRIAL_SEED + settings.seeds)
        self._steps, stages = template.member.steps, _STAGES if settings.prune else 1
        self._ends = [self._steps * stage // stages for stage in range(1, stages + 1)]
        trials = journal.trials()
        self._interrupted = deque(trial for trial in trials if trial.status == "running")
        self._undrawn = max(0, int(min(settings.trials, space.size)) - len(trials))
        self.total = len(trials) + self._undrawn
        self.done = len(trials) - len(self._interrupted)
        self._ready: deque[TrialJob] = deque()
        self._stages: dict[int, _Stage] = {}
        self._failures_in_a_row = 0

    def run(self, pool: Pool, most_members: int = 1) -> None:
        for batch, future in keep_busy(pool, TrialBatchJob.run, lambda: self._next_batch(pool.size, most_members)):
            trial_job, error = batch.seeds[0], future.exception()
            outcomes = [record_failure(each.job.folder, error) for each in batch.seeds] if error else future.result()
            stage = self._stages[number := trial_job.member.position]
            stage.pending -= len(outcomes)
            stage.scores += [each for each in outcomes if not isinstance(each, str)]
            if problems := [each for each in outcomes if isinstance(each, str)]:
                stage.problem = problems[0]
                others = deque(each for each in self._ready if each.member.position != number)
                stage.pending -= len(self._ready) - len(others)
                self._ready = others
            if stage.pending:
                continue
            del self._stages[number]
            if stage.problem:
                self._end(stage.trial, "failed", stage.problem)
            else:
                score, over = stage.outcome(is_last=trial_job.step >= self._steps)
                self._advance(self._journal.report(stage.trial, trial_job.step, score, over))

    def _next_batch(self, processes: int, most_members: int) -> TrialBatchJob | None:
        """A new trial is drawn only when no earlier one has a job waiting, so that the sampler knows more results."""
        while not self._ready and self._interrupted:
            self._advance(self._interrupted.popleft())
        while not self._ready and self._undrawn:
            self._undrawn -= 1
            self._advance(self._journal.ask(self._space, self._settings.seed))
        if not self._ready:
            return None
        # With fewer trials left than processes, each is divided among several.
        parts = max(math.ceil(processes / (self.total - self.done)), math.ceil(len(self._seeds) / most_members))
        seeds, size = [self._ready.popleft()], math.ceil(len(self._seeds) / parts)
        while len(seeds) < size and self._ready and self._ready[0].member.position == seeds[0].member.position:
            seeds.append(self._ready.popleft())
        return TrialBatchJob(tuple(seeds))

    def _advance(self, trial: Trial) -> None:
        if trial.step >= self._steps:
            self._end(trial, "finished")
        elif self._settings.prune and self._journal.is_behind(trial):
            self._end(trial, "pruned")
        else:
            try:
                self._queue_stage(trial)
            except (ValueError, AssertionError) as error:  # A combination that the checks at the start did not meet.
                self._end(trial, "failed", f"Its settings are not valid together. {error}")

    def _queue_stage(self, trial: Trial) -> None:
        known, template = settings_of(type(self._space.base)), self._template
        tuned = {name: known[name].read(value) for name, value in self._space.settings_at(trial.point).items()}
        step = min(end for end in self._ends if end > trial.step)
        for seed in self._seeds:
            settings = {**template.job.settings, **tuned, "seed": seed}
            job = replace(template.job, folder=self._folder.run_path(trial.number, seed), settings=settings)
            self._ready.append(
                TrialJob(job, replace(template.member, method=trial.name, seed=seed, position=trial.number), step)
            )
        self._stages[trial.number] = _Stage(trial, len(self._seeds))

    def _end(self, trial: Trial, status: Status, problem: str = "") -> None:
        trial = self._journal.end(trial, status, problem)
        for seed in self._seeds:  # No run of it is continued, and replay buffers would fill the disk.
            Checkpoints(RunFolder(self._folder.run_path(trial.number, seed)).checkpoints_path).remove()
        self.done += 1
        self._settings.say(f"[{self.done}/{self.total}] {trial}  ({show_settings(self._space.values_at(trial.point))})")
        self._failures_in_a_row = self._failures_in_a_row + 1 if status == "failed" else 0
        if self._failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
            raise RunError(
                f"{_MOST_FAILURES_IN_A_ROW} trials failed in a row, so the search stops. Mend the cause or narrow the "
                f"space; each failed run in {self._folder.runs_path} has its own. The last was: {problem}"
            )
