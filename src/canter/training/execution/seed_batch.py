"""Trains runs that differ only in their seeds or schedules side by side, in turns.

They are traced and compiled once. Where the environment's maker takes `num_envs`, one call chooses the actions of all,
and one steps them.

Each member is an ordinary run. Their weights are not stacked, since on a CPU that gains nothing, and `learn` may branch
differently for each.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, cast

from canter.accel.cpu.program import TraceCache
from canter.accel.engine import Engine
from canter.core.console import AbandonedError, StopRequest
from canter.core.errors import SettingError
from canter.core.memory import available_memory, format_bytes
from canter.runs.checkpoints import Checkpoints
from canter.runs.config import Config
from canter.training.callbacks import Callback
from canter.training.clock import Clock
from canter.training.execution.inline import Execution
from canter.training.loop import Loop
from canter.training.session import Session, claim_folder
from canter.training.sources.collector import Collector
from canter.training.sources.environments import EnvSource, wrong_count
from canter.training.sources.shared import MemberEnvs, SharedEnvs, slots_each
from canter.training.sources.shared_acting import CapturedAct, JointAct
from canter.training.sources.source import Source

_TURN_STEPS = 1024  # Of a member with its own environments. After each step, the others would evict it from the cache.


def train_together(
    configs: Sequence[Config],
    callbacks: Sequence[Iterable[Callback]],
    count_was_given: bool,
    traces: TraceCache,
    *,
    share_envs: bool = True,
    pause_step: float = math.inf,
) -> list[Exception | None]:
    """Trains or continues each run, and gives what each failed with. One's failure does not stop the others.

    Without `share_envs`, each is the run that it would be alone, and goes on exactly from a `pause_step`.
    """
    request, failures = StopRequest(), list[Exception | None]([None] * len(configs))
    with ExitStack() as resources:
        shared = _open_shared(configs, count_was_given, resources) if share_envs else None
        folders = {}
        for place, config in enumerate(configs):
            try:
                folders[place] = folder = claim_folder(config)
                resources.callback(folder.release)
            except Exception as error:
                failures[place] = error
        if shared:
            shared.align([Checkpoints(folder.checkpoints_path) for folder in folders.values()])
        members: dict[int, _Member] = {}
        for place, folder in folders.items():
            config, share = configs[place], shared.shares[place] if shared else None
            source = functools.partial(_source_of, config, share, count_was_given)
            parts: dict[str, Any] = {"clock": Clock(config, request, pause_step), "traces": traces, "folder": folder}
            try:
                session = Session(config, callbacks[place], source, execution=_MemberExecution, **parts)
            except Exception as error:
                failures[place] = error
            else:
                resources.callback(session.close)
                members[place] = _Member(session, share)
        if members:
            _SeedBatch(list(members.values()), shared, request).run()
    return [members[place].failure if place in members else failure for place, failure in enumerate(failures)]


def _open_shared(configs: Sequence[Config], count_was_given: bool, resources: ExitStack) -> SharedEnvs | None:
    if not (slots := slots_each(configs[0])):
        return None
    if count_was_given and slots != configs[0].agent.num_envs:
        raise wrong_count(configs[0], slots)
    shared = SharedEnvs(configs, slots)
    resources.callback(shared.envs.close)
    return shared


def _source_of(config: Config, share: MemberEnvs | None, count_was_given: bool) -> Source:
    return share or EnvSource(config, count_was_given)


class _MemberExecution(Execution):
    saves_itself = False  # Only the batch knows a moment at which all members are safe to save.

    def state_dict(self) -> dict[str, Any]:
        """A member that a callback stopped is wrapped up only with the others, and must not go on meanwhile."""
        return super().state_dict() | ({"stopped_short_of": self._clock.last_step} if self._clock.stopped else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._clock.stopped = state.get("stopped_short_of") == self._clock.last_step


class _Member:
    def __init__(self, session: Session, share: MemberEnvs | None) -> None:
        self.session, self.share, parts = session, share, session.parts
        self.loop = cast(Loop, session.loop)  # None for one that had finished before, which takes no turn.
        self.is_finished, self.failure = session.loop is None, cast(Exception | None, None)
        self._engine = parts.engine
        may_draw = parts.config.learns_with_users_code or parts.callbacks.named
        self._generators: AbstractContextManager[None] = parts.engine.generators if may_draw else nullcontext()
        self.captured: CapturedAct | None = None  # Only Canter's own code is sure to do the same at every step.
        if share and session.loop:
            share.join(session.loop)
            if not may_draw and type(collector := session.loop.collector) is Collector and collector.teacher is None:
                self.captured = CapturedAct(share, collector)

    def turn(self) -> AbstractContextManager[None]:
        """Encloses its part of the work. Only the user's code draws from the global generators."""
        self._engine.take_over()
        return self._generators

    def advance_alone(self) -> None:
        loop, clock = self.loop, self.loop.clock
        until = clock.step + _TURN_STEPS
        with self.turn():
            while clock.running and clock.step < until and not loop.recorder.wants_saving:
                loop.collect()
                loop.learn()
        if loop.recorder.wants_saving:
            self.save()

    def act(self) -> None:
        assert self.share is not None
        with self.turn():
            if self.captured:
                self.captured.act(self.loop.clock.step)
            else:
                self.share.act(self.loop.collector, self.loop.clock.step)

    def check_legal(self) -> None:
        assert self.captured is not None
        self.captured.collector.check_legal(self.loop.clock.step)

    def collect(self) -> None:
        with self.turn():
            self.loop.collect()

    def learn(self) -> None:
        with self.turn():
            self.loop.learn()

    def save(self) -> None:
        with self._engine:
            self.session.save()
        self.loop.recorder.wants_saving = False

    def finish(self) -> None:
        if self.session.clock.request.signal is None:
            with self._engine:
                self.session.finish()
            self.is_finished = True

    def pause(self) -> None:
        with self._engine:
            self.session.pause()

    def fail(self, error: Exception) -> None:
        self.failure = error
        if self.share:
            self.share.loop = None
        self.session.note_failure()
        self.session.close()


