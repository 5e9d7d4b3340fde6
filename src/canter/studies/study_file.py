"""Study and tuning files: settings files with a few more keys."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canter.core.errors import SettingError
from canter.runs.settings_file import line_of, read_settings_file


def read_study_file(path: str | Path, required: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """The file's values. `required` maps each key that it must have to the other words that may stand for it.

    `out` defaults to a folder named after the file, so that the same command again continues.
    """
    values = read_settings_file(path)
    for key, synonyms in required.items():
        found = [name for name in (key, *synonyms) if name in values]
        if len(found) > 1:
            raise SettingError(f"{path} has both {found[0]} and {found[1]}, which are one key. Keep one of them.")
        if not found:
            raise SettingError(f"{path} has no `{key}`. Add that key, above the first [table].")
        values[key] = values.pop(found[0])
    return {"out": str(Path("runs", Path(path).stem))} | values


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
