"""What a study and a tuning both do with their `out` folder."""

from collections.abc import Iterable
from pathlib import Path

from canter.core.errors import RunError
from canter.runs.files import write_error
from canter.runs.folder import RunFolder, make_numbered, place_aside


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def make_default_out(kind: str) -> Path:
    """A new `runs/KIND-N`."""
    make_folder(parent := Path("runs"))
    try:
        return make_numbered(parent, kind)
    except OSError as error:
        raise write_error(parent, error) from error


def check_out(out: Path, kind: str) -> None:
    if out.is_file() or RunFolder(out).has_run:
        raise RunError(f"{out} is a file or a single run's folder. Choose another `out` for the {kind}.")


def move_aside(out: Path, parts: Iterable[Path]) -> Path:
    """Moves these paths within `out` to the same places in a new `OUT.old-N`, and returns that."""
    aside = place_aside(out)
    try:
        for part in parts:
            target = aside / part.relative_to(out)
            target.parent.mkdir(parents=True, exist_ok=True)
            part.rename(target)
    except OSError as error:
        raise write_error(aside, error) from error
    return aside
