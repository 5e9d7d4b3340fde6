"""Finds methods whose scores are the same on every seed, which no real change would leave so."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canter.studies.reporting.results import EVAL_RETURN, RETURN, RunResult, grouped

_BySeed = dict[int, RunResult]


class IdenticalMethods(NamedTuple):
    methods: tuple[str, ...]
    env: str
    # False if only the scores are the same, as where all reach a task's highest. None if no return ever varied, as
    # where none finds a reward: then any two methods would seem to play alike.
    played_alike: bool | None


def find_identical(results: Iterable[RunResult]) -> list[IdenticalMethods]:
    """On each environment. Where two methods have different seeds, those that they share count."""
    found = []
    for on_env in grouped((run for run in results if run.has_score), lambda run: run.env):
        methods = {runs[0].method: {run.seed: run for run in runs} for runs in grouped(on_env, lambda run: run.method)}
        # Only methods that tie on some seed are compared, so a large grid takes no quadratic time.
        ties = (runs for runs in grouped(on_env, lambda run: (run.seed, run.score)) if len(runs) > 1)
        tied = {run.method for runs in ties for run in runs}
        for same_score in _groups({name: runs for name, runs in methods.items() if name in tied}, by_play=False):
            same_play = _groups({name: methods[name] for name in same_score}, by_play=True)
            for names in same_play:
                is_telling = all(any(map(_varies, methods[name].values())) for name in names)
                found.append(IdenticalMethods(names, on_env[0].env, is_telling or None))
            found += [] if same_score in same_play else [IdenticalMethods(same_score, on_env[0].env, False)]
    return found


def _groups(methods: dict[str, _BySeed], by_play: bool) -> list[tuple[str, ...]]:
    """Those with more than one member."""

    def are_alike(one: _BySeed, other: _BySeed) -> bool:
        pairs = [(one[seed], other[seed]) for seed in one.keys() & other.keys()]
        if not pairs or not all(_played_alike(a, b) if by_play else a.score == b.score for a, b in pairs):
            return False
        # A tie on the shared seeds may be a task's floor or ceiling, from which the other seeds differ.
        same_scores = {run.score for run in one.values()} == {run.score for run in other.values()}
        return same_scores or all(_played_alike(a, b) and _varies(a) for a, b in pairs)

    groups: list[list[str]] = []
    for name, runs in methods.items():
        group = next((each for each in groups if all(are_alike(methods[other], runs) for other in each)), None)
        if group is None:
            groups.append(group := [])
        group.append(name)
    return [tuple(group) for group in groups if len(group) > 1]


def _played_alike(one: RunResult, other: RunResult) -> bool:
    """Evaluations count too, since an agent may learn from data or from random actions."""
    first, second = _evaluations(one), _evaluations(other)
    return np.array_equal(_play(one), _play(other)) and all(
        first[step] == second[step] for step in first.keys() & second
    )


def _evaluations(run: RunResult) -> dict[float, float]:
    curve = run.curve(EVAL_RETURN)
    return {} if curve is None else dict(zip(curve.steps, curve.totals / curve.counts, strict=True))


def _varies(run: RunResult) -> bool:
    curve = run.curve(RETURN)
    returns = run.returns if curve is None else curve.totals / curve.counts
    return any(len(each) and not np.allclose(each, each[0]) for each in (returns, [*_evaluations(run).values()]))


def _play(run: RunResult) -> np.ndarray:
    """The episodes of its training, or those of a baseline."""
    curve = run.curve(RETURN)
    return np.array(run.returns if curve is None else [curve.steps, curve.totals])
