"""Rewrites canter/keywords.pyi, from which editors know the keywords of `train`, `compare` and `Learner`.

Each keyword is spelled out, since Jedi does not look into `**settings: Unpack[...]`.
"""

import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import canter
from canter.agents.registry import ALGORITHMS, AUTO
from canter.core.schedule import Schedule
from canter.core.settings import Setting, Settings, meanings_of, settings_of
from canter.runs.settings import RunSettings
from canter.studies.auto.settings import AutoSettings
from canter.studies.settings import MethodSettings, StudySettings

STUB = Path(__file__).parents[1] / "src/canter/keywords.pyi"
HEAD = '''"""For editors alone. `make docs` writes it from the settings dataclasses, so edit those."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, final, overload

from gymnasium import Space

from canter.agents.agent import Agent
from canter.core.schedule import Schedule
from canter.studies.reporting.study import Study
from canter.training import learner
from canter.training.callbacks import Callback
from canter.training.wrap_up import Run

@final
class NoSuchSetting:
    """Nothing is of this type, so a checker points at a keyword that no built-in algorithm has."""

_Own: TypeAlias = type[Agent] | Callable[..., Any] | Literal["random"]
'''
SPELLED_WITH_K = re.compile(r"steps|updates|capacity|window")  # Counts that people write as "100k" or 1e6.
MOST_NAMED = 3
OF_A_FILE = re.compile(r"folder|file")


class Keyword(NamedTuple):
    kinds: list[str]  # The members of a union.
    meaning: str


Keywords = dict[str, Keyword]
COMMON = {
    "config": Keyword(["str", "Path", "None"], "A TOML file of settings, which the keywords override."),
    "callbacks": Keyword(["Iterable[Callback]", "None"], "Your own code, which is called during training."),
}
GRID = {"grid": Keyword(["Mapping[str, Any]", "None"], "A list of values for each setting that varies.")}


def accepted(kind: Any, name: str, meaning: str) -> list[str]:
    """What a program would pass for this type. `coerce` also takes any of them as text, for the sake of flags."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)

    def union(kinds: Iterable[Any]) -> list[str]:
        return merged(accepted(each, name, meaning) for each in kinds if each is not ...) or ["Any"]

    if origin is Annotated:
        return union(arguments[:1])
    if origin in (types.UnionType, typing.Union):
        return union(arguments)
    if origin is Literal:
        return [f"Literal[{value!r}]" for value in arguments] + ["bool"] * ({"on", "off"} <= set(arguments))
    if origin in (tuple, list):
        return merged([[f"Iterable[{spelled(union(arguments))}]"], union(arguments)])
    if origin is dict:
        return [f"Mapping[str, {spelled(union(arguments[1:]))}]"]
    return {
        type(None): ["None"],
        bool: ["bool"],
        int: ["int", "float", "str"] if SPELLED_WITH_K.search(name) else ["int"],
        float: ["float"],
        str: ["str", "PathLike[str]"] if OF_A_FILE.search(meaning) else ["str"],
        Schedule: ["float", "str", "Schedule"],
        Callable: ["Callable[..., Any]", "str"],
    }.get(origin, ["Any"])


def merged(unions: Iterable[list[str]]) -> list[str]:
    kinds = list(dict.fromkeys(kind for union in unions for kind in union))
    return ["Any"] if "Any" in kinds else kinds


def spelled(kinds: list[str]) -> str:
    values = [kind.removeprefix("Literal[")[:-1] for kind in kinds if kind.startswith("Literal[")]
    others = sorted((kind for kind in kinds if not kind.startswith("Literal[")), key=lambda kind: kind == "None")
    return " | ".join([f"Literal[{', '.join(values)}]"] * bool(values) + others)


def keywords_of(*owners: type[Settings], without: Iterable[str] = ()) -> Keywords:
    """A name that several have takes what any of them takes, and the first one's meaning."""
    found: dict[str, list[tuple[Setting, str]]] = {}
    for owner in owners:
        meanings = meanings_of(owner)
        for name, setting in settings_of(owner).items():
            found.setdefault(name, []).append((setting, meanings[name]))
    return {
        name: Keyword(merged(accepted(setting.kind, name, meaning) for setting, meaning in each), each[0][1])
        for name, each in found.items()
        if name not in without
    }


