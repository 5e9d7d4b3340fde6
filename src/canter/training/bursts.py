"""Takes all the steps of an environment in tensors until something is due: compiled, in one call.

Where a captured round is all that is due, that goes into the same call. The result is that of one step at a time.

A burst is such a call, and a tick is one step of every copy. Ticks are captured as rounds are: a scan would need a
program for each length. Since no bit depends on where a burst ends, the wall clock may set its length.
"""

import functools
import math
import time
from collections.abc import Sequence

import numpy as np

from canter.accel.cpu.sequence import Calls, CallSequence, can_capture, capturing
from canter.core.arrays import Array
from canter.core.capturing import copy_into, holds, note_input
from canter.core.records import Episode
from canter.core.schedule import Schedule
from canter.envs.contract import located
from canter.envs.stepping.envs import Envs
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.tensors.stepper import TensorStepper
from canter.training.execution.inline import Execution
from canter.training.execution.rounds import CapturedRound, Retries
from canter.training.recorder import Recorder
from canter.training.sources.collector import Collector
from canter.training.sources.tensor_collector import ENDED, LENGTH, LOGGED, RETURN, TensorCollector

_MOST_TICKS, _MOST_BYTES = 1024, 2**22  # Of a call, and of its noise and its outputs.
_MOST_SECONDS = 0.1  # Ctrl-C and the progress bar wait for a burst.
_MOST_CALLS = 1024  # In a cycle of ticks and rounds. Beside a longer one, Python costs nothing.


