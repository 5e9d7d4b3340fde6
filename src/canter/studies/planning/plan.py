"""Every run of a study, with its settings resolved and checked."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from canter.agents.registry import ALGORITHMS
from canter.core.errors import EnvError, SettingError, suggestion
from canter.core.settings import Setting, settings_of
from canter.runs.config import Config, resolve_config
from canter.runs.record import RECORD_TABLE, restore_settings, split_settings
from canter.runs.settings import RunSettings
from canter.runs.settings_file import read_settings_file
from canter.studies.job import BaselineJob, Job, Scoring, scoring_source
from canter.studies.member import Member, cell_title, show_grid
from canter.studies.planning.baselines import baseline_fingerprint
from canter.studies.planning.outline import OF_SCORED_ENVS, Pairing, short_name
from canter.studies.settings import MethodSettings, StudySettings
from canter.training.callbacks import Callback

_OWN_KEYS = ("envs", "grid", "config", *settings_of(StudySettings), *settings_of(MethodSettings))
# Likely mistakes for which the nearest spelling is not the remedy.
_HINTS = {
    "baselines": "List them among the algorithms.",
    "episodes": "Did you mean 'score_episodes'?",
    "settings": "Write the settings themselves in its place.",
    "id": "Did you mean 'env'?",
    "on": "It belongs in a method's table.",
    "envs": "It belongs above the first [table], or in a method's.",
    "algorithms": "It belongs above the first [table].",
    **{name: f"A method's table is [algorithms.{name}], in place of the list." for name in ALGORITHMS},
}


@dataclass(frozen=True, eq=False)
class Cell:
    """One method on one environment at one point of its grid. Its runs differ only in their seed."""

    member: Member
    job: Job | BaselineJob
    config: Config | None  # None for a baseline.
    restart: bool


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """One seed of a cell."""

    cell: Cell
    member: Member
    folder: Path

    @property
    def job(self) -> Job | BaselineJob:
        job, folder = self.cell.job, self.folder.absolute()
        if isinstance(job, BaselineJob):
            return replace(job, folder=folder, seed=self.member.seed)
        return replace(job, folder=folder, settings={**job.settings, "seed": self.member.seed})

    @property
    def config(self) -> Config | None:
        config = self.cell.config
        return config and replace(config, run=replace(config.run, seed=self.member.seed))


def plan(pairings: Iterable[Pairing], out: Path, callbacks: tuple[Callback, ...]) -> list[PlannedRun]:
    """Seed by seed, so that half a study is already a comparison, and further seeds leave the runs' numbers alone."""
    by_cell = []
    for pairing in pairings:
        seeds = pairing.layer.seeds
        for cell in _cells(pairing, callbacks):
            members = (replace(cell.member, seed=seed) for seed in seeds)
            by_cell.append([PlannedRun(cell, member, out / member.place) for member in members])
    numbered = itertools.chain.from_iterable(map(enumerate, by_cell))
    return [run for _, run in sorted(numbered, key=lambda entry: entry[0])]


def _cells(pairing: Pairing, callbacks: tuple[Callback, ...]) -> Iterator[Cell]:
    places = set()
    for point, values in pairing.layer.points():
        try:
            cell = _cell(pairing, point, values, callbacks)
        except (SettingError, EnvError) as error:
            raise SettingError(
                f"{error}\nThis is for {cell_title(pairing.method, point, pairing.env_label)}."
            ) from None
        if cell.member.place in places:
            raise SettingError(
                f"The grid of {pairing.method} has {show_grid(cell.member.grid)} twice. Keep one of them; or, for "
                "different objects of one name, make a labelled method of each."
            )
        places.add(cell.member.place)
        yield cell


