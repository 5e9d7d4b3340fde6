"""The worker's side of tracking. A record is what the trackers themselves call a run.

A run's tracking.json has, under `records`, a `_Position` for each tracker. Without it the run gets a new record.
"""

import copy
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import filelock

from canter.runs.files import FORMAT_VERSION, write_atomically
from canter.workers.service import Service

Row: TypeAlias = tuple[int, dict[str, float]]  # A step, and the metrics there.
Outcome: TypeAlias = Literal["finished", "stopped", "failed"]

_PROJECT = "canter"
_MLFLOW_PARAMS, _MLFLOW_METRICS = 100, 1000  # In one request.


@dataclass(frozen=True)
class Description:
    """What a record is opened with."""

    tracker: str
    path: Path  # Of the file that says which record is the run's, and how far it has got.
    name: str
    group: str  # Shared by the seeds of one method in a study; else empty.
    settings: dict[str, Any]


@dataclass
class _Position:
    id: str = ""
    step: int = -1  # Of the last row that was sent.
    names: list[str] = field(default_factory=list)  # Those sent at that step, which may have several rows.
    file: str = ""  # Where this was written, which tells a copy of the folder from one that was moved.

    def unsent(self, rows: Sequence[Row]) -> list[Row]:
        """Moves past them. A run that was killed writes its last rows again, as they were."""
        fresh = []
        for step, values in rows:
            if step > self.step:
                self.step, self.names = step, []
            if step == self.step and (new := {name: x for name, x in values.items() if name not in self.names}):
                self.names += new
                fresh.append((step, new))
        return fresh


class _Record(Protocol):
    id: str  # Another than was asked for, if the tracker no longer has that one.
    keeps_at_once: bool  # Otherwise rows wait in the library's memory, and are safe only once the record is ended.
    is_real: bool  # False where the user has switched the tracker off.

    def log(self, rows: Sequence[Row]) -> None: ...

    def end(self, outcome: Outcome, policy: Path | None) -> None: ...


class _WandbRecord:
    keeps_at_once = False

    def __init__(self, described: Description, id: str) -> None:
        import wandb

        self.id = id or secrets.token_hex(8)
        # By default it also sends the console, the git remote, the packages and a description of the machine.
        settings = wandb.Settings(
            silent=True,
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=self.id,
            name=described.name,
            group=described.group or None,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self.is_real = not self._run.disabled
        self._run.config.update(described.settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        self._run.define_metric("*", step_metric="step")  # Its own clock allows only one row at a step.

    def log(self, rows: Sequence[Row]) -> None:
        for step, values in rows:
            self._run.log(values | {"step": step})

    def end(self, outcome: Outcome, policy: Path | None) -> None:
        if policy:
            self._run.log_artifact(policy, name=f"policy-{self.id}", type="model")
        self._run.finish(exit_code=int(outcome == "failed"))


class _MlflowRecord:
    keeps_at_once = is_real = True

    def __init__(self, described: Description, id: str) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        # The runs of a study would each make the database, or the experiment.
        with filelock.FileLock(Path(tempfile.gettempdir(), f"canter-mlflow-{Path.home().name}.lock")):
            self._client = mlflow.MlflowClient()
            run = self._stored(id) or self._client.create_run(self._experiment(), run_name=described.name)
        self.id: str = run.info.run_id
        self._client.update_run(self.id, status="RUNNING")
        given = {_mlflow_name(name): str(value) for name, value in described.settings.items()}
        params = [Param(name, value) for name, value in given.items() if name not in run.data.params]
        # A parameter cannot change, as `steps` does when a run is extended.
        tags = {name: value for name, value in given.items() if run.data.params.get(name, value) != value}
        tags |= {"group": described.group} if described.group else {}
        for start in range(0, len(params), _MLFLOW_PARAMS):
            self._client.log_batch(self.id, params=params[start : start + _MLFLOW_PARAMS])
        self._client.log_batch(self.id, tags=[RunTag(*each) for each in tags.items()])

    def _stored(self, id: str) -> Any:
        from mlflow import MlflowException

        try:
            run = self._client.get_run(id) if id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def log(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_name(name), x, now, step) for step, values in rows for name, x in values.items()]
        for start in range(0, len(metrics), _MLFLOW_METRICS):
            self._client.log_batch(self.id, metrics[start : start + _MLFLOW_METRICS], synchronous=True)

    def end(self, outcome: Outcome, policy: Path | None) -> None:
        if policy:
            self._client.log_artifact(self.id, str(policy))
        self._client.set_terminated(self.id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome])


def _mlflow_name(name: str) -> str:
    """It takes few signs, and only what would be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name[:240]).split("/")
    return "/".join(re.sub(r"^(\.|$)", r"_\1", part) for part in parts)


_RECORDS: dict[str, type[_WandbRecord | _MlflowRecord]] = {"wandb": _WandbRecord, "mlflow": _MlflowRecord}


class _Following:
    """A run's record, and how far it has got."""

    def __init__(self, described: Description) -> None:
        self._described, stored = described, _own_position(described)
        self._record: _Record = _RECORDS[described.tracker](described, stored.id)
        self._position = stored if self._record.id == stored.id else _Position(self._record.id)
        self._store()

    def send(self, rows: Sequence[Row]) -> None:
        moved = copy.deepcopy(self._position)
        self._record.log(moved.unsent(rows))
        self._position = moved
        if self._record.keeps_at_once:
            self._store()

    def end(self, outcome: Outcome, policy: Path | None) -> None:
        self._record.end(outcome, policy)
        self._store()

    def _store(self) -> None:
        if self._record.is_real:
            path = self._described.path
            positions = _read_positions(path) | {self._described.tracker: replace(self._position, file=str(path))}
            records = {name: asdict(each) for name, each in positions.items()}
            write_atomically(path, json.dumps({"format": FORMAT_VERSION, "records": records}).encode())


class TrackingService(Service):
    grace_seconds = 10.0

    def __init__(self) -> None:
        self._runs: dict[Path, _Following] = {}

    def send(self, described: Description, rows: Sequence[Row], first: int) -> int:
        """Takes a run's rows from the `first` on, and gives the one to go on from. A new worker must see them all."""
        if described.path not in self._runs:
            if first:
                return 0
            self._runs[described.path] = _Following(described)
        self._runs[described.path].send(rows)
        return first + len(rows)

    def end(self, described: Description, rows: Sequence[Row], outcome: Outcome, policy: Path | None) -> None:
        """Takes all the run's rows."""
        self.send(described, rows, 0)
        self._runs.pop(described.path).end(outcome, policy)

    def close(self) -> None:
        """Whatever is still open belongs to a run that was killed."""
        for run in self._runs.values():
            with suppress(Exception):
                run.end("stopped", None)


def _own_position(described: Description) -> _Position:
    """A copy of a run goes its own way, so it gets a record of its own while the original is there."""
    position = _read_positions(described.path).get(described.tracker, _Position())
    original = _read_positions(file := Path(position.file)).get(described.tracker)
    is_copy = original and original.id == position.id and not file.samefile(described.path)
    return _Position() if is_copy else position


def _read_positions(path: Path) -> dict[str, _Position]:
    """By tracker. Without a whole file, the run gets a new record."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        return {name: _Position(**fields) for name, fields in json.loads(path.read_bytes())["records"].items()}
    return {}
