"""Tells whether a baseline's stored score still holds.

A trained run's folder records its settings and code. A baseline has no folder, so its score carries a hash of them.
"""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from canter.envs.factory import EnvFactory
from canter.policies.policy import Policy, TeamPolicy
from canter.runs.fingerprint import fingerprint_code, single_hashes
from canter.runs.settings import RunSettings
from canter.studies.planning.outline import ENV_SETTINGS

# Those that are not hashed as a part of the environment's factory or as code.
_OPTIONS = set(ENV_SETTINGS) - {"env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "late_reward"}
_DEPTH = 2  # From a function to a model that it names, and on to that model's network.


def baseline_fingerprint(policy: Callable[..., Any] | None, source: EnvFactory, run: RunSettings) -> str:
    """Changes with the settings, and the user's code, constants and weights, that are behind a baseline's score."""
    owner = policy.__self__ if inspect.ismethod(policy) else policy
    arguments: dict[str, Any] = {
        "policy": None if isinstance(owner, torch.nn.Module) else owner,
        "weights": [network.state_dict() for network in _networks(owner, _DEPTH)],
        "sample": isinstance(owner, Policy) and owner.sample,
        "env": (source.id, source.maker.kwargs if source.id else None, source.env_kwargs),
    }
    # Defaults are left out, so that a further setting in a later release changes no stored hash.
    defaults = RunSettings()
    arguments |= {name: getattr(run, name) for name in _OPTIONS if getattr(run, name) != getattr(defaults, name)}
    maker = source.maker.entry_point if source.id else source.maker
    hashes = fingerprint_code(policy, maker, source.wrappers, run.late_reward, arguments=arguments)
    return hashlib.sha256(json.dumps(single_hashes(hashes)).encode()).hexdigest()[:16]


def _networks(holder: Any, depth: int) -> Iterator[torch.nn.Module]:
    if isinstance(holder, torch.nn.Module):
        yield holder
    elif isinstance(holder, TeamPolicy):
        yield from (holder[seat].agent for seat in holder)
    elif isinstance(holder, Policy):
        yield holder.agent
    elif depth:
        for each in _held_by(holder):
            yield from _networks(each, depth - 1)


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, functools.partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.isfunction(holder):
        named = inspect.getclosurevars(holder)
        return [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
    return [] if isinstance(holder, type | ModuleType) else list(getattr(holder, "__dict__", {}).values())
