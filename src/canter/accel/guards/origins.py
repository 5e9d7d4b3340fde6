"""Whose code something is, and so whether it has to be watched, and the names that each of its lines uses."""

import dis
import functools
import random
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from canter.core.inspection import is_users_file
from canter.core.random import Random

_EDITS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "clear", "remove"),
}
_LIBRARIES = {"torch", "numpy", "canter"}
_PURE_STANDARD = {
    *("abc", "argparse", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy"),
    *("dataclasses", "decimal", "enum", "fractions", "functools", "future__", "heapq", "inspect", "itertools"),
    *("json", "keyword", "math", "numbers", "operator", "re", "statistics", "string", "struct", "textwrap"),
    *("types", "typing", "unicodedata", "warnings", "weakref"),
}
_IMPURE_BUILTINS = {"breakpoint", "eval", "exec", "globals", "input", "print", "__import__"}
_GENERATORS = ("random.", "_random.", "numpy.random.", "torch.random.")
_FILES = ("numpy.lib.npyio.", "numpy.lib._npyio_impl.", "torch.serialization.", "torch.utils.tensorboard.")


class CodeOrigin(Enum):
    USER = auto()  # Any other package too. Each line is followed.
    LIBRARY = auto()  # Computes from what it is given.
    SYSTEM = auto()  # Reads or changes what no watch can see: files, the clock, other threads.


@functools.cache
def origin(module: object) -> CodeOrigin:
    """By a module's name. Some classes written in C have no `__module__`, or a descriptor in its place."""
    top = module.partition(".")[0] if isinstance(module, str) else "builtins"
    if f"{module}.".startswith((*_GENERATORS, *_FILES)):
        return CodeOrigin.SYSTEM
    if top in _LIBRARIES or top.lstrip("_") in _PURE_STANDARD or top.startswith("namedtuple_"):
        return CodeOrigin.LIBRARY
    return CodeOrigin.SYSTEM if top in sys.stdlib_module_names else CodeOrigin.USER


def module_of(value: Any) -> str | None:
    """The name of the module that defines it, or that it is."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__")  # A decorator's wrapper takes on another `__module__`.
    if isinstance(value, type | BuiltinFunctionType):
        return value.__module__
    if callable(value) and type(value).__name__ in ("cython_function_or_method", "_ArrayFunctionDispatcher"):
        return str(value.__module__)
    return type(value).__module__


def is_followed(frame: FrameType) -> bool:
    """Whether it runs the user's code, or that of a package other than Canter, PyTorch, NumPy and Python's own."""
    return origin(frame.f_globals.get("__name__", "__main__")) is CodeOrigin.USER


def is_installed(frame: FrameType) -> bool:
    return not is_users_file(frame.f_code.co_filename)


def is_generator(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, torch.Generator | Random) or f"{module_of(value)}.".startswith(_GENERATORS)


def makes_generator(namespace: Mapping[str, Any], name: str, attributes: Iterable[str]) -> bool:
    """Whether a global with these attributes is a constructor such as `np.random.default_rng`."""
    value = namespace.get(name)
    for attribute in attributes:
        value = vars(value).get(attribute) if type(value) is ModuleType else None
    return any(value is each for each in (random.Random, np.random.default_rng, np.random.RandomState))


def is_system(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType) and value.__module__ == "builtins":
        return value.__name__ in _IMPURE_BUILTINS
    return origin(module_of(value)) is CodeOrigin.SYSTEM


def where_raised(error: BaseException) -> str:
    """The innermost line in the traceback of the user's own code, or else of a package or optimiser that they chose."""
    lines = list(traceback.walk_tb(error.__traceback__))
    users = [each for each in lines if is_followed(each[0])]
    optimizers = [each for each in lines if each[0].f_globals.get("__name__", "").startswith("torch.optim.")]
    found = [each for each in users if not is_installed(each[0])] or users or optimizers
    return f"{found[-1][0].f_code.co_filename}:{found[-1][1]}" if found else ""


@dataclass
class Line:
    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # Of enclosing functions.
    globals: list[list[str]] = field(default_factory=list)  # Each with its attributes, as np.random.rand.
    uncalled: set[str] = field(default_factory=set)  # Those of the globals that it uses other than by calling them.
    imports: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # Those of the attributes that it sets or deletes.
    matches: bool = False  # Whether it has a class pattern, which reads attributes without naming them here.
    edits: bool = False  # Whether it looks as if it changes something.

    @property
    def names(self) -> set[str]:
        return self.attributes | self.variables | {chain[0] for chain in self.globals}


@functools.lru_cache(maxsize=1024)
def lines_of(code: CodeType, first_line: int) -> dict[int | None, Line]:
    """By number. `first_line` only keeps equal functions in different places apart in the cache."""
    lines: dict[int | None, Line] = defaultdict(Line)
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        line = lines[instruction.positions and instruction.positions.lineno]
        action, _, target = instruction.opname.partition("_")
        name, writes = instruction.argval, action in ("STORE", "DELETE")
        if target.endswith("DEREF") or instruction.opcode in dis.hasfree:  # Python 3.14 lists only some.
            line.variables.add(name)
        elif instruction.opname == "IMPORT_NAME":
            line.imports.add(name)
        elif target in ("GLOBAL", "NAME"):
            line.globals.append(chain := [name])
            is_called = instruction.opname == "LOAD_GLOBAL" and (instruction.arg or 0) & 1
            if not is_called:
                line.uncalled.add(name)
        elif instruction.opcode in dis.hasname:
            line.attributes.add(name)
            if writes:
                line.assigned.add(name)
            line.edits |= name in _EDITS
            chain.append(name)
        elif action != "EXTENDED":
            chain = []
        line.matches |= instruction.opname == "MATCH_CLASS"
        line.edits |= writes and not target.startswith("FAST")
    return lines


def line_of(label: str, lines: Mapping[str, str]) -> str:
    """Where a label such as `self.log[0]` is used, given a line for each name: that of its last name that has one."""
    return next((lines[name] for name in reversed(re.findall(r"\w+", label)) if name in lines), "")
