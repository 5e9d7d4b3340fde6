"""A command's parser, whose flags and help come from settings dataclasses.

It decides itself which words belong to which flag. argparse cannot: it takes `-1e-3` for a flag, and lets
`--hidden 64 64` or `--restart` swallow a positional.

Values stay text until the settings read them. A library that builds a parser from annotations would need a second set
of rules beside those for keywords and TOML.
"""

import argparse
import ast
import dataclasses
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NoReturn

from canter.core.errors import SettingError
from canter.core.schedule import Schedule
from canter.core.settings import Setting, Settings, meanings_of, plain, settings_of
from canter.runs.settings import RunSettings

Shape = Literal["switch", "value", "list", "table", "switch or value", "value or table"]

_TRUTH = re.compile(r"true|false|yes|no|on|off|1|0", re.IGNORECASE)
_ONLY_A_VALUE = re.compile(r"[-+]?\.?\d[^/]*|[\[{].*|[\w.]+=.*|true|false", re.IGNORECASE | re.DOTALL)

# RunSettings declares its settings group by group. These are the first of each.
_RUN_GROUPS = {
    "steps": "The run",
    "env_kwargs": "The environment",
    "data": "Data and teachers",
    "groups": "Several agents",
    "cost_limit": "Rewards and costs",
    "device": "Computing",
    "progress": "Logs, evaluation and checkpoints",
}
_SHAPES: dict[Any, Shape] = {bool: "switch", tuple: "list", list: "list", dict: "table"}
_PLACEHOLDERS = {int: "N", float: "X", Schedule: "SCHEDULE", Callable: "FILE.py:NAME", dict: "KEY=VALUE ..."}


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
        if shape in ("switch", "value", "switch or value"):
            current = None

    # Too few positionals: take words back from the flags, the last first, and a flag's first value only if need be.
    def can_spare(place: int, flag: Flag) -> bool:
        is_needed = place in first_values and shapes.get(flag.name) not in (None, "switch or value")
        return not (_ONLY_A_VALUE.fullmatch(words[place]) or is_needed)

    missing = positionals - sum(flag is None for flag in owners.values())
    spare = [place for place, flag in owners.items() if flag and can_spare(place, flag)]
    for place in sorted(spare, key=lambda place: (place in first_values, -place))[: max(missing, 0)]:
        owners[place] = None
    for place, flag in owners.items():
        if flag:
            flag.values.append(words[place])
    return [words[place] for place, flag in owners.items() if flag is None], flags


