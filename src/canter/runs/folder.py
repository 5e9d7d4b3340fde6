"""A run's folder: the names of its files, the claim that gives it to one process, and which files are the run's own."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import filelock

from canter.core.errors import RunError, warn
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import TEMPORARY_PREFIX, replacing, set_aside, write_error

EPISODES_FILE = "episodes.csv"
METRICS_FILE = "metrics.csv"
EVENTS_PATTERN = "events.out.tfevents.[0-9][0-9][0-9][0-9][0-9][0-9].canter"
POLICY_NAME = re.compile(r"policy(-best|-[0-9]+)?\.safetensors")

_LOCK_FILE = ".canter-lock"
# A folder with only these is empty: hidden files, those of file managers, and logs of shells and schedulers.
_IGNORED = re.compile(
    r"\.(?!git$).*|thumbs\.db|desktop\.ini|lost\+found|(.*[._-])?(log|(std)?out|(std)?err|output)([._-]?\d+|\.txt)?",
    re.IGNORECASE,
)


class RunFolder:
    """`RunFolder(path)` names the files, for reading. `RunFolder.claim` also takes the folder, for writing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_path = self.path / "config.toml"
        self.policy_path = self.path / "policy.safetensors"
        self.best_policy_path = self.path / "policy-best.safetensors"
        self.curve_path = self.path / "curve.png"
        self.findings_path = self.path / "findings.json"
        self.tracking_path = self.path / "tracking.json"
        self.episodes_path = self.path / EPISODES_FILE
        self.metrics_path = self.path / METRICS_FILE
        self.log_path = self.path / "canter.log"
        self.checkpoints_path = self.path / "checkpoints"
        self.recorded_path = self.path / "recorded.safetensors"
        self.race_path, self.candidates_path = self.path / "race.safetensors", self.path / "candidates"  # Of "auto".
        self.lock_path = self.path / _LOCK_FILE
        # Even when empty, it tells the files of a run that was killed early from someone else's with the same names.
        self.ledger_path = self.path / ".canter-run"
        self.moved_to: Path | None = None  # Where the claim put the run that was here before.
        self._lock: filelock.BaseFileLock | None = None
        self._made: list[Path] = []  # Folders that the claim made, outermost first.
        self._was_unused = False

    def kept_policy_path(self, step: int) -> Path:
        return self.path / f"policy-{step}.safetensors"

    def kept_policies(self) -> dict[int, Path]:
        """By step, the files that are named like one."""
        names = (re.fullmatch(r"policy-([1-9][0-9]*)\.safetensors", path.name) for path in self.path.iterdir())
        return {int(name[1]): self.path / name[0] for name in names if name}

    @property
    def has_episodes(self) -> bool:
        if not self.episodes_path.is_file():
            return False
        with self.episodes_path.open(encoding="utf-8", errors="replace") as file:
            return bool(file.readline() and file.readline())

    @property
    def has_run(self) -> bool:
        """Whether there is a checkpoint or a final policy. A run that was killed before either counts as none."""
        return bool(Checkpoints(self.checkpoints_path).steps()) or (
            self.policy_path.is_file() and self.config_path.is_file() and self.episodes_path.is_file()
        )

    @property
    def is_racing(self) -> bool:
        """Whether it holds candidates of "auto", and no winner yet."""
        return self.race_path.exists() and self.candidates_path.is_dir() and not self.has_run

    @classmethod
    def claim(cls, out: str | Path | None, name: str, restart: bool, *, for_race: bool = False) -> Self:
        """Take `out`, or else a new folder `runs/<name>-N`, until `release` or the end of this process."""
        folder = cls(Path("runs") if out is None else Path(out).expanduser())
        try:
            folder._make()
            if out is None:
                parents = folder._made
                folder = cls(make_numbered(folder.path, name))
                folder._made = [*parents, folder.path]
            if folder.is_racing and not (for_race or restart):
                raise RunError(f"{folder.path} holds a race of auto. Continue that, or choose another `out`.")
            folder._take(restart)
        except BaseException as error:
            folder.discard()
            if isinstance(error, OSError | ValueError):
                cause = getattr(error, "strerror", None) or error
                raise RunError(
                    f"Cannot use {folder.path} for a run: {cause}. Choose an `out` that is writable."
                ) from error
            raise
        return folder

    def wait_until_free(self, seconds: float) -> None:
        if self.lock_path.exists():
            with suppress(filelock.Timeout), filelock.FileLock(self.lock_path, timeout=seconds):
                pass

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def discard(self) -> None:
        """Undo the claim after a failed start. A run that was here before stays, or comes back."""
        with suppress(OSError):  # The error that stopped the start is the one to report.
            if self._lock is not None and self._was_unused:
                for path in self._first_files():
                    path.unlink()
                with suppress(OSError):
                    self.checkpoints_path.rmdir()
                self.ledger_path.unlink(missing_ok=True)
                self.lock_path.unlink()  # While it is held, so that it is never another process's.
        self.release()
        with suppress(OSError, ValueError):
            while self._made:
                self._made.pop().rmdir()
            if self.moved_to is not None:
                self.moved_to.rename(self.path.resolve())
                self.moved_to = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _make(self) -> None:
        for path in (*reversed(self.path.parents), self.path):
            if path.is_dir():
                continue
            try:
                path.mkdir()
                self._made.append(path)
            except FileExistsError:
                if not path.is_dir():  # Otherwise another process has just made it.
                    raise RunError(f"{path} is a file, not a folder. Choose another `out`.") from None

    def _take(self, restart: bool) -> None:
        self._refuse_foreign_files()
        self._acquire()
        if self._is_abandoned() or (restart and (self.run_files() or self.race_path.exists())):
            self._move_aside()
            self._acquire()
        self._was_unused = not (self.run_files() or self.is_racing)
        self.ledger_path.open("a").close()
        for folder in (self.path, self.checkpoints_path):
            for temporary in list(filter(Path.is_file, folder.glob(f"{TEMPORARY_PREFIX}*"))):
                temporary.unlink()

    def _is_abandoned(self) -> bool:
        """Whether it holds results but no run to continue. One that died before its first checkpoint has none."""
        if self.has_run or self.is_racing:
            return False
        has_saved = self.policy_path.exists() or Ledger(self.ledger_path).has_had(self.policy_path)
        has_policies = any(self.path.glob("policy*.safetensors"))
        return has_saved or self.curve_path.exists() or (has_policies and not self.config_path.is_file())

    def _refuse_foreign_files(self) -> None:
        # The files are listed first, because a rival claim writes its mark before any of them.
        foreign = sorted(path.name for path in self.path.iterdir() if not _IGNORED.fullmatch(path.name))
        if foreign and not self.ledger_path.exists() and not self.has_run:
            examples = ", ".join(foreign[:3]) + (" and more" if len(foreign) > 3 else "")
            raise RunError(
                f"{self.path} is not a run's folder: it holds {examples}. "
                f"Choose a new or empty folder as `out`, such as {self.path / 'run-1'}."
            )

    def _acquire(self) -> None:
        # The system drops this kind of lock when its process dies.
        lock = filelock.FileLock(self.lock_path.absolute(), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RunError(
                f"{self.path} is in use by another run. Wait for that one, stop it, or choose another `out`."
            ) from None
        self._lock = lock

    def _move_aside(self) -> None:
        old = self.path.resolve()
        if Path.cwd().is_relative_to(old):
            raise RunError(f"Cannot move {old} aside from inside it. Start from another folder, or change `out`.")
        aside = place_aside(old)
        if os.name == "nt":  # Windows renames no folder that has an open file, a rival's lock included.
            self.release()
        try:
            old.rename(aside)
        except OSError as error:
            raise write_error(aside, error) from error
        self.moved_to = aside
        self.release()
        old.mkdir(exist_ok=True)
        self._made.append(old)

    def _first_files(self) -> list[Path]:
        """Those that a start writes."""
        named = (self.config_path, self.episodes_path, self.metrics_path, self.log_path, self.tracking_path)
        return [*filter(Path.exists, named), *self.path.glob(EVENTS_PATTERN)]

    def run_files(self) -> list[Path]:
        named = (self.curve_path, self.findings_path, self.checkpoints_path, self.recorded_path)
        return [*self._first_files(), *filter(Path.exists, named), *self.path.glob("policy*.safetensors")]


class Ledger:
    """Tells the files that a run wrote from those that a user put beside them, whatever they are called.

    It is a file of lines `NAME HASH...`. The last line of a name says what the run has left under it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
        self._hashes = {name: hashes for name, *hashes in filter(None, map(str.split, lines))}

    @property
    def is_empty(self) -> bool:
        return not self._hashes

    def has_had(self, path: Path) -> bool:
        return path.name in self._hashes

    def owns(self, path: Path) -> bool:
        return self.has_had(path) and path.is_file() and _hash(path) in self._hashes[path.name]

    def adopt(self, path: Path) -> None:
        self._note(path, _hash(path))

    def remove(self, path: Path) -> None:
        """Deletes the file if it is the run's."""
        if self.owns(path):
            path.unlink()
            self._note(path)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """As `files.replacing`, but someone else's file is first given another name."""
        with replacing(path) as temporary:
            yield temporary
            new = _hash(temporary)
            either = [*self._hashes.get(path.name, ()), new]  # A kill may leave the old file or the new.
            self._note(path, *either)
            if os.path.lexists(path) and not self.owns(path):
                warn(f"{path} is not as this run wrote it, so it is kept as {set_aside(path).name}.")
        self._note(path, new)

    def _note(self, path: Path, *hashes: str) -> None:
        self._hashes[path.name] = list(hashes)
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(" ".join([path.name, *hashes]) + "\n")
        except OSError as error:
            raise write_error(self._path, error) from error


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def place_aside(folder: Path) -> Path:
    """The first free `NAME.old-N` beside a folder, where a restart puts what was in it."""
    whole = folder.resolve()
    names = (whole.with_name(f"{whole.name}.old-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def is_aside(folder: Path) -> bool:
    return bool(re.fullmatch(r".+\.old-[0-9]+", folder.name))


def make_numbered(parent: Path, name: str) -> Path:
    """Make the folder after the highest-numbered one. Of two processes that try a name, `mkdir` lets one win."""
    stem = re.sub(r"[^\w.-]+", "-", name)[:60].strip(".-") or "run"
    taken = (re.fullmatch(rf"{re.escape(stem)}-([0-9]+)", path.name) for path in parent.iterdir())
    number = max((int(match[1]) for match in taken if match), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (path := parent / f"{stem}-{number}").mkdir()
            return path
