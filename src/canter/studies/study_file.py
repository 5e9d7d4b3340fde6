"""Study and tuning files: settings files with a few more keys."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.core.errors import SettingError
from canter.runs.settings_file import error_at, line_of, read_settings_file

if TYPE_CHECKING:
    from canter.studies.compare import Launch

_Synonyms = Mapping[str, tuple[str, ...]]  # For each key, the other words that may stand for it.


def launch_from_file(path: str | Path, overrides: Mapping[str, Any]) -> "Launch":
    """The study that the file describes, checked and ready to run."""
    values = read_study_file(path)

    from canter.studies.compare import Launch  # An unreadable file is reported without waiting for PyTorch.

    with locating_errors(path, values, overrides):
        return Launch(values.pop("algorithms"), values.pop("envs", None), values, overrides)


def read_study_file(path: str | Path) -> dict[str, Any]:
    return _read(path, {"algorithms": ("algorithm", "methods")}, {"envs": ("env", "environments", "environment")})


def read_tuning_file(path: str | Path) -> dict[str, Any]:
    return _read(path, {"algorithm": (), "env": ("environment",)}, {"space": ("search_space",)})


@contextmanager
def locating_errors(path: str | Path, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[None]:
    """Adds the file to a wrong setting's message, and the line if only that line can have set it."""
    keys = _set_only_at_top_level(values, overrides)
    try:
        yield
    except SettingError as error:
        quoted = re.search(r"\b(\w+)=|no setting '(\w+)'", str(error))
        key = quoted and (quoted[1] or quoted[2])
        line = line_of(path, key) if key and key in keys else None
        raise error_at(path, line, str(error)) from None


def _read(path: str | Path, required: _Synonyms, optional: _Synonyms) -> dict[str, Any]:
    """`out` defaults to a folder named after the file, so that the same command again continues."""
    values = read_settings_file(path)
    for key, synonyms in {**required, **optional}.items():
        found = [name for name in (key, *synonyms) if name in values]
        if len(found) > 1:
            raise SettingError(f"{path} has both {found[0]} and {found[1]}, which are one key. Keep one of them.")
        if found:
            values[key] = values.pop(found[0])
        elif key in required:
            raise SettingError(f"{path} has no `{key}`. Add that key, above the first [table].")
    return {"out": str(Path("runs", Path(path).stem))} | values


def _set_only_at_top_level(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    elsewhere, tables = set(overrides), [value for value in values.values() if isinstance(value, dict)]
    for table in tables:
        elsewhere.update(name.replace("-", "_") for name in table)
        tables.extend(value for value in table.values() if isinstance(value, dict))
    return values.keys() - elsewhere
