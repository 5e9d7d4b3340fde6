"""Keeps episodes out of the storage until the user's function has scored them.

Late rewards are no transform, since they are real. Taking scores as they come would make the run depend on timing, so
an episode is stored when `pending_episodes` more have ended.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import warn
from canter.core.records import Episode
from canter.envs.late_reward import AwaitScore, Scorers, ScoringError, Trajectory
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.time_step import TimeStep
from canter.runs.config import Config
from canter.training.clock import Clock
from canter.training.sources.collector import Collector, Ended


@dataclass
class _Pending:
    number: int  # Counted from 1, as the rows of episodes.csv are.
    stream: int
    episode: Episode  # So far without its late reward.
    rows: dict[str, Array]
    result: AwaitScore | None = None


class LateCollector(Collector):
    """Stores whole episodes, in the order in which they ended."""

    holds_episodes_back = True

    def __init__(self, agent: Agent, time_step: TimeStep, config: Config, device: str) -> None:
        super().__init__(agent, time_step, config, device)
        settings = config.run
        assert settings.late_reward is not None
        self._sources = self.columns | {f"parts/{name}": part for name, part in self.parts.items()}
        self._most_pending = settings.pending_episodes
        workers, most_at_once = settings.reward_workers, settings.pending_episodes + self.count
        if workers is not None and workers > most_at_once:
            warn(
                f"With pending_episodes={settings.pending_episodes}, at most {most_at_once} of the {workers} "
                "reward_workers ever have an episode to score. Raise pending_episodes, in a new run."
            )
        self._scorers = Scorers(settings.late_reward, workers)
        self._running: list[list[dict[str, Array]]] = [[] for _ in range(self.count)]
        self._pending: deque[_Pending] = deque()
        self._ended = 0

    def _store_all(self) -> None:
        self._store(range(self.count))

    def _store(self, streams: Sequence[int]) -> None:
        for stream in streams:
            if self._sources["first"][stream]:
                self._running[stream] = []  # An episode that was dropped halfway cannot be scored.
            self._running[stream].append({name: source[stream].copy() for name, source in self._sources.items()})

    def _end(self, ended: Ended, step: int) -> list[Episode]:
        for stream, episode in zip(ended, super()._end(ended, step), strict=True):
            self._ended += 1
            self._pending.append(_Pending(self._ended, stream, episode, _stacked(self._running[stream])))
            self._running[stream] = []
        return []

    def release(self, clock: Clock) -> Iterator[Episode]:
        """Stores the episodes that are due, waiting for their scores if need be. One that gets none stays pending."""
        pending = self._pending
        if pending and pending[-1].result is None:
            for each in pending:
                name = f"episode {each.number:,} (it ended at step {each.episode.step:,})"
                each.result = each.result or self._scorers.submit(Trajectory.of(each.rows), name)
        while len(pending) > (0 if clock.step >= clock.budget else self._most_pending):
            assert pending[0].result is not None
            try:
                components = pending[0].result(clock.request)
            except ScoringError as error:
                raise ScoringError(
                    f"{error}\nThe run is saved, with every episode before that one. Start it again to go on, "
                    "with allow_code_change=True (--allow-code-change) if you mend the function."
                ) from None
            due = pending.popleft()
            due.rows["reward"][1:] += sum(components.values())
            totals = {name: float(values.sum()) for name, values in components.items()}
            if self.inbox is not self.storage:  # An inbox is sized for one sync period, and these steps are older.
                self.inbox = self.inbox.holding(self.storage.stop, len(due.rows["first"]))
            self.inbox.extend(due.stream, due.rows)
            yield replace(due.episode, return_=due.episode.return_ + sum(totals.values()), components=totals)

    def close(self) -> None:
        self._scorers.close()

    def state_dict(self) -> dict[str, Any]:
        """Results are not saved: a resumed run asks for them again."""
        late = {
            "ended": self._ended,
            "running": [_stacked(rows) if rows else {} for rows in self._running],
            "pending": [[each.number, each.stream, _episode_state(each.episode), each.rows] for each in self._pending],
        }
        return super().state_dict() | {"late": late}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        state = state["late"]
        self._ended = state["ended"]
        self._running = [
            [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            for columns in state["running"]
        ]
        self._pending = deque(
            _Pending(number, stream, _stored_episode(episode), rows)
            for number, stream, episode, rows in state["pending"]
        )


def _episode_state(episode: Episode) -> dict[str, Any]:
    return vars(episode) | EpisodeInfo(episode.logged_info, episode.info).state_dict()


def _stored_episode(state: dict[str, Any]) -> Episode:
    info, totals = EpisodeInfo.from_state(state), state.get("totals", {})
    return Episode(state["step"], state["return_"], state["length"], info, totals=totals)


def _stacked(rows: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
