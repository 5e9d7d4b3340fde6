"""Fingerprints of the user's own code, so that a run is not continued with other equations.

A function has two hashes, `SOURCE/COMPILED`, and is the same if either is. That of its syntax tree outlasts an upgrade
of Python. That of its bytecode serves where there is no source, as after `exec`, or the file has been edited since.

A value that the run itself changes must not stop a resume, so it is marked as varying. That is whatever the code
plainly assigns or mutates, and whatever has in fact changed by the time of a checkpoint.

Where in doubt, it misses an edit rather than refuse an unchanged script. It does not look into Canter, the standard
library, installed packages, modules imported inside a function, or ordinary objects outside `env_kwargs`.
"""

import argparse
import ast
import bisect
import dataclasses
import dis
import enum
import functools
import hashlib
import itertools
import linecache
import os
import sys
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.core import inspection
from canter.core.code import seen_to_vary
from canter.core.errors import warn
from canter.core.inspection import cached, is_routine, is_users, nested_code
from canter.core.schedule import Schedule
from canter.core.settings import Settings, default_of

if TYPE_CHECKING:
    from canter.runs.config import Config

_PYTHON = "compiled by Python"  # Bytecode differs between minor versions. The first format lacks this entry.
_VARIES = "varies"
_OF_ENVS = ("env_kwargs", "wrappers", "eval_env", "eval_env_kwargs")
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_CONTAINERS = (tuple, list, set, frozenset, dict)
_MAX_ITEMS, _MAX_NUMBERS = 20_000, 2**22  # Of one constant, and of one array: each checkpoint hashes them again.
_ADDING = {"append", "extend", "add", "[]=", "[]+=", "del []"}
_MUTATING = _ADDING | {"insert", "update", "setdefault", "sort", "reverse", "fill"}
_MUTATING |= {"pop", "popitem", "remove", "discard", "clear"}


class CodeWatch:
    """Follows the user's code through a run, to tell what the run changes from what the user edits.

    Callbacks are not hashed: one that only watches or stops a run is no reason to refuse it.
    """

    def __init__(self, config: "Config", callbacks: Iterable[object]) -> None:
        values, self._callbacks = config.values(), list(callbacks)
        self._tables: dict[str, Mapping[str, object]] = {}
        makers = []
        for source in filter(None, (*config.tasks, config.eval_source)):
            makers.append(source.maker.entry_point if source.id else source.maker)
            if source.id:
                self._tables[source.id] = source.maker.kwargs | {"max_episode_steps": source.maker.max_episode_steps}
            elif source.is_tensor_instance:  # It never changes, so its attributes are as good as arguments.
                held = {
                    name: getattr(each, "state_dict", lambda own=each: own)()
                    for name, each in vars(source.maker).items()
                }
                self._tables[f"environment {len(makers)}"] = held
        code = {name: values[name] for name in config.split().code}
        self._tables |= {name: value for name, value in code.items() if isinstance(value, dict)}
        self._code = [
            config.agent_class,
            *makers,
            *code.values(),
            *filter(None, [config.own_source]),
            *config.own_transforms,
        ]
        self._learning = [config.agent_class, *(value for name, value in code.items() if name not in _OF_ENVS)]
        self.fingerprints = self._take()
        for earlier in seen_to_vary:
            shared = _compared(earlier, self.fingerprints) & earlier.keys() & self.fingerprints.keys()
            if shared and shared.isdisjoint(_differing(earlier, self.fingerprints)):
                self.fingerprints |= varying(earlier)

    def look(self) -> None:
        """Marks what has changed since the start."""
        if self.fingerprints:
            later = self._take()
            self.fingerprints |= dict.fromkeys(_differing(self.fingerprints, later), _VARIES) | varying(later)
            if varying(self.fingerprints) != varying(later):
                remember([self.fingerprints])

    def changing(self) -> dict[str, str]:
        """Hashes of the present values of what learning changes and also reads. Environments answer for their own."""
        if not (names := varying(self.fingerprints)):
            return {}
        walk = _DefinitionWalk(self._learning, {})
        read = {name for each in walk.mentions for name, use in each.loads if use not in (*_ADDING, "+=")}
        return {name: walk.hashes[name] for name in names if name in walk.hashes and name.rpartition(".")[2] in read}

    def _take(self) -> dict[str, str]:
        arguments = {f"{key} of {name}": each for name, table in self._tables.items() for key, each in table.items()}
        return fingerprint_code(*self._code, arguments=arguments, unhashed=self._callbacks)


