"""Observations and actions in a few words, for messages and summaries."""

import math
from collections.abc import Iterable

from canter.core.spaces import ActionPart, Leaf
from canter.envs.teams.groups import Group
from canter.envs.teams.team import name_some


def describe_groups(groups: Iterable[Group]) -> str:
    """The spaces of each on one line, after its agents if it has several."""
    words = []
    for group in groups:
        spaces = group.codec.spaces
        words += [f"for {name_some(group.agents)}"] * bool(group.agents)
        words += [f"{leaf.name}: {describe_leaf(leaf)}" for leaf in spaces.leaves]
        words += [f"{part.name}: {describe_part(part)}" for part in spaces.parts] + ["masks"] * spaces.masked
    return "; ".join(words)


def describe_leaf(leaf: Leaf) -> str:
    """For example "84x84 image, 4 channels first" or "17 numbers"."""
    if leaf.kind == "image":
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
