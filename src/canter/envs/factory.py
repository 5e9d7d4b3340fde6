"""Every way to hand over an environment, as one thing that makes copies of it."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.core.code import describe, load_object
from canter.core.errors import EnvError, SettingError, suggestion, warn
from canter.core.seeds import derive_seed
from canter.envs.contract import Env, InTensors, beside_others
from canter.envs.families import Family, family_of
from canter.envs.families.graphics import quiet_mujoco
from canter.envs.families.tensor import TensorSpec
from canter.envs.families.zoo import TeamSpec
from canter.envs.ids import explaining_imports, find_spec, is_id
from canter.envs.options import EnvOptions
from canter.envs.stepping.generators import building
from canter.envs.teams.team import Team, team_class
from canter.envs.wrappers import check_normalizers, needed_layers
from canter.workers.pickling import with_loaded_entry_point

AnyEnv: TypeAlias = Env | VectorEnv | Team


class EnvFactory:
    """An id, a reference, a callable or an instance, with its arguments and wrappers."""

    def __init__(self, env: Any, env_kwargs: Mapping[str, Any] | None = None, wrappers: Iterable[Any] = ()) -> None:
        self.env_kwargs = dict(env_kwargs or {})
        self.wrappers = tuple(map(_wrapper, wrappers))
        self.id: str | None = None
        self.first_index = 0  # Added to each copy's `index`, where other processes have the first copies.
        self.layers: list[str] = []  # The wrappers that a policy depends on, once this process has made a copy.
        self._family: Family | None = None
        # To notice a maker that returns one object twice.
        self._made: weakref.WeakValueDictionary[int, AnyEnv] = weakref.WeakValueDictionary()

        if isinstance(env, str):
            env = find_spec(env) if is_id(env) else load_object(env)
        env = env if is_tensor_env(env) else _as_gymnasium(env)
        self.is_instance = _is_env(env)
        if isinstance(env, EnvSpec):
            self.name = self.id = env.id
            self._family = family_of(env, self.env_kwargs)
            if self._family:
                self._family.require(env.id)
            with explaining_imports(env):
                # Canter's own checks replace Gymnasium's, which cost time at every step.
                env = dataclasses.replace(with_loaded_entry_point(env), disable_env_checker=True, order_enforce=False)
            # A class that passes its keywords on can name, in `keywords_of`, what finally takes them.
            receiver = getattr(env.entry_point, "keywords_of", env.entry_point)
            taken_by_make = () if isinstance(env, TeamSpec | TensorSpec) else ("max_episode_steps",)
            _check_kwargs(self.name, receiver, {**env.kwargs, **self.env_kwargs}, allowed=taken_by_make)
        elif self.env_kwargs and (self.is_instance or is_tensor_env(env)):
            raise SettingError("env_kwargs cannot apply to an environment that is already built: pass its class.")
        elif is_tensor_env(env):  # Unlike any other instance it can be copied, for evaluation and for other runs.
            self.name, env = describe(type(env)), copy.deepcopy(env)
        elif self.is_instance:
            is_simulator = isinstance(env, InTensors) and isinstance(env, VectorEnv)
            spec = getattr(env, "spec", None)
            self.name = spec.id if spec else describe(cast(Any, env).env if is_simulator else env.unwrapped)
            with building(0):
                env = self._wrap_and_check(env)
        elif callable(env):
            self.name = describe(env.func if isinstance(env, functools.partial) else env)
            _check_kwargs(self.name, env, self.env_kwargs, supplied=() if _is_plain_class(env) else ("num_envs",))
        else:
            raise _not_an_env("The environment is", env)
        self.maker: Any = env  # A spec, a callable or the instance.

    @property
    def family(self) -> str | None:
        return self._family.name if self._family else None

    @property
    def known_as(self) -> tuple[str | None, str | None]:
        """The id and the family whose presets it takes."""
        return self.maker.original if isinstance(self.maker, TensorSpec) else (self.id, self.family)

    @property
    def is_stock(self) -> bool:
        """Whether it is a family's environment without wrappers, and so keeps nothing from one episode for the next."""
        return self._family is not None and not (self.wrappers or self.maker.additional_wrappers)

    @property
    def protocol_settings(self) -> dict[str, Any]:
        """Settings of the agent that belong to the family's protocol, whatever the preset."""
        return dict(self._family.settings) if self._family else {}

    @property
    def reseed_every_steps(self) -> int:
        return self._family.reseed_every_steps if self._family else 0

    @property
    def native_stepper(self) -> Any:
        """The class that steps many copies in the family's own engine, if it has one and they need no wrapper."""
        if not (self._family and self._family.stepper) or self.wrappers or "max_episode_steps" in self.env_kwargs:
            return None
        return pkgutil.resolve_name(self._family.stepper)

    def slots(self, count: int) -> int | None:
        """The `num_envs` to give a maker that takes one: what the user chose for it, or else `count`."""
        is_plain = self.id or self.is_instance or is_tensor_env(self.maker) or _is_plain_class(self.maker)
        if is_plain or (parameter := parameters(self.maker).get("num_envs")) is None:
            return None
        chosen = getattr(self.maker, "keywords", {}) | self.env_kwargs
        own = chosen.get("num_envs", None if parameter.default == 1 else parameter.default)
        return own if isinstance(own, int) else count

    def with_kwargs(self, changes: Mapping[str, Any]) -> "EnvFactory":
        """The same environment, of the same family, built with other arguments."""
        changed = copy.copy(self)
        changed.env_kwargs = EnvFactory(self.maker, self.env_kwargs | dict(changes)).env_kwargs
        return changed

    @property
    def is_tensor_instance(self) -> bool:
        return is_tensor_env(self.maker)

    def make(self, index: int = 0, render_mode: str | None = None, seed: int | None = 0) -> AnyEnv:
        """A new copy, which the caller closes; or, for an instance, always that one.

        `seed` and `index` decide what its constructor draws from the global generators, unless `seed` is None.
        """
        if self.is_instance:
            instance: AnyEnv = self.maker
            return instance
        with building(None if seed is None else derive_seed(seed, "building", self.first_index + index)):
            with beside_others(self.name) if index else contextlib.nullcontext():
                env = self._build(index, render_mode)
            return self._wrap_and_check(env)

    def _build(self, index: int, render_mode: str | None) -> Any:
        kwargs = self.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
        # A maker that takes no render_mode may still build an environment that reads the attribute.
        takes_mode = not render_mode or _accepts(self.maker.entry_point if self.id else self.maker, "render_mode")
        late_mode = None if takes_mode else kwargs.pop("render_mode")
        with quiet_mujoco():
            env = self._from_spec(kwargs) if self.id else self._from_callable(index, kwargs)
        if late_mode:
            env.unwrapped.render_mode = late_mode
        if self._made.get(id(env.unwrapped)) is env.unwrapped:
            raise EnvError(
                f"{self.name} returned the same environment twice, so its copies would share one state. "
                "Build a new one in each call, or pass the instance itself."
            )
        self._made[id(env.unwrapped)] = env.unwrapped
        return env

    def _from_spec(self, kwargs: dict[str, Any]) -> Any:
        if isinstance(self.maker, TensorSpec):
            return cast(Any, self.maker.entry_point)(**kwargs).as_gymnasium()
        with explaining_imports(self.maker):
            env = self.maker.build(kwargs) if isinstance(self.maker, TeamSpec) else gymnasium.make(self.maker, **kwargs)
        env = _as_gymnasium(env)
        return self._family.protocol(env) if self._family and self._family.protocol else env

    def _from_callable(self, index: int, kwargs: dict[str, Any]) -> Any:
        if is_tensor_env(self.maker):
            return copy.deepcopy(self.maker).as_gymnasium(kwargs.get("render_mode"))
        if "index" in parameters(self.maker):
            kwargs = {"index": self.first_index + index, **kwargs}
        if slots := self.slots(1):
            kwargs = {"num_envs": slots, **kwargs}
        env = _as_gymnasium(self.maker(**kwargs))
        if not _is_env(env):
            raise _not_an_env(f"{self.name} returned", env)
        return env

    def _wrap_and_check(self, env: Any) -> AnyEnv:
        bare = env
        for wrapper in self.wrappers:
            env = wrapper(env)
            if not _is_env(env):
                raise _not_an_env(f"The wrapper {describe(wrapper)} returned", env)
        self.layers[:] = needed_layers(bare, env, own=not self.id)  # In place: factories with other arguments share it.
        if team := team_class(env):
            return team(env, self.name)
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise EnvError(f"{self.name} has no {name}: set it in __init__, to one of gymnasium.spaces.")
        inner = env.unwrapped
        if isinstance(inner, SyncVectorEnv) and len({id(each.unwrapped) for each in inner.envs}) < inner.num_envs:
            raise EnvError(f"The slots of {self.name} hold the same environment: build a new one for each.")
        if not _accepts(inner.reset, "seed"):
            raise EnvError(
                f"{self.name}'s reset() takes no seed, as in the old Gym API. Declare it as "
                "reset(self, *, seed=None, options=None), call super().reset(seed=seed), and return (obs, info)."
            )
        return cast(AnyEnv, env)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_made": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _made=weakref.WeakValueDictionary())


