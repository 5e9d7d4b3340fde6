"""Loading code: the user's own, named as "file.py:name" or "module:name", and large libraries quickly."""

import contextlib
import gc
import hashlib
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from canter.core.errors import SettingError, suggestion

typed_paths: dict[str, str] = {}  # For each module made from a file, the path as the user gave it.
# Fingerprints in which a run of this process changed something, which the next run of that code finds changed.
seen_to_vary: list[dict[str, str]] = []
_siblings: set[str] = set()  # Modules that could be imported only while their folder was on the path.


def load_object(reference: str) -> Any:
    """The object that `reference` names. A file runs once, and again only if it has been edited."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise SettingError(f"{reference!r} does not name an object: write it as file.py:name or module:name.")
    found: Any = _load_file(location) if location.endswith(".py") else _load_module(location)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = [candidate for candidate in dir(found) if not candidate.startswith("_")]
            raise SettingError(f"{location} defines no {name!r}.{suggestion(attribute, public)}")
        found = getattr(found, attribute)
    return found


def describe(obj: Any) -> str:
    """A readable reference to a class or function, or to the class of anything else."""
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{typed_paths.get(named.__module__, named.__module__)}:{named.__qualname__}"


def unqualified(reference: str) -> str:
    """The name alone, without its file or module and the functions that it was defined in."""
    return reference.rpartition(":")[2].rpartition("<locals>.")[2]


def _load_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        neighbours = [str(Path(location).with_name(file.name)) for file in path.parent.glob("*.py")]
        raise SettingError(f"Cannot read {location}: {error.strerror}.{suggestion(location, neighbours)}") from None

    # A name of its own keeps the file from hiding, or being hidden by, an installed module.
    name = f"_canter_file_{hashlib.blake2b(bytes(path) + source, digest_size=8).hexdigest()}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            with _importing_from(path.parent):
                exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        typed_paths[name] = Path(location).as_posix()
        _send_by_value(module)
    return sys.modules[name]


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise SettingError(f"{name!r} is neither a module's name nor a file that ends in .py.")
    try:
        with _importing_from(Path.cwd()):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise SettingError(f"There is no module {name!r}: install it, or name a file as path/file.py:name.") from None


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put a folder on the import path for a while, as Python does for a script."""
    if str(folder) in sys.path:
        yield
        return
    for name in _siblings & sys.modules.keys():
        has_same_name = (folder / f"{name}.py").exists()
        if has_same_name and not _lies_in(folder, sys.modules[name]):
            del sys.modules[name]  # Another folder's `utils` is not this one's.
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
        for name in sys.modules.keys() - known:
            if _lies_in(folder, sys.modules[name]):
                _siblings.add(name)
                _send_by_value(sys.modules[name])
    finally:
        sys.path.remove(str(folder))


def _lies_in(folder: Path, module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not isinstance(file, str):
        return False
    top = module.__name__.partition(".")[0]
    return Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)


def _send_by_value(module: ModuleType) -> None:
    """Workers cannot import this module, so its code has to travel with its objects."""
    import cloudpickle

    cloudpickle.register_pickle_by_value(module)


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which would spend a fifth of an import searching objects that all live on."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    young = gc.get_count()[0]
    try:
        yield
    finally:
        is_users_frozen = gc.get_freeze_count() > 1_000  # Python 3.12 keeps a few hundred objects there itself.
        if gc.get_count()[0] > young + 10_000 and not is_users_frozen:
            # This moves the new objects straight to the oldest generation, which saves two collections of them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
