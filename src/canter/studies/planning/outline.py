"""A study as its author wrote it: methods, environments and the layers of settings that apply where they meet."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Self

from gymnasium.envs.registration import EnvSpec

from canter.agents.agent import Agent
from canter.agents.registry import ALGORITHMS, AUTO, algorithm_name, find_algorithm
from canter.core.code import describe, load_object, unqualified
from canter.core.errors import SettingError, suggestion
from canter.core.settings import settings_of
from canter.envs.curriculum import split_tasks
from canter.runs.settings import DATA, RunSettings
from canter.studies.settings import MethodSettings, StudySettings

MOST_RUNS = 100_000


@dataclass(frozen=True)
class Layer:
    """What one table of a study says: the settings that it fixes, and those that it varies."""

    values: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)  # `env_kwargs.size` varies one entry of a table.

    @classmethod
    def of(cls, table: Mapping[str, Any], place: str) -> Self:
        values = _keyed(table, place)
        axes = values.pop("grid", None)
        grid = {} if axes is None else dict(_axes(_keyed(axes, f"The grid of {place}"), place))
        for name in (*values, *grid):
            if name == "seed":
                raise SettingError("seed= is for one run. A study takes seeds=5 for seeds 0 to 4, or seeds=[3, 7].")
            if name in settings_of(StudySettings):
                raise SettingError(f"{name} applies to the whole study. In a file, put it above the first [table].")
            if name in grid and name in (*settings_of(MethodSettings), "config"):
                raise SettingError(f"A grid cannot vary {name}. In a file, put it above [grid].")
            if name in grid and name in values:
                raise SettingError(f"{name} is both fixed and in the grid of {place}. Keep one of them.")
        if _is_list(values.get("seeds")):
            values["seeds"] = _listed(values["seeds"])
        return cls(values, grid)

    def __or__(self, later: "Layer") -> "Layer":
        """The later layer overrides each setting that it has, whether it fixes that or varies it."""
        entries = {f"{name}.{key}" for name, each in later.values.items() if isinstance(each, Mapping) for key in each}
        kept = {name: axis for name, axis in self.grid.items() if name not in later.values and name not in entries}
        return Layer(_merged(self.values, later.values), kept | later.grid)

    def only(self, names: Iterable[str]) -> "Layer":
        wanted = set(names)
        return Layer(
            {name: value for name, value in self.values.items() if name in wanted},
            {name: axis for name, axis in self.grid.items() if name.partition(".")[0] in wanted},
        )

    @property
    def seeds(self) -> range | tuple[int, ...]:
        seeds = MethodSettings(**self.only(["seeds"]).values).seeds
        return range(seeds) if isinstance(seeds, int) else seeds

    def points(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each combination of the grid's values, and all the settings there."""
        for combination in itertools.product(*self.grid.values()):
            point, values = dict(zip(self.grid, combination, strict=True)), self.values
            for name, value in point.items():
                table, dot, key = name.partition(".")
                values = _merged(values, {table: {key: value} if dot else value})
            yield point, values


@dataclass(frozen=True)
class Pairing:
    """One method on one environment."""

    method: str
    position: int  # Of the method in the study.
    algorithm: type[Agent] | None  # None for a baseline.
    policy: Callable[..., Any] | None  # Of a baseline; None acts at random.
    env_label: str
    env: Any
    layer: Layer


