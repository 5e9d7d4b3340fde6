"""What a tuning tunes, as its journal records it: the fixed settings, the space and hashes of the user's code.

A tuning that is continued must have the same definition, and takes from it whatever is not given again.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from canter.core.errors import FormatError, RunError
from canter.core.settings import settings_of
from canter.runs.config import Config
from canter.runs.config_file import VALUES_BEFORE_THEY_EXISTED, restore_settings, stored_settings
from canter.runs.fingerprint import CodeWatch, code_changes
from canter.runs.settings import BUDGET, CHANGEABLE
from canter.studies.folder import Member
from canter.studies.job import Job
from canter.studies.planning.outline import short_name
from canter.studies.settings import SCORING, TuningSettings
from canter.studies.tuning.journal import TrialJournal, TuningFolder, quiet_optuna
from canter.studies.tuning.search_space import SearchSpace

Definition = dict[str, Any]  # All that has to stay the same, and what a tuning goes on with if nothing is given.

_WITHOUT_EFFECT_ON_SCORES = CHANGEABLE - {*BUDGET, "eval_every_steps"}
_OF_THE_SEARCH = ("trials", "fresh_seeds", "prune", "seed")  # These may change.


def define(config: Config, job: Job, member: Member, space: SearchSpace, settings: TuningSettings) -> Definition:
    stored, code = config.split()
    values = stored | {name: short_name(reference) for name, reference in code.items()}
    free = {*_WITHOUT_EFFECT_ON_SCORES, *space.dimensions}
    fixed = {"the algorithm": member.method, "the environment": member.env}
    fixed |= {name: value for name, value in values.items() if name not in {*free, "seed"}}
    return {
        "settings": fixed | settings.only("seeds", *SCORING),
        "space": {name: str(dimension) for name, dimension in space.dimensions.items()},
        "code": CodeWatch(config, job.callbacks).fingerprints,
        "defaults": {name: value for name, value in stored.items() if name in free},
        "search": settings.only(*_OF_THE_SEARCH),
    }


def earlier_definition(folder: TuningFolder) -> Definition | None:
    """The definition of the tuning that would be continued. It reads a copy, since opening a journal repairs it."""
    with suppress(OSError, FormatError), tempfile.TemporaryDirectory() as scratch, quiet_optuna():
        copy = Path(shutil.copyfile(folder.journal_path, Path(scratch, "journal")))
        journal = TrialJournal(copy, filelock.FileLock(Path(scratch, "lock")))
        return journal.definition if journal.trials() and not journal.has_only_failed else None
    return None


def own_settings(earlier: Definition) -> dict[str, Any]:
    """Its values of `TuningSettings`."""
    return {name: earlier["settings"][name] for name in ("seeds", *SCORING)} | dict(earlier.get("search", {}))


def run_settings(earlier: Definition, folder: TuningFolder) -> dict[str, Any]:
    """The settings of the tuning's default run."""
    if (defaults := earlier.get("defaults")) is None:  # The first format left them to the runs.
        trial = next(filter(None, map(stored_settings, sorted(folder.runs_path.glob("*/seed-*/")))), {})
        defaults = {name: value for name, value in trial.items() if name in CHANGEABLE}
        shapes = {name: words.partition(", shaped like ")[2] for name, words in earlier["space"].items()}
        defaults |= {name: shape for name, shape in shapes.items() if shape}
    values = restore_settings(VALUES_BEFORE_THEY_EXISTED | defaults | earlier["settings"])
    return {name: value for name, value in values.items() if name not in settings_of(TuningSettings)}


def check_same_tuning(folder: TuningFolder, before: Mapping[str, Any], now: Definition, allow_edits: bool) -> None:
    """Scores of different tunings cannot be ranked together."""
    fixed = VALUES_BEFORE_THEY_EXISTED | before["settings"]
    differences = [
        f"{name} was {fixed[name]}, and is now {value}"
        for name, value in now["settings"].items()
        if json.dumps(fixed.get(name, value), sort_keys=True) != json.dumps(value, sort_keys=True)
    ]
    for name in sorted({*before["space"], *now["space"]}):
        old, new = (each["space"].get(name, "nothing") for each in (before, now))
        if old != new:
            differences.append(f"for {name} the space had {old}, and now has {new}")
    edits = [] if allow_edits else code_changes(before["code"], now["code"])
    if differences or edits:
        listed = "".join(f"\n  - {difference}" for difference in (differences + edits)[:12])
        remedy = "If the edit is harmless, add allow_code_change=True (--allow-code-change). " * (not differences)
        raise RunError(
            f"{folder.path} holds a different tuning:{listed}\n{remedy}"
            "To start again and move the old one aside, add restart=True (--restart); or choose another `out`."
        )
