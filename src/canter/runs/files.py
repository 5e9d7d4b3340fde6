"""Atomic writes, and checksummed files that hold a tree of values and arrays.

Such a file is safetensors, so nothing in it is pickled. Its one entry of metadata, `canter`, is JSON: the `format`, the
`release`, the `kind` of file, the `tree` with null for each array, the place of each of the `arrays` in the tree, and a
`checksum`. That is the SHA-256 of the whole file with zeros in its own place. It detects damage, and is no signature.
"""

import functools
import hashlib
import importlib.metadata
import itertools
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import safetensors.numpy

from canter.core.errors import FormatError, RunError
from canter.core.memory import available_memory, format_bytes

FORMAT_VERSION = 2
TEMPORARY_PREFIX = ".canter-partial-"

Tree: TypeAlias = Any  # JSON values and NumPy arrays, nested in lists and in dicts with string keys.
_Place: TypeAlias = list[str | int]  # The keys and indices that lead to a node of a tree.

_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
_BLANK_CHECKSUM = "0" * 64
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, safetensors.SafetensorError)


class DamagedFileError(FormatError):
    """The file is not what was written, so an older copy may stand in for it."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding  # Without the remedy, for callers that have a better one.

    def __str__(self) -> str:
        return f"{self.finding} Check the path, or use another copy of the file."


def format_stamp() -> dict[str, Any]:
    """The format and the release that write a file. With the release, a later one can undo a bug of this one."""
    return {"format": FORMAT_VERSION, "release": _release()}


@functools.cache
def _release() -> str:
    return importlib.metadata.version("canter")


def fields_from(tree: Tree, kind: Any) -> dict[str, Any]:
    """The entries of a tree for the fields of a dataclass. Raises a KeyError for one that is absent or ill typed."""
    values = {}
    for field in fields(kind):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        value = tree.get(field.name, default) if isinstance(tree, dict) else MISSING
        wanted: Any = getattr(field.type, "__origin__", field.type)
        values[field.name] = value = tuple(value) if wanted is tuple and isinstance(value, list) else value
        if not isinstance(value, wanted):
            raise KeyError(field.name)
    return values


def write_error(path: Path, error: OSError) -> RunError:
    return RunError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
        "Check that the disk has room and that the folder exists and is writable, then try again."
    )


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Give a temporary path, with the same suffix, that replaces `path` in one step if the block succeeds."""
    path = Path(path)
    temporary = path.parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}{path.suffix}"
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: str | Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def name_aside(path: Path) -> Path:
    """The first free `STEM.old-N.SUFFIX` beside a file."""
    names = (path.with_stem(f"{path.stem}.old-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> Path:
    return path.rename(name_aside(path))


def sync_folder(path: Path) -> None:
    """Make the folder's entries survive a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class PackedTree:
    """A tree as the bytes of a file, for callers that need its checksum before they choose its name."""

    checksum: str
    unsigned: bytes  # The file, with zeros where its checksum goes.

    def write(self, path: str | Path) -> None:
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(_swap_first(self.unsigned, _BLANK_CHECKSUM, self.checksum))


def pack_tree(tree: Tree, kind: str) -> PackedTree:
    arrays: dict[str, np.ndarray] = {}
    places: dict[str, _Place] = {}

    def without_arrays(node: Tree, place: _Place) -> Tree:
        if isinstance(node, np.generic):
            node = node.item()
        if node is None or isinstance(node, str | int | float):
            return node
        if isinstance(node, list | tuple):
            return [without_arrays(item, [*place, index]) for index, item in enumerate(node)]
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            return {key: without_arrays(item, [*place, key]) for key, item in node.items()}
        name = "/".join(map(str, place)).encode(errors="backslashreplace").decode()
        if not (isinstance(node, np.ndarray) and node.dtype.kind in "biuf" and node.itemsize <= 8):
            raise RunError(
                f"Cannot store the {type(node).__name__} at {name!r} in a {kind} file. Use only numbers, text, None, "
                "NumPy arrays of real numbers or booleans, lists, and dicts whose keys are text."
            )
        while name in arrays or name == "__metadata__":
            name += "~"
        arrays[name] = np.asarray(node, order="C")  # safetensors ignores strides.
        places[name] = place
        return None

    values = without_arrays(tree, [])
    # One metadata entry, because safetensors writes several in a random order.
    label = {"checksum": _BLANK_CHECKSUM, **format_stamp(), "kind": kind, "tree": values, "arrays": places}
    unsigned = safetensors.numpy.save(arrays, {"canter": json.dumps(label, separators=(",", ":"))})
    return PackedTree(hashlib.sha256(unsigned).hexdigest(), unsigned)


def save_tree(path: str | Path, tree: Tree, kind: str) -> None:
    """Write `tree` atomically. Tuples come back as lists, and NumPy scalars as Python's."""
    pack_tree(tree, kind).write(path)


def load_tree(path: str | Path, kind: str, *, checksum: str | None = None) -> Tree:
    """Read what `save_tree` wrote. With `checksum`, any other file counts as damaged, even a whole one."""
    path = Path(path)
    try:
        if not path.is_file():
            raise DamagedFileError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
        with path.open("rb") as file:
            label, data = _read_checked(file, path)
        if checksum not in (None, label["checksum"]):
            raise _damaged(path, "another file has taken its place")
        if label["format"] > FORMAT_VERSION:
            raise FormatError(
                f"{path} has the newer format {label['format']}, and this release of Canter reads up to format "
                f"{FORMAT_VERSION}. Upgrade Canter."
            )
        if label["kind"] != kind:
            raise FormatError(f"{path} is a {label['kind']!r:.40} file, not a {kind!r} file. Name the {kind} file.")
        return _with_arrays(label["tree"], label["arrays"], safetensors.numpy.load(data))
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error
    except _MALFORMED as error:
        raise _damaged(path, "its header makes no sense") from error


def _read_checked(file: BinaryIO, path: Path) -> tuple[dict[str, Any], bytes]:
    """The label and the bytes of an intact file. The header is checked first, so a large foreign file is never read."""
    size = os.fstat(file.fileno()).st_size
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > min(size - 8, _MAX_HEADER_BYTES):
        raise _damaged(path, "it has no whole safetensors header")
    header = json.loads(file.read(header_size))
    metadata = header.pop("__metadata__", {})
    if "canter" not in metadata:
        raise _damaged(path, "it lacks Canter's label")
    label = json.loads(metadata["canter"])
    declared = 8 + header_size + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if declared != size:
        raise _damaged(path, f"it has {size:,} bytes and declares {declared:,}")
    if 2 * size > available_memory():  # Once as bytes and once as arrays.
        raise FormatError(f"Loading {path} takes {format_bytes(2 * size)} of memory, more than is free. Free some.")

    file.seek(0)
    data = file.read()
    digest = hashlib.sha256()
    for part in _swap_first(data, label["checksum"], _BLANK_CHECKSUM):
        digest.update(part)
    if digest.hexdigest() != label["checksum"]:
        newer = f", and it claims the newer format {label['format']}" if label["format"] > FORMAT_VERSION else ""
        raise _damaged(path, f"its checksum does not match{newer}")
    return label, data


def _swap_first(data: bytes, old: str, new: str) -> list[memoryview]:
    """The parts of `data.replace(old, new, 1)`, without a copy."""
    start = data.index(old.encode())
    return [memoryview(data)[:start], memoryview(new.encode()), memoryview(data)[start + len(old) :]]


def _with_arrays(tree: Tree, places: dict[str, _Place], arrays: dict[str, np.ndarray]) -> Tree:
    root = [tree]
    for name, place in places.items():
        *parents, last = 0, *place
        node: Tree = root
        for key in parents:
            node = node[key]
        if node[last] is not None:
            raise ValueError(f"There is no room for the array {name!r}.")
        node[last] = arrays[name]
    return root[0]


def _damaged(path: Path, symptom: str) -> DamagedFileError:
    return DamagedFileError(f"{path} is damaged or is not Canter's: {symptom}.")
