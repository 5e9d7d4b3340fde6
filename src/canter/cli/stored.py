"""What a command takes from a stored run: its policy, who plays, and in which environment.

It takes nothing that would be imported or executed.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from canter.core.code import describe, load_object, unqualified
from canter.core.errors import SettingError
from canter.core.settings import Code, Count, CountOrZero, Setting, Settings, settings_of
from canter.envs.curriculum import split_tasks
from canter.envs.families import known_specs
from canter.envs.options import Capacity
from canter.evaluation.episodes import MAX_EPISODE_STEPS, Players
from canter.runs.settings import RunSettings, names_code

if TYPE_CHECKING:
    from canter.policies.policy import Policy
    from canter.runs.policy_file import PolicyFile

PATH_HELP = "a run's folder, or a policy.safetensors file"

_VERSIONED = re.compile(r"-v\d+$")
_ROLES = {
    "held-out": "the run's held-out environment",
    "training": "the run's training environment",
    "other": "not one of the run's, so without the run's arguments",
}


class PolicyOptions(Settings):
    best: bool = False  # Use the best-evaluated policy, and not the final one.
    sample: bool = False  # Draw actions as in training, rather than take the most likely.
    algorithm: str | None = None  # Your own algorithm as file.py:Class, if the policy needs it.
    encoder: str | None = None  # Your own encoder as file.py:Class, if the policy was trained with one.
    capacity: Capacity = None  # Room for another number of entities than in training: in all sets, or by name.


Chosen = TypeVar("Chosen", bound=PolicyOptions)


def env_as_code(env: str, is_id: bool) -> dict[str, str]:
    """`{"env": env}` if building it would run code, else empty. Gymnasium imports the module of an id with a colon."""
    return {} if is_id and ":" not in env else {"env": env}


def code_among(values: Mapping[str, Any], known: Mapping[str, Setting]) -> dict[str, str]:
    """The stored settings that name code to import. A file's own list of those is not trusted."""
    return {
        name: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in values.items()
        if names_code(name, value, known)
    }


def open_policy(path: str, typed: Mapping[str, Any], kind: type[Chosen]) -> tuple["Policy", "PolicyFile", Chosen]:
    """Loads the policy. Typed flags that are not options of `kind` may name the code in its settings again."""
    from canter.policies.loading import load
    from canter.policies.sharing import with_private_settings
    from canter.runs.policy_file import PolicyFile, find_policy_file

    known = settings_of(kind)
    file = find_policy_file(path, known["best"].read(typed.get("best", False)))
    stored = PolicyFile.read(file)
    code = {name: value for name, value in typed.items() if name in stored.setting_names and name not in known}
    options = kind(**{name: value for name, value in typed.items() if name not in code})
    own = {name: getattr(options, name) for name in ("algorithm", "encoder", "sample", "capacity")}
    policy = load(file, **own, **code)
    return policy, with_private_settings(stored, file) or stored, options


class PlayOptions(PolicyOptions):
    seed: CountOrZero = 0  # Policies that are given the same seed meet the same episodes.
    max_steps: Count = MAX_EPISODE_STEPS  # An episode that has not ended by then is stopped.
    env: str | None = None  # Another environment; or the run's again, if it is your own code.
    eval_env: str | None = None  # The run's held-out environment again, if it is your own code.
    held_out: bool = True  # Play where the run was evaluated, if that is not where it was trained.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Arguments for building it, on top of the run's.
    wrappers: tuple[Code, ...] = ()  # The run's wrappers again, or others; "" for none.
    seats: dict[str, str] = field(default_factory=dict)  # By agent: another run that plays it, or random.


@dataclass(frozen=True)
class ChosenEnv:
    name: str
    role: Literal["held-out", "training", "other"]
    kwargs: dict[str, Any]
    wrappers: tuple[Code, ...] | None  # None leaves it to `evaluate` to see whether any are lacking.

    def __str__(self) -> str:
        """Without the arguments' values, which may be secret."""
        arguments = f"; given {', '.join(self.kwargs)}" if self.kwargs else ""
        return f"{self.name} ({_ROLES[self.role]}{arguments})"


def players(policy: "Policy", options: PlayOptions) -> Players:
    """The policy, with others in the seats that were given away."""
    from canter.evaluation.seating import RANDOM
    from canter.policies.loading import load
    from canter.policies.policy import TeamPolicy

    if not options.seats:
        return policy
    if not isinstance(policy, TeamPolicy):
        raise SettingError("--seats is for a policy of several agents, and this one plays alone. Leave it out.")
    others = {
        agent: RANDOM if name == RANDOM else load(name, sample=options.sample) for agent, name in options.seats.items()
    }
    return {**policy, **others}