def fingerprint_code(
    *objects: object, arguments: Mapping[str, object] | None = None, unhashed: Iterable[object] = ()
) -> dict[str, str]:
    """A hash, by name, of each of the user's functions, classes and constants that `objects` lead to.

    `arguments` are hashed by their contents. The code of `unhashed` is only searched for what it changes.
    """
    changers = _DefinitionWalk([*objects, *unhashed], arguments or {}).mentions
    hashes = _DefinitionWalk(objects, arguments or {}, changers).hashes
    return hashes and dict(sorted(hashes.items())) | {_PYTHON: "{}.{}".format(*sys.version_info)}


def code_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What was edited, as phrases such as "MDQN.target changed". It warns of what cannot be compared."""
    names = _differing(old, new)
    if names and old and _PYTHON not in old:
        warn("An earlier Canter hashed your code in another way, so an edit since its last run is not noticed.")
        return []
    is_other_python = old.get(_PYTHON) != new.get(_PYTHON)
    both = [name for name in names if name in old and name in new]
    if unknown := [name for name in both if is_other_python and "/" in (old[name][:1], new[name][:1])]:
        warn(
            f"Python was {old[_PYTHON]} and is now {new[_PYTHON]}, so an edit is not noticed in code that has no "
            f"source: {', '.join(unknown)}."
        )
    return [
        f"{name} {'changed' if name in both else 'is gone' if name in old else 'is new'}"
        for name in names
        if name not in unknown
    ]


def single_hashes(hashes: Mapping[str, str]) -> dict[str, str]:
    """One for each name, to test for equality. A function's is that of its source, if it has any."""
    return {name: str(value).lstrip("/").partition("/")[0] for name, value in hashes.items() if name != _PYTHON}


def varying(hashes: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in hashes.items() if value == _VARIES}


def remember(marked: Iterable[Mapping[str, str]]) -> None:
    seen_to_vary.extend(dict(each) for each in marked if each not in seen_to_vary)


def _compared(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    return {*old, *new} - {_PYTHON, *varying(old), *varying(new)}


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    def hashes_of(name: str, hashes: Mapping[str, str]) -> set[str]:
        return set(hashes.get(name, "").split("/")) - {""}

    return sorted(name for name in _compared(old, new) if hashes_of(name, old).isdisjoint(hashes_of(name, new)))


class _Mentions(NamedTuple):
    """The names in a function."""

    outside: set[tuple[str, ...]]  # The globals and enclosed variables that it reads, with their attributes.
    assigned: set[str]  # Such variables, and attributes of classes and modules.
    loads: set[tuple[str, str]]  # Such variables and any attributes, each with what is done with it.


@cached
def _mentions_in(code: CodeType) -> _Mentions:
    found = _Mentions(set(), set(), set())
    for steps in map(inspection.instructions, nested_code(code)):
        for index, step in enumerate(steps):
            action, _, place = step.opname.partition("_")
            is_outside = place == "GLOBAL" or (place.endswith("DEREF") and step.argval in code.co_freevars)
            if action == "LOAD" and (is_outside or place == "NAME"):
                found.outside.add(inspection.dotted_name(steps, index))
            if (action == "LOAD" and is_outside) or inspection.loads_attribute(step):
                found.loads.add((step.argval, inspection.use_of(steps, index)))
            is_update = place == "ATTR" and steps[index - 1].opname == "COPY"  # As in `Env.count += 1`.
            is_shared = is_outside or (place == "ATTR" and _may_load_class(steps[index - 1 - is_update]))
            if is_shared and (action == "STORE" or is_update):
                found.assigned.add(step.argval)
    return found


def _may_load_class(step: dis.Instruction) -> bool:
    """Or a module, as `Env`, `cls` and `type(self)` do."""
    name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
    return name != "self" if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "CALL") else name in ("cls", "__class__")


