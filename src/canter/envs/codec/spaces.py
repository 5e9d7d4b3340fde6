"""Walking nested spaces, naming what lies at their ends, and describing that in a few words."""

import dataclasses
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeAlias

from gymnasium import Space, spaces

from canter.core.errors import EnvError
from canter.core.spaces import ActionPart, Leaf

Key: TypeAlias = str | int
KeyPath: TypeAlias = tuple[Key, ...]

MAX_DEPTH = 100
MAX_VALUES = 2**24  # In one observation, in one action, and in either once its categories are one-hot.


class Mission(spaces.Text):
    """The text of a MiniGrid task. It has a class of its own so that `mission=False` can leave it out."""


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


def nested(values: Mapping[KeyPath, Any]) -> Any:
    """The inverse of walking: dicts that hold each value at its path. The empty path gives its value bare."""
    root: dict[Key, Any] = {}
    for path, value in values.items():
        place, (*keys, last) = root, ("root", *path)
        for key in keys:
            place = place.setdefault(key, {})
        place[last] = value
    return root["root"]


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def check_size(what: str, values: int) -> None:
    if values > MAX_VALUES:
        raise EnvError(f"{what} has {values:,} values, and the limit is {MAX_VALUES:,}: make the space smaller.")


def describe_leaf(leaf: Leaf) -> str:
    """For example "84x84 image, 4 channels first" or "17 numbers"."""
    if leaf.of_set:
        one = dataclasses.replace(leaf.of_entity, critic_only=False)
        each = "a link" if leaf.links else "whether it is there" if leaf.role == "presence" else describe_leaf(one)
        text = f"for each of up to {leaf.shape[0]:,} entities, {each}"
    elif leaf.role == "text":
        text = f"text of up to {leaf.size:,} characters, of {leaf.sizes[0] - 1:,} kinds"
    elif leaf.kind == "image":
        text = _image(leaf)
    elif leaf.kind == "category":
        text = f"{_counted(leaf.size, 'category', 'categories')} of {_span(leaf.sizes)}, one-hot"
    else:
        text = _counted(leaf.size, *(("number", "numbers") if leaf.kind == "number" else ("flag", "flags")))
    return f"{text}, for the critic only" if leaf.critic_only else text


def describe_part(part: ActionPart) -> str:
    """For example "1 choice of 4" or "6 numbers from -1 to 1"."""
    if part.kind == "choice":
        return f"{_counted(part.size, 'choice', 'choices')} of {_span(part.sizes)}"
    numbers = _counted(part.size, "number", "numbers")
    if len(set(zip(part.low, part.high, strict=True))) > 1:
        return f"{numbers}, each with its own bounds, from {min(part.low):g} to {max(part.high):g}"
    if math.isinf(part.low[0]) and math.isinf(part.high[0]):
        return f"{numbers} without bounds"
    return f"{numbers} from {part.low[0]:g} to {part.high[0]:g}"


def _image(leaf: Leaf) -> str:
    if len(leaf.shape) == 2:
        return f"{leaf.shape[0]}x{leaf.shape[1]} grey image"
    channels, height, width = (leaf.shape[2], *leaf.shape[:2]) if leaf.channels_last else leaf.shape
    order = "last" if leaf.channels_last else "first"
    return f"{height}x{width} image, {_counted(channels, 'channel', 'channels')} {order}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _span(sizes: tuple[int, ...]) -> str:
    return f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
