"""Training on environments that Canter steps."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from canter.agents.agent import Agent
from canter.core.errors import SettingError
from canter.envs.curriculum import Curriculum
from canter.envs.stepping import Envs, open_envs
from canter.runs.config import Config, resolve_config
from canter.training.callbacks import Callback
from canter.training.engine import usable_threads
from canter.training.evaluator import AbandonedError
from canter.training.loop import Loop
from canter.training.run import Run
from canter.training.session import Session
from canter.training.signals import StopRequest


def train(
    algorithm: str | type[Agent],
    env: Any,
    *,
    config: str | Path | None = None,
    callbacks: Iterable[Callback] | None = (),
    **settings: Any,
) -> Run:
    """Trains an algorithm on an environment, or continues the run that is in `out`.

    `algorithm` is a name or an agent class. `env` is an id, a class or function that makes environments,
    `file.py:name`, or an instance; a list is a curriculum, which gives each member an equal part of the steps.
    Settings come from the algorithm's defaults, then the environment's preset, then the TOML file `config`,
    then the keywords. `canter train ALGORITHM --help` lists them.
    """
    if env is None:
        raise SettingError("train needs an environment. To step one yourself, use canter.Learner.")
    return _Training(resolve_config(algorithm, env, settings, config), callbacks, "num_envs" in settings).run()


class _Training:
    envs: Envs | Curriculum

    def __init__(self, config: Config, callbacks: Iterable[Callback] | None, count_was_given: bool) -> None:
        self.config, self.count_was_given = config, count_was_given
        self.session = Session(config, callbacks)

    def run(self) -> Run:
        session = self.session
        session.start(self._open, self._place, self._fresh_fingerprint)
        loop, request = session.loop, session.request
        try:
            with loop.engine, request.listening(), session.text_log.noting_warnings():
                try:
                    if not session.already_finished:
                        with loop.progress.showing(), loop.stepping():
                            _drive(loop, self.envs, request)
                    if request.signal is None:
                        run = session.finish()
                        if request.signal is None:
                            return run
                        request.leave()
                except AbandonedError:
                    pass
                session.pause()
                request.leave()
        except Exception:
            session.text_log.write(f"Failed at step {loop.step:,}.\n{traceback.format_exc()}")
            raise
        finally:
            session.close()

    def _make_envs(self) -> Envs | Curriculum:
        tasks, run, count = self.config.tasks, self.config.run, self.config.agent.num_envs
        threads = run.threads or usable_threads()
        copies = {"count": count, "seed": run.seed, "workers": run.env_workers, "threads": threads}
        if len(tasks) == 1:
            return open_envs(tasks[0], run.env_options, **copies)
        return Curriculum(tasks, run.env_options, budget=run.steps, on_task=self.session.follow_task, **copies)

    def _fresh_fingerprint(self) -> str | None:
        with self._make_envs() as envs:
            return envs.fingerprint

    def _open(self) -> Envs | Curriculum:
        self.envs, asked = self._make_envs(), self.config.agent.num_envs
        self.session.resources.callback(self.envs.close)
        if self.count_was_given and self.envs.count != asked:
            raise SettingError(
                f"num_envs={asked} cannot apply: what you handed over has {self.envs.count}, and is not copied. "
                "Leave num_envs out, or pass a class or function that makes one environment."
            )
        return self.envs

    def _place(self, state: dict[str, Any] | None) -> str | None:
        envs = self.envs
        if state is None:
            envs.reset()
        else:
            of_task = state["envs"] if isinstance(envs, Curriculum) else state
            of_task["withhold_calls"] = self.session.callbacks.reason_to_withhold_calls
            if envs.load_state_dict(state):
                return None
        self.session.loop.collector.begin(range(envs.count))
        return envs.inexact_reason


def _drive(loop: Loop, envs: Envs | Curriculum, request: StopRequest) -> None:
    collector = loop.collector
    loop.advance()  # An evaluation may have been abandoned.
    while loop.running and request.signal is None:
        taken = envs.step(collector.act(loop.step))
        loop.arrive(taken, {stream: envs.episode_info(stream) for stream in envs.ended})
        if envs.ended:
            collector.begin(envs.restart())
        loop.advance()
    loop.progress.update(loop.step, loop.tally.recent_return, last=True)
