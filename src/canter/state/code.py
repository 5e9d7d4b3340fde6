"""What the user's code refers to, read from its bytecode: attributes, variables outside its objects, definitions."""

import copy
import dis
import inspect
import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from canter.core.inspection import (
    MISSING,
    cached,
    dotted_name,
    functions_in,
    instructions,
    is_library,
    is_standard,
    is_users,
    loads_attribute,
    names_in,
    nested_code,
    use_of,
)

_WRITING_METHODS = {"append", "appendleft", "extend", "insert", "clear", "add", "update"}
_PICKING = {"choice", "choices", "sample", "shuffle", "permutation"}


def name_of(definition: Any) -> str:
    """The same in every process. The user's module is left out, since it depends on how the program was started."""
    if isinstance(definition, ModuleType):
        return "a module" if is_users(definition) else definition.__name__
    if isinstance(definition, Enum):
        return f"{name_of(type(definition))}.{definition.name}"
    if isinstance(definition, FunctionType) and is_users(definition):
        return name_of_code(definition.__code__)
    if isinstance(definition, type):
        return _name_of_class(definition)
    return f"{getattr(definition, '__module__', None)}:{getattr(definition, '__name__', '')}"


@cached
def _name_of_class(cls: type) -> str:
    return cls.__qualname__.rpartition("<locals>.")[2] if is_users(cls) else f"{cls.__module__}:{cls.__qualname__}"


def name_of_code(code: CodeType) -> str:
    """Lambdas are told apart by what they mention."""
    if code.co_name != "<lambda>":
        return code.co_qualname.rpartition("<locals>.")[2]
    # From Python 3.14 on, `co_consts` lacks small integers, and has whole slices.
    loaded = (step.argval for step in instructions(code) if step.opcode in dis.hasconst or "SMALL_INT" in step.opname)
    parts = (
        part for each in loaded for part in ((each.start, each.stop, each.step) if type(each) is slice else [each])
    )
    numbers = dict.fromkeys(str(each) for each in parts if isinstance(each, int | float))
    return f"<lambda of {', '.join((*code.co_names, *code.co_freevars, *numbers))}>"


@dataclass
class Uses:
    """The names in some code. To append to a list, or to fill in a dict, is not to read it.

    Nor is it to read back an attribute of `self` that the same call has set.
    """

    read_on_self: set[str] = field(default_factory=set)
    read_on_others: set[str] = field(default_factory=set)
    consulted: set[str] = field(default_factory=set)  # Read for more than to update them.
    on_self: set[str] = field(default_factory=set)  # Read or written.
    prefixes: set[str] = field(default_factory=set)  # Text from which `getattr` may make a name.
    assigned: set[str] = field(default_factory=set)  # Attributes, and text that may name one.
    set_on_others: set[str] = field(default_factory=set)
    variables: dict[tuple[str, ...], bool] = field(default_factory=dict)  # With their attributes; whether read.


@cached
def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    for inner in nested_code(code):
        steps = instructions(inner)
        texts = {each for each in inner.co_consts if isinstance(each, str) and each.isidentifier()}
        uses.assigned |= texts
        if not {"getattr", "hasattr", "vars", "__dict__"}.isdisjoint(inner.co_names):
            uses.prefixes |= texts
        set_until: dict[str, float] = {}  # Code up to this offset is reached only by way of setting the attribute.
        for index, step in enumerate(steps):
            if loads_attribute(step) or step.opname == "STORE_ATTR":
                is_update = steps[index - 1].opname == "COPY"  # As in `self.count += 1`.
                owner = steps[index - 1 - is_update].argval
                is_self = (owner[-1] if isinstance(owner, tuple) and owner else owner) == "self"
                if is_self:
                    uses.on_self.add(step.argval)
                if step.opname == "STORE_ATTR":
                    uses.assigned.add(step.argval)
                    if is_self:
                        set_until[step.argval] = _next_way_in(steps, index)
                    else:
                        uses.set_on_others.add(step.argval)
                elif not (_only_writes(steps, index) or (is_self and step.offset < set_until.get(step.argval, 0))):
                    (uses.read_on_self if is_self else uses.read_on_others).add(step.argval)
                    if not is_update:
                        uses.consulted.add(step.argval)
            elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in code.co_freevars):
                names = dotted_name(steps, index)
                uses.variables[names] = uses.variables.get(names, False) or not _only_writes(steps, index)
    return uses


