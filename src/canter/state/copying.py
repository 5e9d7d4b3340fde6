"""Deep copies of objects that `copy.deepcopy` refuses, or leaves tied to their originals."""

import copy
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from canter.core.inspection import is_users
from canter.state.kinds import is_global
from canter.state.outline import Outline
from canter.state.parts import attributes_of, blank, fill, set_attribute

Thing = TypeVar("Thing")


_copying = threading.RLock()


@contextmanager
def _replacing_functions() -> Iterator[None]:
    """From Python 3.14 on, `deepcopy` passes a function on without looking whether it has been given a copy of it."""
    atomic, by_type = vars(copy).get("_atomic_types", set()), vars(copy)["_deepcopy_dispatch"]
    with _copying:
        kinds = atomic & {FunctionType, BuiltinFunctionType}
        by_type.update(dict.fromkeys(kinds, lambda function, memo: function))
        atomic -= kinds
        try:
            yield
        finally:
            atomic |= kinds


@_replacing_functions()
def independent_copy(original: Thing, shallow: Collection[Any] = ()) -> Thing:
    """A deep copy that shares only files, locks and the like. Closures are copied too, as one may hold `self`.

    The copies of the containers in `shallow` share their items too.
    """
    outline = Outline({"self": original}, elsewhere={f"shallow {id(each)}": each for each in shallow})
    copies: dict[int, Any] = {id(each): copy.copy(each) for each in shallow}
    for value in outline.of_kind("outside", "opaque", "iterator").values():
        try:
            copies[id(value)] = value if is_global(value) else copy.deepcopy(value)
        except Exception:
            copies[id(value)] = value
    for place, count in outline.of_kind("count").items():  # Python 3.14 copies none.
        copies[id(count)] = itertools.count(*outline.entries[place]["from"])
    for tensor in outline.of_kind("tensor").values():
        if isinstance(tensor, Tensor) and not tensor.is_leaf:
            copies[id(tensor)] = tensor.detach().clone()
    cells: dict[int, tuple[CellType, CellType]] = {}
    for place, value in outline.of_kind("code").items():
        if isinstance(value, FunctionType) and value.__closure__ and is_users(value):
            held = zip(value.__code__.co_freevars, value.__closure__, strict=True)
            read = {id(cell): (cell, CellType()) for name, cell in held if f"{place}.{name}" in outline.entries}
            cells = read | cells
            copies[id(value)] = _with_closure(
                value, [cells.get(id(cell), (cell, cell))[1] for cell in value.__closure__]
            )
        elif not isinstance(value, FunctionType):
            copies[id(value)] = value  # Python's modules cannot be copied.
    awkward = [each for each in outline.of_kind("object").values() if _defeats_deepcopy(each)]
    copies |= {id(each): blank(type(each)) for each in awkward}
    for each in reversed(awkward):  # The innermost first.
        _copy_into(copies[id(each)], each, copies)
    for method in outline.of_kind("method").values():
        if inspect.isbuiltin(method):  # `deepcopy` would leave it bound to the original.
            copies[id(method)] = getattr(copy.deepcopy(method.__self__, copies), method.__name__)
    twin = copy.deepcopy(original, copies)
    for weight in outline.of_kind("tensor").values():
        if isinstance(weight, nn.Parameter) and id(weight) in copies:  # Its copy lacks its attributes.
            vars(copies[id(weight)]).update(copy.deepcopy(vars(weight), copies))
    for cell, new in cells.values():
        new.cell_contents = copy.deepcopy(cell.cell_contents, copies)
    return twin


def _defeats_deepcopy(value: Any) -> bool:
    """It would drop an optimiser's own attributes, part a dict from its attributes, or trip over `__getattr__`."""
    cls = type(value)
    if not is_users(cls) or hasattr(cls, "__deepcopy__") or issubclass(cls, nn.Module | list | tuple | set | deque):
        return False
    return issubclass(cls, Optimizer) or hasattr(cls, "__getattr__") or getattr(value, "__dict__", None) is value


def _copy_into(twin: Any, original: Any, copies: dict[int, Any]) -> None:
    if isinstance(original, dict) and getattr(original, "__dict__", None) is original:
        object.__setattr__(twin, "__dict__", twin)
    for name, value in attributes_of(original).items():
        set_attribute(twin, name, copy.deepcopy(value, copies))
    if isinstance(original, dict):
        fill(twin, copy.deepcopy(list(original.items()), copies))


def _with_closure(function: FunctionType, closure: list[CellType]) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(closure))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
