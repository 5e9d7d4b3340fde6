"""What policy.safetensors holds: all that it takes to go from a raw observation to a valid action."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import CanterError, FormatError
from canter.runs.files import fields_from, load_tree, save_tree
from canter.runs.folder import RunFolder

_KIND = "policy"

FROM_STABLE_BASELINES = (
    "Load it with that library, and give the model itself to canter.evaluate or canter.record. For a policy of "
    "Canter's that starts from it, train with teacher=model."
)


@dataclass(frozen=True, kw_only=True)
class StoredGroup:
    spaces: dict[str, Any]
    weights: dict[str, Array]
    name: str = ""
    agents: tuple[str, ...] = ()
    identity: str = ""
    recorded: dict[str, Array] = field(default_factory=dict)  # Format 1 had observations here. Never written.


@dataclass(frozen=True, kw_only=True)
class PolicyFile:
    """A lone agent's network is in `spaces` and `weights`. With several agents they are empty."""

    algorithm: str  # For people to read.
    stand_in: str  # One of Canter's algorithms that can load it; empty if it takes the user's code.
    settings: dict[str, Any]  # Those that may be shared, in plain form.
    code: dict[str, str]  # The settings that held the user's code, and what each was called.
    withheld: dict[str, list[str]] = field(default_factory=dict)  # Private settings; of a table, the private keys.
    env: str
    env_is_id: bool
    layers: tuple[str, ...] = ()  # The classes of the wrappers that it was trained behind.
    step: int
    spaces: dict[str, Any]
    weights: dict[str, Array]
    team: tuple[StoredGroup, ...] = ()
    recorded: dict[str, Array] = field(default_factory=dict)

    def holding(self, groups: Sequence[StoredGroup], step: int) -> Self:
        if (first := groups[0]).agents:
            return replace(self, step=step, team=tuple(groups))
        return replace(self, step=step, spaces=first.spaces, weights=first.weights)

    @property
    def groups(self) -> tuple[StoredGroup, ...]:
        return self.team or (StoredGroup(spaces=self.spaces, weights=self.weights, recorded=self.recorded),)

    @property
    def setting_names(self) -> set[str]:
        return {*self.settings, *self.code, *self.withheld}

    def settings_over(self, of_run: Mapping[str, Any]) -> dict[str, Any]:
        """The settings in its run's config.toml, overruled by those that this file holds whole, under its checksum."""
        return {**of_run, **_without(self.settings, *self.withheld)}

    def write(self, path: Path) -> None:
        tree = _without(vars(self), "team", "recorded")
        team = [_without(vars(group), "recorded") for group in self.team]
        save_tree(path, tree | ({"team": team} if team else {}), _KIND)

    @classmethod
    def read(cls, path: Path) -> "PolicyFile":
        try:
            values = fields_from(load_tree(path, _KIND), cls)
            team = tuple(StoredGroup(**fields_from(each, StoredGroup)) for each in values.pop("team"))
        except KeyError as absent:
            raise invalid_policy(path, f"it has no {absent.args[0]}") from None
        stored = cls(team=team, **values)
        for group in stored.groups:
            if not all(isinstance(each, np.ndarray) for each in (*group.weights.values(), *group.recorded.values())):
                raise invalid_policy(path, "its weights are not arrays")
        seats = [agent for group in team for agent in group.agents if isinstance(agent, str)]
        if len(set(seats)) < sum(max(1, len(group.agents)) for group in team):
            raise invalid_policy(path, "its agents are not named once each")
        for names in (list(stored.layers), list(stored.code.values()), *stored.withheld.values()):
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise invalid_policy(path, "the names in it are not text")
        try:
            json.dumps(stored.settings)
        except TypeError:
            raise invalid_policy(path, "its settings hold arrays") from None
        return stored


def _without(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def find_policy_file(path: str | Path, best: bool = False) -> Path:
    """The policy file of a run's folder, or the file itself."""
    path = Path(path).expanduser()
    if not path.exists():
        _refuse_stable_baselines(Path(f"{path}.zip"))  # That library adds the suffix itself.
        raise CanterError(f"There is no {path}. Name a run's folder or a policy.safetensors file.")
    _refuse_stable_baselines(path)
    if path.is_file() and not best:
        return path
    if path.is_file() and not path.name.startswith("policy"):
        raise CanterError(
            f"{path} is one policy, so there is no best to choose. Name a run's folder, or leave best out."
        )
    folder = RunFolder(path if path.is_dir() else path.parent)
    if (file := folder.best_policy_path if best else folder.policy_path).is_file():
        return file
    if not folder.config_path.exists():
        _refuse_stable_baselines(*sorted(path.glob("*.zip")))
    if best:
        raise CanterError(f"{folder.path} has no best policy, as its run was never evaluated. Load the final one.")
    raise CanterError(f"{path} has no {file.name}. Name the folder of a run that has saved one.")


def _refuse_stable_baselines(*paths: Path) -> None:
    """Only the archive's list of names is read."""
    for path in filter(Path.is_file, paths):
        with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if {"_stable_baselines3_version", "policy.pth"} & set(archive.namelist()):
                raise FormatError(
                    f"{path} is a Stable-Baselines3 model, which Canter cannot read. {FROM_STABLE_BASELINES}"
                )


def invalid_policy(path: Path, reason: str) -> FormatError:
    return FormatError(f"{path} is not a valid policy file: {reason}. Restore it from a copy or from its run.")
