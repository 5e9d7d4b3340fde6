"""Searches for good settings, and then tests whether the winner really beats the default."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.accel.devices import check_device
from canter.agents.agent import Agent
from canter.agents.registry import find_algorithm
from canter.analysis.formatting import counted
from canter.core.console import say
from canter.core.errors import RunError, SettingError, suggestion
from canter.core.memory import available_memory
from canter.core.ranks import refuse_torchrun
from canter.core.seeds import derive_seed
from canter.core.serialization import write_csv
from canter.core.settings import settings_of
from canter.runs.config import resolve_config
from canter.runs.config_file import restore_settings, split_settings
from canter.runs.files import replacing
from canter.runs.settings import DATA, INCIDENTAL, NOT_STORED, RunSettings
from canter.runs.settings_file import read_settings_file
from canter.studies.compare import Launch
from canter.studies.folder import make_default_out
from canter.studies.job import Job, TrialJob
from canter.studies.planning.outline import MOST_RUNS, short_name
from canter.studies.planning.plan import pop_config_file
from canter.studies.pools import open_pool
from canter.studies.reporting.study import Study
from canter.studies.seed_batches import MOST_MEMBERS
from canter.studies.settings import SCORING, TuningSettings, write_winning_settings
from canter.studies.tuning.definition import (
    Definition,
    check_same_tuning,
    define,
    earlier_definition,
    own_settings,
    run_settings,
)
from canter.studies.tuning.journal import Trial, TrialJournal, TuningFolder, quiet_optuna
from canter.studies.tuning.result import DEFAULT, Tuning, ranked, table_of, verdict_on
from canter.studies.tuning.search import Search
from canter.studies.tuning.search_space import read_space
from canter.training.callbacks import Callback


def tune(
    algorithm: str | type[Agent],
    env: Any = None,
    *,
    space: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] | None = (),
    **settings: Any,
) -> Tuning:
    """Searches an algorithm's settings on one environment, and compares the winner with the default on fresh seeds.

    `space` gives each setting a list of choices, a range such as `{"low": 1e-4, "high": 1e-2, "log": True}`, or "auto".
    Without it, the usual settings are searched around their defaults. The keywords are those of `train`, which stay
    fixed, with `trials`, `seeds`, `jobs` and the rest that `canter tune --help` lists. The same call with the same
    `out` continues.

    Where the default is a schedule, a range scales it: with `lr="1e-3:1e-4"`, drawing 0.005 gives "0.005:0.0005".
    Choices are taken as they are written, and a range of `n_step` draws constants.
    """
    return Tuner(algorithm, env, space, settings, callbacks).run()


class Tuner:
    """A tuning that is ready to run. Building it checks every setting, and writes nothing."""

    def __init__(
        self,
        algorithm: str | type[Agent],
        env: Any,
        space: Any,
        given: Mapping[str, Any],
        callbacks: Iterable[Callback] | None = (),
    ) -> None:
        refuse_torchrun("A tuning")
        own = settings_of(TuningSettings)
        chosen = {name: given[name] for name in given if name in own}
        earlier, stored = _earlier(TuningSettings(**chosen))
        self.settings = settings = TuningSettings(**(own_settings(earlier) if earlier else {}) | chosen)
        if (runs := settings.trials * settings.seeds) > MOST_RUNS:
            raise SettingError(f"trials x seeds is {runs:,} runs, past the limit of {MOST_RUNS:,}. Use fewer.")
        fixed = {name: value for name, value in given.items() if name not in own}
        _check_keys(find_algorithm(algorithm), env, fixed, stored)
        # A study of one run with the default settings makes the checks, and gives the job that trials are made from.
        shared = fixed | settings.only(*SCORING, "vectorize") | {"seeds": 1}
        launch = Launch(
            [algorithm], {DATA: {"env": None}} if env is None else [env], shared, callbacks=callbacks, stored=stored
        )
        cell, self._demands, self._memory = launch.runs[0].cell, launch.demands(), launch.memory_each
        assert isinstance(cell.job, Job)
        assert cell.config is not None
        # A run's own config.toml, given as `config`, also has its seed.
        chosen = {name: value for name, value in cell.job.settings.items() if name not in own}
        self._job, self._member, self._config = replace(cell.job, settings=chosen), cell.member, cell.config
        self._typed = (read_settings_file(fixed["config"]) if fixed.get("config") else {}) | fixed
        self.space = read_space(space, cell.config.agent, fixed, earlier and earlier["space"])
        if space is not None:
            self.space.check(
                lambda values: resolve_config(self._job.algorithm, self._job.env, chosen | values, stored=stored)
            )

    def listing(self) -> str:
        settings, width = self.settings, max(map(len, self.space.dimensions))
        trials = counted(int(min(settings.trials, self.space.size)), "trial")
        judged = f", judged on {short_name(env)}" if (env := self._config.run.eval_env) is not None else ""
        heading = f"{self._config.title}{judged}: {trials} of {counted(settings.seeds, 'seed')}"
        lines = (f"  {name:<{width}}  {dimension}" for name, dimension in self.space.dimensions.items())
        kept = [f"  as stored, since none were given: {text}" for text in [self._config.describe_kept()] if text]
        return "\n".join([f"{heading} and {self._member.steps:,} {self._config.unit}", *lines, *kept])

    def run(self) -> Tuning:
        if self.settings.scheduler is None and (device := self._demands[0].device) != "auto":
            check_device(device)
        out = self.settings.out
        folder = TuningFolder(make_default_out("tuning") if out is None else Path(out).expanduser())
        with folder.claimed():
            self.settings.say(f"Tuning {self.listing()}")
            try:
                with quiet_optuna():
                    trials = ranked(self._search(folder, self._open_journal(folder)))
                return self._conclude(folder, trials)
            except (KeyboardInterrupt, SystemExit):
                say(f"The tuning is saved. To continue, run it again with out={str(folder.path)!r}.")
                raise

    def _open_journal(self, folder: TuningFolder) -> TrialJournal:
        """A tuning in which every trial failed is moved aside, since the user has come back after mending the cause."""
        starts_again = self.settings.restart or TrialJournal(folder.journal_path, folder.lock).has_only_failed
        if starts_again and (aside := folder.move_aside()):
            self.settings.say(f"The earlier tuning is now in {aside}.")
        journal = TrialJournal(folder.journal_path, folder.lock)
        now = define(self._config, self._job, self._member, self.space, self.settings)
        if journal.definition is None or not journal.trials():
            journal.define(now)
            return journal
        check_same_tuning(folder, before := journal.definition, now, self._config.run.allow_code_change)
        if (updated := before | {part: now[part] for part in ("defaults", "search")}) != before:
            journal.define(updated)
        return journal

    def _search(self, folder: TuningFolder, journal: TrialJournal) -> list[Trial]:
        scoring = replace(self._job.scoring, episode_seed=derive_seed(self.settings.score_seed, "trials"))
        job = replace(self._job, scoring=scoring, tuning=folder.path.absolute())
        template = TrialJob(job, self._member, self._member.steps)
        search = Search(folder, journal, self.space, self.settings, template)
        if left := search.total - search.done:
            jobs, scheduler = self.settings.jobs, self.settings.scheduler
            with open_pool(jobs, scheduler, folder.path, template, self._demands, self._memory) as pool:
                members = self._most_members(pool.size)
                at_once = "up to " * (members > 1) + counted(pool.size * members, "run")
                self.settings.say(f"{counted(left, 'trial')} to go in {folder.path}, {at_once} at a time")
                search.run(pool, members)
        return journal.trials()

    def _most_members(self, processes: int) -> int:
        """The largest seed batch that fits in memory. The pool was sized for one run in each process."""
        if not self.settings.vectorize:
            return 1
        fitting = available_memory() // max(1, processes * self._memory)
        return max(1, min(self.settings.seeds, MOST_MEMBERS, fitting))

    def _conclude(self, folder: TuningFolder, trials: list[Trial]) -> Tuning:
        table, winner = table_of(trials, self.space), trials[0]
        with replacing(folder.table_path) as temporary:
            write_csv(table, temporary)
        if winner.status != "finished":
            raise RunError(
                f"Every trial failed; each run in {folder.runs_path} has its cause. For one: {winner.problem}"
            )
        best = self.space.settings_at(winner.point)
        self.settings.say(f"The winner is {winner.name}. It is now compared with the default, on fresh seeds.")
        study = self._compare(folder, winner.name, best)
        verdict = verdict_on(winner, study)
        values, code = self._as_file(best)
        notes = [f"The settings of {winner.name}, for --config.", verdict]
        write_winning_settings(folder.best_path, values, notes, code)
        defaults = {name: getattr(self.space.base, name) for name in self.space.dimensions}
        return Tuning(folder.path, best, folder.best_path, table, study, verdict, defaults)

    def _compare(self, folder: TuningFolder, name: str, best: Mapping[str, Any]) -> Study:
        job = self._job
        methods = {DEFAULT: {"algorithm": job.algorithm}, name: {"algorithm": job.algorithm, **best}}
        own = self.settings.only(*SCORING, "jobs", "vectorize", "scheduler", "progress")
        own |= {"out": folder.comparison_path, "seeds": self.settings.fresh_seeds}
        envs = {self._member.env: {"env": job.env}}
        launch = Launch(
            methods, envs, {**job.settings, **own}, callbacks=job.callbacks, stored=job.stored, share_envs=False
        )
        launch.run()
        return launch.study()

    def _as_file(self, best: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The winner's settings and the fixed ones, for best.toml; and the names of those that a file cannot hold.

        A file can hold code only if the user gave it as `file.py:Name`.
        """
        config, left_out = self._config, {*best, *NOT_STORED}
        kept = config.kept.keys() - {*INCIDENTAL, *config.inapplicable()}
        fixed = {name: value for name, value in config.values().items() if name in kept} | dict(self._job.settings)
        fixed = {name: value for name, value in fixed.items() if name not in left_out}
        stored, code = split_settings({**best, **fixed})
        typed = {name: {**self._typed, **best}[name] for name in code}
        named = {name: value for name, value in typed.items() if _is_text(value)}
        return restore_settings(stored) | named, [name for name in code if name not in named]


def _earlier(settings: TuningSettings) -> tuple[Definition | None, dict[str, Any]]:
    """The definition of the tuning that is continued, and the settings of its runs."""
    if settings.out is None or settings.restart:
        return None, {}
    earlier = earlier_definition(folder := TuningFolder(Path(settings.out).expanduser()))
    return earlier, run_settings(earlier, folder) if earlier else {}


def _check_keys(algorithm: type[Agent], env: Any, fixed: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Refuses wrong settings here, since the messages of `Launch` would speak of a study."""
    known = [*settings_of(RunSettings), *settings_of(algorithm.Settings), "config"]
    for name in fixed:
        if name == "grid":
            raise SettingError("A tuning has no setting 'grid'. Give the choices as `space`, or run a study.")
        hint = suggestion(name, [*known, *settings_of(TuningSettings), "space"])
        if name not in known and hint != suggestion(name, known):
            raise SettingError(f"A tuning has no setting {name!r}.{hint}")
    settings = dict(fixed)
    file = pop_config_file(settings)
    resolve_config(algorithm, env, settings, file, stored)


def _is_text(value: Any) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list | tuple) else [value]))
