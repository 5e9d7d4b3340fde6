"""`canter study`, `canter tune` and `canter report`."""

from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import canter
from canter.cli.parser import Parser
from canter.core.settings import Count, Settings
from canter.runs.settings import RunSettings
from canter.studies.settings import (
    MethodSettings,
    StudySettings,
    TuningSettings,
    VerdictSettings,
    launch_from_file,
    locating_errors,
    read_tuning_file,
)

if TYPE_CHECKING:
    from canter.studies.compare import Launch

_STUDY = 'A TOML file such as: algorithms = ["dqn", "ppo"], envs = ["CartPole-v1"], steps = "50k"'
_TUNING = 'A TOML file such as: algorithm = "dqn", env = "CartPole-v1", steps = "50k", and perhaps a [space] table'


def run_study(words: Sequence[str]) -> int:
    """Runs algorithms x environments x settings x seeds. The same command again skips what is finished."""
    parser = Parser("study", run_study.__doc__, file=_STUDY)
    parser.epilog = (
        "Each flag is also a key of the file, and so is each setting of `canter train`. A flag overrides the file, "
        "for every run. The folder is runs/ and the file's name, unless `out` names another."
    )
    parser.accept(RunSettings)
    parser.offer("The study", StudySettings)
    parser.offer("Seeds and scores", MethodSettings)
    arguments, typed = parser.read(words)
    return run_and_summarize(launch_from_file(arguments.file, typed))


def run_and_summarize(launch: "Launch") -> int:
    if launch.settings.dry_run:
        print(launch.listing())
        return 0
    launch.run()
    if launch.settings.index is None:
        print(launch.study())
    return 1 if launch.failures else 0


class TuneOptions(Settings):
    dry_run: bool = False  # Check the file and show the space, but start nothing.


def run_tune(words: Sequence[str]) -> int:
    """Searches for good settings, and tests the winner against the default. The same command again continues."""
    parser = Parser("tune", run_tune.__doc__, file=_TUNING)
    parser.epilog = (
        "Each flag is also a key of the file, and so is each setting of `canter train`, which then stays fixed. "
        "A flag overrides the file. The folder is runs/ and the file's name, unless `out` names another."
    )
    parser.accept(RunSettings)
    parser.offer("The tuning", TuningSettings)
    parser.offer("Checking", TuneOptions)
    arguments, typed = parser.read(words)
    values = read_tuning_file(arguments.file)

    from canter.studies.tuning.tune import Tuner

    given = values | typed
    with locating_errors(arguments.file, values, typed):
        options = TuneOptions(dry_run=given.pop("dry_run", False))
        tuner = Tuner(given.pop("algorithm"), given.pop("env", None), given.pop("space", None), given)
    print(tuner.listing() if options.dry_run else tuner.run())
    return 0


class ReportOptions(VerdictSettings):
    out: str | None = None  # The page to write. None: report.html in the folder.
    select: dict[str, Any] = field(default_factory=dict)  # Only runs with these settings, as in lr=1e-3 method=dqn,ppo.
    without: dict[str, Any] = field(default_factory=dict)  # Not the runs with these.
    best: Count | None = None  # Only so many settings of each algorithm: the best.
    by: Literal["mean", "median", "iqm", "area"] = "mean"  # What makes a setting best; area is under its curve.
    normalize: dict[str, Any] = field(default_factory=dict)  # The scores that count as 0 and 1: CartPole-v1=22,500.
    save: str | None = None  # A folder that also gets each table as CSV and each figure as a file.
    format: Literal["pdf", "svg", "png"] = "pdf"  # Of those figures.


def run_report(words: Sequence[str]) -> int:
    """Prints the verdict on any folder of runs, finished or not, and writes one HTML page of tables and figures."""
    parser = Parser("report", run_report.__doc__, folder="a study's folder, or any that holds runs")
    parser.epilog = "--against and --score default to what the study was run with. --against '' tests all pairs."
    parser.offer("Flags", ReportOptions)
    arguments, typed = parser.read(words)
    options = ReportOptions(**typed)
    for flag, needed in (("by", "best"), ("format", "save")):
        if flag in typed and needed not in typed:
            parser.error(f"--{flag} needs --{needed}")

    study = canter.Study(arguments.folder, normalize=options.normalize, against=options.against, score=options.score)
    study = study.select(**options.select).without(**options.without)
    study = study.best(options.best, by=options.by) if options.best else study
    written = [canter.report(study, options.out)]
    if options.save:
        study.save(options.save, options.format)
        written.append(Path(options.save))
    print(f"{study}\n\nWrote {' and '.join(map(str, written))}")
    return 0
