"""Shows how far a study has got: one bar on a terminal, and elsewhere a line now and then."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from canter.core.console import DrawBar, progress_bar, say
from canter.runs.folder import RunFolder
from canter.studies.planning.plan import PlannedRun

_BAR_EVERY_SECONDS, _LINE_EVERY_SECONDS = 1.0, 30.0
_TAIL_BYTES = 8192


class StudyProgress:
    """One display for a whole study. It reads the runs' own logs, so it works wherever they train."""

    def __init__(self, runs: Sequence[PlannedRun], waiting: Sequence[PlannedRun], shown: bool) -> None:
        self.total, self.finished, self.failed = len(runs), len(runs) - len(waiting), 0
        self._shown = shown
        self._budget = sum(run.member.steps for run in runs)
        self._steps_at_start = {run: _steps_taken(run) for run in waiting}
        self._steps_left = sum(run.member.steps - taken for run, taken in self._steps_at_start.items())
        self._running: set[PlannedRun] = set()
        self._lock = threading.Lock()
        self._first_seen: tuple[float, int] | None = None  # Time and steps left, once start-up is over.

    def say(self, text: str) -> None:
        if self._shown:
            say(text)

    def start(self, run: PlannedRun) -> None:
        with self._lock:
            self._running.add(run)

    def end(self, run: PlannedRun, failed: bool) -> None:
        with self._lock:
            self._running.remove(run)
            self._steps_left -= run.member.steps - self._steps_at_start[run]
            self.failed += failed
            self.finished += not failed

    @contextmanager
    def showing(self) -> Iterator[None]:
        """A thread draws it, because this one may be training."""
        with ExitStack() as stack:
            if self._shown:
                if bar := stack.enter_context(progress_bar(self._budget or 1)):
                    stack.callback(self._draw, bar)
                ended = threading.Event()
                thread = threading.Thread(target=self._keep_drawing, args=(bar, ended), daemon=True)
                thread.start()
                stack.callback(thread.join)
                stack.callback(ended.set)
            yield

    def _keep_drawing(self, bar: DrawBar | None, ended: threading.Event) -> None:
        while not ended.wait(_BAR_EVERY_SECONDS if bar else _LINE_EVERY_SECONDS):
            self._draw(bar)

    def _draw(self, bar: DrawBar | None) -> None:
        done, text = self.describe()
        if bar is None:
            self.say(text)
        else:
            bar(done, text)

    def describe(self) -> tuple[int, str]:
        """The steps done so far, with all those of failed runs, and a line of text."""
        with self._lock:
            gained = sum(max(0, _steps_taken(run) - self._steps_at_start[run]) for run in self._running)
            left, now = self._steps_left - gained, time.monotonic()
            facts = [f"{self.finished:,}/{self.total:,} runs", f"{len(self._running)} running"]
            facts += [f"{self.failed:,} failed"] * bool(self.failed)
        facts.append(f"{1 - left / (self._budget or 1):.0%} of the steps")
        if self._first_seen is None and gained:
            self._first_seen = now, left
        elif self._first_seen is not None and 0 < left < self._first_seen[1]:
            since, left_then = self._first_seen
            facts.append(f"{timedelta(seconds=round(left * (now - since) / (left_then - left)))} left")
        return self._budget - left, "  ".join(facts)


def _steps_taken(run: PlannedRun) -> int:
    """The step of the last whole row of its metrics."""
    try:
        with RunFolder(run.folder).metrics_path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return min(int(file.read().split(b"\n")[-2].partition(b",")[0]), run.member.steps)
    except (OSError, ValueError, IndexError):
        return 0
