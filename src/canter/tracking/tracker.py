"""A run's side of tracking. It never waits for the tracker while it trains, and never fails because of it."""

import importlib.util
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from canter.core.console import say
from canter.core.errors import missing_extra, warn
from canter.runs.folder import RunFolder
from canter.runs.log_tables import metric_columns
from canter.tracking.records import Description, Outcome, Row, TrackingService
from canter.workers.process import WorkerDiedError, WorkerQueue, WorkerSetup

_SEND_EVERY_SECONDS, _RETRY_SECONDS = 1.0, 30.0
_QUIET_SECONDS, _PATIENCE_SECONDS = 10.0, 60.0  # At a run's end.
# The user's own values come first. MLflow would otherwise retry each request for minutes.
_VARIABLES = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def require_tracker(name: str | None) -> None:
    spec = importlib.util.find_spec(name) if name else None
    if name and not (spec and spec.origin):  # A folder of its records would pass for a package of that name.
        raise missing_extra(name, f"track={name!r}")


class _SharedWorker:
    """The runs of a seed batch are open at once, and one process serves them all."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def borrowed(self) -> Iterator[WorkerQueue]:
        with self._lock:
            if not self._users:
                variables = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
                self._queue = WorkerQueue(TrackingService(), [WorkerSetup(os.getcwd(), variables=variables)])
            self._users += 1
        try:
            yield self._queue
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._queue.close()


_worker = _SharedWorker()


class Tracker:
    """It begins with all the rows of metrics.csv, of which the worker sends those that the record lacks."""

    def __init__(self, kind: str, folder: RunFolder, name: str, group: str, settings: Mapping[str, Any]) -> None:
        self._folder, self._policy = folder, folder.policy_path.absolute()
        self._described = Description(kind, folder.tracking_path.absolute(), name, group, dict(settings))
        self._rows, self._sent = _logged_rows(folder.metrics_path), 0  # All are kept, in case the worker is lost.
        self._next_at, self._has_warned = 0.0, False
        self._outcome: Outcome = "failed"  # Until it hears otherwise.
        self._has_policy = False
        self._resources = ExitStack()
        self._queue = self._resources.enter_context(_worker.borrowed())
        self._sending: Future[int] | None = self._call("send", list(self._rows), 0)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._rows.append((int(step), {name: float(value) for name, value in values.items()}))

    def poll(self) -> None:
        now = time.monotonic()
        if self._sending and self._sending.done():
            if error := self._sending.exception():
                self._report(error, "Training goes on, and Canter keeps trying.")
            else:
                self._sent = self._sending.result()
            self._sending, self._next_at = None, now + (_RETRY_SECONDS if error else _SEND_EVERY_SECONDS)
        if self._sent < len(self._rows) and not self._sending and now >= self._next_at:
            self._sending = self._call("send", self._rows[self._sent :], self._sent)

    def note_checkpoint(self) -> None:
        """The run was saved, so it can go on."""
        if not self._has_policy:
            self._outcome = "stopped"

    def note_policy(self, is_finished: bool) -> None:
        self._outcome, self._has_policy = "finished" if is_finished else "stopped", True

    def close(self, hurried: bool = False) -> None:
        """In a hurry, as after Ctrl-C, it waits only briefly."""
        with self._resources:
            last = self._call("end", self._rows, self._outcome, self._policy if self._has_policy else None)
            if not (wait([last], _QUIET_SECONDS).done or hurried):
                say(f"Waiting for {self._described.tracker} to take the rest of the run.")
                wait([last], _PATIENCE_SECONDS)
            error = last.exception() if last.done() else TimeoutError("it does not answer")
        if error:
            self._has_warned = False
            self._report(error, f"The run is whole in {self._folder.path}, and the same command sends what is missing.")

    def _call(self, method: str, *arguments: Any) -> Future[Any]:
        call = method, self._described, *arguments
        return self._queue.submit(lambda ask: ask(*call))

    def _report(self, error: BaseException, consequence: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = "its process died" if isinstance(error, WorkerDiedError) else " ".join(str(error).split())
            warn(f"Tracking with {self._described.tracker} failed: {cause.rstrip('.'):.300}. {consequence}")


def _logged_rows(path: Path) -> list[Row]:
    columns = {name: column.tolist() for name, column in metric_columns(path).items()} if path.exists() else {}
    return [
        (step, {name: column[row] for name, column in columns.items() if not math.isnan(column[row])})
        for row, step in enumerate(columns.pop("step", []))
    ]
