"""Searches for good settings, and tests the winner against the default. The same command again continues."""

from collections.abc import Sequence

from canter.cli.parser import Parser
from canter.core.settings import Settings
from canter.runs.settings import RunSettings
from canter.studies.study_file import locating_errors, read_tuning_file
from canter.studies.tuning.settings import TuningSettings

_EXAMPLE = 'A TOML file such as: algorithm = "dqn", env = "CartPole-v1", steps = "50k", and perhaps a [space] table'


class Options(Settings):
    dry_run: bool = False  # Check the file and show the space, but start nothing.


def run(words: Sequence[str]) -> int:
    parser = Parser("tune", __doc__, file=_EXAMPLE)
    parser.epilog = (
        "Each flag is also a key of the file, and so is each setting of `canter train`, which then stays fixed. "
        "A flag overrides the file. The folder is runs/ and the file's name, unless `out` names another."
    )
    parser.accept(RunSettings)
    parser.offer("The tuning", TuningSettings)
    parser.offer("Checking", Options)
    arguments, typed = parser.read(words)
    values = read_tuning_file(arguments.file)

    from canter.studies.tuning.tune import Tuner

    given = values | typed
    with locating_errors(arguments.file, values, typed):
        options = Options(dry_run=given.pop("dry_run", False))
        tuner = Tuner(given.pop("algorithm"), given.pop("env"), given.pop("space", None), given)
    print(tuner.listing() if options.dry_run else tuner.run())
    return 0
