"""Playing whole episodes with any callable as the policy."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

from gymnasium.vector import VectorEnv

from canter.core.arrays import copy_of
from canter.core.errors import EnvError, SettingError, warn
from canter.core.seeds import GlobalGenerators, derive_seed
from canter.envs.channels import Channels
from canter.envs.codec.leaves import leaf_names
from canter.envs.codec.masks import mask_method
from canter.envs.contract import (
    Env,
    InTensors,
    as_flag,
    as_info,
    beside_others,
    checked_reset,
    explain_step,
    five_values,
    located,
)
from canter.envs.factory import AnyEnv, spaces_of
from canter.envs.options import EnvOptions
from canter.envs.random_actions import RandomPolicy
from canter.envs.stepping.episode_info import logged_numbers
from canter.envs.stepping.first_slot import FirstSlot
from canter.envs.stepping.generators import OwnGenerators
from canter.envs.teams.groups import options_for
from canter.envs.teams.team import AgentId, AgentSteps, Team
from canter.evaluation.seat import Seat
from canter.evaluation.totals import Totals

MAX_EPISODE_STEPS = 100_000

Players: TypeAlias = Callable[..., Any] | Mapping[Any, Any]
"""A policy; or, with several agents, a policy for each."""


@dataclass(frozen=True)
class PlayedEpisode:
    return_: float
    length: int
    success: float | None  # The last step's info["is_success"], if it has one; or the share of agents with it.
    capped: bool  # It was stopped before it had ended.
    agent_returns: tuple[tuple[AgentId, float], ...] = ()
    info: tuple[tuple[str, float], ...] = ()  # What its last step has of `log_info`.
    totals: tuple[tuple[str, float], ...] = ()  # As `Totals` has them.


Played: TypeAlias = tuple[PlayedEpisode, int]
"""An episode, and a checksum of all that was observed in it."""


class PlayedStep(NamedTuple):
    """One step, as the environment returned it; with several agents, to one of them."""

    episode: int
    step: int  # From 1 in each episode.
    action: Any  # None for an agent that was not asked.
    next_obs: Any  # None for an agent that has neither ended nor is asked next.
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    agent: AgentId = None


def random_policy(env: AnyEnv, seed: int) -> Any:
    """A policy that draws legal actions from a generator of its own; or, for a team, one for each agent."""
    if not isinstance(env, Team):
        return RandomPolicy(spaces_of(env)[1], seed)
    return {
        agent: RandomPolicy(env.spaces(agent)[1], derive_seed(seed, "seat", place))
        for place, agent in enumerate(env.agents)
    }


def play(
    env: AnyEnv,
    policy: Any,
    *,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    total_steps: int | None = None,
    stop_when_capped: bool = False,
    on_step: Callable[[PlayedStep], object] | None = None,
    give_way: Callable[[], object] = lambda: None,
    options: EnvOptions | None = None,
    during_training: bool = False,
    on_episode: Callable[[PlayedEpisode], object] = lambda episode: None,
) -> list[PlayedEpisode]:
    """Plays whole episodes. Episode k is seeded from (seed, k), so all policies meet the same ones.

    A team takes a policy for each of its agents, and of a vector environment the first copy plays. Of `options`,
    `masks`, `drop_keys`, `log_info` and the channels apply. It warns if an episode is capped at `max_steps`, or if all
    are identical.

    The rest serves a run's evaluations. No more than `total_steps` are taken: an episode that they cut short is left
    out, unless it is the first. `give_way` is called often, so that it can stop the evaluation by raising.
    """
    limit = MAX_EPISODE_STEPS if max_steps is None else max_steps
    if episodes < 1 or limit < 1:
        raise SettingError(f"episodes={episodes} and max_steps={limit}: both must be at least 1.")
    options = options or EnvOptions()
    player: Player | _TeamPlayer
    if isinstance(env, Team):
        player = _TeamPlayer(env, policy, options, on_step, give_way)
    else:
        single = FirstSlot(env, policy, options) if isinstance(env, VectorEnv) else env
        player = Player(single, policy, options, on_step, give_way)
    played: list[Played] = []
    left, shortest = total_steps or episodes * limit, 1
    with GlobalGenerators(derive_seed(seed, "players")):  # For a policy that draws from them.
        for number in range(episodes):
            with beside_others("The environment for evaluation") if during_training and not number else nullcontext():
                start = player.reset(number, seed)
            episode, checksum = player.play(number, start, min(limit, left))
            on_episode(episode)
            if not (played and episode.capped and left < limit):
                played.append((episode, checksum))
            left, shortest = left - episode.length, min(shortest, episode.length) if number else episode.length
            if left < shortest or (stop_when_capped and episode.capped):
                break
    results = [episode for episode, _ in played]
    if results[0].capped and results[0].length < limit:
        warn(f"An evaluation may take {total_steps:,} steps, too few for one episode, so its return is partial.")
    elif any(episode.capped for episode in results):
        warn(
            f"An episode had not ended after {limit:,} steps, so it was capped there and its return is partial. "
            + "No further ones were played. " * (len(played) < episodes)
            + "If it never ends, give the environment a time limit: gymnasium.wrappers.TimeLimit, or for an id "
            + "env_kwargs={'max_episode_steps': 200}."
        )
    warn_if_identical(played, isinstance(env, Team))
    return results


def warn_if_identical(played: list[Played], is_team: bool = False) -> None:
    if len(played) > 1 and len(set(played)) == 1:
        warn(
            f"All {len(played)} episodes were identical, step for step, so their spread says nothing. "
            + "If the environment should vary, draw its randomness from self.np_random after super().reset(seed=seed)."
            + ' In a game without chance, play against "random", or sample the actions.' * is_team
        )


def _episode_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "evaluation", number)


class Player:
    """Plays one policy in a Gymnasium environment. `play` takes what `reset` returned."""

    def __init__(
        self,
        env: Env,
        policy: Callable[..., Any],
        options: EnvOptions,
        on_step: Callable[[PlayedStep], object] | None,
        give_way: Callable[[], object] = lambda: None,
    ) -> None:
        self._policy, self._give_way = policy, give_way
        self._env, self._on_step, self._generators = env, on_step, OwnGenerators(env)
        self._step = self._generators.around(env.step)
        self._seat, self._log_info = Seat(policy, *spaces_of(env), options), options.log_info
        self._totals = Totals(options)

    def reset(self, number: int, seed: int) -> Any:
        with self._generators.seeded(seed := _episode_seed(seed, number)):
            return checked_reset(self._env, seed, f"Evaluation episode {number}, at step 0")

    def play(self, number: int, start: Any, limit: int) -> Played:
        self._totals.clear()
        if self._on_step is None and isinstance(self._env, InTensors):
            from canter.evaluation.tensor_episodes import TensorEpisodes  # It needs PyTorch.

            if episodes := TensorEpisodes.of(env := cast(Any, self._env), self._policy, self._totals):
                with located(f"Evaluation episode {number}", "step"), self._generators:
                    return_, length, checksum = episodes.play(limit, self._give_way)
                streams = env.stepper.streams
                capped = not (streams.terminated | streams.truncated)
                return self._episode(return_, length, env.stepper.info_of(0), capped), checksum
        return self._play_step_by_step(number, start, limit)

    def _episode(self, return_: float, length: int, last_info: Mapping[str, Any], capped: bool) -> PlayedEpisode:
        logged = logged_numbers(last_info, self._log_info)
        success = logged.pop("is_success", None)
        return PlayedEpisode(return_, length, success, capped, (), tuple(logged.items()), self._totals.items())

    def _play_step_by_step(self, number: int, start: Any, limit: int) -> Played:
        env, seat, (obs, info) = self._env, self._seat, start
        where = f"Evaluation episode {number}, at step"
        method = mask_method(env, info, seat.mask_name)
        seat.reset()
        try:
            checksum = seat.check(obs, 0)
        except EnvError as fault:
            raise EnvError(f"{where} 0: {fault}") from None

        return_ = 0.0
        for step in range(1, limit + 1):
            self._give_way()
            action = seat.act(obs, info, method, where, step - 1)
            try:
                obs, reward, terminated, truncated, info = five_values(self._step(copy_of(action)))  # It may change.
            except Exception as error:
                explain_step(error, f"{where} {step}")
                raise
            try:
                checksum = seat.check(obs, checksum)
                reward = self._totals.add_step(reward, info := as_info(info))
                terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
            except EnvError as fault:
                raise EnvError(f"{where} {step}: {fault}") from None
            return_ += reward
            if self._on_step:
                self._on_step(
                    PlayedStep(number, step, action, obs, reward, terminated, truncated and not terminated, info)
                )
            if terminated or truncated:
                break
        return self._episode(return_, step, info, not (terminated or truncated)), checksum


class _TeamPlayer:
    """As `Player`, with a policy for each agent of a team."""

    def __init__(
        self,
        team: Team,
        policies: Mapping[AgentId, Callable[..., Any]],
        options: EnvOptions,
        on_step: Callable[[PlayedStep], object] | None,
        give_way: Callable[[], object],
    ) -> None:
        self._give_way = give_way
        self._team, self._on_step, self._generators = team, on_step, OwnGenerators(team)
        self._log_info, self._totals = options.log_info, Totals(options)
        team.channels = Channels(weights=options.reward_weights)
        self._seats = {
            agent: Seat(policies[agent], *spaces, options_for(options, leaf_names(spaces[0])))
            for agent, spaces in ((agent, team.spaces(agent)) for agent in team.agents)
        }

    def reset(self, number: int, seed: int) -> Any:
        with self._generators.seeded(seed := _episode_seed(seed, number)):
            return self._team.reset(seed, f"Evaluation episode {number}, at step 0")

    def play(self, number: int, reports: AgentSteps, limit: int) -> Played:
        team, seats = self._team, self._seats
        where = f"Evaluation episode {number}, at step"
        for seat in seats.values():
            seat.reset()
        self._totals.clear()
        between_lives = set()  # Agents that have ended. One that returns starts with a blank memory.
        checksum, returns = self._check(reports, 0, f"{where} 0"), dict.fromkeys(team.agents, 0.0)
        for step in range(1, limit + 1):
            self._give_way()
            actions = {
                agent: seats[agent].act(each.obs, each.info, None, where, step - 1)
                for agent, each in reports.items()
                if each.asked
            }
            with self._generators:
                reports = team.step(copy_of(actions), f"{where} {step}")
            checksum = self._check(reports, checksum, f"{where} {step}")
            for agent, (obs, reward, terminated, truncated, _, info, parts) in reports.items():
                returns[agent] += reward
                try:
                    self._totals.add(parts, info if agent in actions else None)
                except EnvError as fault:
                    raise EnvError(f"{where} {step}: for agent {agent!r}, {fault}") from None
                if terminated or truncated:
                    between_lives.add(agent)
                elif agent in between_lives:
                    between_lives.remove(agent)
                    seats[agent].reset()
                if self._on_step:
                    action = actions.get(agent)
                    self._on_step(PlayedStep(number, step, action, obs, reward, terminated, truncated, info, agent))
            if team.over:
                break
        with located(f"{where} {step}", "step"):
            logged = dict(team.outcome(self._log_info).logged)
        success, shares = logged.pop("is_success", None), tuple(returns.items())
        of_info = tuple(logged.items()), self._totals.items()
        return PlayedEpisode(sum(returns.values()), step, success, not team.over, shares, *of_info), checksum

    def _check(self, reports: AgentSteps, checksum: int, where: str) -> int:
        for agent, report in reports.items():
            try:
                checksum = checksum if report.obs is None else self._seats[agent].check(report.obs, checksum)
            except EnvError as fault:
                raise EnvError(f"{where}: for agent {agent!r}, {fault}") from None
        return checksum
