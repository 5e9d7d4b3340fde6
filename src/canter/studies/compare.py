"""Runs a study: algorithms x environments x a grid of settings x seeds."""

import importlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from canter.accel.devices import check_device
from canter.analysis.formatting import counted
from canter.core.console import say, show
from canter.core.errors import SettingError, warn
from canter.core.ranks import refuse_torchrun
from canter.core.settings import settings_of
from canter.evaluation.evaluate import show_return
from canter.runs.settings import RunSettings
from canter.studies.folder import (
    Score,
    StudyQuestion,
    check_out,
    make_default_out,
    make_folder,
    record_failure,
    write_question,
)
from canter.studies.job import BaselineJob, Job
from canter.studies.planning.dry_run import dry_run_each, kind_of
from canter.studies.planning.outline import outline
from canter.studies.planning.plan import PlannedRun, plan
from canter.studies.planning.states import State, move_restarted_aside, register, state_of
from canter.studies.pools import open_pool
from canter.studies.progress import StudyProgress
from canter.studies.seed_batches import SeedBatchJob, check_vectorizable, into_seed_batches
from canter.studies.settings import StudySettings
from canter.training.callbacks import Callback, Callbacks
from canter.workers.pool import Pool, as_finished

if TYPE_CHECKING:
    from canter.studies.reporting.study import Study

_NO_FOLDER = Path("runs", ".no-study")  # Stands in for a default `out` until that folder is made.


def compare(algorithms: Any, envs: Any = None, **settings: Any) -> "Study | None":
    """Trains each algorithm on each environment with several seeds, and scores the policies on the same episodes.

    `algorithms` lists names, agent classes and baselines, which are "random" or any callable from an observation to
    an action. `envs` is one environment or a list, in which an inner list is a curriculum. Either may be a dict from
    labels to those, or to dicts with settings of their own: `{"Double": {"algorithm": "dqn", "double": True}}`.

    The keywords are those of `train`, with `seeds`, `grid={"lr": [1e-3, 3e-4]}`, `jobs`, `scheduler` and the rest that
    `canter study --help` lists. `against="ppo"` tests the other methods only against that one, and `score` judges by
    the "area" under the learning curve or by a logged number. The same call with the same `out` skips what is
    finished and resumes the rest.

    `grid={"env_kwargs.size": [4, 8]}` varies one argument of an environment. Each run gets its own copies of any
    `callbacks`, and each seed its own copy of a baseline. With `dry_run`, nothing is returned.
    """
    callbacks = settings.pop("callbacks", ())
    launch = Launch(algorithms, envs, settings, callbacks=callbacks)
    if launch.settings.dry_run:
        show(launch.listing())
        return None
    launch.run()
    return launch.study()


class _Task(NamedTuple):
    """One call to the pool, and the runs that it is for."""

    runs: list[PlannedRun]
    job: Job | BaselineJob | SeedBatchJob


