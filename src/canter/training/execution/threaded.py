"""Asynchronous updates: the environments run through one sync period while the agent learns from the one before.

A period is the fewest whole rollouts, or periods of `update_every_steps`, that make `LEAST_SYNC_STEPS`. The two threads
share nothing during one. The actor has a snapshot of the agent and an inbox for its rows. The learner has the agent and
the storage, and goes through a finished period step by step, doing just what inline updates would have done with those
rows. Periods end at fixed steps, so timing decides nothing.

It follows that the learner may as well go through its period at once, in the actor's thread. It does wherever that is
quicker, as it is when both spend their time in Python.

A third thread gathers each large replay batch during the update before it. Such a batch is drawn one update early, so
it sees neither that update's priorities nor the newest rows.
"""

import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from canter.accel.devices import using_threads
from canter.accel.engine import Engine
from canter.core.arrays import Array
from canter.core.console import AbandonedError
from canter.core.marks import active_engine
from canter.training.agent_group import AgentGroup, Schedules, join_states, split_states
from canter.training.execution.inline import Execution, Setup
from canter.training.execution.pacing import Pacer
from canter.training.execution.snapshot import Snapshot


class Background:
    """The learner's thread. Its methods are for the thread that entered `running`, here called the foreground.

    Tracing a method sets flags of the whole process and rewinds its global generators, which an environment may be
    drawing from. So each thread traces only while the other rests: the foreground does in `give_way` and `wait`.
    """

    def __init__(self, engine: Engine) -> None:
        self.cancelled = False  # A job should return when it sees this.
        self._threads, self._accelerator = engine.choices.threads, engine.add_accelerator()
        self._job: Future[None] | None = None
        self._change = threading.Condition()
        self._foreground_rests = self._needs_quiet = False
        self._context = contextvars.Context()  # What a job sees in the foreground is what it would in the thread.
        self._context.run(self._choose_engine)
        if self._accelerator is not None and engine.accelerator is not None:
            self._accelerator.alone, engine.accelerator.alone = self._quiet, self._idle

    @contextmanager
    def running(self) -> Iterator[None]:
        """The last job is finished on leaving, or after an exception cancelled. The thread ends either way."""
        with (
            using_threads(1),
            ThreadPoolExecutor(1, "canter-learner", self._prepare_thread) as self._executor,
        ):
            try:
                yield
                self.wait()
            finally:
                with self._change:
                    self.cancelled = self._foreground_rests = True
                    self._change.notify_all()

    def start(self, job: Callable[[], None]) -> None:
        self._job = self._executor.submit(job)
        self._job.add_done_callback(lambda _: self._announce())

    def run_here(self, job: Callable[[], None]) -> None:
        """As `start`, but the job is done on returning. What it raises is still left to `wait`."""
        self._job, self._foreground_rests = None, True
        try:
            with using_threads(self._threads) if self._threads > 1 else nullcontext():
                self._context.run(job)
        except Exception as error:
            self._job = Future()
            self._job.set_exception(error)
        finally:
            self._foreground_rests = False

    def wait(self) -> None:
        """Returns when the job is done, or raises what it raised."""
        if self._job is not None:
            self._rest_until(self._job.done)
            self._job.result()

    def give_way(self) -> None:
        if self._needs_quiet:
            self._rest_until(lambda: not self._needs_quiet)

    def _rest_until(self, condition: Callable[[], bool]) -> None:
        with self._change:
            self._foreground_rests = True
            self._change.notify_all()
            self._change.wait_for(condition)
            self._foreground_rests = False

    def _announce(self) -> None:
        with self._change:
            self._change.notify_all()

    def _prepare_thread(self) -> None:
        torch.get_num_threads()  # A thread's first question sets its count, and would undo the next line.
        torch.set_num_threads(self._threads)
        self._choose_engine()

    def _choose_engine(self) -> None:
        if self._accelerator is not None:
            active_engine.set(self._accelerator.call)

    @contextmanager
    def _idle(self) -> Iterator[None]:
        self.wait()
        yield

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        with self._change:
            self._needs_quiet = True
            self._change.wait_for(lambda: self._foreground_rests)
        try:
            yield
        finally:
            self._needs_quiet = False
            self._announce()


LEAST_SYNC_STEPS = 64  # Enough to repay waking a thread and copying the weights.


_Ticks = list[tuple[int, int]]  # After each step of a period: the clock, and the next row's number.


