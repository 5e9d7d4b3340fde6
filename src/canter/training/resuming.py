"""Decides whether a command may continue the run that is in its folder, and warns if that may not be exact.

The device, the number of threads and whether to compile all change bits, so a run records them and a resume reuses
them. Stored settings come before defaults, so a better default never changes a run that exists.
"""

import functools
import hashlib
import json
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from canter.accel.cpu.compiler import find_compiler
from canter.accel.devices import gpus, is_there
from canter.accel.engine import EngineChoices
from canter.agents.registry import registered_name
from canter.core.errors import RunError, warn
from canter.core.ranks import launched_ranks, own_device
from canter.core.schedule import Schedule
from canter.envs.teams.groups import describe_groups, float64_keys
from canter.envs.wrappers import lacking_from
from canter.policies.sharing import layers_of
from canter.runs.config import Config
from canter.runs.config_file import (
    RunRecord,
    are_equal,
    checkpointed_config,
    comparable,
    complete_settings,
    last_name,
    read_config,
)
from canter.runs.fingerprint import CodeWatch, code_changes
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.runs.settings import CHANGEABLE, NOT_STORED
from canter.training.examples.logged import LoggedData
from canter.training.sources.source import Source

_COMPILER, _NO_COMPILER = "the C compiler", "none that works"
_SIMULATORS = ("ale_py", "Box2D", "dm_control", "flatland", "minatar", "minigrid", "mpe2", "mujoco", "pettingzoo")


class StoredRun(NamedTuple):
    settings: dict[str, Any]
    record: RunRecord


def versions(config: Config, choices: EngineChoices) -> dict[str, str]:
    found = dict(_library_versions())
    if any(task.family not in (None, "classic", "toy-text") for task in config.tasks):
        simulators = {name: getattr(sys.modules.get(name), "__version__", None) for name in _SIMULATORS}
        found |= {name: str(version) for name, version in simulators.items() if version}
    if choices.device != "cpu":
        return found | {"the GPU": gpus().get_device_name(choices.device)}
    found["the processor"] = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    if choices.compiled:
        found[_COMPILER] = compiler.version if (compiler := find_compiler()) else _NO_COMPILER
    return found


@functools.cache  # Each lookup parses the package's whole description, which is a tenth of a very short run.
def _library_versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("canter", "torch", "numpy", "scipy", "gymnasium")}
    return {"python": platform.python_version(), **packages}


def warn_not_exact(folder: str | Path | None, step: int, why: str, surely: bool = True) -> None:
    """Python shows a text only once, so this one names its run and step. In a study that also tells whose it is."""
    warn(f"The resume {'is not' if surely else 'may not be'} exact{why}. This is for {folder}, at step {step:,}.")


def stays_on_device(record: RunRecord, wanted: str) -> bool:
    """With "auto", a run keeps its device for as long as the machine has it."""
    return is_there(record.device) if wanted == "auto" else own_device(wanted) == record.device


def warn_of_differences(folder: RunFolder, before: RunRecord, now: RunRecord, config: Config, step: int) -> None:
    if before.device != now.device:
        warn_not_exact(folder.path, step, f", since the run was on {before.device} and is now on {now.device}")
        return
    for doubt in doubts(before, now, config.run.asynchronous):
        warn_not_exact(folder.path, step, f", since {doubt}", surely=False)


def doubts(before: RunRecord, now: RunRecord, asynchronous: bool = False) -> Iterator[str]:
    """The reasons why the run may not go on as it would have without a break."""
    known = {_COMPILER: "a working one"} if now.versions.get(_COMPILER) == _NO_COMPILER else {}
    known |= before.versions  # The first format did not record the compiler.
    changed = [name for name in known if name in now.versions and now.versions[name] != known[name]]
    if changed:
        yield ", and ".join(f"{name} was {known[name]} and is now {now.versions[name]}" for name in changed)
    if asynchronous and now.threads > 1:
        yield f"an asynchronous run repeats only with threads=1, and this has {now.threads}"
    saved = before.fingerprints | before.changing  # What had not changed by the checkpoint was as at the start.
    if lost := [name for name, value in now.changing.items() if saved.get(name, value) != value]:
        yield (
            f"your code changes {', '.join(lost)} as it runs, and the checkpoint does not hold that. "
            "Keep such state in an attribute of the agent, or in a callback's `state`"
        )


_RESTART = "To start again and move the old run aside, add restart=True (--restart); or choose another `out`."
_COPIES_BEFORE_BLAMING_DATA = 5


def make_record(
    config: Config, source: Source, choices: EngineChoices, code: CodeWatch, data: LoggedData | None
) -> RunRecord:
    return RunRecord(
        algorithm=config.algorithm,
        env=config.env_name,
        env_is_id=config.env_is_id,
        code=config.split().code,
        device=choices.device,
        threads=choices.threads,
        compiled=choices.compiled,
        spaces=_describe_spaces(source),
        first_observation=source.fingerprint or "",
        data=data.fingerprint if data else "",
        fingerprints=code.fingerprints,
        changing=code.changing(),
        ranks=launched_ranks(),
        versions=versions(config, choices),
        masked=any(group.codec.masked for group in source.groups),
        float64_keys=float64_keys(source.groups),
    )


