"""Writes and reads a run's files for TensorBoard, which is slow to import and so is imported on first use."""

import itertools
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.code import importing
from canter.runs.files import write_atomically
from canter.runs.folder import EVENTS_PATTERN
from canter.runs.log_tables import Columns

_BINS = 30


class EventWriter:
    """Each start adds a file. TensorBoard's own writer has a thread, in which a full disk would go unnoticed."""

    def __init__(self, folder: Path, number: int, bytes: int, next_step: int) -> None:
        """Takes its `state_dict` at a checkpoint, and removes the events that were written after that."""
        # TensorBoard imports boto3 if that is installed, which adds filters.
        with importing(), warnings.catch_warnings():
            from tensorboard.compat.proto.event_pb2 import SessionLog
            from tensorboard.summary.writer.record_writer import RecordWriter

        existing = {int(path.name.split(".")[-2]): path for path in folder.glob(EVENTS_PATTERN)}
        for other, path in existing.items():
            if other > number and _starts_from(path, next_step):
                path.unlink()
            elif other == number and path.stat().st_size > bytes:
                write_atomically(path, path.read_bytes()[:bytes])  # A backup may be a hard link to it.
        self._number = max([number, *existing]) + 1
        self._next_step = next_step
        self.file = (folder / f"events.out.tfevents.{self._number:06d}.canter").open("wb")
        self._records = RecordWriter(self.file)
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is already running has read the abandoned steps; this makes it drop them.
        self._write(step=next_step, session_log={"status": SessionLog.START})

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step, [{"tag": name, "simple_value": value} for name, value in values.items()])

    def add_histogram(self, step: int, name: str, numbers: np.ndarray) -> None:
        self._add(step, [{"tag": name, "histo": _histogram(numbers)}])

    def state_dict(self) -> dict[str, int]:
        return {"number": self._number, "bytes": self.file.tell(), "next_step": self._next_step}

    def _add(self, step: int, values: list[dict[str, Any]]) -> None:
        self._write(step=int(step), summary={"value": values})
        self._next_step = int(step) + 1

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def histogram_columns(folder: Path, last_step: int) -> Columns:
    """A row for each bin of each histogram in a run's events, up to a step."""
    rows = []
    for event in (event for path in sorted(folder.glob(EVENTS_PATTERN)) for event in _events_in(path)):
        for value in event.summary.value if event.step <= last_step else ():
            edges = itertools.pairwise([value.histo.min, *value.histo.bucket_limit])
            rows += [(value.tag, event.step, *each, n) for each, n in zip(edges, value.histo.bucket, strict=False)]
    kinds = {"name": object, "step": np.int64, "low": float, "high": float, "count": np.int64}
    rows.sort(key=lambda row: row[1])
    return {name: np.array([row[place] for row in rows], kind) for place, (name, kind) in enumerate(kinds.items())}


def _events_in(path: Path) -> Iterator[Any]:
    """Up to the first that is cut short or damaged, as in TensorBoard."""
    with importing(), warnings.catch_warnings():
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    # The reader behind `EventFileLoader`, which would import TensorFlow wherever that is installed.
    reader = pywrap_tensorflow.PyRecordReader_New(str(path))
    with suppress(errors.OutOfRangeError, errors.DataLossError):
        while True:
            reader.GetNext()
            yield Event.FromString(reader.record())


def _starts_from(path: Path, step: int) -> bool:
    """Whether a start at this step or later began these events. A copy of older ones may be named like them."""
    first_two = itertools.islice(_events_in(path), 2)
    return not path.stat().st_size or any(each.HasField("session_log") and each.step >= step for each in first_two)


def _histogram(numbers: np.ndarray) -> dict[str, Any]:
    low, high = numbers.min(), numbers.max()
    counts, edges = np.histogram(numbers, np.linspace(low, high, 1 + (_BINS if low < high else 1)))
    totals = {"num": numbers.size, "sum": numbers.sum(), "sum_squares": np.square(numbers).sum()}
    return {"min": low, "max": high, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist(), **totals}
