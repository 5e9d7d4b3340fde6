"""The statistics of some runs, each worked out when it is first asked for; and the selection of a part of the runs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import pandas as pd

from canter.analysis.comparisons import Baselines, FamilySize, Pair, judge, judge_by_env, ranking, table_of_pairs
from canter.analysis.scores import (
    AVERAGES,
    Ranges,
    Samples,
    elementwise_mean,
    mean,
    normalized,
    samples_of,
    score_ranges,
    table_by_env,
    table_of_profiles,
    table_overall,
)
from canter.analysis.style import Pen, pens_for
from canter.core.errors import SettingError, suggestion
from canter.core.limits import PART
from canter.core.schedule import Schedule, parse_real, parse_whole
from canter.runs.folder import RunFolder
from canter.runs.log_tables import read_episodes
from canter.studies.folder import StudyQuestion, read_question
from canter.studies.reporting.identical import Twins, find_twins
from canter.studies.reporting.question import Yardstick, asked, rescored
from canter.studies.reporting.results import (
    RETURN,
    Cost,
    RunResult,
    assign_methods,
    differing_settings,
    flattened,
    grouped,
    natural_order,
    printable,
    read_results,
    show_value,
)
from canter.studies.settings import VerdictSettings

_RUN_COLUMNS = ("method", "algorithm", "env", "seed", "status", "step", "score", "latest", "problem", "path")

Criterion: TypeAlias = str | Callable[[pd.DataFrame], float]

_RUN_FIELDS = ("method", "algorithm", "env", "seed", "status")
_MOST_LISTED = 10


@dataclass(frozen=True, eq=False)
class Findings:
    folder: Path
    results: list[RunResult]
    skipped: dict[Path, str]  # With the reason for each.
    references: Ranges  # Those that the user gave.
    # These two cover every run that was read, so that a selection keeps a method's normalised scores and its colour.
    ranges: Ranges
    all_pens: dict[str, Pen]
    question: StudyQuestion
    chosen_from: int = 0  # Among how many methods these were picked by their results.
    family: FamilySize | None = None  # The tests that there were before that.

    @classmethod
    def read(
        cls, folder: Path, runs: Iterable[Path] | None, references: Mapping[str, Any], given: VerdictSettings
    ) -> Self:
        found, skipped = read_results(folder, runs)
        results, repeats = assign_methods(found)
        question = StudyQuestion()
        if results:
            names = dict.fromkeys(name for run in results for name in (run.algorithm, run.method))
            is_complete = given.against is not None and given.score is not None
            question = asked(given, question if is_complete else read_question(folder), names)
            results = rescored(results, question.score)
        references = _parse_references(references, {run.env for run in results}) if results else {}
        ranges = score_ranges(_final_scores(results)) | references
        pens = pens_for(run.method for run in results)
        return cls(folder, results, dict(sorted((skipped | repeats).items())), references, ranges, pens, question)

    def picked(self, results: list[RunResult]) -> Self:
        """A part that was chosen by its results, which the verdicts have to allow for."""
        family = self.family or FamilySize.of(samples_of(self.scores), self.against)
        return replace(self, results=results, chosen_from=self.chosen_from or len(self.ranking), family=family)

    @property
    def yardstick(self) -> Yardstick:
        return Yardstick.of(self.question.score)

    @cached_property
    def against(self) -> set[str] | None:
        """The methods that the others are tested against. A label stands for every point of its grid."""
        names = set(self.question.against)
        return {run.method for run in self.results if names & {run.method, run.algorithm}} if names else None

    @cached_property
    def scores(self) -> pd.DataFrame:
        return _final_scores(self.results)

    @cached_property
    def normalized(self) -> pd.DataFrame:
        return normalized(self.scores, self.ranges)

    @cached_property
    def ranking(self) -> list[str]:
        return ranking(samples_of(self.normalized))

    @cached_property
    def pairs(self) -> list[Pair]:
        return judge(*self._evidence, self.against, self.family)

    @cached_property
    def pairs_by_env(self) -> list[Pair]:
        return judge_by_env(*self._evidence, self.against, self.family)

    @cached_property
    def twins(self) -> list[Twins]:
        return find_twins(self.results)

    @cached_property
    def _evidence(self) -> tuple[Samples, Samples, Baselines]:
        seeds = grouped((run for run in self.results if run.returns), lambda run: (run.method, run.env))
        episodes = score_table(
            (runs[0], each) for runs in seeds for each in elementwise_mean([r.returns for r in runs])
        )
        baselines = Baselines(samples_of(episodes), samples_of(normalized(episodes, self.ranges)))
        return samples_of(self.scores), samples_of(self.normalized), baselines

    @cached_property
    def table(self) -> pd.DataFrame:
        return table_by_env(self.scores)

    @cached_property
    def overall(self) -> pd.DataFrame:
        return table_overall(self.normalized)

    @cached_property
    def profiles(self) -> pd.DataFrame:
        return table_of_profiles(self.normalized)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return table_of_pairs(self.pairs)

    @cached_property
    def comparisons_by_env(self) -> pd.DataFrame:
        table = table_of_pairs(self.pairs_by_env).rename(columns={"envs": "env"})
        return table.assign(env=[pair.envs[0] for pair in self.pairs_by_env])

    @cached_property
    def costs(self) -> pd.DataFrame:
        """Of those that some run has a limit on, and of the parts of a reward."""
        found = [(run, name, cost) for run in self.results if run.has_score for name, cost in run.costs.items()]
        limited = {name for _, name, cost in found if not math.isnan(cost.limit) or name.startswith(PART)}
        rows = [
            (run.method, run.env, name, *cost, cost.mean > cost.limit) for run, name, cost in found if name in limited
        ]
        table = pd.DataFrame(rows, columns=["method", "env", "cost", *Cost._fields, "seeds_over"])
        means = dict.fromkeys(Cost._fields, "mean") | {"seeds_over": "sum"}
        return table.groupby(["method", "env", "cost"], sort=False, as_index=False).agg(means)

    @property
    def over_limit(self) -> list[str]:
        """The methods whose mean cost is above a limit."""
        return list(dict.fromkeys(self.costs["method"][self.costs["mean"] > self.costs["limit"]]))

    @cached_property
    def runs(self) -> pd.DataFrame:
        names = differing_settings(self.results)
        rows = [[*(getattr(run, c) for c in _RUN_COLUMNS), *map(run.settings.get, names)] for run in self.results]
        return pd.DataFrame(rows, columns=[*_RUN_COLUMNS, *map(_as_column, names)])

    @cached_property
    def settings(self) -> pd.DataFrame:
        started = [run for run in self.results if run.has_config]
        names = differing_settings(started)
        rows = [
            [run.method, run.env, *(show_value(run.settings[name]) if name in run.settings else "" for name in names)]
            for run, *_ in grouped(started, lambda run: (run.method, run.env))
        ]
        return pd.DataFrame(rows, columns=["method", "env", *map(_as_column, names)])

    @property
    def envs(self) -> list[str]:
        """Those on which some run has a score."""
        return list(self.scores["env"].unique())

    @property
    def spans_envs(self) -> bool:
        """Whether there is a result over several environments."""
        return self.scores["env"].nunique() > 1 and not self.overall.empty

    @property
    def pens(self) -> dict[str, Pen]:
        """The whole study's, unless it has so many methods that some of these would look alike."""
        pens = {run.method: self.all_pens[run.method] for run in self.results}
        return pens if len(set(pens.values())) == len(pens) else pens_for(pens)

    def relative(self, path: Path) -> str:
        return printable(str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path))