@contextlib.contextmanager
def opened(
    factory: EnvFactory,
    index: int = 0,
    render_mode: str | None = None,
    *,
    seed: int = 0,
    options: EnvOptions | None = None,
) -> Iterator[AnyEnv]:
    """One environment to play in, closed afterwards unless it is the user's own instance. `options` are a run's."""
    env = factory.make(index, render_mode, seed if options is None or options.seed_globals else None)
    try:
        for message in check_normalizers(env, options):
            warn(message)
        yield env
    finally:
        if not factory.is_instance:
            env.close()


def spaces_of(env: Env | VectorEnv) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """The observation space and the action space; in a vector environment, those of one slot."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Written in C, so it may take anything.
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _accepts(function: Any, name: str) -> bool:
    declared = parameters(function)
    return name in declared or any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())


def _is_plain_class(maker: Any) -> bool:
    return isinstance(maker, type) and (issubclass(maker, gymnasium.Env) or hasattr(maker, "as_gymnasium"))


def _check_kwargs(
    name: str, maker: Any, kwargs: Mapping[str, Any], allowed: tuple[str, ...] = (), supplied: tuple[str, ...] = ()
) -> None:
    """Refuses unknown keywords but the `allowed`, and missing ones but those that Canter has `supplied`."""
    declared = parameters(maker)
    for key in kwargs:
        if key not in allowed and not _accepts(maker, key):
            raise SettingError(
                f"env_kwargs has {key!r}, but {name} takes {', '.join(declared) or 'no arguments'}."
                f"{suggestion(key, declared)}"
            )
    for key, parameter in declared.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and key not in (*kwargs, *supplied, "index"):
            raise SettingError(f"{name} needs the argument {key!r}: give it in env_kwargs.")


def _wrapper(wrapper: Any) -> Callable[[AnyEnv], AnyEnv]:
    loaded: Callable[[AnyEnv], AnyEnv] = load_object(wrapper) if isinstance(wrapper, str) else wrapper
    if not callable(loaded):
        raise SettingError(f"wrappers holds {wrapper!r:.80}: give a wrapper's class, or a function of the environment.")
    return loaded


def is_tensor_env(env: Any) -> bool:
    return hasattr(type(env), "as_gymnasium")  # Naming its class would import PyTorch.


def _as_gymnasium(env: Any) -> Any:
    """Puts a `TensorEnv`, or a simulator that returns tensors, behind Gymnasium's interface. Others are unchanged."""
    if is_tensor_env(env):
        return env.as_gymnasium()
    if isinstance(env, type) or not hasattr(env, "step"):
        return env
    inner = env if isinstance(env, VectorEnv) else getattr(env, "unwrapped", env)
    if not all(hasattr(inner, name) for name in ("num_envs", "device", "single_action_space")):
        return env
    if isinstance(env, VectorEnv):
        resets_at_once = env.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP or hasattr(env, "auto_reset")
        if not resets_at_once or isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return env
    from canter.envs.tensors.simulators import Simulator

    return env if isinstance(env, Simulator) else Simulator(env, inner)


def _is_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env | VectorEnv) or team_class(env) is not None


def _not_an_env(finding: str, env: Any) -> EnvError:
    if any(kind.__name__ == "VecEnv" for kind in type(env).__mro__):
        return EnvError(
            f"{finding} a {type(env).__name__} of Stable-Baselines3. Give the class or function that makes one plain "
            "environment. num_envs and env_workers take the place of DummyVecEnv and SubprocVecEnv, normalize_obs "
            "and normalize_reward that of VecNormalize, and frame_stack that of VecFrameStack."
        )
    return EnvError(
        f"{finding} {env!r:.80}, which is not a Gymnasium environment. Derive its class from gymnasium.Env, or with "
        "several agents from pettingzoo.ParallelEnv or pettingzoo.AECEnv."
    )
