"""Trains runs that differ only in their seeds or schedules side by side, a step of each at a time.

They are traced and compiled once. Where the environment's maker takes `num_envs`, one call steps them all.
"""

import functools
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
from canter.training.sources.environments import EnvSource, wrong_count
from canter.training.sources.shared import MemberEnvs, SharedEnvs, slots_each
from canter.training.sources.source import Source


def train_together(
    configs: Sequence[Config], callbacks: Sequence[Iterable[Callback]], count_was_given: bool, traces: TraceCache
) -> list[Exception | None]:
    """Trains or continues each run, and gives what each failed with. One's failure does not stop the others."""
    request, failures = StopRequest(), list[Exception | None]([None] * len(configs))
    with ExitStack() as resources:
        shared = _open_shared(configs, count_was_given, resources)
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
            parts: dict[str, Any] = {"clock": Clock(config, request), "traces": traces, "folder": folder}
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
        return super().state_dict() | ({"stopped_short_of": self._clock.budget} if self._clock.stopped else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._clock.stopped = state.get("stopped_short_of") == self._clock.budget


class _Member:
    def __init__(self, session: Session, share: MemberEnvs | None) -> None:
        self.session, self.share, parts = session, share, session.parts
        self.loop = cast(Loop, session.loop)  # None for one that had finished before, which takes no turn.
        self.is_finished, self.failure = session.loop is None, cast(Exception | None, None)
        self._engine = parts.engine
        may_draw = parts.config.learns_with_users_code or parts.callbacks.named
        self._generators: AbstractContextManager[None] = parts.engine.generators if may_draw else nullcontext()
        if share and session.loop:
            share.join(session.loop)

    def turn(self) -> AbstractContextManager[None]:
        """Encloses its share of a step. Only the user's code draws from the global generators."""
        self._engine.take_over()
        return self._generators

    def step_alone(self) -> None:
        with self.turn():
            self.loop.collect()
            self.loop.learn()

    def act(self) -> None:
        assert self.share is not None
        with self.turn():
            self.share.act(self.loop.collector, self.loop.clock.step)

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
        """`Loop.run`, with each of its halves done for all members in turn."""
        running = self._unfinished()
        _each(running, _Member.learn)
        while running := [each for each in running if each.failure is None and each.loop.clock.running]:
            if self._shared is None:
                _each(running, _Member.step_alone)
            else:
                self._collect_together(self._shared, running)
                _each(running, _Member.learn)
            if running[0].loop.recorder.wants_saving:
                _each(self._unfinished(), _Member.save)

    def _collect_together(self, shared: SharedEnvs, running: list[_Member]) -> None:
        _each(running, _Member.act)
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
