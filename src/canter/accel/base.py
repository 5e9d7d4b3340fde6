"""What the accelerators for a CPU and a GPU share: taking over marked methods, and falling back to eager.

A `MarkedMethod` finds the program that still holds, and decides when to make another.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextvars import Token
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from canter.accel.graph import NotCompilableError, SettingUpError
from canter.accel.guards.origins import line_of, where_raised
from canter.accel.guards.watch import Difference, Watch
from canter.accel.nesting import Nest
from canter.core.errors import warn
from canter.core.marks import MethodRunner, active_engine

MAX_MISSES = 8  # Programs in a row that stop holding before they have repaid their compiling.
CALLS_TO_REPAY = 2_000
PROGRAMS_KEPT = MAX_MISSES + 1  # For each signature.
Summary = TypeVar("Summary")


class Watched(Protocol):
    watch: Watch

    def follow(self, places: Collection[int]) -> bool:
        """Takes on the tensors that are now in these places of the watch. False if it cannot."""


Program = TypeVar("Program", bound=Watched)


@dataclass
class MethodHistory:
    """What has been learned about a method. A resumed run needs it, to go on as the unbroken one would."""

    varying: list[str] = field(default_factory=list)  # The labels of numbers that have changed.
    misses: int = 0  # Programs in a row that stopped holding within CALLS_TO_REPAY calls.
    calls: int = 0  # Since the last miss.
    reason: str = ""  # Why the user's code, at `where`, makes it run eagerly.
    where: str = ""


class Histories(defaultdict[str, MethodHistory]):
    """By the method's name."""

    def state_dict(self) -> dict[str, Any]:
        """What decides whether a method runs eagerly, which rounds differently."""
        eventful = {name: each for name, each in self.items() if each.varying or each.misses or each.where}
        return {name: asdict(each) for name, each in eventful.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, fields in state.items():
            vars(self[name]).update(fields)


class MarkedMethod(ABC, Generic[Program]):
    """One `@tensor_only` method of one module, and what has been compiled for it."""

    max_signatures: int  # A signature is the shapes, dtypes and constants of a call's arguments.

    def __init__(self, accelerator: "BaseAccelerator[Any, Any]", function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module
        self.name = f"{type(module).__name__}.{function.__name__}"
        self.history, self.is_eager = accelerator.histories[self.name], False
        self._accelerator = accelerator
        self._programs: dict[Hashable, list[Program]] = {}  # By signature, the last used first.
        self._was_refused = False  # At the last call.

    @abstractmethod
    def prepare(self, arguments: Nest) -> Callable[[], Any] | None:
        """A function that makes this call, compiled now if need be. None makes it eager, without a warning."""

    @abstractmethod
    def _compile(self, signature: Hashable, arguments: Nest, varying: Collection[str]) -> Program: ...

    def forget_programs(self) -> None:
        self._programs = {}

    def give_up(self, reason: str, where: str) -> None:
        self.is_eager = True
        self.forget_programs()
        if where:
            self.history.reason, self.history.where = reason, where

    def holds(self, program: Program) -> bool:
        watch = program.watch
        return watch.is_current() and (not watch.moving_tensors or program.follow(watch.moving_tensors))

    def _program_for(self, signature: Hashable, arguments: Nest) -> Program | None:
        """None if this one call has to be eager."""
        if self.history.where:
            raise NotCompilableError(self.history.reason, self.history.where)
        if signature not in self._programs and len(self._programs) == self.max_signatures:
            raise NotCompilableError(
                f"it needed over {self.max_signatures} programs. Keep the shapes of its arguments fixed, "
                "and pass what changes as numbers or tensors"
            )
        programs = self._programs.setdefault(signature, [])
        for each in programs:
            each.watch.arguments[:] = arguments.numbers
        program = next(filter(self.holds, programs), None) or self._find_again(programs)
        program = program or self._try_to_compile(signature, arguments)
        self._was_refused = program is None
        if program is not None:
            programs[:] = [program, *(each for each in programs if each is not program)][:PROGRAMS_KEPT]
            self.history.calls += 1
        return program

    def _try_to_compile(self, signature: Hashable, arguments: Nest) -> Program | None:
        """Gives None, and no refusal, for a call that sets something up or only rarely leaves the compiled path."""
        try:
            with self._accelerator.alone():
                return self._compile_with_inputs(signature, arguments)
        except NotCompilableError as error:
            is_one_off = isinstance(error, SettingUpError) or bool(self._programs[signature])
            if not is_one_off or self._was_refused or self.history.misses >= MAX_MISSES:
                raise
            return None

    def _find_again(self, programs: list[Program]) -> Program | None:
        """A program whose values were only replaced by equivalent ones. If there is none, notes what has changed."""
        differences = []
        for program in programs:
            difference = program.watch.read_again()
            if difference is None and program.follow(range(len(program.watch.places))):
                return program
            differences.append(difference or Difference([], []))
        if programs:
            self._note_miss(programs[0].watch, differences[0])
        return None

    def _note_miss(self, watch: Watch, difference: Difference) -> None:
        history = self.history
        new = {place.label for place in difference.numbers} - {*history.varying}
        history.varying += sorted(new)
        history.misses = 0 if history.calls >= CALLS_TO_REPAY else history.misses + bool(difference.others or not new)
        history.calls = 0
        if history.misses > MAX_MISSES:
            inputs = [place for place in watch.places if place.is_input]
            culprit = next(iter(difference.others + difference.numbers + inputs), watch.places[0])
            raise NotCompilableError(
                f"{culprit.label} keeps changing in a way that needs another program each time. "
                "Keep what changes in a number or a tensor that only enters arithmetic",
                line_of(culprit.label, watch.lines) or watch.first_line,
            )

    def _compile_with_inputs(self, signature: Hashable, arguments: Nest) -> Program:
        if self.history.varying:
            try:
                return self._compile(signature, arguments, frozenset(self.history.varying))
            except Exception:
                pass  # Some code takes only a real number. If the fault is another, it shows again.
        return self._compile(signature, arguments, ())


@dataclass(frozen=True)
class Fallback:
    """A method that runs eagerly."""

    name: str
    reason: str
    where: str = ""  # The file and line of the user's code that is the cause.

    def __str__(self) -> str:
        return f"{self.name} runs eagerly, which is slower, because {self.reason}.{self.where and f' See {self.where}'}"


Method = TypeVar("Method", bound=MarkedMethod[Any])


class BaseAccelerator(ABC, Generic[Method, Summary]):
    """Inside `with accelerator:`, every `@tensor_only` method goes through `call`. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.programs: list[Summary] = []
        self.fallbacks: list[Fallback] = []
        # Encloses each compilation. Tracing changes the real objects for a while, so no other thread may use them.
        self.alone: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.histories = Histories(MethodHistory)
        self._methods: dict[tuple[Callable[..., Any], int], Method] = {}  # By function, and the id of its module.
        self._tokens: list[Token[MethodRunner | None]] = []
        self.assumption: object | None = None  # A new object for each call of `assume_unchanged`.

    def __enter__(self) -> Self:
        self._tokens.append(active_engine.set(self.call))
        return self

    def __exit__(self, *_: object) -> None:
        active_engine.reset(self._tokens.pop())

    def call(self, function: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands for `function(module, *args, **kwargs)`."""
        return self._run(self._method(function, module), args, kwargs)

    def assume_unchanged(self) -> None:
        """Promises, until `expect_changes`, that nothing but the values in tensors changes between a method's calls.

        On a CPU, a method that runs only Canter's and PyTorch's code then checks that only once, and its next call
        overwrites a dict of results.
        """
        self.assumption = object()

    def expect_changes(self) -> None:
        """Ends the promise of `assume_unchanged`, so that every call is checked again."""
        self.assumption = None

    def recheck(self, *, retrace: bool = False) -> None:
        """Has each method check again in spite of `assume_unchanged`. With `retrace` it is also traced again."""
        self.assumption = self.assumption and object()
        if retrace:
            for method in self._methods.values():
                method.forget_programs()

    def report(self) -> str:
        """A line for each program that was compiled, and for each method that runs eagerly, with the reason."""
        return "\n".join(map(str, [*self.programs, *self.fallbacks]))

    @abstractmethod
    def _new_method(self, function: Callable[..., Any], module: Any) -> Method: ...

    def _method(self, function: Callable[..., Any], module: Any) -> Method:
        key = function, id(module)
        if key not in self._methods:
            self._methods[key] = self._new_method(function, module)
        return self._methods[key]

    def _run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled, refusal = None, None
        token = active_engine.set(None)  # Marked methods that this one calls are part of it.
        try:
            try:
                compiled = None if method.is_eager else method.prepare(Nest.of_call(args, kwargs))
            except NotCompilableError as error:
                refusal = str(error), error.where
            except Exception as error:
                refusal = f"compiling it raised {type(error).__name__}: {error}", where_raised(error)
            # If the fault lies in the method itself, it raises here, as it would with no accelerator.
            result = compiled() if compiled else method.function(method.module, *args, **kwargs)
        finally:
            active_engine.reset(token)
        if refusal:
            method.give_up(*refusal)
            if (fallback := Fallback(method.name, *refusal)) not in self.fallbacks:
                self.fallbacks.append(fallback)
                self._warn_of(fallback)
        return result

    def _warn_of(self, fallback: Fallback) -> None:
        """Warns only once of a line, however many methods run it."""
        if not fallback.where or [each.where for each in self.fallbacks].count(fallback.where) == 1:
            warn(str(fallback))
