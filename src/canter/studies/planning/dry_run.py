"""Takes one real step of each kind of run, in a temporary folder, before a study writes anything.

That finds the errors which show only once a run is built, without repeating any check of `train`. It also shows which
device and how much memory each kind of run will need.
"""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from canter.core.errors import CanterError, EnvError, FormatError, RunError, SettingError
from canter.envs.factory import AnyEnv
from canter.evaluation.seating import seat
from canter.policies.policy import Policy
from canter.runs.config_file import RunRecord, read_config
from canter.runs.folder import RunFolder
from canter.studies.folder import (
    cell_title,
)
from canter.studies.job import Job, scoring_env
from canter.studies.planning.plan import GridCell, PlannedRun
from canter.tracking.tracker import require_tracker
from canter.training import resuming
from canter.training.callbacks import Callback, Training
from canter.training.checkpointer import RunParts
from canter.training.choices import choose, gpu_pays

Kind = tuple[str, str, str]  # A method, an environment, and the device that is asked for.

_SMALL_REPLAY = 10_000  # Stands in for a replay that need not fit this machine.
_MOST_OF_A_KIND = 32  # Dry runs.
_PROCESS_BYTES = 400_000_000
_COPIES_OF_DATA = 4  # While they are read.


class Demand(NamedTuple):
    """What a run needs of a machine."""

    device: str
    memory: int = 0  # Bytes, once its replay has filled.


def kind_of(cell: GridCell) -> Kind:
    return cell.member.method, cell.member.env, cell.config.run.device if cell.config else ""


def dry_run_each(runs: Iterable[PlannedRun], elsewhere: bool) -> dict[Kind, Demand]:
    """Returns what each kind needs of a machine. With `elsewhere`, the runs need not fit this machine.

    One run of each variant is tried: a stored one if there is any, so that a change in the environment is noticed.
    """
    first: dict[Any, PlannedRun] = {}
    stored: dict[Any, PlannedRun] = {}
    for run in runs:
        if run.cell.config is not None and (variants := [each for each in _variants(run.cell) if each not in stored]):
            for variant in variants:
                first.setdefault(variant, run)
            if _record_of(run):
                stored.update(dict.fromkeys(variants, run))
    demands: dict[Kind, Demand] = {}
    counts: Counter[Kind] = Counter()
    with warnings.catch_warnings(action="ignore"):  # The runs give their own.
        for run in dict.fromkeys((first | stored).values()):
            counts[kind := kind_of(run.cell)] += 1
            if counts[kind] <= _MOST_OF_A_KIND:
                found = _dry_run(run, elsewhere)
                demands[kind] = max(demands.get(kind, found), found, key=lambda each: each.memory)
    return demands


def _variants(cell: GridCell) -> list[Any]:
    """What needs a dry run: the cell's kind, and each grid value that may change what is built, as a rate cannot."""
    kind, grid = kind_of(cell), cell.member.grid
    return [kind, *((kind, name, str(grid[name])) for name in grid if "." in name or not isinstance(grid[name], float))]


def _record_of(run: PlannedRun) -> RunRecord | None:
    folder = RunFolder(run.folder)
    with suppress(FormatError, SettingError):
        return read_config(folder.config_path)[1] if folder.has_run and not run.cell.restart else None
    return None


def _dry_run(run: PlannedRun, elsewhere: bool) -> Demand:
    config, job, record = run.config, run.job, _record_of(run)
    assert config is not None
    assert isinstance(job, Job)
    require_tracker(config.run.track)
    needs = config.agent.needs()
    changes: dict[str, Any] = {"init_from": None} if record else {}
    changes |= {"cloning_updates": 0} if config.is_taught else {}
    if (elsewhere or record) and not config.is_offline:
        changes["env_workers"] = min(config.run.fixed_env_workers, 1)
        if needs.replay and needs.replay.capacity:
            enough = max(_SMALL_REPLAY, needs.replay.warmup_steps, needs.batch_size)
            changes["replay_capacity"] = min(needs.replay.capacity, enough)
    try:
        parts = _take_one_step(job, changes)
        if config.eval_source is not None:
            with scoring_env(job.env, config.run) as env:
                _check_can_be_scored(parts.policy, env)
    except Exception as error:
        if isinstance(error, CanterError) and not isinstance(error, EnvError | RunError):
            title = cell_title(run.member.method, run.member.grid, run.member.env)
            raise SettingError(f"{error}\nThis is for {title}.") from None
        return Demand(config.run.device)  # No setting is wrong. The run will meet this itself, and fail alone.
    if record is not None:
        folder = RunFolder(run.folder)
        resuming.check_same_spaces(folder, record, parts.source)
        resuming.check_same_logs(folder, record, parts.groups[0].data)
        resuming.check_same_data(folder, record, parts.source, lambda: _take_one_step(job, changes).source.fingerprint)
    agent, streams = next(iter(parts.agents.values())), len(parts.source.time_step.first)
    is_left_open = elsewhere and config.run.device == "auto" and gpu_pays(config, agent, streams)
    device = "auto" if is_left_open else choose(config, agent, streams).device  # Its workers may have GPUs.
    capacity = needs.replay.capacity if needs.replay else None
    replays = (each.row_bytes * min(capacity or each.capacity, config.run.steps) for each in parts.storages)
    logged = (each.data.storage.row_bytes * each.data.storage.stop for each in parts.groups if each.data)
    return Demand(device, _PROCESS_BYTES + sum(replays) + _COPIES_OF_DATA * sum(logged))


def _check_can_be_scored(policy: Policy, env: AnyEnv) -> None:
    try:
        seat(policy, env, seed=0)
    except CanterError as error:
        raise SettingError(f"Its policy could not be scored. {error}") from None


class _Stopped(Exception):
    pass


class _StopAtFirstStep(Callback):
    parts: RunParts

    def on_step(self, training: Training) -> None:
        self.parts = training.parts
        raise _Stopped


def _take_one_step(job: Job, changes: dict[str, Any]) -> RunParts:
    stopper = _StopAtFirstStep()
    with tempfile.TemporaryDirectory() as out, suppress(_Stopped):
        job.train([stopper], **changes, out=out, device="cpu", compile="off", track=None)
    return stopper.parts
