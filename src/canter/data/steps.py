"""Finds a log's transitions: the order of its rows, each one's successor, and how each episode ended."""

from dataclasses import replace

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import DataError, suggestion, warn
from canter.data.log import Log, per_row, role_of
from canter.envs.codec.observations import as_label

ROLES = (
    *("obs", "action", "reward", "episode", "time", "terminated", "truncated"),
    *("next_obs", "first", "mask", "next_mask", "info"),
)
_AMBIGUOUS_ENDINGS = ("done", "dones")  # These may mark terminations, time limits or both.
_ENDINGS = (*_AMBIGUOUS_ENDINGS, "is_done", "terminal", "terminals", "is_terminal", "terminations")
_GAP_PERIODS = 1.5  # A longer wait than this many usual periods is a gap.
_FEW_GAPS, _MOSTLY_USUAL = 0.1, 0.7  # A log is regular if so few of its periods are gaps, or so many are usual.


def with_steps(log: Log, all_terminate: bool | None = None) -> Log:
    """The log with its transitions in order, and with the flags `first`, `terminated` and `truncated`.

    Without `next_obs`, a row's successor is the next row of its episode, so the last row of one that was cut short is
    no transition. With `all_terminate`, each episode's last row ends its task. The column `time` is given as a list of
    its possible readings, as from `Cells.times`.
    """
    log.require_roles("obs", "action")
    if unused := log.origin.unused:
        log = replace(log, notes=(*log.notes, f"not used: {', '.join(unused):.300}"))
    if all_terminate is None and not log.has("terminated"):
        _ask_about_endings(log, unused)
    if log.has("next_obs") and all_terminate and not (log.has("episode") or log.has("first")):
        raise DataError(
            "Every episode is said to terminate, but nothing says where one ends. Name an `episode` column; or, as "
            "`terminated`, the column that marks those rows."
        )
    if log.has("next_obs") and not (log.has("episode") or log.has("time") or all_terminate):
        return replace(log, columns={"terminated": np.zeros(log.height, bool), **log.columns})

    order, is_last, log = _in_order(log)
    terminated, truncated, first = (_flags(log, name, order) for name in ("terminated", "truncated", "first"))
    if as_label(_heading(log, "terminated")) in _AMBIGUOUS_ENDINGS:
        terminated &= ~truncated  # Beside `truncated`, it marks endings of both kinds.
    ends = is_last | np.append(first[1:], False)
    terminated |= ends & bool(all_terminate)
    ends |= terminated | truncated
    # A row with only the final observation says how the step before it ended.
    is_final = terminated & ~_has_action(log)[order] & (not log.has("next_obs"))
    terminated = (terminated & ~is_final) | (np.append(is_final[1:], False) & ~ends)
    is_gap, log = _gaps(log, order, ends | terminated)
    ends |= is_gap | terminated
    starts, cut = np.append(True, ends[:-1]), ends & ~terminated
    _warn_if_time_limit(log, starts, terminated)
    if not log.has("reward"):  # Cloning has no use for a successor.
        terminated, cut = terminated | (cut & _has_action(log)[order]), cut & ~_has_action(log)[order]
    if log.has("next_obs"):
        every_row = np.ones(len(order), bool)
        return _with_transitions(log, order, every_row, None, first=starts, terminated=terminated, truncated=cut)
    if cut.all():
        raise DataError(
            "No row of the data has a successor, since each is the last of its episode. Check the episode column; or, "
            "if one step is a whole episode, say so with columns={'terminated': True}."
        )
    if all_terminate is None and not log.has("terminated") and log.has("reward"):
        _check_rewards_are_kept(log, order[cut])
    if count := (cut & ~is_final).sum():
        dropped = f"dropped: the last action of {count:,} episodes that were cut short, since nothing follows it"
        log = replace(log, notes=(*log.notes, dropped))
    successors = np.where(ends, order, np.roll(order, -1))
    return _with_transitions(
        log, order, ~cut, successors, first=starts, terminated=terminated, truncated=np.roll(cut, -1) & ~ends
    )


def _ask_about_endings(log: Log, unused: tuple[str, ...]) -> None:
    """Taken for a termination, a time limit would teach that the future is worth nothing."""
    for name in unused:
        if as_label(name) in _ENDINGS:
            raise DataError(
                f"The data's column {name!r} does not say how an episode ended. If the task was over, and nothing "
                f"more could be earned, give columns={{'terminated': {name!r}}}. If it was only cut short, as by a "
                f"time limit or the end of a shift, give columns={{'truncated': {name!r}}}."
            )
    if log.has("next_obs") and not log.has("truncated"):
        raise DataError(
            f"The data have no column 'terminated'.{suggestion('terminated', unused)} Say which of yours marks the "
            "end of the task; or, if it never ends, give columns={'terminated': False}."
        )


def _in_order(log: Log) -> tuple[Array, Array, Log]:
    """The rows' order by episode and time, which of those ends an episode, and the log with its times settled."""
    names = [name for name in log.columns if role_of(name) == "episode"]
    keys = [log.numbers(name) for name in names]
    episode: Array = np.zeros(log.height, np.int64)
    for key in keys:
        episode = np.unique(episode * log.height + np.unique(key, return_inverse=True)[1], return_inverse=True)[1]
    order = np.argsort(episode, kind="stable")
    if not (log.has("time") or log.has("next_obs")):
        _check_names_are_not_reused(log, episode)
    if log.has("time"):
        readings = [replace(log, columns={**log.columns, "time": each}) for each in log.columns["time"]]
        orders = [np.lexsort((each.numbers("time"), episode)) for each in readings]
        log, order = readings[0], orders[0]
        is_last = np.append(np.diff(episode[order]) != 0, True)
        _check_one_reading(readings, orders, is_last)
        is_repeat = np.append(False, (np.diff(log.numbers("time")[order]) == 0) & ~is_last[:-1])
        if is_repeat.any():
            raise DataError(
                f"{log.origin.row(order[is_repeat.argmax()])} has the same {_heading(log, 'time')} as an earlier "
                "row of its episode. Remove the repeat; or, if several machines were logged, add the column that "
                "names them to those of the episode."
            )
    return order, np.append(np.diff(episode[order]) != 0, True), log