def score_table(scores: Iterable[tuple[RunResult, float]]) -> pd.DataFrame:
    rows = [(run.method, run.env, score) for run, score in scores]
    return pd.DataFrame(rows, columns=["method", "env", "score"]).astype({"score": float})


def _final_scores(results: list[RunResult]) -> pd.DataFrame:
    by_env = sorted(results, key=lambda run: natural_order(run.env))
    return score_table((run, run.score) for run in by_env if run.has_score)


def _as_column(setting: str) -> str:
    return f"settings.{setting}" if setting in _RUN_COLUMNS else setting


def _parse_references(references: Mapping[str, Any], envs: set[str]) -> dict[str, tuple[float, float]]:
    """Entries for other environments are passed over, so that one table can serve a whole suite."""
    if references and not envs & references.keys():
        first = next(iter(references))
        raise SettingError(f"normalize names {first!r}, but no run is on it.{suggestion(str(first), envs)}")
    ranges = {}
    for env in envs & references.keys():
        try:
            given = references[env]
            low, high = map(parse_real, given.split(",") if isinstance(given, str) else given)
            if low >= high:
                raise ValueError
        except (ValueError, TypeError):
            raise SettingError(
                f"normalize gives {env} {given!r}. Give the score that counts as 0 and a higher one that counts as 1, "
                "such as (22, 500)."
            ) from None
        ranges[env] = low, high
    return ranges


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
    found = "; ".join(f"{name}: {_listed(results, name)}" for name in conditions)
    raise SettingError(f"{'No' if keep else 'Every'} run has {asked}, so none is left. The values are {found}.")


