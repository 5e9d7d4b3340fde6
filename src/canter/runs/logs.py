"""What a run writes down as it goes: episodes, metrics, a text log, and its findings.

The CSV tables and TensorBoard's events can be cut back to a checkpoint.
"""

import csv
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from canter.core.console import say
from canter.core.errors import FormatError, RunError, warn
from canter.runs.events import EventWriter
from canter.runs.files import FORMAT_VERSION, name_aside, replacing, sync_folder, write_error
from canter.runs.folder import EPISODES_FILE, METRICS_FILE, Ledger, RunFolder
from canter.runs.log_tables import (
    EPISODE_COLUMNS,
    METRIC_COLUMNS,
    Columns,
    LogTable,
    episode_columns,
    read_table,
    unreadable,
)


class RunLog:
    """Starts afresh, or with `state` goes back to the moment at which `state_dict` returned it.

    A table that cannot go back to that moment is refused before any file changes.
    """

    def __init__(
        self, folder: str | Path, state: Mapping[str, Any] | None = None, more: Iterable[str] = (), step: int = 2**63
    ) -> None:
        """`more` are further columns of the episodes, such as agents' returns. `step` is that of the `state`."""
        columns = [*EPISODE_COLUMNS, *map(_on_one_line, more)]
        self._folder = Path(folder)
        state = state or {"episodes": 0, "metrics": 0, "names": [], "events": {"number": 0, "bytes": 0, "next_step": 0}}
        if not _is_valid(state):
            raise FormatError(f"The checkpoint's record of the logs in {folder} is damaged. Use restart=True.")
        names = [*METRIC_COLUMNS, *state["names"]]
        episodes = _CheckpointedRows(self._folder / EPISODES_FILE, columns, EPISODE_COLUMNS, state["episodes"], step)
        metrics = _CheckpointedRows(self._folder / METRICS_FILE, names, METRIC_COLUMNS, state["metrics"], step)
        with self._writing(), ExitStack() as stack:
            self._episodes = episodes.reopen()
            stack.callback(self._episodes.close)
            self._metrics = metrics.reopen()
            stack.callback(self._metrics.close)
            self._events = EventWriter(self._folder, **state["events"])
            stack.callback(self._events.file.close)
            self._open_files = stack.pop_all()

    def episode(self, step: int, return_: float, length: int, more: Iterable[float] = ()) -> None:
        cells = "".join(f",{float(each)!r}" for each in more) if more else ""
        try:  # Not `_writing`, which would double the cost of this call.
            self._episodes.append(f"{step},{float(return_)!r},{length}{cells}\n")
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
            self._events.add_scalars(step, row)

    def histogram(self, step: int, name: str, values: ArrayLike) -> None:
        """Add a histogram of the finite values, if there are any, to TensorBoard's events."""
        numbers = np.asarray(values, np.float64).ravel()
        numbers = numbers[np.isfinite(numbers)]
        if numbers.size:
            with self._writing():
                self._events.add_histogram(step, _on_one_line(name), numbers)

    def read_episodes(self) -> Columns:
        self.flush()
        return episode_columns(self._episodes.path)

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


