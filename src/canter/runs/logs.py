"""A run's episodes and metrics, in CSV tables and TensorBoard events that can be cut back to a checkpoint."""

import csv
import io
import itertools
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import FormatError, RunError, warn
from canter.core.imports import importing
from canter.runs.files import replacing, sync_folder, write_error

if TYPE_CHECKING:
    import pandas as pd

EPISODES_FILE = "episodes.csv"
METRICS_FILE = "metrics.csv"
EVENTS_PATTERN = "events.out.tfevents.[0-9][0-9][0-9][0-9][0-9][0-9].canter"

_EPISODE_COLUMNS = {"step": "int64", "return": "float64", "length": "int64"}
_BINS = 30

Columns = dict[str, np.ndarray]


class RunLog:
    """Starts afresh, or with `state` goes back to the moment at which `state_dict` returned it."""

    def __init__(self, folder: str | Path, state: Mapping[str, Any] | None = None, agents: Iterable[str] = ()) -> None:
        """Each of `agents` gets a column of the episodes, for its own return."""
        columns = [*_EPISODE_COLUMNS, *(_on_one_line(f"return/{agent}") for agent in agents)]
        self._folder = Path(folder)
        state = state or {"episodes": 0, "metrics": 0, "names": [], "events": {"number": 0, "bytes": 0, "next_step": 0}}
        if not _is_valid(state):
            raise FormatError(f"The checkpoint's record of the logs in {folder} is damaged. Use restart=True.")
        with self._writing(), ExitStack() as stack:
            self._episodes = _Table(self._folder / EPISODES_FILE, columns, state["episodes"])
            stack.callback(self._episodes.close)
            self._metrics = _Table(self._folder / METRICS_FILE, ["step", *state["names"]], state["metrics"])
            stack.callback(self._metrics.close)
            self._events = _Events(self._folder, **state["events"])
            stack.callback(self._events.file.close)
            self._open_files = stack.pop_all()

    def episode(self, step: int, return_: float, length: int, agent_returns: Iterable[float] = ()) -> None:
        per_agent = "".join(f",{float(each)!r}" for each in agent_returns) if agent_returns else ""
        try:  # Not `_writing`, which would double the cost of this call.
            self._episodes.append(f"{step},{float(return_)!r},{length}{per_agent}\n")
        except OSError as error:
            raise write_error(self._episodes.path, error) from error

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Add a row to the metrics, and a column for each new name."""
        if "step" in values:
            raise RunError("A metric cannot be called 'step', which is the table's first column. Choose another name.")
        row = {_on_one_line(name): float(value) for name, value in values.items()}
        with self._writing():
            self._metrics.add_columns(row)
            cells = (repr(row[name]) if name in row else "" for name in self._metrics.columns[1:])
            self._metrics.append(",".join([str(step), *cells]) + "\n")
            self._events.append(int(step), [{"tag": name, "simple_value": value} for name, value in row.items()])

    def histogram(self, step: int, name: str, values: ArrayLike) -> None:
        """Add a histogram of the finite values, if there are any, to TensorBoard's events."""
        numbers = np.asarray(values, np.float64).ravel()
        numbers = numbers[np.isfinite(numbers)]
        if numbers.size:
            with self._writing():
                self._events.append(int(step), [{"tag": _on_one_line(name), "histo": _histogram(numbers)}])

    def flush(self) -> None:
        """Let readers see everything logged so far."""
        with self._writing():
            for log in (self._episodes, self._metrics, self._events):
                log.file.flush()

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        with self._writing():
            for log in (self._episodes, self._metrics, self._events):
                os.fsync(log.file.fileno())
        sync_folder(self._folder)
        return {
            "episodes": self._episodes.rows,
            "metrics": self._metrics.rows,
            "names": self._metrics.columns[1:],
            "events": self._events.state_dict(),
        }

    def close(self) -> None:
        with self._writing():
            self._open_files.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(self._folder, error) from error


def read_episodes(path: str | Path) -> "pd.DataFrame":
    """The table in an `episodes.csv`."""
    return as_table(episode_columns(path))


def read_metrics(path: str | Path) -> "pd.DataFrame":
    """The table in a `metrics.csv`, with NaN where a row has no value."""
    return as_table(metric_columns(path))


def episode_columns(path: str | Path) -> Columns:
    return _read_columns(Path(path), _EPISODE_COLUMNS)


def metric_columns(path: str | Path) -> Columns:
    return _read_columns(Path(path), {"step": "int64"})


def as_table(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)