class Launch:
    """A study that is ready to run. Building it checks everything, and writes nothing in `out`.

    The tables of methods and environments override the `shared` settings, and `overrides` override them all.
    `stored` takes the place of the defaults, for a method that has no earlier runs. Without `share_envs`, the members
    of a seed batch have their own vector environments, so that `vectorize` changes no result.
    """

    def __init__(
        self,
        algorithms: Any,
        envs: Any,
        shared: Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = (),
        stored: Mapping[str, Any] | None = None,
        share_envs: bool = True,
    ) -> None:
        refuse_torchrun("A study")
        self._share_envs = share_envs
        shared, overrides = dict(shared), dict(overrides or {})
        own: dict[str, Any] = {}
        for given in (shared, overrides):
            own |= {name: given.pop(name) for name in settings_of(StudySettings) if name in given}
        self.settings = settings = StudySettings(**own)
        self.failures: list[PlannedRun] = []
        self.out = _NO_FOLDER if settings.out is None else Path(settings.out).expanduser()
        check_out(self.out, "study")
        pairings = outline(algorithms, envs, shared, overrides)
        runs = plan(pairings, self.out, tuple(Callbacks(callbacks).named.values()), stored)
        self.question = self._question_for(runs)
        self._score_unchecked = {run.member.method for run in runs if not run.member.baseline}
        self.runs = runs if settings.index is None else [self._run_at(runs, settings.index)]
        self.states: dict[PlannedRun, State] = {
            run: "new" if settings.out is None else state_of(run) for run in self.runs
        }
        if settings.vectorize:
            check_vectorizable(self.runs)
        self._demands = dry_run_each(self.runs, elsewhere=settings.dry_run or settings.scheduler is not None)

    def _question_for(self, runs: Sequence[PlannedRun]) -> StudyQuestion:
        if self.settings.against is None and self.settings.score is None:
            return StudyQuestion()
        from canter.studies.reporting.question import names_of, resolve_question  # pandas is slow to import.

        names = [names_of(cell.member) for cell in dict.fromkeys(run.cell for run in runs)]
        known = dict.fromkeys(name for each in names for name in each)
        question = resolve_question(self.settings, StudyQuestion(), known)
        if all(set(each) & set(question.against) for each in names):
            raise SettingError(
                f"against={self.settings.against!r} leaves no other method to test. Add one, or name one point of a "
                'grid, as in "dqn (lr=0.001)".'
            )
        return question

    def _run_at(self, runs: Sequence[PlannedRun], index: int) -> PlannedRun:
        if index >= len(runs):
            raise SettingError(f"index={index} is not valid: the study's runs are numbered from 0 to {len(runs) - 1}.")
        if self.settings.out is None:
            raise SettingError(f"index={index} needs `out`, the folder that all the jobs share.")
        if runs[index].cell.restart:
            raise SettingError("With index, restart would move the other jobs' runs aside. Choose another `out`.")
        return runs[index]

    def listing(self) -> str:
        """What a dry run prints: each run with its number and state."""
        numbered = enumerate(self.runs, self.settings.index or 0)
        lines = [
            f"{number:>5}  {self.states[run]:<8}  {run.member.title}"
            + ("" if run.member.baseline else f", {run.member.steps:,} steps")
            for number, run in numbered
        ]
        return "\n".join([*lines, *self._kept_notes(), self._headline()])

    def run(self) -> None:
        if self.settings.scheduler is None:
            for device in {each.device for each in self.demands()} - {"auto"}:
                check_device(device)
        self._make_folder()
        waiting = self._waiting
        jobs = self.settings.jobs if self.settings.index is None else 1
        needs = list({(run.member.method, run.member.env): run.cell.job for run in waiting}.values())
        scheduler = self.settings.scheduler if waiting else None
        with open_pool(jobs, scheduler, self.out, needs, self.demands(), self.memory_each) as pool:
            aside = move_restarted_aside(self.out, self.runs)
            for run in self.runs:
                register(run, self.states[run])
            write_question(self.out, self.question)
            progress = StudyProgress(self.runs, waiting, self.settings.progress)
            if aside:
                progress.say(f"The earlier runs are now in {aside}.")
            for note in self._kept_notes():
                progress.say(note)
            tasks = self._tasks(waiting, pool.size)
            at_once = sum(len(task.runs) for task in tasks[: pool.size])
            progress.say(self._headline() + (f", {at_once} at a time" if waiting else ""))
            if waiting:
                self._run_tasks(tasks, pool, progress)

    def _tasks(self, waiting: Sequence[PlannedRun], processes: int) -> list[_Task]:
        untrained = {run for run in waiting if not run.member.baseline and self.states[run] != "trained"}
        seed_batches = (
            into_seed_batches(self.runs, untrained, max(1, processes), self._share_envs)
            if self.settings.vectorize
            else []
        )
        batched = {run for members in seed_batches for run in members}
        together = [_Task(members, SeedBatchJob.of(members, self._share_envs)) for members in seed_batches]
        return together + [_Task([run], self._job_of(run)) for run in waiting if run not in batched]

    def _job_of(self, run: PlannedRun) -> Job | BaselineJob:
        job = run.job
        return replace(job, trained=self.states[run] == "trained") if isinstance(job, Job) else job

    def _run_tasks(self, tasks: Sequence[_Task], pool: Pool, progress: StudyProgress) -> None:
        by_folder = {task.job.folder: task for task in tasks}

        def jobs() -> Iterator[Job | BaselineJob | SeedBatchJob]:
            for task in tasks:
                for run in task.runs:
                    progress.start(run)
                yield task.job

        if pool.size > 1:  # The statistics take seconds to import, and this process has nothing else to do.
            threading.Thread(target=importlib.import_module, args=["canter.studies.reporting.study"]).start()
        try:
            with progress.showing():
                for job, future in as_finished(pool, methodcaller("run"), jobs()):
                    self._record_end(by_folder[job.folder], future, progress)
        except (KeyboardInterrupt, SystemExit):
            say(
                f"Stopping with {progress.finished:,} of {progress.total:,} runs finished; those in progress save "
                f"themselves. To continue, run the same again with out={str(self.out)!r}."
            )
            raise

    def demands(self) -> list[RunSettings]:
        """The settings of the waiting runs, by which a pool is sized. A device of "auto" is resolved if it can be."""
        return [
            replace(cell.config.run, device=self._demands[kind_of(cell)].device)
            for cell in {run.cell for run in self._waiting}
            if cell.config is not None
        ]

    @property
    def memory_each(self) -> int:
        """The most bytes that a waiting run will take."""
        return max((self._demands[kind_of(run.cell)].memory for run in self._waiting if run.cell.config), default=0)

    @property
    def _waiting(self) -> list[PlannedRun]:
        return [run for run in self.runs if self.states[run] != "finished"]

    def study(self) -> "Study":
        from canter.studies.reporting.study import Study  # The runs do not wait for the statistics to be imported.

        return Study(self.out, [run.folder for run in self.runs])

    def _kept_notes(self) -> list[str]:
        """Names the stored settings that are kept although the defaults differ."""
        cells = dict.fromkeys(run.cell for run in self.runs)
        kept = ((cell.member, cell.config.describe_kept()) for cell in cells if cell.config)
        notes = (
            f"{each.method} on {each.env}, as stored, since none were given: {text}" for each, text in kept if text
        )
        return list(dict.fromkeys(notes))

    def _headline(self) -> str:
        place = "" if self.settings.dry_run and self.settings.out is None else f" in {self.out}"
        count, left = len(self.runs), len(self._waiting)
        return f"{counted(count, 'run')}{place}: {count - left:,} finished, {left:,} to go"

    def _make_folder(self) -> None:
        if self.settings.out is None:
            self.out = make_default_out("study")
            self.runs = [replace(run, folder=self.out / run.member.place) for run in self.runs]
            self.states = dict.fromkeys(self.runs, "new")
        make_folder(self.out)

    def _record_end(self, task: _Task, future: Future[Any], progress: StudyProgress) -> None:
        outcomes: list[Score | str]  # For each run, its score or why it failed.
        if error := future.exception():
            outcomes = [record_failure(run.folder, error) for run in task.runs]
        else:
            outcomes = future.result() if isinstance(task.job, SeedBatchJob) else [future.result()]
        for run, outcome in zip(task.runs, outcomes, strict=True):
            progress.end(run, failed=isinstance(outcome, str))
            if isinstance(outcome, str):
                self.failures.append(run)
                warn(f"{run.member.title} failed: {outcome}")
            else:
                progress.say(f"{run.member.title}: return {show_return(outcome.mean)}")
                self._check_logs_score(run)

    def _check_logs_score(self, run: PlannedRun) -> None:
        """Only a finished run shows what a method logs, and the study's end would be late for a misspelt score."""
        if self.settings.score is None or run.member.method not in self._score_unchecked:
            return
        from canter.studies.reporting.question import ScoreSpec, advice_on
        from canter.studies.reporting.results import read_result

        self._score_unchecked.remove(run.member.method)
        score, result = self.settings.score, read_result(run.folder)
        if not ScoreSpec.of(score).scored(result).has_score:
            warn(f"{run.member.title} has logged nothing for score={score!r}.{advice_on(score, [result])}")
