"""The folder of a study or a tuning, and what a study keeps beside each of its runs.

    STUDY/ENVIRONMENT/METHOD/[GRID VALUES/]
        seed-0/              an ordinary run's folder; a baseline, or a run that has not started, has none
        seed-0.member.json   which run of the study this is; written before it starts
        seed-0.score.json    its score; written last, and removed when the run is extended
        seed-0.failure.txt   why its last attempt failed; removed when the next one starts
    STUDY/canter-question.json   what its verdicts are about, if it was given `against` or `score`

No file lists a study's runs, so any number of processes may add to one folder at once. The functions on a run's
records take the path of its folder, whether or not that exists.
"""

import dataclasses
import hashlib
import json
import re
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from canter.core.errors import CanterError, FormatError, RunError
from canter.runs.files import DamagedFileError, write_atomically, write_error
from canter.runs.folder import RunFolder, make_numbered, place_aside

FORMAT_VERSION = 1
MAX_BYTES = 50_000_000  # Over a million episodes.

_MEMBER, _SCORE, _FAILURE = ".member.json", ".score.json", ".failure.txt"
_QUESTION = "canter-question.json"
_OF_COSTS = ("totals", "limits", "sampled_costs")  # Left out where there are none.
_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9-]{0,39}")  # Windows reserves those.


@dataclass(frozen=True)
class Member:
    """Which run of a study this is."""

    method: str  # As the user named it. Like `env`, it may hold any text.
    env: str
    grid: dict[str, Any]  # This run's value of each setting that the study varies for its method.
    seed: int
    steps: int  # The budget that was last asked for; 0 for a baseline.
    baseline: bool = False  # A fixed policy: it is scored once for each seed, and never trained.
    position: int = 0  # Of its method in the study's list.

    @property
    def place(self) -> Path:
        """Its folder within the study's, which does not depend on what else the study holds."""
        grid = [_folder_name(json.dumps(self.grid, sort_keys=True))] if self.grid else []
        return Path(_folder_name(self.env), _folder_name(self.method), *grid, f"seed-{self.seed}")

    @property
    def title(self) -> str:
        return f"{cell_title(self.method, self.grid, self.env)}, seed {self.seed}"


ESTIMATED = "estimated"  # The `policy` of a score that is one estimate from logged data, and no episodes.


@dataclass(frozen=True)
class Score:
    returns: list[float]  # Of each episode. Runs with the same `episode_seed` played the same episodes.
    step: int  # The steps that the run had taken when it was scored; 0 for a baseline.
    policy: str = "final"  # Or "best": the one that did best in the evaluations. Either may follow "sampling".
    episode_seed: int = 0
    success_rate: float | None = None
    capped: int = 0  # Episodes that were stopped before they had ended.
    fingerprint: str = ""  # Of a baseline and its environment, which have no run's folder to record them.
    totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # As an `Evaluation` has them.
    limits: dict[str, float] = dataclasses.field(default_factory=dict)
    sampled_costs: dict[str, float] = dataclasses.field(default_factory=dict)  # Their means, with actions drawn.

    @property
    def costs(self) -> dict[str, float]:
        """The mean of each total."""
        return {name: sum(each) / len(each) for name, each in self.totals.items()}

    @property
    def mean(self) -> float:
        return sum(self.returns) / len(self.returns)


@dataclass(frozen=True)
class StudyQuestion:
    """What a study's verdicts are about."""

    against: list[str] = dataclasses.field(default_factory=list)  # Empty for all pairs.
    score: str = "return"


def read_question(study: Path) -> StudyQuestion:
    question = _read(path := study / _QUESTION, StudyQuestion) or StudyQuestion()
    if not all(isinstance(name, str) for name in question.against):
        raise DamagedFileError(f"{path} is damaged: its `against` is not a list of names.")
    return question


def write_question(study: Path, question: StudyQuestion) -> None:
    if question == StudyQuestion():
        (study / _QUESTION).unlink(missing_ok=True)
    else:
        _write(study / _QUESTION, _as_json(question))


def cell_title(method: str, grid: Mapping[str, Any], env: str) -> str:
    return f"{method}{f' ({show_grid(grid):.200})' if grid else ''} on {env}"


def show_grid(grid: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in grid.items())


def members_among(files: Iterable[Path]) -> list[Path]:
    """The run folders whose member's record is one of these files."""
    return [file.with_name(file.name.removesuffix(_MEMBER)) for file in files if file.match(f"?*{_MEMBER}")]


def read_member(run: Path) -> Member | None:
    """None for a run that is no study's. A damaged record is a `FormatError`."""
    return _read(_beside(run, _MEMBER), Member)


