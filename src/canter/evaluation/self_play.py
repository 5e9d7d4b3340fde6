"""In a contest the team's return is the same whoever wins, so a policy is scored against random opponents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from canter.core.arrays import Array
from canter.envs.teams.team import AgentId
from canter.evaluation.episodes import Players
from canter.evaluation.evaluate import Evaluation
from canter.evaluation.seating import RANDOM

TELLING_EPISODES = 200  # So many of a run's first episodes decide whether its game is a contest.


def is_contest(shares: Sequence[Array]) -> bool:
    """From each agent's returns: whether they cancel, or their total varies far less than they do."""
    if len(shares) < 2 or not np.size(shares):
        return False
    table = np.array(shares)[:, :TELLING_EPISODES]
    total, rounding = table.sum(0), 1e-6 * np.abs(table).max()
    is_steady = len(total) >= 10 and total.var() + rounding**2 < 0.1 * table.var(1).sum()
    return bool(is_steady or np.abs(total).max() < rounding)


def play_each_seat(policy: Players, agents: Sequence[AgentId], play: Callable[[Players], Evaluation]) -> Evaluation:
    """`play` plays the same episodes at each call. The policy takes one seat at a time, and the rest act at random."""
    by_name = {str(agent): each for agent, each in policy.items()} if isinstance(policy, Mapping) else {}
    others = dict.fromkeys(agents, RANDOM)
    return over_seats({agent: play(others | {agent: by_name.get(str(agent), policy)}) for agent in agents})


def over_seats(played: Mapping[AgentId, Evaluation]) -> Evaluation:
    """Joins the seats' evaluations on the same episodes. A return is the mean of what each seat earned in its own."""
    count = min(len(each.returns) for each in played.values())  # A cap may have ended some early.
    own = {agent: each.agent_returns[agent][:count] for agent, each in played.items()}
    # An entry of `info` may have come up in only some seats' episodes.
    totals = dict.fromkeys(name for each in played.values() for name in each.totals)
    info = dict.fromkeys(key for each in played.values() for key in each.info)
    zeros = np.zeros(count)
    return replace(
        next(iter(played.values())),
        returns=np.mean(list(own.values()), 0),
        lengths=np.mean([each.lengths[:count] for each in played.values()], 0),
        success_rate=None,  # It counts the opponents' too.
        capped=max(each.capped for each in played.values()),
        agent_returns=own,
        totals={name: np.mean([x.totals.get(name, zeros)[:count] for x in played.values()], 0) for name in totals},
        info={key: float(np.mean([x.info[key] for x in played.values() if key in x.info])) for key in info},
    )
