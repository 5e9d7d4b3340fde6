"""Adds new public names, flags and settings to the list that a test holds Canter to. It never takes one out."""

import contextlib
import importlib
import inspect
import io
import re
import typing
from pathlib import Path

from generate_reference import exported, is_public, members

import canter
import canter.accel
from canter.agents.presets import presets_of
from canter.agents.registry import ALGORITHMS
from canter.cli import COMMANDS, main
from canter.core.random import Random
from canter.core.records import Episode
from canter.core.settings import Settings, settings_of
from canter.envs.late_reward import Trajectory
from canter.experience.experience import Experience
from canter.experience.replay import Replay
from canter.experience.rollout import Rollout
from canter.linear import FiniteMDP, Learner, Result, Task, Transition
from canter.policies.exporting.export import Export
from canter.studies.auto.settings import AutoSettings
from canter.studies.tuning.result import Tuning
from canter.training.callbacks import Training

ROOT = Path(__file__).parents[1]
LIST = ROOT / "tests/docs/public_names.txt"
HANDED_TO_USERS = (Episode, Experience, Export, Random, Replay, Rollout, Training, Trajectory, Tuning)
HANDED_TO_USERS += (FiniteMDP, Learner, Result, Task, Transition)
Names = dict[str, set[str]]


def flags_of(command: str) -> set[str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"(?:^  |, )(--[a-z][\w-]*)", printed.getvalue(), re.MULTILINE))


def own_classes(thing: type) -> list[type]:
    return [owner for owner in thing.__mro__ if owner.__module__.startswith("canter.")]


def declared(thing: type) -> set[str]:
    """Its methods and fields, inherited ones included."""
    return {member for owner in own_classes(thing) for member, *_ in members(owner)}


def attributes(thing: type) -> set[str]:
    """What it declares, and what its methods assign to `self`."""
    source = "".join(map(inspect.getsource, own_classes(thing)))
    assigned = re.findall(r"self\.([a-z]\w*)(?=(?:, self\.\w+)*(?:: .+)? = )", source)
    return declared(thing) | set(filter(is_public, assigned))


def _is_from(module: str, name: str, thing: object) -> bool:
    """An alias of a type does not know its module in every version of Python."""
    source = inspect.getsource(importlib.import_module(module))
    is_alias = typing.get_origin(thing) is typing.Annotated and f"\n{name} = " in source
    return is_alias or getattr(thing, "__module__", None) == module


def documented() -> Names:
    """What is not exported, but the manual or an example spells out: hooks to override, and parts to import.

    A member counts where it is taken of something, defined, or quoted alone. Whose it is there cannot be told.
    """
    written = (page for page in (ROOT / "docs").rglob("*.md") if page.stem not in ("architecture", "settings"))
    pages = "".join(page.read_text("utf-8") for page in written)
    examples = "".join(path.read_text("utf-8") for path in (ROOT / "examples").glob("*.py"))
    code = " ".join([examples, *re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL)])
    names = {f"canter.agents.{entry.class_name}": attributes(entry.load()) for entry in ALGORITHMS.values()}
    names |= {f"{thing.__module__}.{thing.__name__}": attributes(thing) for thing in HANDED_TO_USERS}
    names |= {name: declared(thing) for name, thing in exported(canter.offline).items() if inspect.isclass(thing)}
    earlier = promised()  # A name that was shown once stays a promise.
    for module in set(re.findall(r"canter\.(?:agents|envs|maths|nets)\.[a-z_]+", " ".join([code, *earlier]))):
        defined = vars(importlib.import_module(module)).items()
        names[module] = {name for name, thing in defined if _is_from(module, name, thing)}
    shown = set(re.findall(r"(?:[.:`]|def |class |import |^    (?=\w+ = ))(\w+)", code, re.MULTILINE))
    return {owner: each & (shown | earlier.get(owner, set())) for owner, each in names.items()}


def present() -> Names:
    """By owner: a module's names, a function's parameters, a class's members, a command's flags, and so on."""
    modules = (canter, canter.accel, canter.agents, canter.linear, canter.offline)
    names = documented() | {module.__name__: set(module.__all__) for module in modules}
    for name, thing in (exported(canter) | exported(canter.linear) | exported(canter.offline)).items():
        if inspect.isfunction(thing):
            names[f"{name}()"] = set(inspect.signature(thing).parameters)
    for name, thing in (exported(canter) | exported(canter.accel)).items():
        if inspect.isclass(thing) and not issubclass(thing, Settings):
            names[name] = declared(thing)
    names |= {f"canter {command}": flags_of(command) for command in COMMANDS}
    names["settings of auto"] = set(settings_of(AutoSettings))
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
