"""Reads Minari's datasets, without building the environment that one names or downloading anything."""

import importlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import CanterError, DataError, FormatError, missing_extra
from canter.data.files import READ_ERRORS, check_room
from canter.data.log import Log
from canter.envs.codec.observations import MASK_KEY
from canter.envs.codec.spaces import walk


def read_folder(folder: Path) -> Log:
    storage_class = import_minari().dataset.minari_storage.MinariStorage
    try:
        # Without its spaces, Minari would build the environment to find them, and so import what the file names.
        if not {"observation_space", "action_space"} <= storage_class.read_raw_metadata(folder).keys():
            raise DataError(
                f"The dataset in {folder} does not store its spaces, and Canter never builds the environment that a "
                "dataset names. If you trust it, open it with minari.load_dataset, and pass the result."
            )
        storage = storage_class.read(folder)
        return read_episodes(storage, range(storage.total_episodes))
    except ImportError as error:
        raise CanterError(f"Cannot read the dataset in {folder}: {error}") from None
    except READ_ERRORS as error:
        raise FormatError(f"The dataset in {folder} is damaged ({error!r:.200}). Use another copy of it.") from error


def read_episodes(storage: Any, indices: Iterable[int]) -> Log:
    indices, pieces = list(indices), dict[str, list[Any]]()
    ends: list[Any] = [end for _, end in walk(storage.observation_space) if end.shape is not None]
    total = storage.total_steps * len(indices) / max(1, storage.total_episodes)
    check_room("The dataset", 4 * total * sum(math.prod(end.shape) * end.dtype.itemsize for end in ends))
    for episode in storage.get_episodes(indices):
        steps = len(episode["rewards"])
        columns = {"reward": episode["rewards"], "terminated": episode["terminations"], "first": np.arange(steps) == 0}
        columns |= {"truncated": episode["truncations"]} | _dotted_columns("action", episode["actions"])
        seen = _dotted_columns("obs", episode["observations"]) | _dotted_columns(
            "mask", (episode["infos"] or {}).get(MASK_KEY, {})
        )
        for name, column in seen.items():
            columns |= {name: column[:-1], f"next_{name}": column[1:]}
        for name, column in columns.items():
            if len(column) != steps:
                raise DataError(
                    f"Episode {episode['id']} of the dataset has {steps} rewards, and its {name} does not fit them. "
                    "An episode of T steps needs T actions and T + 1 observations."
                )
            pieces.setdefault(name, []).append(column)
    if not pieces:
        raise DataError("The dataset holds no episodes. Log at least one.")
    columns = {name: np.concatenate(each) for name, each in pieces.items()}
    return Log(columns, storage.observation_space, storage.action_space)


def _dotted_columns(name: str, nested: Any) -> dict[str, Any]:
    if not isinstance(nested, dict | tuple):
        return {name: nested}
    members = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {place: leaf for key, member in members for place, leaf in _dotted_columns(f"{name}.{key}", member).items()}


def minari_root() -> Path:
    """Where Minari keeps its datasets. Its own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def import_minari() -> Any:
    try:
        importlib.import_module("h5py")
        return importlib.import_module("minari")
    except ImportError:
        raise missing_extra("datasets", "A Minari dataset") from None
