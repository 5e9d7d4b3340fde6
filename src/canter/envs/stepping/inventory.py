"""Lists and hashes all that an environment holds, so that two moments, or two runs, can be compared."""

import gc
import hashlib
import io
import itertools
import marshal
import random
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from types import FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from canter.core.inspection import is_routine
from canter.core.seeds import GlobalGenerators, is_global_generator
from canter.envs.contract import to_array
from canter.envs.stepping.references import SIMULATORS, class_members, is_library, package_of, referred_to
from canter.envs.wrappers import ONLY_WATCHING, VISITOR

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_MOST_LISTED, _MOST_ITEMS, _LONGEST_PATH = 256, 5_000, 200  # Beyond these, objects are hashed as a whole.
_MOST_MEMBERS = 10_000  # Of a longer list or dict of objects, this many are looked at.

# Nothing in these decides a step.
_IDLE_PACKAGES = {"os", "logging", "threading", "_thread", "weakref", "pygame", "matplotlib", "tqdm", "rich", "typing"}
_IDLE_PACKAGES |= {"h5py"}
_ONLY_WATCHING = ONLY_WATCHING | {"PassiveEnvChecker", "MujocoRenderer", "EnvSpec", "_Parallel", "_TurnBased"}
_ONLY_WATCHING |= {"SyncVectorEnv", "AsyncVectorEnv"}
_SIMULATORS = SIMULATORS | {"dm_control"}
# These lead to state in another process.
_LINKS = {"socket", "ssl", "subprocess", "multiprocessing", "zmq", "grpc", "http", "requests", "xmlrpc"}
# The objects of these are listed by their attributes, as the user's are.
_ENVIRONMENTS = {"canter", "gymnasium", "pettingzoo", "mpe2", "minigrid", "minatar"}
# These keep no state outside their objects.
_UNDERSTOOD = {"numpy", "pandas", "scipy", "sklearn", "torch", "PIL", "networkx", *_ENVIRONMENTS}
_UNDERSTOOD |= sys.stdlib_module_names - _LINKS - {"ctypes"}


class Item(NamedTuple):
    value: Any
    digest: str
    is_own: bool  # An object's attribute, and not what a class, a module or a closure holds.
    is_shared: bool  # What those hold, as a value in itself.