class Parser(argparse.ArgumentParser):
    """Uses argparse for the help and the positionals, and `split` for the flags."""

    def __init__(self, command: str, description: str | None, **positionals: str) -> None:
        usage = " ".join(["%(prog)s", *map(str.upper, positionals), "[flags]"])
        super().__init__(prog=f"canter {command}", usage=usage, description=description)
        self._required = self._most = len(positionals)
        self._repeated: re.Pattern[str] | None = None
        self._shapes: dict[str, Shape] = {"help": "switch"}
        for name, meaning in positionals.items():
            self.add_argument(name, metavar=name.upper(), help=meaning)

    def optional(self, name: str, meaning: str) -> None:
        """Adds a last positional that may be left out."""
        self._most += 1
        self.usage = str(self.usage).replace("[flags]", f"[{name.upper()}] [flags]")
        self.add_argument(name, nargs="?", metavar=name.upper(), help=meaning)

    def spare_last(self) -> None:
        """The last positional may be left out."""
        self._required -= 1
        last = self._get_positional_actions()[-1]
        last.nargs, last.required = "?", False

    def repeat_last(self, pattern: str) -> None:
        """Further words in which `pattern` is found are joined to the last positional, with commas."""
        self._repeated = re.compile(pattern)
        self.usage = str(self.usage).replace(" [flags]", "... [flags]")

    def accept(self, settings: type[Settings]) -> None:
        """Lets these settings be typed, without listing them in the help."""
        for name, setting in settings_of(settings).items():
            self._shapes[name] = shape_of(setting)
            if "switch" in self._shapes[name]:
                self._shapes.setdefault(f"no_{name}", "switch")

    def offer(
        self, title: str, settings: type[Settings], names: Iterable[str] | None = None, *, defaults: bool = True
    ) -> None:
        """Accepts the settings, and lists `names`, or else all, under a heading of the help."""
        self.accept(settings)
        known, meanings = settings_of(settings), meanings_of(settings)
        group = self.add_argument_group(title)
        for name in known if names is None else names:
            setting, flag = known[name], flag_of(name)
            default = f" [{show_value(setting.default)}]" if defaults else ""
            meaning = f"{meanings[name]}{default}".replace("%", "%%")
            opposite = [flag_of(f"no_{name}")] if setting.default is True else []
            if self._shapes[name] == "switch":
                group.add_argument(flag, *opposite, action="store_true", help=meaning)
            elif self._shapes[name] == "switch or value":
                group.add_argument(flag, *opposite, nargs="?", metavar="TEXT", help=meaning)
            else:
                group.add_argument(flag, metavar=placeholder(setting.kind), help=meaning)

    def peek(self, words: Sequence[str]) -> tuple[list[str], list[Flag]]:
        """The positionals and flags, unchecked. `canter train` needs the algorithm before it knows all its flags."""
        return split(words, self._shapes, self._required)

    def read(self, words: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The positionals, and only the flags that were typed. Unknown ones are kept, for the settings to refuse."""
        positionals, flags = self.peek(words)
        if any(flag.name == "help" for flag in flags):
            self.print_help()
            self.exit()
        extra = positionals[self._most :]
        if extra and self._repeated and all(map(self._repeated.search, extra)):
            positionals[self._most - 1 :] = [",".join(positionals[self._most - 1 :])]
        elif extra:
            self.error(f"{' '.join(positionals)!r} has words that belong to no flag; flags begin with --")
        arguments = self.parse_args(["--", *positionals] if positionals else [])
        typed: dict[str, Any] = {}
        for flag in flags:
            name, value = self._name_and_value(flag)
            if name in typed and self._shapes.get(name) == "list":
                self.error(f"{flag_of(name)} is given twice; put all its values after one")
            both_tables = isinstance(value, dict) and isinstance(typed.get(name), dict)
            typed[name] = typed[name] | value if both_tables else value
        return arguments, typed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.format_usage()}error: {message}. See `{self.prog} --help`.\n")

    def _name_and_value(self, flag: Flag) -> tuple[str, Any]:
        name, values, shape = flag.name, flag.values, self._shapes.get(flag.name)
        opposite = name.removeprefix("no_")
        are_switches = shape == "switch" and "switch" in self._shapes.get(opposite, "")
        if opposite != name and (are_switches or not (shape or opposite in self._shapes)):
            if values and shape:
                self.error(f"{flag_of(name)} takes no value")
            return opposite, "false"
        if not values and shape in (None, "switch", "switch or value"):
            return name, "true"
        if not values:
            self.error(f"{flag_of(name)} needs a value")
        is_bare = shape == "value or table" and len(values) == 1 and "=" not in values[0]
        return name, _read_pairs(name, values) if shape and "table" in shape and not is_bare else ",".join(values)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _read_pairs(name: str, words: list[str]) -> dict[str, Any] | str:
    """Pairs such as `size=8 map=small`. JSON is left for the setting to read."""
    if words[0].lstrip().startswith("{"):
        return " ".join(words)
    pairs = [pair.partition("=") for word in words for pair in re.split(r",\s*(?=[\w.]+=)", word)]
    for key, equals, _ in pairs:
        if not (key and equals):
            raise SettingError(f"""{flag_of(name)} takes pairs such as size=8, or JSON such as '{{"size": 8}}'.""")
    return {key: _literal(text) for key, _, text in pairs}


def _literal(text: str) -> Any:
    """Both `false` and `False` must be false: as text, an environment would take either for true."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return text


def run_groups() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    title = ""
    for name in settings_of(RunSettings):
        title = _RUN_GROUPS.get(name, title)
        groups.setdefault(title, []).append(name)
    return groups


def agent_groups(settings: type[Settings]) -> dict[str, list[str]]:
    from canter.agents.settings import AgentSettings, ReplaySettings, RolloutSettings

    shared = settings_of(AgentSettings)
    of_stores = settings_of(RolloutSettings) | settings_of(ReplaySettings)
    names = settings_of(settings)
    groups = {
        "This algorithm": [name for name in names if name not in of_stores],
        "Experience": [name for name in names if name in of_stores and name not in shared],
        "Networks and learning": [name for name in names if name in shared],
    }
    return {title: names for title, names in groups.items() if names}


def shape_of(setting: Setting) -> Shape:
    kind, kinds = _bare(setting.kind), {typing.get_origin(each) or each for each in typing.get_args(setting.kind)}
    if kind is bool and str in kinds:
        return "switch or value"
    if dict in kinds and typing.get_origin(kind) is None:
        return "value or table"
    return _SHAPES.get(typing.get_origin(kind) or kind, "value")


def placeholder(kind: Any) -> str:
    """What stands for a value of this type after its flag."""
    kind = _bare(kind)
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return "{" + ",".join(map(str, arguments)) + "}"
    if origin in (tuple, list):
        return f"{placeholder(arguments[0] if arguments else str)} ..."
    return _PLACEHOLDERS.get(origin, "TEXT")


def show_value(value: Any) -> str:
    """As it would be typed after a flag."""
    if value is dataclasses.MISSING:
        return "required"
    value = plain(value)
    if isinstance(value, list | dict) and not value:
        return "empty"
    if isinstance(value, list):
        return ",".join(map(show_value, value))
    return json.dumps(value) if isinstance(value, bool) else str(getattr(value, "__name__", value))


def _bare(kind: Any) -> Any:
    """The type without `Annotated` and without `| None`."""
    if typing.get_origin(kind) in (Annotated, typing.Union, types.UnionType):
        return _bare(next(each for each in typing.get_args(kind) if each is not type(None)))
    return kind
