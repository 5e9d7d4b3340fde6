"""Scores a policy on whole episodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.analysis.formatting import counted
from canter.analysis.intervals import mean_interval, share_interval
from canter.core.arrays import Array
from canter.core.errors import EnvError, SettingError
from canter.core.limits import PART, CostLimit, column_of, excess
from canter.core.schedule import parse_whole
from canter.core.settings import settings_of
from canter.envs.channels import missing_cost
from canter.envs.factory import AnyEnv, EnvFactory, opened
from canter.envs.options import EnvOptions
from canter.envs.teams.team import AgentId
from canter.evaluation.episodes import MAX_EPISODE_STEPS, PlayedEpisode, Players, play
from canter.evaluation.seating import check_against_training, check_late_reward, options_of, seat
from canter.evaluation.step_table import StepTable
from canter.policies.steps import counting_afresh
from canter.runs.settings import RunSettings

if TYPE_CHECKING:
    import pandas as pd

_MOST_AGENTS_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of a policy's episodes, as `evaluate` and `record` return them."""

    returns: Array  # Each episode's undiscounted sum of raw rewards; with several agents, of all of theirs.
    lengths: Array  # Each episode's steps.
    success_rate: float | None  # The mean of info["is_success"] or ["success"] at the ends, if there is one.
    capped: int  # How many episodes were stopped before they had ended.
    agent_returns: dict[AgentId, Array] = field(default_factory=dict)  # With several agents: each one's share.
    table: "pd.DataFrame | None" = field(default=None, repr=False)  # If asked for: a row for each step and agent.
    info: dict[str, float] = field(default_factory=dict)  # During a run: the mean of each number in `log_info`.
    # Each episode's sum of a cost, of a reward's part ("reward/0"), or of a number in `log_info`.
    totals: dict[str, Array] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)  # On the mean totals of those that are costs.
    sampled: "Evaluation | None" = field(default=None, repr=False)  # During a run with limits: with actions drawn.
    recording: Path | None = field(default=None, repr=False)  # From `record`: the file, or the frames' pattern.

    @classmethod
    def of(
        cls,
        episodes: Sequence[PlayedEpisode],
        table: "pd.DataFrame | None" = None,
        limits: Mapping[str, float] | None = None,
    ) -> "Evaluation":
        sums = [dict(episode.totals) for episode in episodes]
        totals = {name: np.array([each.get(name, 0.0) for each in sums]) for own in sums for name in own}
        successes = [episode.success for episode in episodes if episode.success is not None]
        shares = [dict(episode.agent_returns) for episode in episodes]
        infos = [dict(episode.info) for episode in episodes]
        keys = dict.fromkeys(key for info in infos for key in info)
        return cls(
            returns=np.array([episode.return_ for episode in episodes]),
            lengths=np.array([episode.length for episode in episodes]),
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
            agent_returns={agent: np.array([each[agent] for each in shares]) for agent in shares[0]},
            table=table,
            info={key: float(np.mean([info[key] for info in infos if key in info])) for key in keys},
            totals=totals,
            limits={name: limit for name, limit in (limits or {}).items() if name in totals},
        )

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the mean: Student's, or Wilson's if every return is 0 or 1."""
        if len(self.returns) > 1 and np.isin(self.returns, (0, 1)).all():
            return share_interval(self.mean, len(self.returns))
        return mean_interval(self.returns)

    @property
    def costs(self) -> dict[str, float]:
        """The mean total of each cost that has a limit."""
        return {name: float(self.totals[name].mean()) for name in self.limits}

    @property
    def excess(self) -> float:
        """How far the costs are over their limits, each as a share of its limit, summed. It is 0 if none is over."""
        return excess(self.costs, self.limits)

    def require_costs(self, names: Iterable[str]) -> None:
        """Raises an error if the environment never reported one of these costs."""
        for name in names:
            if name not in self.totals:
                raise EnvError(f"In an evaluation, {missing_cost(name, self.totals)}")

    def measures(self) -> dict[str, float]:
        """Its means, under the names that metrics.csv has for those of training."""
        means = {"return": self.mean, "length": float(self.lengths.mean())}
        means |= {f"return/{agent}": float(returns.mean()) for agent, returns in self.agent_returns.items()}
        means |= {} if self.success_rate is None else {"success_rate": self.success_rate}
        parts = {name: float(each.mean()) for name, each in self.totals.items() if name.startswith(PART)}
        means |= {column_of(name): mean for name, mean in (self.costs | parts).items()}
        if self.sampled:
            drawn = {"return": self.sampled.mean} | {column_of(name): x for name, x in self.sampled.costs.items()}
            means |= {f"sampled_{name}": mean for name, mean in drawn.items()}
        return means | {f"info/{key}": mean for key, mean in self.info.items()}

    def rows_by_agent(self) -> list[tuple[str, str]]:
        """For a summary: each agent's mean return, unless there are too many to read."""
        rows = [(f"  {agent}", show_return(returns.mean())) for agent, returns in self.agent_returns.items()]
        return rows if len(rows) <= _MOST_AGENTS_SHOWN else []

    def rows_by_total(self) -> list[tuple[str, str]]:
        """For a summary: each cost beside its limit, and the mean of every other total."""
        rows = {name: show_return(totals.mean()) for name, totals in self.totals.items()}
        for name, cost in self.costs.items():
            rows[name] = show_cost(cost, self.limits[name])
            rows[name] += f", {show_cost(self.sampled.costs[name], self.limits[name])} sampled" if self.sampled else ""
        return list(rows.items())

    def describe_return(self) -> str:
        """The mean return as text, with its interval, the number of episodes and the rate of success."""
        count = len(self.returns)
        spread = "95% interval {} to {}; ".format(*map(show_return, self.interval)) if count > 1 else ""
        success = "" if self.success_rate is None else f"; {self.success_rate:.0%} successes"
        capped = f"; {self.capped} capped" if self.capped else ""
        return f"{show_return(self.mean)} ({spread}{counted(count, 'episode')}{success}{capped})"

    def __str__(self) -> str:
        costs = (f"{name} {text}" for name, text in self.rows_by_total() if name in self.limits)
        return "; ".join([self.describe_return(), *costs])

    def _repr_html_(self) -> str:
        from canter.evaluation.view import as_html

        return as_html(self)


