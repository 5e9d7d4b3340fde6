"""What a policy file says of its run.

People share that file, so it gets names, and only harmless values. The run's own folder can fill in the rest.
"""

import enum
import functools
import inspect
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from canter.core.code import describe, unqualified
from canter.core.errors import CanterError
from canter.core.limits import by_cost
from canter.core.schedule import Schedule
from canter.core.settings import settings_of
from canter.envs.curriculum import split_tasks
from canter.envs.factory import EnvFactory, is_tensor_env, parameters
from canter.runs.config import Config
from canter.runs.config_file import read_config, split_settings
from canter.runs.folder import POLICY_NAME, RunFolder
from canter.runs.policy_file import PolicyFile
from canter.runs.settings import CHANGEABLE, DATA, RunSettings

_OF_THE_RUN = ("seed", "keep_policy_every_steps", "masks", "info_keys", "mission")  # To know its file, and play it.
_OF_SCORES = ("cost_limit", "reward_weights", "log_info")  # Stored only if they are set.
_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
_WORDS = re.compile(r"(?:[\w+\-, :%=]|\.\d){0,64}")  # Neither a file's name nor a path or an address.
_PLACE = re.compile(r"(?:^|_)(?:path|dir|directory|folder|file|filename|dataset|host|user|username)s?$", re.IGNORECASE)
_SECRET = re.compile(r"passw|secret|token$|credential|api_?key", re.IGNORECASE)


@dataclass(frozen=True)
class PolicyOrigin:
    """What a policy was trained in. By names alone, which is enough to notice what an evaluation leaves out."""

    envs: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()  # The keys of `env_kwargs`, and what a partial or an instance was given.
    wrappers: str = ""  # Those of the setting `wrappers`.
    layers: tuple[str, ...] = ()  # The classes that an environment with its wrappers has.
    late_reward: str = ""
    masks: bool | str = True  # The run's setting, as the rest are.
    limits: tuple[tuple[str, float], ...] = ()
    reward_weights: tuple[float, ...] = ()
    log_info: tuple[str, ...] = ()

    @property
    def is_data(self) -> bool:
        """Whether it was trained without an environment, so that it may know only the actions that were logged."""
        return self.envs == (DATA,)

    @classmethod
    def of(cls, stored: PolicyFile) -> Self:
        given = stored.settings.get("env_kwargs")
        arguments = [*(given if isinstance(given, dict) else ()), *withheld_arguments(stored, "env_kwargs")]
        known = settings_of(RunSettings)
        limit, weights, log_info = (known[name].read(stored.settings.get(name)) for name in _OF_SCORES)
        return cls(
            envs=tuple(map(unqualified, split_tasks(stored.env))),
            arguments=tuple(dict.fromkeys([*stored.withheld.get("env", ()), *arguments])),
            wrappers=stored.code.get("wrappers", ""),
            layers=stored.layers,
            late_reward=stored.code.get("late_reward", ""),
            masks=known["masks"].read(stored.settings.get("masks", True)),
            limits=tuple(by_cost(limit).items()),
            reward_weights=weights,
            log_info=log_info,
        )


def describe_for_sharing(config: Config, stand_in: str) -> PolicyFile:
    """A policy file that has yet to be given its networks."""
    values, (stored, code) = config.values(), config.split()
    settings = {name: stored[name] for name in _OF_THE_RUN}
    settings |= {name: stored[name] for name in _OF_SCORES if values[name] not in (None, (), {})}
    withheld: dict[str, list[str]] = {}
    own = _own_settings(type(config.agent))
    for name, setting in settings_of(type(config.agent)).items():
        is_a_place = name in own and _names_a_file(name, values[name])
        if name in stored and _may_be_shared(name, values[name]) and not is_a_place:
            settings[name] = stored[name]
        elif name in stored and values[name] != setting.default:  # The class itself will give its default again.
            withheld[name] = []
    names = {name: _name_of(values[name]) for name in code}

    held_out = None if config.run.eval_env is None else config.eval_source
    if held_out is not None and "eval_env" in code:
        names["eval_env"] = unqualified(held_out.name)
    elif held_out is not None:
        settings["eval_env"] = held_out.name
    for name, sources in (("env_kwargs", config.tasks), ("eval_env_kwargs", (held_out,) if held_out else config.tasks)):
        is_public = all(map(is_a_librarys, sources))
        options = {key: value for key, value in values[name].items() if not isinstance(value, list | tuple | dict)}
        public = {key: value for key, value in options.items() if is_public and _may_be_shared(key, value)}
        settings[name] = split_settings({name: public}).stored.get(name, {})
        if private := [key for key in values[name] if key not in settings[name]]:
            withheld[name] = private
        names.pop(name, None)
    for name, source in (("env", config.tasks[-1] if config.tasks else None), ("eval_env", held_out)):
        if source is not None and (bound := bound_arguments(source.maker)):
            withheld[name] = bound

    return PolicyFile(
        algorithm=unqualified(config.algorithm),
        stand_in=stand_in,
        settings=settings,
        code=names,
        withheld=withheld,
        env=",".join(unqualified(task.name) for task in config.tasks) or config.env_name,
        env_is_id=config.env_is_id,
        layers=layers_of(config),
        step=0,
        spaces={},
        weights={},
    )


