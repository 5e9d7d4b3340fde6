"""The defaults that change when a run starts from a policy, a teacher or data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from canter.agents.agent import Agent
from canter.agents.registry import ALGORITHMS, OFFLINE
from canter.agents.settings import (
    ARCHITECTURE_SETTINGS,
    EXPLORATION_SETTINGS,
    INHERITED_FLAGS,
    AgentSettings,
    ReplaySettings,
)
from canter.core.errors import CanterError
from canter.core.schedule import Schedule
from canter.core.settings import settings_of
from canter.runs.config_file import VALUES_BEFORE_THEY_EXISTED
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.runs.settings import RunSettings

_OF_CRITICS = ("gamma", "normalize_reward", "clip_reward")  # What the values of an offline policy's critics mean.
_STEPS_BEFORE_FINE_TUNING = 5_000  # Critics that meet only a few new steps forget the old ones (Zhou et al. 2025).


def stored_policy(run: RunSettings) -> PolicyFile | None:
    """That of `init_from`. If it cannot be read, loading its weights says why."""
    with suppress(CanterError):
        return None if run.init_from is None else PolicyFile.read(find_policy_file(run.init_from))
    return None


def is_handed_over(policy: PolicyFile, agent_class: type[Agent]) -> bool:
    """Whether an offline policy goes on in an unrelated algorithm, which takes the networks that fit it."""
    if policy.stand_in not in OFFLINE:
        return False
    before = ALGORITHMS[policy.stand_in].load()
    return not (issubclass(before, agent_class) or issubclass(agent_class, before))


def inherited_values(policy: PolicyFile, settings_class: type[AgentSettings]) -> dict[str, Any]:
    """Those that come along with a policy's weights."""
    known, stored = settings_of(settings_class), VALUES_BEFORE_THEY_EXISTED | policy.settings
    names = (*ARCHITECTURE_SETTINGS, *_OF_CRITICS * (policy.stand_in in set(OFFLINE) - {"bc"}))
    values = {name: stored[name] for name in names if name in stored} | {
        each: stored[each] is True for each in INHERITED_FLAGS
    }
    return {name: value for name, value in values.items() if name in known and known[name].accepts(value)}


def inherited_reading(policy: PolicyFile) -> dict[str, Any]:
    """A run reads a mission only if the policy that it starts from did."""
    return {"mission": (VALUES_BEFORE_THEY_EXISTED | policy.settings)["mission"] is True}


def warm_values(settings: AgentSettings, run: RunSettings, policy: PolicyFile | None) -> dict[str, Any]:
    """The defaults of a run that does not start from scratch: no random steps, and exploration where it would end."""
    schedules = settings.schedules()
    values: dict[str, Any] = {name: Schedule(schedules[name].end) for name in EXPLORATION_SETTINGS if name in schedules}
    if isinstance(settings, ReplaySettings) and settings.random_steps != "all":
        values["random_steps"] = 0
        if policy is not None and policy.stand_in in OFFLINE and run.data is None:
            values["warmup_steps"] = max(settings.warmup_steps, min(_STEPS_BEFORE_FINE_TUNING, run.steps // 10))
    return values


def without_cold_start(from_file: dict[str, Any], explicit: Mapping[str, Any]) -> dict[str, Any]:
    """The config.toml of a run from scratch lists its warm-up, which nobody chose for one with a start."""
    starts, is_a_runs = ("init_from", "teacher"), from_file.get("init_from") == "none"
    if (
        all(explicit.get(name) is None for name in starts)
        or not is_a_runs
        or from_file.get("teacher", "none") != "none"
    ):
        return from_file
    cold = {"random_steps", *(name for name in EXPLORATION_SETTINGS if ":" in str(from_file.get(name)))}
    return {name: value for name, value in from_file.items() if name not in cold or value == "all"}
