"""What a tuning stores: its folder, and the journal in which Optuna chooses, prunes and keeps the trials.

    journal.jsonl        Optuna's journal: the definition of what is tuned, and every trial
    trials/N/seed-K/     the runs of trial N
    comparison/          a study of the winner and the default, on fresh seeds
    trials.csv           the trials, as a table
    best.toml            the winner, as a settings file

One process claims the folder, and only that one writes the journal.
"""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import filelock

from canter.analysis.formatting import show_number
from canter.core.errors import FormatError, RunError, missing_extra
from canter.core.seeds import derive_seed
from canter.runs.files import write_error
from canter.studies.folder import check_out, move_aside
from canter.studies.tuning.search_space import Choices, Point, Range, SearchSpace

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from optuna.trial import FrozenTrial, TrialState
except ModuleNotFoundError as error:
    raise missing_extra("tune", "Tuning") from error

FORMAT_VERSION = 1
_NAME = "canter"  # Of Optuna's study, and of the attribute that says what it tunes.
_OVER_LIMIT = "over_limit/"  # With a step: the attribute of a trial that holds its true score and its excess there.
_BELOW_ANY_RETURN = 1e100
_RANDOM_TRIALS = 10  # Before the sampler goes by results.
_UNPRUNED_TRIALS = 5  # So many must have finished before a median means anything.

Status = Literal["running", "finished", "pruned", "failed"]
_STATUSES: dict[TrialState, Status] = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


class TuningFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path, self.runs_path = path / "journal.jsonl", path / "trials"
        self.comparison_path = path / "comparison"
        self.table_path, self.best_path = path / "trials.csv", path / "best.toml"
        self.lock = filelock.FileLock(path.absolute() / ".canter-tuning-lock", blocking=False)

    @property
    def _contents(self) -> list[Path]:
        """The journal is last, so that a folder is still known for a tuning's if moving it aside is cut short."""
        named = (self.best_path, self.table_path, self.comparison_path, self.runs_path, self.journal_path)
        return list(filter(os.path.lexists, named))

    def run_path(self, trial: int, seed: int) -> Path:
        return self.runs_path.absolute() / str(trial) / f"seed-{seed}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        check_out(self.path, "tuning")
        if self._contents and not self.journal_path.exists():
            raise RunError(
                f"{self.path} holds {self._contents[0].name}, but no tuning's journal. Choose another `out`."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            raise RunError(
                f"{self.path} is in use by another tuning. Wait for that one, or choose another `out`. "
                "To run more trials at once, use `jobs` or `scheduler`."
            ) from None
        except OSError as error:
            raise write_error(self.path, error) from error
        try:
            yield
        finally:
            self.lock.release()

    def move_aside(self) -> Path | None:
        return move_aside(self.path, contents) if (contents := self._contents) else None


@dataclass(frozen=True)
class Trial:
    number: int
    point: Point
    status: Status
    scores: dict[int, float]  # The mean over its seeds, at each step where it was scored.
    problem: str
    excess: float = 0.0  # How far its costs are over their limits, at the latest of those steps.

    @property
    def name(self) -> str:
        return f"trial {self.number}"

    @property
    def step(self) -> int:
        return max(self.scores, default=0)

    @property
    def score(self) -> float:
        return self.scores.get(self.step, math.nan)

    @property
    def rank_key(self) -> tuple[float, float, float, int]:
        """Limits come first, and then the score. A tie, as between trials that solve a task, goes to the quicker."""
        return -self.excess, self.score, sum(self.scores.values()) / len(self.scores), -self.number

    def __str__(self) -> str:
        if self.status == "failed":
            return f"{self.name} failed: {self.problem}"
        over, pruned = f", {self.excess:.0%} over its limits", f", pruned at step {self.step:,}"
        return f"{self.name}: {show_number(self.score)}{over * bool(self.excess)}{pruned * (self.status == 'pruned')}"


def _objective(score: float, excess: float) -> float:
    """What Optuna ranks. A trial over a limit is below every one within, whatever its return."""
    return -_BELOW_ANY_RETURN * (1 + excess) if excess else score


class TrialJournal:
    def __init__(self, path: Path, lock: Any) -> None:
        """`lock` is already held, and is dropped if the process dies. Optuna's own would outlast a kill."""
        self._path = path
        try:
            with self._writing():
                _drop_partial_line(path)
                self._storage = JournalStorage(JournalFileBackend(str(path), lock))
                self._study = self._open()
            self.definition: dict[str, Any] | None = self._study.user_attrs.get(_NAME)
            if self.definition is not None and (version := self.definition["format"]) > FORMAT_VERSION:
                raise FormatError(f"{path} has the newer format {version}. Upgrade Canter.")
        except (ValueError, LookupError, TypeError, AssertionError, RecursionError) as error:
            raise FormatError(
                f"{path} is damaged or is not Canter's. Restore it from a copy, or start again with restart=True "
                "(--restart)."
            ) from error

    def _open(self) -> optuna.Study:
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS)
        if optuna.get_all_study_names(self._storage):
            return optuna.load_study(study_name=_NAME, storage=self._storage, pruner=pruner)
        return optuna.create_study(study_name=_NAME, storage=self._storage, direction="maximize", pruner=pruner)

    def define(self, definition: Mapping[str, Any]) -> None:
        self.definition = json.loads(json.dumps({"format": FORMAT_VERSION, **definition}))
        with self._writing():
            self._study.set_user_attr(_NAME, self.definition)

    def trials(self) -> list[Trial]:
        return [_as_trial(each) for each in self._study.get_trials(deepcopy=False) if each.state in _STATUSES]

    @property
    def has_only_failed(self) -> bool:
        return {trial.status for trial in self.trials() if trial.scores or trial.problem} == {"failed"}

    def ask(self, space: SearchSpace, seed: int) -> Trial:
        """A new trial, unlike any other, which depends only on the seed and on what the journal holds.

        Its sampler is seeded from its number, so that an interruption changes no draw.
        It is drawn from a copy of the study, so that the journal gets it whole, in one line.
        """
        known = self._study.get_trials(deepcopy=False)
        distributions = {name: _distribution(each) for name, each in space.dimensions.items()}
        seed = derive_seed(seed, "trial", len(known))
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
        copy = optuna.create_study(direction="maximize", sampler=sampler)
        copy.add_trials(_as_pruned(each) if each.state == TrialState.FAIL else each for each in known)
        point, tried = copy.ask(distributions).params, [each.params for each in known]
        copy.sampler = optuna.samplers.RandomSampler(seed)
        while point in tried:
            point = copy.ask(distributions).params
        with self._writing():
            self._study.add_trial(
                optuna.create_trial(state=TrialState.RUNNING, params=point, distributions=distributions)
            )
        return self._read(len(known))

    def report(self, trial: Trial, step: int, score: float, excess: float = 0.0) -> Trial:
        with self._writing():
            if excess:
                self._live(trial).set_user_attr(f"{_OVER_LIMIT}{step}", [score, excess])
            self._live(trial).report(_objective(score, excess), step)
        return self._read(trial.number)

    def is_behind(self, trial: Trial) -> bool:
        """Whether its best score so far is below the median that the finished trials had at its latest step."""
        return self._live(trial).should_prune()

    def end(self, trial: Trial, status: Status, problem: str = "") -> Trial:
        state = next(state for state, each in _STATUSES.items() if each == status)
        with self._writing():
            if problem:
                self._live(trial).set_user_attr("problem", problem)
            self._study.tell(
                trial.number, _objective(trial.score, trial.excess) if status == "finished" else None, state
            )
        return self._read(trial.number)

    def _id_of(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(
            self._storage.get_study_id_from_name(_NAME), number
        )

    def _live(self, trial: Trial) -> optuna.Trial:
        return optuna.Trial(self._study, self._id_of(trial.number))

    def _read(self, number: int) -> Trial:
        return _as_trial(self._storage.get_trial(self._id_of(number)))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(self._path, error) from error


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _as_trial(frozen: FrozenTrial) -> Trial:
    problem = frozen.user_attrs.get("problem", "")
    stages = {
        step: frozen.user_attrs.get(f"{_OVER_LIMIT}{step}", (x, 0.0)) for step, x in frozen.intermediate_values.items()
    }
    scores, excess = {step: score for step, (score, _) in stages.items()}, stages[max(stages)][1] if stages else 0.0
    return Trial(frozen.number, frozen.params, _STATUSES[frozen.state], scores, problem, excess)


def _as_pruned(failed: FrozenTrial) -> FrozenTrial:
    """The sampler ignores failed trials, and would draw their settings again. A pruned one with no score ranks last."""
    return optuna.create_trial(state=TrialState.PRUNED, params=failed.params, distributions=failed.distributions)


def _distribution(dimension: Choices | Range) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(list(dimension.values))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _drop_partial_line(path: Path) -> None:
    """A power cut or a full disk may leave half a line, which the next would be joined to."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = [line for line in file if line.endswith(b"\n")]
        for line in whole:  # Optuna passes over a damaged last line, until it has written another.
            json.loads(line)
        file.truncate(sum(map(len, whole)))
