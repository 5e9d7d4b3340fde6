"""Gives each agent of an environment the policy that is to play it, and checks that the two belong together."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import nn

from canter.core.code import unqualified
from canter.core.errors import EnvError, SettingError, suggestion, warn
from canter.core.seeds import derive_seed
from canter.envs.codec.leaves import leaf_names
from canter.envs.factory import AnyEnv, EnvFactory, parameters, spaces_of
from canter.envs.late_reward import pays_late_reward
from canter.envs.options import EnvOptions
from canter.envs.teams.team import AgentId, Team, name_some
from canter.envs.wrappers import could_stand_in, missing_layers
from canter.evaluation.episodes import Players, random_policy
from canter.policies.policy import Policy, TeamPolicy
from canter.policies.sharing import PolicyOrigin, bound_arguments

RANDOM = "random"


class Predictor:
    """A model with Stable-Baselines3's `predict`, as a policy that gives its best action."""

    def __init__(self, model: Any) -> None:
        self._model, self._takes = model, parameters(model.predict)
        self.ignores_masks = "action_masks" not in self._takes
        self.memory: dict[str, Any] = {}  # Of a recurrent one.

    def reset(self) -> None:
        self.memory = {}

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        state = tuple(self.memory[name] for name in sorted(self.memory)) or None
        offered = {
            "deterministic": True,
            "state": state,
            "episode_start": np.array([state is None]),
            "action_masks": mask,
        }
        result = self._model.predict(obs, **{name: each for name, each in offered.items() if name in self._takes})
        action, state = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        self.memory = {str(place): np.asarray(each) for place, each in enumerate(state or ())}
        return (
            action.item() if isinstance(action, np.ndarray) and action.dtype.kind == "i" and not action.ndim else action
        )


def as_policy(player: Any) -> Any:
    """A network with `predict` can be called too, but not with a raw observation."""
    return (
        Predictor(player)
        if hasattr(player, "predict") and (not callable(player) or isinstance(player, nn.Module))
        else player
    )


def check_against_training(
    players: Players, source: EnvFactory, env: AnyEnv, *, env_kwargs: object, wrappers: object
) -> None:
    """Looks for what a policy was trained with and `env` lacks. `env_kwargs` and `wrappers` are None unless given."""
    for origin in _origins(players):
        lacking = missing_layers(origin.layers, env.env if isinstance(env, Team) else env)
        is_unasked = wrappers is None or (lacking and source.wrappers and not could_stand_in(source.layers))
        if is_unasked and (lacking or (origin.wrappers and not origin.layers)):
            raise SettingError(
                f"The policy was trained behind wrappers ({origin.wrappers or ', '.join(lacking)}) that {source.name} "
                "is not seen to have, so its score would mean little. Give them again as wrappers=[...] (--wrappers), "
                """or play the environment as it is with wrappers=[] (--wrappers "")."""
            )
        if lacking and source.wrappers:
            warn(f"The policy was trained behind {', '.join(lacking)}, and is played behind other wrappers.")
        absent = [name for name in origin.arguments if name not in bound_arguments(source.maker)]
        if absent and env_kwargs is None and not source.is_instance and unqualified(source.name) in origin.envs:
            warn(
                f"{source.name} is played with its default {', '.join(absent)}, and the policy was trained with values "
                "of yours. Give them again in env_kwargs, or say that the defaults are meant with env_kwargs={}."
            )


def check_late_reward(players: Players, env: AnyEnv) -> None:
    for origin in _origins(players):
        if origin.late_reward and not pays_late_reward(env):
            raise SettingError(
                f"The policy was trained with a late reward ({origin.late_reward}), which its score would leave out. "
                "Add it with wrappers=[lambda env: with_late_reward(env, function)], from canter.envs.late_reward; or "
                "score the environment's own rewards alone with wrappers=[]."
            )


def options_of(players: Players) -> EnvOptions:
    """How the run of one of these policies read costs, rewards and masks. A rule reads them as they come."""
    origin = next(iter(_origins(players)), PolicyOrigin())
    scored: dict[str, Any] = {"reward_weights": origin.reward_weights, "log_info": origin.log_info}
    return EnvOptions(masks=origin.masks or True, cost_limit=dict(origin.limits), **scored)


def _origins(players: Players) -> list[PolicyOrigin]:
    policies = players.values() if isinstance(players, Mapping) else [players]
    return list(dict.fromkeys(policy.origin for policy in policies if isinstance(policy, Policy)))


def seat(players: Players, env: AnyEnv, seed: int) -> tuple[Players, tuple[str, ...]]:
    """The players as `play` takes them, checked against `env`; and the observation keys that they do not read."""
    if not isinstance(env, Team):
        if isinstance(players, Mapping):
            raise SettingError("Policies by agent are for a PettingZoo environment. Give this one a single policy.")
        policy = with_room(as_policy(players), *spaces_of(env))
        return policy, tuple(_prepare(policy, *spaces_of(env), seed))
    seats, unseen = _by_agent(players, env, seed), set()
    for place, (agent, policy) in enumerate(seats.items()):
        # A copy has a memory and noise of its own, even if one policy was given for several seats.
        policy = copy.copy(policy) if isinstance(policy, Policy) else as_policy(policy)
        seats[agent] = policy = with_room(policy, *env.spaces(agent))
        try:
            unseen |= _prepare(policy, *env.spaces(agent), derive_seed(seed, "seat", place))
        except (EnvError, SettingError) as error:
            raise type(error)(f"For agent {agent!r}: {error}") from None
    return seats, tuple(unseen)


def _by_agent(players: Players, team: Team, seed: int) -> dict[AgentId, Callable[..., Any]]:
    given: dict[str, Any] = dict.fromkeys(map(str, team.agents), players)
    if isinstance(players, Mapping):
        for stranger in map(str, players):
            if stranger not in given:
                raise SettingError(
                    f"A policy is given for {stranger!r}, but the agents of {team.name} are {name_some(given)}."
                    f"{suggestion(stranger, given)}"
                )
        named = {str(agent): policy for agent, policy in players.items()}
        if absent := [agent for agent in given if agent not in named]:
            raise SettingError(f"No policy is given for {name_some(absent)}. Give every agent one, or {RANDOM!r}.")
        given = named
    seats, chance = {}, functools.cache(lambda: random_policy(team, seed))
    for agent in team.agents:
        policy = given[str(agent)]
        if isinstance(policy, TeamPolicy):
            policy = policy[next(iter(policy)) if policy.interchangeable else agent]
        seats[agent] = chance()[agent] if isinstance(policy, str) and policy == RANDOM else policy
    return seats


def with_room(policy: Any, observation_space: Any, action_space: Any) -> Any:
    """The policy, with room for as many entities as these spaces declare."""
    if not (isinstance(policy, Policy) and policy.codec.capacities):
        return policy
    return policy.with_capacities(policy.codec.capacities_for(observation_space, action_space))


def _prepare(policy: Any, observation_space: Any, action_space: Any, seed: int) -> set[str]:
    if not callable(policy):
        raise SettingError(f"{policy!r} is not a policy. Give a callable, such as canter.load(folder).")
    if not isinstance(policy, Policy):
        return set()
    policy.check_fit(action_space)
    policy.reset(seed=seed)
    return set(leaf_names(observation_space)) - {field.leaf.name for field in policy.observed}
