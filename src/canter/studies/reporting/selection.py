"""Chooses a part of a study's runs: those with given settings, or those of each algorithm's best settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import pandas as pd

from canter.analysis.scores import (
    AVERAGES,
    mean,
    normalized,
    samples_of,
    score_ranges,
)
from canter.core.errors import SettingError, join_names, suggestion
from canter.core.schedule import Schedule, parse_whole
from canter.runs.folder import RunFolder
from canter.runs.log_tables import read_episodes
from canter.studies.reporting.methods import show_value
from canter.studies.reporting.results import (
    RETURN,
    RunResult,
    flattened,
    grouped,
)
from canter.studies.reporting.statistics import Statistics, score_table

Criterion: TypeAlias = str | Callable[[pd.DataFrame], float]

_RUN_FIELDS = ("method", "algorithm", "env", "seed", "status")


def matching_runs(results: Sequence[RunResult], wanted: Mapping[str, Any], *, keep: bool) -> list[RunResult]:
    """The runs that meet every condition; or, unless `keep`, all the others. Without conditions, all the runs."""
    if not (conditions := flattened(wanted)):
        return list(results)
    known = {*_RUN_FIELDS, *(name for run in results for name in run.settings)}
    for name in conditions.keys() - known:
        raise SettingError(f"None of these runs has a setting {name!r}.{suggestion(name, known)}")

    def meets_all(run: RunResult) -> bool:
        return all(any(_meets(each, value) for each in _values(run, name)) for name, value in conditions.items())

    if chosen := [run for run in results if meets_all(run) == keep]:
        return chosen
    asked = " and ".join(f"{name}={value!r}" for name, value in conditions.items())
    found = "; ".join(f"{name}: {_values_found(results, name)}" for name in conditions)
    raise SettingError(f"{'No' if keep else 'Every'} run has {asked}, so none is left. The values are {found}.")


def best_runs(stats: Statistics, count: int, by: Criterion, per_env: bool) -> list[RunResult]:
    """The runs of each algorithm's best settings, of which those within their limits come first.

    Baselines stay, and so does a method that `against` names with its settings.
    """
    if not (callable(by) or by in (*AVERAGES, "area")):
        raise SettingError(f"by={by!r} is not a score. Choose {', '.join(AVERAGES)} or area, or give a function.")
    if not isinstance(count, int) or count < 1:
        raise SettingError(f"{count!r} is not a number of settings to keep. Give a whole number from 1.")
    trained = [run for run in stats.results if not run.baseline]
    measured = {run: _measure(run, by) for run in trained if run.status == "finished"}
    scores = {run: score for run, score in measured.items() if math.isfinite(score)}
    if not scores:
        raise SettingError("No trained run has finished with a score yet, so no setting is best. Try again later.")
    # The user's ranges apply only to numbers in the units of the score.
    has_its_units = by in AVERAGES or (by == "area" and stats.score_spec.column == RETURN)
    ranges = score_ranges(score_table(scores.items())) | (dict(stats.references) if has_its_units else {})
    average = AVERAGES.get(by, mean) if isinstance(by, str) else mean

    def contest(run: RunResult) -> tuple[str, str]:
        return run.algorithm, run.env if per_env else ""

    winners = set()
    for rivals in grouped(scores, contest):
        samples = samples_of(normalized(score_table((run, scores[run]) for run in rivals), ranges))
        # A setting that lacks an environment cannot be ranked against one that has it.
        over = replace(stats, results=rivals).over_limit
        merit = {
            name: (len(by_env), name not in over, average(list(by_env.values()))) for name, by_env in samples.items()
        }
        winners |= {
            (contest(rivals[0]), method) for method in sorted(merit, key=merit.__getitem__, reverse=True)[:count]
        }
    winners |= {(contest(run), run.method) for run in trained if run.method in stats.question.against}
    return [run for run in stats.results if run.baseline or (contest(run), run.method) in winners]


def _measure(run: RunResult, by: Criterion) -> float:
    if callable(by):
        return float(by(read_episodes(RunFolder(run.path).episodes_path)))
    if by == "area":
        return curve.area() if (curve := run.curve(RETURN)) else math.nan
    return run.score


def _values(run: RunResult, name: str) -> list[Any]:
    if name in _RUN_FIELDS:
        return [getattr(run, name), *[run.algorithm] * (name == "method")]
    return [run.settings[name]] if name in run.settings else []


def _meets(value: Any, wanted: Any) -> bool:
    """Several wanted values are alternatives. For a setting that is itself a list, alternatives are a list of lists."""
    if callable(wanted):
        return bool(wanted(value))
    if _canonical(wanted) == _canonical(value):
        return True
    if isinstance(wanted, str) and "," in wanted:
        wanted = wanted.split(",")
    is_many = isinstance(wanted, list | tuple | set | frozenset | range)
    if isinstance(value, list | tuple) and _canonical(wanted if is_many else [wanted]) == _canonical(value):
        return True
    return is_many and _canonical(value) in map(_canonical, wanted)


def _canonical(value: Any) -> Any:
    """The same for each way to write a value: 100k and 100000, "3e-4:0" and "0.0003:0.0", None and "none"."""
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    text = str(value).strip()
    for read in (parse_whole, Schedule):
        with suppress(ValueError):
            return read(text)
    return text.lower() if text.lower() in ("none", "true", "false") else text


def _values_found(results: Sequence[RunResult], name: str) -> str:
    values = dict.fromkeys(show_value(value) for run in results for value in _values(run, name)[-1:])
    return join_names(values, most=20)
