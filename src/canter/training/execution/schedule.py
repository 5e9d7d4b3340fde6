"""When rounds of learning are due."""

import math
from typing import Any

from canter.core.arrays import Array
from canter.core.ranks import least_over_ranks
from canter.experience.experience import Needs, ReplayNeeds
from canter.experience.rollout import Rollout
from canter.experience.storage import Storage
from canter.runs.settings import RunSettings

_CATCH_UP = 1.25  # The most rounds that follow a scored episode, as a multiple of those that its own steps call for.


class UpdateSchedule:
    """A round every `period` steps. Subclasses count something else, and so look again after every step."""

    def __init__(self, period: int = 1, warmup_steps: int = 0) -> None:
        self.period = period
        self.due = (warmup_steps // period + 1) * period  # No round is due before this step.

    def rounds(self, step: int) -> int:
        """How many to run now. They then count as done."""
        count = max(0, (step - self.due) // self.period + 1)
        self.due += count * self.period
        return count

    def state_dict(self) -> dict[str, Any]:
        return {"due": self.due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.due = state["due"]


class ByRollouts(UpdateSchedule):
    """A round whenever a rollout has its transitions."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__()
        self._rollout = rollout

    def rounds(self, step: int) -> int:
        self.due = step + 1
        return least_over_ranks(self._rollout.waiting)


class _Counting(UpdateSchedule):
    """Counts something in the storage's new rows, and has a round due for every so many."""

    def __init__(self, storage: Storage, needs: ReplayNeeds) -> None:
        super().__init__()
        self._storage, self._needs = storage, needs
        self._seen = self._counted = self._rounds_done = 0

    def _new_rows(self) -> Array:
        rows, self._seen = self._storage.arrivals(self._seen), self._storage.stop
        return rows

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pace": [self._seen, self._counted, self._rounds_done]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seen, self._counted, self._rounds_done = state["pace"]


class ByEpisodes(_Counting):
    """A round for every so many episodes that end after the warm-up."""

    def rounds(self, step: int) -> int:
        assert self._needs.every_episodes is not None
        self.due, rows = step + 1, self._new_rows()
        if step > self._needs.warmup_steps:
            self._counted += int(self._storage.ended(rows).sum())
        count = self._counted // self._needs.every_episodes - self._rounds_done
        self._rounds_done += count
        return count


class ByScoredSteps(_Counting):
    """A round for every so many steps whose late rewards have arrived.

    If updates have fallen behind, they catch up gradually, so that the scorers always have episodes.
    """

    def __init__(self, storage: Storage, needs: ReplayNeeds, batch_size: int, budget: int) -> None:
        super().__init__(storage, needs)
        self._batch_size, self._budget = batch_size, budget

    def rounds(self, step: int) -> int:
        needs, self.due, scored = self._needs, step + 1, len(self._new_rows())
        self._counted += scored
        every = needs.every_steps
        count = max(0, self._counted // every - needs.warmup_steps // every - self._rounds_done)
        if step < self._budget:
            count = min(count, math.ceil(_CATCH_UP * scored / every)) if self._counted > self._batch_size else 0
        self._rounds_done += count
        return count


def choose_schedule(needs: Needs, storage: Storage, rollout: Rollout | None, run: RunSettings) -> UpdateSchedule:
    if rollout is not None:
        return ByRollouts(rollout) if rollout.uneven else UpdateSchedule(rollout.size)
    assert needs.replay
    if needs.replay.every_episodes:
        return ByEpisodes(storage, needs.replay)
    if run.late_reward is not None:
        return ByScoredSteps(storage, needs.replay, needs.batch_size, run.steps)
    return UpdateSchedule(needs.replay.every_steps, needs.replay.warmup_steps)
