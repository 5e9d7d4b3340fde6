"""Chooses the actions of all the runs that share an environment, in one call into C."""

import math
from collections.abc import Sequence

import torch

from canter.accel.cpu.sequence import Calls, CallSequence, can_capture, capturing
from canter.training.execution.rounds import Retries
from canter.training.sources.collector import Collector
from canter.training.sources.shared import MemberEnvs


class CapturedAct:
    """One member's `act`, once it is nothing but compiled calls."""

    def __init__(self, share: MemberEnvs, collector: Collector) -> None:
        self.collector, self._share, self._retries = collector, share, Retries()
        self._copies = [
            tuple(map(torch.from_numpy, (own, collector.parts[name]))) for name, own in share.actions.items()
        ]
        self.calls: Calls | None = None
        self._sequence: CallSequence | None = None  # Only asked whether it holds.

    def holds(self) -> bool:
        if self._sequence is not None and not self._sequence.holds():
            self.calls = self._sequence = None
        return self._sequence is not None

    def act(self, step: int) -> None:
        """As `MemberEnvs.act`. Until the random actions are over, Python has to say whether they are."""
        is_due = not self.holds() and self._retries.is_due() and can_capture()
        if not is_due or self.collector.set_warming(step) < math.inf:
            self._share.act(self.collector, step)
            return
        with capturing() as calls:
            self._share.act(self.collector, step)
        for target, source in self._copies:
            calls.add_copy(target, source)
        self._retries.note(calls.is_whole)
        if calls.is_whole:
            self.calls, self._sequence = calls, CallSequence(calls)


class JointAct:
    """The captured acts of several members, one after another. Their actions are not checked against masks."""

    def __init__(self, acts: Sequence[CapturedAct]) -> None:
        self._acts, self._reached = acts, torch.zeros((), dtype=torch.int64)
        each_calls = [act.calls for act in acts if act.calls]
        joined = Calls(each_calls[0].accelerator)
        for place, calls in enumerate(each_calls):
            joined.add_copy(self._reached, torch.tensor(place))
            joined += calls
        self._sequence = CallSequence(joined)

    def run(self) -> None:
        self._sequence.run()

    def holds(self) -> bool:
        return all(map(CapturedAct.holds, self._acts))

    @property
    def reached(self) -> int:
        """If `run` raised, the place of the member at fault. Those after it have not acted."""
        return int(self._reached)
