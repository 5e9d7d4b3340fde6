"""The settings that only say how a trained agent acts, and that loading a policy may therefore change."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from canter.agents.settings import AgentSettings
from canter.core.errors import SettingError

Kind = TypeVar("Kind")
_MARK = "acting only"
ActingOnly = Annotated[Kind, _MARK]
"""Wraps a setting's type, as in `risk: ActingOnly[float]`. No stored weight may depend on such a setting."""


def acting_settings(settings_class: type[AgentSettings]) -> list[str]:
    """The names of the `ActingOnly` settings. One stays so where a subclass overrides it."""
    hints = (typing.get_type_hints(owner, include_extras=True) for owner in settings_class.__mro__)
    return sorted({name for each in hints for name, kind in each.items() if _MARK in getattr(kind, "__metadata__", ())})


def with_changes(settings: AgentSettings, changes: Mapping[str, Any]) -> AgentSettings:
    adjusted = dataclasses.replace(settings, **changes)
    for name, reason in adjusted.inapplicable().items():
        if name in changes:
            raise SettingError(f"{name}={changes[name]!r} cannot apply: {reason}.")
    return adjusted
