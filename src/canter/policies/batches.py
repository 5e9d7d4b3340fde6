"""Splits a batch, in any of the forms that a policy takes, into single observations and masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.errors import CanterError, EnvError
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField


def split_batch(observations: Any, masks: Any, codec: Codec, fields: Sequence[ObsField]) -> tuple[list[Any], list[Any]]:
    """An observation and a mask (or None) for each row. `fields` are the leaves that the policy reads."""
    observations, masks = _table_as_rows(observations), _table_as_rows(masks)
    rows = _split_observations(observations, fields) if _is_columns(observations, fields) else list(observations)
    if masks is None and (within := codec.mask_in(observations)) is not None:
        masks = _split_masks(within)
    if masks is None:
        masks = [None] * len(rows)
    masks = _split_masks(masks) if isinstance(masks, Mapping) else list(masks)
    if not rows or len(masks) != len(rows):
        raise CanterError(f"A batch needs observations, and a mask for each: got {len(rows)} and {len(masks)}.")
    return rows, masks


def _table_as_rows(table: Any) -> Any:
    """A DataFrame, which would be taken for the names of its columns, as a list of its rows."""
    return [row for _, row in table.iterrows()] if hasattr(table, "iterrows") else table


def _is_columns(observations: Any, fields: Sequence[ObsField]) -> bool:
    """Whether this is one observation's structure with a batch at each leaf, and not a sequence of observations."""
    if not isinstance(observations, tuple):
        return isinstance(observations, Mapping)
    try:
        found = [(field, field.locate(observations)) for field in fields if field.form is None]
    except EnvError:
        return False
    return bool(found) and all(getattr(column, "ndim", 0) == len(field.leaf.shape) + 1 for field, column in found)


def _split_observations(columns: Any, fields: Sequence[ObsField]) -> list[Any]:
    """An observation for each row, with only what the policy sees."""
    found = [(field, field.locate(columns)) for field in fields]
    counts = {field.leaf.name: (len(column),) if field.form else np.shape(column)[:1] for field, column in found}
    if len(set(counts.values())) > 1 or () in counts.values():
        raise CanterError(f"Every array of a batch needs the same number of rows, and these have {counts}.")
    rows: list[dict[Any, Any]] = [{} for _ in found[0][1]]
    for field, column in found:
        for place, value in zip(rows, column, strict=True):
            for key in field.path[:-1]:
                place = place.setdefault(key, {})
            place[field.path[-1]] = value
    return rows


def _split_masks(masks: Any) -> list[Any]:
    """A mask for each row, from arrays that may be nested in dicts and tuples."""
    if isinstance(masks, Mapping):
        return [dict(zip(masks, row, strict=True)) for row in _split_masks(tuple(masks.values()))]
    return list(zip(*map(_split_masks, masks), strict=False)) if isinstance(masks, tuple) else list(masks)
