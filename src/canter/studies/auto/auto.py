"""The course of a run of `auto`: it starts or continues a race, and trains the winner on the steps that are left."""

import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.accel.devices import check_device
from canter.agents.registry import AUTO
from canter.core.code import unqualified
from canter.core.console import say, show
from canter.core.errors import CanterWarning, DivergedError, RunError, SettingError, warn
from canter.core.ranks import launched_ranks
from canter.runs.config import Config, resolve_config
from canter.runs.fingerprint import CodeWatch
from canter.runs.folder import RunFolder
from canter.runs.settings import INCIDENTAL
from canter.studies.auto.folder import RaceFolder
from canter.studies.auto.portfolio import TaskTraits, offline_portfolio, portfolio
from canter.studies.auto.race import (
    LEAST_STEPS,
    MOST_FINAL_EPISODES,
    Candidate,
    Race,
    plan_rounds,
    planned_steps,
    standings,
    winner_budget,
)
from canter.studies.auto.report import draw_race, table_as_text, write_table, write_winner
from canter.studies.auto.rounds import Rounds
from canter.studies.auto.settings import GivenSettings
from canter.studies.job import Job, Scoring
from canter.tracking.tracker import require_tracker
from canter.training import resuming
from canter.training.callbacks import Callback, Callbacks
from canter.training.messages import without_advice
from canter.training.train import train_alone
from canter.training.wrap_up import Run


def train_auto(
    env: Any, explicit: Mapping[str, Any], file: str | Path | None, callbacks: Iterable[Callback] | None
) -> Run:
    if launched_ranks() > 1:
        raise SettingError("auto cannot run under torchrun, since it starts processes of its own. Start it without.")
    given, hooks = given_for(explicit, file, env is None), tuple(Callbacks(callbacks).named.values())
    shared = given.shared_config(env)
    if shared.run.device != "auto":
        check_device(shared.run.device)
    require_tracker(shared.run.track)
    name = f"{AUTO}-{unqualified(shared.env_name)}"
    with RunFolder.claim(shared.run.out, name, shared.run.restart, for_race=True) as claimed:
        folder = RaceFolder(claimed)
        try:
            return _Auto(env, given, shared, hooks, folder).run()
        except Exception:
            if not any(each.config_path.exists() for each in folder.runs):  # No candidate has even started.
                folder.forget()
                claimed.discard()
            raise


def given_for(explicit: Mapping[str, Any], file: str | Path | None, is_offline: bool) -> GivenSettings:
    """What a command gives, over what the race that it continues was given."""
    given = GivenSettings.read(explicit, file, is_offline)
    if given.values.get("out") is None or given.values.get("restart"):
        return given
    folder = RaceFolder(RunFolder(Path(given.values["out"]).expanduser()))
    earlier = _earlier_race(folder)
    return given if earlier is None else given.continuing(earlier, folder.run)


def _earlier_race(folder: RaceFolder) -> Race | None:
    """A race in which nothing was saved counts as none, since the user may have mended what stopped it."""
    is_saved = folder.run.race_path.exists() and any(each.has_run for each in folder.runs)
    return Race.read(folder.run.race_path) if is_saved else None


