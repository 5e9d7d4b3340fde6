"""Settings as people read about them, in `--help` and on the reference page."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

from canter.cli.words import Shape
from canter.core.schedule import Schedule
from canter.core.settings import Setting, Settings, plain, settings_of
from canter.runs.settings import RunSettings

# RunSettings declares its settings group by group. These are the first of each.
_RUN_GROUPS = {
    "steps": "The run",
    "env_kwargs": "The environment",
    "groups": "Several agents",
    "reward_shaping": "Rewards",
    "device": "Computing",
    "progress": "Logs, evaluation and checkpoints",
}
_SHAPES: dict[Any, Shape] = {bool: "switch", tuple: "list", list: "list", dict: "table"}
_PLACEHOLDERS = {int: "N", float: "X", Schedule: "SCHEDULE", Callable: "FILE.py:NAME", dict: "KEY=VALUE ..."}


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
    kind = _bare(setting.kind)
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
