"""The settings that a study and a tuning have beyond those of their runs, and the files that hold them."""

import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from canter.core.console import say
from canter.core.errors import SettingError
from canter.core.settings import Count, CountOrZero, Settings, Within
from canter.runs.files import replacing
from canter.runs.settings_file import error_at, line_of, read_settings_file, write_settings_file

if TYPE_CHECKING:
    from canter.studies.compare import Launch

Jobs = Annotated[int, Within(1, 1024)]

FIRST_TRIAL_SEED = 1_000  # The seeds below it stay fresh, for the comparison and for the user's own studies.
FreshSeeds = Annotated[int, Within(3, FIRST_TRIAL_SEED)]  # With fewer, no test could name a winner.
SCORING = ("best", "score_episodes", "score_seed", "score_sampled")


class VerdictSettings(Settings):
    """What the verdicts are about. They change no run."""

    against: str | tuple[str, ...] | None = None  # Test the other methods against this one or these, and no other pair.
    score: str | None = None  # Judge by return, area, a logged COLUMN or area:COLUMN. A leading - prefers low values.


class StudySettings(VerdictSettings):
    out: str | None = None  # The study's folder; what is there is continued.
    jobs: Jobs | None = None  # Runs at once. None: all that the cores or the GPUs hold.
    vectorize: bool = False  # Train runs that differ only in seed or schedules side by side, in one process.
    scheduler: Any | None = None  # The address of a Dask scheduler to run on.
    index: CountOrZero | None = None  # Only the run with this number, for job arrays.
    dry_run: bool = False  # Check the runs and list them with their numbers, but start none.
    progress: bool = True  # Show the study's progress.


class MethodSettings(Settings):
    """These may differ between methods and between environments."""

    seeds: Annotated[int | tuple[int, ...], Within(0)] = 5  # How many seeds, from 0; or a list of them.
    best: bool = False  # Score each run's best-evaluated policy, in place of its final one.
    score_episodes: Count = 100  # Episodes on which each run is scored.
    score_seed: CountOrZero = 0  # Chooses those episodes, which are the same for all runs.
    score_sampled: bool = False  # In those episodes a trained policy draws its actions, as in training.
    restart: bool = False  # Move the earlier runs aside, and start again.

    def __post_init__(self) -> None:
        if not self.seeds or (isinstance(self.seeds, tuple) and len(set(self.seeds)) < len(self.seeds)):
            raise SettingError(f"seeds={self.seeds!r:.80} is not valid: it must give at least one seed, and each once.")


class TuningSettings(Settings):
    out: str | None = None  # The tuning's folder; what is there is continued. None: a new one under runs/.
    trials: Count = 30  # Choices of settings to try, in all. A larger number later adds to them.
    seeds: Count = 3  # Runs in each trial, whose mean is its score.
    fresh_seeds: FreshSeeds = 10  # Runs each of the winner and the default, which decide the verdict.
    prune: bool = True  # Stop a trial that is behind after one third or two thirds of its steps.
    best: bool = False  # Score each run's best-evaluated policy, in place of its latest one.
    score_episodes: Count = 100  # Episodes on which each run is scored.
    score_seed: CountOrZero = 0  # Chooses those episodes. The trials play others than the comparison.
    score_sampled: bool = False  # In those episodes the policy draws its actions, as in training.
    seed: CountOrZero = 0  # Of the search's own draws.
    jobs: Jobs | None = None  # Runs at once. None: as many as the cores, the GPUs or the cluster hold.
    vectorize: bool = False  # Train a trial's seeds in one process, which compiles once. It changes no run's result.
    scheduler: Any | None = None  # The address of a Dask scheduler to run on.
    restart: bool = False  # Move the earlier tuning aside, and start again.
    progress: bool = True  # Show the space, and each trial as it ends.

    def only(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def say(self, text: str) -> None:
        if self.progress:
            say(text)


_Synonyms = Mapping[str, tuple[str, ...]]  # For each key, the other words that may stand for it.


def launch_from_file(path: str | Path, overrides: Mapping[str, Any]) -> "Launch":
    """The study that the file describes, checked and ready to run."""
    values = read_study_file(path)

    from canter.studies.compare import Launch  # An unreadable file is reported without waiting for PyTorch.

    with locating_errors(path, values, overrides):
        return Launch(values.pop("algorithms"), values.pop("envs", None), values, overrides)


def read_study_file(path: str | Path) -> dict[str, Any]:
    return _read(path, {"algorithms": ("algorithm", "methods")}, {"envs": ("env", "environments", "environment")})


def read_tuning_file(path: str | Path) -> dict[str, Any]:
    return _read(path, {"algorithm": ()}, {"env": ("environment",), "space": ("search_space",)})


def write_winning_settings(path: Path, values: Mapping[str, Any], notes: Iterable[str], code: Collection[str]) -> None:
    """A file for `--config`, with `notes` as comments. `code` names the settings whose values a file cannot hold."""
    reminder = [f"Pass your own {' and '.join(code)} again, beside this file."] if code else []
    comments = "".join(f"# {line}\n" for note in (*notes, *reminder) for line in textwrap.wrap(note, 100))
    with replacing(path) as temporary:
        write_settings_file(temporary, values, {})
        temporary.write_bytes(f"{comments}\n".encode() + temporary.read_bytes())


@contextmanager
def locating_errors(path: str | Path, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[None]:
    """Adds the file to a wrong setting's message, and the line if only that line can have set it."""
    keys = _set_only_at_top_level(values, overrides)
    try:
        yield
    except SettingError as error:
        quoted = re.search(r"\b(\w+)=|no setting '(\w+)'", str(error))
        key = quoted and (quoted[1] or quoted[2])
        line = line_of(path, key) if key and key in keys else None
        raise error_at(path, line, str(error)) from None


def _read(path: str | Path, required: _Synonyms, optional: _Synonyms) -> dict[str, Any]:
    """`out` defaults to a folder named after the file, so that the same command again continues."""
    values = read_settings_file(path)
    for key, synonyms in {**required, **optional}.items():
        found = [name for name in (key, *synonyms) if name in values]
        if len(found) > 1:
            raise SettingError(f"{path} has both {found[0]} and {found[1]}, which are one key. Keep one of them.")
        if found:
            values[key] = values.pop(found[0])
        elif key in required:
            raise SettingError(f"{path} has no `{key}`. Add that key, above the first [table].")
    return {"out": str(Path("runs", Path(path).stem))} | values


def _set_only_at_top_level(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    elsewhere, tables = set(overrides), [value for value in values.values() if isinstance(value, dict)]
    for table in tables:
        elsewhere.update(name.replace("-", "_") for name in table)
        tables.extend(value for value in table.values() if isinstance(value, dict))
    return values.keys() - elsewhere
