"""A run's count of steps, what falls due by it, and every way in which the run can end."""

import math
from typing import Any

from canter.core.console import StopRequest
from canter.runs.config import Config

_TASKS = ("prices", "log", "histograms", "evaluate", "keep", "checkpoint", "end")


class Clock:
    def __init__(self, config: Config, request: StopRequest, pause_step: float = math.inf) -> None:
        """At `pause_step` the run ends as if a callback had stopped it."""
        self.step, self.budget, self.request = 0, config.run.steps, request
        self.last_step = min(self.budget, pause_step)
        self.done_at = dict.fromkeys(_TASKS, 0)  # The step at which each periodic task was last done.
        self._settings, tasks = config.run, max(1, len(config.tasks))
        # Without an eval_env, a curriculum is evaluated on the task that it has got to.
        self._counts_after = 0 if config.run.eval_env is not None else config.run.steps * (tasks - 1) / tasks
        self._latest: list[float] | None = None  # The step and the mean return of the latest evaluation.
        self._first_step = 0
        self.deadline = math.inf if config.run.stop_after_seconds is None else -math.inf  # By `time.monotonic`.
        self.stopped = False  # By a callback.
        self.has_reached_return = self.is_out_of_time = False

    @property
    def running(self) -> bool:
        is_over = self.stopped or self.has_reached_return or self.is_out_of_time
        return not is_over and self.step < self.last_step and self.request.signal is None

    @property
    def is_complete(self) -> bool:
        """Whether it has done what was asked, so that the same command would train no further."""
        return self.step >= self.budget or self.has_reached_return

    def is_due(self, task: str, period: int) -> bool:
        return bool(period) and self.step // period > self.done_at[task] // period

    def note_score(self, step: float, score: float) -> None:
        """Compares an evaluation's mean return with `stop_at_return`."""
        self._latest, target = [step, score], self._settings.stop_at_return
        self.has_reached_return = target is not None and score >= target and step > self._counts_after

    def note_deadline(self, now: float) -> None:
        """For `stop_after_seconds`. The first call sets the deadline. However near that is, a step is taken."""
        if self.deadline == -math.inf:
            self.deadline, self._first_step = now + (self._settings.stop_after_seconds or 0), self.step
        self.is_out_of_time = self.step > self._first_step

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "done_at": self.done_at, "latest_score": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`stop_at_return` may have changed. It is compared only with a score of the policy as it is now."""
        self.step, self.done_at = state["step"], {task: state["done_at"].get(task, 0) for task in _TASKS}
        if latest := state.get("latest_score"):
            self.note_score(*latest)
            self.has_reached_return &= latest[0] == self.step
