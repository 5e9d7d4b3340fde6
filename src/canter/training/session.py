"""One process's part in a run: claims the folder, builds the loop's parts, starts or continues, and wraps up."""

import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from canter.accel.cpu.program import TraceCache
from canter.accel.devices import using_threads, usual_gpu
from canter.accel.engine import Engine, EngineChoices
from canter.agents.agent import Agent
from canter.core.console import AbandonedError, StopRequest, show
from canter.core.errors import CanterError, FormatError, RunError
from canter.envs.contract import is_from_env
from canter.policies.fine_tuning import init_from
from canter.policies.policy import policy_of
from canter.policies.sensors import changes_for, with_columns
from canter.policies.sharing import describe_for_tracking, origin_of
from canter.policies.weights import load_arrays
from canter.runs.checkpoints import Checkpoints
from canter.runs.config import Config
from canter.runs.config_file import RECORD_TABLE, RunRecord, read_config, write_config
from canter.runs.fingerprint import CodeWatch, varying
from canter.runs.folder import RunFolder
from canter.runs.log_tables import metric_columns, reaches_return
from canter.runs.logs import RunLog, TextLog
from canter.runs.policy_file import PolicyFile
from canter.tracking.tracker import Tracker, require_tracker
from canter.training import resuming
from canter.training.agent_group import build_agents
from canter.training.bursts import Bursts
from canter.training.callbacks import Callback, Callbacks
from canter.training.checkpointer import Checkpointer, RunParts, describe_policy
from canter.training.choices import check_precision, choose, gpu_pays
from canter.training.clock import Clock
from canter.training.evaluator import Evaluations
from canter.training.execution.inline import Execution, Setup
from canter.training.execution.threaded import ThreadedExecution
from canter.training.limits import CostLimits
from canter.training.loop import Loop
from canter.training.messages import advise, describe_finished, describe_pause, describe_start
from canter.training.progress import MetricMeans
from canter.training.recorder import Recorder
from canter.training.resuming import StoredRun, warn_not_exact
from canter.training.sources.source import Source, source_state
from canter.training.wrap_up import Run, wrap_up


def claim_folder(config: Config) -> RunFolder:
    return RunFolder.claim(config.run.out, config.title.replace(" on ", "-"), config.run.restart)


