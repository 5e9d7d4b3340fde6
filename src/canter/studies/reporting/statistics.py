"""The statistics of a study's runs, each computed when it is first asked for. `Study` is their public face."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from canter.analysis.comparisons import Baselines, FamilySize, Pair, judge, judge_by_env, ranking, table_of_pairs
from canter.analysis.scores import (
    Ranges,
    Samples,
    elementwise_mean,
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
from canter.core.schedule import parse_real
from canter.studies.folder import StudyQuestion, read_question
from canter.studies.reporting.identical import IdenticalMethods, find_identical
from canter.studies.reporting.methods import assign_methods, differing_settings, show_value
from canter.studies.reporting.question import ScoreSpec, rescored, resolve_question
from canter.studies.reporting.results import (
    Cost,
    RunResult,
    grouped,
    natural_order,
    printable,
    read_results,
)
from canter.studies.settings import VerdictSettings

_RUN_COLUMNS = ("method", "algorithm", "env", "seed", "status", "step", "score", "latest", "problem", "path")


@dataclass(frozen=True, eq=False)
class Statistics:
    folder: Path
    results: list[RunResult]
    skipped: dict[Path, str]  # With the reason for each.
    references: Ranges  # The scores that count as 0 and 1, where the user gave them as `normalize`.
    # These two cover every run that was read, so that a selection keeps a method's normalised scores and its colour.
    ranges: Ranges
    all_pens: dict[str, Pen]
    question: StudyQuestion
    chosen_from: int = 0  # Among how many methods these were picked by their results.
    family: FamilySize | None = None  # How many tests there were to make before that choice.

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
            question = resolve_question(given, question if is_complete else read_question(folder), names)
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
    def score_spec(self) -> ScoreSpec:
        return ScoreSpec.of(self.question.score)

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
    def identical(self) -> list[IdenticalMethods]:
        return find_identical(self.results)

    @cached_property
    def _evidence(self) -> tuple[Samples, Samples, Baselines]:
        """What the tests are made on: raw scores, normalised scores, and the baselines' episodes."""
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
        """Each method's means of the costs that some run has a limit on, and of the parts of a vector reward."""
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
        """The environments on which some run has a score."""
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