def stored_run(folder: RunFolder) -> StoredRun:
    """The run's settings and record, from a file with a checksum wherever one has them."""
    if folder.config_path.exists():
        values, record = read_config(folder.config_path)  # A newer format is refused here.
    copy = checkpointed_config(folder.checkpoints_path)
    return StoredRun(*copy) if copy else StoredRun(PolicyFile.read(folder.policy_path).settings_over(values), record)


def check_same_settings(folder: RunFolder, stored: Mapping[str, Any], record: RunRecord, config: Config) -> None:
    own_class = registered_name(config.agent_class) is None
    if last_name(record.algorithm) != last_name(config.algorithm) or own_class != (":" in record.algorithm):
        refuse(folder, [f"the algorithm was {record.algorithm}, and is now {config.algorithm}"])
    # The same class may be named in several ways, so only ids are compared by name.
    has_id = record.env_is_id or config.env_is_id or ":" not in record.env + config.env_name  # Instances have ids too.
    if record.env != config.env_name and has_id:
        refuse(folder, [f"the environment was {record.env}, and is now {config.env_name}"])
    if record.ranks != launched_ranks():
        how = f"under torchrun with {record.ranks} processes" if record.ranks > 1 else "without torchrun"
        refuse(folder, [f"it was trained {how}, and can only be continued that way"])
    before = complete_settings(stored, record) | {name: last_name(each) for name, each in record.code.items()}
    # One that the run lacks is new in the user's class, which the check of code sees.
    compared = before.keys() - {*CHANGEABLE, *NOT_STORED, *config.inapplicable()}
    if config.run.data is not None and before.get("data") != "none":  # They may have moved. What they hold is compared.
        compared -= {"data"}
    now = comparable(config.values())
    if changed := [name for name in now if name in compared and not are_equal(before[name], now[name])]:
        forgotten = " and ".join(name for name in changed if name in record.code and name not in config.given)
        remedy = f"Your own {forgotten} cannot be stored, so give the same again. " if forgotten else ""
        refuse(folder, [f"{name} was {before[name]}, and is now {now[name]}" for name in changed], remedy)


def check_same_code(folder: RunFolder, record: RunRecord, config: Config, fingerprints: dict[str, str]) -> None:
    if not config.run.allow_code_change and (changes := code_changes(record.fingerprints, fingerprints)):
        refuse(folder, changes, "If the edit is harmless, add allow_code_change=True (--allow-code-change). ")


def check_same_spaces(folder: RunFolder, record: RunRecord, source: Source) -> None:
    if record.spaces.rpartition("#")[2] != _describe_spaces(source).rpartition("#")[2]:
        refuse(folder, [f"the spaces were {record.spaces}", f"they are now {_describe_spaces(source)}"])


def check_same_data(
    folder: RunFolder, record: RunRecord, source: Source, fresh_fingerprint: Callable[[], str | None]
) -> None:
    """An environment that draws from an unseeded generator starts differently too, but then so do its copies."""
    differs = record.first_observation and source.fingerprint not in (None, record.first_observation)
    if differs and all(fresh_fingerprint() == source.fingerprint for _ in range(_COPIES_BEFORE_BLAMING_DATA)):
        refuse(folder, ["the environment's first seeded observation differs, so the data behind it has changed"])


def check_same_logs(folder: RunFolder, record: RunRecord, data: LoggedData | None) -> None:
    """Of the setting `data`. `check_same_data` is of whatever lies behind an environment."""
    if record.data != (data.fingerprint if data else ""):
        remedy = (
            "Give the data that it began with; or, to go on with others, start a new run with this one as init_from. "
        )
        refuse(folder, ["its data have changed"], remedy)


def warn_of_new_budget(stored: Mapping[str, Any], budget: int, schedules: Mapping[str, Schedule], step: int) -> None:
    old_budget = stored.get("steps")
    if isinstance(old_budget, int) and old_budget != budget:
        jumps = [
            f"{name} goes from {each.at(step, old_budget):.3g} to {each.at(step, budget):.3g}"
            for name, each in schedules.items()
            if each.at(step, old_budget) != each.at(step, budget)
        ]
        if jumps:
            warn(
                f"The budget changes from {old_budget:,} to {budget:,} steps. Schedules over the run are stretched "
                f"to the new length, so at step {step:,} {' and '.join(jumps)}."
            )


def warn_of_dropped_wrappers(config: Config, init_from: str) -> None:
    """A Learner's wrappers are in the user's loop, and those that only workers made may be unknown."""
    present = layers_of(config)
    is_known = bool(config.tasks) and (bool(present) or not (config.run.wrappers or config.run.fixed_env_workers))
    if is_known and (lacking := lacking_from(present, PolicyFile.read(find_policy_file(init_from)).layers)):
        warn(
            f"The policy in init_from was trained behind {', '.join(lacking)}, which this run lacks, so it may start "
            "out worse than it was. Unless that is meant, give the same `wrappers` again."
        )


def refuse(folder: RunFolder, differences: list[str], remedy: str = "") -> None:
    listed = "".join(f"\n  - {difference}" for difference in differences[:12])
    raise RunError(f"{folder.path} holds a different run:{listed}\n{remedy}{_RESTART}")


def _describe_spaces(source: Source) -> str:
    described = [group.codec.to_json() | ({"agents": group.agents} if group.agents else {}) for group in source.groups]
    digest = hashlib.sha256("".join(json.dumps(each, sort_keys=True) for each in described).encode()).hexdigest()
    return f"{describe_groups(source.groups)} #{digest[:16]}"