def choose_env(path: str, stored: "PolicyFile", options: PlayOptions, typed: Mapping[str, Any]) -> ChosenEnv:
    """Raises unless the user has given again whatever code and arguments it needs and no file may give."""
    from canter.policies.sharing import withheld_arguments
    from canter.runs.config_file import require_code

    settings = stored.settings
    code = stored.code | code_among(settings, settings_of(RunSettings))
    tasks, eval_env = split_tasks(stored.env), code.get("eval_env", str(settings.get("eval_env", "none")))
    named = options.eval_env if options.eval_env and options.held_out else options.env
    aliases, bound = _identify(named) if named else (set(), [])
    is_namesake = named in tasks and ":" in eval_env and named != eval_env  # Two files may each have a class Env.
    names_held_out = not named or options.eval_env or (unqualified(eval_env) in aliases and not is_namesake)

    role: Literal["held-out", "training", "other"]
    if options.held_out and eval_env != "none" and names_held_out:
        role, env, tables = "held-out", eval_env, ["eval_env", "eval_env_kwargs"]
        needed = {"eval_env": eval_env} if "eval_env" in code else {}
    elif not named or aliases & set(map(unqualified, tasks)):  # Its file may have moved.
        differs = settings.get("eval_env_kwargs") or withheld_arguments(stored, "eval_env_kwargs")
        role = "held-out" if options.held_out and differs and eval_env == "none" else "training"
        env, tables = tasks[-1], ["env", "env_kwargs"] + ["eval_env_kwargs"] * (role == "held-out")
        needed = env_as_code(stored.env, stored.env_is_id)
    else:
        role, env, tables, needed = "other", named, [], {}

    if role != "other" and ":" not in (named or env) and (not needed or _VERSIONED.search(named or env)):
        _require_registered(named or env, path)
    needed = {} if named else needed
    if "wrappers" in code and "wrappers" not in typed:
        needed["wrappers"] = code["wrappers"]
    try:
        require_code(needed, {}, path)
    except SettingError as error:
        raise SettingError(f"{error}{' --no-held-out plays where it was trained.' * ('eval_env' in needed)}") from None

    kwargs, absent = _arguments(stored, tables, bound) if tables else ({}, [])
    if absent := [name for name in absent if name not in options.env_kwargs]:
        raise SettingError(
            f"{path} lacks the {' and '.join(absent)} that its {role} environment was given: a policy file holds no "
            "such values, and a run's folder only plain ones in env_kwargs. Give --env-kwargs "
            f"{' '.join(f'{name}=...' for name in absent)}; or, as --env, a function of yours that builds it."
        )
    wrappers = None if (role == "other" or options.seats) and "wrappers" not in typed else options.wrappers
    return ChosenEnv(_as_id(named) if named else env, role, kwargs | options.env_kwargs, wrappers)


def _arguments(stored: "PolicyFile", settings: list[str], bound: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that the run gave, and the names of those whose values are not stored.

    `settings` are the environment's and then its tables', of which a later one overrules an earlier. `bound` are the
    arguments that the typed environment brings along.
    """
    from canter.policies.sharing import withheld_arguments
    from canter.runs.config_file import restore_settings

    was_bound, values = stored.withheld.get(settings[0], []), restore_settings(stored.settings)
    unknown = object()
    given: dict[str, Any] = {name: unknown for name in was_bound if name not in bound}
    for table in settings[1:]:
        given |= settings_of(RunSettings)[table].read(values.get(table, {}))
        given |= dict.fromkeys(withheld_arguments(stored, table), unknown)
    given = {name: value for name, value in given.items() if name in was_bound or name not in bound}
    absent = [name for name, value in given.items() if value is unknown]
    return {name: value for name, value in given.items() if name not in absent}, absent


def _identify(env: str) -> tuple[set[str], list[str]]:
    """The names that a run may know a typed environment by, and the arguments that it brings along."""
    from canter.policies.sharing import bound_arguments

    if ":" not in env or _VERSIONED.search(env):
        return {unqualified(_as_id(env))}, []
    maker = load_object(env)
    if isinstance(maker, functools.partial) or not callable(maker):
        spec = getattr(maker, "spec", None)
        inner = spec.id if spec else describe(getattr(maker, "func", None) or getattr(maker, "unwrapped", maker))
    else:
        inner = describe(maker)
    return {unqualified(env), unqualified(inner)}, bound_arguments(maker)


def _as_id(env: str) -> str:
    """PettingZoo's ids have several spellings."""
    return spec.id if ":" not in env and (spec := known_specs(env).get(env)) else env


def _require_registered(env_id: str, path: str) -> None:
    if env_id not in known_specs(env_id):
        raise SettingError(
            f"{path} was made with {env_id}, an id that nothing here has registered. Put the module or the file that "
            f"registers it in front: --env MODULE:{env_id}, or --env FILE.py:{env_id}."
        )
