"""Finds the runs in a folder, and reads what each has shown so far. Nothing that a run's files name is executed."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from canter.analysis.alignment import Curve
from canter.analysis.formatting import counted
from canter.core.code import unqualified
from canter.core.errors import CanterError, FormatError
from canter.core.limits import by_cost, column_of
from canter.core.settings import settings_of
from canter.runs.checkpoints import Checkpoints
from canter.runs.config_file import RunRecord, read_config, restore_settings
from canter.runs.fingerprint import single_hashes
from canter.runs.folder import RunFolder, is_aside
from canter.runs.log_tables import reaches_return, read_episodes, read_metrics
from canter.runs.logs import read_findings
from canter.runs.settings import RunSettings
from canter.studies.folder import ESTIMATED, Member, Score, members_among, read_failure, read_member, read_score

RETURN, EVAL_RETURN = "return", "eval_return"
_RECENT_EPISODES = 100


class Cost(NamedTuple):
    """The mean total of an episode, beside its limit. NaN stands for what there is none of."""

    mean: float
    sampled: float
    limit: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RunResult:
    """What one run has shown so far."""

    path: Path
    algorithm: str  # As the user named it.
    env: str
    seed: int
    status: Literal["finished", "unfinished", "waiting", "failed"]
    method: str = ""  # With the settings that tell it from others of its name, once those are known.
    settings: dict[str, Any] = field(default_factory=dict)  # A table's entries are named as in env_kwargs.size.
    grid: tuple[str, ...] = ()  # The names of those that its study varies.
    code: str = ""  # A hash of the user's code.
    in_study: bool = False
    baseline: bool = False
    position: int = 0
    step: int = 0
    score: float = math.nan  # Only a finished run has one.
    scoring: str = ""  # How it came about, in words.
    level: float = math.nan  # A baseline's mean return, whatever the score is.
    success_rate: float | None = None  # In the episodes that a study scored it on.
    capped: bool = False
    returns: Sequence[float] = ()  # Of the episodes behind a baseline's score.
    latest: float = math.nan  # The last evaluation, or else the last episodes of training.
    problem: str = ""
    findings: tuple[str, ...] = ()  # The names of those that it ended with.
    costs: dict[str, Cost] = field(default_factory=dict)  # Measured as the score is.
    curves: dict[str, Curve | None] = field(default_factory=dict)

    @property
    def has_score(self) -> bool:
        """A finished run has none if it was never evaluated and no episode ended, or lacks the number asked for."""
        return not math.isnan(self.score)

    @property
    def has_config(self) -> bool:
        """False for a baseline, and for a run that has not started."""
        return bool(self.code)

    def curve(self, metric: str) -> Curve | None:
        """The curves of returns were read with the run. Any other column of the logs is read now."""
        if metric in self.curves or not self.has_config:
            return self.curves.get(metric)
        folder = RunFolder(self.path)
        table = read_metrics(folder.metrics_path)
        table = table if metric in table else read_episodes(folder.episodes_path)
        return Curve.of(table["step"], table[metric]) if metric in table else None


def logged_columns(run: RunResult) -> list[str]:
    folder = RunFolder(run.path)
    return [*read_metrics(folder.metrics_path), *read_episodes(folder.episodes_path)] if run.has_config else []


def read_result(path: Path) -> RunResult:
    """Raises a `CanterError` if the folder holds a damaged run, or no run."""
    member, folder = read_member(path), RunFolder(path)
    if member is None:
        return _read_run(folder)
    has_started = folder.config_path.exists() and folder.metrics_path.exists()
    named: dict[str, Any] = {"algorithm": printable(member.method), "env": printable(member.env), "seed": member.seed}
    if has_started:
        result = replace(_read_run(folder), **named, status="unfinished", score=math.nan, scoring="", costs={})
    else:
        result = RunResult(path=path, **named, status="waiting")
    return _as_member(result, member, read_score(path), read_failure(path))


def printable(text: str) -> str:
    """With escapes for what would break a line, steer a terminal or fail to encode."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def grouped(results: Iterable[RunResult], key: Callable[[RunResult], Hashable]) -> list[list[RunResult]]:
    groups: dict[Hashable, list[RunResult]] = {}
    for run in results:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def natural_order(text: str) -> list[Any]:
    """A key that puts run-2 before run-10, and lr=3e-05 before lr=0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", text)
    return [float(part) if index % 2 else part.lower() for index, part in enumerate(parts)]


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of each table under dotted names, such as env_kwargs.size."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        entries = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        flat |= {printable(key): item for key, item in entries.items()}
    return flat


def _read_run(folder: RunFolder) -> RunResult:
    for path in (folder.config_path, folder.episodes_path, folder.metrics_path):
        if not path.is_file():
            raise FormatError(f"It has no {path.name}.")
    stored, record = read_config(folder.config_path)
    seed, budget = stored.get("seed"), stored.get("steps")
    if not (isinstance(seed, int) and isinstance(budget, int)):
        raise FormatError(f"{folder.config_path} is damaged: its seed and steps are not both whole numbers.")

    episodes, metrics = read_episodes(folder.episodes_path), read_metrics(folder.metrics_path)
    checkpoints = Checkpoints(folder.checkpoints_path).steps()
    step = int(max([0, *checkpoints, *episodes["step"].iloc[-1:], *metrics["step"].iloc[-1:]]))
    evaluations = metrics.reindex(columns=["step", EVAL_RETURN]).dropna()
    if isinstance(target := stored.get("stop_at_return"), int | float) and reaches_return(metrics, step, target):
        budget = step
    is_finished = step >= budget
    recent = episodes.tail(min(_RECENT_EPISODES, math.ceil(len(episodes) / 10)))
    is_evaluated = len(evaluations) > 0 and (not is_finished or evaluations["step"].iloc[-1] >= budget)
    if is_evaluated:
        latest = evaluations[EVAL_RETURN].iloc[-1]
        scoring = "the final policy's mean return in the run's last evaluation"
    else:
        latest = recent[RETURN].mean()
        scoring = f"the mean return in the last tenth of the training episodes, or the last {_RECENT_EPISODES}"
    return RunResult(
        path=folder.path,
        algorithm=printable(unqualified(record.algorithm)),
        env=printable(",".join(map(unqualified, record.env.split(",")))),
        seed=seed,
        status="finished" if is_finished else "unfinished",
        settings=flattened(restore_settings(stored) | record.code),
        code=_code_hash(record),
        step=step,
        score=float(latest) if is_finished and math.isfinite(latest) else math.nan,
        scoring=scoring,
        latest=float(latest),
        findings=tuple(printable(each.name) for each in read_findings(folder, step) or ()),
        costs=_logged_costs(stored, metrics, recent, is_evaluated) if is_finished else {},
        curves={
            RETURN: Curve.of(episodes["step"], episodes[RETURN], end=step),
            EVAL_RETURN: Curve.of(evaluations["step"], evaluations[EVAL_RETURN]),
        },
    )


def _logged_costs(stored: Mapping[str, Any], metrics: Any, recent: Any, is_evaluated: bool) -> dict[str, Cost]:
    """From the last evaluation, or else from the `recent` episodes of training."""
    limits = by_cost(settings_of(RunSettings)["cost_limit"].read(restore_settings(stored).get("cost_limit")))

    def last(column: str) -> float:
        return float(values.iloc[-1]) if len(values := metrics.reindex(columns=[column])[column].dropna()) else math.nan

    def cost(column: str, limit: float) -> Cost:
        if is_evaluated:
            return Cost(last(f"eval_{column}"), last(f"eval_sampled_{column}"), limit)
        return Cost(in_training := float(recent.reindex(columns=[column])[column].mean()), in_training, limit)

    return {printable(name): cost(column_of(name), limit) for name, limit in limits.items()}


def _as_member(result: RunResult, member: Member, score: Score | None, failure: str | None) -> RunResult:
    grid = flattened(member.grid)
    asked = {} if member.baseline else {"steps": member.steps}
    result = replace(
        result,
        settings=result.settings | asked | grid,
        grid=tuple(grid),
        in_study=True,
        baseline=member.baseline,
        position=member.position,
    )
    if score is None:
        cause = "" if failure is None else printable(failure.strip().partition("\n\n")[0][:500].replace("\n", " "))
        return result if failure is None else replace(result, status="failed", problem=cause)
    if not math.isfinite(score.mean):
        return replace(result, status="failed", problem="Its return is not finite.")
    episodes = counted(len(score.returns), "episode") + (f" of seed {score.episode_seed}" if score.episode_seed else "")
    scoring = f"the {printable(score.policy)} policy's mean return over the same {episodes}"
    if score.policy == ESTIMATED:
        scoring = "an estimate from the data: the final policy's discounted return, or its held-out log-likelihood"
    costs = {
        printable(name): Cost(mean, score.sampled_costs.get(name, math.nan), score.limits.get(name, math.nan))
        for name, mean in score.costs.items()
    }
    result = replace(result, costs=costs, success_rate=score.success_rate)
    result = replace(result, returns=score.returns, level=score.mean) if member.baseline else result
    return replace(
        result, status="finished", step=score.step, score=score.mean, scoring=scoring, capped=score.capped > 0
    )


def _code_hash(record: RunRecord) -> str:
    """Without the defaults of settings, whose values are compared as such."""
    hashes = [value for name, value in single_hashes(record.fingerprints).items() if ".Settings." not in name]
    return hashlib.sha256(json.dumps(sorted(hashes)).encode()).hexdigest()[:6]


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