class _SeedBatch:
    def __init__(self, members: list[_Member], shared: SharedEnvs | None, request: StopRequest) -> None:
        self._members, self._shared, self._request = members, shared, request
        self._joint: tuple[list[_Member], JointAct] | None = None

    def run(self) -> None:
        self._check_memory()
        first = self._members[0].session.parts
        common_engine = Engine(replace(first.engine.choices, compiled=False), first.config.run.seed)
        with ExitStack() as listening:
            for member in self._members:
                listening.enter_context(member.session.text_log.noting_warnings())
            if self._shared:
                self._shared.start()
            listening.enter_context(self._request.listening())
            with suppress(AbandonedError):
                with common_engine, ExitStack() as running:
                    for member in self._members:
                        running.enter_context(member.session.parts.execution.running())
                    self._drive()
                if self._shared and self._request.signal is None:
                    _each(self._unfinished(), _Member.save)  # They are wrapped up one by one, apart from each other.
                _each(self._members, _Member.finish)
            if self._request.signal is not None:
                _each(self._unfinished(), _Member.pause)
                self._request.leave()

    def _check_memory(self) -> None:
        """Each member found room for its experience, which takes up memory only as it fills."""
        storages = [storage for member in self._members for storage in member.session.parts.storages]
        needed = sum(each.row_bytes * (each.capacity - (each.stop - each.start)) for each in storages)
        if needed > (available := available_memory()):
            raise SettingError(
                f"The experience of {len(self._members)} vectorised runs needs {format_bytes(needed)} of memory, and "
                f"{format_bytes(available)} is available. Lower replay_capacity, or leave vectorize out."
            )

    def _drive(self) -> None:
        """`Loop.run`. With a shared environment, each of its halves is done for all members in turn."""
        running = self._unfinished()
        _each(running, _Member.learn)
        while running := [each for each in running if each.failure is None and each.loop.clock.running]:
            if self._shared is None:
                _each(running, _Member.advance_alone)
                continue
            self._collect_together(self._shared, running)
            _each(running, _Member.learn)
            if running[0].loop.recorder.wants_saving:
                _each(self._unfinished(), _Member.save)

    def _act_together(self, running: list[_Member]) -> None:
        if self._joint is None or self._joint[0] != running or not self._joint[1].holds():
            _each(running, _Member.act)
            acts = [each.captured for each in running if each.captured and each.captured.holds()]
            self._joint = (running, JointAct(acts)) if len(acts) == len(running) else None
            return
        joint = self._joint[1]
        try:
            joint.run()
        except AbandonedError:
            raise
        except Exception as error:
            running[joint.reached].fail(error)
            _each(running[joint.reached :], _Member.act)
        if running[0].loop.source.time_step.mask is not None:
            _each(running, _Member.check_legal)

    def _collect_together(self, shared: SharedEnvs, running: list[_Member]) -> None:
        self._act_together(running)
        shares = [member.share for member in running if member.failure is None and member.share]
        if len(shares) < len(shared.shares):
            for share in shared.shares:
                if share not in shares:
                    share.rest()
        shared.step()
        _each(running, _Member.collect)
        shared.restart(shares)

    def _unfinished(self) -> list[_Member]:
        return [member for member in self._members if member.failure is None and not member.is_finished]


def _each(members: Sequence[_Member], work: Callable[[_Member], None]) -> None:
    for member in members:
        if member.failure is None:
            try:
                work(member)
            except AbandonedError:
                raise
            except Exception as error:
                member.fail(error)
