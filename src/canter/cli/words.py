"""Decides which words of a command line belong to which flag.

argparse alone cannot: it takes `-1e-3` for a flag, and lets `--hidden 64 64` or `--restart` swallow a positional.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Shape = Literal["switch", "value", "list", "table"]

_TRUTH = re.compile(r"true|false|yes|no|on|off|1|0", re.IGNORECASE)
_ONLY_A_VALUE = re.compile(r"[-+]?\.?\d[^/]*|[\[{].*|[\w.]+=.*|true|false", re.IGNORECASE | re.DOTALL)


@dataclass
class Flag:
    name: str  # With underscores, as in Python.
    values: list[str] = field(default_factory=list)


def split(words: Sequence[str], shapes: Mapping[str, Shape], positionals: int) -> tuple[list[str], list[Flag]]:
    """The positional words and the flags, each in the order typed.

    A list, a table or an unknown flag takes every word up to the next flag, except those that `positionals` needs.
    """
    flags: list[Flag] = []
    owners: dict[int, Flag | None] = {}  # By each word's place: its flag, or None for a positional.
    first_values = set()  # The places right after a flag.
    current = None  # The flag that the next word would belong to.
    for place, word in enumerate(words):
        if word == "--":
            owners |= dict.fromkeys(range(place + 1, len(words)))
            break
        if word.startswith("--") or word == "-h":
            name, equals, value = ("help" if word == "-h" else word[2:]).partition("=")
            flags.append(Flag(name.replace("-", "_"), [value] if equals else []))
            current = None if equals else flags[-1]
            first_values.add(place + 1)
            continue
        shape = shapes.get(current.name) if current else None
        owners[place] = None if shape == "switch" and not _TRUTH.fullmatch(word) else current
        if shape in ("switch", "value"):
            current = None

    # Too few positionals: take words back from the flags, the last first, and a flag's first value only if need be.
    def can_spare(place: int, flag: Flag) -> bool:
        return not (_ONLY_A_VALUE.fullmatch(words[place]) or (place in first_values and flag.name in shapes))

    missing = positionals - sum(flag is None for flag in owners.values())
    spare = [place for place, flag in owners.items() if flag and can_spare(place, flag)]
    for place in sorted(spare, key=lambda place: (place in first_values, -place))[: max(missing, 0)]:
        owners[place] = None
    for place, flag in owners.items():
        if flag:
            flag.values.append(words[place])
    return [words[place] for place, flag in owners.items() if flag is None], flags