def _next_way_in(steps: list[dis.Instruction], index: int) -> float:
    """The first offset after a step to which earlier code may jump, or at which an exception is handled."""
    targets = [each.argval for each in steps[:index] if each.opcode in dis.hasjrel]
    handlers = [each.offset for each in steps if each.opname == "PUSH_EXC_INFO"]
    return min((each for each in (*targets, *handlers) if each > steps[index].offset), default=math.inf)


def _only_writes(steps: list[dis.Instruction], index: int) -> bool:
    return use_of(steps, index) in (*_WRITING_METHODS, "[]=")


def only_observes(hook: FunctionType) -> bool:
    """Whether it gives nothing back and calls no in-place operation, like a hook that logs activations."""
    code = hook.__code__
    if any(name.endswith("_") and not name.endswith("__") for name in code.co_names):
        return False
    if code.co_name == "<lambda>":
        return not {*_WRITING_METHODS, "log", "log_histogram", "print"}.isdisjoint(code.co_names)
    steps = itertools.pairwise(dis.get_instructions(code))
    returned = [last if step.opname == "RETURN_VALUE" else step for last, step in steps if "RETURN" in step.opname]
    return all("CONST" in each.opname and each.argval is None for each in returned)


@cached
def names_set_by_libraries(cls: type) -> frozenset[str]:
    """The attributes that Canter's and PyTorch's own code gives an object of this class."""
    owners = [owner for owner in cls.__mro__ if is_library(owner) and owner is not nn.Module]
    functions = (each for owner in owners for member in vars(owner).values() for each in functions_in(member))
    return frozenset({"training"}.union(*(uses_of(function.__code__).assigned for function in functions)))


@dataclass(frozen=True, eq=False)
class Variable:
    """A global, an enclosed variable, or an attribute of a class."""

    home: dict[str, Any] | CellType | type
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.home), self.name

    def get(self) -> Any:
        if isinstance(self.home, CellType):
            with suppress(ValueError):
                return self.home.cell_contents
            return MISSING
        return (self.home if isinstance(self.home, dict) else vars(self.home)).get(self.name, MISSING)

    def set(self, value: Any) -> None:
        """`MISSING` leaves it undefined."""
        if value is self.get():
            return
        name = "cell_contents" if isinstance(self.home, CellType) else self.name
        if isinstance(self.home, dict):
            set_item(self.home, name, value)
        elif value is MISSING:
            delattr(self.home, name)
        else:
            setattr(self.home, name, value)


def set_item(table: dict[str, Any], name: str, value: Any) -> None:
    """`MISSING` removes it."""
    if value is MISSING:
        table.pop(name, None)
    else:
        table[name] = value


