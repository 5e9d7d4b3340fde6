"""From whatever the user gives as data to a log."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from canter.core.errors import DataError, SettingError, suggestion
from canter.data.cells import Cells
from canter.data.files import CSV, EXCEL, PARQUET, read_arrays, read_table
from canter.data.log import Log, Origin, role_of
from canter.data.minari_datasets import import_minari, minari_root, read_episodes, read_folder
from canter.data.replays import read_replay
from canter.data.steps import ROLES, with_steps
from canter.data.tables import log_of_table
from canter.experience.dataset import Dataset
from canter.runs.folder import RunFolder


def read_log(data: Any, columns: Mapping[str, Any] | None = None) -> Log:
    """`data` is a `Dataset`, or the source of one."""
    dataset = Dataset.of(data, columns)
    log = _read(dataset.source, dataset.columns or {})
    given = {name: getattr(dataset, name) for name in ("observation_space", "action_space")}
    return replace(log, **{name: space for name, space in given.items() if space is not None})


def _read(source: Any, roles: Mapping[str, Any]) -> Log:
    if isinstance(source, pd.DataFrame):
        return log_of_table(source, roles)
    if isinstance(source, Mapping):
        return _log_of_arrays({str(name): column for name, column in source.items()}, roles)
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        if path.suffix.lower() in (*CSV, *PARQUET, *EXCEL):
            return log_of_table(read_table(path), roles, str(path))
        return _log_of_arrays(read_arrays(path), roles)
    log = _read_episodes(source)
    if roles:
        raise SettingError("columns cannot apply: a Minari dataset or a replay names its own. Leave it out.")
    return log


def _read_episodes(source: Any) -> Log:
    if "minari" in sys.modules and isinstance(source, import_minari().MinariDataset):
        return read_episodes(source.storage, source.episode_indices)
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"A {type(source).__name__} is not logged data. Give a file, a table or a dict of columns.")
    path = Path(source).expanduser()
    if RunFolder(path).config_path.is_file():
        return read_replay(RunFolder(path))
    for folder in (path / "data", path, minari_root() / path / "data"):
        if (folder / "metadata.json").is_file():
            return read_folder(folder)
    raise DataError(
        f"There is no file, run or Minari dataset at {path}, nor a dataset of that id in {minari_root()}."
        f"{suggestion(str(path), map(str, path.parent.glob('*')))} Nothing is downloaded: fetch a published dataset "
        "first, with `minari download`."
    )


def _log_of_arrays(arrays: Mapping[str, Any], roles: Mapping[str, Any]) -> Log:
    """Arrays that are all plain columns are a table. Others keep their shapes and dtypes, and are only renamed."""
    is_flat = all(isinstance(each, np.ndarray | pd.Series | list) and _is_plain(each) for each in arrays.values())
    if is_flat and (roles or {"episode", "time"} & arrays.keys()) and len(set(map(len, arrays.values()))) == 1:
        return log_of_table(pd.DataFrame({name: np.asarray(each) for name, each in arrays.items()}), roles)
    renamed = {role: name for role, name in roles.items() if not isinstance(name, bool)}
    for role, name in renamed.items():
        if role not in ROLES or not isinstance(name, str) or name not in arrays:
            raise DataError(
                f"columns has {name!r} for {role!r}. With arrays of several shapes, each of the roles "
                f"{', '.join(ROLES)} takes one of {', '.join(arrays)}.{suggestion(str(name), arrays)}"
            )
    columns = {name: each for name, each in arrays.items() if role_of(name) in ROLES and name not in renamed.values()}
    unused = [name for name in arrays if name not in columns and name not in renamed.values()]
    columns |= {role: arrays[name] for role, name in renamed.items()}
    for role, read in (("episode", Cells.identities), ("time", Cells.times)):
        columns |= {role: read(Cells(pd.Series(columns[role]), role, Origin()))} if role in columns else {}
    all_terminate = ending if isinstance(ending := roles.get("terminated"), bool) else None
    return with_steps(Log(columns, origin=Origin(unused=tuple(unused))), all_terminate)


def _is_plain(column: Any) -> bool:
    return getattr(column, "ndim", 1) == 1 and all(map(np.isscalar, column[:1]))
