"""What an environment's code refers to, and whose code that is."""

import dis
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from canter.core.inspection import is_routine, scope_of

# These cannot be looked into. They draw nothing from Python, and a seeded reset and the same actions bring them back.
SIMULATORS = frozenset({"mujoco", "Box2D", "ale_py", "pymunk", "pybullet", "pybullet_utils"})


def package_of(value: Any) -> str:
    """The top-level package of a module, a class or a function, or else of the value's class."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    module = getattr(value, "__module__", None) if is_routine(value) else None
    return str(module or getattr(type(value), "__module__", "builtins")).partition(".")[0]


@functools.cache
def is_library(package: str) -> bool:
    """In a worker, `__main__` is Canter's own, but the classes that name it came from the user's script."""
    parts = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_installed = package != "__main__" and ("site-packages" in parts or "dist-packages" in parts)
    return is_installed or package == "canter" or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def dotted_names(code: CodeType) -> frozenset[tuple[str, ...]]:
    """The globals, imports and enclosing variables that it names, each with the attributes that it takes of them."""
    chains: list[list[str]] = []
    chain: list[str] = []
    aliases: dict[str, list[str]] = {}  # Local names for them.
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            chains.append(chain := [step.argval])
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            chains.append([step.argval])
            chain = []
        elif chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname == "STORE_FAST" and chain and step.argval not in aliases:
            aliases[step.argval], chain = chains.pop(), []
        elif step.opname == "IMPORT_NAME":
            chains.append(["import", step.argval])
        elif step.opname != "EXTENDED_ARG":
            chain = []
            if "LOAD_FAST" in step.opname:  # From Python 3.13, one instruction may load two.
                for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                    chain = list(aliases.get(name, ()))
                    chains += [chain] if chain else []
    inner = (dotted_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(map(tuple, chains)).union(*inner)


def referred_to(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The values that it names outside itself. Of a module that is the attribute it takes, as in `np.random.rand`."""
    scope = scope_of(function)
    for first, *attributes in sorted(dotted_names(function.__code__)):
        if first == "import":
            yield f"import {attributes[0]}", sys.modules.get(attributes[0]) or ModuleType(attributes[0])
        elif first in scope and first != "__class__":
            name, value = first, scope[first]
            while isinstance(value, ModuleType) and attributes and hasattr(value, attributes[0]):
                name, value = f"{name}.{attributes[0]}", getattr(value, attributes.pop(0))
            if not (type(value) is list and attributes[:1] == ["append"]):  # A log that it only writes to.
                yield name, value
    for place, default in enumerate((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())):
        yield f"default {place} of {function.__name__}", default


def class_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Its attributes, without the wrapping of a static method or a property, and without Python's bookkeeping."""
    for name, value in vars(kind).items():
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, value
