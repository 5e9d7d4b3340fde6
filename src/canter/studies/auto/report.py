"""Reports a race: as a printed table, as candidates.csv and candidates.png, and as the winner's settings file."""

import csv
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.analysis.formatting import Sheet
from canter.analysis.style import add_caption, add_legend, label_axes, panel_grid, pens_for, render
from canter.core.code import importing
from canter.core.serialization import as_spreadsheet_text
from canter.runs.config_file import restore_settings, split_settings
from canter.runs.files import replacing, write_atomically
from canter.runs.log_tables import episode_columns
from canter.studies.auto.folder import RaceFolder
from canter.studies.auto.race import Candidate, Race, standings
from canter.studies.settings import write_winning_settings

_MOST_POINTS, _EPISODES_IN_A_POINT = 30, 16  # Of a curve of training.


def _describe_settings(candidate: Candidate, race: Race) -> str:
    """The settings that are the candidate's own, and not fixed by the user."""
    own = (name for name in candidate.settings if name not in {*race.settings, *race.code})
    return " ".join(f"{name}={_as_flag(candidate.settings[name])}" for name in own)


def _as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _status(candidate: Candidate, race: Race) -> str:
    if candidate.problem:
        return "failed"
    return "won" if candidate.name == race.winner else "lost" if race.winner else "undecided"


def table_as_text(race: Race, heading: str) -> str:
    steps = [step for _, step in race.rounds[: max(len(each.scores) for each in race.candidates)]]
    order, header = standings(race), ["candidate", *(f"at {step:,}" for step in steps), "settings"]
    rows = [
        [each.name, *map(str, each.scores), *[""] * (len(steps) - len(each.scores)), _describe_settings(each, race)]
        for each in order
    ]
    dropped = [f"  {each.name} was dropped: {textwrap.shorten(each.problem, 200)}" for each in order if each.problem]
    return "\n".join([str(Sheet(heading, header, rows)), *dropped])


def write_table(folder: RaceFolder, race: Race, winner_steps: int) -> None:
    """Without pandas, which takes longer to import than a round takes on a small task."""
    header = ["candidate", "algorithm", "settings", "status", "training_steps", "other_steps", "score", "problem"]
    rows: list[list[Any]] = [[*header, *(f"score_at_{step}" for _, step in race.rounds)]]
    for each in standings(race):
        scores: list[Any] = [score.mean for score in each.scores]
        steps = [winner_steps if each.name == race.winner else each.step, each.spent - each.step]
        start = [each.name, each.algorithm, _describe_settings(each, race), _status(each, race), *steps]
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
    note = f"The settings that won, for: canter train {algorithm} ENV --config {folder.winner_path.name}"
    write_winning_settings(folder.winner_path, restore_settings(stored), [note], code)
