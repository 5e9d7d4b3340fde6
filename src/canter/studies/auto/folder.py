"""The folder of a run of `auto`, and its report. In the end it is the winner's run with these beside it:

race.safetensors     the candidates, the rounds and the scores
candidates/NAME/     the runs of the others
candidates.csv       the race as a table, and candidates.png as a figure
winner.toml          the winner's settings
"""

import csv
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from canter.analysis.style import add_caption, add_legend, label_axes, panel_grid, pens_for, render
from canter.core.code import importing
from canter.core.console import say
from canter.core.serialization import as_spreadsheet_text
from canter.runs.config_file import restore_settings, split_settings
from canter.runs.files import replacing, write_atomically, write_error
from canter.runs.folder import RunFolder
from canter.runs.log_tables import episode_columns
from canter.runs.settings_file import write_settings_file
from canter.studies.auto.race import Candidate, Race, standings

_MOST_POINTS, _EPISODES_IN_A_POINT = 30, 16  # Of a curve of training.


class RaceFolder:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.path = run, run.path
        self.table_path, self.figure_path = run.path / "candidates.csv", run.path / "candidates.png"
        self.winner_path = run.path / "winner.toml"

    def of(self, name: str) -> RunFolder:
        return RunFolder(self.run.candidates_path / name)

    @property
    def runs(self) -> list[RunFolder]:
        inner = sorted(self.run.candidates_path.iterdir()) if self.run.candidates_path.is_dir() else []
        return [self.run, *map(RunFolder, inner)]

    def say_how_to_continue(self) -> None:
        say(f"The race is saved. To continue, run the same again with out={str(self.path)!r} (--out).")

    def show_leader(self, race: Race) -> Candidate | None:
        """The best that has been saved, if any has."""
        if leader := next((each for each in standings(race) if self.of(each.name).policy_path.exists()), None):
            self.show(leader.name)
        return leader

    def show(self, name: str) -> None:
        """So that the folder has a policy to load while the race is undecided."""
        leader = self.of(name)
        for source in (leader.config_path, leader.recorded_path, leader.policy_path):
            with replacing(self.path / source.name) as temporary:
                shutil.copyfile(source, temporary)

    def promote(self, name: str) -> None:
        """Moves a candidate's run into the folder itself. After a kill, the same call completes that."""
        if (own := self.of(name)).path.is_dir():
            self._move(own, self.run)
            with suppress(OSError):  # The user has put something there.
                own.lock_path.unlink(missing_ok=True)
                own.path.rmdir()

    def demote(self, name: str) -> None:
        self._move(self.run, self.of(name))

    def forget(self) -> None:
        """Deletes what is left of a race in which nothing was saved, and so nothing is lost."""
        if not self.run.race_path.exists():
            return
        with self._writing():
            for each in self.runs[:0:-1]:
                for path in (*each.run_files(), each.ledger_path, each.lock_path):
                    with suppress(OSError):
                        path.rmdir() if path.is_dir() else path.unlink()
                with suppress(OSError):
                    each.path.rmdir()
            with suppress(OSError):
                self.run.candidates_path.rmdir()
            for path in (self.table_path, self.figure_path, self.winner_path, self.run.race_path):
                path.unlink(missing_ok=True)

    def _move(self, source: RunFolder, target: RunFolder) -> None:
        with self._writing():
            target.path.mkdir(exist_ok=True)
            if source.run_files() and source.ledger_path.exists():  # The folder itself keeps its mark.
                shutil.copyfile(source.ledger_path, target.ledger_path)
            for path in source.run_files():
                path.replace(target.path / path.name)
            if source is not self.run:
                source.ledger_path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(self.path, error) from error


def describe_settings(candidate: Candidate, race: Race) -> str:
    """Those that the race chose."""
    own = (name for name in candidate.settings if name not in {*race.settings, *race.code})
    return " ".join(f"{name}={_as_flag(candidate.settings[name])}" for name in own)


def _as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _status(candidate: Candidate, race: Race) -> str:
    if candidate.problem:
        return "failed"
    return "won" if candidate.name == race.winner else "lost" if race.winner else "undecided"


def table_as_text(race: Race) -> str:
    steps = [step for _, step in race.rounds[: max(len(each.scores) for each in race.candidates)]]
    rows = [["candidate", *(f"at {step:,}" for step in steps), "settings"]]
    for each in (order := standings(race)):
        scores = list(map(str, each.scores)) + [""] * (len(steps) - len(each.scores))
        rows.append([each.name, *scores, describe_settings(each, race)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows]
    lines += [f"  {each.name} was dropped: {textwrap.shorten(each.problem, 200)}" for each in order if each.problem]
    return "\n".join(lines)


def write_table(folder: RaceFolder, race: Race, winner_steps: int) -> None:
    """Without pandas, which takes longer to import than a round takes on a small task."""
    header = ["candidate", "algorithm", "settings", "status", "training_steps", "other_steps", "score", "problem"]
    rows: list[list[Any]] = [[*header, *(f"score_at_{step}" for _, step in race.rounds)]]
    for each in standings(race):
        scores: list[Any] = [score.mean for score in each.scores]
        steps = [winner_steps if each.name == race.winner else each.step, each.spent - each.step]
        start = [each.name, each.algorithm, describe_settings(each, race), _status(each, race), *steps]
        blanks = [""] * (len(race.rounds) - len(scores))
        rows.append([*start, scores[-1] if scores else "", each.problem, *scores, *blanks])
    with replacing(folder.table_path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([map(as_spreadsheet_text, row) for row in rows])


def draw_race(folder: RaceFolder, race: Race, title: str) -> None:
    with importing():
        from matplotlib.ticker import EngFormatter

        figure, (training, judging) = panel_grid([f"{title}: in training", "As judged"])
    pens = pens_for(each.name for each in standings(race))
    for name, pen in pens.items():
        run, scores = folder.run if name == race.winner else folder.of(name), race.named(name).scores
        style: dict[str, Any] = {"color": pen.colour, "linestyle": pen.dashes, "linewidth": 1 + (name == race.winner)}
        if run.has_episodes:
            episodes = episode_columns(run.episodes_path)
            points = np.stack([episodes["step"], episodes["return"]], 1)
            parts = np.array_split(points, np.clip(len(points) // _EPISODES_IN_A_POINT, 1, _MOST_POINTS))
            training.plot(*np.array([part.mean(0) for part in parts]).T, marker=".", markersize=3, **style)
        judging.plot([score.step for score in scores], [score.mean for score in scores], marker="o", **style)
    for axes in (training, judging):
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    label_axes([training, judging], "Steps of each candidate", "Episode return")
    add_legend(figure, pens)
    add_caption(figure, "Training includes exploration. The judged scores chose the winner, and so flatter it.")
    write_atomically(folder.figure_path, render(figure, "png"))


def write_winner(folder: RaceFolder, algorithm: str, settings: Mapping[str, Any]) -> None:
    stored, code = split_settings(settings)
    notes = [f"The settings that won, for: canter train {algorithm} ENV --config {folder.winner_path.name}"]
    notes += [f"Pass your own {' and '.join(code)} again, beside this file."] * bool(code)
    with replacing(folder.winner_path) as temporary:
        write_settings_file(temporary, restore_settings(stored), {})
        temporary.write_bytes("".join(f"# {note}\n" for note in notes).encode() + temporary.read_bytes())
