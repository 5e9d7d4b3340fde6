"""What the user fixes for all candidates, and which candidates that leaves."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from canter.agents.registry import ALGORITHMS, OFFLINE, find_algorithm
from canter.agents.settings import NETWORK_SETTINGS
from canter.core.errors import SettingError, join_names, suggestion
from canter.core.settings import BadValueError, Count, Setting, Settings, settings_of
from canter.runs.config import NAMES_ELSEWHERE, Config, read_given, resolve_config
from canter.runs.config_file import (
    are_equal,
    comparable,
    last_name,
    require_code,
    restore_settings,
    split_settings,
    usable,
)
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.runs.settings import CHANGEABLE, NOT_STORED, RunSettings
from canter.runs.settings_file import error_at, line_of
from canter.studies.auto.portfolio import RACED_ALGORITHMS
from canter.studies.auto.race import Candidate, Race
from canter.studies.settings import Jobs
from canter.training.resuming import refuse

_DEFAULT_ALGORITHM = "ppo"  # It takes any environment, so it can stand for all in reading the run's settings.
_OFFLINE_UPDATES = 120_000  # Of all candidates together.


class AutoSettings(Settings):
    steps: Count = 1_000_000  # The budget: all steps of all candidates, in training, judging and the final score.
    jobs: Jobs | None = None  # Candidates trained at once. None: one for each core.
    vectorize: bool = False  # Each process reuses what it has compiled for earlier candidates. It changes no result.


def known_settings(is_offline: bool) -> dict[str, list[Setting]]:
    """Each name that some candidate takes, as each algorithm declares it."""
    known: dict[str, list[Setting]] = {}
    for owner in (
        AutoSettings,
        RunSettings,
        *(find_algorithm(name).Settings for name in (OFFLINE if is_offline else RACED_ALGORITHMS)),
    ):
        for name, setting in settings_of(owner).items():
            known.setdefault(name, []).append(setting)
    return known


@dataclass(frozen=True)
class GivenSettings:
    """The user's settings, converted and checked."""

    values: dict[str, Any]
    jobs: int | None
    is_offline: bool
    vectorize: bool = False

    @classmethod
    def read(cls, explicit: Mapping[str, Any], file: str | Path | None, is_offline: bool) -> Self:
        known = known_settings(is_offline)
        values = {}
        for name, value in read_given(explicit, file, known, is_offline)[0].items():
            try:
                values[name] = _read(name, value, known)
            except SettingError as error:
                if file is None or name in explicit:
                    raise
                raise error_at(file, line_of(file, name), str(error)) from None
        of_run = RunSettings(**{name: values[name] for name in ("data", "teacher") if name in values})
        values |= {name: getattr(of_run, name) for name in ("data", "teacher") if name in values}
        return cls(values, values.pop("jobs", None), is_offline, values.pop("vectorize", False))

    def continuing(self, race: Race, folder: RunFolder) -> "GivenSettings":
        """With the race's own values where none are given. Refuses what would make it another race."""
        require_code(race.code, self.values, folder.path)
        known = known_settings(self.is_offline)
        harmless = usable(restore_settings(race.settings), {name: each[0] for name, each in known.items()})
        stored = {name: _read(name, value, known) for name, value in harmless.items()}
        before = comparable(RunSettings().as_dict() | stored)
        before |= {name: last_name(was) for name, was in race.code.items()}
        changes = [
            f"{name} was {before.get(name, 'left to the race')}, and is now {value}"
            for name, value in comparable(self.values).items()
            if name not in {*CHANGEABLE, *NOT_STORED} and not (name in before and are_equal(before[name], value))
        ]
        if changes:
            refuse(folder, changes)
        return GivenSettings(stored | self.values, self.jobs, self.is_offline, self.vectorize)

    @property
    def steps(self) -> int:
        return int(self.values.get("steps", _OFFLINE_UPDATES if self.is_offline else AutoSettings().steps))

    @property
    def lasting(self) -> dict[str, Any]:
        """The settings that describe the run, and not just this command."""
        return {name: value for name, value in self.values.items() if name not in NOT_STORED} | {"steps": self.steps}

    def record_in(self, race: Race) -> None:
        race.settings, race.code = split_settings(self.lasting)
        race.jobs = self.jobs or race.jobs

    def shared_config(self, env: Any) -> Config:
        """The settings of the run and its environment, which all candidates share. Its algorithm is a stand-in."""
        of_run = {name: value for name, value in self.values.items() if name in settings_of(RunSettings)}
        return resolve_config(
            OFFLINE[0] if self.is_offline else _DEFAULT_ALGORITHM, env, of_run | {"steps": self.steps}, stored={}
        )

    def settings_for(self, candidate: Candidate) -> dict[str, Any]:
        known = settings_of(find_algorithm(candidate.algorithm).Settings)
        return usable(candidate.settings, known) | self.values

    def fitting(self, candidates: Sequence[Candidate], env: Any) -> list[Candidate]:
        """The candidates that can take these settings, without any that the settings make equal to an earlier one."""
        if self.values.get("init_from") is not None:
            candidates = _like_policy(candidates, self.values["init_from"])
        kept: list[tuple[Candidate, Any]] = []
        refusals: dict[str, str] = {}
        for candidate in candidates:
            try:
                config = self._adapt(candidate, env)
                _check_has_replay(config)
            except SettingError as error:
                refusals.setdefault(candidate.algorithm, str(error).partition(" It is a setting of")[0])
                continue
            values = candidate.algorithm, comparable(config.agent.as_dict())
            if not any(are_equal(values, other) for _, other in kept):
                kept.append((candidate, values))
        if not kept:
            of_run = settings_of(RunSettings).keys() - {"late_reward", "compute_reward"}
            names = " and ".join(name for name in self.values if name not in of_run)
            reasons = "".join(f"\n  - {algorithm}: {reason}" for algorithm, reason in refusals.items())
            raise SettingError(
                f"No candidate of auto can take {names} as given, on this environment:{reasons}\n"
                "Leave that to auto, or name an algorithm yourself."
            )
        return [candidate for candidate, _ in kept]

    def _adapt(self, candidate: Candidate, env: Any) -> Config:
        """Resolves the candidate's config, after deleting those of its own settings that clash with the user's."""
        if "lr" in self.values:  # It is meant for the critic too.
            candidate.settings.pop("critic_lr", None)
        try:
            return resolve_config(candidate.algorithm, env, self.settings_for(candidate), stored={})
        except SettingError as error:
            words = re.findall(r"\w+", str(error).partition(". ")[0])
            if (own := next((name for name in candidate.settings if name in words), None)) is None:
                raise
        del candidate.settings[own]
        return self._adapt(candidate, env)