def variables_of(function: FunctionType) -> Iterator[tuple[Variable, bool]]:
    """Those that it mentions, also within the user's modules, and whether it reads each."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for (name, *attributes), is_read in uses_of(function.__code__).variables.items():
        variable = Variable(cells.get(name, function.__globals__), name)
        while attributes and isinstance(module := variable.get(), ModuleType) and is_users(module):
            variable = Variable(vars(module), attributes.pop(0))
            is_read = not (attributes and attributes[0] in _WRITING_METHODS)
        yield variable, is_read


def _words_in(function: FunctionType) -> set[str]:
    """Those written in it, or in a list or among the keys of a dict that it names."""
    constants = [each for code in nested_code(function.__code__) for each in code.co_consts]
    named = [variable.get() for variable, _ in variables_of(function)]
    listed = (item for each in (*constants, *named) if isinstance(each, list | tuple | dict) for item in each)
    return {each for each in (*constants, *listed) if isinstance(each, str) and each.isidentifier()}


def _may_keep_state(function: FunctionType) -> bool:
    """In attributes, which it may give itself later, or in a default argument."""
    if vars(function).keys() - {"__wrapped__"}:
        return True
    uses = uses_of(function.__code__)
    sets_own = bool(uses.assigned) and any(names[0] == function.__name__ for names in uses.variables)
    return is_users(function) and (sets_own or _has_mutable_default(function))


def _has_mutable_default(function: Any) -> bool:
    defaults = function.__defaults__ if isinstance(function, FunctionType) else None
    return any(isinstance(each, list | dict | set | deque) for each in defaults or ())


class UsersCode:
    """The user's classes and functions that some objects lead to, and the variables that these read after building."""

    def __init__(self, objects: Collection[Any]) -> None:
        self.definitions: dict[str, Any] = {}  # By name. A function that another one makes is its code and globals.
        self.attributes_read: set[str] = set()
        self.attributes_consulted: set[str] = set()
        self.names: set[str] = set()  # All that it mentions.
        self.picks = False  # Whether a constructor picks among things at random.
        self.options: set[str] = set()  # The words that it may pick.
        self._variables: dict[tuple[int, str], Variable] = {}
        self._logs: dict[tuple[int, str], Variable] = {}  # Those that are only written to.
        self._scopes: dict[int, dict[str, Any]] = {}  # The globals of each module that has some of this code.
        self._seen: set[tuple[int, bool]] = set()
        self._classes: list[type] = []
        self._set_on_others: set[str] = set()
        self._held = {id(cell) for each in objects if isinstance(each, FunctionType) for cell in each.__closure__ or ()}
        for each in objects:
            self._visit(each, builds=False)
        for scope in self._scopes.values():  # A table of functions, or a callback, may bring any of these in.
            for each in list(scope.values()):
                if isinstance(each, type | FunctionType) and is_users(each):
                    self.definitions.setdefault(name_of(each), each)
        for cls, name in itertools.product(self._classes, sorted(self._set_on_others)):
            if name not in vars(cls) and not name.startswith("__"):  # The code may yet give the class this attribute.
                self._variables.setdefault((id(cls), name), Variable(cls, name))
        self.variables: dict[str, Variable] = {}
        for variable in self._variables.values():
            is_used = variable.name in self.attributes_read or _has_mutable_default(variable.get())
            if is_used or not isinstance(variable.home, type):
                name = f"{name_of(variable.home)}.{variable.name}" if isinstance(variable.home, type) else variable.name
                names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
                self.variables[next(each for each in names if each != "self" and each not in self.variables)] = variable

    @contextmanager
    def on_copies(self) -> Iterator[None]:
        """In the block, what the code assigns to its variables, or adds to their lists and dicts, is thrown away."""
        before = {each: each.get() for each in (self._variables | self._logs).values() if each.get() is not MISSING}
        try:
            for variable, value in before.items():
                variable.set(copy.copy(value) if isinstance(value, list | dict | set | deque) else value)
            yield
        finally:
            for variable, value in before.items():
                variable.set(value)

    def _visit(self, value: Any, builds: bool) -> None:
        """With `builds`, only a constructor leads here."""
        definition = value if isinstance(value, type | FunctionType) else type(value)
        if (id(definition), builds) in self._seen:
            return
        self._seen.add((id(definition), builds))
        if isinstance(definition, FunctionType):
            for function in filter(is_users, functions_in(definition)):
                self._visit_function(function, builds)
        elif not (is_standard(definition) or is_library(definition)):
            self.definitions.setdefault(name_of(definition), definition)
            if is_users(definition):
                self._visit_class(definition)

    def _visit_class(self, cls: type) -> None:
        for parent in cls.__bases__:
            self._visit(parent, builds=False)
        if issubclass(cls, Enum):
            self.definitions |= {name_of(member): member for member in cls}
            return
        self._classes.append(cls)
        for name, member in vars(cls).items():
            for function in functions_in(member):
                self._visit(function, builds=name == "__init__")
            is_data = not hasattr(type(member), "__get__") or is_users(type(member)) or _has_mutable_default(member)
            if is_data and not name.startswith(("__", "_abc_")):
                self._note(Variable(cls, name), builds=False)

    def _visit_function(self, function: FunctionType, builds: bool) -> None:
        if not any(id(cell) in self._held for cell in function.__closure__ or ()):
            self.definitions.setdefault(name_of(function), function)
        self._scopes[id(function.__globals__)] = function.__globals__
        for code in nested_code(function.__code__):
            self.definitions.setdefault(name_of_code(code), (code, function.__globals__))
        self.names |= (names := names_in(function.__code__))
        if not builds:
            uses = uses_of(function.__code__)
            self.attributes_read |= uses.read_on_self | uses.read_on_others | uses.prefixes
            self.attributes_consulted |= uses.consulted
            self._set_on_others |= uses.set_on_others
        elif names & _PICKING:
            self.picks = True
            self.options |= _words_in(function)
        for variable, is_read in variables_of(function):
            if is_read:
                self._note(variable, builds)
            else:
                self._logs[variable.key] = variable

    def _note(self, variable: Variable, builds: bool) -> None:
        value = variable.get()
        has_state = not isinstance(value, FunctionType) or _may_keep_state(value)
        is_fixed = isinstance(value, type | ModuleType) or inspect.isbuiltin(value)
        if has_state and not (builds or is_fixed or id(variable.home) in self._held):  # Those are the object's own.
            self._variables.setdefault(variable.key, variable)
        self._visit(value, builds)
