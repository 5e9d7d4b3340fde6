"""A log's spaces: those that were declared, else an environment's, else those that its values suggest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.data.log import Log, as_array
from canter.envs.codec.actions import MAX_INTEGER_CHOICES, ActionGroup, ActionNode, action_tree
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import categories
from canter.envs.codec.observations import ObsField, beyond_float32, is_one_number
from canter.envs.codec.spaces import KeyPath, describe_leaf, describe_part, name_paths, walk
from canter.envs.options import EnvOptions

_MOST_STATES = 4096  # One whole number with fewer values than this names a state.


def codec_of(log: Log, options: EnvOptions, of_env: tuple[Space[Any], Space[Any]] | None) -> tuple[Codec, list[str]]:
    """The codec, and a line on each leaf and part that was inferred."""
    declared = log.observation_space, log.action_space
    if log.codec is not None and of_env is None and declared == (None, None):
        return log.codec, []
    observed, acted = (
        own if own is not None else others for own, others in zip(declared, of_env or (None, None), strict=True)
    )
    inferred = {"obs": observed is None, "action": acted is None}
    observed = _infer(log, "obs") if observed is None else observed
    if options.float64_keys is None:
        options = replace(options, float64_keys=_too_large_for_float32(log, observed))
    codec = Codec.from_spaces(observed, _infer(log, "action") if acted is None else acted, options, log.has("mask"))
    notes = []
    if inferred["obs"]:
        codec = replace(codec, fields=tuple(_with_texts(log, field) for field in codec.fields))
        notes += [f"{each.leaf.name}: {describe_leaf(each.leaf)}{_names(each)}" for each in codec.fields]
    if inferred["action"]:
        codec = replace(codec, action=_with_labels(log, codec.action))
        parts = zip(codec.spaces.parts, codec.action_leaves, strict=True)
        notes += [f"{part.name}: {describe_part(part)}{_names(field)}, as logged" for part, field in parts]
    return codec, notes


def check_spaces(log: Log, codec: Codec, fields: list[ObsField]) -> None:
    """Refuses a log that declares other spaces than the codec's. Minari sorts keys as text, so order does not count."""
    remedy = "Use data from the environment, arguments and wrappers that the policy is trained with."
    parts = codec.spaces.parts
    declared = parts if log.action_space is None else [field.part for field in action_tree(log.action_space).fields()]
    if set(declared) != set(parts) and not (codec.points_to and isinstance(log.action_space, spaces.Discrete)):
        raise DataError(
            f"The dataset's actions ({log.action_space}) are not the policy's "
            f"({'; '.join(map(describe_part, parts))}). {remedy}"
        )
    if log.observation_space is None:
        return
    ends = {tuple(map(str, path)): end for path, end in walk(log.observation_space)}
    for field in fields:
        leaf, end = field.leaf, ends.get(tuple(map(str, field.path)))
        values = categories(end) if isinstance(end, spaces.Discrete | spaces.MultiDiscrete) else {}
        found = getattr(end, "shape", None), values.get("sizes", ()), values.get("starts", ())
        is_one_column = field.path and leaf.kind == "number" and is_one_number(found[0], leaf.shape)
        fits = field.form or leaf.role == "presence" or is_one_column or found == (leaf.shape, leaf.sizes, leaf.starts)
        if end is None or not fits:
            wanted = f"has {' x '.join(map(str, leaf.sizes))} values" if leaf.sizes else f"has shape {leaf.shape}"
            raise DataError(
                f"The dataset's observations ({log.observation_space}) are not the policy's, "
                f"for which {field.label} {wanted}. {remedy}"
            )


def _infer(log: Log, role: str, path: KeyPath = ()) -> Space[Any]:
    """The space that the values of a role, or of one `path` within it, suggest."""
    names, prefix = log.names_of(role, path), ".".join(map(str, (role, *path)))
    is_table = bool(log.origin.headings)
    if len(names) == 1 and names[0] in log.origin.texts and names[0] == prefix:
        return spaces.Discrete(len(log.origin.texts[names[0]].labels))
    if names and names != [prefix]:
        keys = [name[len(prefix) + 1 :] for name in names]
        is_list = role in log.origin.vectors and not path
        keys = keys if is_list else list(dict.fromkeys(key.partition(".")[0] for key in keys))
        members = {key: _infer(log, role, (*path, key)) for key in keys}
        is_counted = keys == list(map(str, range(len(keys))))
        are_numbers = is_table and len(keys) == len(names) and log.origin.texts.keys().isdisjoint(names)
        if are_numbers and (is_list or is_counted or path) and (joined := _joined(list(members.values()))) is not None:
            return joined
        return spaces.Tuple(members.values()) if is_counted else spaces.Dict(list(members.items()))
    column = log.find(role, path)
    example = column if isinstance(column, Mapping | tuple) else next(iter(column))
    if isinstance(example, Mapping):
        return spaces.Dict([(key, _infer(log, role, (*path, key))) for key in example])
    if isinstance(example, tuple):
        return spaces.Tuple(_infer(log, role, (*path, place)) for place in range(len(example)))
    values = as_array(column, prefix)
    from_table = is_table and values.ndim == 1
    if role == "action":
        return _actions(values if log.rows is None else values[log.rows], from_table, is_member=bool(path))
    return _observations(values, from_table, is_member=bool(path))


