"""The worker processes that step environments: asking them, and noticing one that has died, is frozen or is stuck.

A message and its answer cost 40 microseconds. So one message starts a *streak* of steps, each of which is asked for and
confirmed by a counter in shared memory. The worker answers the message, and so ends the streak, when it has more to
say, is told to, or has waited too long. Whoever sleeps does so on the connection, so no wake-up can be lost.
"""

import platform
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from canter.core.arrays import Array
from canter.core.errors import EnvError, warn
from canter.envs.stepping.stepper import CopiesStepper, EnvInfo, allocate
from canter.envs.stepping.time_step import Allocate, TimeStep
from canter.workers.process import POLL_SECONDS, Worker, WorkerDiedError, answers
from canter.workers.service import Message, Service
from canter.workers.shared_memory import SharedMemory
from canter.workers.spinning import Spinner

# Other processors may show one process another's writes out of order, so there each step is a message.
_HAS_STREAKS = platform.machine() == "x86_64"
# A worker's signals. Each side writes to a cache line of its own.
_ASKED, _STEPS, _MUST_ANSWER, _DONE, _HAS_LEFT, _SIGNALS = 0, 1, 2, 8, 9, 16
_NOTE_BYTES = 400
_FROZEN_SECONDS = 3.0
# A step is named once it has taken this long, and this many times as long as any before it.
_STUCK_SECONDS, _STUCK_FACTOR = 5.0, 10
_FIRST_SECONDS = 60.0  # With nothing to compare it to, and perhaps code to compile.


class WorkerLostError(EnvError):
    """A worker has died, or was frozen."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding} {remedy}".strip())
        self.finding = finding


class SharedArrays(NamedTuple):
    """The arrays that the run and its workers have in shared memory."""

    time_step: TimeStep
    actions: dict[str, Array]
    signals: Array  # [N, _SIGNALS]. A worker's are in the row of its first copy.
    notes: Array  # [N, _NOTE_BYTES]: where a copy is, while a call of it takes long.


def new_shared_arrays(env_info: EnvInfo, count: int, zeros: Allocate) -> SharedArrays:
    signals, notes = zeros((count, _SIGNALS), "int64"), zeros((count, _NOTE_BYTES), "uint8")
    return SharedArrays(*allocate(env_info, count, zeros), signals, notes)


class _Line:
    """The run's end of one worker's signals."""

    def __init__(self, signals: Array) -> None:
        self.signals = own = signals.data
        self.spinner = Spinner(lambda: own[_DONE] == own[_ASKED] or own[_HAS_LEFT])
        self.streak: list[int] = []  # The copies that it is stepping, until it has answered.


class WorkerGroup:
    """The run's end of the workers, each of which steps a range of the copies."""

    def __init__(self) -> None:
        self.rows: dict[Worker, range] = {}  # The copies that each has.
        self.steps = 0  # The run's clock, for messages.
        self._shared: SharedArrays | None = None
        self._lines: dict[Worker, _Line] = {}
        self._asked: Mapping[Worker, Message] = {}
        self._stepping: Mapping[Worker, list[int]] = {}
        self._longest: dict[str, float] = {}  # By method.
        # Time is counted in polls, so that none passes while the whole job is suspended.
        self._waited, self._frozen, self._has_warned = 0.0, Counter[Worker](), False

    def attach(self, shared: SharedArrays) -> None:
        self._shared = shared
        self._lines = {worker: _Line(shared.signals[rows.start]) for worker, rows in self.rows.items()}

    def holders_of(self, copies: Collection[int]) -> dict[Worker, list[int]]:
        """Each worker that has some of these copies, with those that it has."""
        shares = {worker: [index for index in rows if index in copies] for worker, rows in self.rows.items()}
        return {worker: own for worker, own in shares.items() if own}

    def ask(self, calls: Mapping[Worker, Message]) -> list[Any]:
        self.send(calls)
        return self.collect()

    def send(self, calls: Mapping[Worker, Message]) -> None:
        self._end_streaks([worker for worker in calls if worker in self._lines and self._lines[worker].streak])
        self._asked = calls
        for worker, call in calls.items():
            worker.send(call)

    def collect(self) -> list[Any]:
        """The answers to what was sent."""
        return self._answers(self._asked, next(iter(self._asked.values()))[0]) if self._asked else []

    def start_step(self, steps: int, copies: Mapping[Worker, list[int]]) -> None:
        """Has each of these workers step some of its copies."""
        self.steps, self._stepping = steps, copies
        for worker, own in copies.items():
            line = self._lines[worker]
            signals = line.signals
            if line.streak and (signals[_HAS_LEFT] or line.streak != own):
                self._end_streaks([worker])
            signals[_STEPS] = steps
            signals[_ASKED] += 1
            if not line.streak:
                line.streak, signals[_MUST_ANSWER], signals[_HAS_LEFT] = own, not _HAS_STREAKS, False
                worker.send(("step_streak", own))

    def finish_step(self) -> list[Any]:
        """Waits for the step, and returns all that the workers report of it, such as the episodes that ended."""
        late: list[Worker] = []
        for worker in self._stepping:
            line = self._lines[worker]
            signals = line.signals
            if late or not (_HAS_STREAKS and line.spinner.catches()) or signals[_DONE] != signals[_ASKED]:
                late.append(worker)
        if not late:
            self._longest.setdefault("step", 0.0)
            return []
        reports = []
        for worker, (turn, own) in zip(late, self._end_streaks(late), strict=True):
            if turn != self._lines[worker].signals[_ASKED]:  # It left just as it was asked.
                worker.send(("step", self.steps, self._stepping[worker]))
                (own,) = self._answers([worker], "step")
            reports += own
        return reports

    def _end_streaks(self, workers: Collection[Worker]) -> list[Any]:
        for worker in workers:
            line = self._lines[worker]
            line.streak, line.signals[_MUST_ANSWER] = [], True
        return self._answers(workers, "step") if workers else []

    def _answers(self, workers: Collection[Worker], method: str) -> list[Any]:
        self._waited = 0.0
        try:
            results = answers(workers, lambda late: self._look_at(late, method))
        except WorkerDiedError as death:
            cause = f" ({death.signal})" if death.signal else ""
            raise WorkerLostError(
                f"{self._name(death.worker)} died at step {self.steps} with exit code {death.code}{cause}.",
                "It may have crashed or run out of memory: set env_workers=0 to step the environment in this process.",
            ) from None
        self._longest[method] = max(self._waited, self._longest.get(method, 0.0))
        return results

    def _look_at(self, late: Iterable[Worker], method: str) -> None:
        if not self._waited:
            self._frozen, self._has_warned = Counter(), False
            if self._shared:
                self._shared.notes[...] = 0
        self._waited += POLL_SECONDS
        for worker in late:
            self._frozen[worker] = self._frozen[worker] + 1 if worker.is_frozen else 0
            if self._frozen[worker] * POLL_SECONDS >= _FROZEN_SECONDS:
                worker.kill()
                raise WorkerLostError(
                    f"{self._name(worker)} was stopped by a signal at step {self.steps}, and did not go on.",
                    "To pause a run, stop its main process, or all of its processes.",
                )
            if not self._has_warned and self._is_overdue(method):
                self._has_warned = True
                warn(
                    f"{self._whereabouts(worker)} has not answered for {self._waited:.0f} seconds at step "
                    f"{self.steps}, which is far longer than ever before. The run goes on waiting. If it hangs, press "
                    "Ctrl-C twice, and set env_workers=0 to debug it in this process."
                )

    def _is_overdue(self, method: str) -> bool:
        if method not in ("step", "reset"):  # Building, and the user's own methods, may take any time.
            return False
        longest = self._longest.get(method)
        return self._waited >= (_FIRST_SECONDS if longest is None else max(_STUCK_SECONDS, _STUCK_FACTOR * longest))

    def _whereabouts(self, worker: Worker) -> str:
        for index in self.rows[worker]:
            if self._shared and (note := self._shared.notes[index].tobytes().rstrip(b"\0")):
                return f"Environment {index}, in {note.decode(errors='replace')},"
        return self._name(worker)  # Compiled code that keeps the interpreter's lock lets no note be written.

    def _name(self, worker: Worker) -> str:
        return f"The worker process of environments {list(self.rows[worker])}"


