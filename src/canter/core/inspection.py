"""What all inspections of the user's code share: whose code something is, what wraps it, and the names in it."""

import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
REGISTRIES = ("_parameters", "_buffers", "_modules")  # Where an nn.Module keeps attributes of these kinds.
MISSING: Any = object()  # The value of a name that is not there.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}
"""What each of Python's own wrappers of a function holds."""

_MAKERS = ("builtins", "abc", "types")  # A class that no `class` statement in a file made claims one of these modules.
_HEAP_TYPE = 1 << 9


def cached(function: Function) -> Function:
    """For facts about classes and code, of which a notebook makes ever new ones."""
    return cast(Function, functools.lru_cache(2048)(function))


def package_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_library(definition: Any) -> bool:
    """Whether a class or function is Canter's or PyTorch's."""
    return package_of(definition) in ("canter", "torch")


def is_standard(definition: Any) -> bool:
    """Whether it is Python's, other than by being made with `type` or `exec`."""
    package = package_of(definition)
    if package in _MAKERS and isinstance(definition, type) and definition.__flags__ & _HEAP_TYPE:
        return vars(sys.modules[package]).get(definition.__name__) is definition
    return package in sys.stdlib_module_names


def is_users(definition: type | FunctionType | ModuleType) -> bool:
    """Whether it was written in the user's own files, and not installed."""
    if isinstance(definition, FunctionType):
        return is_users_file(definition.__code__.co_filename)
    if isinstance(definition, ModuleType):
        return definition.__name__ == "__main__" or is_users_file(vars(definition).get("__file__") or "<frozen>")
    module = sys.modules.get(definition.__module__)
    return not is_standard(definition) and (module is None or module.__name__ in _MAKERS or is_users(module))


@functools.cache
def is_users_file(file: str) -> bool:
    path = Path(file).resolve()
    homes = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
    is_installed = file.startswith("<frozen") or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not is_installed and not any(map(path.is_relative_to, homes))


def wrapped_by(value: Any) -> list[Any]:
    """Empty unless it is one of the `WRAPPERS`."""
    return [getattr(value, name) for kind, names in WRAPPERS.items() if isinstance(value, kind) for name in names]


def functions_in(member: Any) -> Iterator[FunctionType]:
    """Those behind a method, a property or a decorator, as a class holds it."""
    if isinstance(member, FunctionType):
        yield member
        yield from functions_in(vars(member).get("__wrapped__"))
    elif not isinstance(member, MethodType | functools.partial):
        for each in wrapped_by(member):
            yield from functions_in(each)


def scope_of(function: FunctionType) -> dict[str, Any]:
    """Its globals, and those of its enclosed variables that have a value."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            scope[name] = cell.cell_contents
    return scope


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code refers to, in its inner functions too."""
    return {name for each in nested_code(code) for name in each.co_names}


def is_function(value: Any) -> bool:
    """A function or a method, in Python or compiled. From Python 3.14 on, `inspect` counts a partial as one too."""
    return inspect.isroutine(value) and not isinstance(value, functools.partial)


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


def loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def dotted_name(steps: list[dis.Instruction], index: int) -> tuple[str, ...]:
    """The name that a step loads, with the attributes taken of it: `("np", "random", "rand")`."""
    return tuple(each.argval for each in (steps[index], *itertools.takewhile(loads_attribute, steps[index + 1 :])))


def use_of(steps: list[dis.Instruction], index: int) -> str:
    """What is done with a loaded value, or with an item of it.

    That is an attribute's name, an operator such as `+=`, `[]=`, `[]+=` for any update of an item, `del []`, or "".
    """
    above = 0  # On the stack.
    for step, following in itertools.pairwise(steps[index + 1 :]):
        if above == 0 and loads_attribute(step):
            return str(step.argval)
        if above == 1 and step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            return "[]=" if step.opname == "STORE_SUBSCR" else "del []"
        if above == 1 and step.opname == following.opname == "COPY":
            return "[]+="
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above < 0 or (above == 0 and step.opname != "BINARY_SUBSCR" and step.argrepr != "[]"):
            return step.argrepr if step.opname == "BINARY_OP" else ""
    return ""


def is_routine(value: Any) -> bool:
    """A class, a function or a method, in Python or compiled."""
    return isinstance(value, type | np.ufunc) or is_function(value)
