"""Python values in the forms that JSON and TOML can hold, tagged so that each comes back as the type that it was."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import FormatError

STORABLE = "numbers, text, None, paths, NumPy arrays, and plain lists, tuples and dicts"
_SCALARS = (bool, int, float, str)


def tag(value: Any) -> Any:
    """Arrays stay as they are. Raises TypeError, with the name of a type that would not come back."""
    if type(value) in _SCALARS:
        return value
    if value is None:
        return {"$none": True}
    if type(value) is list:
        return [tag(item) for item in value]
    if type(value) is tuple:
        return {"$tuple": [tag(item) for item in value]}
    if type(value) is dict:
        # Pairs also keep the order, which TOML changes by putting inner tables last.
        is_flat = all(type(key) is str and key[:1] != "$" and type(item) in _SCALARS for key, item in value.items())
        return dict(value) if is_flat else {"$dict": [[tag(key), tag(item)] for key, item in value.items()]}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value if isinstance(value, np.ndarray) else {"$scalar": [value.item(), value.dtype.name]}
    raise TypeError(type(value).__name__)


def tag_as_text(value: Any) -> str:
    """As JSON, with arrays written out."""
    return json.dumps(tag(value), default=lambda a: {"$array": [a.ravel().tolist(), a.dtype.name, a.shape]})


def untag(value: Any) -> Any:
    """The inverse of `tag`, and of `tag_as_text` once its JSON is parsed."""
    try:
        return _untag(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"The stored value {value!r:.80} is damaged. Restore its file from a copy.") from error


def _untag(value: Any) -> Any:
    match value:
        case list():
            return [_untag(item) for item in value]
        case {"$none": _}:
            return None
        case {"$tuple": items}:
            return tuple(_untag(items))
        case {"$dict": pairs}:
            return dict(_untag(pairs))
        case {"$path": text}:
            return Path(text)
        case {"$scalar": [item, dtype]}:
            return _numbers(item, dtype)[()]
        case {"$array": [items, dtype, shape]}:
            return _numbers(items, dtype).reshape(shape)
        case dict():
            return {key: _untag(item) for key, item in value.items()}
    return value


def _numbers(items: Any, dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind not in "biuf":
        raise TypeError(dtype)
    return np.array(items, dtype)
