"""Checks that logged data show what follows a policy's actions."""

import numpy as np
import torch

from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.core.spaces import Leaf
from canter.offline.transitions import EstimatorData, Table, flat, joined, rows_of

REMEDY = "Log a behaviour that explores, as `canter eval --dataset FOLDER --epsilon 0.3` does."
# A gap is a state and action that the policy reaches and the data lack.
_RARE_GAP = 0.01  # A gap that the policy reaches with at most this probability is ignored.
_MIN_VISITS = 10  # A missing action counts as a gap only in a state that was logged this often.
_HORIZON = 100  # Steps for which the policy is followed through a table.
_NEIGHBOURS, _QUERIES, _SEARCHED_VALUES = 50, 500, 2**22
_ALIKE = 0.5  # Two continuous actions are alike within this many deviations.
_MAX_UNCOVERED = 0.2  # The share of the policy's actions that may lie outside the data.


def check_coverage(data: EstimatorData) -> str | None:
    """Refuses data that certainly lack an action of the policy, and gives a warning for those that probably do.

    A network would make up what follows such an action.
    """
    acting = np.flatnonzero(np.append(~data.terminated, np.ones(data.starts, bool)))  # Rows of `query_state`.
    for leaf in data.leaves:
        if leaf.name in data.action:
            taken, wanted = data.action[leaf.name], data.policy_action[leaf.name][acting]
            _check_values(leaf, taken.reshape(-1, leaf.size), wanted.reshape(-1, leaf.size))
    if all(leaf.kind in ("category", "binary") for leaf in data.leaves):
        return _check_table(data)
    has_images = any(leaf.kind == "image" for leaf in data.leaves)  # Distances between pixels mean little.
    return None if has_images else _check_neighbours(data, acting)


def _check_values(leaf: Leaf, taken: Array, wanted: Array) -> None:
    """Checks that each element of the policy's actions was logged in some state."""
    for element, (logged, chosen) in enumerate(zip(taken.T, wanted.T, strict=True)):
        name = leaf.name.removeprefix("action/") + (f"[{element}]" if leaf.size > 1 else "")
        if leaf.kind == "category":
            missing, limit = ~np.isin(chosen, logged), 0.0
        else:  # A continuous value is never met exactly, so a network must be trusted a little beyond the data.
            low, high = logged.min(), logged.max()
            margin = (high - low) / 4 + 1e-4 * (1 + abs(high))
            missing, limit = (chosen < low - margin) | (chosen > high + margin), _MAX_UNCOVERED
        if missing.mean() > limit:
            value = chosen[missing][0] if leaf.kind == "category" else f"near {chosen[missing][0]:.3g}"
            raise DataError(
                f"The behaviour never takes {name} {value}. The policy does, in {missing.sum():,} of "
                f"{len(missing):,} cases, and the data cannot say what follows. {REMEDY}"
            )


def _check_table(data: EstimatorData) -> str | None:
    """With discrete spaces, the policy can be followed through the data to see whether it reaches a gap."""
    count, draws = len(data), data.draws
    chosen = {name: column.reshape(-1, *column.shape[2:]) for name, column in data.policy_action.items()}
    state, action = _row_ids(joined(data.state, data.query_state)), _row_ids(joined(data.action, chosen))
    keys = np.append(state[:count], state[count:].repeat(draws)) * (action.max() + 1) + action
    pair = np.unique(keys, return_inverse=True)[1]
    logged, wanted = pair[:count], pair[count:]
    times = np.bincount(logged, minlength=pair.max() + 1)
    visits = np.bincount(state[:count], minlength=state.max() + 1)
    is_gap = (times[wanted] == 0) & (visits[state[count:]] >= _MIN_VISITS).repeat(draws)
    if not is_gap.any():
        return None
    # The chance of being at each row of `query_state`, and that of having met each pair. A gap leads nowhere.
    arriving, met = np.append(np.zeros(count), np.full(data.starts, 1 / data.starts)), np.zeros(len(times))
    for _ in range(_HORIZON):
        leaving = np.bincount(wanted, arriving.repeat(draws) / draws, len(times))
        met += leaving
        through = leaving[logged] / times[logged]
        restarting = through @ data.terminated * (data.gamma == 1) / data.starts
        arriving = np.append(data.gamma * through * ~data.terminated, np.full(data.starts, restarting))
    chance = met[np.unique(wanted[is_gap])].sum()
    if chance > _RARE_GAP:
        worst = int(np.argmax(met[wanted] * is_gap))
        place = _described(rows_of(data.query_state, worst // draws))
        message = (
            f"The behaviour never takes {_described(rows_of(chosen, worst))} at {place}, and the policy does. It meets "
            f"such a gap with a chance of {chance:.0%}, and the data cannot say what follows. {REMEDY}"
        )
        if chance > _MAX_UNCOVERED:
            raise DataError(message)
        return message
    return None


def _check_neighbours(data: EstimatorData, acting: Array) -> str | None:
    """With continuous spaces no state recurs, so the policy's action is sought among the nearest logged states."""
    generator, width = np.random.default_rng(0), sum(column[0].size for column in data.state.values())
    rows = generator.permutation(len(data))[: min(_SEARCHED_VALUES // width, 20_000)]
    asked = generator.choice(acting, _QUERIES)
    known, places = flat(rows_of(data.state, rows)), flat(rows_of(data.query_state, asked))
    centre, unit = known.mean(0), np.where(known.std(0) > 0, known.std(0), 1)
    here, there = (torch.from_numpy((each - centre) / unit).float() for each in (places, known))
    near = rows[torch.cdist(here, there).topk(min(_NEIGHBOURS, len(rows)), largest=False).indices.numpy()]
    covered = np.ones(_QUERIES, bool)
    for name, column in data.action.items():
        gap = (column[near] - data.policy_action[name][asked, :1]).reshape(*near.shape, -1)
        if column.dtype.kind == "f":  # Each number must lie among those of the neighbours, or nearly.
            reach = _ALIKE * column.std(0).ravel() + 1e-4
            covered &= ((gap.min(1) <= reach) & (gap.max(1) >= -reach)).all(-1)
        else:
            covered &= (gap == 0).any(1).all(-1)
    if (uncovered := 1 - covered.mean()) > _MAX_UNCOVERED:
        return (
            f"At {uncovered:.0%} of the logged observations, the behaviour takes no action like the policy's anywhere "
            f"near, so the estimates rest on extrapolation. {REMEDY}"
        )
    return None


def _row_ids(table: Table) -> Array:
    """An integer for each row, the same for equal rows."""
    return np.unique(flat(table), axis=0, return_inverse=True)[1].ravel()


def _described(row: Table) -> str:
    return ", ".join(f"{name.rpartition('/')[2]} {value.tolist()}" for name, value in row.items())
