"""`canter train` and `canter resume`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.agents.registry import ALGORITHMS, AUTO, OFFLINE, find_algorithm, is_auto
from canter.cli.commands.studies import run_and_summarize
from canter.cli.parser import Parser, agent_groups, flag_of, run_groups
from canter.cli.stored import code_among, env_as_code
from canter.core.errors import CanterError, SettingError
from canter.core.settings import Code, Settings, settings_of
from canter.runs.settings import CHANGEABLE, DATA, RunSettings
from canter.studies.settings import MethodSettings, StudySettings

_OF_STUDIES = (settings_of(StudySettings) | settings_of(MethodSettings)).keys() - settings_of(RunSettings).keys()


class TrainOptions(Settings):
    config: str | None = None  # A TOML file of settings, such as a run's config.toml. Flags override it.


def run_train(words: Sequence[str]) -> int:
    """Trains an algorithm on an environment. The same command with the same --out continues the run."""
    parser = Parser(
        "train",
        run_train.__doc__,
        algorithm=f"{AUTO}, which chooses for you; {', '.join(ALGORITHMS)}, or your own as file.py:Class",
        env="a Gymnasium or PettingZoo id, or your own as file.py:name or module:name; several make a curriculum; "
        "none to learn from --data alone",
    )
    if any(word.partition("=")[0] in ("--data", "--config") for word in words):
        parser.spare_last()
    parser.repeat_last(r":|[-_]v\d+")
    parser.epilog = (
        "Defaults are in brackets. A preset for the environment (see `canter list`) comes before all but those of your "
        "own class, and a run that is continued keeps its own values."
    )
    for accepted in (TrainOptions, StudySettings, MethodSettings, RunSettings):
        parser.accept(accepted)
    if positionals := parser.peek(words)[0]:
        from canter.agents.settings import AgentSettings

        parser.accept(AgentSettings)  # So that the value of an early --encoder is not taken for the algorithm.
        positionals = parser.peek(words)[0]
    hidden: Collection[str] = ()
    if positionals and is_auto(positionals[0]):
        hidden = _offer_auto(parser)
    elif positionals:
        settings = find_algorithm(positionals[0]).Settings
        for title, names in agent_groups(settings).items():
            parser.offer(title, settings, names)
    else:
        parser.epilog += " `canter train ALGORITHM --help` adds the settings of that algorithm."
    for title, names in run_groups().items():
        parser.offer(title, RunSettings, [name for name in names if name not in hidden])
    parser.offer("Settings file", TrainOptions)
    parser.offer("Several runs, as with `canter study`", MethodSettings, ["seeds"], defaults=False)
    if "vectorize" not in hidden:
        parser.offer("Several runs in one process", StudySettings, ["vectorize"])

    arguments, typed = parser.read(words)
    if "seeds" in typed:
        from canter.studies.compare import Launch

        return run_and_summarize(Launch([arguments.algorithm], arguments.env and [arguments.env], typed))
    of_algorithm = hidden or settings_of(find_algorithm(arguments.algorithm).Settings).keys()
    if misplaced := (_OF_STUDIES & typed.keys()) - set(of_algorithm):
        raise SettingError(f"{flag_of(min(misplaced))} is for several runs. Add --seeds N, or leave it out.")
    file = typed.pop("config", None)
    return train_and_summarize(arguments.algorithm, arguments.env, typed, file)


def _offer_auto(parser: Parser) -> Collection[str]:
    """Gives the names that it has listed."""
    from canter.studies.auto.portfolio import RACED_ALGORITHMS
    from canter.studies.auto.settings import AutoSettings

    for name in (*RACED_ALGORITHMS, *OFFLINE):
        parser.accept(find_algorithm(name).Settings)
    parser.offer("The race", AutoSettings)
    parser.epilog = (
        f"It also takes the settings of {', '.join(RACED_ALGORITHMS)}. One that you give is fixed for all "
        "candidates, and rules out those that it does not fit."
    )
    return settings_of(AutoSettings).keys()


def train_and_summarize(algorithm: str, env: str | None, settings: Mapping[str, Any], file: str | Path | None) -> int:
    from canter.core.ranks import launched_rank
    from canter.runs.config import resolve_config
    from canter.studies.train import train

    if is_auto(algorithm):
        from canter.studies.auto.auto import given_for

        prints_summary = given_for(settings, file, env is None).values.get("progress", True)
    else:
        prints_summary = resolve_config(algorithm, env, settings, file).run.progress
    finished = train(algorithm, env, config=file, **settings)
    if not prints_summary and launched_rank() == 0:
        print(finished.summary)
    return 0


class OwnCode(Settings):
    algorithm: Code | None = None  # The run's algorithm.
    env: Code | None = None  # The run's environment.
    eval_env: Code | None = None  # The environment that it is evaluated on.
    wrappers: tuple[Code, ...] = ()  # Its wrappers, in order.
    encoder: Code | None = None  # Its encoder.
    teacher: Code | None = None  # Its teacher.
    data: str | None = None  # Its data, if they have moved.
    allow_code_change: bool = False  # Continue although that code was edited.


def run_resume(words: Sequence[str]) -> int:
    """Continues a run from its last checkpoint. Code that the run's files name is never executed: name yours again."""
    parser = Parser("resume", run_resume.__doc__, folder="the run's folder")
    changeable = [
        name for name in settings_of(RunSettings) if name in {*CHANGEABLE, "stop_after_seconds", "updates"} - {"preset"}
    ]
    parser.offer("Settings that may change", RunSettings, changeable, defaults=False)
    parser.offer("Your own code, if the run used any", OwnCode, defaults=False)
    arguments, typed = parser.read(words)
    if "out" in typed:
        raise SettingError("A run resumes in its own folder, so --out does not apply. Copy the folder first.")

    from canter.runs.config_file import checkpointed_config, read_config, require_code, write_config
    from canter.runs.folder import RunFolder

    folder = RunFolder(Path(arguments.folder).expanduser())
    of_this_start = {"out": str(folder.path), "restart": False, "allow_code_change": False}  # Never the file's.
    if folder.race_path.exists():
        from canter.studies.auto.race import Race

        race = Race.read(folder.race_path)
        env = _env_to_resume(race.env, race.env_is_id, race.code, typed, folder.path)
        return train_and_summarize(typed.pop("algorithm", AUTO), env, of_this_start | typed, None)
    if not folder.config_path.is_file():
        if (copy := checkpointed_config(folder.checkpoints_path)) is None:
            raise CanterError(
                f"There is no run in {folder.path}: it has no {folder.config_path.name} and no checkpoint. "
                "Name a run's folder, or start a run with `canter train`."
            )
        write_config(folder.config_path, *copy)
    stored, record = read_config(folder.config_path)
    if record.env == "Learner" and not record.env_is_id:
        raise CanterError(
            f"{folder.path} is the run of a Learner, which only your own loop can step. "
            f"Run that program again with out={str(folder.path)!r}."
        )
    code = record.code if record.algorithm in ALGORITHMS else {"algorithm": record.algorithm} | record.code
    env = _env_to_resume(record.env, record.env_is_id, code, typed, folder.path)
    algorithm = typed.pop("algorithm", record.algorithm)
    known = settings_of(RunSettings) | settings_of(find_algorithm(algorithm).Settings)
    require_code(code_among(stored, known), typed, folder.path)
    return train_and_summarize(algorithm, env, of_this_start | typed, folder.config_path)


def _env_to_resume(env: str, is_id: bool, code: dict[str, str], typed: dict[str, Any], path: Path) -> Any:
    """Takes it out of `typed`, which must name it again if it is code, and all other `code`. None for a run on data."""
    from canter.runs.config_file import require_code

    is_offline = env == DATA and not is_id
    require_code(code if is_offline else code | env_as_code(env, is_id), typed, path)
    return None if is_offline else typed.pop("env", env)