def _read(name: str, value: Any, known: Mapping[str, list[Setting]]) -> Any:
    if name not in known:
        owners = [other for other, entry in ALGORITHMS.items() if name in settings_of(entry.load().Settings)]
        belongs = f" It is a setting of {join_names(owners)}, which auto does not try." if owners else ""
        hint = belongs or suggestion(NAMES_ELSEWHERE.get(name, name), known)
        raise SettingError(f"No candidate of auto has a setting {name!r}.{hint}")
    for setting in known[name][:0:-1]:
        with suppress(BadValueError):
            return setting.read(value)
    return known[name][0].read(value)


def _check_has_replay(config: Config) -> None:
    for name in ("late_reward", "compute_reward"):
        if getattr(config.run, name) is not None and not config.agent.needs().replay:
            raise SettingError(f"{name} needs an agent with a replay.")


def _like_policy(candidates: Sequence[Candidate], path: str) -> list[Candidate]:
    """Weights fit only the algorithm and the network that they come from."""
    policy = PolicyFile.read(find_policy_file(path))
    network = {name: policy.settings[name] for name in (*NETWORK_SETTINGS, "frame_stack") if name in policy.settings}
    usual = next((each for each in candidates if each.algorithm == policy.stand_in), None)
    if usual is None:
        raise SettingError(
            f"init_from={path!r} is a policy of {policy.algorithm}, which auto does not try on this environment. "
            "Name that algorithm in place of auto."
        )
    defaults = comparable(find_algorithm(usual.algorithm).Settings().as_dict())
    changed = {name: value for name, value in network.items() if value != defaults[name]}
    return [Candidate(usual.name, usual.algorithm, usual.settings | changed)]
