"""Adds new public names, flags and settings to the list that a test holds Canter to. It never takes one out."""

import contextlib
import inspect
import io
import re
from pathlib import Path

from generate_reference import exported, members

import canter
import canter.accel
from canter.agents.presets import presets_of
from canter.agents.registry import ALGORITHMS
from canter.cli import COMMANDS, main
from canter.core.settings import Settings, settings_of

LIST = Path(__file__).parents[1] / "tests/docs/public_names.txt"
Names = dict[str, set[str]]


def flags_of(command: str) -> set[str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"(?:^  |, )(--[a-z][\w-]*)", printed.getvalue(), re.MULTILINE))


def present() -> Names:
    """By owner: a module's names, a function's parameters, a class's members, a command's flags, and so on."""
    modules = (canter, canter.accel, canter.agents, canter.linear, canter.offline)
    names = {module.__name__: set(module.__all__) for module in modules}
    for name, thing in (exported(canter) | exported(canter.linear) | exported(canter.offline)).items():
        if inspect.isfunction(thing):
            names[f"{name}()"] = set(inspect.signature(thing).parameters)
    for name, thing in (exported(canter) | exported(canter.accel)).items():
        if inspect.isclass(thing) and not issubclass(thing, Settings):
            owners = (owner for owner in thing.__mro__ if owner.__module__.startswith("canter."))
            names[name] = {member for owner in owners for member, *_ in members(owner)}
    names |= {f"canter {command}": flags_of(command) for command in COMMANDS}
    for algorithm, entry in ALGORITHMS.items():
        names[f"settings of {algorithm}"] = set(settings_of(entry.load().Settings))
        names[f"presets of {algorithm}"] = set(presets_of(algorithm))
    return names


def promised() -> Names:
    lines = (line.partition(":") for line in LIST.read_text("utf-8").splitlines())
    return {owner: set(names.split()) for owner, _, names in lines}


if __name__ == "__main__":
    old, new = promised(), present()
    merged = {owner: old.get(owner, set()) | new.get(owner, set()) for owner in sorted(old | new)}
    LIST.write_text(
        "".join(f"{owner}: {' '.join(sorted(names))}\n" for owner, names in merged.items() if names), "utf-8"
    )
