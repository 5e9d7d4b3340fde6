"""A study in words and in tables of text, for the terminal and the page alike."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from rich.cells import cell_len, set_cell_size

from canter.analysis.comparisons import LEVEL, MOST_FOR_ALL_PAIRS
from canter.analysis.formatting import counted, show_number, show_p
from canter.analysis.scores import AVERAGES
from canter.studies.reporting.findings import Findings
from canter.studies.reporting.results import Cost, RunResult, differing_or_absent, grouped, printable

_MOST_NAMED, _MOST_PRINTED, _WIDTH = 3, 30, 100
_ENDS = ("", "_low", "_high")
_OF_THE_TASK = ("steps", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "cost_limit", "reward_weights")


@dataclass(frozen=True)
class Sheet:
    """A table whose cells are already text."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        rows = [self.header, *self.rows[:_MOST_PRINTED]]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(["", *map(set_cell_size, row, widths)]).rstrip() for row in rows]
        more = [f"  and {len(self.rows) - _MOST_PRINTED:,} more"] * (len(self.rows) > _MOST_PRINTED)
        return "\n".join([self.title, *lines, *more])


def summary(findings: Findings) -> str:
    """The verdict comes last, where it stays on the screen."""
    sheets = [*score_sheets(findings), pairs_sheet(findings), failed_sheet(findings), skipped_sheet(findings)]
    parts = [
        f"{printable(str(findings.folder))}: {overview(findings)}",
        *(str(sheet) for sheet in sheets if sheet.rows),
        _paragraph(explanation(findings)),
        _paragraph(cautions(findings)),
        _paragraph([verdict(findings)]),
    ]
    return "\n\n".join(filter(None, parts))


def score_sheets(findings: Findings) -> list[Sheet]:
    sheets = [_averages(str(env), rows, "seeds") for env, rows in findings.table.groupby("env", sort=False)]
    sheets += [_averages("All environments, normalised", findings.overall, "runs")] if findings.spans_envs else []
    return sheets + ([] if findings.costs.empty else [_costs_sheet(findings)])


def _costs_sheet(findings: Findings) -> Sheet:
    rows = [
        [
            row["method"],
            row["env"],
            row["cost"],
            *(show_number(row[name]) for name in Cost._fields),
            str(row["seeds_over"]),
        ]
        for row in findings.costs.to_dict("records")
    ]
    return Sheet("Totals of an episode", ["method", "environment", "of", *Cost._fields, "seeds over it"], rows)


def pairs_sheet(findings: Findings) -> Sheet:
    rows = [
        [
            row["method"],
            row["against"],
            *[str(row["envs"])] * (len(findings.ranges) > 1),
            _with_interval(row, "difference", [row[f"difference{end}"] for end in _ENDS]),
            _with_interval(row, "probability", [0, 1]),
            show_p(row["p_holm"]),
            row["verdict"],
        ]
        for row in findings.comparisons.to_dict("records")
    ]
    envs = ["envs"] * (len(findings.ranges) > 1)
    return Sheet("Comparisons", ["method", "against", *envs, "difference", "P(better run)", "p", "verdict"], rows)


def failed_sheet(findings: Findings) -> Sheet:
    failed = (run for run in findings.results if run.status == "failed")
    rows = [[run.method, run.env, str(run.seed), run.problem] for run in failed]
    return Sheet("Failed", ["method", "environment", "seed", "cause"], rows)


def skipped_sheet(findings: Findings) -> Sheet:
    rows = [[findings.relative(path), reason] for path, reason in findings.skipped.items()]
    return Sheet("Skipped", ["folder", "reason"], rows)


def overview(findings: Findings) -> str:
    results = findings.results
    methods, envs = len({run.method for run in results}), len({run.env for run in results})
    text = f"{counted(methods, 'method')} on {counted(envs, 'environment')}, {counted(len(results), 'run')}"
    statuses = Counter(run.status for run in results)
    progress = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    return text if statuses.keys() == {"finished"} else f"{text} ({progress})"


def verdict(findings: Findings) -> str:
    methods, pairs = findings.ranking, findings.pairs
    if not methods:
        return "There is no verdict, since no run has finished with a score."
    if len(methods) == 1:
        return f"There is no verdict, since only {methods[0]} has a score."
    if not pairs:
        return "There is no verdict, since no two methods have finished on the same environment."
    wins = [pair for pair in pairs if pair.is_conclusive]
    if not wins:
        subject = f"{pairs[0].method} and {pairs[0].against}" if len(pairs) == 1 else "the methods"
        return f"The comparison is inconclusive: these seeds do not tell {subject} apart."
    if len(pairs) == 1:
        p = f"p = {show_p(wins[0].p_holm)}".replace("= <", "< ")
        return f"{wins[0].method} is better than {wins[0].against} ({p})."
    counts = Counter(pair.method for pair in wins)
    leader = max(methods, key=counts.__getitem__)
    beaten = [pair.against for pair in wins if pair.method == leader]
    if len(beaten) == len(methods) - 1:
        return f"{leader} is best: it is better than {_join_names(beaten)}."
    undecided = [pair for pair in pairs if leader in (pair.method, pair.against) and not pair.is_conclusive]
    rivals = [pair.against if pair.method == leader else pair.method for pair in undecided]
    rest = f" Against {_join_names(rivals)} it is inconclusive." if rivals else ""
    return f"There is no single winner. {leader} is better than {_join_names(beaten)}.{rest}"


