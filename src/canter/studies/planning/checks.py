"""Checks the planned runs before any starts: against what the study's folder holds, and by a dry run.

The dry run takes one step of each kind of run in a temporary folder, to find errors that show only once it is built.
"""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from canter.core.errors import CanterError, EnvError, FormatError, RunError, SettingError
from canter.envs.factory import AnyEnv
from canter.evaluation.seating import seat
from canter.policies.policy import Policy
from canter.runs.checkpoints import Checkpoints
from canter.runs.config_file import RunRecord, read_config
from canter.runs.files import DamagedFileError
from canter.runs.fingerprint import CodeWatch
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile
from canter.runs.settings import RunSettings
from canter.studies.folder import (
    Score,
    cell_title,
    clear_outcome,
    move_aside,
    read_failure,
    read_member,
    read_score,
    write_member,
)
from canter.studies.job import BaselineJob, Job, scoring_env
from canter.studies.planning.plan import GridCell, PlannedRun
from canter.tracking.tracker import require_tracker
from canter.training import resuming
from canter.training.callbacks import Callback, Training
from canter.training.checkpointer import RunParts
from canter.training.choices import choose, gpu_pays

State = Literal["new", "started", "failed", "trained", "finished"]
"""A trained run lacks only the score that is now asked for."""

Kind = tuple[str, str, str]  # A method, an environment, and the device that is asked for.

_SMALL_REPLAY = 10_000
_MOST_OF_A_KIND = 32
_PROCESS_BYTES = 400_000_000
_COPIES_OF_DATA = 4  # While they are read.


def state_of(run: PlannedRun) -> State:
    """How far the run has got. Raises an error if its folder holds a run with other settings or other code."""
    if run.cell.restart:
        return "new"
    folder, job, score = RunFolder(run.folder), run.cell.job, _readable_score(run)
    unfinished: State = "failed" if read_failure(run.folder) else "started" if folder.has_run else "new"
    if isinstance(job, BaselineJob):
        if folder.has_run:
            raise RunError(f"{run.folder} holds a trained run. Give the baseline {run.member.method} another label.")
        return (
            "finished" if score and job.scoring.matches(score) and score.fingerprint == job.fingerprint else unfinished
        )
    if not (folder.has_run or folder.has_episodes):
        return unfinished
    if _check_same_run(run, job) != run.member.steps or not folder.has_run:
        return unfinished
    if score is not None:
        return "finished" if job.scoring.matches(score) else "trained"
    return "trained" if unfinished == "started" and _has_final_policy(run) else unfinished


def _has_final_policy(run: PlannedRun) -> bool:
    try:
        return PolicyFile.read(RunFolder(run.folder).policy_path).step >= run.member.steps
    except CanterError:
        return False


def _readable_score(run: PlannedRun) -> Score | None:
    try:
        return read_score(run.folder)
    except DamagedFileError:  # It is made again from the policy.
        return None


def _check_same_run(run: PlannedRun, job: Job) -> int | None:
    """Returns the `steps` that the stored run was given, or None if its config.toml cannot be read."""
    folder, config = RunFolder(run.folder), run.config
    assert config is not None
    try:
        stored, record = read_config(folder.config_path)
    except (FormatError, SettingError):  # The run itself may find a copy in a checkpoint, or else fails alone.
        return None
    try:
        resuming.check_same_settings(folder, stored, record, config)
        if folder.has_run:  # One that died before its first checkpoint starts again, with code that may be mended.
            resuming.check_same_code(folder, record, config, CodeWatch(config, job.callbacks).fingerprints)
    except RunError as error:
        error.add_note(f"In the table of {run.member.method} alone, restart keeps the other methods' runs.")
        raise
    if (target := RunSettings(stop_at_return=stored.get("stop_at_return")).stop_at_return) != config.run.stop_at_return:
        raise RunError(
            f"{run.folder} was trained with stop_at_return={target}, so it cannot stand for a run with "
            f"{config.run.stop_at_return}. Leave the setting out, or choose another `out`."
        )
    budget, taken = stored.get("steps"), max(Checkpoints(folder.checkpoints_path).steps(), default=0)
    if isinstance(budget, int) and min(budget, taken) > config.run.steps:
        raise RunError(
            f"{run.folder} has taken {taken:,} steps, so it cannot stand for a run of {config.run.steps:,}. "
            f"Ask for steps={budget} again, or choose another `out`."
        )
    return budget


def move_restarted_aside(out: Path, runs: Sequence[PlannedRun]) -> Path | None:
    """Moves the earlier runs of the methods that restart to a sibling of `out`, where no report on it meets them."""
    of_methods = {out.joinpath(*run.member.place.parts[:2]) for run in runs if run.cell.restart}
    if not (used := sorted(filter(Path.exists, of_methods))):
        return None
    for folder in used:
        for config in folder.rglob("config.toml"):
            RunFolder.claim(config.parent, "", restart=False).release()  # Refuses a run that is in progress.
    return move_aside(out, used)


def register(run: PlannedRun, state: State) -> None:
    """Records the run in the study's folder, so that a report knows of it before it starts."""
    with suppress(DamagedFileError):
        if state == "finished" and read_member(run.folder) == run.member:
            return
    write_member(run.folder, run.member)
    if state != "finished":
        clear_outcome(run.folder)


class Demand(NamedTuple):
    device: str
    memory: int = 0  # Bytes, once its replay has filled.


def kind_of(cell: GridCell) -> Kind:
    return cell.member.method, cell.member.env, cell.config.run.device if cell.config else ""


def dry_run_each(runs: Iterable[PlannedRun], elsewhere: bool) -> dict[Kind, Demand]:
    """Returns what each kind needs of a machine. With `elsewhere`, the runs need not fit this machine.

    For each trait one run is tried: a stored one if there is any, so that changed data in the environment is noticed.
    """
    first: dict[Any, PlannedRun] = {}
    stored: dict[Any, PlannedRun] = {}
    for run in runs:
        if run.cell.config is not None and (traits := [each for each in _traits(run.cell) if each not in stored]):
            for trait in traits:
                first.setdefault(trait, run)
            if _record_of(run):
                stored.update(dict.fromkeys(traits, run))
    demands: dict[Kind, Demand] = {}
    counts: Counter[Kind] = Counter()
    with warnings.catch_warnings(action="ignore"):  # The runs give their own.
        for run in dict.fromkeys((first | stored).values()):
            counts[kind := kind_of(run.cell)] += 1
            if counts[kind] <= _MOST_OF_A_KIND:
                found = _dry_run(run, elsewhere)
                demands[kind] = max(demands.get(kind, found), found, key=lambda each: each.memory)
    return demands


def _traits(cell: GridCell) -> list[Any]:
    """Its kind, and each of its grid's values that may change what is built. A rate or a weight does not."""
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
