"""Frozen dataclasses that are the one source of keywords, flags, TOML keys and their help.

`coerce` turns what a user gave, as Python, TOML or the text of a flag, into the type that a setting declares.

A library that builds a parser from annotations would need a second set of those rules.
"""

import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, cast, dataclass_transform

from canter.core.code import load_object
from canter.core.errors import CanterError, SettingError, suggestion
from canter.core.schedule import Schedule, parse_real, parse_whole

Code = Callable[..., Any]
"""The type of a setting that holds the user's code: the object itself, `file.py:name` or `module:name`."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Within:
    """The range of a setting, given through `Annotated`. It still holds where a subclass overrides the setting."""

    low: float
    high: float = math.inf
    open_low: bool = False

    def __contains__(self, number: float) -> bool:
        return (number > self.low if self.open_low else number >= self.low) and number <= self.high

    def __str__(self) -> str:
        lower = f"{'above' if self.open_low else 'at least'} {self.low:,}"
        return lower if self.high == math.inf else f"{lower} and at most {self.high:,}"


Share = Annotated[float, Within(0, 1)]
Positive = Annotated[float, Within(0, open_low=True)]
NonNegative = Annotated[float, Within(0)]
Count = Annotated[int, Within(1)]
CountOrZero = Annotated[int, Within(0)]


class BadValueError(SettingError):
    """Keeps the setting's name, so that a caller can say where the value came from."""

    setting = ""


@dataclass(frozen=True)
class Setting:
    """One field, as help and error messages see it."""

    name: str
    kind: Any
    default: Any
    limits: tuple[Within, ...]
    owner: type = object  # The class that gave it this default.

    @property
    def takes_code(self) -> bool:
        """Whether text given to it would be imported."""
        return any((typing.get_origin(kind) or kind) is Callable for kind in _parts_of(self.kind))

    def accepts(self, given: Any) -> bool:
        try:
            self.read(given)
        except BadValueError:
            return False
        return True

    def read(self, given: Any) -> Any:
        return given if given is self.default and self._is_default_ready else self._convert(given)

    @functools.cached_property
    def _is_default_ready(self) -> bool:
        """Most settings keep their defaults, which are then checked only once."""
        return isinstance(self.default, int | float | None) and self._convert(self.default) is self.default

    def _convert(self, given: Any) -> Any:
        try:
            value = coerce(given, self.kind)
            for limit in self.limits:
                if not all(number in limit for number in _numbers_in(value)):
                    raise ValueError(str(limit))
        except CanterError:
            raise
        except ValueError as expected:
            error = BadValueError(f"{self.name}={given!r} is not valid: it must be {expected}.")
            error.setting = self.name
            raise error from None
        return value


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Each subclass is a frozen dataclass whose values are converted to, and checked against, their annotations."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        annotated = inspect.get_annotations(cls)
        for name, value in vars(cls).items():
            is_data = not (name.startswith("_") or hasattr(value, "__get__") or isinstance(value, type))
            if name not in annotated and (is_data or name in getattr(cls, "__dataclass_fields__", ())):
                raise SettingError(
                    f"{cls.__qualname__}.{name} has no annotation, so it would be ignored. "
                    f"Write it as `{name}: {_annotation_for(cls, name, value)} = {value!r}`."
                )
        dataclass(frozen=True, kw_only=True, init=False)(cls)
        # An author may add `@dataclass(frozen=True)` too. That would fail on a class that has these two methods,
        # and would replace an inherited `__init__` with one that checks nothing.
        del cls.__setattr__, cls.__delattr__
        cls.__init__ = cls.__init__  # type: ignore[method-assign]

    def __init__(self, **values: Any) -> None:
        known = settings_of(type(self))
        for name in values:
            if name not in known:
                raise SettingError(f"There is no setting {name!r}.{suggestion(name, known)}")
        for name, setting in known.items():
            value = values.get(name, setting.default)
            if value is dataclasses.MISSING:
                raise SettingError(f"The setting {name!r} has no default: give it a value.")
            vars(self)[name] = setting.read(value)
        self.__post_init__()

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"Settings are frozen, so {name!r} cannot be assigned.")

    def __post_init__(self) -> None:
        """The place for checks that involve several settings."""

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in settings_of(type(self))}


def settings_of(cls: type[Settings]) -> dict[str, Setting]:
    """Each setting by its name, with the limits that the class and all its parents put on it."""
    return _read_settings(cast(Any, cls))


@functools.cache
def _read_settings(cls: type[Settings]) -> dict[str, Setting]:
    hints = [typing.get_type_hints(owner, include_extras=True) for owner in cls.__mro__]
    settings = {}
    for field in dataclasses.fields(cls):
        owner, default = default_of(cls, field.name)
        limits = tuple(part for hint in hints for part in _parts_of(hint.get(field.name)) if isinstance(part, Within))
        settings[field.name] = Setting(field.name, hints[0][field.name], default, limits, owner)
    return settings


def default_of(cls: type, name: str) -> tuple[type, Any]:
    """The nearest class that gives one, and its value. `dataclass` would pass over a mixin and a second parent."""
    for owner in cls.__mro__:
        field = vars(owner).get("__dataclass_fields__", {}).get(name)
        is_declared = field is not None and name in inspect.get_annotations(owner)
        if is_declared and field.default_factory is not dataclasses.MISSING:
            return owner, field.default_factory()
        if name in vars(owner):
            return owner, field.default if is_declared else vars(owner)[name]
    return cls, dataclasses.MISSING


