"""A run's config.toml: its settings, which are a valid settings file, and a table of what else it depends on.

A run that is continued takes from it whatever settings the user does not give.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from canter.core.code import describe
from canter.core.errors import CanterError, FormatError, SettingError
from canter.core.serialization import tag, untag
from canter.core.settings import Setting, plain
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import FORMAT_VERSION, fields_from
from canter.runs.folder import RunFolder
from canter.runs.settings import CHANGEABLE, NAMES_OR_CODE, NOT_STORED, names_code
from canter.runs.settings_file import read_settings_file, write_settings_file

RECORD_TABLE = "canter"
_MAX_SETTING_BYTES = 100_000  # A settings file has a limit of its own.

VALUES_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "clip_obs": True,
    "remember_raw_obs": True,
    "check_hindsight": False,
    "saturation_weight": 0.0,
    "log_std_drop": "none",
    "greedy_allows_for_clipping": False,
    "seed_globals": False,
    "allow_normalizing_wrappers": True,
    "stop_at_return": "none",
    "eval_max_steps": "none",
    "eval_opponent": "self",
    "data": "none",
    "teacher": "none",
    "cost_limit": "none",
    "reward_weights": [],
    "capacity": "none",
    "points_to": "none",
    "mission": False,
    "attention": False,
    "entity_size": "none",
    "entity_rounds": 2,
    "track": "none",
    "log_gradients": False,
    "mixer": "none",
    "entropy_share": 0.5,
    "noise": "gaussian",
    # Without data or a teacher, these have no effect.
    "columns": {},
    "data_share": 0.5,
    "teacher_share": "0.98:0.0@5%",
    "cloning_updates": "none",
    "critic_warmup_share": 0.05,
    "imitation_weight": "0.15:0.0",
    "imitation_noise": 0.2,
    "changed_sensors": [],
}
"""For each setting that was added after a release: the value, as config.toml spells it, that does as that release did.

