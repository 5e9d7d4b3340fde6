"""With `vectorize`: sorts a study's runs into cohorts, and trains and scores each in one process."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from canter.accel.kin import Kin
from canter.core.errors import SettingError
from canter.runs.checkpoints import Checkpoints
from canter.runs.config import resolve_config
from canter.runs.folder import RunFolder
from canter.studies.job import Job
from canter.studies.member import Score, record_failure
from canter.studies.plan import Planned
from canter.training.cohort import train_together
from canter.training.commons import cohort_of, slots_each
from canter.training.session import without_advice

MOST_MEMBERS = 32  # Each keeps files open, and more would gain nothing.


@dataclass(frozen=True)
class CohortJob:
    jobs: tuple[Job, ...]

    @property
    def folder(self) -> Path:
        return self.jobs[0].folder

    def run(self) -> list[Score | str]:
        """Each run's score, or why it failed."""
        configs = [resolve_config(job.algorithm, job.env, job.keywords()) for job in self.jobs]
        callbacks, kin = [copy.deepcopy(job.callbacks) for job in self.jobs], Kin()
        with without_advice():
            failures = train_together(configs, callbacks, "num_envs" in self.jobs[0].settings, kin)
        outcomes: list[Score | str] = []
        for job, failure in zip(self.jobs, failures, strict=True):
            try:
                outcomes.append(record_failure(job.folder, failure) if failure else job.score(kin))
            except Exception as error:
                outcomes.append(record_failure(job.folder, error))
        return outcomes


def check_vectorizable(runs: Sequence[Planned]) -> None:
    for config in filter(None, (cell.config for cell in {run.cell for run in runs})):
        for name in ("asynchronous", "env_workers", "late_reward"):
            if getattr(config.run, name):
                raise SettingError(
                    f"vectorize cannot combine with {name}, which gives each run threads or processes of its own. "
                    "Leave one of them out."
                )


def into_cohorts(runs: Sequence[Planned], processes: int) -> list[list[Planned]]:
    """Enough to keep the processes busy. Runs that have shared an environment stay together."""
    settled: dict[Hashable, list[Planned]] = {}
    free: dict[Hashable, list[Planned]] = {}
    for run in runs:
        kind, earlier = _kind(run), _earlier_cohort(run)
        (settled.setdefault((kind, earlier), []) if earlier else free.setdefault(kind, [])).append(run)
    cohorts, parts_each = list(settled.values()), processes // math.gcd(processes, len(free))
    for alike in free.values():
        parts = min(len(alike), parts_each * math.ceil(len(alike) / (parts_each * MOST_MEMBERS)))
        cohorts += [alike[len(alike) * part // parts : len(alike) * (part + 1) // parts] for part in range(parts)]
    return cohorts


def _kind(run: Planned) -> Hashable:
    assert run.cell.config is not None
    schedules = run.cell.config.agent.schedules()
    fixed = {name: value for name, value in run.member.grid.items() if name not in schedules}
    return run.member.method, run.member.env, repr(fixed), tuple(schedules)


def _earlier_cohort(run: Planned) -> str | None:
    assert run.cell.config is not None
    return cohort_of(Checkpoints(RunFolder(run.folder).checkpoints_path)) if slots_each(run.cell.config) else None
