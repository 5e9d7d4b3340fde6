"""Finds the runs in a folder, and says why anything else in it is left out."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from canter.core.errors import CanterError
from canter.studies.member import find_members
from canter.studies.results import Result, natural_order, printable, read_result

_MOVED_ASIDE = re.compile(r".+\.old-[0-9]+")


def read_results(folder: Path, runs: Iterable[Path] | None = None) -> tuple[list[Result], dict[Path, str]]:
    """The runs at any depth of `folder`, or else just `runs`; and the reason for each folder that was skipped."""
    paths, skipped = _search(folder) if runs is None else (list(dict.fromkeys(runs)), {})
    results = []
    for path in paths:
        try:
            results.append(read_result(path))
        except (CanterError, OSError, OverflowError) as error:
            skipped[path] = printable(getattr(error, "finding", str(error)).replace(f"{path}{os.sep}", ""))
    return results, dict(sorted(skipped.items()))


def _search(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    runs: set[Path] = set()
    skipped: dict[Path, str] = {}
    # Links are followed, but never upwards or to the same place twice.
    visited = dict.fromkeys(folder.resolve().parents, folder)

    def note_unreadable(error: OSError) -> None:
        skipped[Path(error.filename)] = f"It cannot be read: {error.strerror}."

    for name, inner, files in os.walk(folder, onerror=note_unreadable, followlinks=True):
        path = Path(name)
        if visited.setdefault(path.resolve(), path) != path:
            inner.clear()
        elif ".canter-run" in files or {"config.toml", "episodes.csv"} <= set(files):
            inner.clear()
            if path != folder and _MOVED_ASIDE.fullmatch(path.name):
                skipped[path] = "A restart has replaced it."
            else:
                runs.add(path)
        else:
            inner[:] = sorted(each for each in inner if not each.startswith((".", "__pycache__")))
            if path == folder or path.is_symlink():
                runs.update(find_members(path))  # Some have no folder.
    holding = {parent for path in (*runs, *skipped) for parent in (path, *path.parents)}
    for path in visited.values():
        if path not in holding and path != folder and (path.parent in holding or path.parent == folder):
            skipped[path] = "It holds no run of Canter's."
    return sorted(runs, key=lambda path: natural_order(str(path))), skipped
