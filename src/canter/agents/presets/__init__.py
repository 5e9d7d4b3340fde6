"""Tuned settings, as data: a file for each algorithm, and in it a table for each environment or family.

The comment above a table, or else at the top of its file, says where its values come from. Those marked "our own" come
from a few trials, and not from a search.
"""

import copy
import functools
import tomllib
from importlib import resources
from typing import Any

from canter.core.errors import SettingError, suggestion

_parsed = functools.cache(tomllib.loads)  # Each run of a study asks several times.


def presets_of(algorithm: str | None) -> dict[str, dict[str, Any]]:
    """The table `base` is no preset: it lies under all of its file's, and holds what they rely on but do not tune."""
    tables = copy.deepcopy(_tables_of(algorithm))
    base = tables.pop("base", {})
    return {name: base | table for name, table in tables.items()}


def _tables_of(algorithm: str | None) -> dict[str, dict[str, Any]]:
    """A table that says `like = "table"`, or `like = "algorithm.table"`, starts from that one, without its base.

    A file that begins with `like = "algorithm"` has all of that one's tables, but for those that it replaces.
    """
    file = resources.files(__name__) / f"{algorithm}.toml"
    written = dict(_parsed(file.read_text("utf-8") if file.is_file() else ""))
    tables = _tables_of(written.pop("like")) if "like" in written else {}
    for name, table in written.items():
        own = dict(table)
        owner, _, like = own.pop("like", "").rpartition(".")
        tables[name] = ((_tables_of(owner) if owner else tables)[like] if like else {}) | own
    return tables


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
