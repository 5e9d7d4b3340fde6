"""A command's parser, whose flags come from settings dataclasses."""

import argparse
import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from canter.cli.settings_help import placeholder, shape_of, show_value
from canter.cli.words import Flag, Shape, split
from canter.core.errors import SettingError
from canter.core.settings import Settings, meanings_of, settings_of


class Parser(argparse.ArgumentParser):
    """Values stay text, for the settings to read just as they read a keyword or a line of a file."""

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

    def repeat_last(self, pattern: str) -> None:
        """Further words in which `pattern` is found are joined to the last positional, with commas."""
        self._repeated = re.compile(pattern)
        self.usage = str(self.usage).replace(" [flags]", "... [flags]")

    def accept(self, settings: type[Settings]) -> None:
        """Lets these settings be typed, without listing them in the help."""
        for name, setting in settings_of(settings).items():
            self._shapes[name] = shape_of(setting)
            if self._shapes[name] == "switch":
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
            if self._shapes[name] == "switch":
                opposite = [flag_of(f"no_{name}")] if setting.default else []
                group.add_argument(flag, *opposite, action="store_true", help=meaning)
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
        if opposite != name and shape == self._shapes.get(opposite):  # Both are switches, or both are unknown.
            if values and shape:
                self.error(f"{flag_of(name)} takes no value")
            return opposite, "false"
        if not values and shape in (None, "switch"):
            return name, "true"
        if not values:
            self.error(f"{flag_of(name)} needs a value")
        return name, _read_pairs(name, values) if shape == "table" else ",".join(values)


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
