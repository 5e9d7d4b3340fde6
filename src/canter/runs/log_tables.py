"""Reads a run's CSV logs: as Canter wrote them, or as a spreadsheet or pandas saved them again."""

import csv
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.core.errors import FormatError
from canter.core.limits import COST, PART
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, np.ndarray]

EPISODE_COLUMNS = ("step", "return", "length")
METRIC_COLUMNS = ("step",)
EXCESS = "eval_over_limit"  # How far an evaluation was over the limits on its costs.
_GROUPS_OF_COLUMNS = ("return/", f"{COST}/", PART)
_STEP_CELL = re.compile(r'(?:^|([,;\t])) *"? *step *"? *(?:([,;\t])|$)')
_NO_VALUE = frozenset({"", "NA", "#N/A"})
_FROM_DECIMAL_COMMA = str.maketrans(",.", ".,")  # A point then separates thousands, and `float` refuses it.
_COUNTS = frozenset({"step", "length"})
_ROWS_AT_ONCE = 4096


def read_episodes(path: str | Path) -> "pd.DataFrame":
    """The table in an `episodes.csv`."""
    return as_table(episode_columns(path))


def read_metrics(path: str | Path) -> "pd.DataFrame":
    """The table in a `metrics.csv`, with NaN where a row has no value."""
    return as_table(metric_columns(path))


def episode_columns(path: str | Path) -> Columns:
    columns = _read_columns(Path(path), EPISODE_COLUMNS)
    own = (*EPISODE_COLUMNS, COST)
    return {name: each for name, each in columns.items() if name in own or name.startswith(_GROUPS_OF_COLUMNS)}


def metric_columns(path: str | Path) -> Columns:
    return _read_columns(Path(path), METRIC_COLUMNS)


def filled(metrics: Columns, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps and values of the rows that have this metric."""
    values = metrics.get(name, np.full(len(metrics["step"]), np.nan))
    return metrics["step"][~np.isnan(values)], values[~np.isnan(values)]


def agent_returns(episodes: Columns) -> list[np.ndarray]:
    """With several agents, each one's column."""
    return [column for name, column in episodes.items() if name.startswith("return/")]


def reaches_return(metrics: "Columns | pd.DataFrame", step: int, target: float) -> bool:
    """Whether an evaluation at this step earned at least that, within any limits on its costs."""
    if "eval_return" not in metrics:
        return False
    is_within = metrics[EXCESS] == 0 if EXCESS in metrics else True
    return bool(((metrics["step"] == step) & (metrics["eval_return"] >= target) & is_within).any())


def as_table(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)


def _read_columns(path: Path, required: Sequence[str]) -> Columns:
    table = read_table(path, required)
    steps = table.column("step")
    is_cut = table.may_be_cut and not _is_saved(RunFolder(path.parent), steps[-1])
    rows = np.argsort(steps[: len(steps) - is_cut], kind="stable")
    names = [name for name in dict.fromkeys([*required, *table.names]) if name not in table.notes]
    return {name: table.column(name)[rows].astype(np.int64 if name in table.counts else float) for name in names}


def _is_saved(folder: RunFolder, step: float) -> bool:
    """Whether the run has saved itself since this step, so that a row of it is not still being written."""
    steps = Checkpoints(folder.checkpoints_path).steps()
    return step <= steps[0] if steps else folder.policy_path.exists()


@dataclass(frozen=True)
class LogTable:
    names: list[str]
    values: np.ndarray  # [rows, columns], in the file's order. NaN where a cell is empty or holds text.
    filled: np.ndarray  # Unlike an empty cell, one that says `nan` is filled.
    counts: frozenset[str]  # The columns of whole numbers.
    notes: frozenset[str]  # The columns of text, which someone has added.
    may_be_cut: bool  # The last row has no line ending, as one that is half written.

    def column(self, name: str) -> np.ndarray:
        return self.values[:, self.names.index(name)]

    def lines(self, rows: np.ndarray, names: Sequence[str]) -> Iterator[str]:
        """These rows and columns in Canter's own form."""
        places = np.array([self.names.index(name) for name in names])
        forms = ["{:.0f}".format if name in self.counts else repr for name in names]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            cells = np.ix_(rows[start : start + _ROWS_AT_ONCE], places)
            for values, filled in zip(self.values[cells].tolist(), self.filled[cells].tolist(), strict=True):
                texts = (form(value) if full else "" for form, value, full in zip(forms, values, filled, strict=True))
                yield ",".join(texts) + "\n"


def read_table(path: Path, required: Sequence[str], most_rows: int | None = None) -> LogTable:
    """Every row has a number in each of the `required` columns."""
    try:
        return _parse(path.read_text("utf-8-sig", "replace"), required, most_rows)
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}. Check the path of the run.") from error
    except (ValueError, csv.Error) as error:
        raise unreadable(path, str(error)) from error


def unreadable(path: Path, reason: str) -> FormatError:
    return FormatError(
        f"{path} is damaged or is not Canter's: {reason}. Mend it, or restore it from a copy. "
        "If you rename it, the run can go on without its rows."
    )


