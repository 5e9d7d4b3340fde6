"""With `vectorize`: sorts runs into seed batches, and trains and scores each batch in one process."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from canter.accel.cpu.program import TraceCache
from canter.core.errors import SettingError
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder
from canter.studies.folder import Score, record_failure
from canter.studies.job import Job, TrialJob
from canter.studies.planning.plan import PlannedRun
from canter.training.execution.seed_batch import train_together
from canter.training.messages import without_advice
from canter.training.sources.shared import seed_batch_of, slots_each

MOST_MEMBERS = 32  # Each keeps files open, and more would gain nothing.


@dataclass(frozen=True)
class SeedBatchJob:
    jobs: tuple[Job, ...]
    share_envs: bool

    @classmethod
    def of(cls, runs: Sequence[PlannedRun], share_envs: bool) -> Self:
        return cls(tuple(cast(Job, run.job) for run in runs), share_envs)  # No baseline is in a seed batch.

    @property
    def folder(self) -> Path:
        return self.jobs[0].folder

    def run(self) -> list[Score | str]:
        """Each run's score, or why it failed."""
        traces = TraceCache()
        failures = _train(self.jobs, traces, share_envs=self.share_envs)
        return [_outcome(job.folder, failures, job.score, traces) for job in self.jobs]


@dataclass(frozen=True)
class TrialBatchJob:
    """Seeds of one trial, up to the end of a stage. Each has its own environments, so the grouping changes no score."""

    seeds: tuple[TrialJob, ...]

    def run(self) -> list[Score | str]:
        """Each seed's score, or why it failed."""
        if len(self.seeds) == 1:
            return [self.seeds[0].run()]
        behind, traces = [each.job for each in self.seeds if each.prepare()], TraceCache()
        failures = _train(behind, traces, share_envs=False, pause_step=self.seeds[0].step) if behind else {}
        return [_outcome(each.job.folder, failures, each.score, traces) for each in self.seeds]


def _train(jobs: Sequence[Job], traces: TraceCache, **options: Any) -> dict[Path, Exception]:
    """Trains the runs side by side, and returns their failures by folder."""
    configs, callbacks = [job.config() for job in jobs], [copy.deepcopy(job.callbacks) for job in jobs]
    with without_advice():
        failures = train_together(configs, callbacks, "num_envs" in jobs[0].settings, traces, **options)
    return {job.folder: failure for job, failure in zip(jobs, failures, strict=True) if failure is not None}


def _outcome(
    folder: Path, failures: dict[Path, Exception], score: Callable[[TraceCache], Score], traces: TraceCache
) -> Score | str:
    try:
        return record_failure(folder, failures[folder]) if folder in failures else score(traces)
    except Exception as error:
        return record_failure(folder, error)


def check_vectorizable(runs: Sequence[PlannedRun]) -> None:
    for config in filter(None, (cell.config for cell in {run.cell for run in runs})):
        if config.is_offline:
            raise SettingError("vectorize shares environments, and a run on data alone has none. Leave it out.")
        for name in ("asynchronous", "env_workers", "late_reward"):
            if getattr(config.run, name) not in (None, 0, "auto"):
                raise SettingError(
                    f"vectorize cannot combine with {name}, which gives each run threads or processes of its own. "
                    "Leave one of them out."
                )


def into_seed_batches(
    runs: Sequence[PlannedRun], untrained: Collection[PlannedRun], processes: int, share_envs: bool = True
) -> list[list[PlannedRun]]:
    """Groups those of the study's `runs` that are `untrained`.

    Runs that share a vector environment get their episodes from it, so their grouping must not depend on interruptions:
    one that has started stays in its seed batch, and new ones are grouped as if all of `runs` were new. One that
    started on a vector environment of its own is in no seed batch.
    """
    sharing = [run for run in runs if share_envs and run.cell.config and slots_each(run.cell.config)]
    resuming: dict[Hashable, list[PlannedRun]] = {}
    new = set()
    for run in filter(untrained.__contains__, sharing):
        checkpoints = Checkpoints(RunFolder(run.folder).checkpoints_path)
        if not checkpoints.steps():
            new.add(run)
        elif earlier := seed_batch_of(checkpoints):
            resuming.setdefault((_kind(run), earlier), []).append(run)
    starting = ([run for run in members if run in new] for members in _divide(sharing, processes))
    others = set(untrained).difference(sharing)
    return [*resuming.values(), *filter(None, starting), *_divide([run for run in runs if run in others], processes)]


def _divide(runs: Sequence[PlannedRun], processes: int) -> list[list[PlannedRun]]:
    """Into enough seed batches to keep the processes busy."""
    kinds: dict[Hashable, list[PlannedRun]] = {}
    for run in runs:
        kinds.setdefault(_kind(run), []).append(run)
    seed_batches, parts_each = [], processes // math.gcd(processes, len(kinds))
    for alike in kinds.values():
        parts = min(len(alike), parts_each * math.ceil(len(alike) / (parts_each * MOST_MEMBERS)))
        seed_batches += [alike[len(alike) * part // parts : len(alike) * (part + 1) // parts] for part in range(parts)]
    return seed_batches


def _kind(run: PlannedRun) -> Hashable:
    """Equal for runs that differ only in their seed and in the values of schedules."""
    assert run.cell.config is not None
    schedules = run.cell.config.agent.schedules()
    fixed = {name: value for name, value in run.member.grid.items() if name not in schedules}
    return run.member.method, run.member.env, repr(fixed), tuple(schedules)
