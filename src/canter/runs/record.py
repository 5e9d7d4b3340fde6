"""A run's config.toml: its settings, which are a valid settings file, and a table of what else it depends on."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.core.code import describe
from canter.core.errors import FormatError, SettingError
from canter.core.settings import plain
from canter.runs.files import FORMAT_VERSION
from canter.runs.settings_file import read_settings_file, write_settings_file

RECORD_TABLE = "canter"


@dataclass(frozen=True, kw_only=True)
class Record:
    """The names in it are for people to read, and are never imported."""

    algorithm: str
    env: str
    env_is_id: bool
    code: dict[str, str]  # The settings that hold the user's code or objects, and what each was called.
    device: str
    threads: int
    compiled: bool
    spaces: str  # In words, and then a hash.
    first_observation: str  # A hash; empty if seeding does not repeat.
    fingerprints: dict[str, str]  # Hashes of the user's code.
    versions: dict[str, str]

    @classmethod
    def from_table(cls, table: Any, path: str | Path) -> "Record":
        version = table.get("format") if isinstance(table, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise FormatError(
                f"{path} has format {version}, and this Canter reads up to {FORMAT_VERSION}. Upgrade Canter to open it."
            )
        for field in dataclasses.fields(cls):
            kind = getattr(field.type, "__origin__", field.type)
            if version != FORMAT_VERSION or not isinstance(table.get(field.name), kind):  # type: ignore[arg-type]
                raise FormatError(
                    f"{path} has no whole [{RECORD_TABLE}] table, so it is damaged or not a run's. "
                    "Restore it from a copy, or choose another folder."
                )
        return cls(**{field.name: table[field.name] for field in dataclasses.fields(cls)})


def write_config(path: Path, stored: Mapping[str, Any], record: Record) -> None:
    write_settings_file(path, stored, {RECORD_TABLE: {"format": FORMAT_VERSION, **dataclasses.asdict(record)}})


def read_config(path: Path) -> tuple[dict[str, Any], Record]:
    values = read_settings_file(path)
    return values, Record.from_table(values.pop(RECORD_TABLE, None), path)


def split_settings(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that can be stored, in plain form; and names for those that hold code or objects."""
    stored, code = {}, {}
    for name, value in values.items():
        if name == "eval_env" and isinstance(value, str) and ":" in value:
            code[name] = value
            continue
        try:
            text = json.dumps(plain(value), default=_as_python)
        except (TypeError, ValueError):
            items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
            code[name] = ", ".join(
                repr(item) if isinstance(item, str | int | float) else describe(item) for item in items
            )
        else:
            # TOML has no None. A table that holds one is kept as JSON, which a table's setting also takes.
            stored[name] = text if isinstance(value, dict) and "null" in text else json.loads(text)
    return stored, code


def require_code(code: Mapping[str, str], given: Mapping[str, Any], path: str | Path) -> None:
    """Reading a run executes nothing that it names, so the user has to name their code again."""
    if missing := [name for name in code if name not in given]:
        was = " and ".join(f"{name} ({code[name]})" for name in missing)
        keywords, flags = (", ".join(form.format(name) for name in missing) for form in ("{}=...", "--{}"))
        raise SettingError(
            f"{path} was made with your own {was}. Canter never runs code that a stored file names, "
            f"so name it again: {keywords} in Python, or {flags.replace('_', '-')} on the command line."
        )


def _as_python(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if getattr(value, "shape", None) == ():  # A NumPy scalar.
        return value.item()
    raise TypeError
