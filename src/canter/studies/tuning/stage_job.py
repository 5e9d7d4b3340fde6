"""The part of a tuning that a worker is sent. It does not import Optuna, so workers need not have that."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from canter.core.errors import CanterError, RunError
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile
from canter.studies.job import Job
from canter.studies.member import Member, clear_outcome, write_member
from canter.training.callbacks import Callback, Training


class _Pause(Callback):
    """Schedules still span the whole run, so one that is paused and continued equals one that never was."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step(self, training: Training) -> None:
        if training.step >= self.step:
            training.stop()


@dataclass(frozen=True)
class StageJob:
    """One seed of one trial, up to the end of a stage."""

    job: Job
    member: Member  # Its position is the trial's number.
    step: int  # Where the stage ends.

    def run(self) -> float:
        """Trains up to `step`, and returns the score there."""
        write_member(self.job.folder, self.member)
        is_last, has_reached_step = self.step == self.member.steps, False
        with suppress(CanterError):  # It may have come this far before an interruption.
            has_reached_step = PolicyFile.read(RunFolder(self.job.folder).policy_path).step >= self.step
        score = replace(self.job, trained=has_reached_step).run([] if is_last else [_Pause(self.step)]).mean
        if not is_last:
            clear_outcome(self.job.folder)  # A report would take it for a finished run's.
        if not math.isfinite(score):
            raise RunError(f"Its score is {score}. Check the rewards of the environment that it is scored on.")
        return score
