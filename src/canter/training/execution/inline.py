"""The plain way of running, in which updates are made between steps. The other ways derive from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from canter.accel.engine import Engine
from canter.agents.agent import Agent
from canter.runs.config import Config
from canter.training.agent_group import AgentGroup, join_states, split_states
from canter.training.callbacks import Callbacks
from canter.training.clock import Clock
from canter.training.sources.source import Source
from canter.training.sources.teams import AnyCollector, TeamCollector


class Setup(NamedTuple):
    """What every way of running is built from."""

    config: Config
    callbacks: Callbacks
    clock: Clock
    engine: Engine
    source: Source
    agents: Sequence[Agent]  # One for each of the source's groups.


class Execution:
    """Has the run's agents, each with its collector and its updater, and says when and where they learn."""

    rank_count = 1  # The processes that share the run.
    is_at_rest = True  # All that was collected has been learned from, so the periodic tasks may be done.
    saves_itself = True  # Or else periodic checkpoints are left to whoever drives the loop.

    def __init__(self, setup: Setup, acting: Sequence[Agent] | None = None, uneven: bool = False) -> None:
        """`acting` choose the actions in the agents' place. With `uneven`, the clock counts others' steps too."""
        config, source, device = setup.config, setup.source, setup.engine.choices.device
        self.source, self._clock, self._engine = source, setup.clock, setup.engine
        self.groups = [
            AgentGroup(config, source, number, pair, device, uneven)
            for number, pair in enumerate(zip(setup.agents, acting or setup.agents, strict=True))
        ]
        collectors = [group.collector for group in self.groups]
        self.collector: AnyCollector = (
            TeamCollector(source.groups, collectors, source.time_step) if source.time_step.groups else collectors[0]
        )
        self._moving = [group.schedules for group in self.groups if group.schedules.moving]
        self._has_users_code = config.learns_with_users_code
        self._is_lent, self.next_due = False, 0
        callbacks = setup.callbacks  # One may hold the user's agent without having asked the run for it.
        self._allow_capture(not (callbacks.on_update or (callbacks.named and self._has_users_code)))

    def run_due(self, step: int) -> Iterable[dict[str, float]]:
        """Yields the metrics of each update that is due. The updates are made as the caller iterates."""
        for schedules in self._moving:
            schedules.move_to(step)
        return self._run(step) if step >= self.next_due else ()

    def _run(self, step: int) -> Iterator[dict[str, float]]:
        for group in self.groups:
            updater = group.updater
            for metrics in updater.learn(step) if step >= updater.due else ():
                yield group.named(updater.read(metrics, updater.updates, step))
        self.next_due = updater.due if len(self.groups) == 1 else 0

    def start_from_data(self) -> bool:
        """Before a new run's first step. Gives whether that has left the agent a clone of the data."""
        return self.groups[0].updater.start_from_data()

    def before_next_step(self) -> None:
        """After the periodic tasks, and before the next step."""

    def set_schedules(self) -> None:
        for group in self.groups:
            group.schedules.move_to(self._clock.step)

    def set_prices(self, prices: Mapping[str, float]) -> None:
        """Sets the price of each limited cost. No update may be in progress."""
        for group in self.groups:
            group.updater.set_prices(prices)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses the loop. Compiled code skips its checks unless the user's code can reach the agent."""
        if not (self._is_lent or self._has_users_code):
            self._engine.assume_unchanged()
        try:
            yield
        finally:
            self._engine.expect_changes()

    def wait_for_learner(self) -> None:
        """Waits until no other thread is changing the agents."""

    def lend(self) -> None:
        """The user is being handed an agent, so from now on compiled code must look for changes to it."""
        self.wait_for_learner()
        self._is_lent = True
        self._engine.expect_changes()
        self._allow_capture(False)

    def _allow_capture(self, allowed: bool) -> None:
        for group in self.groups:
            group.updater.allow_capture(allowed)

    def count_decisions(self) -> int:
        assert isinstance(self.collector, TeamCollector)
        return self.collector.decisions

    def state_dict(self) -> dict[str, Any]:
        return join_states([group.state_dict() for group in self.groups])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, own in zip(self.groups, split_states(state), strict=True):
            group.load_state_dict(own)

    def close(self) -> None:
        for group in self.groups:
            group.close()
