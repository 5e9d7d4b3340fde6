"""A study in words and in tables of text, for the terminal and the page alike."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd

from canter.analysis.comparisons import BETTER, INCONCLUSIVE, LEVEL, MOST_FOR_ALL_PAIRS, WORSE, Pair, ranking
from canter.analysis.formatting import Sheet, counted, p_in_words, show_number, show_p
from canter.analysis.scores import AVERAGES, samples_of
from canter.core.errors import join_names
from canter.studies.reporting.identical import IdenticalMethods
from canter.studies.reporting.methods import differing_or_absent
from canter.studies.reporting.results import Cost, RunResult, grouped, printable
from canter.studies.reporting.statistics import Statistics

_MOST_NAMED, _WIDTH = 3, 100
_ENDS = ("", "_low", "_high")
_OF_THE_TASK = ("steps", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "cost_limit", "reward_weights")
_IF_PLAYED_ALIKE = {
    True: ", and played the same episodes: what differs between them did nothing.",
    False: ", though they played differently: this score cannot tell them apart.",
    None: ", and their returns never varied: this score cannot tell them apart.",
}


def summary(stats: Statistics) -> str:
    """The verdict comes last, where it stays on the screen."""
    sheets = [*score_sheets(stats), pairs_sheet(stats), verdicts_sheet(stats)]
    sheets += [failed_sheet(stats), skipped_sheet(stats)]
    parts = [
        f"{printable(str(stats.folder))}: {overview(stats)}",
        *(str(sheet) for sheet in sheets if sheet.rows),
        _paragraph(explanation(stats)),
        _paragraph(cautions(stats)),
        _paragraph([verdict(stats)]),
    ]
    return "\n\n".join(filter(None, parts))


def score_sheets(stats: Statistics) -> list[Sheet]:
    sheets = [_averages(str(env), rows, "seeds") for env, rows in stats.table.groupby("env", sort=False)]
    sheets += [_averages("All environments, normalised", stats.overall, "runs")] if stats.spans_envs else []
    return sheets + ([] if stats.costs.empty else [_costs_sheet(stats)])


def _costs_sheet(stats: Statistics) -> Sheet:
    rows = [
        [
            row["method"],
            row["env"],
            row["cost"],
            *(show_number(row[name]) for name in Cost._fields),
            str(row["seeds_over"]),
        ]
        for row in stats.costs.to_dict("records")
    ]
    return Sheet("Totals of an episode", ["method", "environment", "of", *Cost._fields, "seeds over it"], rows)


def pairs_sheet(stats: Statistics) -> Sheet:
    return _pairs_sheet("Comparisons", stats.comparisons, ["envs"] * (len(stats.ranges) > 1))


def pairs_by_env_sheet(stats: Statistics) -> Sheet:
    table = stats.comparisons_by_env if len(stats.envs) > 1 else pd.DataFrame()
    return _pairs_sheet("Comparisons on each environment", table, ["env"])


def _pairs_sheet(title: str, table: pd.DataFrame, place: list[str]) -> Sheet:
    rows = [
        [
            *(str(row[name]) for name in ("method", "against", *place)),
            _with_interval(row, "difference", [row[f"difference{end}"] for end in _ENDS]),
            _with_interval(row, "probability", [0, 1]),
            show_p(row["p_holm"]),
            row["verdict"],
        ]
        for row in table.to_dict("records")
    ]
    return Sheet(title, ["method", "against", *place, "difference", "P(better run)", "p", "verdict"], rows)


def verdicts_sheet(stats: Statistics) -> Sheet:
    rows = list(map(list, verdicts(stats).items())) if len(stats.envs) > 1 and stats.pairs else []
    return Sheet("On each environment", ["environment", "result"], rows)


def failed_sheet(stats: Statistics) -> Sheet:
    failed = (run for run in stats.results if run.status == "failed")
    rows = [[run.method, run.env, str(run.seed), run.problem] for run in failed]
    return Sheet("Failed", ["method", "environment", "seed", "cause"], rows)


def skipped_sheet(stats: Statistics) -> Sheet:
    rows = [[stats.relative(path), reason] for path, reason in stats.skipped.items()]
    return Sheet("Skipped", ["folder", "reason"], rows)


def overview(stats: Statistics) -> str:
    results = stats.results
    methods, envs = len({run.method for run in results}), len({run.env for run in results})
    text = f"{counted(methods, 'method')} on {counted(envs, 'environment')}, {counted(len(results), 'run')}"
    statuses = Counter(run.status for run in results)
    progress = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    return text if statuses.keys() == {"finished"} else f"{text} ({progress})"


def verdict(stats: Statistics) -> str:
    sentences = [_verdict(stats, stats.ranking, stats.pairs), *_on_identical(stats.identical, stats.envs)]
    return " ".join(sentences)


def verdicts(stats: Statistics) -> dict[str, str]:
    """By environment."""
    found = {}
    for env, scores in stats.scores.groupby("env", sort=False):
        methods = ranking(samples_of(scores))
        pairs = [pair for pair in stats.pairs_by_env if pair.envs == [env]]
        identical = _on_identical([each for each in stats.identical if each.env == env], [str(env)])
        found[str(env)] = " ".join([_verdict(stats, methods, pairs), *identical])
    return found


def _verdict(stats: Statistics, methods: list[str], pairs: list[Pair]) -> str:
    against, score_spec = stats.against, stats.score_spec
    if not methods:
        return "There is no verdict, since no run has finished with a score."
    if len(methods) == 1:
        return f"There is no verdict, since only {methods[0]} has a score."
    if against is not None and against.isdisjoint(methods):
        return f"There is no verdict, since {' or '.join(stats.question.against)} has no score to test against."
    if against is not None and against.issuperset(methods):
        return "There is no verdict, since `against` names every method that has a score."
    if not pairs:
        return "There is no verdict, since no two methods that are compared have finished on the same environment."
    article = "the " if score_spec.is_area and not score_spec.is_negated else ""
    basis = "" if score_spec.is_default else f" The score is {article}{score_spec.label}."
    if all(math.isnan(pair.p) for pair in pairs):
        return f"The comparison is inconclusive: there are too few seeds for a test. Give 3 or more.{basis}"
    if not any(pair.is_conclusive for pair in pairs):
        subject = f"{pairs[0].method} and {pairs[0].against}" if len(pairs) == 1 else "the methods"
        return f"The comparison is inconclusive: these seeds do not tell {subject} apart.{basis}"
    if len(pairs) == 1:
        (pair,) = pairs
        return f"{pair.method} is {pair.verdict} than {pair.against} ({p_in_words(pair.p_holm)}).{basis}"
    return (_among_all(methods, pairs) if against is None else _against_references(pairs)) + basis


def _against_references(pairs: list[Pair]) -> str:
    sentences = []
    references = list(dict.fromkeys(pair.against for pair in pairs))
    for reference in references[:_MOST_NAMED]:
        for outcome in (BETTER, WORSE, INCONCLUSIVE):
            if names := [pair.method for pair in pairs if (pair.against, pair.verdict) == (reference, outcome)]:
                decided = f"{join_names(names)} {'are' if names[1:] else 'is'} {outcome} than {reference}."
                undecided = f"For {join_names(names)} against {reference} it is inconclusive."
                sentences.append(undecided if outcome == INCONCLUSIVE else decided)
    rest = references[_MOST_NAMED:]
    return " ".join(sentences) + (f" The table has the tests against {join_names(rest)}." if rest else "")


def _on_identical(identical: list[IdenticalMethods], envs: list[str]) -> list[str]:
    places: dict[tuple[tuple[str, ...], bool | None], list[str]] = {}
    for each in sorted(identical, key=lambda each: not each.played_alike):
        places.setdefault((each.methods, each.played_alike), []).append(each.env)
    sentences = [
        f"{join_names(methods)} have identical scores on every seed"
        + (f" of {join_names(where)}" if len(where) < len(envs) else "")
        + _IF_PLAYED_ALIKE[played_alike]
        for (methods, played_alike), where in places.items()
    ]
    more = len(sentences) - _MOST_NAMED
    return sentences[:_MOST_NAMED] + [f"Scores are identical in {counted(more, 'more group')}."] * (more > 0)


def _among_all(methods: list[str], pairs: list[Pair]) -> str:
    wins = [pair for pair in pairs if pair.is_conclusive]
    counts = Counter(pair.method for pair in wins)
    leader = max(methods, key=counts.__getitem__)
    beaten = [pair.against for pair in wins if pair.method == leader]
    if len(beaten) == len(methods) - 1:
        return f"{leader} is best: it is better than {join_names(beaten)}."
    undecided = [pair for pair in pairs if leader in (pair.method, pair.against) and not pair.is_conclusive]
    rivals = [pair.against if pair.method == leader else pair.method for pair in undecided]
    rest = f" Against {join_names(rivals)} it is inconclusive." if rivals else ""
    return f"There is no single winner. {leader} is better than {join_names(beaten)}.{rest}"


def cautions(stats: Statistics) -> list[str]:
    """What may make the verdict misleading."""
    results, found = stats.results, []
    if failed := [run for run in results if run.status == "failed"]:
        found.append(f"Leaving out {counted(len(failed), 'failed run')} may flatter {_methods(failed)}.")
    if pending := [run for run in results if run.status in ("unfinished", "waiting")]:
        found.append(f"The scores leave out {counted(len(pending), 'unfinished run')} of {_methods(pending)}.")
    if over := stats.over_limit:
        basis = "returns" if stats.score_spec.is_default else "the score"
        found.append(f"Verdicts go by {basis} alone, and {join_names(over)} ended over a limit on costs.")
    unscored = [run for run in results if run.status == "finished" and not run.has_score]
    if unscored and not stats.score_spec.is_default:
        column = printable(stats.score_spec.column)
        found.append(f"The scores leave out {counted(len(unscored), 'run')} of {_methods(unscored)} with no {column}.")
    by_env = grouped((run for run in results if run.has_score), lambda run: run.env)
    if mixed := [runs[0].env for runs in by_env if len({run.scoring for run in runs}) > 1]:
        found.append(f"The runs on {join_names(mixed)} were not all scored in the same way.")
    differing = {runs[0].env: differing_or_absent([run for run in runs if run.has_config]) for runs in by_env}
    for setting in _OF_THE_TASK:
        if envs := [env for env, names in differing.items() if any(name.split(".")[0] == setting for name in names)]:
            found.append(f"The runs on {join_names(envs)} differ in {setting}, which may account for a difference.")
    if any(pair.dominates and not pair.is_conclusive for pair in (*stats.pairs, *stats.pairs_by_env)):
        found.append("Some methods beat others in every run, but with this few seeds that can be luck.")
    if capped := [run for run in results if run.capped]:
        found.append(f"Episodes of {_methods(capped)} were stopped before they had ended.")
    return found + _on_findings([run for run in results if run.has_score])


def _on_findings(results: list[RunResult]) -> list[str]:
    """Those that most of a method's runs on an environment share. One run's may be its seed's bad luck."""
    sharing: dict[str, list[RunResult]] = {}
    for runs in grouped(results, lambda run: (run.method, run.env)):
        for name, count in Counter(name for run in runs for name in set(run.findings)).items():
            if 2 * count > len(runs):
                sharing.setdefault(name, []).extend(runs)
    said = [f'"{name}" in {_methods(runs)}' for name, runs in sorted(sharing.items())]
    lead = "Most of a method's runs on an environment ended with a finding"
    return [f"{lead}: {'; '.join(said)}. Each run's canter.log has the remedy."] * bool(said)


