"""Sorts runs into methods, and names each by the settings that tell it from the others.

A method is an algorithm with one choice of settings, so its runs differ only in their seed and environment.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.runs.settings import INCIDENTAL
from canter.studies.reporting.results import RunResult, grouped, natural_order, printable

# These change at most the last bits of what a run learns.
_INCIDENTAL = INCIDENTAL | {"seed", "eval_episodes", "compile"}
_CODE = "code"
_MOST_NAMED, _LONGEST_VALUE = 3, 40


def assign_methods(results: Sequence[RunResult]) -> tuple[list[RunResult], dict[Path, str]]:
    """Returns the runs with `method` filled in, in the study's order; and why each duplicate of a run was left out."""
    methods: dict[RunResult, str] = {}
    for alike in grouped(results, lambda run: (run.algorithm, *_assignments(run, run.grid))):
        names, is_abridged = _distinguishing_settings(alike)
        for run in alike:
            assignments = [*_assignments(run, [*run.grid, *names]), *["…"] * is_abridged]
            methods[run] = f"{run.algorithm} ({', '.join(assignments)})" if assignments else run.algorithm

    kept = []
    repeats: dict[Path, str] = {}
    for same in grouped(results, lambda run: (methods[run], run.env, run.seed)):
        first, *others = sorted(same, key=lambda run: (run.status != "finished", -run.step))
        kept.append(replace(first, method=methods[first]))
        repeats |= {run.path: f"It has the settings and seed of {printable(str(first.path))}." for run in others}

    sort_keys = {runs[0].method: _sort_key(runs) for runs in grouped(kept, lambda run: run.method)}
    return sorted(kept, key=lambda run: (sort_keys[run.method], natural_order(run.env), run.seed)), repeats


def differing_settings(results: Iterable[RunResult]) -> list[str]:
    """The names that have several values among the runs that have them."""
    values: dict[str, set[str]] = {}
    for run in results:
        for name, value in run.settings.items():
            if name not in _INCIDENTAL or name in run.grid:
                values.setdefault(name, set()).add(show_value(value))
    return [name for name, seen in values.items() if len(seen) > 1]


def show_value(value: Any) -> str:
    """Short, and different for different values."""
    text = printable(f"[{', '.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value))
    if len(text) > _LONGEST_VALUE:
        return f"{text[: _LONGEST_VALUE - 10]}… #{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return text.lower() if value is None or isinstance(value, bool) else text


def _distinguishing_settings(alike: list[RunResult]) -> tuple[list[str], bool]:
    """The settings that tell these runs apart, and whether more differ. Presets may differ between environments."""
    groups = grouped((run for run in alike if run.has_config), lambda run: run.env)
    differing = list(dict.fromkeys(name for runs in groups for name in differing_or_absent(runs)))
    needed = []
    for name in [*differing, _CODE]:
        parts = [part for runs in groups for part in _split(runs, name)]
        if len(parts) > len(groups):
            groups = parts
            needed.append(name)
    if len(differing) > _MOST_NAMED:
        return needed, not set(differing) <= set(needed)
    return differing + [_CODE] * (_CODE in needed), False


def differing_or_absent(runs: list[RunResult]) -> list[str]:
    """`differing_settings`, and the entries of tables such as `env_kwargs` that only some of the runs have."""
    names = dict.fromkeys(name for run in runs for name in run.settings if "." in name)
    return [*differing_settings(runs), *(name for name in names if any(name not in run.settings for run in runs))]


def _split(runs: list[RunResult], name: str) -> list[list[RunResult]]:
    return grouped(runs, lambda run: tuple(_assignments(run, [name])))


def _assignments(run: RunResult, names: Iterable[str]) -> list[str]:
    values = {_CODE: run.code} | run.settings if run.has_config else run.settings
    return [f"{name}={show_value(values[name])}" for name in names if name in values]


def _sort_key(runs: list[RunResult]) -> tuple[Any, ...]:
    return min(run.position for run in runs), natural_order(runs[0].method), runs[0].method
