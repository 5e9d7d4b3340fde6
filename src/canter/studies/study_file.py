"""Study and tuning files: settings files with a few more keys."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canter.core.errors import SettingError
from canter.runs.settings_file import line_of, read_settings_file


def read_study_file(
    path: str | Path, required: Mapping[str, tuple[str, ...]], optional: Mapping[str, tuple[str, ...]] | None = None
) -> dict[str, Any]:
    """The file's values. `required` and `optional` map keys to the other words that may stand for them.

    `out` defaults to a folder named after the file, so that the same command again continues.
    """
    values = read_settings_file(path)
    for key, synonyms in {**required, **(optional or {})}.items():
        found = [name for name in (key, *synonyms) if name in values]
        if len(found) > 1:
            raise SettingError(f"{path} has both {found[0]} and {found[1]}, which are one key. Keep one of them.")
        if found:
            values[key] = values.pop(found[0])
        elif key in required:
            raise SettingError(f"{path} has no `{key}`. Add that key, above the first [table].")
    return {"out": str(Path("runs", Path(path).stem))} | values


def unshadowed(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level values that no table and no flag sets again, so that an error about one can only be theirs."""
    again, tables = set(flags), [value for value in values.values() if isinstance(value, dict)]
    for table in tables:
        again.update(name.replace("-", "_") for name in table)
        tables.extend(value for value in table.values() if isinstance(value, dict))
    return {name: value for name, value in values.items() if name not in again}


@contextmanager
def blaming(path: str | Path, keys: Mapping[str, Any]) -> Iterator[None]:
    """Adds the file to a wrong setting's message, and the line if the message quotes one of its top-level `keys`."""
    try:
        yield
    except SettingError as error:
        quoted = re.search(r"\b(\w+)=|no setting '(\w+)'", str(error))
        key = quoted and (quoted[1] or quoted[2])
        line = line_of(path, key) if key and key in keys else None
        raise SettingError(f"{path}, line {line}: {error}" if line else f"{path}: {error}") from None
