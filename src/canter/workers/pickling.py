"""How code and exceptions travel between a run and its workers. Nothing here is ever stored."""

import contextlib
import dataclasses
import functools
import io
import marshal
import pickle
import sys
import traceback
import types
import typing
import warnings
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from canter.core.errors import CanterError
from canter.core.settings import Settings


def pack_registry() -> bytes:
    """Gymnasium's registry as it is now, since a fresh process lacks the ids that were registered at run time."""
    specs = {}
    for env_id, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # Most are not needed, and a worker says so if it lacks one that is.
            is_local = isinstance(spec.entry_point, str) and not _importable(spec.entry_point.partition(":")[0])
            if spec.namespace == "dm_control" and callable(spec.entry_point):
                # Loading one imports dm_control, which is slow and fixes its OpenGL backend before Canter can choose.
                spec = dataclasses.replace(spec, entry_point=functools.partial(_call_packed, dumps(spec.entry_point)))
            specs[env_id] = dumps(with_loaded_entry_point(spec) if is_local else spec)
    return pickle.dumps(specs)


def _call_packed(function: bytes, /, **kwargs: Any) -> Any:
    return pickle.loads(function)(**kwargs)


def adopt_registry(registry: bytes) -> None:
    # A package that is imported later registers its ids again. This process is Canter's own to configure.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for env_id, spec in pickle.loads(registry).items():
        with contextlib.suppress(Exception):
            gymnasium.registry[env_id] = pickle.loads(spec)


def pack(code: Any, with_registry: bool = True) -> bytes:
    """Pickles the user's code along with Gymnasium's registry, since that code may make any environment."""
    return pickle.dumps((dumps(code), pack_registry() if with_registry else pickle.dumps({})))


def unpack(parts: bytes) -> Any:
    packed, registry = pickle.loads(parts)
    code = pickle.loads(packed)
    adopt_registry(registry)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value whatever a fresh process could not import, and keeps what cloudpickle would lose of it."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the name of its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if obj is dataclasses.MISSING:  # Fields are compared with it by identity.
            return getattr, (dataclasses, "MISSING")
        if isinstance(obj, type | types.FunctionType):
            module = sys.modules.get(obj.__module__)
            if module is not None and hasattr(module, "__file__") and not _importable(module.__name__):
                cloudpickle.register_pickle_by_value(module)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            attributes = reduced[2][0]
            attributes["__qualname__"] = obj.__qualname__  # A run's fingerprints are kept under it.
            if issubclass(obj, Settings):  # Annotations that are text refer to a module, which does not travel.
                hints = typing.get_type_hints(obj, include_extras=True)
                attributes["__annotations__"] = {name: hints[name] for name in obj.__annotations__}
        return reduced


def dumps(obj: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(obj)
    return file.getvalue()


def _importable(module: str) -> bool:
    return module != "__main__" and _findable(module.partition(".")[0], tuple(sys.path))


@functools.lru_cache(maxsize=256)
def _findable(package: str, search_path: tuple[str, ...]) -> bool:
    """`search_path` is only the key of the cache."""
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class WorkerTraceback(Exception):
    """Shown as the cause of an exception that a worker raised, since a traceback cannot leave its process."""


def pack_error(error: BaseException) -> tuple[bytes, str]:
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        packed: bytes = cloudpickle.dumps(error)
        if isinstance(error, Exception) and str(pickle.loads(packed)) == str(error):
            return packed, text
    # Not every exception can be rebuilt, and an exit must not pass for the run's own.
    return pickle.dumps(RuntimeError("".join(traceback.format_exception_only(error)).strip())), text


def unpack_error(packed: bytes, text: str) -> Exception:
    error: Exception = pickle.loads(packed)
    if not isinstance(error, CanterError):
        error.__cause__ = WorkerTraceback(f"in a worker process:\n\n{text}")
    return error


def with_loaded_entry_point(spec: EnvSpec) -> EnvSpec:
    """The entry point then travels by value, so a worker need not be able to import it."""
    if not isinstance(spec.entry_point, str):
        return spec
    creator: Any = load_env_creator(spec.entry_point)
    return dataclasses.replace(spec, entry_point=creator)