class ThreadedExecution(Execution):
    def __init__(self, setup: Setup) -> None:
        snapshots, self._learner = list(map(Snapshot, setup.agents)), Background(setup.engine)
        super().__init__(setup, [each.agent for each in snapshots])
        rollout = setup.config.agent.needs().rollout
        every = rollout.steps * self.collector.count if rollout else self.groups[0].updater.period
        self._period_steps = -(-LEAST_SYNC_STEPS // every) * every
        self._period_end = 0
        self._pacer, self._handed_over_at = Pacer(), 0.0
        self._lanes = [
            _Lane(group, snapshot, self._period_steps, setup.clock.budget)
            for group, snapshot in zip(self.groups, snapshots, strict=True)
        ]
        self._results: list[dict[str, float]] = []  # The metrics of the period that the learner has.

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self._learner.running():
            try:
                yield
            except AbandonedError:
                self.wait_for_learner()  # The run is about to be saved, so its period must not be cancelled halfway.
                raise

    def start_from_data(self) -> bool:
        is_cloned = super().start_from_data()
        if self.groups[0].data:
            self._lanes[0].snapshot.refresh()
        return is_cloned

    def wait_for_learner(self) -> None:
        self._learner.wait()

    def run_due(self, step: int) -> Iterable[dict[str, float]]:
        for lane in self._lanes:
            lane.ticks.append((step, lane.group.collector.inbox.stop))
        self.is_at_rest = step >= self._period_end or step >= self._clock.budget
        return self._run(step) if self.is_at_rest else ()

    def _run(self, step: int) -> Iterator[dict[str, float]]:
        results = self._take_results()
        if self._handed_over_at:
            self._pacer.add_period(time.perf_counter() - self._handed_over_at)
        yield from results
        if step >= self._clock.budget:
            self._hand_over()
            yield from self._take_results()

    def before_next_step(self) -> None:
        if not self.is_at_rest:
            self._learner.give_way()
        elif not self._clock.is_complete:  # The policy that reached its return is the one to keep.
            self._hand_over()
        self.set_schedules()
        if self._has_users_code and self.source.swaps_generators:
            self.wait_for_learner()  # The user's agent would draw from the environment's generators.

    def _take_results(self) -> list[dict[str, float]]:
        self.wait_for_learner()
        results, self._results = self._results, []
        return results

    def _hand_over(self) -> None:
        """Refreshes the actor's snapshot, and gives the learner the period that has just ended."""
        self._period_end = (self._clock.step // self._period_steps + 1) * self._period_steps
        changed = [lane.snapshot.refresh() for lane in self._lanes]
        if any(changed) and self._engine.accelerator:
            self._engine.accelerator.recheck()
        job = functools.partial(self._learn, [lane.end_period() for lane in self._lanes])
        self._handed_over_at = time.perf_counter()
        (self._learner.start if self._pacer.uses_thread else self._learner.run_here)(job)

    def _learn(self, periods: list[tuple[_Ticks, dict[str, Array]]]) -> None:
        for lane, period in zip(self._lanes, periods, strict=True):
            with lane.group.updater.prefetching():  # Ends with the period, so that no checkpoint has a batch to save.
                self._go_through(lane, *period)

    def _go_through(self, lane: "_Lane", ticks: _Ticks, rows: dict[str, Array]) -> None:
        """The learner's job.

        A GPU's metrics are read only at the end. Reading waits for it, and without that the next batches are gathered
        and sent to it while it still works on earlier ones.
        """
        storage, updater = lane.group.storage, lane.group.updater
        first_row, unread = storage.stop, []
        try:
            for step, stop in ticks:
                if step < updater.due and (step, stop) != ticks[-1]:
                    continue
                new = slice(storage.stop - first_row, stop - first_row)
                storage.write(storage.stop, {name: column[new] for name, column in rows.items()})
                lane.schedules.move_to(step)
                for metrics in updater.learn(step) if step >= updater.due else ():
                    if self._learner.cancelled:
                        return
                    if self._engine.choices.device == "cpu":
                        self._results.append(lane.group.named(updater.read(metrics, updater.updates, step)))
                    else:
                        unread.append((updater.copy(metrics), updater.updates, step))
        finally:  # A loss that is not finite is the cause of whatever failed after it.
            self._results += [lane.group.named(updater.read(*update)) for update in unread]

    def state_dict(self) -> dict[str, Any]:
        self.wait_for_learner()
        period = join_states([lane.state_dict() for lane in self._lanes]) | {
            "end": self._period_end,
            "results": [list(metrics.items()) for metrics in self._results],  # Pairs keep the order of columns.
        }
        return super().state_dict() | {"lap": period}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        period = state["lap"]
        self._period_end, self._results = period["end"], [dict(pairs) for pairs in period["results"]]
        for lane, own in zip(self._lanes, split_states(period), strict=True):
            lane.load_state_dict(own)


class _Lane:
    """One group's part in the period that the environments are running."""

    def __init__(self, group: AgentGroup, snapshot: Snapshot, period_steps: int, budget: int) -> None:
        self.group, self.snapshot = group, snapshot
        self.schedules = Schedules(group.agent, budget)  # The learner's. The group's own are the snapshot's.
        self.ticks: _Ticks = []
        # A step may end an episode, and then takes two rows. A period's last tick overshoots, and a start adds rows.
        self._period_rows = 2 * (period_steps * (len(group.spec.agents) or 1) + 2 * group.collector.count)
        self._open_inbox()

    def end_period(self) -> tuple[_Ticks, dict[str, Array]]:
        ticks, self.ticks = self.ticks, []
        return ticks, self._waiting_rows()

    def _open_inbox(self, rows_waiting: int = 0) -> None:
        self.group.collector.inbox = self.group.storage.sequel(rows_waiting + self._period_rows)

    def _waiting_rows(self) -> dict[str, Array]:
        inbox = self.group.collector.inbox
        return inbox.read(self.group.storage.stop, inbox.stop)

    def state_dict(self) -> dict[str, Any]:
        ticks = np.array(self.ticks, np.int64)
        return {"ticks": ticks, "rows": self._waiting_rows(), "snapshot": self.snapshot.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ticks = [(step, stop) for step, stop in state["ticks"].tolist()]
        self.snapshot.load_state_dict(state["snapshot"])
        self._open_inbox(len(state["rows"]["first"]))
        self.group.collector.inbox.write(self.group.storage.stop, state["rows"])
