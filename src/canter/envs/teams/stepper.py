"""Stepping PettingZoo environments, in which each agent of each copy is a stream of its group."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.envs.channels import Channels
from canter.envs.codec.masks import find_mask, flatten_mask, misnamed_mask_notices
from canter.envs.contract import located
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.stepper import CopiesStepper, EnvInfo, Seeds, of_group
from canter.envs.stepping.time_step import TimeStep
from canter.envs.stepping.writer import StepWriter, info_shapes
from canter.envs.teams.groups import STATE_KEY, GroupSpec, form_groups
from canter.envs.teams.team import AgentId, AgentStep, AgentSteps, Team


class TeamStepper(CopiesStepper[Team]):
    """Fills a time step for each group, and an outer one with each team's reward and ending."""

    def _first_reset(self, index: int, seed: int) -> EnvInfo:
        team, options = self.envs[index], self._options
        team.channels = Channels.of(options)
        with self._generators[index].seeded(seed):
            first = self._starts[index] = team.reset(seed, f"Environment {index}, at its first reset")
            groups = form_groups(team, options, first)
        known = {key: value for report in first.values() for key, value in report.info.items()}
        notices = []
        if options.masks and all(group.codec.lacks_masks for group in groups):
            notices += misnamed_mask_notices(team, next(iter(first.values())).obs, known)
        return EnvInfo(
            groups[0].codec, info_shapes(known, options.info_keys), Channels.of(options).names, notices, groups
        )

    def attach(self, time_step: TimeStep, actions: dict[str, Array]) -> None:
        self.time_step, self.actions, self.count = time_step, actions, len(time_step.first)
        copies = range(min(self.envs), max(self.envs) + 1)
        self._groups = [
            _GroupWriter(group, own, of_group(actions, number), self._options, copies)
            for number, (group, own) in enumerate(zip(self.env_info.groups, time_step.groups, strict=True))
        ]
        self._writers = {agent: (writer, place) for writer in self._groups for place, agent in enumerate(writer.agents)}
        self._asked: dict[int, list[tuple[AgentId, _GroupWriter, int]]] = {}
        for index in self.envs:
            with self._generators[index]:
                self._put_start(index, self._starts.pop(index), f"Environment {index}, at its first reset")
        self._check_finite()

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._set_clock(steps)
        for index, seed in seeds.items():
            where = f"Environment {index}, after step {steps}"
            with self._generators[index].seeded(seed):
                self._put_start(index, self.envs[index].reset(seed, where), where)
        self._check_finite()

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        self._set_clock(steps)
        for writer in self._groups:
            writer.clear_step()
        ended, time_step = [], self.time_step
        for index, team in self.envs.items():
            if only is None or index in only:
                where = f"Environment {index}, at step {steps}"
                actions = {agent: writer.decode(row) for agent, writer, row in self._asked[index]}
                with self._generators[index]:
                    self._put(index, reports := team.step(actions, where), where)
                cut = team.over and any(report.truncated for report in reports.values())
                time_step.first[index] = False
                time_step.reward[index] = sum(report.reward for report in reports.values())
                for name, amounts in time_step.channels.items():
                    amounts[index] = sum(report.channels.get(name, 0.0) for report in reports.values())
                time_step.terminated[index], time_step.truncated[index] = team.over and not cut, cut
                if team.over:
                    ended.append(index)
                    with located(where, "step"):
                        self.episode_infos[index] = team.outcome(self._options.log_info)
        self._check_finite()
        return ended

    def keep_whole_info(self) -> None:
        for team in self.envs.values():
            team.keeps_whole_info = True

    def latest_info(self, index: int) -> EpisodeInfo:
        return EpisodeInfo(whole=self.envs[index].latest_infos)

    def _put_start(self, index: int, reports: AgentSteps, where: str) -> None:
        self.time_step.mark_first(index)
        for writer in self._groups:
            writer.clear_episode(index)
        self._put(index, reports, where)

    def _put(self, index: int, reports: AgentSteps, where: str) -> None:
        asked = self._asked[index] = []
        for agent, report in reports.items():
            writer, place = self._writers[str(agent)]
            row = index * len(writer.agents) + place
            writer.put(row, report)
            if report.asked:
                asked.append((agent, writer, row))
        # Only where it is read: an environment whose agents have all terminated may have no state to give.
        if self.env_info.groups[0].state and any(report.asked or report.truncated for report in reports.values()):
            with located(where, "state"):
                state = {STATE_KEY: self.envs[index].env.state()}
                for writer in self._groups:
                    writer.put_state(index, state)

    def _set_clock(self, steps: int) -> None:
        for writer in self._groups:
            writer.steps = steps

    def _check_finite(self) -> None:
        for writer in self._groups:
            writer.check_finite()


