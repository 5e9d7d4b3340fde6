"""Everything that defines a run, resolved from its settings.

Each of these overrules those before it: Canter's defaults, a preset, the defaults of the user's own class, the run that
is continued, a settings file, and keywords or flags.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from canter.agents.agent import Agent
from canter.agents.presets import choose_preset, presets_of
from canter.agents.registry import ALGORITHMS, OFFLINE, algorithm_name, find_algorithm, parent_name
from canter.agents.settings import AgentSettings, ReplaySettings, RolloutSettings
from canter.core.code import unqualified
from canter.core.errors import SettingError, join_names, suggestion
from canter.core.settings import BadValueError, Setting, settings_of
from canter.envs.curriculum import split_tasks, task_factories
from canter.envs.factory import EnvFactory
from canter.experience.experience import Needs
from canter.runs.config_file import (
    RECORD_TABLE,
    RunRecord,
    SplitSettings,
    are_equal,
    comparable,
    complete_settings,
    require_code,
    restore_settings,
    split_settings,
    stored_settings,
    usable,
)
from canter.runs.settings import CHANGEABLE, DATA, INCIDENTAL, NOT_STORED, WARM_START_SETTINGS, RunSettings
from canter.runs.settings_file import error_at, line_of, read_settings_file
from canter.runs.starting import (
    inherited_reading,
    inherited_values,
    is_handed_over,
    stored_policy,
    warm_values,
    without_cold_start,
)

# What other libraries call some settings, where a search by spelling would not find ours.
NAMES_ELSEWHERE = {
    "total_timesteps": "steps",
    "learning_rate": "lr",
    "n_envs": "num_envs",
    "n_steps": "rollout_steps",
    "net_arch": "hidden",
    "buffer_size": "replay_capacity",
    "learning_starts": "warmup_steps",
    "train_freq": "update_every_steps",
    "gradient_steps": "updates_per_round",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "clip_range": "clip",
}

_OFFLINE_UPDATES, _OFFLINE_LOG_PERIOD = 30_000, 500
_EXAMPLES = 50_000  # Steps that a teacher has labelled, kept for cloning.
# The settings that have no effect without an environment.
_STEPPING_SETTINGS = (
    *("num_envs", "env_kwargs", "env_workers", "asynchronous", "late_reward", "teacher", "data_share"),
    *("replay_capacity", "warmup_steps", "random_steps", "update_every_steps", "update_every_episodes"),
    *("updates_per_round", "replay_newest", "replay_episodes"),
)


@dataclass(frozen=True)
class Config:
    agent_class: type[Agent]
    env: Any  # As the user gave it; None for a Learner.
    tasks: tuple[EnvFactory, ...]  # Several for a curriculum, and none for a Learner.
    eval_source: EnvFactory | None  # None where there is nothing that may be evaluated on.
    run: RunSettings
    agent: AgentSettings
    given: frozenset[str]  # The settings that the user chose, in keywords, flags or a file.
    stored: Mapping[str, Any]  # Those of the run that is continued; empty for a new one.
    kept: Mapping[str, Any]  # The stored values that it takes where a new run would take others.
    usual: Mapping[str, Any]  # What a new run takes where nothing is given, as `comparable` spells it.
    # Makers of the loop's parts, which `train_with` was handed.
    own_source: Callable[["Config"], Any] | None = None
    own_transforms: tuple[Callable[[Any], Any], ...] = ()
    is_offline: bool = False  # It learns from data alone, so its steps are updates.
    tracked_as: tuple[str, str] | None = None  # A study gives the name of the run's record in a tracker, and its group.

    @property
    def algorithm(self) -> str:
        return algorithm_name(self.agent_class)

    @property
    def source(self) -> EnvFactory | None:
        return self.tasks[0] if self.tasks else None

    @property
    def env_name(self) -> str:
        own = DATA if self.is_offline else getattr(self.own_source, "__name__", "Learner")
        return ",".join(task.name for task in self.tasks) or own

    @property
    def unit(self) -> str:
        """What its clock counts."""
        return "updates" if self.is_offline else "steps"

    @property
    def title(self) -> str:
        """Without the files and modules that the user's classes come from."""
        return f"{unqualified(self.algorithm)} on {unqualified(self.env_name)}"

    @property
    def env_is_id(self) -> bool:
        """Whether the name alone builds the environment, without importing anything that the name says."""
        is_name = all(isinstance(given, str) and ":" not in given for given in split_tasks(self.env))
        return is_name and all(task.id for task in self.tasks)

    def needs(self) -> Needs:
        """The agent's, as data or a teacher change them."""
        needs = self.agent.needs()
        if self.is_offline and needs.replay:
            replay = replace(needs.replay, capacity=1, warmup_steps=0, every_steps=1, every_episodes=None)
            return replace(needs, replay=replay, random_steps=0)
        return needs if self.run.teacher is None else replace(needs, examples=_EXAMPLES)

    @property
    def is_taught(self) -> bool:
        """Whether the agent is first cloned from examples, which then keep pulling for a while."""
        needs = self.agent.needs()
        has_examples = self.run.teacher is not None or (self.run.dataset is not None and needs.rollout is not None)
        return has_examples and not needs.cloning

    def split(self) -> SplitSettings:
        return split_settings({name: value for name, value in self.values().items() if name not in NOT_STORED})

    @property
    def learns_with_users_code(self) -> bool:
        is_built_in = self.agent_class.__module__.startswith("canter.")
        if self.own_transforms or not is_built_in:
            return True
        return bool(self.split().code.keys() & {"reward_shaping", *self.agent.as_dict()})

    def values(self) -> dict[str, Any]:
        return self.run.as_dict() | self.agent.as_dict()

    def inapplicable(self) -> dict[str, str]:
        idle = () if self.is_taught else WARM_START_SETTINGS
        reasons = dict.fromkeys(idle, "this agent learns from the examples itself, and is not cloned first")
        if self.is_offline:
            reasons |= dict.fromkeys(
                _STEPPING_SETTINGS, "there is no environment, and each step of the run is one update"
            )
        return reasons | self.run.inapplicable() | self.agent.inapplicable()

    def describe_kept(self) -> str:
        """The kept values that bear on what is learned, such as "gamma=0.9, n_step=3"."""
        names = (name for name in self.kept if name not in {*INCIDENTAL, *self.inapplicable()})
        # The entries of a table may be secrets, and this goes into logs.
        return ", ".join(name if isinstance(self.kept[name], dict) else f"{name}={self.kept[name]}" for name in names)