# The settings of a run that shape the episodes on which it is scored. They apply to baselines too.
ENV_SETTINGS = (
    *("env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "allow_normalizing_wrappers", "seed_globals"),
    *("eval_opponent", "cost_limit", "reward_weights", "points_to", "masks"),
    *("late_reward", "info_keys", "drop_keys", "layouts", "capacity", "mission"),  # A late reward, and what it sees.
)
_BASELINE_SETTINGS = (*settings_of(MethodSettings), *ENV_SETTINGS, "config")


def outline(algorithms: Any, envs: Any, shared: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[Pairing]:
    """Each method with each of its environments. The runs are counted without expanding any grid."""
    pairings, runs = [], 0
    for pairing in _pairings(algorithms, envs, Layer.of(shared, "the study"), Layer.of(overrides, "the command")):
        pairings.append(pairing)
        runs += len(pairing.layer.seeds) * math.prod(map(len, pairing.layer.grid.values()))
        if runs > MOST_RUNS:
            raise SettingError(
                f"The study has at least {min(runs, 10**15):,} runs, past the limit of {MOST_RUNS:,}. "
                "Use fewer seeds or a smaller grid, or search the settings with `canter tune`."
            )
    # A method that learns refuses an unknown setting itself, but baselines would pass over it.
    if all(pairing.algorithm is None for pairing in pairings):
        known = [*settings_of(RunSettings), *_BASELINE_SETTINGS, *settings_of(StudySettings), "grid"]
        for name in sorted({*shared, *overrides} - {*known}):
            raise SettingError(f"Fixed policies have no setting {name!r}.{suggestion(name, known)}")
    return pairings


def _pairings(algorithms: Any, envs: Any, shared: Layer, overrides: Layer) -> Iterator[Pairing]:
    study_envs = {} if envs is None else _labelled(envs, "env", _env_label)
    for position, (method, table) in enumerate(_labelled(algorithms, "algorithm", _method_label).items()):
        algorithm, policy = _algorithm_or_policy(table.pop("algorithm", method))
        own_envs = _own_envs(table.pop("envs"), study_envs) if "envs" in table else dict.fromkeys(study_envs)
        if not own_envs and "data" in {*table, *shared.values, *shared.grid, *overrides.values}:
            own_envs = {DATA: {"env": None}}
        if not own_envs:
            raise SettingError(f'{method} has no environment. Give the study some, as in envs = ["CartPole-v1"].')
        on = _table(table.pop("on", {}), f"`on` of {method}")
        for unknown in on.keys() - own_envs.keys():
            raise SettingError(
                f"{method} has settings on {unknown!r}, where it does not run.{suggestion(unknown, own_envs)}"
            )
        of_method = Layer.of(table, method)
        for label, own_table in own_envs.items():
            of_study, of_own = dict(study_envs.get(label, {})), dict(own_table or {})
            env = of_own.pop("env", of_study.pop("env", label))
            place = f"{method} on {label}"
            own = of_method | Layer.of(of_own, place) | Layer.of(on.get(label, {}), place)
            layer = shared | Layer.of(of_study, label) | own | overrides
            if algorithm is None:
                for name in (*own.values, *own.grid):
                    if name.partition(".")[0] not in _BASELINE_SETTINGS:
                        raise SettingError(f"{method} is a fixed policy, so {name} cannot apply to it. Remove that.")
                layer = layer.only(_BASELINE_SETTINGS)
            yield Pairing(method, position, algorithm, policy, label, env, layer)


def _own_envs(given: Any, labels: Container[str]) -> dict[str, dict[str, Any]]:
    """One of the study's labels stands for itself, even if it looks like a curriculum or like `file.py:name`."""

    def is_label(each: Any) -> bool:
        return isinstance(each, str) and each in labels

    listed = [given] if is_label(given) else given
    return _labelled(listed, "env", lambda each: each if is_label(each) else _env_label(each))


def _labelled(given: Any, key: str, label_of: Callable[[Any], str]) -> dict[str, dict[str, Any]]:
    """A table for each label. One that lacks `key` stands for what its label names."""
    if isinstance(given, Mapping):
        tables = {
            label: _keyed(each, str(label)) if isinstance(each, Mapping) else {key: each}
            for label, each in given.items()
        }
    else:
        tables = {}
        for each in split_tasks(given):
            if isinstance(each, Mapping):
                raise SettingError(
                    f'{key}s with settings of their own need labels: {{"label": {{"{key}": ...}}}} in Python, '
                    f"or [{key}s.label] in a file."
                )
            if (label := label_of(each)) in tables:
                raise SettingError(f'Two of the {key}s are called {label!r}. Label them, as in {{"label": ...}}.')
            tables[label] = {} if isinstance(each, str) and each == label else {key: each}
    if not tables:
        raise SettingError(f"The list of {key}s is empty: give at least one.")
    for label in tables:
        if not (isinstance(label, str) and label.strip()):
            raise SettingError(f"{label!r} cannot label one of the {key}s. Use some text.")
        is_number = isinstance(given, Mapping) and isinstance(given[label], int | float)
        if is_number or label in ("seeds", "steps", "grid", "envs", "out"):
            raise SettingError(f"{label} is among the {key}s. In a file, put it above the first [table].")
    return tables


def _algorithm_or_policy(given: Any) -> tuple[type[Agent] | None, Callable[..., Any] | None]:
    if isinstance(given, str) and given.lower() == "random":
        return None, None
    found = load_object(given) if isinstance(given, str) and ":" in given else given
    if isinstance(found, str) and found.lower() not in (AUTO, *ALGORITHMS):
        raise SettingError(
            f"There is no algorithm {found!r}.{suggestion(found, [*ALGORITHMS, 'random'])} Choose from `canter list`, "
            'or name your own as file.py:name. Under a label of your own, say which it is: algorithm = "dqn".'
        )
    if isinstance(found, type) and not issubclass(found, Agent):
        raise SettingError(f"{found.__name__} does not derive from canter.Agent. For a fixed policy, give an instance.")
    if callable(found) and not isinstance(found, type):
        return None, found
    return find_algorithm(found), None


def _method_label(given: Any) -> str:
    algorithm, policy = _algorithm_or_policy(given)
    if algorithm is not None:
        return short_name(algorithm_name(algorithm))
    return "random" if policy is None else short_name(given)


def _env_label(given: Any) -> str:
    return DATA if given is None else " then ".join(map(short_name, split_tasks(given)))


def short_name(given: Any) -> str:
    """Its name without the file or module, which depends on how a program was started."""
    if isinstance(given, EnvSpec):
        return given.id
    name = given if isinstance(given, str) else describe(given.func if isinstance(given, functools.partial) else given)
    return unqualified(name)


def _axes(grid: Mapping[str, Any], place: str) -> Iterator[tuple[str, list[Any]]]:
    for name, given in grid.items():
        axes = {f"{name}.{key}": each for key, each in given.items()} if isinstance(given, Mapping) else {name: given}
        for axis, values in axes.items():
            if not (_is_list(values) and (listed := _listed(values))):
                raise SettingError(
                    f"In the grid of {place}, {axis} is {values!r:.80} and not a list of values. "
                    "A fixed setting goes outside the grid: in a file, above it."
                )
            yield axis, listed


def _is_list(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | Set)


def _listed(values: Iterable[Any]) -> list[Any]:
    """Cut off just past the limit on runs, so that a huge range is refused without being expanded."""
    return list(itertools.islice(values, MOST_RUNS + 1))


def _table(given: Any, place: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise SettingError(f"{place} must be a table of names and values, and is {given!r:.80}.")
    return {str(name): value for name, value in given.items()}


def _keyed(given: Any, place: str) -> dict[str, Any]:
    """The table with `_` for `-` in its keys. An environment's own arguments keep their spelling."""
    values: dict[str, Any] = {}
    for key, value in _table(given, place).items():
        name, dot, entry = key.partition(".")
        if (name := name.replace("-", "_") + dot + entry) in values:
            raise SettingError(f"{place} has {name} in two spellings. Keep one of them.")
        values[name] = value
    return values


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Tables such as `env_kwargs` are merged entry by entry."""
    both = (name for name in later if isinstance(later[name], Mapping) and isinstance(earlier.get(name), Mapping))
    return {**earlier, **later, **{name: {**earlier[name], **later[name]} for name in both}}
