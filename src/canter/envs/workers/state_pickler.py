"""Pickles the whole state of an environment that is written in Python, for its twin in another process."""

import io
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from canter.core.inspection import is_routine
from canter.core.seeds import GlobalGenerators
from canter.envs.stepping.references import is_library, package_of
from canter.envs.workers.surroundings import (
    CONSTANTS,
    PURE_PACKAGES,
    NotSelfContainedError,
    Surroundings,
    is_plain_object,
)

_EXACT = {tuple, list, dict, deque, OrderedDict, defaultdict, bytearray, slice, random.Random, EnvSpec, WrapperSpec}
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.SeedSequence, np.random.RandomState)
_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")
_MOST_VALUES, _MOST_BYTES = 100_000, 2**25
_NO_STATE = -1


class StatePickler:
    """Packs and unpacks the attributes of one copy's `holders`: its layers and generators.

    Both processes have their own holders and surroundings, so a reference to one of those is pickled as its position.
    """

    def __init__(self, holders: Sequence[Any], surroundings: Surroundings) -> None:
        self._holders = holders
        self._staying = [*surroundings.objects, *holders]
        self._places = {id(each): place for place, each in enumerate(self._staying)}
        self.originals: Any = None  # `PersistentState`'s. They are pickled with the state, to keep their identity.

    def pack(self) -> bytes:
        """Raises NotSelfContainedError for whatever might not arrive exactly as it is."""
        file = io.BytesIO()
        # The worker's generators have no state for PyTorch, which such an environment does not use.
        unused = [each.of_torch for each in self._holders if isinstance(each, GlobalGenerators)]
        places = self._places | {id(each): _NO_STATE for each in unused if each is not None}
        try:
            _Packer(file, places, self._staying).dump(([vars(each) for each in self._holders], self.originals))
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise NotSelfContainedError(str(error)) from None
        return file.getvalue()

    def unpack(self, packed: bytes) -> None:
        """In place, since the stepper is bound to the holders."""
        tables, self.originals = _Unpacker(io.BytesIO(packed), self._staying).load()
        for holder, table in zip(self._holders, tables, strict=True):
            vars(holder).clear()
            vars(holder).update(table)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, places: dict[int, int], staying: list[Any]) -> None:
        super().__init__(file, protocol=4)  # From 5 on, an array would arrive as a view of a buffer.
        self._places, self._values, self._bytes = places, 0, 0
        self._arrays = {id(_owner(each)): each for each in staying if type(each) is np.ndarray}  # By their memory.

    def persistent_id(self, value: Any) -> int | None:
        """Pickle shows it every object."""
        self._values += 1
        if self._values > _MOST_VALUES or self._bytes > _MOST_BYTES:
            raise NotSelfContainedError("its state is too large")
        if (place := self._places.get(id(value))) is None and not self._arrives_exactly(value):
            raise NotSelfContainedError(f"it holds a {type(value).__name__}")
        return place

    def _arrives_exactly(self, value: Any) -> bool:
        kind = type(value)
        if kind in _EXACT or kind is MethodType or isinstance(value, (*CONSTANTS, *_GENERATORS)):
            return True
        if isinstance(value, tuple):
            return hasattr(kind, "_fields")
        if kind is np.ndarray:  # Views would come apart, and sums depend on the layout.
            self._bytes += value.nbytes
            is_alone = self._arrays.setdefault(id(_owner(value)), value) is value
            return is_alone and value.flags.forc and value.flags.writeable
        if kind in (set, frozenset):  # Their order depends on their history.
            return len(value) < 2
        if is_routine(value):
            is_bound = not isinstance(getattr(value, "__self__", None), type(np) | None)
            return not is_bound and package_of(value) in {*PURE_PACKAGES, "copyreg"}
        own = (each for each in kind.__mro__ if not is_library(package_of(each)))
        return is_plain_object(value) and not any(name in vars(each) for each in own for name in _OWN_PICKLING)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, staying: list[Any]) -> None:
        super().__init__(file)
        self._staying = staying

    def persistent_load(self, place: int) -> Any:
        return None if place == _NO_STATE else self._staying[place]


def _owner(array: Any) -> Any:
    return array if array.base is None else array.base