class Inventory:
    """All the values that an environment holds, each with a hash, by the path to it, such as `Market.feed.row`."""

    def __init__(self, layers: Iterable[Any], arrays: dict[int, tuple[Any, bytes]]) -> None:
        """`arrays` keeps the hashes of large ones, which several copies may share."""
        self.items: dict[str, Item] = {}
        self.owners: dict[str, Any] = {}  # The objects whose attributes the items are.
        self.unseen: str | None = None  # Something that may hold state, and cannot be looked into.
        self.is_all_python = True  # Nothing in it depends on a simulator's own state, as the handle of a body does.
        self._arrays = arrays
        layers = list(layers)
        self._hashes = {id(layer): (layer, bytes(place)) for place, layer in enumerate(layers)}
        with warnings.catch_warnings(action="ignore"):
            for place, layer in enumerate(layers):
                name = type(layer).__name__
                same = sum(type(each).__name__ == name for each in layers[place + 1 :])
                self._list(name + "'" * same, layer)

    def _list(self, path: str, owner: Any) -> None:
        if _only_watches(owner):
            return
        if not isinstance(owner, type | FunctionType):
            self.owners[path] = owner
        for name, value, is_own in self._members(owner):
            self._add(f"{path}.{name}" if is_own or isinstance(owner, type) else name, value, is_own, not is_own)

    def _add(self, path: str, value: Any, is_own: bool, is_shared: bool = False) -> None:
        while path in self.items and self.items[path].value is not value:
            path += "'"
        try:
            is_listed = self._list_inside(path, value)
            digest = self._hash((_name(value), list(self._objects_in(value))) if is_listed else value)
        except Exception:  # An object of any kind may be met, and none is worth the run.
            is_listed, digest, self.unseen = True, b"", path
        self.items[path] = Item(value, digest.hex(), is_own and not is_listed, is_shared and not is_listed)

    def _list_inside(self, path: str, value: Any) -> bool:
        """Lists what it holds under paths of their own, unless it is better hashed as a whole."""
        if id(value) in self._hashes or len(self.items) > _MOST_ITEMS or len(path) > _LONGEST_PATH:
            return False
        if not ((members := self._objects_in(value)) or self._has_members(value)):
            return False
        self._hashes[id(value)] = value, path.encode()
        for key, member in members.items():
            self._add(f"{path}[{key!r}]", member, is_own=False)
        if not members:
            self._list(value.__name__ if isinstance(value, type) else path, value)
        return True

    def _objects_in(self, value: Any) -> dict[Any, Any]:
        """A short list or dict of objects, such as a game's players, by position or key. Empty for anything else."""
        if type(value) not in (list, tuple, dict) or len(value) > _MOST_LISTED:
            return {}
        members = value if isinstance(value, dict) else dict(enumerate(value))
        return members if set(map(type, members)) <= _SCALARS and all(map(self._has_members, members.values())) else {}

    def _has_members(self, value: Any) -> bool:
        package = _origin(value)
        if isinstance(value, type | FunctionType | SimpleNamespace):
            return type(value) is SimpleNamespace or not is_library(package)
        kind: Any = type(value)
        is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not getattr(kind, "__slots__", ())
        is_open = package in _ENVIRONMENTS or not is_library(package)
        return is_plain and is_open and not isinstance(value, gymnasium.Space | GlobalGenerators)

    def _members(self, owner: Any) -> Iterator[tuple[str, Any, bool]]:
        """Each with whether it is an attribute of this very object."""
        if isinstance(owner, FunctionType):
            yield from ((name, value, False) for name, value in referred_to(owner) if not name.startswith("sys."))
        elif isinstance(owner, type):
            yield from ((name, value, False) for name, value in sorted(class_members(owner), key=lambda each: each[0]))
            yield from ((base.__name__, base, False) for base in owner.__bases__)
        else:
            yield from ((name, value, True) for name, value in sorted(vars(owner).items()) if name != VISITOR)
            yield type(owner).__name__, type(owner), False

    def _hash(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
            return _digest([marshal.dumps(value, 2)])
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, b""  # For a cycle.
            self._hashes[id(value)] = value, _digest(self._parts(value))
        return self._hashes[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes]:
        package = _origin(value)
        if package in _IDLE_PACKAGES or _only_watches(value):
            return []
        if package in _SIMULATORS or (is_library(package) and package not in _UNDERSTOOD):
            self.is_all_python = False
        if package in _SIMULATORS:  # A MuJoCo model is data, which a wrapper may keep changing.
            return [self._hash(value.__getstate__())] if type(value).__name__ == "MjModel" else []
        if (state := generator_state(value)) is not None:
            return [self._hash(state)]
        if isinstance(value, GlobalGenerators):
            return [self._hash(value.position())]
        if self._has_members(value):
            return [
                _name(value).encode(),
                *(name.encode() + self._hash(each) for name, each, _ in self._members(value)),
            ]
        if isinstance(value, ModuleType) or is_routine(value):
            owner = getattr(value, "__self__", None)
            return [_name(value).encode(), b"" if is_global_generator(owner) else self._hash(owner)]
        return self._contents(value)

    def _contents(self, value: Any) -> Iterable[bytes]:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return [self._hash_array(value)]
        if package_of(value) == "torch" and hasattr(value, "detach") and not value.is_sparse:
            return [self._hash_array(to_array(value))]
        if type(value) in (set, frozenset):
            return sorted(map(self._hash, value))
        if type(value) in (list, tuple, dict):
            members = [*value, *value.values()] if isinstance(value, dict) else value
            if set(map(type, members)) <= _SCALARS:
                return [marshal.dumps(list(members), 2)]
            return [self._hash(len(members)), *map(self._hash, members[:: -1 - len(members) // _MOST_MEMBERS])]
        if isinstance(value, itertools.count):  # Python 3.14 pickles none.
            return [repr(value).encode()]
        if isinstance(value, GeneratorType):
            return map(self._hash, _variables(value))
        if isinstance(value, io.IOBase) and (value.closed or not value.readable()):
            return []
        try:
            if isinstance(value, io.IOBase):
                return [self._hash(value.tell())]
            if package_of(value) not in _LINKS:
                # What pickle would write. Its fourth and fifth parts are iterators over members.
                recipe = value.__reduce_ex__(4)
                return [self._hash(list(part) if isinstance(part, Iterator) else part) for part in recipe[1:]]
        except Exception:
            pass
        self.unseen, self.is_all_python = f"a {type(value).__name__}", False
        return []

    def _hash_array(self, array: Any) -> bytes:
        if id(array) not in self._arrays:
            data = b"" if isinstance(array, np.memmap) else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            self._arrays[id(array)] = array, repr((array.shape, array.dtype, zlib.crc32(data))).encode()
        return self._arrays[id(array)][1]


def generator_state(value: Any) -> Any:
    """None unless it is a generator of NumPy's or of Python's."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else None


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"/".join(parts), digest_size=8).digest()


def _name(value: Any) -> str:
    return str(getattr(value if is_routine(value) else type(value), "__name__", ""))


def _origin(value: Any) -> str:
    """Its package; or that of a simulator whose class it extends."""
    return next((each for each in map(package_of, type(value).__mro__) if each in _SIMULATORS), package_of(value))


def _only_watches(value: Any) -> bool:
    return type(value).__name__ in _ONLY_WATCHING and is_library(package_of(value))


def _variables(generator: Any) -> list[Any]:
    """The iterator of a `for` loop has no name, so only the garbage collector knows it."""
    iterators = [each for each in gc.get_referents(generator) if isinstance(each, Iterator)]
    return [generator.gi_frame.f_lasti, dict(generator.gi_frame.f_locals), *iterators] if generator.gi_frame else []