def resolve_config(
    algorithm: str | type[Agent],
    env: Any,
    explicit: Mapping[str, Any],
    file: str | Path | None = None,
    stored: Mapping[str, Any] | None = None,
    has_own_source: bool = False,
) -> Config:
    """What is not given comes from `stored`, which by default is the run in `out`, and only then from defaults.

    With neither an `env` nor its own source of steps, the run is offline.
    """
    is_offline = env is None and not has_own_source
    agent_class = find_algorithm(algorithm)
    _check_settings_class(agent_class)
    known = settings_of(RunSettings) | settings_of(agent_class.Settings)
    given, is_of_other_release = read_given(explicit, file, known, is_offline)

    def located(name: str, message: str) -> SettingError:
        if file is None or name in explicit or name not in given:
            return SettingError(message)
        return error_at(file, line_of(file, name), message)

    for name in given:
        if name not in known:
            raise located(name, _no_such_setting(name, agent_class))
    try:
        if stored is None:
            place = RunSettings(**_only(given, ("out", "restart")))
            stored = {} if place.restart else stored_settings(place.out)
        config = _resolve_over(agent_class, env, given, usable(stored, known), is_offline)
    except BadValueError as error:
        raise located(error.setting, str(error)) from None
    _check_what_it_learns_from(config, has_own_source)

    if config.run.stop_at_return is not None and not (config.eval_source and config.run.eval_period):
        remedy = "Give eval_every_steps a period"
        if config.eval_source is None:
            remedy = "Give eval_env, or in place of an instance a class or function that makes copies"
        raise located("stop_at_return", f"stop_at_return goes by evaluations, and this run has none. {remedy}.")

    # A run's own config.toml lists every setting, so only a value that the user changed is a mistake.
    idle, now = config.inapplicable(), comparable(config.values())
    for name in (name for name in (explicit if is_of_other_release else given) if name in idle):
        if not any(are_equal(now[name], each[name]) for each in (config.usual, config.stored) if name in each):
            what = f"={given[name]!r} cannot apply to {config.algorithm}" if hasattr(config.agent, name) else ""
            raise located(name, f"{name}{what or ' cannot apply'}: {idle[name]}.")
    return replace(config, given=config.given - idle.keys())


def read_given(
    explicit: Mapping[str, Any], file: str | Path | None, known: Container[str], is_offline: bool
) -> tuple[dict[str, Any], bool]:
    """The keywords over the file's settings, and whether that is the config.toml of another release."""
    from_file, is_of_other_release = ({}, False) if file is None else _read_file(file, explicit, known)
    given = _in_steps(without_cold_start(from_file, explicit), is_offline) | _in_steps(explicit, is_offline)
    if "device" in given:
        given["device"] = str(given["device"])  # It may be a torch.device.
    return given, is_of_other_release


