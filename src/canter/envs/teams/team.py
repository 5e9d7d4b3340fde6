"""A PettingZoo environment, parallel or turn-based, as steps at which some of its agents are asked to act."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space

from canter.core.arrays import copy_of
from canter.core.errors import EnvError, suggestion
from canter.envs.channels import Channels
from canter.envs.contract import as_flag, as_info, located
from canter.envs.stepping.episode_info import EpisodeInfo, logged_numbers

AgentId: TypeAlias = Hashable
REQUIRED_KEY = "action_required"
_DEAD_STEP = "Begin step() with self._was_dead_step(action) for an agent that has finished."


class AgentStep(NamedTuple):
    """What a step, or a reset, tells one agent."""

    obs: Any  # It may be None unless the agent is asked.
    reward: float
    terminated: bool
    truncated: bool  # False where `terminated` is set.
    asked: bool  # The next step needs this agent's action.
    info: Mapping[str, Any]
    channels: Mapping[str, float]  # Its costs, and the parts of its reward.


AgentSteps: TypeAlias = dict[AgentId, AgentStep]


class Team(ABC):
    """One interface to both of PettingZoo's, in which a step gives an `AgentStep` for each agent that takes part.

    An agent is reported from its first reward or appearance until it ends. If it comes back, that is a new life.
    """

    spec = None

    def __init__(self, env: Any, name: str) -> None:
        self.env, self.name = env, name
        self.agents: tuple[AgentId, ...] = tuple(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise EnvError(f"{name} declares no agents. List every one that may appear in `possible_agents`.")
        if len(set(map(str, self.agents))) < len(self.agents):
            raise EnvError(f"{name} has the possible_agents {list(self.agents)}: give each a name of its own.")
        self.watch: Callable[[], object] | None = None  # Called after each reset and step.
        self.keeps_whole_info = False
        self.channels = Channels()
        self._declared = set(self.agents)
        self._playing: set[AgentId] = set()
        self._reports: AgentSteps = {}  # Those of the latest step.
        self._ended: dict[AgentId, Mapping[str, Any]] = {}  # With each one's last info.
        self._gone: set[AgentId] = set()  # Those that have ended and left `agents`.

    @property
    def over(self) -> bool:
        return not self._playing

    def reset(self, seed: int | None, where: str) -> AgentSteps:
        self._playing, self._ended, self._gone, self._reports = set(), {}, set(), {}
        with located(where, "reset"):
            reports = self._reset(seed)
            if self.over:
                raise EnvError("reset() left no agent in `agents`. An episode begins with at least one.")
        if self.watch:
            self.watch()
        return reports

    def step(self, actions: Mapping[AgentId, Any], where: str) -> AgentSteps:
        """`actions` are those of the agents that were asked."""
        with located(where, "step"):
            self._reports = reports = self._step(actions)
        if self.watch:
            self.watch()
        return reports

    def outcome(self, log_info: tuple[str, ...]) -> EpisodeInfo:
        """The last info of each agent. Logged are the means of `log_info`, and the share of all that succeeded."""
        found: dict[str, list[float]] = {}
        for info in self._ended.values():
            for key, number in logged_numbers(info, log_info).items():
                found.setdefault(key, []).append(number)
        everyone = len(self._ended) + len(self._playing)
        means = {key: sum(each) / (everyone if key == "is_success" else len(each)) for key, each in found.items()}
        return EpisodeInfo(means, self.latest_infos if self.keeps_whole_info else None)

    @property
    def latest_infos(self) -> dict[AgentId, Mapping[str, Any]]:
        return {agent: report.info for agent, report in self._reports.items()} | self._ended

    def spaces(self, agent: AgentId) -> tuple[Space[Any], Space[Any]]:
        """The agent's observation space and action space."""
        found = []
        for kind in ("observation_space", "action_space"):
            try:
                space = getattr(self.env, kind)(agent)
            except (AttributeError, KeyError, TypeError):
                space = None
            if not isinstance(space, Space):
                raise EnvError(f"{self.name}'s {kind}({agent!r}) must be a method that gives one of gymnasium.spaces.")
            found.append(space)
        return found[0], found[1]

    @abstractmethod
    def _reset(self, seed: int | None) -> AgentSteps: ...

    @abstractmethod
    def _step(self, actions: Mapping[AgentId, Any]) -> AgentSteps: ...

    @abstractmethod
    def _is_asked(self, agent: AgentId, info: Mapping[str, Any]) -> bool: ...

    def _report(
        self,
        observe: Callable[[AgentId], Any],
        rewards: Mapping[AgentId, Any],
        terminations: Mapping[AgentId, Any],
        truncations: Mapping[AgentId, Any],
        infos: Mapping[AgentId, Any],
        acted: Collection[AgentId] = (),
    ) -> AgentSteps:
        """Costs are those of the agents that `acted`, since another's info may be left over from its last move."""
        present = set(self.env.agents)
        self._refuse_undeclared(present, "`agents` lists")
        self._refuse_undeclared(rewards, "there is a reward for")
        self._refuse_undeclared(terminations, "there is a termination for")
        self._refuse_undeclared(truncations, "there is a truncation for")
        for agent in self._ended.keys() & present:
            is_flagged = terminations.get(agent) or truncations.get(agent)
            if not is_flagged and (agent in self._gone or agent in terminations):
                del self._ended[agent]
        reports = {}
        for agent in self.agents:
            here = agent in present or agent in self._playing
            if agent in self._ended or not (here or np.any(rewards.get(agent))):
                continue
            try:
                info = _info_of(agent, infos)
                terminated = here and as_flag(terminations.get(agent, False), "terminated")
                truncated = here and not terminated and as_flag(truncations.get(agent, False), "truncated")
                terminated |= here and not truncated and agent not in present  # It left `agents` with neither flag set.
                asked = here and not (terminated or truncated) and self._is_asked(agent, info)
                obs = observe(agent) if asked or terminated or truncated else None
                if asked and obs is None:
                    raise EnvError("it must act, but has no observation. Give one to every agent in `agents`.")
                reward, parts = self.channels.weigh(rewards[agent]) if agent in rewards else (0.0, {})
                costs = self.channels.costs_in(info) if agent in acted else {}
                reports[agent] = AgentStep(obs, reward, terminated, truncated, asked, info, costs | parts)
            except EnvError as fault:
                raise EnvError(f"for agent {agent!r}, {fault}") from None
            if terminated or truncated:
                self._playing.discard(agent)
                self._ended[agent] = EpisodeInfo(whole=info) if self.keeps_whole_info else dict(info)
            elif here:
                self._playing.add(agent)
        self._gone = self._ended.keys() - present
        return reports

    def _refuse_undeclared(self, agents: Collection[AgentId], finding: str) -> None:
        for agent in agents:
            if agent not in self._declared:
                raise EnvError(
                    f"{finding} the agent {agent!r}, which is not declared. Leave it out, or add it to "
                    f"possible_agents, which has {name_some(self.agents)}."
                    f"{suggestion(str(agent), map(str, self.agents))}"
                )

    # The part of Gymnasium's interface that Canter uses on any environment.

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    @property
    def metadata(self) -> dict[str, Any]:
        return getattr(self.env, "metadata", {})

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.env, name) or hasattr(self.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.env if hasattr(self.env, name) else self.unwrapped, name)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class _Parallel(Team):
    def _reset(self, seed: int | None) -> AgentSteps:
        obs, infos = _by_agent(self.env.reset(seed=seed), "reset", ("observations", "infos"))
        self._refuse_undeclared(obs, "there is an observation for")
        return self._report(obs.get, {}, {}, {}, infos)

    def _step(self, actions: Mapping[AgentId, Any]) -> AgentSteps:
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        obs, rewards, terminations, truncations, infos = _by_agent(self.env.step(dict(actions)), "step", names)
        self._refuse_undeclared(obs, "there is an observation for")
        return self._report(obs.get, rewards, terminations, truncations, infos, actions)

    def _is_asked(self, agent: AgentId, info: Mapping[str, Any]) -> bool:
        return as_flag(info.get(REQUIRED_KEY, True), f"info[{REQUIRED_KEY!r}]")


