"""Finds out by trying whether an asynchronous run is quicker with its second thread, or without."""

from collections import deque
from statistics import median

_PERIODS = 5  # Whose median is a way's time. A trial takes fewer if they are long.
_TRIAL_SECONDS = 0.25
_PATIENCE, _LONGEST_SECONDS = 100, 60.0  # Between two trials, the run goes on this many times what the last one cost.
_NEW_PHASE = 1.5  # Periods that change by this factor, as after a warm-up, call for a trial at once.


class Pacer:
    def __init__(self) -> None:
        self._thread_is_better = True
        self._usual: deque[float] = deque(maxlen=_PERIODS)  # The latest periods of the better way.
        self._trial: list[float] | None = None  # Those of the other, while it is tried.
        self._seconds_to_trial = _TRIAL_SECONDS
        self._at_verdict: float | None = None

    @property
    def uses_thread(self) -> bool:
        return self._thread_is_better == (self._trial is None)

    def add_period(self, seconds: float) -> None:
        if self._trial is not None:
            self._trial.append(seconds)
            if len(self._trial) == _PERIODS or sum(self._trial) >= _TRIAL_SECONDS:
                self._decide(self._trial)
            return
        self._usual.append(seconds)
        self._seconds_to_trial -= seconds
        if len(self._usual) == _PERIODS:
            has_changed = self._at_verdict and not 1 / _NEW_PHASE < median(self._usual) / self._at_verdict < _NEW_PHASE
            if has_changed or self._seconds_to_trial <= 0:
                self._trial = []

    def _decide(self, trial: list[float]) -> None:
        usual, tried = median(self._usual), median(trial)
        self._thread_is_better ^= tried < usual
        self._trial, self._at_verdict = None, min(usual, tried)
        self._seconds_to_trial = min(_TRIAL_SECONDS + _PATIENCE * abs(tried - usual) * len(trial), _LONGEST_SECONDS)
        self._usual.clear()
