"""Tuned settings, as data: a file for each algorithm, and in it a table for each environment or family."""

import tomllib
from importlib import resources
from typing import Any

from canter.core.errors import SettingError, suggestion


def presets_of(algorithm: str | None) -> dict[str, dict[str, Any]]:
    """A table that says `like = "table"`, or `like = "algorithm.table"`, starts from that one.

    A file that begins with `like = "algorithm"` has all of that one's tables, but for those that it replaces.
    """
    file = resources.files(__name__) / f"{algorithm}.toml"
    tables = tomllib.loads(file.read_text("utf-8") if file.is_file() else "")
    presets = presets_of(tables.pop("like")) if "like" in tables else {}
    for name, table in tables.items():
        owner, _, like = table.pop("like", "").rpartition(".")
        presets[name] = ((presets_of(owner) if owner else presets)[like] if like else {}) | table
    return presets


def choose_preset(
    algorithm: str | None, asked: str | None, env_id: str | None, family: str | None
) -> tuple[str | None, dict[str, Any]]:
    """The name and the values of the preset asked for; with "auto", of the environment's, or else its family's."""
    presets = presets_of(algorithm)
    if asked == "auto":
        asked = next((name for name in (env_id, family) if name in presets), None)
    if asked is None:
        return None, {}
    if asked not in presets:
        raise SettingError(
            f"There is no preset {asked!r} for this algorithm.{suggestion(asked, presets)} "
            f"Choose from {', '.join(['auto', 'none', *presets])}."
        )
    return asked, presets[asked]
