"""What is kept of an episode's last `info`, in a form that can be sent to another process or stored."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import cloudpickle

from canter.core.arrays import copy_of
from canter.core.errors import EnvError
from canter.core.serialization import tag, untag
from canter.envs.contract import as_flag, as_numbers


class EpisodeInfo(dict[Any, Any]):
    """An episode's last `info`: the numbers that are `logged`, and a copy of the `whole` if a callback reads it."""

    def __init__(self, logged: Mapping[str, float] | None = None, whole: Mapping[Any, Any] | None = None) -> None:
        self.logged = dict(logged or {})
        super().__init__(snapshot(whole) | self.logged if whole else self.logged)

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self) == len(self.logged):
            return EpisodeInfo, (self.logged,)
        return _unpickled, (self.logged, cloudpickle.dumps(_packable(cloudpickle.dumps, dict(self))))

    def state_dict(self) -> dict[str, Any]:
        """Pairs, since the order of the numbers decides the order of columns."""
        return {"info": list(self.logged.items()), "whole_info": tag(_packable(tag, dict(self)))}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(dict(state["info"]), untag(state.get("whole_info", {})))


def logged_numbers(info: Mapping[str, Any], log_info: tuple[str, ...]) -> dict[str, float]:
    """What an episode's last `info` has of `log_info` and `is_success`. A flag named `success` stands for that."""
    numbers = {}
    for key in (*log_info, "is_success"):
        if info.get(key) is not None:
            array = as_numbers(info[key], f"info[{key!r}]")
            if array.size != 1:
                raise EnvError(f"info[{key!r}] has shape {array.shape}, but only single numbers can be logged.")
            numbers[key] = float(array.item())
    if (flag := info.get("success")) is not None and "is_success" not in numbers:
        with suppress(EnvError):  # The word may mean something else.
            numbers["is_success"] = float(as_flag(flag, "success"))
    return numbers


def snapshot(value: Any) -> Any:
    """An environment may fill the same arrays again. What cannot be copied, such as an open file, is shared."""
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    try:
        return copy_of(value)
    except Exception:
        return value


def _packable(pack: Callable[[Any], object], value: Any) -> Any:
    """The value, with each part that `pack` refuses replaced by its `repr`."""
    try:
        pack(value)
    except Exception:
        if isinstance(value, dict):
            return {_packable(pack, key): _packable(pack, item) for key, item in value.items()}
        return [_packable(pack, item) for item in value] if isinstance(value, list) else repr(value)
    return value


def _unpickled(logged: dict[str, float], whole: bytes) -> EpisodeInfo:
    return EpisodeInfo(logged, pickle.loads(whole))