class _Table:
    """A CSV file of numbers, open for appending after its first `rows` rows. Columns are only added on the right."""

    def __init__(self, path: Path, columns: Iterable[str], rows: int) -> None:
        self.path = path
        self.columns = list(columns)
        self.rows = rows
        path.touch()
        self._rewrite()
        if self.rows < rows:
            warn(f"{path} has lost {rows - self.rows:,} of its {rows:,} rows. The run goes on without them.")

    def append(self, line: str) -> None:
        self.file.write(line.encode())
        self.rows += 1

    def add_columns(self, names: Iterable[str]) -> None:
        known = set(self.columns)
        if new := [name for name in names if name not in known]:
            self.close()
            self.columns += new
            self._rewrite()

    def close(self) -> None:
        self.file.close()

    def _rewrite(self) -> None:
        """Give the file exactly our rows and columns, a line at a time, and open it."""
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(map(_as_text, self.columns))
        width, rows = len(self.columns), 0
        with replacing(self.path) as temporary, temporary.open("wb") as new, self.path.open("rb") as old:
            new.write(header.getvalue().encode())
            for line in itertools.islice(old, 1, 1 + self.rows):
                if line.endswith(b"\n"):
                    cells = line.rstrip().split(b",")[:width]
                    new.write(b",".join(cells) + b"," * (width - len(cells)) + b"\n")
                    rows += 1
        self.rows = rows
        self.file = self.path.open("ab")


class _Events:
    """TensorBoard's files, one for each start. Written in this thread, so that a full disk is noticed."""

    def __init__(self, folder: Path, number: int, bytes: int, next_step: int) -> None:
        # TensorBoard imports boto3 if that is installed, which adds filters.
        with importing(), warnings.catch_warnings():
            from tensorboard.compat.proto.event_pb2 import SessionLog
            from tensorboard.summary.writer.record_writer import RecordWriter

        existing = {int(path.name.split(".")[-2]): path for path in folder.glob(EVENTS_PATTERN)}
        for other, path in existing.items():
            if other > number:
                path.unlink()
            elif other == number and path.stat().st_size > bytes:
                os.truncate(path, bytes)
        self._number = max([number, *existing]) + 1
        self._next_step = next_step
        self.file = (folder / f"events.out.tfevents.{self._number:06d}.canter").open("wb")
        self._records = RecordWriter(self.file)
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is already running has read the abandoned steps; this makes it drop them.
        self._write(step=next_step, session_log={"status": SessionLog.START})

    def append(self, step: int, values: list[dict[str, Any]]) -> None:
        self._write(step=step, summary={"value": values})
        self._next_step = step + 1

    def state_dict(self) -> dict[str, int]:
        return {"number": self._number, "bytes": self.file.tell(), "next_step": self._next_step}

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _histogram(numbers: np.ndarray) -> dict[str, Any]:
    low, high = numbers.min(), numbers.max()
    counts, edges = np.histogram(numbers, np.linspace(low, high, 1 + (_BINS if low < high else 1)))
    totals = {"num": numbers.size, "sum": numbers.sum(), "sum_squares": np.square(numbers).sum()}
    return {"min": low, "max": high, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist(), **totals}


def _is_valid(state: Mapping[str, Any]) -> bool:
    match state:
        case {"episodes": episodes, "metrics": metrics, "names": list(names), "events": dict(events)}:
            return (
                events.keys() == {"number", "bytes", "next_step"}
                and all(isinstance(n, int) and 0 <= n < 2**62 for n in (episodes, metrics, *events.values()))
                and all(isinstance(name, str) and name.isprintable() for name in names)
            )
    return False


def _on_one_line(name: str) -> str:
    return name if name.isprintable() else repr(name)[1:-1]


def _as_text(name: str) -> str:
    """An apostrophe stops a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@", "'")) else name


def _read_columns(path: Path, required: Mapping[str, str]) -> Columns:
    try:
        data = path.read_bytes()
        header, _, body = data[: data.rfind(b"\n") + 1].partition(b"\n")  # A last line may be half written.
        names = [name.removeprefix("'") for name in next(csv.reader([header.decode("utf-8-sig")]))]
        if names[: len(required)] != list(required):
            raise ValueError(f"its first line does not begin with {','.join(required)}")
        if len(set(names)) < len(names):
            raise ValueError("two columns have one name")
        rows = np.empty(0, [("", required.get(name, "float64")) for name in names])
        if body.strip():
            sparse: dict[Any, Any] = {i: lambda cell: float(cell or "nan") for i in range(len(required), len(names))}
            rows = np.loadtxt(io.BytesIO(body), rows.dtype, comments=None, delimiter=",", converters=sparse, ndmin=1)
        return {name: rows[f"f{i}"].copy() for i, name in enumerate(names)}
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}. Check the path of the run.") from error
    except (ValueError, OverflowError, csv.Error) as error:
        raise FormatError(f"{path} is damaged or is not Canter's: {error}. Use another copy of it.") from error
