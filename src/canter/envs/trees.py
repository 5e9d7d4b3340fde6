"""Walking nested spaces, and naming what lies at their ends."""

from collections.abc import Container, Iterator
from typing import Any, TypeAlias

from gymnasium import Space, spaces

from canter.core.errors import EnvError

Key: TypeAlias = str | int
KeyPath: TypeAlias = tuple[Key, ...]

MAX_DEPTH = 100
MAX_VALUES = 2**24  # In one observation, in one action, and in either once its categories are one-hot.


def branches(space: Space[Any]) -> dict[Key, Space[Any]] | None:
    """The members of a Dict or Tuple space by key or position; None for any other space."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    if not isinstance(space, spaces.Dict):
        return None
    members: dict[Any, Space[Any]] = space.spaces
    for key in members:
        if not isinstance(key, str | int):
            raise EnvError(f"A Dict space has the key {key!r}: use strings or integers as keys.")
    return members


def walk(space: Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space[Any]]]:
    """Each space at an end of the tree, with the keys that lead to it."""
    if len(path) > MAX_DEPTH:
        raise EnvError(f"A space is nested more than {MAX_DEPTH} deep: flatten it.")
    members = branches(space)
    if members is None:
        yield path, space
    else:
        for key, member in members.items():
            yield from walk(member, (*path, key))


def name_paths(space: Space[Any], bare: str) -> dict[KeyPath, str]:
    """A distinct name for each end of the tree: its keys joined by dots, or `bare` if the space is not nested."""
    names: dict[KeyPath, str] = {}
    taken: set[str] = set()
    for path, _ in walk(space):
        # Names can clash: the key "a.b" beside a Dict "a" that holds "b".
        names[path] = unused_name(".".join(map(str, path)) or bare, taken)
        taken.add(names[path])
    return names


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def check_size(what: str, values: int) -> None:
    if values > MAX_VALUES:
        raise EnvError(f"{what} has {values:,} values, and the limit is {MAX_VALUES:,}: make the space smaller.")