A stored run or policy that lacks the setting takes this value, whatever the default is.
"""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The table [canter] of config.toml. The names in it are for people to read, and are never imported."""

    algorithm: str
    env: str
    env_is_id: bool
    code: dict[str, str]  # The settings that hold the user's code or objects, and what each was called.
    device: str
    threads: int
    compiled: bool
    spaces: str  # In words, and then a hash.
    first_observation: str  # A hash; empty if seeding does not repeat.
    fingerprints: dict[str, str]  # Hashes of the user's code.
    versions: dict[str, str]
    ranks: int = 1  # The processes that share the run, under torchrun.
    masked: bool = False  # Whether any agent was given action masks.
    float64_keys: tuple[str, ...] = ()  # The leaves whose first observations were too large for float32.
    data: str = ""  # A hash of the logged steps that it learns from.
    changing: dict[str, str]  # Hashes of the globals and the like that the user's code changes as it runs.

    @classmethod
    def from_table(cls, table: Any, path: str | Path) -> "RunRecord":
        version = table.get("format") if isinstance(table, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise FormatError(
                f"{path} has format {version}, and this Canter reads up to {FORMAT_VERSION}. Upgrade Canter to open it."
            )
        with suppress(KeyError):
            record = cls(**fields_from({"changing": {}} | table if isinstance(table, dict) else table, cls))
            if version in range(1, FORMAT_VERSION + 1) and 1 <= record.threads <= 1024:
                return record
        raise FormatError(
            f"{path} has no valid [{RECORD_TABLE}] table, so it is damaged or not a run's. "
            "Restore it from a copy; or, if it is the config.toml of a run that has checkpoints, delete it."
        )

    def as_table(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}


def write_config(path: Path, stored: Mapping[str, Any], record: RunRecord) -> None:
    write_settings_file(path, stored, {RECORD_TABLE: record.as_table()})


def read_config(path: Path) -> tuple[dict[str, Any], RunRecord]:
    return _split_config(read_settings_file(path), path)


def checkpointed_config(folder: Path) -> tuple[dict[str, Any], RunRecord] | None:
    """The copy in the newest whole checkpoint, which no edit or damage can have changed unseen."""
    state = Checkpoints(folder).peek()
    return None if state is None else _split_config(state.get("config", {}), folder)


def stored_config(out: str | Path | None, checked: bool = True) -> tuple[dict[str, Any], RunRecord] | None:
    """The settings and record of the run that a start in `out` would go on with.

    The checkpoint's copy overrules config.toml, which may have been edited. Without `checked` it is read only if it
    has to be, which is much quicker. It is left to the start itself to say what is wrong with a folder.
    """
    if out is None:
        return None
    folder, latest, copy = RunFolder(Path(out).expanduser()), None, None
    with suppress(CanterError, OSError, ValueError):
        if not (folder.has_run or folder.has_episodes):
            return None
        latest = read_config(folder.config_path)
    if checked or latest is None:
        with suppress(CanterError, OSError, ValueError):
            copy = checkpointed_config(folder.checkpoints_path)
    if latest and copy:  # A start may have changed these since the checkpoint.
        copy[0].update({name: value for name, value in latest[0].items() if name in CHANGEABLE})
    found = copy or latest
    return found and (complete_settings(*found), found[1])


def stored_settings(out: str | Path | None, checked: bool = True) -> dict[str, Any]:
    found = stored_config(out, checked)
    return found[0] if found else {}


def usable(stored: Mapping[str, Any], known: Mapping[str, Setting]) -> dict[str, Any]:
    """Those that are settings of this run, and name nothing that would be imported."""
    names = known.keys() - NOT_STORED
    return {name: value for name, value in stored.items() if name in names and not names_code(name, value, known)}


def _split_config(values: dict[str, Any], path: Path) -> tuple[dict[str, Any], RunRecord]:
    return values, RunRecord.from_table(values.pop(RECORD_TABLE, None), path)


class SplitSettings(NamedTuple):
    stored: dict[str, Any]  # The settings that can be stored, in plain form.
    code: dict[str, str]  # For each that holds code, objects or much data: a name for its value.


def split_settings(values: Mapping[str, Any]) -> SplitSettings:
    stored, code = {}, {}
    for name, value in values.items():
        if value is None or type(value) in (bool, int, float):  # Most are, and JSON would give them back the same.
            stored[name] = plain(value)
        elif name in NAMES_OR_CODE and isinstance(value, str) and ":" in value:
            code[name] = value
        elif (text := _as_json(value)) is not None:
            stored[name] = json.loads(text)
        elif isinstance(value, dict):
            code[name] = ", ".join(f"{key}={_name_of(value[key])}" for key in sorted(value))
        else:
            code[name] = ", ".join(map(_name_of, value if isinstance(value, tuple) else [value]))
    return SplitSettings(stored, code)


def restore_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with the entries of each table as the types that they were."""
    return {
        name: {key: untag(item) for key, item in value.items()} if isinstance(value, dict) else value
        for name, value in stored.items()
    }


def complete_settings(stored: Mapping[str, Any], record: RunRecord) -> dict[str, Any]:
    """A run's stored settings, restored, with those that its release did not have yet."""
    added = {name: value for name, value in VALUES_BEFORE_THEY_EXISTED.items() if name not in record.code}
    return restore_settings(added | dict(stored))


def are_equal(old: Any, new: Any) -> bool:
    """As `==`, except that NaN equals itself."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(are_equal(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and type(old) is type(new):
        return len(old) == len(new) and all(map(are_equal, old, new))
    return bool(old == new or (old != old and new != new))


def comparable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they would come back from a file, with a name in place of what cannot be stored."""
    stored, code = split_settings(values)
    return restore_settings(stored) | {name: last_name(reference) for name, reference in code.items()}


def last_name(reference: str) -> str:
    """Without the files and modules, which depend on how a program was started."""
    return ", ".join(each.rpartition(":")[2] for each in reference.split(", "))


def _as_json(value: Any) -> str | None:
    try:
        if isinstance(value, dict):
            text = json.dumps({key: tag(item) for key, item in value.items()})
        else:
            text = json.dumps(plain(value), default=_as_python)
    except (TypeError, ValueError, RecursionError):
        return None
    return text if len(text) <= _MAX_SETTING_BYTES else None


def _name_of(value: Any) -> str:
    return f"{value!r:.200}" if isinstance(value, str | int | float | Path) else describe(value)


def require_code(code: Mapping[str, str], given: Mapping[str, Any], path: str | Path) -> None:
    """Reading a run executes nothing that it names, so the user has to name their code again."""
    if missing := [name for name in code if name not in given]:
        was = " and ".join(f"{name} ({code[name]})" for name in missing)
        raise SettingError(
            f"{path} was made with your own {was}. Canter never runs code that a stored file names, "
            f"so name it again: {how_to_give(missing)}."
        )


def how_to_give(names: Sequence[str]) -> str:
    keywords, flags = (", ".join(form.format(name) for name in names) for form in ("{}=...", "--{}"))
    return f"{keywords} in Python, or {flags.replace('_', '-')} on the command line"


def _as_python(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if getattr(value, "shape", None) == ():  # A NumPy scalar.
        return value.item()
    raise TypeError