class TextLog:
    """Entries wait in memory until `open`, so that a start which is refused leaves the folder as it was."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_open = path, False
        self._unwritten: list[str] = []

    def open(self, heading: str) -> None:
        earlier, self._unwritten = self._unwritten, []
        self.write(heading)
        self._unwritten += earlier
        self._is_open = True
        self._flush()

    def write(self, text: str) -> None:
        """Further lines are indented, so only an entry's first starts with a time."""
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self._unwritten.append(f"{now} " + "\n  ".join(text.splitlines()) + "\n")
        if self._is_open:
            self._flush()

    @contextmanager
    def noting_warnings(self) -> Iterator[None]:
        """Each warning that is shown meanwhile is also written here."""
        show, noting = warnings.showwarning, True

        def note(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if noting:
                self.write(f"{category.__name__}: {message}")
            try:
                show(message, category, *args, **kwargs)
            except ValueError:  # The error stream is closed, or lacks one of the characters.
                say(f"{category.__name__}: {message}")

        warnings.showwarning = note
        try:
            yield
        finally:
            noting = False
            if warnings.showwarning is note:  # Otherwise someone else's hook now calls ours, and must stay.
                warnings.showwarning = show

    def _flush(self) -> None:
        entries, self._unwritten = self._unwritten, []
        # A full disk is reported by the files that a run cannot do without.
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(entries)


@dataclass(frozen=True)
class Finding:
    """One thing that a run noticed about its own learning."""

    name: str  # Which check it is, such as "no better than random".
    evidence: str  # The numbers that show it.
    remedy: str  # What to try.

    def __str__(self) -> str:
        return f"{self.name.capitalize()}: {self.evidence}. {self.remedy}"


def write_findings(folder: RunFolder, step: int, findings: Iterable[Finding]) -> None:
    text = json.dumps({"format": FORMAT_VERSION, "step": step, "findings": list(map(asdict, findings))}, indent=1)
    with Ledger(folder.ledger_path).replacing(folder.findings_path) as temporary:
        temporary.write_text(text + "\n", "utf-8")


def read_findings(folder: RunFolder, step: int) -> list[Finding] | None:
    """None unless the file is whole, and is of this step."""
    with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        stored = json.loads(folder.findings_path.read_bytes())
        if stored["step"] == step:
            return [Finding(*(str(each[key]) for key in ("name", "evidence", "remedy"))) for each in stored["findings"]]
    return None


class _CheckpointedRows:
    """The rows that a table had at a checkpoint. They are found among those of its file, whoever saved that last."""

    def __init__(self, path: Path, columns: list[str], required: Sequence[str], count: int, step: int) -> None:
        self._path, self._columns = path, columns
        self._table: LogTable | None = None
        self._has_more = False  # The file holds something that the run did not write.
        if not count:
            return
        if path.exists() and path.stat().st_size:
            try:
                table = read_table(path, required)
            except FormatError:  # What follows these rows may be a spreadsheet's totals, or left by a power cut.
                table, self._has_more = read_table(path, required, count), True
            if (table.column("step") <= step).any():
                self._table, self._rows = table, self._find_rows(table, count, step)
                return
        warn(f"{path} has lost {count:,} of its {count:,} rows. The run goes on without them.")

    def _find_rows(self, table: LogTable, count: int, step: int) -> np.ndarray:
        steps = table.column("step")
        if lacking := [name for name in self._columns if name not in table.names or name in table.notes]:
            raise unreadable(self._path, f"it lacks the numbers of `{lacking[0]}`, which the run has logged")
        if (found := np.count_nonzero(steps <= step)) < count:
            raise unreadable(self._path, f"it has {found:,} of the {count:,} rows that the run has logged")
        if (np.diff(steps) < 0).any() and len(np.unique(steps)) < len(steps):
            raise unreadable(self._path, "its rows are not in the order of their steps, which do not tell them apart")
        rows = np.argsort(steps, kind="stable")[:count]
        added = [name not in self._columns for name in table.names]
        self._has_more |= bool(table.notes or table.filled[rows][:, added].any())
        return rows

    def reopen(self) -> "_Table":
        """Gives the file just those rows, in Canter's own form."""
        if self._has_more:
            copy = shutil.copyfile(self._path, name_aside(self._path))
            warn(f"{self._path} holds more than the run has logged, so it is kept as {copy.name}.")
        lines = self._table.lines(self._rows, self._columns) if self._table else ()
        return _Table(self._path, self._columns, lines)


class _Table:
    """A CSV file of numbers, open for appending. Columns are only added on the right."""

    def __init__(self, path: Path, columns: Iterable[str], lines: Iterable[str]) -> None:
        self.path, self.columns = path, list(columns)
        self._rewrite(lines)

    def append(self, line: str) -> None:
        self.file.write(line.encode())
        self.rows += 1

    def add_columns(self, names: Iterable[str]) -> None:
        known = set(self.columns)
        if new := [name for name in names if name not in known]:
            self.close()
            self.columns += new
            self._rewrite(self._widened(len(new)))

    def close(self) -> None:
        self.file.close()

    def _widened(self, cells: int) -> Iterator[str]:
        with self.path.open(encoding="utf-8", errors="replace") as old:
            old.readline()
            yield from (line.rstrip("\n") + "," * cells + "\n" for line in old)

    def _rewrite(self, lines: Iterable[str]) -> None:
        self.rows = 0
        with replacing(self.path) as temporary, temporary.open("w", encoding="utf-8", newline="") as new:
            csv.writer(new, lineterminator="\n").writerow(map(_as_text, self.columns))
            for line in lines:
                new.write(line)
                self.rows += 1
        self.file = self.path.open("ab")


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
