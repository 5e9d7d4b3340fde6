"""Minari datasets and files of arrays. Reading one runs nothing that it names, and downloads nothing."""

import dataclasses
import importlib
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from gymnasium import Space, spaces

from canter.core.errors import CanterError, EnvError, FormatError, missing_extra
from canter.envs.observations import MASK_KEY
from canter.envs.trees import branches, walk
from canter.offline.logged import DataError, Log
from canter.runs.files import TEMPORARY_PREFIX, write_error

_STORABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
_UNSOUND = (OSError, ValueError, TypeError, LookupError, AttributeError, AssertionError, RecursionError)


def read_log(data: Any) -> Log:
    """From columns, a .npz file of them, a `MinariDataset`, or the folder or local id of one."""
    if isinstance(data, Mapping | pd.DataFrame):
        return Log({str(name): column for name, column in data.items()})
    if "minari" in sys.modules and isinstance(data, _minari().MinariDataset):
        return _read_episodes(data.storage, data.episode_indices)
    if not isinstance(data, str | os.PathLike):
        raise DataError(f"A {type(data).__name__} is not logged data. Give a Minari dataset, or a dict of columns.")
    path = Path(data).expanduser()
    if path.is_file():
        return _read_arrays(path)
    for folder in (path / "data", path, _minari_root() / path / "data"):
        if (folder / "metadata.json").is_file():
            return _read_folder(folder)
    raise DataError(
        f"There is no Minari dataset at {path}, nor one of that id in {_minari_root()}. Name its folder, or a .npz "
        "file. Nothing is downloaded: fetch a published dataset first, with `minari download`."
    )


def _read_arrays(path: Path) -> Log:
    try:
        with np.load(path, allow_pickle=False) as file:
            return Log(dict(file))
    except (*_UNSOUND, EOFError, zipfile.BadZipFile):
        raise FormatError(
            f"{path} is not a whole .npz file of plain arrays. Write it with numpy.savez, a nested observation as "
            "one array for each leaf, such as obs.angle. For a Minari dataset, name its folder."
        ) from None


def _read_folder(folder: Path) -> Log:
    from_disk = _minari().dataset.minari_storage.MinariStorage
    try:
        # Without its spaces, Minari would build the environment to find them, and so import what the file names.
        if not {"observation_space", "action_space"} <= from_disk.read_raw_metadata(folder).keys():
            raise DataError(
                f"The dataset in {folder} does not store its spaces, and Canter never builds the environment that a "
                "dataset names. If you trust it, open it with minari.load_dataset, and pass the result."
            )
        storage = from_disk.read(folder)
        return _read_episodes(storage, range(storage.total_episodes))
    except ImportError as error:
        raise CanterError(f"Cannot read the dataset in {folder}: {error}") from None
    except _UNSOUND as error:
        raise FormatError(f"The dataset in {folder} is damaged ({error!r:.200}). Use another copy of it.") from error


def _read_episodes(storage: Any, indices: Iterable[int]) -> Log:
    pieces: dict[str, list[Any]] = {}
    for episode in storage.get_episodes(indices):
        steps = len(episode["rewards"])
        columns = {"reward": episode["rewards"], "terminated": episode["terminations"], "first": np.arange(steps) == 0}
        columns |= _dotted("action", episode["actions"])
        seen = _dotted("obs", episode["observations"]) | _dotted("mask", (episode["infos"] or {}).get(MASK_KEY, {}))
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


def _dotted(name: str, nested: Any) -> dict[str, Any]:
    if not isinstance(nested, dict | tuple):
        return {name: nested}
    members = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {place: leaf for key, member in members for place, leaf in _dotted(f"{name}.{key}", member).items()}


@contextmanager
def writing(path: Path, env: gymnasium.Env[Any, Any], description: str) -> Iterator[Callable[..., None]]:
    """Gives a function that adds an episode, from lists. The dataset appears at `path` if the block succeeds."""
    minari = _minari()
    _require_storable(env.observation_space, env.action_space)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise DataError(f"{path} already exists, and nothing is overwritten. Name a new folder for the dataset.")

    def add(obs: Sequence[Any], action: Sequence[Any], mask: Sequence[Any], **others: Any) -> None:
        episode = minari.data_collector.EpisodeBuffer(
            observations=_stacked(env.observation_space, obs),
            actions=_stacked(env.action_space, action),
            infos={MASK_KEY: np.array(mask)} if mask else {},
            **others,
        )
        with _reporting(path):
            storage.update_episodes([episode])

    with _reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=path.parent)).resolve()  # Minari needs that.
    try:
        with _reporting(path):
            (whole := temporary / "dataset").mkdir()  # With the usual permissions, which a temporary folder lacks.
            storage = minari.dataset.minari_storage.MinariStorage.new(
                whole / "data", env.observation_space, env.action_space, jpeg_encoding=False
            )
            about = {"dataset_id": _dataset_id(path), "minari_version": minari.__version__, "description": description}
            storage.update_metadata(about | _recipe(env))
        yield add
        with _reporting(path):
            whole.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    """Around Canter's own writing alone, so that an OSError from the user's environment keeps its traceback."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def _require_storable(*roots: Space[Any]) -> None:
    for keys, end in (each for root in roots for each in walk(root)):
        if not isinstance(end, _STORABLE) or 0 in (end.shape or ()):
            raise EnvError(f"A Minari dataset cannot hold the space {end}. Remove it with a wrapper.")
        for key in keys:
            if key in ("", ".") or "/" in str(key):
                raise EnvError(f"A Minari dataset cannot hold the key {key!r}. Rename it with a wrapper.")


def _stacked(space: Space[Any], rows: Sequence[Any]) -> Any:
    members = branches(space)
    if members is None:
        return list(rows) if isinstance(space, spaces.Text) else np.array(rows, space.dtype)
    columns = {str(key): _stacked(member, [row[key] for row in rows]) for key, member in members.items()}
    return columns if isinstance(space, spaces.Dict) else tuple(columns.values())


def _recipe(env: gymnasium.Env[Any, Any]) -> dict[str, str]:
    """How Minari's users can build the environment again, where an id and plain arguments say all of it."""
    with suppress(TypeError, ValueError, KeyError):
        if env.spec and not env.spec.additional_wrappers:
            named = gymnasium.registry[env.spec.id].entry_point  # Once built, a spec holds the class itself.
            return {"env_spec": dataclasses.replace(env.spec, entry_point=named).to_json()}
    return {}


def _dataset_id(path: Path) -> str:
    """Minari's ids are paths from its own folder, and end in a version."""
    path, root = path.resolve(), _minari_root().resolve()
    name = re.sub(r"[^-\w/]", "_", path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _minari_root() -> Path:
    """Minari's own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def _minari() -> Any:
    try:
        importlib.import_module("h5py")
        return importlib.import_module("minari")
    except ImportError:
        raise missing_extra("datasets", "A Minari dataset") from None