def best_runs(findings: Findings, count: int, by: Criterion, per_env: bool) -> list[RunResult]:
    """The runs of each algorithm's best settings, of which those within their limits come first.

    Baselines stay, and so does a method that `against` names with its settings.
    """
    if not (callable(by) or by in (*AVERAGES, "area")):
        raise SettingError(f"by={by!r} is not a score. Choose {', '.join(AVERAGES)} or area, or give a function.")
    if not isinstance(count, int) or count < 1:
        raise SettingError(f"{count!r} is not a number of settings to keep. Give a whole number from 1.")
    trained = [run for run in findings.results if not run.baseline]
    measured = {run: _measure(run, by) for run in trained if run.status == "finished"}
    scores = {run: score for run, score in measured.items() if math.isfinite(score)}
    if not scores:
        raise SettingError("No trained run has finished with a score yet, so no setting is best. Try again later.")
    # The user's ranges apply only to numbers in the units of the score.
    has_its_units = by in AVERAGES or (by == "area" and findings.yardstick.column == RETURN)
    ranges = score_ranges(score_table(scores.items())) | (dict(findings.references) if has_its_units else {})
    average = AVERAGES.get(by, mean) if isinstance(by, str) else mean

    def contest(run: RunResult) -> tuple[str, str]:
        return run.algorithm, run.env if per_env else ""

    winners = set()
    for rivals in grouped(scores, contest):
        samples = samples_of(normalized(score_table((run, scores[run]) for run in rivals), ranges))
        # A setting that lacks an environment cannot be ranked against one that has it.
        over = replace(findings, results=rivals).over_limit
        merit = {
            name: (len(by_env), name not in over, average(list(by_env.values()))) for name, by_env in samples.items()
        }
        winners |= {
            (contest(rivals[0]), method) for method in sorted(merit, key=merit.__getitem__, reverse=True)[:count]
        }
    winners |= {(contest(run), run.method) for run in trained if run.method in findings.question.against}
    return [run for run in findings.results if run.baseline or (contest(run), run.method) in winners]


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
    """Several values are alternatives, unless the setting itself is a list. Then they are in a list or set of lists."""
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


def _listed(results: Sequence[RunResult], name: str) -> str:
    values = list(dict.fromkeys(show_value(value) for run in results for value in _values(run, name)[-1:]))
    return ", ".join(values[:_MOST_LISTED]) + (" and more" if len(values) > _MOST_LISTED else "")
