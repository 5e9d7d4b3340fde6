"""TOML settings files, read as people save them, with errors that name the line and the remedy."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from canter.core.errors import SettingError
from canter.runs.files import write_atomically

MAX_BYTES = 1_000_000

_SAVE_AS_UTF8 = "Save the file with the encoding UTF-8."
_BACKSLASH = "Between double quotes a backslash starts an escape. Write a path with / or between single quotes"
_FILE_NAME = re.compile(r"[A-Za-z]:[\\\b\t\n\f\r].*|.*\.[A-Za-z]\w{1,10}", re.DOTALL)
_ASSIGNMENT = re.compile(r"\s*-*(?P<key>[\w.-]+)\s*(?P<sign>[=:]|\s)\s*(?P<value>.*?)\s*(\s#.*)?")


def read_settings_file(path: str | Path) -> dict[str, Any]:
    """The file's values, with `_` for `-` in the top-level keys."""
    text = _read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, text, str(error)) from None
    except (RecursionError, ValueError):
        raise SettingError(f"{path} has a value that is too long or too deeply nested. Simplify it.") from None

    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name in values:
            first = next(other for other in document if other.replace("-", "_") == name)
            raise error_at(
                path, _find_line(text, re.escape(key)), f"{first} and {key} are one setting. Keep one of them."
            )
        for mangled in _mangled_paths(value):
            raise error_at(path, _find_line(text, re.escape(key)), f"{key} was read as {mangled!r}. {_BACKSLASH}.")
        values[name] = value
    return values


def line_of(path: str | Path, key: str) -> int | None:
    """The line that sets the top-level `key` in either spelling, if it can be found."""
    try:
        return _find_line(_read_text(path), "[-_]".join(map(re.escape, re.split("[-_]", key))))
    except SettingError:
        return None


def write_settings_file(path: str | Path, values: Mapping[str, Any], tables: Mapping[str, Mapping[str, Any]]) -> None:
    """Write `values` as top-level keys, then each of `tables`. TOML has no null, so None is left out."""
    try:
        data = tomli_w.dumps(_plain({**values, **tables})).encode()
    except (TypeError, ValueError) as error:
        raise SettingError(f"Cannot write {path}: {error}. Use numbers, text, lists and dicts in settings.") from error
    write_atomically(path, data)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_text(path: str | Path) -> str:
    if os.path.isdir(path):
        raise SettingError(f"{path} is a folder. Name a settings file, such as {Path(path, 'config.toml')}.")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingError(f"Cannot read the settings file {path}: {error.strerror}. Check its path.") from None
    if len(data) > MAX_BYTES:
        raise SettingError(f"{path} is over 1 MB, too large for a settings file. Check that it is the right file.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_at(path, line, f"this is not UTF-8 text (UTF-16 or Latin-1, perhaps). {_SAVE_AS_UTF8}") from None


def _mangled_paths(value: Any) -> Iterator[str]:
    r"""Strings such as "runs\test", which are valid TOML but hold a tab that nobody meant.

    No setting has a use for control characters. An environment's argument may, so in a table only file names count.
    """
    pending = [(value, False)]
    while pending:
        value, in_table = pending.pop()
        if isinstance(value, dict):
            pending += [(item, True) for item in value.values()]
        elif isinstance(value, list):
            pending += [(item, in_table) for item in value]
        elif (
            isinstance(value, str)
            and re.search(r"[\b\t\n\f\r]", value)
            and (not in_table or _FILE_NAME.fullmatch(value))
        ):
            yield value


def _find_line(text: str, key_pattern: str) -> int | None:
    pattern = re.compile(rf"""^[ \t]*(?P<table>\[*)[ \t]*["']?{key_pattern}["']?[ \t]*[=.\]]""", re.MULTILINE)
    for _, match in zip(range(20), pattern.finditer(text), strict=False):  # Bounded, as each try parses the file.
        before = text[: match.start()]
        # A probe shows whether this place is at the top level, and not inside a table, a list or a long string.
        with suppress(ValueError, RecursionError):
            if "a probe" in tomllib.loads(f"{before}'a probe' = 0") or match["table"]:
                return before.count("\n") + 1
    return None


def _syntax_error(path: str | Path, text: str, message: str) -> SettingError:
    cause, _, position = message.rpartition(" (at ")
    lines = text.rstrip().split("\n")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1].removesuffix("\r")[:200]
    return error_at(path, number, f"{line.strip()[:80]!r} is not valid TOML ({cause}). {_remedy(line, cause)}")


def _remedy(line: str, cause: str) -> str:
    if "\0" in line or "\r" in line:
        return "Save the file with the encoding UTF-8, and with LF or CRLF line endings."
    if cause.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return "It is set twice. Keep one of them."
    if re.search("[\u2018\u2019\u201c\u201d\u201e]", line):
        return 'Replace the curly quotes with straight ones (").'
    if invisible := [character for character in line if not character.isprintable() and character != "\t"]:
        return f"Delete the invisible character U+{ord(invisible[0]):04X}, or type a plain space in its place."
    assignment = _ASSIGNMENT.fullmatch(line)
    if not assignment or not assignment["value"]:
        return 'Write one setting on a line, such as steps = "1M", and begin comments with #.'
    key, value = assignment["key"], assignment["value"]
    if re.fullmatch(r'"[^"]*\\[^"]*"', value):
        return f"{_BACKSLASH}: {key} = '{value[1:-1]}'"
    if re.search(r"""["'\[\]{}]""", value) and not _is_value(value):
        return "Check that quotes and brackets are closed, that text is in quotes, and that commas separate items."
    return f"Write: {' or '.join(f'{key} = {spelling}' for spelling in _spellings(value))}"


def _spellings(value: str) -> list[str]:
    """How TOML spells what may have been meant by an unquoted `value`."""
    if _is_value(value):
        return [value]
    if value.lower() in ("true", "false"):
        return [value.lower()]
    if re.fullmatch(r"\.\d+", value):
        return [f"0{value}"]
    if re.fullmatch(r"-?0,\d+", value):
        return [value.replace(",", ".")]
    if re.fullmatch(r"\d{1,3}([, ]\d{3})*[, ]000", value):
        return [re.sub("[, ]", "_", value)]
    if re.fullmatch(r"\(?\d+( *, *\d+)+\)?", value):
        numbers = re.findall(r"\d+", value)
        return [f"[{', '.join(numbers)}]", f'"{",".join(numbers)}"']
    return [f"'{value}'" if "\\" in value else f'"{value}"']


def _is_value(text: str) -> bool:
    try:
        tomllib.loads(f"key = {text}")
    except tomllib.TOMLDecodeError:
        return False
    return True


def error_at(path: str | Path, line: int | None, message: str) -> SettingError:
    return SettingError(f"{path}, line {line}: {message}" if line else f"{path}: {message}")
