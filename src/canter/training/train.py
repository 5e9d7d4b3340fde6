"""Starts a run: alone, as one of torchrun's ranks, or with parts of the caller's own."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from canter.accel.cpu.program import TraceCache
from canter.agents.agent import Agent
from canter.core.console import StopRequest
from canter.core.errors import SettingError
from canter.core.ranks import connected, launched_ranks
from canter.runs.config import Config, resolve_config
from canter.training.callbacks import Callback
from canter.training.checkpointer import RunParts
from canter.training.clock import Clock
from canter.training.execution.ranks import RanksExecution, check_shareable, dismiss_followers, follow, share_of
from canter.training.session import Session
from canter.training.sources.data import DataSource
from canter.training.sources.environments import EnvSource, wrong_count
from canter.training.sources.source import Source
from canter.training.wrap_up import Run
from canter.transforms.context import MakeTransform


def train_algorithm(
    algorithm: str | type[Agent],
    env: Any,
    settings: Mapping[str, Any],
    config: str | Path | None,
    callbacks: Iterable[Callback] | None,
) -> Run:
    """What `canter.train` does for any algorithm but "auto"."""
    resolved, count_was_given = resolve_config(algorithm, env, settings, config), "num_envs" in settings
    if launched_ranks() == 1:
        return train_alone(resolved, callbacks, count_was_given)
    check_shareable(resolved, launched_ranks())
    with connected() as ranks:
        if ranks.rank:  # Its machine may not have the folder.
            return follow(resolve_config(algorithm, env, settings, config, stored=ranks.receive(0)), ranks)
        for rank in ranks.followers:
            ranks.send(rank, resolved.stored)
        source = functools.partial(EnvSource, share_of(resolved, ranks), count_was_given)
        session = Session(resolved, callbacks, source, execution=functools.partial(RanksExecution, ranks))
        return cast(Run, session.train(on_end=functools.partial(dismiss_followers, ranks)))


def train_alone(
    config: Config, callbacks: Iterable[Callback] | None, count_was_given: bool, pause_step: float = math.inf
) -> Run:
    """At `pause_step` it ends as if a callback had stopped it."""
    return cast(Run, _session(config, callbacks, count_was_given, pause_step).train())


def train_until(
    step: int,
    config: Config,
    callbacks: Iterable[Callback] | None,
    count_was_given: bool,
    traces: TraceCache | None = None,
) -> RunParts:
    """Only saves the run there. Schedules still span all its steps, so going on later leaves no trace of the pause."""
    session = _session(config, callbacks, count_was_given, step, traces)
    session.train(finish=False)
    return session.parts


def _session(
    config: Config,
    callbacks: Iterable[Callback] | None,
    count_was_given: bool,
    pause_step: float,
    traces: TraceCache | None = None,
) -> Session:
    source = (
        functools.partial(DataSource, config)
        if config.is_offline
        else functools.partial(EnvSource, config, count_was_given)
    )
    return Session(config, callbacks, source, clock=Clock(config, StopRequest(), pause_step), traces=traces)


def train_with(
    algorithm: str | type[Agent],
    env: Any = None,
    *,
    source: Callable[[Config], Source] | None = None,
    transforms: Sequence[MakeTransform] = (),
    callbacks: Iterable[Callback] = (),
    **settings: Any,
) -> Run:
    """`canter.train` in one process, with a source or transforms that no setting chooses."""
    if (env is None) == (source is None):
        raise SettingError("train_with needs either an environment or a source. Give one of the two.")
    config = resolve_config(algorithm, env, settings, has_own_source=source is not None)
    config = replace(config, own_source=source, own_transforms=tuple(transforms))

    def open_source() -> Source:
        opened = (source or EnvSource)(config)
        if "num_envs" in settings and (count := len(opened.time_step.first)) != config.agent.num_envs:
            opened.close()
            raise wrong_count(config, count)
        return opened

    return cast(Run, Session(config, callbacks, open_source).train())