def describe_for_tracking(config: Config) -> dict[str, Any]:
    """The settings by name, with a table's entries as `table.key`. What a policy file withholds stays behind."""
    shared, stored = describe_for_sharing(config, stand_in=""), config.split().stored
    of_the_run = {name: stored[name] for name in settings_of(RunSettings) if name in stored and name not in _ARGUMENTS}
    plain = {name: x for name, x in of_the_run.items() if _may_be_shared(name, x) and not _names_a_file(name, x)}
    found = {"algorithm": shared.algorithm, "env": shared.env} | shared.code
    for name, value in (plain | shared.settings).items():
        found |= {f"{name}.{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
    return found | {f"{name}.{key}": "withheld" for name, keys in shared.withheld.items() for key in keys}


def with_private_settings(stored: PolicyFile, file: Path) -> PolicyFile | None:
    """The policy as its run's config.toml completes it; None unless the file lies in the folder of its own run."""
    config_path = RunFolder(file.parent).config_path
    if not (POLICY_NAME.fullmatch(file.name) and config_path.is_file()):
        return None
    try:
        values, record = read_config(config_path)
    except CanterError:
        return None
    names = unqualified(record.algorithm), ",".join(map(unqualified, split_tasks(record.env)))
    shared = {name: value for name, value in stored.settings.items() if name not in (*_ARGUMENTS, *CHANGEABLE)}
    if names != (stored.algorithm, stored.env) or any(values.get(name) != value for name, value in shared.items()):
        return None
    found = {name: values[name] for name in stored.withheld if name in values}
    withheld = {name: keys for name, keys in stored.withheld.items() if name not in found}
    code = stored.code | {name: was for name, was in record.code.items() if stored.code.get(name) == unqualified(was)}
    return replace(
        stored,
        algorithm=record.algorithm,
        env=record.env,
        code=code,
        settings=stored.settings | found,
        withheld=withheld,
    )


def withheld_arguments(stored: PolicyFile, setting: str) -> list[str]:
    """The keys of a table whose values the file lacks. Format 1 listed a table with objects as "a=1, b=DataFrame"."""
    return stored.withheld.get(setting) or re.findall(r"(?:^|, )(\w+)=", stored.code.get(setting, ""))


def origin_of(config: Config) -> PolicyOrigin:
    return PolicyOrigin.of(describe_for_sharing(config, stand_in=""))


def layers_of(config: Config) -> tuple[str, ...]:
    """Workers may have made every copy. Then only wrappers that are classes can be told, and no second TimeLimit."""
    kinds = [getattr(wrapper, "func", wrapper) for wrapper in reversed(config.run.wrappers)]
    are_plain = all(isinstance(kind, type) and kind is not gymnasium.wrappers.TimeLimit for kind in kinds)
    by_class = tuple(kind.__name__ for kind in kinds) if are_plain else ()
    return next((tuple(task.layers) for task in config.tasks if task.layers), by_class)


def bound_arguments(maker: Any) -> list[str]:
    """The names of the arguments that a partial or an instance was given before Canter saw it."""
    if isinstance(maker, functools.partial):
        names = [*list(parameters(maker.func))[: len(maker.args)], *maker.keywords]
    elif not isinstance(maker, gymnasium.Env | VectorEnv) and not (
        hasattr(type(maker), "unwrapped") or is_tensor_env(maker)
    ):
        names = []
    elif (spec := getattr(maker, "spec", None)) is not None and spec.id in gymnasium.registry:
        made, usual = (
            each.kwargs | {"max_episode_steps": each.max_episode_steps} for each in (spec, gymnasium.registry[spec.id])
        )
        names = [name for name, value in made.items() if not _is_same(value, usual.get(name, inspect.Parameter.empty))]
    else:  # An argument counts as given unless the attribute of its name holds its default.
        inner = getattr(maker, "unwrapped", maker)
        held = {name.lstrip("_"): value for name, value in vars(inner).items()}
        names = [
            name
            for name, each in parameters(type(inner)).items()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and not _is_same(held.get(name, ...), each.default)
        ]
    return [name for name in names if name not in _NOT_OF_THE_TASK]


def _is_same(value: Any, usual: Any) -> bool:
    return value is usual or (isinstance(value, int | float | str) and type(value) is type(usual) and value == usual)


def is_a_librarys(source: EnvFactory) -> bool:
    """Whether it is a benchmark that anybody has, whose options say nothing of the user."""
    return bool(source.id and (source.family or describe(source.maker.entry_point).startswith("gymnasium.")))


def _may_be_shared(name: str, value: Any) -> bool:
    """Numbers, flags and plain words, and containers of those."""
    if isinstance(value, dict):
        return all(_may_be_shared(name, key) and _may_be_shared(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(_may_be_shared(name, item) for item in value)
    if isinstance(value, str):
        return bool(_WORDS.fullmatch(value)) and not _SECRET.search(name)
    return value is None or isinstance(value, int | float | np.number | np.bool_ | enum.Enum | Schedule)


def _own_settings(kind: type) -> set[str]:
    """Those that the user's classes add to Canter's."""
    built_in = next(each for each in kind.__mro__ if each.__module__.startswith("canter."))
    return settings_of(kind).keys() - settings_of(built_in).keys()


def _names_a_file(name: str, value: Any) -> bool:
    """A plain word may be the name of a file or a folder all the same."""
    if isinstance(value, dict):
        return any(_names_a_file(f"{name}_{key}", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_names_a_file(name, item) for item in value)
    return isinstance(value, str) and bool(value) and bool(_PLACE.search(name) or os.path.lexists(value))


def _name_of(code: Any) -> str:
    """Of a class or a function, or else of the value's type."""
    if isinstance(code, tuple):
        return ", ".join(dict.fromkeys(map(_name_of, code)))
    return unqualified(describe(code.func if isinstance(code, functools.partial) else code))