def meanings_of(cls: type[Settings]) -> dict[str, str]:
    """Each setting's meaning: the comment that ends its line, here or in a parent."""
    meanings = dict(each for owner in reversed(cls.__mro__) for each in _comments_in(owner))
    return {name: meanings.get(name, "") for name in settings_of(cls)}


@functools.cache  # Finding the source of a class parses its whole file.
def _comments_in(owner: type) -> list[tuple[str, str]]:
    try:
        source = inspect.getsource(owner)
    except (OSError, TypeError):  # A class typed at a prompt has no source.
        return []
    return re.findall(r"^[ \t]+(\w+): .*?  # (?:type: ignore\S*  # )?(?!type: ignore)(.*)$", source, re.MULTILINE)


def plain(value: Any) -> Any:
    """A setting's value as TOML and JSON can hold it, and as `Setting.read` takes it back."""
    if value is None:
        return "none"
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Schedule):
        return value.start if value.constant else str(value)
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def _parts_of(kind: Any) -> list[Any]:
    return [kind, *(part for argument in typing.get_args(kind) for part in _parts_of(argument))]


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, Schedule):
        return value.values
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in _numbers_in(item)]
    return [value] if isinstance(value, int | float) else []


def _annotation_for(cls: type, name: str, value: Any) -> str:
    inherited = typing.get_type_hints(cls.__mro__[1]).get(name, type(value))
    if inherited is Schedule:
        return "canter.Schedule"
    return inherited.__name__ if isinstance(inherited, type) else str(inherited).replace("typing.", "")


def coerce(value: Any, kind: Any) -> Any:
    """Raises ValueError with a phrase for what was expected, or a `CanterError` for code that cannot be loaded."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return coerce(value, arguments[0])
    if origin in (types.UnionType, typing.Union):
        return _one_of_types(value, arguments)
    if origin is Literal:
        return _one_of_values(value, arguments)
    if (origin or kind) in (tuple, list):
        return (origin or kind)(_items(value, arguments, origin))
    if (origin or kind) is dict:
        return _table(value, arguments[1] if arguments else Any)
    if (origin or kind) is Callable:
        return _code(value)
    if isinstance(kind, enum.EnumType):
        return value if isinstance(value, kind) else kind[_one_of_values(value, tuple(kind.__members__))]
    parse = _PARSERS.get(kind)
    return value if parse is None else parse(value)


def _one_of_types(value: Any, kinds: tuple[Any, ...]) -> Any:
    # TOML and the command line have no None, so there it is spelled as a word.
    if type(None) in kinds and (value is None or (isinstance(value, str) and value.lower() == "none")):
        return None
    if type(value) in kinds and not isinstance(value, str | float):
        return value
    errors = []
    for kind in kinds:
        try:
            if kind is not type(None):
                return coerce(value, kind)
            errors.append(ValueError("none"))
        except ValueError as error:
            errors.append(error)
    expected = ValueError("; or ".join(dict.fromkeys(map(str, errors))))
    raise next((error for error in errors if isinstance(error, CanterError)), expected)


def _one_of_values(value: Any, allowed: tuple[Any, ...]) -> Any:
    if isinstance(value, bool) and {"on", "off"} <= set(allowed):
        return "on" if value else "off"
    for candidate in allowed:
        if str(value).strip().lower() == str(candidate).lower():
            return candidate
    raise ValueError("one of " + ", ".join(map(repr, allowed)))


def _items(value: Any, kinds: tuple[Any, ...], container: type | None) -> list[Any]:
    if value is None or isinstance(value, str):
        value = [item.strip() for item in (value or "").strip().strip("[]()").split(",") if item.strip()]
    is_several = isinstance(value, Iterable) and not isinstance(value, type) and getattr(value, "ndim", None) != 0
    items = list(value) if is_several else [value]
    if container is not tuple or not kinds or kinds[-1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(items)
    if len(items) != len(kinds):
        raise ValueError(f"a list of {len(kinds)} values")
    try:
        return [coerce(item, kind) for item, kind in zip(items, kinds, strict=True)]
    except CanterError:
        raise
    except ValueError as error:
        raise ValueError(f"a list in which each item is {error}") from None


def _table(value: Any, kind: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError:
            value = None
    if not isinstance(value, Mapping):
        raise ValueError("""a table of names and values; as a flag, JSON such as '{"size": 8}'""")
    return {str(name): coerce(item, kind) for name, item in value.items()}


def _code(value: Any) -> Any:
    try:
        code = load_object(value) if isinstance(value, str) else value
    except CanterError:
        raise
    except ValueError as error:  # Raised by the user's code. Passed on, it would read as what was expected.
        raise SettingError(f"Loading {value} failed with {type(error).__name__}: {error}") from error
    if not callable(code):
        raise ValueError("a class or function, or its name as file.py:name")
    return code


def _truth(value: Any) -> bool:
    if str(value).strip().lower() not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[str(value).strip().lower()]


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return os.fspath(value)


_PARSERS: dict[Any, Callable[[Any], Any]] = {
    bool: _truth,
    int: parse_whole,
    float: parse_real,
    str: _text,
    Path: lambda value: Path(_text(value)),
    Schedule: Schedule,
}
