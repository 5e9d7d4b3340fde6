"""Every run of a study, with its settings resolved: from what is given, from its earlier runs and from the defaults."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from canter.agents.registry import ALGORITHMS
from canter.core.errors import EnvError, FormatError, SettingError, suggestion
from canter.core.settings import Setting, settings_of
from canter.envs.factory import EnvFactory, opened
from canter.evaluation.seating import check_against_training
from canter.policies.policy import Policy
from canter.runs.config import Config, resolve_config
from canter.runs.config_file import RECORD_TABLE, are_equal, restore_settings, split_settings, stored_settings
from canter.runs.settings import RunSettings
from canter.runs.settings_file import read_settings_file
from canter.studies.folder import Member, cell_title, read_member, show_grid
from canter.studies.job import BaselineJob, Job, Scoring, scoring_source
from canter.studies.planning.fingerprint import baseline_fingerprint
from canter.studies.planning.outline import ENV_SETTINGS, Pairing, short_name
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
class GridCell:
    """One method on one environment at one point of its grid. Its runs differ only in their seed."""

    member: Member
    job: Job | BaselineJob
    config: Config | None  # None for a baseline.
    restart: bool


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """One seed of a cell."""

    cell: GridCell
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


@dataclass(frozen=True, eq=False)
class _Draft:
    """A cell before its settings are resolved."""

    pairing: Pairing
    point: Mapping[str, Any]
    values: Mapping[str, Any]

    @property
    def restarts(self) -> bool:
        return MethodSettings(**self.pairing.layer.only(["restart"]).values).restart

    def member(self, steps: int = 0) -> Member:
        pairing, algorithm = self.pairing, self.pairing.algorithm
        known = settings_of(RunSettings) | (settings_of(algorithm.Settings) if algorithm else {})
        grid = {name: _as_stored(name, value, known) for name, value in self.point.items()}
        return Member(pairing.method, pairing.env_label, grid, 0, steps, algorithm is None, pairing.position)

    def stored_in(self, out: Path) -> dict[str, Any]:
        with suppress(SettingError, KeyError):  # Resolving it says what is wrong.
            if self.pairing.algorithm and not self.restarts:
                return stored_for_seeds(out / self.member().place.parent, self.pairing.layer.seeds)
        return {}


def plan(
    pairings: Iterable[Pairing], out: Path, callbacks: tuple[Callback, ...], stored: Mapping[str, Any] | None = None
) -> list[PlannedRun]:
    """The study's runs, seed by seed: half a study is then already a comparison, and more seeds renumber no run.

    What is not given comes from the earlier runs in `out`, then from `stored`, and only then from the defaults.
    """
    drafts = [_Draft(pairing, *point) for pairing in pairings for point in pairing.layer.points()]
    continued, kept = {}, KeptSettings()
    for draft in drafts if out.is_dir() else ():
        if own := draft.stored_in(out):
            with _naming(draft):
                cell = continued[draft] = _cell(draft, callbacks, own)
            assert cell.config is not None
            kept.add(cell.member.method, cell.member.env, cell.config)
    by_place: dict[Path, list[PlannedRun]] = {}
    for draft in drafts:
        with _naming(draft):
            cell = continued.get(draft) or _new_cell(draft, callbacks, kept, dict(stored or {}))
        if cell.member.place in by_place:
            raise SettingError(
                f"The grid of {cell.member.method} has {show_grid(cell.member.grid)} twice. Keep one of them; or, for "
                "different objects of one name, make a labelled method of each."
            )
        members = (replace(cell.member, seed=seed) for seed in draft.pairing.layer.seeds)
        by_place[cell.member.place] = [PlannedRun(cell, member, out / member.place) for member in members]
    numbered = itertools.chain.from_iterable(map(enumerate, by_place.values()))
    return [run for _, run in sorted(numbered, key=lambda entry: entry[0])]


@contextmanager
def _naming(draft: _Draft) -> Iterator[None]:
    """Adds to an error which cell it is about."""
    try:
        yield
    except (SettingError, EnvError) as error:
        title = cell_title(draft.pairing.method, draft.point, draft.pairing.env_label)
        raise SettingError(f"{error}\nThis is for {title}.") from None


def _new_cell(draft: _Draft, callbacks: tuple[Callback, ...], kept: "KeptSettings", stored: dict[str, Any]) -> GridCell:
    method, env = draft.pairing.method, draft.pairing.env_label
    stored |= kept.of_env(env)
    inherited = {} if draft.restarts else kept.of_method(method, env)
    cell = _cell(draft, callbacks, stored | inherited)
    if inherited and cell.config:
        return _cell(draft, callbacks, stored | kept.of_method(method, env, cell.config.usual))
    return cell


def _cell(draft: _Draft, callbacks: tuple[Callback, ...], stored: Mapping[str, Any]) -> GridCell:
    pairing, settings = draft.pairing, dict(draft.values)
    own = MethodSettings(**{name: settings.pop(name) for name in settings_of(MethodSettings) if name in settings})
    scoring = Scoring(own.score_episodes, own.score_seed, own.best, own.score_sampled)
    file = pop_config_file(settings)
    job: Job | BaselineJob
    if pairing.algorithm is None:
        given = dict(stored) | _environment_in(file) | settings
        config, run = None, RunSettings(**given)
        sources, steps = [scoring_source(pairing.env, run)], 0
        fingerprint = baseline_fingerprint(pairing.policy, sources[0], run)
        if isinstance(pairing.policy, Policy):
            _check_plays_as_trained(pairing.policy, sources[0], run, given)
        job = BaselineJob(Path(), pairing.policy, pairing.env, run, 0, scoring, fingerprint)
    else:
        config = _resolve(pairing, settings, file, stored)
        _check_scorable(config, own)
        sources, steps = [*config.tasks, *filter(None, [config.eval_source])], config.run.steps
        job = replace(Job.of(Path(), config, scoring), callbacks=callbacks)
    if any(source.is_instance for source in sources):
        raise SettingError("Each run needs an environment of its own, so give an id, a class or a function.")
    return GridCell(draft.member(steps), job, config, own.restart)


def _check_scorable(config: Config, own: MethodSettings) -> None:
    if config.run.stop_after_seconds is not None:
        raise SettingError(
            "stop_after_seconds cannot apply to a study or a tuning, whose scores would then depend on the "
            "machine. Stop it with Ctrl-C or SIGTERM, as `timeout` does: the same command continues it."
        )
    if own.best and not config.run.eval_period:
        raise SettingError("best=True picks a policy by its evaluations, and eval_every_steps=0 makes none.")
    is_estimated = config.is_offline and config.eval_source is None
    if is_estimated and (own.best or own.score_sampled or not config.run.eval_period):
        raise SettingError(
            "Without an eval_env, a run is scored by the estimate that it makes of its final policy. "
            "Leave out best, score_sampled and eval_every_steps=0, or give an eval_env."
        )


def _check_plays_as_trained(policy: Policy, source: EnvFactory, run: RunSettings, given: Mapping[str, Any]) -> None:
    with opened(source, options=run.env_options) as env:
        check_against_training(policy, source, env, env_kwargs=given.get("env_kwargs"), wrappers=given.get("wrappers"))


def pop_config_file(settings: dict[str, Any]) -> str | Path | None:
    if not isinstance(file := settings.pop("config", None), str | Path | None):
        raise SettingError(f"config={file!r} is not valid: it must be the path of a settings file.")
    return file


def _environment_in(file: str | Path | None) -> dict[str, Any]:
    """A baseline has to play in the environment that the file gives the trained methods."""
    values = read_settings_file(file) if file else {}
    values = restore_settings(values) if values.pop(RECORD_TABLE, None) else values
    return {name: value for name, value in values.items() if name in ENV_SETTINGS}


def _resolve(
    pairing: Pairing, settings: Mapping[str, Any], file: str | Path | None, stored: Mapping[str, Any]
) -> Config:
    assert pairing.algorithm is not None
    known = settings_of(RunSettings) | settings_of(pairing.algorithm.Settings)
    try:
        config = resolve_config(pairing.algorithm, pairing.env, settings, file, stored)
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
    return replace(config, run=replace(config.run, threads=config.run.threads or 1))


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


def stored_for_seeds(folder: Path, seeds: Iterable[int]) -> dict[str, Any]:
    """The settings of the runs in one cell's folder: of these seeds if any has started, or else of others."""
    if not folder.is_dir():
        return {}
    planned = [folder / f"seed-{seed}" for seed in seeds]
    for run in (*planned, *sorted(folder.glob("seed-*/"))):
        if stored := stored_settings(run, checked=False):
            stored.pop("seed", None)
            # An extension may have been interrupted before it reached this run.
            steps = max(map(_steps_asked_of, {*planned, run}))
            return stored | ({"steps": steps} if steps else {})
    return {}