def tracked_as(run: Path, study: Path | None = None) -> tuple[str, str] | None:
    """A name for the run's record in a tracker, and a group for it and its other seeds.

    `study` is the folder that names the group, if the run does not lie at its member's place in it.
    """
    if (member := read_member(run)) is None:
        return None
    group = "/".join((study or run.parents[len(member.place.parts) - 1]).parts[-2:])
    return member.title, f"{group}: {cell_title(member.method, member.grid, member.env)}"


def read_score(run: Path) -> Score | None:
    """None until the run has finished. A damaged record is a `FormatError`."""
    if (score := _read(path := _beside(run, _SCORE), Score)) is None:
        return None
    if not _are_numbers(score.returns):
        raise DamagedFileError(f"{path} is damaged: its returns are not a list of numbers.")
    single = ([each] for each in (*score.limits.values(), *score.sampled_costs.values()))
    if not all(map(_are_numbers, [*score.totals.values(), *single])):
        raise DamagedFileError(f"{path} is damaged: its costs are not numbers.")
    return score


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(each, int | float) for each in values)


def read_failure(run: Path) -> str | None:
    """The cause, and after an empty line the traceback if there is one. None unless the last attempt failed."""
    data = _read_bytes(_beside(run, _FAILURE))
    return None if data is None else data.decode(errors="replace")


def write_member(run: Path, member: Member) -> None:
    _write(_beside(run, _MEMBER), _as_json(member))


def write_score(run: Path, score: Score) -> None:
    _write(_beside(run, _SCORE), _as_json(score))


def write_failure(run: Path, text: str) -> None:
    _write(_beside(run, _FAILURE), text)


def record_failure(run: Path, error: BaseException) -> str:
    """Returns a message: the cause, and where the traceback is if the error is not one of Canter's own."""
    if isinstance(error, CanterError):
        write_failure(run, str(error))
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    write_failure(run, f"{cause}\n\n{''.join(traceback.format_exception(error))}")
    return f"{cause}\nThe traceback is in {_beside(run, _FAILURE)}."


def clear_outcome(run: Path) -> None:
    for suffix in (_SCORE, _FAILURE):
        _beside(run, suffix).unlink(missing_ok=True)


def _folder_name(text: str) -> str:
    """Safe on every file system, and different for different texts, even where case is ignored."""
    if _PLAIN_NAME.fullmatch(text):
        return text
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:40]
    return f"{readable}_{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:10]}"


def _beside(run: Path, suffix: str) -> Path:
    return run.parent / f"{run.name}{suffix}"


def _as_json(record: Member | Score | StudyQuestion) -> str:
    values = {name: value for name, value in dataclasses.asdict(record).items() if value or name not in _OF_COSTS}
    return json.dumps({"format": FORMAT_VERSION, **values}) + "\n"


def _write(path: Path, text: str) -> None:
    make_folder(path.parent)
    write_atomically(path, text.encode(errors="backslashreplace"))


_Record = TypeVar("_Record", Member, Score, StudyQuestion)
_JSON_TYPES: dict[str, Any] = {"grid": dict, "returns": list, "against": list, "success_rate": int | float | None}
_JSON_TYPES |= dict.fromkeys(_OF_COSTS, dict)


def _read(path: Path, kind: type[_Record]) -> _Record | None:
    if (data := _read_bytes(path)) is None:
        return None
    try:
        values = json.loads(data)
        if (version := values.pop("format")) > FORMAT_VERSION:
            raise FormatError(f"{path} has the newer format {version}. Upgrade Canter.")
        record = kind(**values)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged or is not Canter's.") from error
    for field in dataclasses.fields(kind):
        if not isinstance(getattr(record, field.name), _JSON_TYPES.get(field.name, field.type)):
            raise DamagedFileError(f"{path} is damaged: its {field.name} has the wrong type.")
    return record


def _read_bytes(path: Path) -> bytes | None:
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_BYTES:
            raise DamagedFileError(f"{path} is too large to be a study's record.")
        return path.read_bytes()
    except FileNotFoundError:  # Its run has just started again.
        return None
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def make_default_out(kind: str) -> Path:
    """A new `runs/KIND-N`."""
    make_folder(parent := Path("runs"))
    try:
        return make_numbered(parent, kind)
    except OSError as error:
        raise write_error(parent, error) from error


def check_out(out: Path, kind: str) -> None:
    if out.is_file() or RunFolder(out).has_run:
        raise RunError(f"{out} is a file or a single run's folder. Choose another `out` for the {kind}.")


def move_aside(out: Path, parts: Iterable[Path]) -> Path:
    """Moves these paths within `out` to the same places in a new `OUT.old-N`, and returns that."""
    aside = place_aside(out)
    try:
        for part in parts:
            target = aside / part.relative_to(out)
            target.parent.mkdir(parents=True, exist_ok=True)
            part.rename(target)
    except OSError as error:
        raise write_error(aside, error) from error
    return aside
