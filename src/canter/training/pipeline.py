"""The asynchronous loop: the environments run one lap while the agent learns from the lap before.

The two threads share nothing during a lap. The actor has a snapshot of the agent and an inbox for its rows. The
learner has the agent and the journal, and goes through a finished lap tick by tick, doing just what the synchronous
loop would have done with those rows. Laps end at fixed steps, so timing decides nothing.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from canter.agents.agent import Agent
from canter.core.arrival import Array
from canter.runs.config import Config
from canter.training.archive import Archive
from canter.training.background import Background
from canter.training.callbacks import Callbacks
from canter.training.engine import Engine
from canter.training.loop import Loop
from canter.training.schedules import Schedules
from canter.training.snapshot import Snapshot
from canter.training.world import World

LEAST_LAP_STEPS = 64  # Enough to repay waking a thread and copying the weights.


class AsynchronousLoop(Loop):
    def __init__(
        self, config: Config, world: World, agent: Agent, engine: Engine, archive: Archive, callbacks: Callbacks
    ) -> None:
        self._snapshot, self._learner = Snapshot(agent), Background(engine)
        super().__init__(config, world, agent, engine, archive, callbacks, acting=self._snapshot.agent)
        self._learning_schedules = Schedules(agent, config.run.steps)
        self._lap_steps = -(-LEAST_LAP_STEPS // self.updater.period) * self.updater.period
        self._lap_end = 0
        self._ticks: list[tuple[int, int]] = []  # After each step of this lap: the clock, and the next row's number.
        self._results: list[dict[str, float]] = []  # The metrics of the lap that the learner has.
        self._open_inbox()

    def stepping(self) -> AbstractContextManager[None]:
        return self._learner.running()

    def settle(self) -> None:
        self._learner.wait()

    def advance(self) -> None:
        if self.collector.late:
            self._take_late_rewards()
        self._ticks.append((self.step, self.collector.inbox.stop))
        if self.step >= self.settings.steps:
            self._take_results()
            self._hand_over()
            self._take_results()
            self._do_chores()
        elif self.step >= self._lap_end:
            self._take_results()
            self._do_chores()
            self._hand_over()
        else:
            self._learner.give_way()
        self.set_schedules()
        self._glance()

    def _recheck(self, retrace: bool = False) -> None:
        super()._recheck(retrace)
        self._learner.expect_tracing()

    def _open_inbox(self, rows_waiting: int = 0) -> None:
        # A step may end an episode, and then takes two rows. A lap's last tick overshoots, and a start adds rows.
        capacity = rows_waiting + 2 * (self._lap_steps + 2 * self.collector.count)
        self.collector.inbox = self.collector.journal.sequel(capacity)

    def _take_results(self) -> None:
        self.settle()
        results, self._results = self._results, []
        for metrics in results:
            self._report_update(metrics)

    def _hand_over(self) -> None:
        self._snapshot.refresh()
        self._lap_end = (self.step // self._lap_steps + 1) * self._lap_steps
        ticks, self._ticks = self._ticks, []
        self._learner.start(functools.partial(self._learn, ticks, self._waiting_rows()))

    def _waiting_rows(self) -> dict[str, Array]:
        return self.collector.inbox.read(self.collector.journal.stop, self.collector.inbox.stop)

    def _learn(self, ticks: list[tuple[int, int]], rows: dict[str, Array]) -> None:
        with self.updater.prefetching():  # Ends with the lap, so that no checkpoint has a batch to save.
            self._go_through(ticks, rows)

    def _go_through(self, ticks: list[tuple[int, int]], rows: dict[str, Array]) -> None:
        """Runs in the learner's thread.

        Metrics are read only at the end. Reading waits for a GPU, and without that the next batches are gathered
        and sent to it while it still works on earlier ones.
        """
        journal, updater = self.collector.journal, self.updater
        first_row, unread = journal.stop, []
        try:
            for step, stop in ticks:
                if step < updater.due and (step, stop) != ticks[-1]:
                    continue
                new = slice(journal.stop - first_row, stop - first_row)
                journal.write(journal.stop, {name: column[new] for name, column in rows.items()})
                self._learning_schedules.move_to(step)
                for metrics in updater.learn(step) if step >= updater.due else ():
                    if self._learner.cancelled:
                        return
                    kept = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in metrics.items()}
                    unread.append((kept, updater.updates, step))
        finally:  # A loss that is not finite is the cause of whatever failed after it.
            self._results = [updater.read(*update) for update in unread]

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        lap = {
            "end": self._lap_end,
            "ticks": np.array(self._ticks, np.int64),
            "rows": self._waiting_rows(),
            "results": [list(metrics.items()) for metrics in self._results],  # Pairs keep the order of columns.
            "snapshot": self._snapshot.state_dict(),
        }
        return super().state_dict() | {"lap": lap}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        lap = state["lap"]
        self._lap_end, self._results = lap["end"], [dict(pairs) for pairs in lap["results"]]
        self._ticks = [(step, stop) for step, stop in lap["ticks"].tolist()]
        self._snapshot.load_state_dict(lap["snapshot"])
        self._open_inbox(len(lap["rows"]["first"]))
        self.collector.inbox.write(self.collector.journal.stop, lap["rows"])
