"""Captures a round of `learn`, so that later ones are one call into C: sampling, updates and priorities.

Capturing notes the compiled programs that a round ran, and what Python put into their inputs. Any eager operation
spoils it. A later round runs the same programs on the same memory, so a run has the same bits whichever of its rounds
went through Python.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from canter.accel.cpu.sequence import Calls, CallSequence, can_capture, capturing
from canter.core.capturing import copied, spoil_capture
from canter.core.records import Metrics
from canter.experience.experience import Experience
from canter.training.execution.metrics import MOST_NUMBERS, column_names

_LONGEST_WAIT = 4096


class Numbers(dict[str, float]):
    """Metrics that are no longer tensors."""


class CapturedRound:
    """Can be run in place of any later round in which `learn` would get the same answers from its `Experience`."""

    def __init__(self, calls: Calls, names: list[list[str]], watched: "_Watched") -> None:
        self.calls, self.sequence, self.updates = calls, CallSequence(calls), len(names)
        self.periods = sorted(watched.periods)  # It crossed none of them.
        self._names, self._answers = names, list(watched.answers.items())

    def holds(self, experience: Experience) -> bool:
        for name, answer in self._answers:
            if getattr(experience, name) != answer:
                return False
        return self.sequence.holds()

    def run(self) -> list[dict[str, float]]:
        return self.metrics_of(self.sequence.numbers.item(0)) if self.sequence.run() else []

    def metrics_of(self, numbers: tuple[float, ...]) -> list[dict[str, float]]:
        """Each update's, from the numbers of one or more rounds."""
        if len(self._names[0]) == len(numbers):
            return [Numbers(zip(self._names[0], numbers, strict=True))]
        remaining, rounds = iter(numbers), len(numbers) // sum(map(len, self._names))
        return [Numbers(zip(names, remaining, strict=False)) for names in self._names * rounds]


class _Watched:
    """Stands for an `Experience`, and notes what `learn` asks of it."""

    def __init__(self, experience: Experience) -> None:
        vars(self).update(_experience=experience, periods=set(), answers={"_has_made_up": experience._has_made_up})

    _experience: Experience
    periods: set[int]
    answers: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experience, name)
        if name in ("is_last", "return_range"):
            self.answers[name] = value
        elif name not in ("rollout", "replay", "random", "held_out"):
            spoil_capture()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        spoil_capture()
        setattr(self._experience, name, value)

    def crossed(self, period: int) -> bool:
        self.periods.add(period)
        if has_crossed := self._experience.crossed(period):
            spoil_capture()
        return has_crossed


class Retries:
    """When to try a capture: soon, and after each failure ever more rarely. The first call of all compiles."""

    def __init__(self) -> None:
        self._left = self._wait = 1

    def is_due(self) -> bool:
        self._left -= 1
        return self._left < 0

    def note(self, succeeded: bool) -> None:
        self._left = self._wait = 1 if succeeded else min(2 * self._wait, _LONGEST_WAIT)


class RoundCapturer:
    """Tries to capture a round, until one does nothing but make compiled calls."""

    def __init__(self) -> None:
        self.round: CapturedRound | None = None
        self._retries = Retries()

    def usable(self, experience: Experience) -> CapturedRound | None:
        """The captured round, if it stands for this one."""
        if (captured := self.round) is None:
            return None
        for period in captured.periods:
            if experience.crossed(period):
                return None
        if not captured.holds(experience):
            self.round = None
        return self.round

    def is_due(self) -> bool:
        return self.round is None and self._retries.is_due() and can_capture()

    def capture(self, learn: Callable[[Any], Iterable[Metrics]], experience: Experience) -> list[Metrics]:
        """Runs a round, and gives the metrics of its updates."""
        watched, updates = _Watched(experience), []
        with capturing() as calls:
            for metrics in learn(watched):
                noted = (_noted(name, value, calls) for name, value in metrics.items() if name != "priority")
                updates.append({name: value for columns in noted for name, value in columns.items()})
        if calls.is_whole and updates and all(updates):
            self.round = CapturedRound(calls, [list(each) for each in updates], watched)
        self._retries.note(self.round is not None)
        return updates


def _noted(name: str, value: Any, calls: Calls) -> Metrics:
    """A copy of a metric: by its columns, if later rounds can give them."""
    if not isinstance(value, Tensor) or not 0 < value.numel() <= MOST_NUMBERS or value.element_size() == 2:
        calls.spoil()  # NumPy has no bfloat16.
    elif calls.is_whole:
        copy = copied(value)
        with torch._C._DisableTorchDispatch():
            numbers = copy.flatten().unbind()
        for number in numbers:
            calls.add_number(number)
        return dict(zip(column_names(name, value.shape), numbers, strict=True))
    return {name: value.detach().clone() if isinstance(value, Tensor) else value}
