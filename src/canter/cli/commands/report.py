"""Prints the verdict on any folder of runs, finished or not, and writes one HTML page with its tables and figures."""

from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, Literal

import canter
from canter.cli.parser import Parser
from canter.core.settings import Count, Settings


class Options(Settings):
    out: str | None = None  # The page to write. None: report.html in the folder.
    select: dict[str, Any] = field(default_factory=dict)  # Only runs with these settings, as in lr=1e-3 method=dqn,ppo.
    without: dict[str, Any] = field(default_factory=dict)  # Not the runs with these.
    best: Count | None = None  # Only so many settings of each algorithm: the best.
    by: Literal["mean", "median", "iqm", "area"] = "mean"  # What makes a setting best; area is under its curve.
    normalize: dict[str, Any] = field(default_factory=dict)  # The scores that count as 0 and 1: CartPole-v1=22,500.
    save: str | None = None  # A folder that also gets each table as CSV and each figure as a file.
    format: Literal["pdf", "svg", "png"] = "pdf"  # Of those figures.


def run(words: Sequence[str]) -> int:
    parser = Parser("report", __doc__, folder="a study's folder, or any that holds runs")
    parser.offer("Flags", Options)
    arguments, typed = parser.read(words)
    options = Options(**typed)
    for flag, needed in (("by", "best"), ("format", "save")):
        if flag in typed and needed not in typed:
            parser.error(f"--{flag} needs --{needed}")

    study = canter.Study(arguments.folder, normalize=options.normalize).select(**options.select)
    study = study.without(**options.without)
    study = study.best(options.best, by=options.by) if options.best else study
    written = [canter.report(study, options.out)]
    if options.save:
        study.save(options.save, options.format)
        written.append(Path(options.save))
    print(f"{study}\n\nWrote {' and '.join(map(str, written))}")
    return 0