def cautions(findings: Findings) -> list[str]:
    """What may make the verdict misleading."""
    results, found = findings.results, []
    if failed := [run for run in results if run.status == "failed"]:
        found.append(f"Leaving out {counted(len(failed), 'failed run')} may flatter {_methods(failed)}.")
    if pending := [run for run in results if run.status in ("unfinished", "waiting")]:
        found.append(f"The scores leave out {counted(len(pending), 'unfinished run')} of {_methods(pending)}.")
    if over := findings.over_limit:
        found.append(f"Verdicts go by returns alone, and {_join_names(over)} ended over a limit on costs.")
    by_env = grouped((run for run in results if run.has_score), lambda run: run.env)
    if mixed := [runs[0].env for runs in by_env if len({run.scoring for run in runs}) > 1]:
        found.append(f"The runs on {_join_names(mixed)} were not all scored in the same way.")
    differing = {runs[0].env: differing_or_absent([run for run in runs if run.has_config]) for runs in by_env}
    for setting in _OF_THE_TASK:
        if envs := [env for env, names in differing.items() if any(name.split(".")[0] == setting for name in names)]:
            found.append(f"The runs on {_join_names(envs)} differ in {setting}, which may account for a difference.")
    if any(pair.dominates and not pair.is_conclusive for pair in findings.pairs):
        found.append("Some methods beat others in every run, but with this few seeds that can be luck.")
    if capped := [run for run in results if run.capped]:
        found.append(f"Episodes of {_methods(capped)} were stopped before they had ended.")
    return found


def explanation(findings: Findings) -> list[str]:
    """How the numbers came about."""
    if not (scorings := dict.fromkeys(run.scoring for run in findings.results if run.has_score)):
        return []
    pairs, methods = findings.pairs, len(findings.ranking)
    lines = [f"A run's score is {'; or '.join(scorings)}."]
    if findings.spans_envs or any(len(pair.first) > 1 for pair in pairs):
        lines.append(normalization(findings))
    lines.append("Brackets hold 95% intervals; those of the averages are a bootstrap's, and too narrow at a few seeds.")
    if tests := dict.fromkeys("Welch's test" if len(pair.first) == 1 else "a permutation test" for pair in pairs):
        corrected = ", with Holm's correction" if max(methods, findings.chosen_from) > 2 else ""
        lines.append(f"Verdicts come from {' or '.join(tests)} at the {LEVEL:.0%} level{corrected}.")
        if findings.chosen_from > methods:
            lines.append(f"That counts every pair of the {findings.chosen_from:,} methods that these were picked from.")
        elif methods > MOST_FOR_ALL_PAIRS:
            lines.append("That counts every pair of methods, though only the leader's are tested.")
    if any(pair.episodes for pair in pairs):
        lines.append("Two baselines must also differ by more than their episodes do.")
    return lines


def normalization(findings: Findings) -> str:
    own = "from each environment's worst run (0) to its best (1)"
    if not findings.references:
        return f"Scores are normalised {own}."
    is_partial = not set(findings.scores["env"]) <= findings.references.keys()
    return f"Scores are normalised by the given references{f', or else {own}' * is_partial}."


def _averages(title: str, table: pd.DataFrame, count: str) -> Sheet:
    """The best mean first."""
    ranked = table.sort_values("mean", ascending=False, kind="stable").to_dict("records")
    numbers = table.loc[:, "mean":]
    extremes = [numbers.min(axis=None), numbers.max(axis=None)]
    rows = [
        [row["method"], f"{row[count]:,}", *(_with_interval(row, name, extremes) for name in AVERAGES)]
        for row in ranked
    ]
    return Sheet(title, ["method", count, "mean", "median", "interquartile mean"], rows)


def _with_interval(row: Any, name: str, among: list[Any]) -> str:
    value, low, high = (show_number(row[f"{name}{end}"], among) for end in _ENDS)
    return f"{value} [{low}, {high}]" if low else value


def _paragraph(sentences: Iterable[str]) -> str:
    return textwrap.fill(" ".join(sentences), _WIDTH, break_on_hyphens=False, break_long_words=False)


def _methods(runs: list[RunResult]) -> str:
    return _join_names(list(dict.fromkeys(run.method for run in runs)))


def _join_names(names: Sequence[str]) -> str:
    shown = names if len(names) <= _MOST_NAMED + 1 else [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED:,} others"]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
