"""The last two checkpoints of a run, and the chunks of experience that they share.

A save writes new chunks, then the checkpoint that names them, and only then deletes what is no longer
needed. Each file appears in one step, so a kill at any moment leaves a whole checkpoint. A file that is
not just what its name says may be the user's, and is never deleted.

A checkpoint is a tree (files.py) with `state`, `first_row` and `chunks`, and for each further group of agents the last
two in `other_rows`. Rows are numbered from the start of the run and never change, so a save writes only the new ones.
A chunk maps each column's name to its rows. One that is damaged costs only those rows, which count as overwritten.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from canter.core.errors import FormatError, RunError, warn
from canter.runs.files import (
    DamagedFileError,
    Tree,
    load_tree,
    pack_tree,
    save_tree,
    set_aside,
    sync_folder,
    write_error,
)

CHUNK_BYTES = 32 * 2**20

_CHUNK_NAME = re.compile(r"rows-[0-9]{12,}-[0-9a-f]{16}\.safetensors")
_LOST = "0" * 64  # The checksum of a chunk that an earlier resume has already done without.


class Rows(Protocol):
    """A ring of rows, addressed by absolute number, that never change once appended."""

    @property
    def start(self) -> int:
        """The number of the oldest row held."""

    @property
    def stop(self) -> int:
        """The number that the next row will get."""

    @property
    def row_bytes(self) -> int: ...

    def read(self, start: int, stop: int, /) -> dict[str, np.ndarray]: ...

    def clear(self, start: int, /) -> None:
        """Hold nothing, and give the next row the number `start`."""

    def write(self, start: int, columns: dict[str, np.ndarray], /) -> None:
        """Put saved rows back. Calls come in ascending order, after `clear`."""

    def skip(self, stop: int, /) -> None:
        """Take the place of `write` for the rows up to `stop`, which are lost."""


@dataclass(frozen=True)
class _Chunk:
    """Saved rows. Named by its contents, since a resumed run may fill the same row numbers differently."""

    start: int
    stop: int
    checksum: str

    @property
    def name(self) -> str:
        return f"rows-{self.start:012d}-{self.checksum[:16]}.safetensors"


@dataclass(frozen=True)
class _Store:
    """Where the rows of one ring lie."""

    first_row: int
    chunks: list[_Chunk]


@dataclass(frozen=True)
class _Checkpoint:
    state: Tree
    stores: list[_Store]

    def is_of(self, step: int) -> bool:
        """Unlike a copy that is named after a date."""
        return bool(self.state.get("step", step) == step)


class Checkpoints:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._stores: list[_Store] = []  # Of the checkpoint that was saved or loaded last.
        self._stores_by_step: dict[int, list[_Store]] = {}  # Spares reading a checkpoint to learn what it needs.
        self._damaged_steps: list[int] = []
        self._others: set[int] = set()  # Of files that are named like checkpoints, and are none.

    def steps(self) -> list[int]:
        """The steps of the checkpoints on disk, whole or not, newest first."""
        names = (
            re.fullmatch(r"step-([0-9]{12}|[1-9][0-9]{12,})", path.stem)
            for path in self.folder.glob("step-*.safetensors")
        )
        return sorted({int(name[1]) for name in names if name} - self._others, reverse=True)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:012d}.safetensors"

    def save(self, step: int, state: Tree, *rings: Rows) -> None:
        """Save `state`, and those rows of each ring that were appended since the last save or load."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            sync_folder(self.folder.parent)
            for path in map(self.path, [*self._damaged_steps, *self._others & {step}]):
                if path.exists():
                    set_aside(path)
            self._damaged_steps, self._others = [], self._others - {step}
            before = self._stores or [_Store(0, [])] * len(rings)
            stores = [self._save_rows(rows, store.chunks) for rows, store in zip(rings, before, strict=True)]
            first, *others = map(asdict, stores)
            tree = {"state": state} | first | ({"other_rows": others} if others else {})
            save_tree(self.path(step), tree, "checkpoint")
            self._stores = self._stores_by_step[step] = stores
            self._prune(step)
        except OSError as error:
            raise write_error(self.folder, error) from error

    def load(self, *rings: Rows) -> Tree | None:
        """Fill the rings from the newest whole checkpoint and return its state; None if there is no checkpoint."""
        step, checkpoint, damage = self._newest_whole()
        if checkpoint is None:
            return None
        for damaged_step, error in damage.items():
            warn(f"The checkpoint of step {damaged_step:,} is damaged, so that of step {step:,} is used. {error}")
        self._damaged_steps = list(damage)
        stores = [self._load_rows(store, rows) for store, rows in zip(checkpoint.stores, rings, strict=True)]
        self._stores, self._stores_by_step[step] = stores, checkpoint.stores
        return checkpoint.state

    def peek(self) -> Tree | None:
        """The state that `load` would return, without its rows or its warnings."""
        _, checkpoint, _ = self._newest_whole()
        return None if checkpoint is None else checkpoint.state

    def remove(self) -> None:
        """Delete every checkpoint and chunk, and the folder unless it holds something else."""
        with suppress(OSError):
            self._prune(newest=-1)
            self.folder.rmdir()

    def step_back(self, is_wanted: Callable[[Tree], bool]) -> None:
        """Drops the newest checkpoint if only the one before it is wanted."""
        steps = [step for step in self.steps() if self._stores_of(step) is not None][:2]
        if [is_wanted(self._read(step).state) for step in steps] == [False, True]:
            self.path(steps[0]).unlink()

    def _newest_whole(self) -> tuple[int, _Checkpoint | None, dict[int, str]]:
        """Its step, the checkpoint, and by step what is wrong with newer ones."""
        damage: dict[int, str] = {}
        for step in self.steps():
            try:
                checkpoint = self._read(step)
                if checkpoint.is_of(step):
                    return step, checkpoint, damage
                self._others.add(step)
            except DamagedFileError as error:
                damage[step] = error.finding
        if damage:
            raise RunError(
                f"Every checkpoint in {self.folder} is damaged. {' '.join(dict.fromkeys(damage.values()))} "
                "Restore the folder from a copy, or start again with restart=True (--restart), which moves it aside. "
                f"Add init_from={str(self.folder.parent)!r} (--init-from) to keep what its policy has learned."
            )
        return 0, None, damage

    def _read(self, step: int) -> _Checkpoint:
        tree = load_tree(self.path(step), "checkpoint")
        with suppress(TypeError, LookupError, AttributeError):
            entries = [tree, *tree.get("other_rows", ())]
            stores = [_Store(each["first_row"], [_Chunk(**chunk) for chunk in each["chunks"]]) for each in entries]
            if all(type(store.first_row) is int and _are_valid(store.chunks, store.first_row) for store in stores):
                return _Checkpoint(tree["state"], stores)
        raise DamagedFileError(f"{self.path(step)} has no valid list of chunks.")

    def _save_rows(self, rows: Rows, saved: list[_Chunk]) -> _Store:
        chunks = [chunk for chunk in saved if rows.start < chunk.stop <= rows.stop]
        rows_per_chunk = max(1, CHUNK_BYTES // max(1, rows.row_bytes))
        for start in range(chunks[-1].stop if chunks else rows.start, rows.stop, rows_per_chunk):
            stop = min(start + rows_per_chunk, rows.stop)
            packed = pack_tree(rows.read(start, stop), "rows")
            chunks.append(_Chunk(start, stop, packed.checksum))
            packed.write(self.folder / chunks[-1].name)
        return _Store(rows.start, chunks)

    def _load_rows(self, store: _Store, rows: Rows) -> _Store:
        """Returns the store as later checkpoints are to name it, without the chunks that could not be read."""
        rows.clear(store.first_row)
        chunks, findings, lost = [], [], 0
        for chunk in store.chunks:
            start = max(chunk.start, store.first_row)  # The ring may have dropped the head of the oldest chunk.
            try:
                if chunk.checksum != _LOST:
                    columns = self._read_chunk(chunk)
                    rows.write(start, {name: column[start - chunk.start :] for name, column in columns.items()})
            except DamagedFileError as error:
                chunk, lost = replace(chunk, checksum=_LOST), lost + chunk.stop - start
                findings.append(error.finding)
            if chunk.checksum == _LOST:
                rows.skip(chunk.stop)
            chunks.append(chunk)
        if findings:
            others = f" In all, {len(findings):,} files cannot be used." if findings[1:] else ""
            warn(
                f"The resume is not exact: {lost:,} of the {rows.stop - rows.start:,} rows of experience are lost, "
                f"and the run goes on without them. {findings[0]}{others}"
            )
        return _Store(store.first_row, chunks)

    def _read_chunk(self, chunk: _Chunk) -> dict[str, np.ndarray]:
        path = self.folder / chunk.name
        columns = load_tree(path, "rows", checksum=chunk.checksum)
        if not isinstance(columns, dict) or any(
            not isinstance(column, np.ndarray) or column.shape[:1] != (chunk.stop - chunk.start,)
            for column in columns.values()
        ):
            raise DamagedFileError(f"{path} does not hold rows {chunk.start} to {chunk.stop}.")
        return columns

    def _prune(self, newest: int) -> None:
        own = {step: stores for step in self.steps() if (stores := self._stores_of(step)) is not None}
        kept = [step for step in own if step <= newest][:2]
        self._stores_by_step = {step: own[step] for step in kept}
        for step in own.keys() - kept:
            self.path(step).unlink()
        needed = {chunk.name for step in kept for store in own[step] for chunk in store.chunks}
        for path in list(self.folder.iterdir()):
            if _CHUNK_NAME.fullmatch(path.name) and path.name not in needed:
                path.unlink()

    def _stores_of(self, step: int) -> list[_Store] | None:
        """None unless the file is a whole checkpoint of that step."""
        if step in self._stores_by_step:
            return self._stores_by_step[step]
        with suppress(FormatError):
            if (checkpoint := self._read(step)).is_of(step):
                return checkpoint.stores
        self._others.add(step)
        return None


def _are_valid(chunks: list[_Chunk], first_row: int) -> bool:
    """Whether the chunks run on from `first_row` without a gap, and their names stay inside the folder."""
    row = chunks[0].start if chunks else first_row
    if not 0 <= row <= first_row < 2**63:
        return False
    for chunk in chunks:
        if not (type(chunk.start) is type(chunk.stop) is int and re.fullmatch("[0-9a-f]{64}", chunk.checksum)):
            return False
        if chunk.start != row or not max(row, first_row) < chunk.stop < min(row + 2**26, 2**63):
            return False
        row = chunk.stop
    return True