class Session:
    """A run that is ready to go on. `close` it in the end. If building it fails, no folder is left."""

    def __init__(
        self,
        config: Config,
        callbacks: Iterable[Callback] | None,
        open_source: Callable[[], Source],
        *,
        execution: Callable[[Setup], Execution] | None = None,
        clock: Clock | None = None,
        traces: TraceCache | None = None,
        folder: RunFolder | None = None,
    ) -> None:
        """The members of a seed batch share `traces`, and each has claimed its `folder` before any is built."""
        with ExitStack() as on_failure:
            if folder is not None:
                on_failure.callback(folder.discard)
            require_tracker(config.run.track)
            self._starts_trained = False
            self._tracker: Tracker | None = None
            self.config, self._callbacks, self._resources = config, Callbacks(callbacks), ExitStack()
            self.clock = clock or Clock(config, StopRequest())
            self._code = CodeWatch(config, self._callbacks.named.values())
            self._settings = config.split().stored  # Taken now, since an environment may change its arguments.
            if folder is None:
                on_failure.callback((folder := claim_folder(config)).discard)
            self.folder, self.text_log, self._began_at = folder, TextLog(folder.log_path), time.monotonic()
            on_failure.callback(self._resources.close)
            self._resources.callback(self._code.look)  # The run may change more after its last checkpoint.
            self._stored = self._compare_with_folder()
            with self.text_log.noting_warnings():
                make_execution = execution or (ThreadedExecution if config.run.asynchronous else Execution)
                self.parts, described = self._build(self._open(open_source), make_execution, traces)
                with self.parts.engine:
                    self.loop = self._start(described)  # None for a run that had finished before.
            on_failure.pop_all()

    def _compare_with_folder(self) -> StoredRun | None:
        """Gives the settings and the record of the run that is continued, if one is."""
        folder = self.folder
        if folder.has_run:
            settings, record = stored = resuming.stored_run(folder)
            resuming.check_same_settings(folder, settings, record, self.config)
            resuming.check_same_code(folder, record, self.config, self._code.fingerprints)
            self._code.fingerprints |= varying(record.fingerprints)
            return stored
        if folder.has_episodes and folder.config_path.is_file():
            # It died before its first checkpoint, and starts again. Its code may have been mended meanwhile.
            resuming.check_same_settings(folder, *read_config(folder.config_path), self.config)
        return None

    def _open(self, open_source: Callable[[], Source]) -> Source:
        source = open_source()
        self._resources.callback(source.close)
        if self._stored is not None:
            resuming.check_same_spaces(self.folder, self._stored.record, source)
            resuming.check_same_data(self.folder, self._stored.record, source, source.fresh_fingerprint)
        return source

    def _build(
        self, source: Source, make_execution: Callable[[Setup], Execution], traces: TraceCache | None
    ) -> tuple[RunParts, PolicyFile]:
        config, callbacks, clock = self.config, self._callbacks, self.clock
        with using_threads(1):  # Initial weights must not depend on the machine's size.
            agents = build_agents(config, source.groups)
            callbacks.attach(agents)  # A callback may hold their parts.
            described = describe_policy(config, agents)
        largest = max(agents, key=lambda agent: sum(weight.numel() for weight in agent.parameters()))
        record, streams = self._stored and self._stored.record, len(source.time_step.first)
        if record and resuming.stays_on_device(record, config.run.device):
            choices = EngineChoices(record.device, record.threads, record.compiled)
        else:
            choices = choose(config, largest, streams, source.is_in_tensors)
        self._has_moved = record is not None and record.device != choices.device
        is_default = choices.device == "cpu" and "device" not in config.given and not record
        self._faster_gpu = usual_gpu() if is_default and gpu_pays(config, largest, streams) else None
        if record is None and config.run.init_from is not None:
            self._load_initial_weights(self._follow_move(config.run.init_from), agents, source)
        engine = Engine(choices, config.run.seed, traces)
        check_precision(config.run.precision, choices)
        agents = [agent.to(choices.device) for agent in agents]
        source.move_to(choices.device)
        execution = make_execution(Setup(config, callbacks, clock, engine, source, agents))
        self._resources.callback(execution.close)
        if self._stored is not None:
            resuming.check_same_logs(self.folder, self._stored.record, execution.groups[0].data)
        if callbacks.on_episode:
            execution.source.keep_whole_info()
        policy = policy_of(source.groups, agents, origin=origin_of(config))
        copies = execution.collector.count * execution.rank_count
        evaluations = Evaluations(config, policy, source.groups[0].codec, copies, clock.request, engine)
        self._resources.callback(evaluations.close)
        execution.source.attach_evaluations(evaluations)
        limits = CostLimits(config.run.limits, config.run.steps) if config.run.limits else None
        parts = RunParts(config, callbacks, clock, engine, execution, evaluations, MetricMeans(), policy, limits)
        return parts, described

    def _load_initial_weights(self, path: str, agents: Sequence[Agent], source: Source) -> None:
        run, names = self.config.run, [group.name for group in source.groups]
        for agent, group in zip(agents, source.groups, strict=True):
            changed = changes_for(group.name, names, run.changed_sensors)
            self._starts_trained = init_from(agent, with_columns(group.codec, run.dataset), path, changed, group.name)
        resuming.warn_of_dropped_wrappers(self.config, path)

    def _follow_move(self, path: str) -> str:
        """Where a path into the folder leads, now that a restart may have moved the old run aside."""
        old, folder = Path(path).expanduser().resolve(), self.folder.path.resolve()
        moved_to = self.folder.moved_to
        return str(moved_to / old.relative_to(folder)) if moved_to and old.is_relative_to(folder) else path

    def _start(self, described: PolicyFile) -> Loop | None:
        """Restores or begins the run. Whatever may refuse it comes before anything in the folder changes."""
        parts, config, folder, clock = self.parts, self.config, self.folder, self.clock
        checkpoints, collector = Checkpoints(folder.checkpoints_path), parts.execution.collector
        state = None if self._stored is None else self._restore(checkpoints)
        if self._stored is not None and self._is_finished(state is not None):
            if state is None:
                parts.source.start(collector, None)  # Its policy is tried on the first observations.
            advise(describe_finished(parts, folder))
            self._track()  # It may have finished while the tracker was out of reach.
            return None
        self._score_teacher()  # Before a resume puts back what the evaluations' environment had kept.
        if reason := parts.source.start(collector, source_state(state, parts.callbacks.reason_to_withhold_calls)):
            warn_not_exact(folder.path, clock.step, f", and starts new episodes: {reason}")
        if state is not None:
            # Only now, since replaying episodes may draw from them.
            parts.engine.generators.load_state_dict(state, self._has_moved)
        record = resuming.make_record(config, parts.source, parts.engine.choices, self._code, parts.groups[0].data)
        if self._stored is not None:
            resuming.warn_of_differences(folder, self._stored.record, record, config, clock.step)
            schedules = parts.groups[0].agent.schedules
            resuming.warn_of_new_budget(self._stored.settings, clock.budget, schedules, clock.step)
        parts.callbacks.check_storable()
        for group in parts.groups if self._stored is None else ():  # A stored run is never locked out.
            group.check_storable()
        # The first to write, since it may still refuse.
        logs = RunLog(folder.path, None if state is None else state["logs"], parts.episode_columns, clock.step)
        self._resources.callback(logs.close)
        write_config(folder.config_path, self._settings, record)
        checkpointer = Checkpointer(
            parts, folder, checkpoints, logs, described, functools.partial(self._describe, record)
        )
        checkpointer.policies.rewind(state)
        parts.execution.set_schedules()
        if state is None:  # Its code may have been mended, so an earlier attempt's record is another run's.
            folder.tracking_path.unlink(missing_ok=True)
        logs.flush()
        recorder = Recorder(parts, checkpointer, logs, self.text_log, self._track())
        self.text_log.open(banner := describe_start(parts, folder, self._faster_gpu))
        recorder.progress.say(banner)
        has_head_start = state is None and (parts.execution.start_from_data() or self._starts_trained)
        if has_head_start and parts.evaluations.evaluator:
            recorder.evaluate()
        return Loop(clock, parts.source, collector, parts.execution, recorder, Bursts.if_possible(recorder))

    def _track(self) -> Tracker | None:
        if kind := self.config.run.track:
            name, group = self.config.tracked_as or (self.folder.path.resolve().name, "")
            self._tracker = tracker = Tracker(kind, self.folder, name, group, describe_for_tracking(self.config))
            self._resources.callback(lambda: tracker.close(hurried=self.clock.request.signal is not None))
        return self._tracker

    def _score_teacher(self) -> None:
        """The evaluations keep its score, so one that cannot play them fails before anything is trained."""
        try:
            if evaluator := self.parts.evaluations.evaluator:
                evaluator.score_teacher()
        except CanterError:
            raise
        except Exception as error:
            raise RunError(
                f"The teacher's evaluation, before training, raised {error!r:.300}. A teacher is called with one raw "
                "observation, of eval_env too, and must give a legal action."
            ) from error

    def _describe(self, record: RunRecord) -> dict[str, Any]:
        """The copy of config.toml for a checkpoint, with what the user's code has changed by now."""
        self._code.look()
        record = dataclasses.replace(record, fingerprints=self._code.fingerprints, changing=self._code.changing())
        return self._settings | {RECORD_TABLE: record.as_table()}

    def _restore(self, checkpoints: Checkpoints) -> dict[str, Any] | None:
        try:
            state: dict[str, Any] | None = checkpoints.load(*self.parts.storages)
            if state is not None:
                # What could not be compiled for one device may well be for another.
                self.parts.load_state_dict(state | ({"compiling": []} if self._has_moved else {}))
        except CanterError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"The checkpoint in {self.folder.path} does not fit this agent ({error}). "
                "Undo the change to your code, or start again with restart=True (--restart)."
            ) from error
        return state

    def _is_finished(self, has_checkpoint: bool) -> bool:
        """The final policy is the last thing that a run writes, unless `on_end` failed.

        A finished run whose checkpoints were deleted gets its weights and its step from that policy.
        """
        clock, budget, target = self.clock, self.config.run.steps, self.config.run.stop_at_return
        if has_checkpoint:
            if (self._callbacks.on_end or clock.step < budget) and clock.done_at["end"] < clock.step:
                return False
            try:
                return clock.is_complete and clock.step == PolicyFile.read(self.folder.policy_path).step
            except CanterError:  # Missing or damaged, and written again from the checkpoint.
                return False
        policy = PolicyFile.read(self.folder.policy_path)
        if target is not None and reaches_return(metric_columns(self.folder.metrics_path), policy.step, target):
            clock.note_score(policy.step, target)
        if policy.step < budget and not clock.has_reached_return:
            raise RunError(
                f"{self.folder.path} has no checkpoint to continue from. Start a new run from its weights, with "
                f"init_from={str(self.folder.path)!r} and another `out`, or start again with restart=True (--restart)."
            )
        for agent, group in zip(self.parts.agents.values(), policy.groups, strict=True):
            load_arrays(agent, group.weights)
        clock.step = policy.step
        return True

    def train(self, finish: bool = True, on_end: Callable[[Run | None], object] = lambda run: None) -> Run | None:
        """Runs the loop, wraps up or else only saves, and closes. After a signal it saves, and the process leaves.

        `on_end` hears of the result, or of None for a signal, while signals are still deferred.
        """
        loop, request = self.loop, self.clock.request
        try:
            with self.parts.engine, request.listening(), self.text_log.noting_warnings():
                try:
                    if loop is not None:
                        with loop.recorder.progress.showing(), loop.execution.running():
                            loop.run()
                            loop.recorder.show_progress(last=True)
                    if request.signal is None:
                        run = self.finish() if finish else None
                        if run is None:
                            self.save()
                        on_end(run)
                        if request.signal is None:
                            return run
                        request.leave()
                except AbandonedError:
                    pass
                self.pause()
                on_end(None)
                request.leave()
        except Exception as error:
            self.note_failure()
            if loop is not None and is_from_env(error):  # It is not to blame for what it made of actions that were NaN.
                loop.recorder.checkpointer.refuse_broken_weights()
            raise
        finally:
            self.close()

    def finish(self) -> Run:
        """Evaluates, saves and draws. After a callback's stop, a later start undoes all but the checkpoint."""
        recorder = self.loop.recorder if self.loop else None
        run = wrap_up(self.parts, self.folder, recorder, time.monotonic() - self._began_at)
        self.text_log.write(run.summary)
        if self._tracker:
            self._tracker.note_policy(run.finished)
        if self.config.run.progress and self.loop is not None:
            show(run.summary)
        if self.clock.is_out_of_time and not run.finished:
            self._say_how_to_continue()
        return run

    def save(self) -> None:
        if self.loop is not None:
            self.loop.recorder.checkpointer.save()
        if self._tracker:
            self._tracker.note_checkpoint()

    def pause(self) -> None:
        self.save()
        self._say_how_to_continue()

    def note_failure(self) -> None:
        with suppress(Exception):  # It may be an evaluation that failed.
            self.parts.evaluations.catch_up()
        self.text_log.write(f"Failed at step {self.clock.step:,}.\n{traceback.format_exc()}")

    def _say_how_to_continue(self) -> None:
        self.text_log.write(text := describe_pause(self.parts, self.folder))
        advise(text)

    def close(self) -> None:
        try:
            self._resources.close()
        finally:
            self.folder.release()
