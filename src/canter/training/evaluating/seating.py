"""Gives each agent of an environment the policy that is to play it."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from canter.core.errors import EnvError, SettingError, suggestion
from canter.core.seeds import derive_seed
from canter.envs.episodes import Players, random_policy
from canter.envs.source import AnyEnv, spaces_of
from canter.envs.teams.team import AgentId, Team, name_some
from canter.envs.trees import name_paths
from canter.runs.policy import Policy
from canter.runs.team_policy import TeamPolicy

RANDOM = "random"


def seat(players: Players, env: AnyEnv, seed: int) -> tuple[Players, tuple[str, ...]]:
    """The players as `play` takes them, checked against `env`; and the observation keys that they do without."""
    if not isinstance(env, Team):
        if isinstance(players, Mapping):
            raise SettingError("Policies by agent are for a PettingZoo environment. Give this one a single policy.")
        return players, tuple(_prepare(players, *spaces_of(env), seed))
    seats, unseen = _by_agent(players, env, seed), set()
    for place, (agent, policy) in enumerate(seats.items()):
        # A copy has a memory and noise of its own, even if one policy was given for several seats.
        seats[agent] = policy = copy.copy(policy) if isinstance(policy, Policy) else policy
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


def _prepare(policy: Any, observation_space: Any, action_space: Any, seed: int) -> set[str]:
    if not callable(policy):
        raise SettingError(f"{policy!r} is not a policy. Give a callable, such as canter.load(folder).")
    if not isinstance(policy, Policy):
        return set()
    policy.check_fit(action_space)
    policy.reset(seed=seed)
    return set(name_paths(observation_space, "obs").values()) - {field.leaf.name for field in policy.observed}