class _TurnBased(Team):
    """The empty step that a finished agent must take belongs to the move before it."""

    _mover: AgentId

    def _reset(self, seed: int | None) -> AgentSteps:
        self.env.reset(seed=seed)
        return self._after_move({})

    def _step(self, actions: Mapping[AgentId, Any]) -> AgentSteps:
        self.env.step(actions[self._mover])
        return self._after_move(self.env.rewards, actions)  # Of this move alone, unlike what `last()` gives.

    def _after_move(self, rewards: Mapping[AgentId, Any], acted: Collection[AgentId] = ()) -> AgentSteps:
        env, self._mover = self.env, None
        # Several may have finished, and a game may fill one array for whoever looks.
        reports = self._report(
            lambda one: copy_of(env.observe(one)), rewards, env.terminations, env.truncations, env.infos, acted
        )
        for _ in self._ended:
            if not (env.agents and env.agent_selection in self._ended):
                break
            try:
                env.step(None)
            except Exception as error:
                error.add_note(f"This was the empty step of a finished agent. {_DEAD_STEP}")
                raise
        if not self.over:
            self._mover = mover = env.agent_selection
            self._refuse_undeclared([mover], "it is the turn of")
            if mover not in self._playing:
                raise EnvError(f"it is the turn of {mover!r}, which has finished or is not in `agents`. {_DEAD_STEP}")
            reports[mover] = reports[mover]._replace(
                obs=env.observe(mover), asked=True, info=_info_of(mover, env.infos)
            )
        return reports

    def _is_asked(self, agent: AgentId, info: Mapping[str, Any]) -> bool:
        return False  # Whose turn it is shows only once the finished have left.


def team_class(env: Any) -> type[Team] | None:
    """None unless `env` is PettingZoo's, which is never imported just to ask."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is None:
        return None
    if isinstance(env, pettingzoo.ParallelEnv):
        return _Parallel
    return _TurnBased if isinstance(env, pettingzoo.AECEnv) else None


def name_some(agents: Iterable[AgentId], most: int = 8) -> str:
    """For example "a, b and 3 more"."""
    names = list(map(str, agents))
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _info_of(agent: AgentId, infos: Mapping[AgentId, Any]) -> Mapping[str, Any]:
    info = infos.get(agent)
    return {} if info is None else as_info(info)


def _by_agent(result: Any, method: str, names: tuple[str, ...]) -> tuple[Mapping[AgentId, Any], ...]:
    if isinstance(result, tuple) and len(result) == len(names) and all(isinstance(each, Mapping) for each in result):
        return result
    raise EnvError(f"{method}() must return ({', '.join(names)}), each a dict by agent, and gave {result!r:.80}.")
