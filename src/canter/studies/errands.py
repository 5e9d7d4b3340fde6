"""How a call and its outcome travel between a pool and its workers. Nothing here is ever stored."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

from threadpoolctl import threadpool_limits

from canter.core import code
from canter.core.errors import RunError, SettingError
from canter.envs.source import EnvSource
from canter.envs.stepping import parcel


@dataclass(frozen=True)
class Reply:
    value: bytes = b""
    error: tuple[bytes, str] | None = None

    def open(self) -> Any:
        if self.error is not None:
            raise parcel.unpack_error(*self.error)
        return pickle.loads(self.value)


def pack_registry() -> bytes:
    """Gymnasium's registry as it is now, since a fresh process lacks the ids that were registered at run time."""
    return parcel.pack_source(cast(EnvSource, None))


@dataclass(frozen=True)
class Errand:
    """A call, with the user's code by value wherever a fresh process could not import it."""

    call: bytes
    registry: bytes
    typed_paths: dict[str, str]  # So that a run records `file.py:Name` as it would in the user's process.

    @classmethod
    def of(cls, call: Callable[[], Any], registry: bytes) -> Self:
        try:
            return cls(parcel._dumps(call), registry, dict(code._typed_paths))
        except Exception as error:
            raise SettingError(
                f"Something that the runs need cannot be sent to another process: {error}. "
                "Create such objects inside the class that uses them, or set jobs=1 and use no scheduler."
            ) from None

    def unpack(self) -> Callable[[], Any]:
        _adopt(self.registry)
        code._typed_paths.update(self.typed_paths)
        call: Callable[[], Any] = pickle.loads(self.call)
        return call

    def perform(self) -> Reply:
        try:
            return Reply(parcel._dumps(with_one_thread(self.unpack())))
        except Exception as error:
            return Reply(error=parcel.pack_error(error))
        except BaseException as error:
            return Reply(error=parcel.pack_error(RunError(f"It was stopped before its end, by {error!r}.")))


def with_one_thread(call: Callable[[], Any]) -> Any:
    """NumPy's sums depend on its thread count, which must therefore be the same in every kind of pool."""
    with threadpool_limits(1, user_api="blas"):
        return call()


@functools.lru_cache(maxsize=1)
def _adopt(registry: bytes) -> None:
    parcel.unpack_source(registry)
