"""Compares the planned runs with what the study's folder holds, and prepares that folder for them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from canter.core.errors import CanterError, FormatError, RunError, SettingError
from canter.runs.checkpoints import Checkpoints
from canter.runs.config_file import read_config
from canter.runs.files import DamagedFileError
from canter.runs.fingerprint import CodeWatch
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile
from canter.runs.settings import RunSettings
from canter.studies.folder import (
    Score,
    clear_outcome,
    move_aside,
    read_failure,
    read_member,
    read_score,
    write_member,
)
from canter.studies.job import BaselineJob, Job
from canter.studies.planning.plan import PlannedRun
from canter.training import resuming

State = Literal["new", "started", "failed", "trained", "finished"]
"""A trained run lacks only the score that is now asked for."""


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
        own = f'{{"{run.member.method}": {{"algorithm": ..., "restart": True}}}}'
        error.add_note(f"To keep the other methods' runs, restart only this one: {own}, or in its table of the file.")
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