class _DefinitionWalk:
    """Hashes everything reachable. Definitions refer to each other by name, so an edit shows only where it is."""

    def __init__(
        self, objects: Iterable[object], arguments: Mapping[str, object], changers: Collection[_Mentions] = ()
    ) -> None:
        """What `changers` assign or mutate is marked as varying."""
        self.hashes: dict[str, str] = {}
        self.mentions: list[_Mentions] = []
        self._assigned = {name for each in changers for name in each.assigned}
        self._mutated = {name for each in changers for name, use in each.loads if use in _MUTATING}
        self._names: dict[int, str] = {}
        self._variables: dict[tuple[str, str], str] = {}
        self._pending: deque[FunctionType | type] = deque()
        for root in _flatten(objects):
            self._describe(root)
            if isinstance(root, functools.partial):  # Its arguments are written nowhere else.
                self._variable(f"partial({self._describe(root.func)})", self._hash_data((root.args, root.keywords)))
        for name in sorted(arguments):
            self._variable(name, self._hash_data(arguments[name], opens_objects=True))
        while self._pending:
            item = self._pending.popleft()
            hashed = _digest(self._class_parts(item)) if isinstance(item, type) else self._hash_function(item)
            self.hashes[self._names[id(item)]] = hashed

    def _add(self, name: str, hashed: str = "") -> str:
        """Gives the name, with a number if it was taken."""
        names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        free = next(each for each in names if each not in self.hashes)
        self.hashes[free] = hashed
        return free

    def _variable(self, name: str, hashed: str) -> str:
        if (name, hashed) not in self._variables:
            self._variables[name, hashed] = self._add(name, hashed)
        return self._variables[name, hashed]

    def _describe(self, value: Any) -> str:
        """Text that stands for a value in every process. The user's definitions in it are queued."""
        if isinstance(value, enum.Enum):
            return f"{self._describe(type(value))}({self._describe(value.value)})"
        if isinstance(value, np.generic):
            return repr(value.item())
        if type(value) in _SCALARS or isinstance(value, str | Path):
            return _literal(value)
        if isinstance(value, ModuleType):
            return "a module" if _is_own_module(value) else value.__name__
        if isinstance(value, type | FunctionType) and _is_own(value):
            if id(value) not in self._names:
                self._names[id(value)] = self._add(value.__qualname__.replace(".<locals>", ""))
                self._pending.append(value)
            return self._names[id(value)]
        if isinstance(value, frozenset):
            return str(sorted(map(self._describe, value)))
        if (contents := _immutable_contents(value)) is not None:
            return f"{self._describe(type(value))}{[self._describe(item) for item in contents]}"
        if is_routine(value):
            return str(getattr(value, "__name__", ""))  # Without its module, which libraries move between releases.
        return f"a {self._describe(type(value))}"

    def _hash_function(self, function: FunctionType) -> str:
        code, scope = function.__code__, inspection.scope_of(function)
        self.mentions.append(mentions := _mentions_in(code))
        context = [self._describe((function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())))]
        context += [self._follow(path, scope) for path in sorted(mentions.outside)]
        return "/".join(each and _digest([each, *filter(None, context)]) for each in _hash_code(code, code.co_filename))

    def _follow(self, path: tuple[str, ...], scope: Mapping[str, Any], owner: str = "") -> str:
        """Describes what a dotted name stands for, looking inside the user's own modules and records."""
        name, attributes = path[0], path[1:]
        if name not in scope or name.startswith("__"):
            return ""
        value = scope[name]
        if name in self._assigned or (name in self._mutated and _is_data(value)):
            return self._variable(owner + name, _VARIES)
        if attributes and isinstance(value, ModuleType) and _is_own_module(value):
            return self._follow(attributes, vars(value))
        if attributes and attributes[0] in (fields := _fields(value) or {}):  # Only the field that is read.
            return self._follow(attributes, fields, f"{owner}{name}.")
        return self._variable(owner + name, self._hash_data(value)) if _is_data(value) else self._describe(value)

    def _hash_data(self, value: object, opens_objects: bool = False) -> str:
        """With all that it holds, outermost first, as far as `_MAX_ITEMS`."""
        items: list[Any] = [value]
        parts = []
        for item in items:
            inner: Any = item if isinstance(item, _CONTAINERS) else _fields(item)
            if inner is None and opens_objects and _is_own(type(item)) and not isinstance(item, enum.Enum):
                inner = getattr(item, "__dict__", None)
            if inner is None:
                parts.append(_describe_array(item) if _is_array(item) else self._describe(item))
                continue
            parts.append(f"{self._describe(type(item))} of {len(inner)}")
            if isinstance(inner, dict):
                inner = itertools.chain.from_iterable(sorted(inner.items(), key=lambda pair: self._describe(pair[0])))
            elif isinstance(inner, set | frozenset):
                inner = sorted(inner, key=self._describe)
            items.extend(itertools.islice(inner, _MAX_ITEMS - len(items)))
        return _digest(parts)

    def _class_parts(self, cls: type) -> Iterator[str]:
        """The defaults that the user's Settings inherit from Canter's are left out: they change with releases."""
        yield self._describe(cls.__bases__)
        attributes = {name: value for name, value in vars(cls).items() if not _is_bookkeeping(name, value)}
        for field in vars(cls).get("__dataclass_fields__", {}).values():
            owner, default = default_of(cls, field.name) if issubclass(cls, Settings) else (cls, field.default)
            if _is_own(owner):
                default = field.default_factory if field.default is dataclasses.MISSING else default
                attributes[field.name] = str(default) if isinstance(default, Schedule) else default
        for name, value in sorted(attributes.items()):
            if name in self._assigned or _is_data(value):  # Under a name of its own, which may be marked as varying.
                self._follow((name,), attributes, f"{self._names[id(cls)]}.")
            else:
                yield f"{name} = {self._describe(value)}"