def _cell(
    pairing: Pairing, point: Mapping[str, Any], values: Mapping[str, Any], callbacks: tuple[Callback, ...]
) -> Cell:
    settings = dict(values)
    own = MethodSettings(**{name: settings.pop(name) for name in settings_of(MethodSettings) if name in settings})
    scoring, known = Scoring(own.score_episodes, own.score_seed, own.best, own.score_sampled), settings_of(RunSettings)
    file = pop_config_file(settings)
    job: Job | BaselineJob
    if pairing.algorithm is None:
        config, run = None, RunSettings(**_environment_in(file) | settings)
        sources, steps = [scoring_source(pairing.env, run)], 0
        fingerprint = baseline_fingerprint(pairing.policy, sources[0], run.late_reward)
        job = BaselineJob(Path(), pairing.policy, pairing.env, run, 0, scoring, fingerprint)
    else:
        known = known | settings_of(pairing.algorithm.Settings)
        config, given = _resolve(pairing, settings, file, known)
        if own.best and not config.run.eval_period:
            raise SettingError("best=True picks a policy by its evaluations, and eval_every_steps=0 makes none.")
        sources, steps = [*config.tasks, *filter(None, [config.eval_source])], config.run.steps
        job = replace(Job.of(Path(), config, given, scoring), callbacks=callbacks)
    if any(source.is_instance for source in sources):
        raise SettingError("Each run needs an environment of its own, so give an id, a class or a function.")
    grid = {name: _as_stored(name, value, known) for name, value in point.items()}
    member = Member(
        pairing.method, pairing.env_label, grid, seed=0, steps=steps, baseline=config is None, position=pairing.position
    )
    return Cell(member, job, config, own.restart)


def pop_config_file(settings: dict[str, Any]) -> str | Path | None:
    if not isinstance(file := settings.pop("config", None), str | Path | None):
        raise SettingError(f"config={file!r} is not valid: it must be the path of a settings file.")
    return file


def _environment_in(file: str | Path | None) -> dict[str, Any]:
    """A baseline has to play in the environment that the file gives the trained methods."""
    values = read_settings_file(file) if file else {}
    values = restore_settings(values) if values.pop(RECORD_TABLE, None) else values
    return {name: value for name, value in values.items() if name in OF_SCORED_ENVS}


def _resolve(
    pairing: Pairing, settings: Mapping[str, Any], file: str | Path | None, known: Mapping[str, Setting]
) -> tuple[Config, Sequence[str]]:
    """The run's settings, and the names of those that the user chose."""
    assert pairing.algorithm is not None
    try:
        config = resolve_config(pairing.algorithm, pairing.env, settings, file)
    except SettingError as error:
        unknown = next((name for name in settings if name not in known), None)
        if unknown is None:
            for name, value in settings.items():
                if (
                    isinstance(value, list)
                    and str(error).startswith(f"{name}=")
                    and _is_list_of_choices(known[name], value)
                ):
                    raise SettingError(f"{name} takes one value. To try each, put the list in the grid.") from None
            raise
        nearest = suggestion(unknown, [*known, *_OWN_KEYS])
        if hint := _HINTS.get(unknown, nearest if nearest != suggestion(unknown, known) else ""):
            raise SettingError(f"A study has no setting {unknown!r}. {hint.strip()}") from None
        raise SettingError(f"{error} A setting that only some methods have goes in their own tables.") from None
    config = replace(config, run=replace(config.run, threads=config.run.threads or 1))
    return config, [*settings, *(read_settings_file(file) if file else ())]


def _is_list_of_choices(setting: Setting, values: list[Any]) -> bool:
    return len(values) > 1 and not setting.accepts(values) and all(map(setting.accepts, values))


def _as_stored(name: str, value: Any, known: Mapping[str, Setting]) -> Any:
    """One spelling for each value, so that "1e-3" and 0.001 are the same run."""
    table, dot, key = name.partition(".")
    read = known[table].read({key: value} if dot else value)
    stored, code = split_settings({table: read})
    if code and isinstance(read, dict):
        return code[table].removeprefix(f"{key}=")
    if code:
        return ", ".join(map(short_name, read if isinstance(read, tuple) else [read]))
    return stored[table][key] if dot else stored[table]
