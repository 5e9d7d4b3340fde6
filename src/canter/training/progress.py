"""The running means behind a run's rows of metrics, and the line that shows its progress."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from canter.core.console import DrawBar, progress_bar, say
from canter.core.limits import column_of
from canter.core.records import Episode
from canter.evaluation.evaluate import show_return

_RECENT_EPISODES = 20


class MetricMeans:
    """Averages each metric between two rows of metrics.csv."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}  # For each name, the total and the count.
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.longest_episode = 0

    def add(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if (entry := self._sums.get(name)) is None:
                entry = self._sums[name] = [0.0, 0]
            entry[0] += value
            entry[1] += 1

    def add_episode(self, episode: Episode) -> None:
        self.recent_returns.append(episode.return_)
        self.longest_episode = max(self.longest_episode, episode.length)
        self.add({"return": episode.return_, "length": episode.length})
        if episode.agent_returns:
            self.add({f"return/{agent}": return_ for agent, return_ in episode.agent_returns.items()})
        if logged := episode.logged_info:
            self.add({"success_rate" if key == "is_success" else f"info/{key}": x for key, x in logged.items()})
        if episode.totals:
            self.add({column_of(name): total for name, total in episode.totals.items()})
        if episode.components:
            self.add({f"reward/{name}": total for name, total in episode.components.items()})

    @property
    def recent_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    def take_means(self) -> dict[str, float]:
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def state_dict(self) -> dict[str, Any]:
        # Pairs, since the order of names decides the order of columns.
        return {"sums": list(self._sums.items()), "recent": list(self.recent_returns), "longest": self.longest_episode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self.longest_episode = dict(state["sums"]), state["longest"]
        self.recent_returns.extend(state["recent"])


_LINE_EVERY_SECONDS = 10.0
_ENTRY_EVERY_SECONDS = 60.0
_FIRST_LINE_SECONDS = 3.0
_LEAST_RATE_SECONDS = 0.5  # Over less than this, a rate means nothing.
# The rate is measured over this many calls, or about 20 seconds, so that a warm-up soon drops out of it. A window in
# seconds could be filled by one long update or evaluation, and then hold almost no steps.
_RATE_MARKS = 80


class Progress:
    """A bar on a terminal, a line now and then elsewhere, and a line a minute for `log`."""

    def __init__(
        self,
        budget: int,
        shown: bool,
        compiling_seconds: Callable[[], float],
        log: Callable[[str], None] | None = None,
        unit: str = "steps",
    ) -> None:
        self.budget, self.shown, self._compiling_seconds, self._log = budget, shown, compiling_seconds, log
        self._unit = unit
        self._bar: DrawBar | None = None
        self._marks: deque[tuple[float, int]] = deque(maxlen=_RATE_MARKS)  # Times and steps.
        self._next_line_at = self._next_entry_at = 0.0

    def say(self, text: str) -> None:
        if self.shown:
            say(text)

    @contextmanager
    def showing(self) -> Iterator[None]:
        with progress_bar(self.budget) if self.shown else nullcontext() as self._bar:
            yield

    def update(self, step: int, recent_return: float | None, last: bool = False) -> None:
        now = time.monotonic() - self._compiling_seconds()  # Compiling happens once, and says nothing of the rest.
        if not self._marks:
            self._next_line_at = self._next_entry_at = now + _FIRST_LINE_SECONDS
        self._marks.append((now, step))
        since, from_step = self._marks[0]
        if step == from_step or (now - since < _LEAST_RATE_SECONDS and not last):
            return
        text = self._describe(step, recent_return, (step - from_step) / max(now - since, 1e-9), last)
        if self._log and (last or now >= self._next_entry_at):
            self._next_entry_at = now + _ENTRY_EVERY_SECONDS
            self._log(text)
        if self._bar is not None:
            self._bar(step, text)
        elif last or now >= self._next_line_at:
            self._next_line_at = now + _LINE_EVERY_SECONDS
            self.say(text)

    def _describe(self, step: int, recent_return: float | None, rate: float, last: bool) -> str:
        cells = [f"{step:,}/{self.budget:,} {self._unit}"]
        if self._unit == "steps":
            cells.append(f"return {'-' if recent_return is None else show_return(recent_return)}")
        cells.append(f"{rate:{',.0f' if rate >= 10 else '.2g'}} {self._unit}/s")
        if not last:
            cells.append(f"{timedelta(seconds=round(max(0, self.budget - step) / rate))} left")
        return "  ".join(cells)
