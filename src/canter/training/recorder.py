"""All that a run does besides collecting and learning: logs, evaluations, checkpoints and callbacks."""

import functools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from canter.core.arrays import Array
from canter.core.records import Episode
from canter.evaluation.evaluate import Evaluation
from canter.explaining.diagnostics import is_due
from canter.explaining.gradients import take_gradient_norms
from canter.runs.log_tables import EXCESS
from canter.runs.logs import RunLog, TextLog
from canter.runs.policy_file import PolicyFile
from canter.tracking.tracker import Tracker
from canter.training.callbacks import Training
from canter.training.checkpointer import Checkpointer, RunParts
from canter.training.execution.metrics import quantiles_of
from canter.training.progress import Progress

_TIMED_TASKS_EVERY_SECONDS = 0.25
_USUAL_CHECKPOINT_STEPS, _USUAL_CHECKPOINT_SECONDS = 100_000, 10.0
_HISTOGRAMS_EVERY_ROWS = 10
_COLUMNS = {"step", "updates", "return", "length", "eval_return", "eval_length", "eval_success_rate"}


class Recorder:
    def __init__(
        self, parts: RunParts, checkpointer: Checkpointer, logs: RunLog, text_log: TextLog, tracker: Tracker | None
    ) -> None:
        self._tracker = tracker
        self.parts, self.checkpointer, self.logs, self._text_log = parts, checkpointer, logs, text_log
        self._clock, self._means, self._callbacks = parts.clock, parts.means, parts.callbacks
        self._settings = settings = parts.config.run
        self.progress = Progress(
            settings.steps, settings.progress, parts.engine.compiling_seconds, text_log.write, parts.config.unit
        )
        self.training = Training(self)
        self.wants_saving = False  # A checkpoint is due, and is left to whoever drives the loop.
        self.own_columns = {*_COLUMNS, *parts.groups[0].agent.schedules, *["decisions"] * bool(parts.seats)}
        self.own_columns.update(prefix + column for prefix in ("", "eval_") for column in parts.episode_columns)
        self.next_due, self._next_timed_tasks = 0.0, 0.0

    def add_steps(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._add_episode(episode)
        for hook in self._callbacks.on_step:
            hook(self.training)

    def add_late_episodes(self, episodes: Iterable[Episode]) -> None:
        with self.checkpointer.saving_if_scoring_fails():
            for episode in episodes:
                self._add_episode(episode)

    def _add_episode(self, episode: Episode) -> None:
        more = (*episode.agent_returns.values(), *episode.totals.values())
        self.logs.episode(episode.step, episode.return_, episode.length, more)
        self._means.add_episode(episode)
        if self.parts.limits:
            self.parts.limits.add_episode(episode)
        if "is_success" in episode.logged_info:
            self.own_columns.add("success_rate")
        for hook in self._callbacks.on_episode:
            hook(self.training, episode)

    def add_update(self, metrics: dict[str, float]) -> None:
        self._means.add(metrics)
        self.own_columns.update(metrics)
        for hook in self._callbacks.on_update:
            hook(self.training, metrics)

    def do_due(self) -> None:
        if self._clock.step >= self.next_due and self.parts.execution.is_at_rest:
            self._do_periodic_tasks()
        if (now := time.monotonic()) >= self._next_timed_tasks:
            self._do_timed_tasks(now)

    def _do_periodic_tasks(self) -> None:
        """What goes by the count of steps."""
        settings, clock, every = self._settings, self._clock, self._settings.checkpoint_every_steps
        tasks = {
            "prices": (self.parts.limits.period if self.parts.limits else 0, self._adjust_prices),
            "log": (settings.log_every_steps, self.write_metrics),
            "histograms": (_HISTOGRAMS_EVERY_ROWS * settings.log_every_steps, self.write_histograms),
            "evaluate": (settings.eval_period_at(clock.step) if self.parts.evaluations.evaluator else 0, self.evaluate),
            "keep": (settings.keep_policy_every_steps, lambda: self.checkpointer.save_policy(kept=True)),
            "checkpoint": (_USUAL_CHECKPOINT_STEPS, self._checkpoint_unless_recent)
            if every is None
            else (every, self._checkpoint),
        }
        for name, (period, task) in tasks.items():
            if clock.is_due(name, period):
                task()
                clock.done_at[name] = clock.step
        self.next_due = min((clock.step // period + 1) * period for period, _ in tasks.values() if period)

    def _do_timed_tasks(self, now: float) -> None:
        """What goes by the wall clock: the progress bar, flushing the logs, and the settings in seconds."""
        if now >= self._clock.deadline:
            self._clock.note_deadline(now)
        self._next_timed_tasks = min(now + _TIMED_TASKS_EVERY_SECONDS, self._clock.deadline)
        self.show_progress()
        self.logs.flush()
        if self._tracker:
            self._tracker.poll()
        if now - self.checkpointer.saved_at >= (self._settings.checkpoint_every_seconds or math.inf):
            self._checkpoint()

    def _adjust_prices(self) -> None:
        """Not before learning has begun, since until then no price could lower a cost."""
        if (limits := self.parts.limits) and self.parts.updates:
            limits.adjust(self._clock.step)
            self.parts.execution.set_prices(limits.prices)

    def show_progress(self, last: bool = False) -> None:
        self.progress.update(self._clock.step, self._means.recent_return, last)

    def _checkpoint_unless_recent(self) -> None:
        """The usual period can pass in a quarter of a second."""
        if time.monotonic() - self.checkpointer.saved_at >= _USUAL_CHECKPOINT_SECONDS:
            self._checkpoint()

    def _checkpoint(self) -> None:
        if self.parts.execution.saves_itself:
            self.checkpointer.save()
        else:
            self.wants_saving = True

    def write_metrics(self, last: bool = False) -> None:
        parts, clock = self.parts, self._clock
        if not clock.done_at["log"]:
            self._callbacks.state_dict()  # Warns of what cannot be stored, long before the first checkpoint would.
        if means := self._means.take_means() | self._take_gradients_and_histograms():
            row: dict[str, float] = {"updates": parts.updates}
            if parts.seats:
                row["decisions"] = parts.execution.count_decisions()
            for name, schedule in parts.groups[0].agent.schedules.items():
                row[name] = schedule.at(clock.step, clock.budget)
            row |= parts.groups[0].updater.transforms.measure(self._means.recent_returns)
            row |= parts.limits.measures() if parts.limits else {}
            if last or is_due(clock.done_at["log"], clock.step, parts.updates):
                for group in parts.groups:  # The user's own metric of the same name comes first.
                    measured = group.named(group.diagnostics.of_networks())
                    means |= {name: value for name, value in measured.items() if name not in means}
            self.write_row(row | means)

    def _take_gradients_and_histograms(self) -> dict[str, float]:
        """Gradient norms and histograms' quantiles since the last row. The histograms also go to TensorBoard."""
        self.parts.execution.wait_for_learner()
        row: dict[str, float] = {}
        for group in self.parts.groups:
            row |= group.named(take_gradient_norms(group.agent)) if self._settings.log_gradients else {}
            if found := {group.prefix + name: values for name, values in group.updater.histograms.take().items()}:
                self.parts.evaluations.in_turn(functools.partial(self._write_histograms, self._clock.step, found))
                row |= quantiles_of(found)
        self.own_columns.update(row)
        return row

    def _write_histograms(self, step: int, histograms: dict[str, Array]) -> None:
        for name, values in histograms.items():
            self.logs.histogram(step, name, values)

    def write_row(self, values: dict[str, Any]) -> None:
        self.parts.evaluations.in_turn(functools.partial(self._write_row, self._clock.step, values))

    def _write_row(self, step: int, values: dict[str, Any]) -> None:
        self.logs.metrics(step, values)
        if self._tracker:
            self._tracker.add(step, values)
        for hook in self._callbacks.on_metrics:
            hook(self.training, {"step": step} | {name: float(value) for name, value in values.items()})

    def write_histograms(self) -> None:
        self.training.log_histogram("recent_returns", list(self._means.recent_returns))
        self.parts.execution.wait_for_learner()
        for group in self.parts.groups:
            for name, weight in group.agent.named_parameters():
                if weight.requires_grad:
                    self.training.log_histogram(f"weights/{group.prefix}{name}", weight)

    def evaluate(self, counts: bool = True) -> None:
        """One that does not count, as at a pause, neither replaces the best policy nor finishes the run."""
        evaluations, clock = self.parts.evaluations, self._clock
        assert evaluations.evaluator is not None
        evaluations.evaluator.choose_opponent(self.logs.read_episodes)
        # Training goes on meanwhile only if nothing could act on the score.
        may_lag = counts and clock.running and self._settings.stop_at_return is None and not self._callbacks.named
        with self.checkpointer.saving_if_scoring_fails():
            begun = evaluations.begin(self._means.longest_episode, may_lag)
        policy, taught = self.checkpointer.current_policy(), evaluations.evaluator.score_teacher()
        clock.done_at["evaluate"] = clock.step
        evaluations.when_played(begun, functools.partial(self._report_evaluation, policy, taught, counts))

    def _report_evaluation(
        self, policy: PolicyFile, taught: Evaluation | None, counts: bool, evaluation: Evaluation
    ) -> None:
        evaluations, step = self.parts.evaluations, policy.step
        evaluations.latest = evaluation
        self._text_log.write(f"Evaluated at step {step:,}: {evaluation}")
        row = {f"eval_{name}": mean for name, mean in evaluation.measures().items()}
        row |= {EXCESS: evaluation.excess} if evaluation.limits else {}
        self._write_row(step, row | ({"teacher_return": taught.mean} if taught else {}))
        if counts:
            self._clock.note_score(step, -math.inf if evaluation.excess else evaluation.mean)
        if evaluations.best_return is None or (counts and evaluations.is_best(evaluation)):
            evaluations.best_return, evaluations.best_excess = evaluation.mean, evaluation.excess
            self.checkpointer.save_best(policy)
        for hook in self._callbacks.on_evaluation:
            hook(self.training, evaluation)
