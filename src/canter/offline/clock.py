"""The time within an episode, as part of an estimator's state.

Prices and demand follow a clock that logs seldom show. A fit without it reads the time from what the actions change,
and so believes that a policy can make the night last.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from canter.core.arrays import Array
from canter.core.spaces import Leaf
from canter.offline.transitions import EstimatorData, flat, rows_of

_LEAF = Leaf(name="clock", kind="number", shape=(), dtype="float32")
# A length is the time limit if this many episodes were cut there, they hold this share of the steps of all that were
# cut, and at most this share of all steps come later.
_LEAST_AT_THE_LIMIT, _SHARE_AT_THE_LIMIT, _SHARE_BEYOND = 10, 0.5, 0.05
_NEIGHBOURS, _MOST_ROWS, _MOST_VALUES = 10, 4_000, 2**22
_TELLING_SHARE = 0.1  # Of the variance of the reward, or of the change in one observed number.


class EpisodeTimes(NamedTuple):
    times: Array  # [N]: the steps of its episode before each transition.
    limit: int


def clock_of(data: EstimatorData) -> EpisodeTimes | None:
    """None unless the episodes have a time limit, and every transition can be reached from a start."""
    assert data.leaving is not None
    times, rows, time = np.full(len(data), -1), data.leaving[len(data) :], 0
    while len(rows := rows[rows >= 0]):
        times[rows], rows, time = time, data.leaving[rows], time + 1
    cut_after = np.bincount(times[(data.leaving[: len(data)] < 0) & ~data.terminated] + 1, minlength=1)
    steps = cut_after * np.arange(len(cut_after))
    limit = int(steps.argmax())
    is_usual = cut_after[limit] >= _LEAST_AT_THE_LIMIT and steps[limit] >= _SHARE_AT_THE_LIMIT * steps.sum()
    is_limit = is_usual and limit > 1 and (times >= limit).mean() <= _SHARE_BEYOND
    return EpisodeTimes(times, limit) if is_limit and times.min() >= 0 else None


def is_hidden(clock: EpisodeTimes, data: EstimatorData) -> bool:
    """Whether the time explains much of what follows a state and action, beyond what their neighbours do."""
    count = min(_MOST_ROWS, _MOST_VALUES // sum(column[0].size for column in data.state.values()))
    if count < 2 * clock.limit + _NEIGHBOURS or any(leaf.kind == "image" for leaf in data.leaves):
        return False  # Too few rows would share a time, or distances would mean little.
    rows = np.random.default_rng(0).permutation(len(data))[:count]
    pairs = torch.from_numpy(_standardized(flat(rows_of(data.state | data.action, rows)))).float()
    near = torch.cdist(pairs, pairs).fill_diagonal_(torch.inf).topk(_NEIGHBOURS, largest=False).indices.numpy()
    before, after = (flat(rows_of(table, rows)) for table in (data.state, data.query_state))
    outcomes = _standardized(np.column_stack([after - before, data.reward[rows]]))
    surprise = outcomes - sum(outcomes[each] for each in near.T) / _NEIGHBOURS
    # The mean product of two surprises at one time is the variance that the time explains.
    times = clock.times[rows]
    sums = np.zeros((times.max() + 1, surprise.shape[1]))
    np.add.at(sums, times, surprise)
    others = np.maximum(1, np.bincount(times)[times, None] - 1)
    return bool((surprise * (sums[times] - surprise) / others).mean(0).max() > _TELLING_SHARE)


def with_clock(data: EstimatorData, clock: EpisodeTimes) -> EstimatorData:
    """After the time limit it starts again, as a day follows a day."""
    reached = np.append(clock.times + 1, np.zeros(data.starts)) % clock.limit
    return dataclasses.replace(
        data,
        leaves=(_LEAF, *data.leaves),
        state=data.state | {_LEAF.name: (clock.times % clock.limit).astype(np.float32)},
        query_state=data.query_state | {_LEAF.name: reached.astype(np.float32)},
    )


def up_to_limit(data: EstimatorData, clock: EpisodeTimes) -> tuple[EstimatorData, float]:
    """With the clock, and with the limit as the task's end. Also gives what to add to a return of these."""
    (times, limit), gamma = clock, data.gamma
    # Rewards are centred, or values would mostly count the steps that are left. Those after a termination earn 0.
    duration = np.where(data.terminated, (1 - gamma ** np.maximum(1, limit - times)) / (1 - gamma), 1)
    mean = float(data.reward.sum() / duration.sum())
    reward, ended = data.reward - mean * duration, data.terminated | (times + 1 >= limit)
    centred = dataclasses.replace(with_clock(data, clock), reward=reward, terminated=ended)
    return centred, mean * (1 - gamma**limit) / (1 - gamma)


def _standardized(columns: Array) -> Array:
    deviation = columns.std(0)
    return np.asarray((columns - columns.mean(0)) / np.where(deviation > 0, deviation, 1))