def keywords_of_agents() -> Keywords:
    """Algorithms may mean different things by one name, so each meaning says whose it is."""
    owners = {algorithm: entry.load().Settings for algorithm, entry in ALGORITHMS.items()}
    users: dict[str, dict[str, list[str]]] = {}
    for algorithm, owner in owners.items():
        for name, meaning in meanings_of(owner).items():
            users.setdefault(name, {}).setdefault(meaning, []).append(algorithm)

    def whose(algorithms: list[str]) -> str:
        listed = ", ".join(algorithms[:MOST_NAMED]) + " and others" * (len(algorithms) > MOST_NAMED)
        return f"For {listed}: " * (len(algorithms) < len(owners) / 2)

    return {
        name: keyword._replace(meaning=" ".join(whose(each) + meaning for meaning, each in users[name].items()))
        for name, keyword in keywords_of(*owners.values()).items()
    }


def overload(name: str, first: list[str], keywords: Keywords, rest: str, result: str, original: Any) -> str:
    parameters = [*first, "*", *(f"{key}: {spelled(each.kinds)} = ..." for key, each in keywords.items()), f"**{rest}"]
    meanings = (f":param {key}: {each.meaning}".replace("\\", "\\\\") for key, each in keywords.items() if each.meaning)
    listed = textwrap.indent("".join(f"{each},\n" for each in parameters), "    ")
    text = textwrap.indent("\n".join([f'"""{inspect.getdoc(original)}\n', *meanings, '"""']), "    ")
    return f"@overload\ndef {name}(\n{listed}) -> {result}:\n{text}\n"


def overloads(
    name: str, first: str, kinds: tuple[str, str], result: str, original: Any, shared: Keywords, built_in: Keywords
) -> Iterator[str]:
    """A class of the user's may add settings and give others a new type, so it is held only to the `shared` ones."""
    named, own = (first.format(kind).split("; ") for kind in kinds)
    yield overload(name, named, shared | built_in, "unknown: NoSuchSetting", result, original)
    yield overload(name, own, shared, "settings: Any", result, original)


def stub() -> str:
    of_runs, of_agents = keywords_of(RunSettings) | COMMON, keywords_of_agents()
    of_studies = keywords_of(StudySettings, MethodSettings, RunSettings, without=["seed", "stop_after_seconds"])
    of_studies |= GRID | COMMON | {"dry_run": of_studies["dry_run"]._replace(kinds=["Literal[False]"])}

    def by_name(*names: str) -> tuple[str, str]:
        return f"Literal[{', '.join(map(repr, names))}] | str", "type[Agent]"

    train = overloads(
        "train",
        "algorithm: {}; env: Any = None",
        by_name(AUTO, *ALGORITHMS),
        "Run",
        canter.train,
        of_runs,
        of_agents | keywords_of(AutoSettings, without=of_runs),
    )
    compare = overloads(
        "compare",
        "algorithms: {}; envs: Any = None",
        ("object", "_Own | Sequence[_Own] | Mapping[str, _Own | Mapping[str, Any]]"),
        "Study",
        canter.compare,
        of_studies,
        of_agents,
    )
    listing = "def compare(algorithms: object, envs: Any = None, *, dry_run: Literal[True], **settings: Any) -> None"
    init = overloads(
        "__init__",
        "self; algorithm: {}; observation_space: Space[Any]; action_space: Space[Any]",
        by_name(*ALGORITHMS),
        "None",
        canter.Learner,
        of_runs,
        of_agents,
    )
    members = textwrap.indent("\n".join([f'"""{inspect.getdoc(canter.Learner)}\n"""\n', *init]), "    ")
    return "\n".join(
        [HEAD, *train, *compare, f"@overload\n{listing}: ...\n", f"class Learner(learner.Learner):\n{members}"]
    )


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
