"""Looking through wrappers and into a vector's slots: which wrappers a policy depends on, and which are refused."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
from gymnasium import ActionWrapper, ObservationWrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from canter.core.errors import SettingError, suggestion
from canter.envs.options import EnvOptions

VISITOR = "_canter_visitor"

Result = TypeVar("Result")

# These change nothing that a policy sees or does.
ONLY_WATCHING = {"RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering", "Monitor"}

_OF_OBSERVATIONS = (
    "The environment is wrapped in {name}, whose running statistics are not saved with a policy. The policy would "
    "act wrongly anywhere else. Remove the wrapper, and any that clips its result: normalize_obs=True, the default, "
    "does the same inside the policy. For statistics that are fixed, set its update_running_mean to False."
)
_OF_REWARDS = (
    "The environment is wrapped in {name}, so the returns that are reported would not be its real ones. "
    "Remove the wrapper, and any that clips its result: normalize_reward=True scales rewards for learning alone."
)
# By the attribute that holds the statistics, so that copies of these wrappers, and Stable-Baselines3's, are known too.
_FAULTS = {"obs_rms": _OF_OBSERVATIONS, "return_rms": _OF_REWARDS, "ret_rms": _OF_REWARDS}


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, itself, and then the first copy inside a vector of them."""
    yield env
    if env is not env.unwrapped and hasattr(env, "env"):
        yield from layers(env.env)
    elif type(env).__name__ == "SyncVectorEnv":
        yield from layers(env.envs[0])


def call_or_read(found: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
    """The result of a method, or the value of any other attribute."""
    return found(*args, **kwargs or {}) if callable(found) else found


def no_such_method(name: str, searched: Iterable[Any]) -> SettingError:
    known = [attribute for layer in searched for attribute in dir(layer)]
    return SettingError(f"The environment has no method {name!r}.{suggestion(name, known)}")


def in_each_slot(env: Any, function: Callable[..., Result], *columns: Sequence[Any]) -> list[Result]:
    """As `map(function, slots, *columns)`, in whichever process each slot is. Only a vector of copies has slots."""
    inner = env.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return list(map(function, inner.envs, *columns)) if isinstance(inner, SyncVectorEnv) else []
    rows = [[column[index] for column in columns] for index in range(inner.num_envs)]
    inner.set_attr(VISITOR, [functools.partial(_visit, function, *row) for row in rows])
    return list(inner.call(VISITOR))


def _visit(function: Callable[..., Result], *args: Any) -> Result:
    """Gymnasium's worker calls an attribute of its environment without handing that over, so it is found there."""
    worker = inspect.currentframe().f_back  # type: ignore[union-attr]
    assert worker is not None
    return function(next(each for each in worker.f_locals.values() if isinstance(each, gymnasium.Env)), *args)


def needed_layers(bare: Any, wrapped: Any, *, own: bool) -> list[str]:
    """The names of the wrappers that a policy depends on.

    They are those around `bare`; and if that is the user's `own`, its wrappers that change observations or actions.
    A class is listed as often as it occurs, so that an id's own TimeLimit cannot pass for a second one.
    """
    inner = set(map(id, layers(bare)))
    changing = (ObservationWrapper, ActionWrapper) if own else ()
    kinds = {type(each) for each in layers(wrapped) if id(each) not in inner or isinstance(each, changing)}
    return [type(each).__name__ for each in layers(wrapped) if type(each) in kinds]


def missing_layers(needed: Iterable[str], env: Any) -> list[str]:
    return lacking_from((type(each).__name__ for each in layers(env)), needed)


def lacking_from(present: Iterable[str], needed: Iterable[str]) -> list[str]:
    return [name for name in Counter(needed) - Counter(present) if name not in ONLY_WATCHING]


def could_stand_in(names: Iterable[str]) -> bool:
    """Whether any of these wrappers might do the job of a missing one."""
    return not set(names) <= {*ONLY_WATCHING, "TimeLimit"}


def check_normalizers(env: Any, options: EnvOptions | None) -> list[str]:
    """Refuses Gymnasium's normalising wrappers, whose running statistics no policy has; or gives warnings of them.

    They are not taken off, since the wrappers around them, such as one that clips, count on their units. Without a
    run's `options` a policy is only played, and may need the wrapper.
    """
    slots = [each for own in in_each_slot(env, _normalizers) for each in own]
    found = dict.fromkeys([*_normalizers(env), *slots])
    for name, fault in found:
        if not (options.allow_normalizing_wrappers if options else fault == _OF_OBSERVATIONS):
            raise SettingError(fault.format(name=name))
    return [fault.format(name=name) for name, fault in found]


def _normalizers(env: Any) -> list[tuple[str, str]]:
    return [
        (type(layer).__name__, fault)
        for layer in layers(env)
        for attribute, fault in _FAULTS.items()
        if layer is not layer.unwrapped and attribute in vars(layer) and getattr(layer, "update_running_mean", True)
    ]


def time_limit_of(env: Any) -> int:
    """In steps, or 0 if it declares none. It may be in a spec, in a wrapper, or the environment's own."""
    of_wrappers = (each._max_episode_steps for each in layers(env) if isinstance(each, TimeLimit))
    own = getattr(env.unwrapped, "max_episode_steps", 0)
    return getattr(env.spec, "max_episode_steps", None) or min(of_wrappers, default=0) or own or 0