def _steps_asked_of(run: Path) -> int:
    with suppress(FormatError):
        return member.steps if (member := read_member(run)) else 0
    return 0


class KeptSettings:
    """The stored settings that continued cells keep although the defaults have changed since.

    New cells (further grid values, environments and methods) inherit them, so that no method mixes old defaults with
    new ones.
    """

    def __init__(self) -> None:
        self._of_methods: dict[str, dict[str, Config]] = defaultdict(dict)
        self._of_envs: dict[str, dict[str, Any]] = {}

    def add(self, method: str, env: str, config: Config) -> None:
        self._of_methods[method].setdefault(env, config)
        agreed = self._of_envs.get(env, dict(config.kept))
        self._of_envs[env] = {
            name: value
            for name, value in config.kept.items()
            if name in ENV_SETTINGS and name in agreed and are_equal(value, agreed[name])
        }

    def of_env(self, env: str) -> dict[str, Any]:
        """The kept settings of an environment. Every method that is compared on it has to play in the same one."""
        return self._of_envs.get(env, {})

    def of_method(self, method: str, env: str, usual: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The kept settings of a method. Given a new cell's `usual` values, it omits those that its preset sets."""
        if not (by_env := self._of_methods.get(method)):
            return {}
        earlier = by_env.get(env) or next(iter(by_env.values()))
        return {
            name: value
            for name, value in earlier.kept.items()
            if (env in by_env or hasattr(earlier.agent, name))
            and (usual is None or are_equal(usual.get(name), earlier.usual.get(name)))
        }
