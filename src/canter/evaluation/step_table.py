"""The steps of played episodes as a table, with a row for each step and agent."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from canter.evaluation.episodes import PlayedStep

if TYPE_CHECKING:
    import pandas as pd

_NULLABLE = {frozenset({bool}): "boolean", frozenset({int}): "Int64"}
_INT64 = range(-(2**63), 2**63)


class StepTable:
    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []

    def add(self, played: PlayedStep) -> None:
        """Copies what it keeps, since an environment may fill the same arrays again."""
        row: dict[str, Any] = {"episode": played.episode, "step": played.step}
        if (agent := played.agent) is not None:  # A tuple would become a list, which nothing can be grouped by.
            row["agent"] = str(agent) if isinstance(agent, tuple) else _plain(agent)
        row |= {name: _plain(getattr(played, name)) for name in ("action", "reward", "terminated", "truncated")}
        self._rows.append(row | dict(_fields("info", played.info)))

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        names = dict.fromkeys(name for row in self._rows for name in row)
        columns = {name: [row.get(name) for row in self._rows] for name in names}
        return pd.DataFrame({name: pd.Series(cells, dtype=_dtype(cells)) for name, cells in columns.items()})


def _fields(prefix: str, info: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _fields(f"{prefix}/{key}", value)
        else:
            yield f"{prefix}/{key}", _plain(value)


def _plain(value: Any) -> Any:
    """Numbers, text, and lists and dicts of them. Any other object becomes its text."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _dtype(cells: list[Any]) -> Any:
    """Left to itself, pandas would turn whole numbers with a gap into floats, and flags into objects."""
    if None not in cells or not all(cell in _INT64 for cell in cells if type(cell) is int):
        return None
    return _NULLABLE.get(frozenset(type(cell) for cell in cells if cell is not None))