class Bursts:
    def __init__(self, envs: Envs, stepper: TensorStepper, collector: Collector, recorder: Recorder) -> None:
        parts = recorder.parts
        self._envs, self._stepper, self._collector, self._recorder = envs, stepper, collector, recorder
        self._clock, self._execution, self._group = parts.clock, parts.execution, parts.groups[0]
        self._count = envs.count
        self._tensors = TensorCollector(collector, stepper)
        streams = stepper.streams
        self._is_sound = streams.is_sound.numpy() if streams.is_sound.is_cpu else streams.is_sound
        agent = self._group.agent
        moving = {name: each for name, each in agent.schedules.items() if not each.constant}
        self._schedule_inputs = [
            (getattr(agent.settings, name).numpy(), functools.partial(self._fill_schedule, schedule))
            for name, schedule in ({} if self._tensors.has_own_copies else moving).items()
        ]
        self._logged, self._retries, self._most = list(stepper.logged_keys), Retries(), 1
        self._tick: Calls | None = None
        self._sequences: dict[CapturedRound | None, CallSequence] = {}  # By the round that follows the ticks.

    @classmethod
    def if_possible(cls, recorder: Recorder) -> "Bursts | None":
        """None if anything has to see each step or episode, or if the run is eager on a CPU, where it gains nothing."""
        parts = recorder.parts
        envs, collector, choices = getattr(parts.source, "envs", None), parts.execution.collector, parts.engine.choices
        if not (isinstance(envs, Envs) and isinstance(stepper := envs.stepper, TensorStepper)):
            return None
        is_plain = type(parts.execution).run_due is Execution.run_due and type(collector) is Collector
        if not is_plain or parts.callbacks.on_step or parts.callbacks.on_episode:
            return None
        is_together = stepper.streams.device == parts.agent.reward_scale.divisor.device
        assert isinstance(collector, Collector)
        gains = choices.compiled or choices.device != "cpu"
        return cls(envs, stepper, collector, recorder) if is_together and gains else None

    def take(self) -> bool:
        """At least one step of every copy, and no more than until something is due. False if a teacher needs each."""
        clock, collector, began = self._clock, self._collector, time.monotonic()
        if collector.teacher is not None and self._group.phases.needs_teacher(clock.step):
            return False
        until = min(clock.last_step, self._recorder.next_due, collector.set_warming(clock.step))
        until = min(until, clock.step + self._most * self._count)
        if self._tick is not None and not self._sequence_for(None).holds():
            self._tick, self._sequences = None, {}
        if not self._take_cycles(until):
            self._take_ticks(max(1, math.ceil((min(until, self._execution.next_due) - clock.step) / self._count)))
        is_quick = time.monotonic() - began < _MOST_SECONDS
        self._most = min(2 * self._most, _MOST_TICKS) if is_quick else max(1, self._most // 2)
        return True

    def _take_ticks(self, ticks: int) -> None:
        tensors = self._tensors
        if self._tick is not None:
            sequence = self._sequence_for(None)
            done = self._run(sequence, ticks := min(ticks, sequence.most))
            self._finish(sequence.outputs[:done], done == ticks)
        elif self._retries.is_due() and can_capture() and not tensors.has_own_copies:
            with tensors.collecting(), capturing() as calls:
                is_sound = self._one_tick(self._clock.step)
                calls.add_output(tensors.outcome)
            self._tick = calls if calls.is_whole else None
            self._retries.note(calls.is_whole)
            self._finish(tensors.outcome.numpy()[None][: int(is_sound)], is_sound)
        else:
            outcomes = tensors.outcome.new_zeros((ticks := min(ticks, tensors.most_ticks), *tensors.outcome.shape))
            with tensors.collecting():
                done = 0
                while done < ticks and self._one_tick(self._clock.step + done * self._count):
                    outcomes[done], done = tensors.outcome, done + 1
            self._finish(outcomes[:done].numpy(force=True), done == ticks)

    def _one_tick(self, step: int) -> bool:
        """Gives whether the actions were legal and their results sound. If not, nothing is stored."""
        tensors, stepper, step = self._tensors, self._stepper, step + self._count
        if not holds(tensors.act()):
            return False
        for name, part in tensors.parts.items():
            copy_into(stepper.streams.actions[name], part)
        stepper.advance(step)
        if not holds(self._is_sound):
            return False
        tensors.store()
        self._group.schedules.move_to(step)
        for value, refill in self._schedule_inputs:
            note_input(value, refill)
        return True

    def _fill_schedule(self, schedule: Schedule, values: Array) -> None:
        clock = self._clock
        values[:] = schedule.at_each(clock.step + self._count * np.arange(1, len(values) + 1), clock.budget)

    def _take_cycles(self, until: float) -> bool:
        """Whole cycles of ticks and the rounds that follow them, as many as need no Python. False if there are none."""
        updater, clock, count = self._group.updater, self._clock, self._count
        if self._tick is None or not (ahead := updater.rounds_ahead(clock.step)):
            return False
        captured, most_steps = ahead
        ticks, rounds = max(1, updater.period // count), max(1, count // updater.period)
        if ticks * count != rounds * updater.period or ticks + rounds * captured.updates > _MOST_CALLS:
            return False
        sequence = self._sequence_for(captured, ticks, rounds)
        if (cycles := min(int(min(most_steps, until - clock.step) // (ticks * count)), sequence.most)) < 1:
            return False
        done = self._run(sequence, cycles)
        for cycle, numbers in enumerate(sequence.numbers[:done].tolist(), 1):
            for metrics in updater.count_rounds(clock.step + cycle * ticks * count, captured.metrics_of(numbers)):
                self._recorder.add_update(metrics)
        self._finish(sequence.outputs[: done * ticks], done == cycles)
        return True

    def _run(self, sequence: CallSequence, times: int) -> int:
        try:
            with self._tensors.collecting():
                return sequence.run(times)
        except (IndexError, ZeroDivisionError):
            if sequence.failed_module is not self._stepper.streams:
                raise
            step = self._clock.step + (self._tensors.ticks_taken + 1) * self._count
            with located(f"The environment, at step {step}", "step"):
                raise

    def _sequence_for(self, captured: CapturedRound | None, ticks: int = 1, rounds: int = 0) -> CallSequence:
        if captured not in self._sequences:
            assert self._tick is not None
            calls = self._tick if captured is None else self._tick * ticks + captured.calls * rounds
            most = min(_MOST_TICKS // ticks, _MOST_BYTES // CallSequence.bytes_each_time(calls))
            self._sequences = {key: each for key, each in self._sequences.items() if key is None}
            self._sequences[captured] = CallSequence(calls, max(1, most))
        return self._sequences[captured]

    def _finish(self, outcomes: Array, is_whole: bool) -> None:
        """`outcomes` are [ticks, ..., N], as `TensorCollector.outcome`."""
        if not is_whole:
            step = self._clock.step + self._tensors.ticks_taken * self._count
            self._collector.check_legal(step)
            raise self._stepper.fault(step + self._count)
        episodes = self._episodes_in(outcomes)
        self._clock.step += (steps := len(outcomes) * self._count)
        self._envs.steps += steps
        self._recorder.add_steps(episodes)

    def _episodes_in(self, outcomes: Array) -> Sequence[Episode]:
        ticks, streams = outcomes[:, ENDED].nonzero()
        steps = (self._clock.step + (ticks + 1) * self._count).tolist()
        return list(map(self._episode, steps, outcomes[ticks, :, streams].tolist()))

    def _episode(self, step: int, outcome: list[float]) -> Episode:
        rest = iter(outcome[LOGGED:])
        logged, totals = (dict(zip(names, rest, strict=False)) for names in (self._logged, self._collector.totals))
        return Episode(step, outcome[RETURN], int(outcome[LENGTH]), EpisodeInfo(logged), totals=totals)
