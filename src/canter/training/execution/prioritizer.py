"""Finds the batch that an update's errors belong to, and gives them to the replay as priorities."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from canter.core.capturing import copied
from canter.core.marks import MethodRunner, active_engine
from canter.core.records import Batch, Metrics, borrowed
from canter.experience.replay import ROW, Replay


class Prioritizer:
    """Errors belong to the first batch that was given to the marked method that returned them.

    If `learn` has worked on them since, or computed them itself, they belong to the batch that it used last.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        # Since the last update, the rows of the last batch that gave errors, went to a method, and was looked into.
        self._scored: Tensor | None = None
        self._given: Tensor | None = None
        self._looked_into: Tensor | None = None
        replay.on_first_look = self._note_look

    def watching(self, updates: Iterator[Metrics]) -> Iterator[Metrics]:
        while True:
            self._scored = self._given = self._looked_into = None
            token = active_engine.set(functools.partial(self._call, active_engine.get()))
            try:
                metrics = next(updates)
            except StopIteration:
                return
            finally:
                active_engine.reset(token)
            yield metrics

    def assign(self, errors: Tensor) -> None:
        sources = (getattr(errors, ROW, None), self._scored, self._given, self._looked_into)
        fitting = (rows for rows in sources if rows is not None and rows.shape == errors.shape)
        self._replay.prioritize(errors, next(fitting, None))

    def _note_look(self, batch: Batch) -> None:
        self._looked_into = batch.extras[ROW]

    def _call(
        self, engine: MethodRunner | None, method: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        token = active_engine.set(engine)  # Compiled code would not show the calls that this one makes.
        try:
            result = engine(method, module, args, kwargs) if engine else method(module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        for given in (*args, *kwargs.values()):
            if isinstance(given, Batch) and (rows := borrowed(given).extras.get(ROW)) is not None:
                self._given = copied(rows)
                if isinstance(errors := result.get("priority") if isinstance(result, dict) else result, Tensor):
                    self._scored = vars(errors)[ROW] = self._given
                break
        return result
