"""The training loop. Every way of running is this class, with other parts handed in."""

from dataclasses import dataclass

from canter.training.bursts import Bursts
from canter.training.clock import Clock
from canter.training.execution.inline import Execution
from canter.training.recorder import Recorder
from canter.training.sources.source import Source
from canter.training.sources.teams import AnyCollector


@dataclass(frozen=True)
class Loop:
    """A run is safe to save between calls of `collect` and `learn`, and also where a signal cuts `learn` short."""

    clock: Clock  # Counts the steps, and says when the run is over.
    source: Source  # Takes the steps: in environments, in the user's own loop, or on every rank.
    collector: AnyCollector  # Chooses their actions, and stores them.
    execution: Execution  # Learns from what is stored: between steps, in a thread, or across ranks.
    recorder: Recorder  # Logs, evaluates, saves and calls the callbacks.
    bursts: Bursts | None = None  # For an environment in tensors: takes many steps at a time.

    def run(self) -> None:
        self.learn()  # A signal may have cut short something that was due before the last checkpoint.
        while self.clock.running:
            self.collect()
            self.learn()

    def collect(self) -> None:
        """Acts, steps and stores. New episodes begin only after the callbacks have heard of those that ended."""
        if self.bursts and self.bursts.take():
            return
        steps, episodes = self.source.collect(self.collector, self.clock.step)
        self.clock.step += steps
        self.recorder.add_steps(episodes)
        if self.source.restarts_due:
            self.source.restart(self.collector)

    def learn(self) -> None:
        """Does all that is due: updates, and then logs, evaluations and checkpoints."""
        if self.collector.holds_episodes_back:
            self.recorder.add_late_episodes(self.collector.release(self.clock))
        for metrics in self.execution.run_due(self.clock.step):
            self.recorder.add_update(metrics)
        self.recorder.do_due()
        self.execution.before_next_step()