class _Auto:
    """One call of `train("auto")`. `shared` is the part of every candidate's config that no algorithm affects."""

    def __init__(
        self, env: Any, given: GivenSettings, shared: Config, callbacks: tuple[Callback, ...], folder: RaceFolder
    ) -> None:
        self.env, self.given, self.shared, self.callbacks, self.folder = env, given, shared, callbacks, folder
        self.title = f"{AUTO} on {unqualified(shared.env_name)}"
        seconds = shared.run.stop_after_seconds
        self._deadline = None if seconds is None else time.time() + seconds
        self.task = TaskTraits.of(shared, given.values.get("num_envs"))
        earlier = _earlier_race(folder)
        if earlier is None and folder.run.has_run:
            was = resuming.stored_run(folder.run)[1].algorithm
            resuming.refuse(folder.run, [f"the algorithm was {was}, and is now {AUTO}"])
        self.race = self._new_race() if earlier is None else earlier
        self._has_new_budget = earlier is not None and earlier.settings.get("steps") != given.steps
        if earlier is None:
            folder.forget()
        else:
            self._check_same_run()
        given.record_in(self.race)
        self._save()

    def _offline_share(self, candidates: list[Candidate]) -> int:
        return max(1, self.given.steps // len(candidates))

    def _new_race(self) -> Race:
        shared, steps = self.shared, self.given.steps
        if shared.is_offline:  # Each trains to its end, since an early estimate says little of a late one.
            candidates = self.given.fitting(offline_portfolio(self.task), None)
            each = self._offline_share(candidates)
            why_alone = "the data or the settings leave no other" * (len(candidates) == 1)
            rounds = [] if why_alone else [[len(candidates), each]]
            return Race(shared.env_name, False, {}, {}, candidates, rounds, each, why_alone)
        candidates = self.given.fitting(portfolio(self.task, steps), self.env)
        rounds = plan_rounds(steps, len(candidates))
        if shared.tasks[0].is_instance:
            why_alone = "an instance cannot be copied. Pass a class or a function to have a race"
        elif len(shared.tasks) > 1:
            why_alone = "the first task of a curriculum says little about the last"
        elif len(candidates) == 1:
            why_alone = "the settings that are given leave no other"
        else:
            why_alone = "" if rounds else f"{steps:,} steps are too few to race: that takes {LEAST_STEPS:,}"
        rounds = [] if why_alone else rounds
        candidates = candidates[: rounds[0][0] if rounds else 1]
        return Race(
            shared.env_name, shared.env_is_id, {}, {}, candidates, rounds, planned_steps(steps, rounds), why_alone
        )

    def _check_same_run(self) -> None:
        """Compares the call with one saved candidate. Those that have not started would not notice a change."""
        top, race = self.folder.run, self.race
        places = [(race.named(race.winner), top)] if race.winner else []
        places += [(each, self.folder.of(each.name)) for each in race.candidates]
        for candidate, place in [pair for pair in places if pair[1].has_run][:1]:
            config = resolve_config(candidate.algorithm, self.env, self._settings(candidate) | {"out": str(place.path)})
            stored, record = resuming.stored_run(place)
            resuming.check_same_settings(top, stored, record, config)
            resuming.check_same_code(top, record, config, CodeWatch(config, self.callbacks).fingerprints)

    def run(self) -> Run:
        if self.folder.run.moved_to:
            self._say(f"The old run is now in {self.folder.run.moved_to}.")
        rounds = Rounds(self.race, self.folder, self.shared, self.task, self._deadline, self._say, self.given.vectorize)
        if not self.race.winner and (stopped := rounds.run(self.title, self._job, self.callbacks)):
            # When time runs out the leader is returned. When a callback stops the race, its own candidate is.
            return self._leave_undecided((rounds.is_out_of_time and self.folder.publish_leader(self.race)) or stopped)
        while True:
            winner = self._choose_winner()
            try:
                return self._train_winner(winner)
            except DivergedError as error:
                if sum(not each.problem for each in self.race.candidates) == 1 or self._has_new_budget:
                    raise
                winner.problem, winner.failed_at = f"It diverged. {error}", error.step
                self._say(f"{winner.name} diverged at step {error.step:,}, and is dropped.")
                self._save()

    def _leave_undecided(self, candidate: Candidate) -> Run:
        with without_advice():
            run = train_alone(self._job(candidate).config(), self.callbacks, False, pause_step=0)
        self.folder.publish(candidate.name)
        view = replace(run._view, heading=self.title, rows=[])
        heading = f"{self.title} is undecided. Until it is continued, its policy is that of {candidate.name}."
        run = self._report(replace(run, path=self.folder.path, summary="", _view=view), heading)
        self.folder.say_how_to_continue()
        return run

    def _choose_winner(self) -> Candidate:
        race, folder = self.race, self.folder
        if race.winner and race.named(race.winner).problem:
            folder.demote(race.winner)
            race.winner = ""
            self._save()
        if not race.winner:
            if (best := standings(race)[0]).problem:
                self._give_up()
            race.winner = best.name
            self._save()
            alone = f"{self.title} has one candidate, {best.name}, since {race.why_alone}."
            rest = ", and gets the steps that are left" * (not self.shared.is_offline)
            self._say(alone if race.why_alone else f"{best.name} has won the race{rest}.")
        folder.promote(race.winner)
        return race.named(race.winner)

    def _give_up(self) -> None:
        """The failures are forgotten, so that the same command tries again once their cause is mended."""
        problems: dict[str, list[str]] = {}
        for each in self.race.candidates:
            problems.setdefault(each.problem, []).append(each.name)
            each.problem, each.failed_at = "", 0
        self._save()
        listed = "".join(f"\n  - {', '.join(names)}: {problem}" for problem, names in problems.items())
        raise RunError(f"Every candidate failed:{listed}")

    def _train_winner(self, winner: Candidate) -> Run:
        settings = self._settings(winner) | {"out": str(self.folder.path), "restart": False}
        settings |= {"progress": self.shared.run.progress, "reward_workers": self.shared.run.reward_workers}
        if self._deadline is not None:
            settings["stop_after_seconds"] = max(self._deadline - time.time(), 1e-3)
        copies = self.task.copies or resolve_config(winner.algorithm, self.env, settings, stored={}).agent.num_envs
        if self.shared.is_offline:
            settings["steps"] = self._offline_share(self.race.candidates)
        else:
            settings |= winner_budget(self.race, self.shared, copies, self.task.time_limit)
        config = resolve_config(winner.algorithm, self.env, settings)
        self.folder.run.release()
        with warnings.catch_warnings(), without_advice() if self.shared.is_offline else nullcontext():
            if not self._has_new_budget:  # Its schedules were drawn for a guess at its share.
                warnings.filterwarnings("ignore", "The budget changes", CanterWarning)
            run = train_alone(config, self.callbacks, "num_envs" in self.given.values)
        lasting = {*self.given.lasting.keys() - INCIDENTAL, *winner.settings}
        write_winner(self.folder, winner.algorithm, {name: settings[name] for name in settings if name in lasting})
        heading = f"{self.title} chose {winner.name}"
        if self.race.why_alone:
            return self._report(run, f"{heading}, its one candidate, since {self.race.why_alone}.")
        if self.shared.is_offline and self.shared.run.progress and not self._has_new_budget:
            show(run.summary)  # It had finished in the race, where nothing is shown.
        is_estimated = self.shared.is_offline and not self.shared.eval_source
        basis = "estimates of the discounted return" if is_estimated else "scores"
        return self._report(run, f"{heading} by these {basis}:")

    def _report(self, run: Run, heading: str) -> Run:
        folder, race = self.folder, self.race
        write_table(folder, race, run.steps)
        try:
            draw_race(folder, race, self.title)
        except Exception as error:  # No picture is worth the policy.
            warn(f"The race could not be drawn: {error}")
        lines = [table_as_text(race, heading) if race.rounds else heading]
        lines += [f"  {'tried':<13} {folder.table_path} and {folder.figure_path.name}"]
        if race.winner:
            lines += [f"  {'steps':<13} the winner trained for {run.steps:,} of the budget of {self.given.steps:,}"]
            lines += [f"  {'settings':<13} {folder.winner_path}, for {race.named(race.winner).algorithm}"]
        if self.shared.run.progress:
            show("\n".join(lines))
        view = replace(run._view, log="\n".join(lines))
        return replace(run, summary="\n".join(filter(None, [run.summary, *lines])), _view=view)

    def _settings(self, candidate: Candidate) -> dict[str, Any]:
        """Candidates take one thread, since the result would otherwise depend on the number of cores."""
        return {"threads": 1, "eval_episodes": MOST_FINAL_EPISODES} | self.given.settings_for(candidate)

    def _job(self, candidate: Candidate) -> Job:
        in_race = {"steps": self.race.planned_steps, "eval_every_steps": 0, "stop_at_return": None, "track": None}
        in_race |= {"eval_every_steps": self.race.planned_steps} if self.shared.is_offline else {}
        config = resolve_config(candidate.algorithm, self.env, self._settings(candidate) | in_race, stored={})
        return Job.of(self.folder.of(candidate.name).path, config, Scoring())

    def _save(self) -> None:
        self.race.write(self.folder.run.race_path)

    def _say(self, text: str) -> None:
        if self.shared.run.progress:
            say(text)
