"""Values that nest tensors or arrays in tuples, lists, dicts and dataclasses."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def _members(value: Any) -> dict[str, Any] | None:
    """By how Python would name each. None for a value that nests nothing."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": member for key, member in value.items()}
    if isinstance(value, tuple | list):
        return {f"[{place}]": member for place, member in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves_of(value: Any, kind: type = object, path: str = "") -> dict[str, Any]:
    """Those of this kind, by their paths, such as `['cart'][0]`. None is no leaf."""
    if (members := _members(value)) is None:
        return {path: value} if isinstance(value, kind) and value is not None else {}
    found: dict[str, Any] = {}
    for name, member in members.items():
        found |= leaves_of(member, kind, path + name)
    return found


def with_leaves(like: Any, leaves: Mapping[str, Any], path: str = "") -> Any:
    """A new nest like this one, with other leaves at these paths."""
    if (members := _members(like)) is None:
        return leaves.get(path, like)
    new = [with_leaves(member, leaves, path + name) for name, member in members.items()]
    if isinstance(like, Mapping):
        return dict(zip(like, new, strict=True))
    if isinstance(like, tuple | list):
        return getattr(type(like), "_make", type(like))(new)  # Named tuples take their items one by one.
    record = object.__new__(type(like))  # Its `__post_init__` has already done its work.
    for field, member in zip(dataclasses.fields(like), new, strict=True):
        object.__setattr__(record, field.name, member)
    return record
