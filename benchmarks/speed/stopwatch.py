"""Times laps of a run from inside it. Between two laps the run stands still, so that another side can have its turn."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Counts = list[tuple[int, int]]  # For each optimiser: the steps that it has taken, and the weights that it moves.


@dataclass(frozen=True)
class Lap:
    steps: int
    updates: int
    parameters: int
    seconds: float


class TimeUpError(Exception):
    """Ends a run, and spares the time that it would take to save itself."""


def tally(counts: Counts) -> tuple[int, int]:
    """Updates and parameters. An update has moved every optimiser."""
    updates, parameters = zip(*counts, strict=True)
    return min(updates), sum(parameters)


class Stopwatch:
    """The first lap is the start-up, to `first_step`. Each further one is whole rounds, for at least its seconds."""

    def __init__(
        self,
        first_step: int,
        round_steps: int,
        seconds: Iterable[float],
        report: Callable[[Lap], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`seconds` has the length of each lap, and may keep the run waiting for it."""
        self._round_steps, self._seconds, self._report, self._clock = round_steps, iter(seconds), report, clock
        self._due, self._step, self._updates = first_step, 0, 0
        self._began = self._deadline = clock()

    def tick(self, step: int, counts: Callable[[], Counts]) -> None:
        """To be called at least once a round, always at the same place in it."""
        if step < self._due:
            return
        self._due = step + self._round_steps
        if self._clock() < self._deadline:
            return
        updates, parameters = tally(counts())  # Before the clock, since it waits for any work that JAX has queued.
        self._report(Lap(step - self._step, updates - self._updates, parameters, self._clock() - self._began))
        if (seconds := next(self._seconds, None)) is None:
            raise TimeUpError
        self._step, self._updates, self._began = step, updates, self._clock()
        self._deadline = self._began + seconds