def _parse(text: str, required: Sequence[str], most_rows: int | None) -> LogTable:
    if not (found := _STEP_CELL.search(text.partition("\n")[0])):
        raise ValueError("its first line names no column `step`, in UTF-8 with commas, semicolons or tabs")
    delimiter = found[1] or found[2] or ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    header = next(reader)
    is_padded = "step" not in header or all(name.startswith(" ") for name in header[1:])
    header = [(name.strip() if is_padded else name).removeprefix("'") for name in header]
    if lacking := [name for name in required if name not in header]:
        raise ValueError(f"it lacks the column `{lacking[0]}`")
    cells = _Cells(header, required, _has_decimal_commas(text, delimiter))
    if most_rows is None and delimiter == "," and text.endswith("\n") and cells.add_if_plain(text):
        return cells.table(may_be_cut=False)
    cut_line = -1 if text.endswith("\n") else text.count("\n") + 1
    may_be_cut = False
    for row in itertools.islice((row for row in reader if "".join(row).strip()), most_rows):
        if reader.line_num != cut_line:
            cells.add(row, reader.line_num)
        elif sum(map(bool, row)) > 1:  # So its step is whole.
            with suppress(ValueError):
                cells.add(row, cut_line, may_be_cut=True)
                may_be_cut = True
    return cells.table(may_be_cut)


def _has_decimal_commas(text: str, delimiter: str) -> bool:
    """The delimiter says which mark to expect. Only a number that cannot be thousands, unlike 1,234, says otherwise."""
    usual, other = (",", r"\.") if delimiter == ";" else (".", ",")
    quote = '"' if delimiter == "," else '"?'
    number = rf"[-+]?\d+{other}(?:\d{{1,2}}|\d{{4,}})(?:[eE][-+]?\d+)?"
    has_other = (delimiter != "," or '"' in text) and re.search(
        rf"(?m)(?:^|{delimiter}){quote}{number}{quote}(?:{delimiter}|$)", text
    )
    return (usual == ",") != bool(has_other)


class _Cells:
    """Gathers rows as numbers, since their text would take ten times the memory."""

    def __init__(self, header: list[str], required: Sequence[str], decimal_commas: bool) -> None:
        self._header, self._required, self._decimal_commas = header, required, decimal_commas
        self._numbers, self._gaps = array("d"), array("q")
        self._texts: dict[int, str] = {}  # By column: what to say of its first cell that is no number.

    def add_if_plain(self, text: str) -> bool:
        """Takes a whole file of nothing but numbers, as the episodes are, at five times the speed of `add`."""
        body = text.partition("\n")[2]
        with suppress(ValueError):
            if body.strip():
                rows = np.loadtxt(io.StringIO(body), comments=None, delimiter=",", ndmin=2)
                self._numbers.frombytes(rows.reshape(len(rows), len(self._header)).tobytes())
                return True
        return False

    def add(self, row: list[str], line: int, may_be_cut: bool = False) -> None:
        width = len(self._header)
        if len(row) != width:
            if any(row[width:]):
                raise ValueError(f"line {line:,} has more cells than the first")
            row = (row + [""] * width)[:width]
        spelled = [cell.translate(_FROM_DECIMAL_COMMA) for cell in row] if self._decimal_commas else row
        try:
            self._numbers.fromlist(list(map(float, spelled)))
            return
        except ValueError:
            numbers, gaps = [math.nan] * width, []
        for place, cell in enumerate(spelled):
            try:
                numbers[place] = float(cell)
            except ValueError:
                gaps.append(len(self._numbers) + place)
                name, has_text = self._header[place], cell.strip() not in _NO_VALUE
                if name not in self._required and not has_text:
                    continue
                fault = f"line {line:,} has {row[place]!r:.40} as its `{name}`, which is no plain number"
                if name in self._required or (may_be_cut and place not in self._texts):
                    raise ValueError(fault) from None
                self._texts.setdefault(place, fault)
        self._numbers.fromlist(numbers)
        self._gaps.fromlist(gaps)

    def table(self, may_be_cut: bool) -> LogTable:
        header = self._header
        values = np.array(self._numbers).reshape(-1, len(header))
        filled = np.ones(values.shape, bool)
        filled.flat[np.array(self._gaps)] = False
        # A frame's index has no name, and comes first. A spreadsheet may add empty columns.
        places = [
            place
            for place, name in enumerate(header)
            if not re.fullmatch(r"(Unnamed: [\d.]+)?", name)
            or (place > header.index("step") and filled[:, place].any())
        ]
        for place in self._texts.keys() & places:
            if filled[:, place].any() or header[place].startswith(("return/", "eval_")):
                raise ValueError(self._texts[place])
        names = [header[place] for place in places]
        if len(set(names)) < len(names):
            raise ValueError("two columns have one name")
        for name in (counts := _COUNTS.intersection(self._required)):
            column = values[:, header.index(name)]
            if (wrong := ~((column >= 0) & (column < 2**63) & (column == column.round()))).any():
                raise ValueError(f"it has {column[wrong][0]} as a `{name}`, which must be a whole number")
        notes = frozenset(header[place] for place in self._texts)
        return LogTable(names, values[:, places], filled[:, places], counts, notes, may_be_cut)
