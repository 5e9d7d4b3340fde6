"""Turns the steps of a team into each agent's transitions, which reach from one of its decisions to the next.

A stream's row is written only where its agent is asked to act, or ends. It holds the discounted rewards since the last
row, and the steps that have `elapsed`. So a rollout pools the transitions of whichever agents have closed one, and an
agent that is waiting when a curriculum changes task loses its open transition.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.records import Episode
from canter.envs.stepping.stepper import in_group
from canter.envs.stepping.time_step import TimeStep
from canter.envs.teams.groups import GroupSpec
from canter.experience.batches import CHANNELS
from canter.experience.teams import PRESENT_COLUMN
from canter.runs.config import Config
from canter.training.clock import Clock
from canter.training.sources.collector import Collected, Collector, Ended


class GroupCollector(Collector):
    """A stream is one agent in one environment. While it waits, its action and memory stay, and its rewards add up."""

    def __init__(self, agent: Agent, steps: TimeStep, joint: TimeStep, config: Config, device: str) -> None:
        """`steps` is the group's share of `joint`."""
        assert steps.asked is not None
        self._steps, self._joint, self._asked = steps, joint, steps.asked
        self._size = len(steps.first) // len(joint.first)
        self._by_step, self._team_reward = config.run.discount_per == "step", config.run.team_reward
        self._gamma = config.agent.needs().gamma if self._by_step else 1.0
        self._elapsed = np.zeros(len(steps.first), np.int32)  # Steps since each stream's last decision.
        self.decisions = np.zeros((), np.int64)
        closed = replace(steps, reward=np.zeros_like(steps.reward), truncated=np.zeros_like(steps.truncated))
        closed = replace(closed, channels={name: np.zeros_like(each) for name, each in steps.channels.items()})
        # What is added up between two decisions: where, and from the agent's own or the team's.
        self._sums = [(closed.reward, steps.reward, joint.reward)]
        self._sums += [(each, steps.channels[name], joint.channels[name]) for name, each in closed.channels.items()]
        super().__init__(agent, closed, config, device, uneven=True)
        self._held = [array for array in self.actor.outputs.values() if array.ndim]

    def _more_columns(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {"elapsed": self._elapsed} if self._by_step else {}

    def act(self, step: int) -> dict[str, Array]:
        """The network runs on every stream, so that its shapes never change. Only the asked keep the result."""
        waiting = np.flatnonzero(~self._asked)
        self.decisions += self.count - len(waiting)
        if len(waiting) < self.count:
            before = [(array, array[waiting]) for array in self._held] if len(waiting) else []
            super().act(step)
            for array, rows in before:
                array[waiting] = rows
        return self.parts

    def begin_agents(self, streams: Sequence[int]) -> None:
        self._forget(streams)
        self.time_step.truncated[streams] = False
        self._append([stream for stream in streams if self._asked[stream]])

    def record_agents(self, step: int) -> None:
        steps = self._steps
        self.returns += steps.reward
        self.ticks += 1
        for name, total in self.totals.items():
            total += steps.channels[name]
        self._store_step(step)
        for memory in self._memory.values():  # An agent that comes back starts a new life.
            memory[steps.terminated | steps.truncated] = 0

    def _store_step(self, step: int) -> None:
        steps, joint, closed = self._steps, self._joint, self.time_step
        for total, own, teams in self._sums:
            total += self._gamma**self._elapsed * (teams.repeat(self._size) if self._team_reward else own)
        self._elapsed += 1
        # A curriculum cuts episodes short without the environment knowing.
        closed.truncated[...] = steps.truncated | (joint.truncated.repeat(self._size) & self._asked & ~steps.first)
        self._append(np.flatnonzero(self._asked | steps.terminated | steps.truncated).tolist())

    def _append(self, streams: list[int]) -> None:
        if not streams:
            return
        for total, _, _ in self._sums:
            total[self._steps.first] = 0  # What came before an agent's first decision is only reported.
        if len(streams) == self.count:
            self.inbox.append_all()
        else:
            self.inbox.append(streams)
        for waiting in (self._elapsed, *(total for total, _, _ in self._sums)):
            waiting[streams] = 0

    def _arrays(self) -> dict[str, Array]:
        waiting = {"reward": self.time_step.reward, "elapsed": self._elapsed, "decisions": self.decisions}
        return super()._arrays() | waiting | {CHANNELS + name: each for name, each in self.time_step.channels.items()}

    def state_dict(self) -> dict[str, Any]:
        # The stored rows do not show this for a stream that has waited until all of its own were overwritten.
        return super().state_dict() | {"newest": list(self.storage.newest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.storage.newest = list(state["newest"])


class JointCollector(GroupCollector):
    """Stores a row for every member at every step, with the team's reward and endings, and with who is present."""

    def _more_columns(self, columns: dict[str, Array]) -> dict[str, Array]:
        of_team = {name: getattr(self._joint, name) for name in ("first", "reward", "terminated", "truncated")}
        of_team |= {CHANNELS + name: each for name, each in self._joint.channels.items() if CHANNELS + name in columns}
        # Each member gets a copy of its team's.
        self._of_team = {name: (np.zeros_like(columns[name]), source) for name, source in of_team.items()}
        self._present, self._acted = np.zeros((self.count, self._size), bool), np.zeros(self.count, bool)
        return {name: copies for name, (copies, _) in self._of_team.items()} | {PRESENT_COLUMN: self._present}

    def act(self, step: int) -> dict[str, Array]:
        self._acted[...] = self._asked
        if not self._asked.reshape(-1, self._size).any(1).all():
            raise SettingError(
                f"mixer cannot apply: at step {step:,} all the agents wait, so there are no values to mix. "
                "Ask one to act at every step, or use team_reward=True in the mixer's place."
            )
        return super().act(step)

    def begin_agents(self, streams: Sequence[int]) -> None:
        self._forget(streams)
        self._describe_teams(self._asked)
        self.inbox.append(streams)

    def _store_step(self, step: int) -> None:
        if self._memory and (self._asked & ~self._acted).any():
            raise SettingError(
                f"mixer cannot combine with memory or frame_stack here: after step {step:,} an agent acts that did not "
                "at that step, and they would take in the steps that it missed. Drop them, or use team_reward=True in "
                "the mixer's place."
            )
        # A member that is cut short has a value to bootstrap from only if the whole team is.
        self._describe_teams(self._asked | (self._steps.truncated & self._joint.truncated.repeat(self._size)))
        self.inbox.append_all()

    def _describe_teams(self, present: Array) -> None:
        self._present[...] = present.reshape(-1, self._size).repeat(self._size, 0)
        for copies, source in self._of_team.values():
            copies[...] = source.repeat(self._size)


class TeamCollector:
    """Stands for all the groups' collectors. To its caller, as to a `Collector`'s, a stream is an environment."""

    holds_episodes_back = False

    def __init__(self, groups: Sequence[GroupSpec], collectors: Sequence[Any], time_step: TimeStep) -> None:
        self._groups: list[tuple[GroupSpec, GroupCollector]] = list(zip(groups, collectors, strict=True))
        self.time_step, self.count = time_step, len(time_step.first)
        self.parts = {
            name: part for number, each in enumerate(collectors) for name, part in in_group(each.parts, number).items()
        }

    @property
    def decisions(self) -> int:
        return sum(int(collector.decisions) for _, collector in self._groups)

    def act(self, step: int) -> dict[str, Array]:
        for _, collector in self._groups:
            collector.act(step)
        return self.parts

    def begin(self, time_step: TimeStep, streams: Sequence[int]) -> None:
        self.time_step.fill_from(time_step)
        for group, collector in self._groups:
            size = len(group.agents)
            collector.begin_agents([env * size + place for env in streams for place in range(size)])

    def record(self, time_step: TimeStep, step: int, ended: Ended, taken: int | None = None) -> Collected:
        self.time_step.fill_from(time_step)
        for _, collector in self._groups:
            collector.record_agents(step)
        taken = self.count if taken is None else taken
        return taken, [self._episode(stream, step + taken, info) for stream, info in ended.items()]

    def release(self, clock: Clock) -> Iterator[Episode]:
        yield from ()

    def _episode(self, stream: int, step: int, info: dict[Any, Any]) -> Episode:
        returns, length, totals = {}, 0, dict.fromkeys(self.time_step.channels, 0.0)
        for group, collector in self._groups:
            for place, agent in enumerate(group.agents):
                own = collector.episode(stream * len(group.agents) + place, step, info)
                returns[agent], length = own.return_, own.length
                totals = {name: total + own.totals[name] for name, total in totals.items()}
        return Episode(step, sum(returns.values()), length, info, agent_returns=returns, totals=totals)


AnyCollector: TypeAlias = Collector | TeamCollector
