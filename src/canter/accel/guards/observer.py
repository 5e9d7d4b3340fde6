"""Follows a method line by line as it is traced, to see what it reads and what it changes."""

import contextlib
import gc
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from canter.accel.dispatch import unobserved
from canter.accel.graph import NotCompilableError, SettingUpError
from canter.accel.guards.origins import CodeOrigin, is_followed, is_installed, line_of, lines_of, origin, where_raised
from canter.accel.guards.reach import Reach
from canter.accel.guards.symbols import Formulas, SymbolsAsTensors
from canter.accel.guards.watch import Watch
from canter.accel.restrictions import READS_A_VALUE

_CPU = torch.device("cpu")
_one_at_a_time = threading.RLock()  # Modules are spied on through their class, which all threads share.


class _Stop(BaseException):
    """Ends the traced code before it does what cannot be undone. No `except Exception` of the user's catches it."""


class Observer:
    """Run the method inside `observing`. Whatever it changes in Python is put back, and then refused."""

    def __init__(
        self,
        method: Callable[..., Any],
        module: Any,
        numbers: list[Any],
        varying: Collection[str],
        device: torch.device = _CPU,
        inputs: Sequence[Tensor] = (),
    ) -> None:
        """`numbers` are those among the arguments. `inputs` are the tensors of an earlier trace's formulas."""
        self.formulas = Formulas(device, inputs)
        self._roots, self._has_symbols = (module, list(numbers), method), bool(varying)
        self._reach = Reach(self.formulas, varying, self._follow)
        self._catalog = self._reach.catalog
        self._lines: dict[str, str] = {}  # For each name, where the user's code last used it.
        self._edits: dict[str, str] = {}  # And where it seemed to change it.
        self._first_line = self._line = ""
        self._followed: set[tuple[int, int | None]] = set()
        self._library: dict[int, CodeType] = {}  # What has been followed of its code, by id.
        self._nested: set[CodeType] = set()
        self._is_busy = False  # With its own work, which is not to be followed.
        self._thread: int | None = None  # That is being followed.
        self._skipped: FrameType | None = None
        self._refusal: NotCompilableError | None = None

    @contextlib.contextmanager
    def observing(self) -> Iterator[list[Any]]:
        """Gives the numbers to call it with, among which are symbols."""
        try:
            with _one_at_a_time, _without_collection(), torch.autograd.set_multithreading_enabled(False):
                try:
                    self._thread = threading.get_ident()
                    self._follow(self._follow_roots)
                    with SymbolsAsTensors() if self._has_symbols else contextlib.nullcontext(), self._spying():
                        yield list(self._roots[1])
                finally:
                    self._thread = None
                    with unobserved():
                        changes = self._catalog.undo.restore()
        except (_Stop, Exception):  # C code may turn a stop into another error.
            if not self._refusal:
                raise
        if self._refusal:
            raise self._refusal
        if changes:
            label = min(changes, key=lambda change: not line_of(change.label, self._edits)).label
            where = line_of(label, self._edits) or line_of(label, self._lines)
            error = SettingUpError if all(change.only_fills for change in changes) else NotCompilableError
            raise error(_side_effect(label), where or self._first_line)

    def watch(self) -> Watch:
        return Watch(self._catalog.places, self._catalog.values, self.formulas, self._lines, self._first_line)

    def place_of(self, tensor: Tensor) -> int | None:
        """The first place that has a tensor with its memory."""
        return self._catalog.first.get(tensor.untyped_storage()._cdata)

    def watches(self, value: Any) -> bool:
        return id(value) in self._catalog.first

    def is_own(self, tensor: Tensor) -> bool:
        first = self.place_of(tensor)
        return any(place.is_own and place.twins[1:] == (first,) for place in self._catalog.places[first or 0 :])

    def located(self, error: NotCompilableError) -> NotCompilableError:
        error.where = error.where or where_raised(error) or self._first_line
        return error

    def _follow_roots(self) -> None:
        module, numbers, method = self._roots
        self._catalog.root(numbers, "arguments")  # The watch counts on this order.
        self._catalog.root(module, "self", is_own=True)
        self._catalog.root(method, method.__name__)

    @contextlib.contextmanager
    def _spying(self) -> Iterator[None]:
        thread, first, tracer = threading.get_ident(), self._catalog.first, sys.gettrace()
        seen = set()

        def spy(module: nn.Module, name: str) -> Any:
            if not self._is_busy and id(module) in first and threading.get_ident() == thread:
                key = id(module), name, name == "__dict__" and is_followed(sys._getframe(1))
                if key not in seen:
                    seen.add(key)
                    self._follow(self._reach.follow_attribute, first[id(module)], *key[1:])
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = spy  # type: ignore[method-assign, assignment]
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            del nn.Module.__getattribute__

    def _follow(self, follow: Callable[..., None], *args: Any) -> None:
        if threading.get_ident() != self._thread or self._skipped:
            return
        was_busy, self._is_busy = self._is_busy, True
        try:
            with unobserved():
                follow(*args)
        except NotCompilableError as refusal:
            self._refusal, refusal.where = self._refusal or refusal, refusal.where or self._line
            raise _Stop from None
        finally:
            self._is_busy = was_busy

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._is_busy or self._skipped or id(code) in self._library:
            return None
        if frame.f_globals is vars(random):
            return self._follow(_refuse_entropy, frame)
        if is_followed(frame):
            if any(each is frame.f_back for each in frame.f_locals.values()):  # The handler of a signal.
                return self._skip(frame)
            self._follow(self._follow_users_call, frame)
            return self._on_line
        if frame.f_globals.get("__name__") == "importlib._bootstrap":
            return self._skip(frame)
        self._library[id(code)] = code
        self._follow(self._follow_library_call, frame)
        return None

    def _skip(self, frame: FrameType) -> Any:
        """What runs until this frame returns is no part of the method."""

        def on_event(frame: FrameType, event: str, arg: Any) -> Any:
            self._skipped = None if event == "return" else frame
            return on_event

        self._skipped = frame
        return on_event

    def _follow_users_call(self, frame: FrameType) -> None:
        code, reach = frame.f_code, self._reach
        for kind in map(type, frame.f_locals.values()):
            if origin(kind.__module__) is CodeOrigin.USER:
                self._catalog.root(kind, kind.__name__)
        reach.follow_function(code)
        self._nested.update(each for each in code.co_consts if isinstance(each, CodeType))
        is_found = code in reach.functions or code in self._nested or is_installed(frame)
        if not is_found and set(code.co_freevars) - {"__class__"}:
            where = f"{code.co_filename}:{code.co_firstlineno}"
            raise NotCompilableError(f"it calls {code.co_name}, whose enclosed variables Canter cannot follow", where)

    def _follow_library_call(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        module = namespace.get("__name__", "")
        if origin(module) is CodeOrigin.LIBRARY and not module.startswith("canter.accel."):
            _refuse_reading_in_backward(code.co_name == "__array__" or code.co_name == "__repr__")
            prefix = "" if module.startswith("canter.") else "_global_"  # Where PyTorch keeps hooks for all modules.
            watched = (name for name in code.co_names if name in namespace and name.startswith(prefix))
            self._reach.follow_library_function(code, namespace, watched)
            if module == "torch.nn.utils.clip_grad":  # It calls `float` on its limit.
                self._reach.follow_global(namespace, "float", (), is_called=True)

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line" and (key := (id(frame.f_code), frame.f_lineno)) not in self._followed:
            self._followed.add(key)
            self._follow(self._follow_line, frame)
        return self._on_line

    def _follow_line(self, frame: FrameType) -> None:
        line = lines_of(frame.f_code, frame.f_code.co_firstlineno)[frame.f_lineno]
        if not (self._line and is_installed(frame)):
            self._line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self._first_line = self._first_line or self._line
            self._lines |= dict.fromkeys(line.names, self._line)
            self._edits |= dict.fromkeys(line.names if line.edits else (), self._line)
        _refuse_reading_in_backward(bool(line.attributes & {"tolist", "numpy"}))
        self._reach.follow_line(line, frame.f_globals, is_installed(frame))


def _refuse_entropy(frame: FrameType) -> None:
    """A generator that the method makes from a seed gives the same at every call."""
    name = frame.f_code.co_qualname
    if name.startswith("SystemRandom.") or (name == "Random.seed" and frame.f_locals["a"] is None):
        raise NotCompilableError("it draws from a generator that has no seed. Draw from its `Random` argument")


def _refuse_reading_in_backward(reads: bool) -> None:
    """In a backward pass PyTorch tells no mode of these calls."""
    if reads and torch._C._current_graph_task_id() != -1:
        raise NotCompilableError(READS_A_VALUE)


def _side_effect(label: str) -> str:
    if label.endswith(".grad"):
        return f"it leaves a gradient in {label}, or takes one from there. Set it to None before returning"
    if label.endswith(".training"):
        return "it calls `train()` or `eval()` and does not switch back"
    return (
        f"it changes {label}, which compiled code would not do again. "
        "Keep what changes in a tensor that exists beforehand and change that in place, or return it"
    )


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A finaliser would look like a part of the method."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