def show_return(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def show_cost(cost: float, limit: float) -> str:
    return f"{show_return(cost)} ({'over' if cost > limit else 'within'} its limit of {limit:,g})"


def evaluate(
    policy: Players,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
    table: bool = False,
    cost_limit: CostLimit = None,
    reward_weights: Sequence[float] | None = None,
    log_info: Sequence[str] | None = None,
) -> Evaluation:
    """Plays `episodes` episodes, which are the same for every policy that is given the same `seed`.

    The policy is any callable from an observation to an action. If it has a `reset` method, that is called at
    each episode's start; if it has a `mask` parameter, it is given the environment's mask.
    With several agents it plays every seat, or is a mapping from each agent to a policy or to "random".
    With `table`, the result's `table` has a row for each step and agent.
    A policy that was trained with wrappers or a late reward needs them again,
    in `wrappers` or around `env`, unless `wrappers=[]`.
    `cost_limit`, `reward_weights` and `log_info` say what `totals` has. By default they are those of the policy's run.
    """
    given = {"cost_limit": cost_limit, "reward_weights": reward_weights, "log_info": log_info}
    known = settings_of(RunSettings)
    options = replace(options_of(policy), **{name: known[name].read(x) for name, x in given.items() if x is not None})
    source = EnvFactory(env, env_kwargs, wrappers or ())
    with opened(source, seed=whole_number("seed", seed)) as made:
        check_against_training(policy, source, made, env_kwargs=env_kwargs, wrappers=wrappers)
        if wrappers is None:
            check_late_reward(policy, made)
        result = evaluate_on(
            policy, made, episodes=episodes, seed=seed, max_steps=max_steps, table=table, options=options
        )
    if cost_limit is not None:  # A policy's own limits do not bind an environment that has no such cost.
        result.require_costs(options.limits)
    return result


def evaluate_on(
    policy: Players,
    env: AnyEnv,
    *,
    episodes: int,
    seed: int,
    max_steps: int,
    table: bool = False,
    options: EnvOptions | None = None,
) -> Evaluation:
    """As `evaluate`, on an environment that is already open, and with no check that it is the policy's own."""
    options = options or options_of(policy)
    given = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    episodes, seed, max_steps = map(whole_number, given, given.values())
    players, unseen = seat(policy, env, seed)
    steps = StepTable() if table else None
    with counting_afresh():
        played = play(
            env,
            players,
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            stop_when_capped=max_steps == MAX_EPISODE_STEPS,  # An episode that long will hardly be the only one.
            on_step=steps.add if steps else None,
            options=replace(options, drop_keys=unseen or options.drop_keys),
        )
    return Evaluation.of(played, steps.frame() if steps else None, options.limits)


def whole_number(name: str, given: Any) -> int:
    try:
        return parse_whole(given)
    except ValueError as expected:
        raise SettingError(f"{name}={given!r} must be {expected}.") from None
