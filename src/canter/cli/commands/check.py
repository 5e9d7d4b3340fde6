"""`canter check`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from canter.agents.registry import algorithms_that_fit
from canter.cli import print_json, print_rows
from canter.cli.parser import Parser
from canter.core.errors import SettingError, suggestion
from canter.core.settings import Positive, Settings, settings_of
from canter.envs.codec.spaces import describe_leaf, describe_part
from canter.envs.diagnosis import Diagnosis, Scale, diagnose
from canter.envs.factory import EnvFactory
from canter.envs.options import OPTION_SETTINGS
from canter.envs.teams.team import name_some
from canter.runs.settings import RunSettings

_OF_THE_ENV = ["env_kwargs", "wrappers", *OPTION_SETTINGS]


class CheckOptions(Settings):
    seconds: Positive = 3.0  # The longest that it plays.
    json: bool = False  # Print JSON.


def run_check(words: Sequence[str]) -> int:
    """Plays an environment at random for a few seconds, and reports what it finds. Exits with 1 if it has faults."""
    parser = Parser(
        "check", run_check.__doc__, env="a Gymnasium or PettingZoo id, or your own as file.py:name or module:name"
    )
    parser.offer("Flags", CheckOptions)
    parser.offer("The environment, as for training", RunSettings, _OF_THE_ENV)
    arguments, typed = parser.read(words)
    valid = [*settings_of(CheckOptions), *_OF_THE_ENV]
    if name := next((name for name in typed if name not in valid), None):
        raise SettingError(f"check has no setting {name!r}.{suggestion(name, valid)} `canter check --help` lists them.")
    settings = RunSettings(**{name: typed.pop(name) for name in _OF_THE_ENV if name in typed})
    options = CheckOptions(**typed)

    source = EnvFactory(arguments.env, settings.env_kwargs, settings.wrappers)
    found = diagnose(source, dataclasses.replace(settings.env_options, float64_keys=None), seconds=options.seconds)
    fitting = [algorithms_that_fit(spaces) for spaces in found.all_spaces.values()] or [[]]
    algorithms = [name for name in fitting[0] if all(name in each for each in fitting)]
    if options.json:
        print_json(_document(found, algorithms))
    else:
        verdict = f"{_count(found.faults, 'fault')}, {_count(found.warnings, 'warning')}"
        print_rows(f"{found.name}: {verdict}", _rows(found, algorithms))
    return 1 if found.faults else 0


def _document(found: Diagnosis, algorithms: list[str]) -> dict[str, Any]:
    derived = {"episodes_end": found.episodes_end, "random_return": found.random_return, "algorithms": algorithms}
    return dataclasses.asdict(found) | derived


def _rows(found: Diagnosis, algorithms: list[str]) -> Iterator[tuple[str, str]]:
    for prefix, spaces in found.all_spaces.items():
        if group := found.groups.get(prefix[:-1]):
            yield "group", f"{prefix[:-1]}: {name_some(group.agents)}"
        seen = {leaf: _seen(found.scales.get(prefix + leaf.name)) for leaf in spaces.leaves}
        leaves = (f"{leaf.name}: {describe_leaf(leaf)}{scale}" for leaf, scale in seen.items())
        yield "observation", "\n".join(leaves)
        pointer = f", which points to an entity of {spaces.points_to}" * bool(spaces.points_to)
        yield "action", "\n".join(f"{part.name}: {describe_part(part)}{pointer}" for part in spaces.parts)
        share = "" if found.legal_share is None else f"; {found.legal_share:.0%} of actions are legal on average"
        yield "mask", f"found{share}" if spaces.masked else "none"
    if found.reward:
        yield "reward", _seen(found.reward).removeprefix("; ")
    if count := len(found.returns):
        endings = f"{found.terminations:,} terminated and {count - found.terminations:,} truncated"
        yield "episodes", f"{sum(found.lengths) / count:,.1f} steps on average; {endings}"
        yield "random return", f"{found.random_return:,.4g}"
        yield from (
            (f"random {name}", f"{sum(totals) / count:,.4g} an episode") for name, totals in found.totals.items()
        )
    if found.seeding_repeats is not None:
        resumes = {True: "; a run resumes exactly", False: "; a resume is not exact", None: ""}[found.resumes_exactly]
        yield "seeding", ("repeats" if found.seeding_repeats else "does not repeat") + resumes
    if found.compiles is not None:
        yield "tensors", "it compiles" if found.compiles else "it does not compile, and so runs more slowly"
    if found.steps_per_second:
        alone = "" if found.compiles is None else " for one copy, a step at a time"
        yield "speed", f"{found.steps_per_second:,.0f} steps a second{alone}"
    if found.all_spaces:
        yield "algorithms", ", ".join(algorithms)
    yield from (("warning", warning) for warning in found.warnings)
    yield from (("FAULT", fault) for fault in found.faults)


def _seen(scale: Scale | None) -> str:
    if scale is None:
        return ""
    return f"; from {scale.low:,.4g} to {scale.high:,.4g}, mean {scale.mean:,.3g}, deviation {scale.std:,.3g}"


def _count(items: list[str], noun: str) -> str:
    return f"{len(items) or 'no'} {noun}{'s' * (len(items) != 1)}"
