"""Tables as CSV files in which text stays text."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def as_spreadsheet_text(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. Numbers stay as they are."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_csv(table: "pd.DataFrame", path: str | Path) -> None:
    """Writes UTF-8, without the index. A missing value is an empty cell."""
    safe = table.rename(columns=as_spreadsheet_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = np.fromiter(map(as_spreadsheet_text, safe[name]), object, len(safe))
    safe.to_csv(path, index=False, encoding="utf-8", lineterminator="\r\n")  # So that a lone \r is quoted too.