class _GroupWriter(StepWriter):
    """Writes one group's time step, which has a row for each of its agents in each copy."""

    def __init__(
        self, group: GroupSpec, time_step: TimeStep, actions: Mapping[str, Array], options: EnvOptions, copies: range
    ) -> None:
        self.agents: Sequence[str] = group.agents
        size = len(group.agents)
        rows = range(copies.start * size, copies.stop * size)
        self._own = slice(rows.start, rows.stop)
        super().__init__(group.own_codec, len(time_step.first), options, time_step, rows)
        self.decode = group.codec.action.decoder(actions)
        self._state = [field for field in group.codec.fields if field.leaf.name in group.state]
        assert time_step.asked is not None
        self._asked = time_step.asked
        self._decided = [False] * len(time_step.first)  # In this life.
        self._of_one_step = [time_step.first, time_step.reward, time_step.terminated, time_step.truncated, self._asked]
        self._of_one_step += time_step.channels.values()
        # The network is run on every row, so those of absent agents hold a valid observation too.
        categories = (leaf for leaf in group.codec.spaces.leaves if leaf.starts)
        blanks: dict[str, Array] = {leaf.name: np.reshape(leaf.starts, leaf.shape) for leaf in categories}
        blanks[group.identity] = np.arange(size)
        self._blanks: list[tuple[Array, Any]] = [(leaf, blanks.get(name, 0)) for name, leaf in time_step.obs.items()]
        self._blanks += [(array, 0) for array in (*self._of_one_step, *time_step.info.values())]
        self._blanks += [] if time_step.mask is None else [(time_step.mask, True)]

    def clear_step(self) -> None:
        for array in self._of_one_step:
            array[self._own] = 0

    def clear_episode(self, index: int) -> None:
        rows = self._rows_of(index)
        self._decided[rows] = [False] * len(self.agents)
        for array, blank in self._blanks:
            array[rows] = blank

    def put(self, row: int, report: AgentStep) -> None:
        obs, reward, terminated, truncated, asked, info, channels = report
        if not self._decided[row]:
            if asked:
                self._decided[row] = True
                self.put_reset(row, obs, info, None)
        elif obs is not None:
            mask = self._final_mask(row, report) if truncated else None
            self.put_step(row, obs, reward, terminated, truncated, info, mask)
        elif truncated:
            fault = EnvError(
                "it is truncated, but has no final observation. Give one, since its value is learned from."
            )
            raise self.located(row, fault)
        else:
            self._terminated[row] = terminated
        self._reward[row], self._asked[row] = reward, asked
        self._decided[row] &= not (terminated or truncated)
        for name, amount in channels.items():
            self.time_step.channels[name][row] = amount

    def put_state(self, index: int, state: Mapping[str, Any]) -> None:
        for field in self._state:
            self.time_step.obs[field.leaf.name][self._rows_of(index)] = field.convert(field.pick(state))

    def located(self, index: int, fault: EnvError) -> EnvError:
        copy, place = divmod(index, len(self.agents))
        return EnvError(f"Environment {copy}, at step {self.steps}: for agent {self.agents[place]!r}, {fault}")

    def _put_channels(self, index: int, reward: Any, info: Mapping[str, Any]) -> Any:
        """The team has read them, and weighed the reward."""
        return reward

    def _final_mask(self, row: int, report: AgentStep) -> Array | None:
        """Games give no legal action to whoever is not to move. Its value is read from those of its last decision."""
        if self.time_step.mask is None:
            return None
        mask = find_mask(report.obs, report.info, None, self._mask_name)
        with suppress(EnvError):  # It is found again, and reported with its place.
            if mask is not None and self._mask_name:
                mask = self.codec.read_named_mask(mask)
            if mask is None or not flatten_mask(self.codec.action, mask).any():
                last: Array = self.time_step.mask[row]
                return last
        return None

    def _rows_of(self, index: int) -> slice:
        return slice(index * len(self.agents), (index + 1) * len(self.agents))
