"""What a tuning found, as tables, in words and as a settings file."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from canter.analysis.comparisons import BETTER
from canter.analysis.formatting import Sheet, counted, p_in_words, show_number
from canter.studies.reporting.study import Study
from canter.studies.tuning.journal import Trial
from canter.studies.tuning.search_space import SearchSpace, label_of

DEFAULT = "default"  # What the comparison calls the settings that the search started from.
_COLUMNS = ("trial", "status", "score", "step", "problem")
_LEADERS_SHOWN, _WIDTH = 5, 100


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    path: Path
    best: dict[str, Any]  # The winner's values of the settings that were searched, as keywords of `train`.
    config: Path  # A settings file with those and the fixed ones.
    trials: pd.DataFrame  # The winner first. Their scores flatter the leaders, which were picked for them.
    study: Study  # The winner and the default, on fresh seeds.
    verdict: str
    _defaults: dict[str, Any]

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in Counter(self.trials["status"]).items())
        leaders = self.trials[self.trials["status"] == "finished"][:_LEADERS_SHOWN]
        header = ["setting", DEFAULT, *(f"trial {number}" for number in leaders["trial"])]
        rows = [
            [name, label_of(default), *map(label_of, leaders[_column(name)])]
            for name, default in self._defaults.items()
        ]
        parts = [
            f"{self.path}: {counted(len(self.trials), 'trial')} ({counts})",
            Sheet("The best trials", header, [*rows, ["score", "", *map(show_number, leaders["score"])]]),
            self.study,
            textwrap.fill(self.verdict, _WIDTH) + f"\nTo train with the winner, add: --config {self.config}",
        ]
        return "\n\n".join(map(str, parts))

    __repr__ = __str__


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    finished = sorted((trial for trial in trials if trial.status == "finished"), key=lambda trial: trial.rank_key)
    return [*reversed(finished), *(trial for trial in trials if trial.status != "finished")]


def table_of(trials: Sequence[Trial], space: SearchSpace) -> pd.DataFrame:
    rows = [
        [trial.number, trial.status, trial.score, trial.step, trial.problem]
        + [each if isinstance(each, int | float) else label_of(each) for each in space.values_at(trial.point).values()]
        for trial in trials
    ]
    table = pd.DataFrame(rows, columns=[*_COLUMNS, *map(_column, space.dimensions)])
    over = [trial.excess for trial in trials]
    return table.assign(over_limit=over) if any(over) else table


def verdict_on(winner: Trial, study: Study) -> str:
    """Only the fresh seeds count: the best of many noisy scores is too high, even if no setting matters at all."""
    runs = study.runs
    if failed := Counter(runs["method"][runs["status"] == "failed"]):
        which = " and ".join(
            f"{counted(count, 'run')} of {'the default' if method == DEFAULT else 'the winner'}"
            for method, count in failed.items()
        )
        return f"There is no verdict on the tuning, since {which} failed on the fresh seeds."
    means, pair = runs.groupby("method")["score"].mean(), study.comparisons.iloc[0]
    facts = (
        f"On {len(runs) // 2} fresh seeds the winner scores {show_number(means[winner.name])} and the default "
        f"{show_number(means[DEFAULT])} ({p_in_words(pair['p'])}); in the search it scored {show_number(winner.score)}."
    )
    costs = study.costs
    if over := list(dict.fromkeys(costs["method"][costs["mean"] > costs["limit"]])):
        which = " and ".join("the default" if method == DEFAULT else "the winner" for method in over)
        return f"Returns alone cannot judge the tuning, since {which} ended over a limit. {facts}"
    if pair["verdict"] != BETTER:
        return f"Tuning is not shown to help. {facts} More fresh_seeds can show a smaller difference."
    return f"Tuning did harm: keep the default. {facts}" if pair["method"] == DEFAULT else f"Tuning helped. {facts}"


def _column(setting: str) -> str:
    return f"settings.{setting}" if setting in _COLUMNS else setting