def _observations(values: Array, from_table: bool, is_member: bool) -> Space[Any]:
    """A lone number becomes an array of one, unless it `is_member` of a list or a dict of columns."""
    shape = values.shape[1:]
    if values.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    if values.dtype.kind in "iu" and not (shape or from_table) and 0 <= values.min() <= values.max() < _MOST_STATES:
        return spaces.Discrete(int(values.max()) + 1)
    return spaces.Box(-np.inf, np.inf, shape or (() if is_member else (1,)))


def _actions(values: Array, from_table: bool, is_member: bool) -> Space[Any]:
    """A table's values say whether they are choices, since a spreadsheet saves 1.0 as 1. An array's dtype does."""
    values = values[np.isfinite(values.reshape(len(values), -1)).all(1)]  # The others are refused by row, later.
    if not len(values):
        raise DataError("No row of the data has an action without gaps. Check that its columns are the right ones.")
    low, high = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
    sizes = high - low + 1
    is_integer = bool((values % 1 == 0).all()) if from_table else values.dtype.kind != "f"
    if is_integer and sizes.max() <= MAX_INTEGER_CHOICES and 2 * len(np.unique(values)) > sizes.max():
        if values.ndim == 1:
            return spaces.Discrete(int(sizes), start=int(low))
        return spaces.MultiDiscrete(sizes.astype(np.int64), start=low.astype(np.int64))
    shape = values.shape[1:] or (() if is_member else (1,))
    return spaces.Box(np.reshape(low, shape).astype(np.float32), np.reshape(high, shape).astype(np.float32), shape)


def _joined(members: list[Space[Any]]) -> Space[Any] | None:
    """A list of columns is one array, if they are of one kind."""
    boxes = [each for each in members if isinstance(each, spaces.Box) and not each.shape]
    choices = [each for each in members if isinstance(each, spaces.Discrete)]
    if len(boxes) == len(members):
        return spaces.Box(np.array([each.low for each in boxes]), np.array([each.high for each in boxes]))
    if len(choices) < len(members):
        return None
    return (
        spaces.MultiDiscrete([each.n for each in choices], start=[each.start for each in choices])
        if choices[1:]
        else choices[0]
    )


def _too_large_for_float32(log: Log, space: Space[Any]) -> tuple[str, ...]:
    def is_too_large(column: Any) -> bool:
        return (
            isinstance(column, np.ndarray)
            and column.dtype in (np.float64, np.int64)
            and bool(beyond_float32(column).any())
        )

    names = name_paths(space, "obs").items()
    return tuple(
        name for path, name in names if any(is_too_large(log.columns[each]) for each in log.names_of("obs", path))
    )


def _with_texts(log: Log, field: ObsField) -> ObsField:
    names = log.names_of("obs", field.path)
    if field.leaf.kind == "category" and names and names[0] in log.origin.texts:
        return replace(field, labels=log.origin.texts[names[0]].labels)
    if "obs" in log.origin.vectors and not field.path and field.leaf.shape == (len(names),):
        return replace(field, columns=tuple(log.origin.headings[name] for name in names))
    return field


def _with_labels(log: Log, node: ActionNode, path: KeyPath = ()) -> ActionNode:
    if isinstance(node, ActionGroup):
        members = zip(node.keys or range(len(node.members)), node.members, strict=True)
        return replace(node, members=tuple(_with_labels(log, member, (*path, key)) for key, member in members))
    text = log.origin.texts.get(next(iter(log.names_of("action", path)), ""))
    return node if text is None or text.is_numbered else replace(node, labels=text.labels)


def _names(field: ObsField) -> str:
    return f" ({', '.join(names):.200})" if (names := field.labels or field.columns) else ""