def explanation(stats: Statistics) -> list[str]:
    """How the numbers came about."""
    if not (scorings := dict.fromkeys(run.scoring for run in stats.results if run.has_score)):
        return []
    pairs, methods = stats.pairs, len(stats.ranking)
    lines = [f"A run's score is {'; or '.join(scorings)}."]
    if not stats.score_spec.is_default:
        lines.append("A higher score counts as better.")
        if any(run.baseline and run.has_score for run in stats.results):
            lines.append("A baseline's is its mean on the episodes that it was scored on.")
    if stats.spans_envs or any(len(pair.first) > 1 for pair in pairs):
        lines.append(normalization(stats))
    if max(Counter((run.method, run.env) for run in stats.results if run.has_score).values()) > 1:
        lines.append(
            "Brackets hold 95% intervals; those of the averages are a bootstrap's, and too narrow at a few seeds."
        )
    if tests := dict.fromkeys("Welch's test" if len(pair.first) == 1 else "a permutation test" for pair in pairs):
        corrected = ", with Holm's correction" if len(pairs) > 1 or pairs[0].p_holm > pairs[0].p else ""
        lines.append(f"Verdicts come from {' or '.join(tests)} at the {LEVEL:.0%} level{corrected}.")
        every = "every pair" if stats.against is None else "every such pair"
        if stats.against is not None:
            lines.append(f"Methods are tested only against {join_names(stats.question.against)}.")
        if stats.chosen_from > methods:
            lines.append(f"That counts {every} of the {stats.chosen_from:,} methods that these were picked from.")
        elif (methods if stats.against is None else len(stats.against)) > MOST_FOR_ALL_PAIRS:
            lines.append(f"That counts {every} of methods, though only the leader's are tested.")
        if len(stats.envs) > 1:
            lines.append("Those on each environment come from Welch's test, with one correction for them all.")
    if any(pair.episodes for pair in pairs):
        lines.append("Two baselines must also differ by more than their episodes do.")
    return lines


def normalization(stats: Statistics) -> str:
    own = "from each environment's worst run (0) to its best (1)"
    if not stats.references:
        return f"Scores are normalised {own}."
    is_partial = not set(stats.scores["env"]) <= stats.references.keys()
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
    return join_names(list(dict.fromkeys(run.method for run in runs)))