def _in_steps(values: Mapping[str, Any], is_offline: bool) -> dict[str, Any]:
    """An offline run's clock counts updates, so they are its `steps`."""
    values = dict(values)
    if (updates := RunSettings(updates=values.pop("updates", None)).updates) is None:
        return values
    if not is_offline or "steps" in values:
        raise SettingError(
            "updates is the budget of a run without an environment, and steps of one with. Give only that."
        )
    return values | {"steps": updates}


def _check_what_it_learns_from(config: Config, has_own_source: bool) -> None:
    run, needs, offline = config.run, config.agent.needs(), ", ".join(OFFLINE)
    if config.is_offline and run.data is None:
        raise SettingError(
            f"{config.algorithm} needs an environment, or `data` for one of {offline}. "
            "To step an environment yourself, use canter.Learner."
        )
    if config.is_offline and needs.rollout:
        raise SettingError(
            f"{config.algorithm} learns from its own fresh steps, so it needs an environment, in which the data then "
            f"give it a start. From data alone, train one of {offline}."
        )
    if run.limits and (config.is_offline or needs.cloning):
        why = "only imitates" if needs.cloning else "has no environment in which to measure its own policy's cost"
        raise SettingError(
            f"cost_limit cannot apply: {config.algorithm} {why}. Train an agent that learns from rewards in an "
            "environment, where `data` or a `teacher` can give it a start."
        )
    if needs.cloning and run.teacher is None and not (config.is_offline or has_own_source):
        raise SettingError(
            f"{config.algorithm} would only clone its own steps in the environment. Give it a `teacher`; or, to clone "
            "`data`, give the environment as eval_env."
        )


def _resolve_over(
    agent_class: type[Agent], env: Any, given: Mapping[str, Any], stored: Mapping[str, Any], is_offline: bool
) -> Config:
    try:
        return _resolve(agent_class, env, given, stored, is_offline)
    except SettingError:
        if stored:  # They may be another run's. Then its start is refused with the differences, which says more.
            with suppress(SettingError):
                return _resolve(agent_class, env, given, {}, is_offline)
        raise


def _resolve(
    agent_class: type[Agent], env: Any, given: Mapping[str, Any], stored: Mapping[str, Any], is_offline: bool
) -> Config:
    of_run, of_agent = settings_of(RunSettings), settings_of(agent_class.Settings)
    asked = RunSettings(**_only({**stored, "preset": of_run["preset"].default, **given}, of_run))
    tasks = () if env is None else task_factories(env, asked.env_kwargs, asked.wrappers)
    source = tasks[0] if tasks else None

    presets, before = presets_of(parent_name(agent_class)), stored.get("preset")
    is_gone = asked.preset == before and before not in presets
    preset, tuned = choose_preset(
        parent_name(agent_class),
        None if is_gone else asked.preset,
        *(source.known_as if source else (None, None)),
    )
    if asked.preset not in ("auto", None if before == "none" else before):  # Naming another gives its values.
        replaced = {"preset", *tuned, *presets.get(str(before), {}).keys() - CHANGEABLE}
        stored = {name: value for name, value in stored.items() if name not in replaced}
    tuned = (source.protocol_settings if source else {}) | tuned | {"preset": preset}
    if "n_step" in of_agent and {**stored, **given}.get("random_steps") == "all":
        tuned = {"n_step": 1} | tuned  # A longer window would value the random actions that follow, for good.
    if is_offline:
        tuned = (
            {"steps": _OFFLINE_UPDATES, "log_every_steps": _OFFLINE_LOG_PERIOD}
            | agent_class.Settings.offline_defaults()
            | tuned
        )
    elif asked.dataset is not None:
        tuned = agent_class.Settings.defaults_with_data() | tuned
    tuned = {name: value for name, value in tuned.items() if name in of_run or _takes(of_agent.get(name), value)}
    if policy := stored_policy(asked):
        tuned |= inherited_values(policy, agent_class.Settings) | inherited_reading(policy)
        if is_handed_over(policy, agent_class) and not (is_offline or agent_class.Settings().needs().cloning):
            tuned["teacher"] = asked.init_from

    defaults = ((each, tuned.get(name, each.default)) for name, each in (of_run | of_agent).items())
    usual = comparable({each.name: each.read(value) for each, value in defaults if each.accepts(value)})
    chosen = _only(given, of_agent) | _only(asked.as_dict(), given.keys() - {"preset"})
    # A value that has not changed is left to its default, whose type a file may not give back.
    kept = {
        name: value
        for name, value in stored.items()
        if name not in chosen and not (name in usual and are_equal(value, usual[name]))
    }
    values = tuned | kept | chosen
    run, agent = RunSettings(**_only(values, of_run)), agent_class.Settings(**_only(values, of_agent))
    kept = {name: value for name, value in kept.items() if not _is_derived(agent, name, tuned)}
    judged_on = _eval_source(source, run, is_offline)
    config = Config(
        agent_class, env, tasks, judged_on, run, agent, frozenset(given), stored, kept, usual, is_offline=is_offline
    )
    if run.init_from is not None or run.teacher is not None or config.is_taught:
        warm = warm_values(agent, run, policy)
        derived = {name for name, value in comparable(warm).items() if name in kept and are_equal(kept[name], value)}
        agent = replace(agent, **_only(warm, warm.keys() - {*given, *stored}))
        return replace(config, agent=agent, kept=_only(kept, kept.keys() - derived))
    return config


