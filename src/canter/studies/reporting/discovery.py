"""Finds the runs in a folder, and says why anything else in it is left out."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from canter.core.errors import CanterError
from canter.runs.folder import is_aside
from canter.studies.member import members_among
from canter.studies.reporting.results import RunResult, natural_order, printable, read_result


def read_results(folder: Path, runs: Iterable[Path] | None = None) -> tuple[list[RunResult], dict[Path, str]]:
    """The runs at any depth of `folder`, or else just `runs`; and the reason for each folder that was skipped."""
    paths, skipped = _search(folder) if runs is None else (list(dict.fromkeys(runs)), {})
    results = []
    for path in paths:
        try:
            results.append(read_result(path))
        except (CanterError, OSError, OverflowError) as error:
            skipped[path] = printable(getattr(error, "finding", str(error)).replace(f"{path}{os.sep}", ""))
    return _with_code_of_first_seed(results), dict(sorted(skipped.items()))


def _with_code_of_first_seed(results: list[RunResult]) -> list[RunResult]:
    """A study adds seeds of edited code only when it is told that the edit is harmless, so they are one method."""
    codes: dict[Path, str] = {}
    return [
        replace(run, code=codes.setdefault(run.path.parent, run.code)) if run.in_study and run.has_config else run
        for run in results
    ]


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
        elif path != folder and is_aside(path):
            inner.clear()
            skipped[path] = "A restart has replaced it."
        elif ".canter-run" in files or {"config.toml", "episodes.csv"} <= set(files):
            inner.clear()
            runs.add(path)
        else:
            inner[:] = sorted(each for each in inner if not each.startswith((".", "__pycache__")))
            runs.update(members_among(path / file for file in files))  # Some have no folder.
            if "journal.jsonl" in files and {"trials", "comparison"} <= set(inner):
                inner.remove("trials")
                skipped[path / "trials"] = "These runs chose a tuning's winner, and flatter it. Report on them alone."
    holding = {parent for path in (*runs, *skipped) for parent in (path, *path.parents)}
    for path in visited.values():
        if path not in holding and path != folder and (path.parent in holding or path.parent == folder):
            skipped[path] = "It holds no run of Canter's."
    return sorted(runs, key=lambda path: natural_order(str(path))), skipped