def _flatten(objects: Iterable[object]) -> Iterator[object]:
    """The objects, those in their lists and dicts, and the environments that they wrap."""
    for item in objects:
        if isinstance(item, list | tuple | dict):
            yield from _flatten(item.values() if isinstance(item, dict) else item)
            continue
        yield item
        if hasattr(type(item), "unwrapped") and "env" in vars(item):
            yield from _flatten([vars(item)["env"]])


def _immutable_contents(value: Any) -> Iterable[Any] | None:
    """What an immutable container holds, or what a wrapper of a function wraps."""
    if isinstance(value, tuple):
        return value
    if wrapped := inspection.wrapped_by(value):
        return [tuple(sorted(each.items())) if type(each) is dict else each for each in wrapped]
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        return (_fields(value) or {}).values()
    return [value.__wrapped__] if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) else None


def _fields(value: Any) -> dict[str, Any] | None:
    """What a dataclass or a namespace holds."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace | argparse.Namespace) else None


def _is_data(value: object) -> bool:
    is_plain = type(value) in _SCALARS or isinstance(value, (*_CONTAINERS, np.generic, Path))
    return is_plain or _is_array(value) or _fields(value) is not None


def _is_array(value: object) -> bool:
    """NumPy's arrays, pandas' tables, and tensors, without importing PyTorch."""
    return isinstance(value, np.ndarray) or any(hasattr(type(value), name) for name in ("to_numpy", "data_ptr"))


def _describe_array(value: Any) -> str:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(type(value), "data_ptr") else value)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # A sparse tensor, say.
        return "an array"
    if array.dtype.hasobject:  # Its bytes are addresses.
        sample = array.flat[:: array.size // _MAX_ITEMS + 1]
        return f"{array.shape} {[item for item in sample if isinstance(item, str | int | float)]}"
    sample = array.flat[:: array.size // _MAX_NUMBERS + 1]
    return f"{array.dtype} {array.shape} {hashlib.sha256(sample.tobytes()).hexdigest()}"


def _is_bookkeeping(name: str, value: object) -> bool:
    """Whether Python gave a class this attribute, as it does for a dataclass or an enum, or Gymnasium adds to it."""
    if not (name == "metadata" or name.startswith("__") or name[0] == name[-1] == "_"):
        return False
    return name.startswith("__annotate") or not any(
        is_users(function)
        and not function.__code__.co_qualname.startswith("__create_fn__")
        and "_tuple_new" not in function.__code__.co_names  # A named tuple's constructor.
        for function in inspection.functions_in(value)
    )


def _is_own(definition: type | FunctionType) -> bool:
    """Also a class in a file that has the name of a standard module, such as `turtle.py`."""
    module = sys.modules.get(definition.__module__) if isinstance(definition, type) else None
    return is_users(definition) or (module is not None and is_users(module))


def _is_own_module(module: ModuleType) -> bool:
    """Also a package without an `__init__.py`, and a module that was made by hand."""
    if vars(module).get("__file__") or module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return is_users(module)
    return all(map(inspection.is_users_file, vars(module).get("__path__", ())))


@cached
def _hash_code(code: CodeType, file: str) -> tuple[str, str]:
    """Of its source and of its bytecode. The first is empty unless the file or cell still compiles to this code."""
    compiled = _digest(_spell(code))
    linecache.checkcache(file)
    for twin, nodes in _functions_of("".join(linecache.getlines(file))).get(code.co_qualname, ()):
        if nodes and _digest(_spell(twin)) == compiled:
            return _digest(_spell(nodes)), compiled
    return "", compiled


@functools.lru_cache(8)
def _functions_of(source: str) -> dict[str, list[tuple[CodeType, list[ast.AST]]]]:
    """By qualified name: each one's code, and its syntax tree. Lambdas that start on one line share their trees."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The user has had them already.
            module = compile(tree := ast.parse(source), "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            nodes.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    found: dict[str, list[tuple[CodeType, list[ast.AST]]]] = {}
    for code in nested_code(module):
        found.setdefault(code.co_qualname, []).append((code, nodes.get((code.co_name, code.co_firstlineno), [])))
    return found


def _spell(root: CodeType | list[ast.AST]) -> Iterator[str]:
    """Bytecode or syntax trees as words, outermost first.

    Docstrings and annotations are left out, and so are empty fields, of which each version of Python has new ones.
    """
    items: list[Any] = [root]
    for item in items:
        if isinstance(item, CodeType):
            items += [item.co_varnames[: item.co_argcount + item.co_kwonlyargcount], _operations(item)]
        elif isinstance(item, ast.AST):
            fields = [pair for pair in ast.iter_fields(item) if pair[0] not in ("annotation", "returns")]
            items += [type(item).__name__, sorted(pair for pair in fields if pair[1] not in (None, []))]
        elif isinstance(item, list | tuple | frozenset):
            kept = [each for each in item if not (type(each) is ast.Expr and type(each.value) is ast.Constant)]
            items += sorted(kept, key=repr) if isinstance(item, frozenset) else kept
            yield f"{len(kept)} in a {type(item).__name__}"
            continue
        yield type(item).__name__ if isinstance(item, CodeType | ast.AST) else _literal(item)


def _operations(code: CodeType) -> list[tuple[str, Any]]:
    """Free of what varies with layout, and with whether an import was compiled together with its use."""
    steps: list[dis.Instruction] = []
    for step in inspection.instructions(code):
        if step.opname == "STORE_NAME" and step.argval in ("__doc__", "__qualname__", "__firstlineno__"):
            steps.pop()
        elif step.opname not in ("NOP", "RESUME", "NOT_TAKEN"):
            steps.append(step)
    position = functools.partial(bisect.bisect_left, [step.offset for step in steps])
    listed = []
    for step in steps:
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        name = "LOAD_ATTR" if inspection.loads_attribute(step) else step.opname
        listed.append((name, position(argument) if step.opcode in dis.hasjrel else argument))
    handlers = vars(dis.Bytecode(code))["exception_entries"]
    return listed + [("TRY", tuple(map(position, (each.start, each.end, each.target)))) for each in handlers]


def _literal(value: Any) -> str:
    """Absolute paths tend to be made from `__file__`, and change when a project moves."""
    if isinstance(value, str | Path):
        return "a path" if os.path.isabs(value) and len(str(value)) > 1 else repr(str(value))
    return hex(value) if type(value) is int else repr(value)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]
