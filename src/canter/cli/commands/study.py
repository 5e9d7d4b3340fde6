"""Runs algorithms x environments x settings x seeds. The same command again skips what is finished."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from canter.cli.parser import Parser
from canter.runs.settings import RunSettings
from canter.studies.settings import MethodSettings, StudySettings
from canter.studies.study_file import launch_from_file

if TYPE_CHECKING:
    from canter.studies.compare import Launch

_EXAMPLE = 'A TOML file such as: algorithms = ["dqn", "ppo"], envs = ["CartPole-v1"], steps = "50k"'


def run(words: Sequence[str]) -> int:
    parser = Parser("study", __doc__, file=_EXAMPLE)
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
