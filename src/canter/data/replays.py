"""A run's replay as a log, or as a table."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.data.files import check_room
from canter.data.log import Log, role_of
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField
from canter.experience.batches import CHANNELS
from canter.nets.actions import ActionMap
from canter.runs.checkpoints import Checkpoints
from canter.runs.config_file import read_config
from canter.runs.folder import RunFolder
from canter.runs.policy_file import PolicyFile

_MOST_COLUMNS = 1024  # Of one array. A larger one stays whole, in a cell.


class _SavedRows:
    """Stands in for a storage, and keeps all that a checkpoint gives it."""

    start = stop = row_bytes = 0

    def __init__(self) -> None:
        self._pieces: list[dict[str, Array]] = []

    def write(self, start: int, columns: dict[str, Array]) -> None:
        self._pieces.append(columns | {"number": start + np.arange(len(columns["first"]))})

    def read(self, start: int = 0, stop: int = 0) -> dict[str, Array]:
        pieces = self._pieces
        return {name: np.concatenate([each.pop(name) for each in pieces]) for name in list(pieces[0] if pieces else ())}

    def clear(self, start: int) -> None:
        """It holds nothing yet."""

    def skip(self, stop: int) -> None:
        """The numbers of the rows show the gap."""


def read_replay(folder: RunFolder) -> Log:
    remedy = f"Log its policy instead, with `canter eval {folder.path} --dataset FOLDER`, or give it as the teacher."
    transitions, _, codec = _transitions(folder, remedy)
    return Log(transitions, codec=codec)


def replay_table(folder: RunFolder) -> pd.DataFrame:
    """A row for each transition, oldest first, under the names that `data=` reads."""
    remedy = "For the steps of its final policy, use canter.evaluate(run.policy, env, table=True).table."
    transitions, more, _ = _transitions(folder, remedy)
    first = transitions.pop("first")
    episode = more["row"][first].argsort().argsort()[first.cumsum() - 1]  # Numbered as they began.
    roles = ("row", "stream", "episode", "obs", "action", "reward", "next_obs", "terminated", "truncated")
    columns, order = transitions | more | {"episode": episode}, more["row"].argsort()
    names = sorted(columns, key=lambda name: (*roles, role_of(name)).index(role_of(name)))
    return pd.DataFrame({label: cells for name in names for label, cells in _flat(name, columns[name][order])})


def _flat(name: str, column: Array) -> Iterator[tuple[str, Array]]:
    if column.ndim == 1:
        yield name, column
    elif column.ndim == 2 and column.shape[1] <= _MOST_COLUMNS:
        yield from ((f"{name}.{place}", each) for place, each in enumerate(column.T))
    else:
        yield name, np.fromiter(column, object, len(column))


def _transitions(folder: RunFolder, remedy: str) -> tuple[dict[str, Array], dict[str, Array], Codec]:
    """Stream by stream: the columns of a log, and those that only a replay has."""
    settings, stored, saved = read_config(folder.config_path)[0], PolicyFile.read(folder.policy_path), _SavedRows()
    if "replay_capacity" in settings and not stored.team:
        check_room(
            f"The replay of {folder.path}", 3 * sum(each.stat().st_size for each in folder.checkpoints_path.glob("*"))
        )
        Checkpoints(folder.checkpoints_path).load(saved)
    if not (columns := saved.read()) or columns["first"].all():
        raise DataError(f"The run in {folder.path} has no replay of one agent in its checkpoints. {remedy}")
    wanted = columns["number"] - columns["back"]
    sources = columns["number"].searchsorted(wanted)
    rows = np.flatnonzero(~columns["first"] & (columns["number"][sources] == wanted))
    rows = rows[np.argsort(columns["stream"][rows], kind="stable")]
    sources, codec = sources[rows], Codec.from_json(stored.spaces)
    first = np.append(True, sources[1:] != rows[:-1])

    found = {name: columns[name][rows] for name in ("reward", "terminated", "truncated")} | {"first": first}
    found |= {name.replace("/", ".", 1): column[rows] for name, column in columns.items() if name.startswith("info/")}
    costs = {name.removeprefix(CHANNELS): column for name, column in columns.items() if name.startswith(CHANNELS)}
    found |= {f"info.{name}": column[rows] for name, column in costs.items()}
    for name, column in (*_leaves(codec.fields, "obs", columns), *[("mask", columns.get("mask"))] * codec.masked):
        assert column is not None
        found |= {name: column[sources], f"next_{name}": column[rows]}
    action = torch.from_numpy(columns["action"][rows])
    parts = ActionMap(codec.spaces, "discrete" if action.dim() == 1 else "any")(action)
    taken = {f"action/action/{name}": part.numpy() for name, part in parts.items()}
    more = {name.replace("/", ".", 1): column[rows] for name, column in columns.items() if name.startswith("extras/")}
    more |= {"row": columns["number"][rows], "stream": columns["stream"][rows]}
    return found | dict(_leaves(codec.action_leaves, "action", taken)), more, codec


def _leaves(fields: tuple[ObsField, ...], role: str, columns: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    for field in fields:
        yield ".".join(map(str, (role, *field.as_column.path))), columns[f"{role}/{field.leaf.name}"]