def _is_derived(agent: AgentSettings, name: str, tuned: Container[str]) -> bool:
    """Whether the settings would fill in this value themselves, as DQN's do for `double`."""
    setting = settings_of(type(agent)).get(name)
    if setting is None or setting.default is not None or name in tuned:
        return False
    try:
        return getattr(type(agent)(**agent.as_dict() | {name: None}), name) is getattr(agent, name)
    except Exception:  # A rule of theirs, or of the user's, needs it.
        return False


def _takes(setting: Setting | None, tuned: Any) -> bool:
    """Whether a preset or a protocol applies. The user's class may have its own default, or a type of its own."""
    return setting is not None and setting.owner.__module__.startswith("canter.") and setting.accepts(tuned)


def _only(values: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _read_file(file: str | Path, explicit: Mapping[str, Any], known: Container[str]) -> tuple[dict[str, Any], bool]:
    """Its settings, and whether it is the config.toml of another release, whose defaults may have been others."""
    values = read_settings_file(file)
    if RECORD_TABLE not in values:
        return values, False
    record = RunRecord.from_table(values.pop(RECORD_TABLE), file)
    require_code(record.code, {**values, **explicit}, file)
    values = _only(complete_settings(values, record), known) | restore_settings(values)
    return values, record.versions.get("canter") != metadata.version("canter")


def _eval_source(source: EnvFactory | None, run: RunSettings, is_offline: bool) -> EnvFactory | None:
    if run.eval_env is not None:
        if source is not None and source.is_instance and run.eval_env is source.make():
            raise SettingError("eval_env is the very environment that is trained on. Give it an instance of its own.")
        try:
            return EnvFactory(run.eval_env, run.eval_env_kwargs, run.wrappers)
        except SettingError as error:
            raise SettingError(f"For eval_env: {error}".replace("env_kwargs", "eval_env_kwargs")) from None
    if source is not None and not source.is_instance:
        return source.with_kwargs(run.eval_env_kwargs) if run.eval_env_kwargs else source
    if (run.eval_every_steps and not is_offline) or run.eval_env_kwargs:
        raise SettingError(
            "Evaluation needs an environment to play in, and the one in training may not be disturbed. "
            "Give eval_env, or pass a class or function that makes copies."
        )
    return None


def _check_settings_class(agent_class: type[Agent]) -> None:
    name, settings = agent_class.__name__, agent_class.Settings
    if not issubclass(settings, RolloutSettings | ReplaySettings):
        raise SettingError(
            f"{name} does not say what it learns from. Give it a `class Settings` that derives from "
            "canter.RolloutSettings, canter.ReplaySettings or both."
        )
    for parent in agent_class.__bases__:
        if issubclass(parent, Agent) and not issubclass(settings, parent.Settings):
            raise SettingError(f"{name}.Settings must derive from {parent.__name__}.Settings, whose values it needs.")
    for owner in agent_class.__mro__:
        for stray, value in vars(owner).items():
            if stray in settings_of(settings) and isinstance(value, int | float | str | tuple):
                raise SettingError(f"{owner.__name__}.{stray} would be ignored: move it into `class Settings`.")
    for clash in settings_of(settings).keys() & settings_of(RunSettings).keys():
        raise SettingError(f"{name}.Settings declares {clash!r}, which is a setting of every run. Rename it.")


def _no_such_setting(name: str, agent_class: type[Agent]) -> str:
    valid = [*settings_of(RunSettings), *settings_of(agent_class.Settings)]
    owners = [other for other, entry in ALGORITHMS.items() if name in settings_of(entry.load().Settings)]
    belongs = f" It is a setting of {join_names(owners)}." if owners else ""
    algorithm, meant = algorithm_name(agent_class), NAMES_ELSEWHERE.get(name, "")
    return (
        f"{algorithm} has no setting {name!r}.{belongs}{suggestion(meant if meant in valid else name, valid)} "
        f"`canter train {algorithm} --help` lists its settings."
    )
