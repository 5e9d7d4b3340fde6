"""Reads files of tables and of arrays, once it is clear that they will fit in memory."""

import glob
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from canter.core.arrays import Array
from canter.core.errors import DataError, FormatError
from canter.core.memory import available_memory, format_bytes

READ_ERRORS = (OSError, ValueError, TypeError, LookupError, AttributeError, AssertionError, RecursionError)
CSV, PARQUET, EXCEL = (".csv", ".tsv", ".txt"), (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")

# Dates stay text, since DuckDB would take 01/02/2024 one way without saying so. Every row has a say in the types.
# Strict reading would refuse a log that both Windows and Linux have appended to.
_CSV_OPTIONS = (
    "header = true, null_padding = true, strict_mode = false, hive_partitioning = false, "
    "sample_size = -1, auto_type_candidates = ['BIGINT', 'DOUBLE']"
)
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_VECTORS_AT_ONCE = 64  # Of 2,048 rows each.
_BYTES_FOR_A_CELL = 24  # At the peak of reading, or three times its size in a file.


def check_room(what: str, needed: float) -> None:
    if needed > (available := available_memory()):
        raise DataError(
            f"{what} would take about {format_bytes(needed)} of memory to read, and {format_bytes(available)} is "
            "available. Use fewer episodes or columns, or a machine with more memory."
        )


def read_table(path: Path) -> pd.DataFrame:
    """Each row's label is its number in a spreadsheet."""
    table = _read_workbook(path) if path.suffix.lower() in EXCEL else _read_with_duckdb(path)
    return table.set_axis(pd.RangeIndex(2, len(table) + 2))


def _read_with_duckdb(path: Path) -> pd.DataFrame:
    import duckdb

    pattern = [glob.escape(str(path.absolute()))]
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            database.execute("SET enable_progress_bar = false")
            if path.suffix.lower() in CSV:
                check_room(str(path), 3 * path.stat().st_size)
                database.execute(f"FROM read_csv(?, {_CSV_OPTIONS})", pattern)
            else:
                cells = database.execute("SELECT sum(num_values) FROM parquet_metadata(?)", pattern).fetchall()[0][0]
                check_room(str(path), _BYTES_FOR_A_CELL * (cells or 0))
                database.execute("FROM read_parquet(?, hive_partitioning = false)", pattern)
            chunks = [database.fetch_df_chunk(_VECTORS_AT_ONCE)]  # In chunks, DuckDB frees the text as it goes.
            while len(chunk := database.fetch_df_chunk(_VECTORS_AT_ONCE)):
                chunks.append(chunk)
        return pd.concat(chunks, ignore_index=True)
    except duckdb.Error as error:
        found = " ".join(str(error).splitlines()[:2])
        raise FormatError(
            f"{path} cannot be read as a table ({found:.300}). Save it again as Parquet, as .xlsx, or as CSV in UTF-8."
        ) from None


def _read_workbook(path: Path) -> pd.DataFrame:
    import python_calamine

    check_room(str(path), 3 * _unpacked_size(path))
    try:
        return pd.read_excel(path, engine="calamine", keep_default_na=False, na_values=[""])
    except (*READ_ERRORS, python_calamine.CalamineError) as error:
        raise FormatError(f"{path} cannot be read as a workbook ({error!s:.200}). Save it again as .xlsx.") from None


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        check_room(str(path), 3 * _unpacked_size(path))
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (*READ_ERRORS, EOFError, zipfile.BadZipFile):
        raise FormatError(
            f"{path} is not a whole .npz file of plain arrays. Write it with numpy.savez, a nested observation as "
            f"one array for each leaf, such as obs.angle. A table's name ends in {', '.join(CSV + PARQUET + EXCEL)}. "
            "For a Minari dataset or a run, name its folder."
        ) from None


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(each.file_size for each in archive.infolist())
    except zipfile.BadZipFile:
        return path.stat().st_size
