"""A log as the rows of a storage, so that a replay draws from it as it does from a run's own steps."""

import hashlib
from collections.abc import Sequence

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.data.log import Log
from canter.data.spaces import check_spaces
from canter.envs.codec.actions import tolerated_bounds
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField
from canter.envs.codec.spaces import describe_part
from canter.nets.actions import ActionMap


def checked_steps(log: Log, codec: Codec, in_order: bool) -> tuple[Log, Array]:
    """The transitions that can be learned from, and which of them do not go on from the one before.

    With `in_order`, as for memory, those must be the ones that begin an episode.
    """
    check_spaces(log, codec, list(codec.fields))
    if log.successors is not None:
        return log, log.flags("first")
    obs, next_obs = (log.leaves(name, codec.fields) for name in ("obs", "next_obs"))
    starts = np.append(True, (log.terminated | log.truncated)[:-1]) | ~log.follows(obs, next_obs)
    if in_order or log.has("first"):
        starts |= log.episode_starts(obs, next_obs, in_order=in_order)
    used = log.true_successors(obs, next_obs)
    return (log, starts) if used.all() else (log.only(used), starts[used])


def stored_columns(
    log: Log, starts: Array, codec: Codec, actions: ActionMap, info: dict[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Each stretch of transitions has a row for its first observation, and then one for each step."""
    steps = np.arange(len(log)) + starts.cumsum()
    firsts, count = steps[starts] - 1, len(log) + int(starts.sum())

    def placed(at_steps: Array, at_firsts: Array | float = 0) -> Array:
        column = np.empty((count, *at_steps.shape[1:]), at_steps.dtype)
        column[steps], column[firsts] = at_steps, at_firsts
        return column

    columns, beginnings = {}, log.only(starts)
    for field in codec.fields:
        first, later = (
            part.leaves(name, [field]).popitem()[1] for part, name in ((beginnings, "obs"), (log, "next_obs"))
        )
        columns[f"obs/{field.leaf.name}"] = placed(later, first)
    parts = _checked_actions(log, codec)
    if codec.masked:
        mask, next_mask = log.masks(sum(codec.spaces.choices))
        _check_legal(log, codec, parts, mask)
        columns["mask"] = placed(next_mask, mask[starts])
    for key, shape in info.items():
        if log.find("info", (key,)) is None:
            raise DataError(
                f"The run reads info[{key!r}], for info_keys or cost_limit, and the data lack it. "
                f"Give it as columns={{'info': {{{key!r}: ...}}}}."
            )
        columns[f"info/{key}"] = placed(log.numbers(f"info.{key}", shape).astype(np.float32))
    return columns | {
        "action": placed(actions.from_parts(parts).numpy(force=True)),
        "reward": placed(log.reward.astype(np.float32) if log.has("reward") else np.zeros(len(log), np.float32)),
        "first": placed(np.zeros(len(log), bool), True),
        "terminated": placed(log.terminated),
        "truncated": placed(np.append(starts[1:], True) & ~log.terminated),
    }


def fingerprint_of(parts: Sequence[dict[str, Array]]) -> str:
    """A hash of these columns. A checkpoint holds it in place of the data, so that a resume can refuse other data."""
    digest = hashlib.sha256()
    for column in (columns[name] for columns in parts for name in sorted(columns)):
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()[:16]


def _checked_actions(log: Log, codec: Codec) -> dict[str, Array]:
    parts = {}
    for field, part in zip(codec.action_leaves, codec.spaces.parts, strict=True):
        parts[part.name] = values = log.leaves("action", [field]).popitem()[1]
        if part.kind == "number":
            low, high = tolerated_bounds(part)
            remedy = f"The action is {describe_part(part)}. Log what was really applied, or widen the action space."
            log.require((values >= low) & (values <= high), values, "action", remedy, field)
    return parts


def _check_legal(log: Log, codec: Codec, parts: dict[str, Array], mask: Array) -> None:
    field: ObsField = next(each for each in codec.action_leaves if each.leaf.sizes)
    chosen = parts[field.leaf.name.removeprefix("action/")]
    remedy = (
        "That row's mask forbids its action. A mask belongs to the row's own observation: check that it is not shifted."
    )
    log.require(codec.are_legal(parts, mask), chosen, "action", remedy, field)