class GroupService(Service):
    """A worker's end of a `WorkerGroup`."""

    spins = True

    def __init__(self, memory: SharedMemory) -> None:
        self._memory, self.descriptors = memory, memory.descriptors
        self._notes: Array | None = None
        self._turn = 0

    def join(self, shared: SharedArrays, first_row: int) -> None:
        self._notes = shared.notes
        self._signals = own = shared.signals[first_row].data
        self._spinner = Spinner(lambda: own[_ASKED] != self._turn or own[_MUST_ANSWER])

    def step(self, steps: int, only: list[int]) -> list[Any]:
        """Steps these copies, and reports what the run must hear of, such as the episodes that ended."""
        raise NotImplementedError

    def step_streak(self, only: list[int]) -> tuple[int, list[Any]]:
        """Steps for as long as it is asked to. Returns the number of its last step, and what that reported."""
        signals = self._signals
        try:
            while True:
                self._turn = turn = signals[_ASKED]
                if reports := self.step(signals[_STEPS], only):
                    return turn, reports
                signals[_DONE] = turn
                if not self._spinner.catches() or signals[_ASKED] == turn:
                    return turn, []
        finally:
            signals[_HAS_LEFT] = True

    def note_long_call(self, frame: FrameType) -> None:
        """Writes down the line that a slow copy is at. The stepper's local `index` says which copy that is."""
        if (notes := self._notes) is None:
            return
        for outer, _ in traceback.walk_stack(frame):
            variables = outer.f_locals if outer.f_globals.get("__name__", "").startswith("canter.") else {}
            if isinstance(variables.get("self"), CopiesStepper) and "index" in variables:
                note = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})".encode()[-_NOTE_BYTES:]
                notes[list(variables["self"].envs)] = 0
                notes[variables["index"], : len(note)] = list(note)
                return
