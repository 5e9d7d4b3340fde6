"""What its own data say of a policy that was trained without an environment."""

import dataclasses
from typing import NamedTuple

import numpy as np

from canter.accel.cpu.program import TraceCache
from canter.accel.devices import using_threads
from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.core.seeds import derive_generator, derive_seed
from canter.data.log import Log
from canter.offline.clock import clock_of, up_to_limit
from canter.offline.coverage import REMEDY, check_coverage
from canter.offline.estimation import fit_estimator
from canter.offline.estimators import FQE
from canter.offline.querying import query_policy
from canter.offline.transitions import EstimatorData, rows_of
from canter.policies.policy import Policy

_MOST_TRANSITIONS = 200_000
_LONGEST_GAMMA = 0.999  # A longer horizon would take longer to fit than the run took to train.


class Assessment(NamedTuple):
    measures: dict[str, float]
    doubt: str | None  # Why there is no estimate, or why it may be wrong.


def assess(policy: Policy, log: Log, episode: Array, gamma: float, seed: int) -> Assessment:
    """Estimates the returns of the policy and of the logged behaviour by FQE, and how far their actions differ.

    `episode` has the number of each transition's episode. Of a large log, a sample of whole episodes is used.
    """
    if len(log) > _MOST_TRANSITIONS:
        order = derive_generator(seed, "assessment").permutation(episode[-1] + 1)
        count = np.bincount(episode)[order].cumsum().searchsorted(_MOST_TRANSITIONS) + 1
        log = log.only(np.flatnonzero(np.isin(episode, order[:count]))[: 2 * _MOST_TRANSITIONS])
    has_rewards, gamma, measures = log.has("reward"), min(gamma, _LONGEST_GAMMA), dict[str, float]()
    if not has_rewards:
        log = dataclasses.replace(log, columns={"reward": np.zeros(log.height), **log.columns})
    try:
        with using_threads(1):
            data = query_policy(policy, log, gamma, seed)
            measures |= _distance(data)
            doubt = check_coverage(data)
    except DataError as refusal:
        return Assessment(measures, _cause(str(refusal)))
    if has_rewards:
        measures |= _estimates(data, seed)
    return Assessment(measures, doubt and _cause(doubt))


def _estimates(data: EstimatorData, seed: int) -> dict[str, float]:
    """Where the episodes have a time limit, they are of the return up to it, which is what the data can show."""
    gamma, offset, found = data.gamma, 0.0, dict[str, float]()
    basis = {"estimate_gamma": gamma}
    if clock := clock_of(data):
        data, offset = up_to_limit(data, clock)
        basis["estimate_steps"] = clock.limit
    settings, traces = FQE.settings_for(gamma, {}), TraceCache()
    for name, each in {"estimated_return": data, "estimated_logged_return": _as_logged(data)}.items():
        if each is not None:
            per_step = fit_estimator(FQE, each, settings, derive_seed(seed, "fit", 0), traces)[1]
            found |= {name: offset + per_step / (1 - gamma)} | basis if np.isfinite(per_step) else {}
    return found


def _cause(message: str) -> str:
    """Logging other data is no remedy for a run that has already learned from these."""
    return message.removesuffix(REMEDY).rstrip(". ")


def _distance(data: EstimatorData) -> dict[str, float]:
    """How often the policy's choices are not the logged ones, and by how many logged deviations its numbers differ."""
    assert data.leaving is not None
    known, differences = data.leaving >= 0, dict[str, list[Array]]()
    for name, column in data.action.items():
        gap = (data.policy_action[name][known, 0] - column[data.leaving[known]]).reshape(known.sum(), -1)
        if column.dtype.kind == "f":
            differences.setdefault("numbers_apart", []).append(np.abs(gap) / column.std(0).ravel().clip(1e-12))
        else:
            differences.setdefault("choices_apart", []).append(gap != 0)
    return {name: float(np.hstack(each).mean()) for name, each in differences.items() if known.any()}


def _as_logged(data: EstimatorData) -> EstimatorData | None:
    """With the logged actions as the policy's. One estimator then judges both."""
    assert data.leaving is not None
    is_known = (data.leaving >= 0) | np.append(data.terminated, np.zeros(data.starts, bool))
    steps = is_known[: len(data)]
    if steps.mean() < 0.5 or not is_known[len(data) :].any():
        return None
    return dataclasses.replace(
        data,
        state=rows_of(data.state, steps),
        action=rows_of(data.action, steps),
        reward=data.reward[steps],
        terminated=data.terminated[steps],
        query_state=rows_of(data.query_state, is_known),
        policy_action=rows_of(data.action, data.leaving[is_known, None]),
    )