def _check_names_are_not_reused(log: Log, episode: Array) -> None:
    """Episodes may take turns row by row. Two runs of rows with one name are more likely two episodes."""
    blocks = np.flatnonzero(np.diff(episode, prepend=-1))
    is_reused = np.ones(len(blocks), bool)
    is_reused[np.unique(episode[blocks], return_index=True)[1]] = False
    if is_reused.any() and 2 * len(blocks) <= len(episode):
        raise DataError(
            f"{log.origin.row(blocks[is_reused.argmax()])} returns to an episode that other rows have interrupted. If "
            "it is a new one, add a column that tells them apart to those of `episode`. If not, name a `time` column."
        )


def _check_one_reading(readings: list[Log], orders: list[Array], is_last: Array) -> None:
    """Whether the day or the month comes first matters only if it changes the order or the gaps."""
    gaps = [_is_gap(each.numbers("time")[order], is_last) for each, order in zip(readings, orders, strict=True)]
    differs = (np.array(orders) != orders[0]).any(0) | (np.array(gaps) != gaps[0]).any(0)
    if differs.any():
        log = readings[0]
        raise DataError(
            f"{log.origin.row(orders[0][differs.argmax()])} has a date in {_heading(log, 'time')} in which either the "
            "day or the month (or the year) may come first, and that changes which row follows it. "
            "Write dates as 2024-03-01."
        )


def _is_gap(times: Array, ends: Array) -> Array:
    """Which rows are followed by a gap. A log whose steps are events has no usual period, and so no gaps."""
    periods, within = np.append(np.diff(times), 0), ~ends
    if not within.any():
        return within
    usual = np.median(periods[within])
    is_gap: Array = within & (periods > _GAP_PERIODS * usual)
    is_regular = np.isclose(periods[within], usual, rtol=0.1).mean() >= _MOSTLY_USUAL
    return is_gap & bool(is_regular or is_gap.sum() <= max(1, _FEW_GAPS * within.sum()))


def _gaps(log: Log, order: Array, ends: Array) -> tuple[Array, Log]:
    """Which rows a gap in time follows, and the log with a note of those. It warns of the first."""
    is_gap = _is_gap(log.numbers("time")[order], ends) if log.has("time") else np.zeros(len(order), bool)
    if not is_gap.any():
        return is_gap, log
    others = f", as it is at {is_gap.sum() - 1:,} other gaps" * bool(is_gap.sum() > 1)
    warn(
        f"{log.origin.row(order[is_gap.argmax() + 1])} comes after a gap in {_heading(log, 'time')}. What happened "
        f"meanwhile is unknown, so its episode is cut there{others}."
    )
    return is_gap, replace(log, notes=(*log.notes, f"cut: at {is_gap.sum():,} gaps in {_heading(log, 'time')}"))


def _flags(log: Log, name: str, order: Array) -> Array:
    """A column of flags in this `order`, or all false. A row with only the final observation may leave it empty."""
    flags = np.zeros(len(order), bool)
    if log.has(name):
        filled = (_has_action(log) | _is_filled(log.columns[name], log.height))[order]
        flags[filled] = log.only(order[filled]).flags(name) if filled.any() else False
    return flags


def _has_action(log: Log) -> Array:
    return _is_filled(log.columns[next(name for name in log.columns if role_of(name) == "action")], log.height)


def _is_filled(column: object, height: int) -> Array:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return np.asarray(~np.isnan(column.reshape(len(column), -1)).all(1))
    return np.ones(height, bool)


def _warn_if_time_limit(log: Log, starts: Array, terminated: Array) -> None:
    lengths = (np.arange(len(starts)) - np.flatnonzero(starts)[starts.cumsum() - 1] + 1)[terminated]
    is_ambiguous = as_label(_heading(log, "terminated")) in _AMBIGUOUS_ENDINGS
    if is_ambiguous and len(lengths) > 2 and lengths.min() == lengths.max() > 1:
        warn(
            f"Every episode that {_heading(log, 'terminated')} ends has {lengths[0]:,} steps, as if by a time limit. "
            "Unless the observations tell how much time is left, give that column as 'truncated'."
        )


def _check_rewards_are_kept(log: Log, dropped: Array) -> None:
    sizes = np.abs(np.nan_to_num(per_row(log.columns["reward"], "reward", log.height)))
    if 2 * len(dropped) < log.height and sizes[dropped].sum() > sizes.sum() / 2:
        raise DataError(
            "Most of the reward is in the last rows of episodes, which would be dropped for want of a successor. If "
            "the task is over there, give columns={'terminated': True}; or else add a row with the final observation."
        )


def _with_transitions(log: Log, order: Array, kept: Array, successors: Array | None, **flags: Array) -> Log:
    """The log whose transitions are the `kept` rows. `kept`, `successors` and `flags` all follow the `order`."""
    back = np.argsort(order)
    columns = {name: column for name, column in log.columns.items() if role_of(name) not in ("episode", "time")}
    columns |= {name: column[back] for name, column in flags.items()}
    return replace(log, columns=columns, rows=order[kept], successors=None if successors is None else successors[kept])


def _heading(log: Log, name: str) -> str:
    return log.origin.headings.get(name, name)
