"""What a study's verdicts are about: which methods the others are tested against, and on what score."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from canter.core.errors import SettingError, join_names, suggestion
from canter.studies.folder import Member, StudyQuestion
from canter.studies.reporting.methods import show_value
from canter.studies.reporting.results import (
    EVAL_RETURN,
    RETURN,
    RunResult,
    flattened,
    logged_columns,
    printable,
)
from canter.studies.settings import VerdictSettings

_AREA = "area"


@dataclass(frozen=True)
class ScoreSpec:
    """The parts of a `score`, which is written [-][area:]COLUMN. "area" alone is the area under the returns."""

    column: str
    is_area: bool
    is_negated: bool

    @classmethod
    def of(cls, score: str) -> Self:
        name = score.removeprefix("-")
        column = RETURN if name == _AREA else name.removeprefix(f"{_AREA}:")
        if not column:
            raise SettingError(
                f'score={score!r} names no number. Give "area", a column of the logs such as "eval_length", or both, '
                'as in "area:eval_return".'
            )
        return cls(column, column != name, name != score)

    @property
    def is_default(self) -> bool:
        return self == ScoreSpec.of(RETURN)

    @property
    def label(self) -> str:
        """For an axis or a sentence."""
        column = printable(self.column)
        area = "area under the learning curve" if column == RETURN else f"area under {column}"
        return "minus " * self.is_negated + (area if self.is_area else column)

    def scored(self, run: RunResult) -> RunResult:
        if self.is_default or run.status != "finished":
            return run
        sign = -1 if self.is_negated else 1
        if self.column == RETURN and not self.is_area:
            negated = [-each for each in run.returns]
            return replace(run, score=-run.score, scoring=f"minus {run.scoring}", returns=negated)
        values = [sign * value for value in self._values(run)]
        score = sum(values) / len(values) if values else math.nan
        return replace(run, score=score, scoring=self._scoring, returns=values if run.baseline else ())

    def _values(self, run: RunResult) -> Sequence[float]:
        """One for a trained run, and one for each episode of a baseline, whose curve would be flat."""
        if run.baseline:
            if self.column.removeprefix("eval_") == "success_rate" and run.success_rate is not None:
                successes = run.success_rate * len(run.returns)
                return [min(1, max(0, successes - episode)) for episode in range(len(run.returns))]
            return run.returns if self.column in (RETURN, EVAL_RETURN) else []
        if (curve := run.curve(self.column)) is None:
            return []
        return [curve.area() if self.is_area else curve.last(0 if self._is_evaluated else curve.end / 10)]

    @property
    def _is_evaluated(self) -> bool:
        return self.column.startswith("eval_")

    @property
    def _scoring(self) -> str:
        column = "training return" if self.column == RETURN else printable(self.column)
        if self.is_area:
            text = f"the area under its curve, as the mean {column} over all its steps"
        else:
            text = f"its last {column}" if self._is_evaluated else f"its mean {column} in the last tenth of its steps"
        return f"minus {text}" if self.is_negated else text


def resolve_question(given: VerdictSettings, stored: StudyQuestion, methods: Collection[str]) -> StudyQuestion:
    """`stored` supplies what is not given. `methods` has every name that `against` may use."""
    score = stored.score if given.score is None else given.score
    ScoreSpec.of(score)
    if given.against is None:
        return StudyQuestion(stored.against, score)
    names = list(dict.fromkeys(map(printable, _names_in(given.against, methods))))
    for name in names:
        if name not in methods:
            raise SettingError(
                f"against={name!r} is not one of the methods.{suggestion(name, methods)} "
                f"They are {join_names(methods, most=20)}."
            )
    return StudyQuestion(names, score)


def names_of(member: Member) -> list[str]:
    """What a run that is only planned will be called: by its label, and with its grid's values."""
    values = ", ".join(f"{name}={show_value(value)}" for name, value in flattened(member.grid).items())
    return [label := printable(member.method), f"{label} ({values})" if values else label]


def rescored(results: Sequence[RunResult], score: str) -> list[RunResult]:
    """Refuses a score that no finished run has. Baselines log nothing, so they count only where they are alone."""
    score_spec = ScoreSpec.of(score)
    scored = list(map(score_spec.scored, results))
    with_logs = [run for run in scored if not run.baseline] or scored
    finished = [run for run in with_logs if run.status == "finished"]
    if finished and not score_spec.is_default and not any(run.has_score for run in finished):
        raise SettingError(
            f"score={score!r} needs {score_spec.column!r}, which no finished run has logged."
            f"{advice_on(score, finished)} The runs are kept, so another `score` trains nothing again."
        )
    return scored


def advice_on(score: str, runs: Iterable[RunResult]) -> str:
    """Sentences, with a leading space, on what these runs have logged instead."""
    column, one_each = ScoreSpec.of(score).column, {run.algorithm: run for run in runs}.values()
    logged = dict.fromkeys(printable(name) for run in one_each for name in logged_columns(run))
    known = [name for name in (_AREA, *logged) if name not in ("step", column)]
    return f"{suggestion(column, known)} The logs have {join_names(known[1:], most=20)}." if known[1:] else ""


def _names_in(against: str | Sequence[str], methods: Collection[str]) -> Sequence[str]:
    """A flag separates names with commas, which a name's own brackets may hold too."""
    if not isinstance(against, str):
        return against
    return [against] if printable(against) in methods else list(filter(None, re.split(r",\s*(?![^()]*\))", against)))
