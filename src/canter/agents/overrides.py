"""Holds a user's override to the arguments that Canter calls it with, and to the shape that Canter expects back.

A method declares that shape by its return annotation. An override that only the user's own code calls is left alone.
"""

import dis
import inspect
import itertools
import sys
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Annotated, Any

import torch
from torch import Tensor

from canter.core.errors import SettingError
from canter.core.inspection import cached, instructions, loads_attribute, names_in, nested_code, package_of
from canter.core.records import Batch, Metrics


@dataclass(frozen=True)
class Axes:
    further: int | None  # After those of the batch. None: not even those.


Scalar = Annotated[Tensor, Axes(None)]
PerSample = Annotated[Tensor, Axes(0)]
RowPerSample = Annotated[Tensor, Axes(1)]

_CALLED_BY_THE_RUN = ("__init__", "act", "learn", "carry_shapes", "inspect", "value", "imitation_loss")
_READERS_OF_TARGETS = ("critic_loss", "fit", "update", "update_critics")  # With its own, a class may use any shape.
_READ_FROM_TARGETS = ("value", "advantage", "return_")
_WATCHED_UPDATES = 32


def check_signatures(agent_class: type) -> None:
    for name, override, original in overrides_of(agent_class):
        parameters = inspect.signature(original).parameters.values()
        given = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        required = [each for each in given if each.default is each.empty]
        own = inspect.signature(override, follow_wrapped=_is_marked(override))
        if not (_takes(own, required) or _takes(own, given)):  # Its parent may always give an optional argument.
            remedy = [each.name for each in required] + ["*args", "**kwargs"] * (len(required) < len(parameters))
            raise SettingError(
                f"{place_of(override)} takes ({', '.join(inspect.signature(override).parameters)}), but it overrides "
                f"{original.__qualname__}. Write `def {name}({', '.join(remedy)})`."
            )


def _takes(signature: inspect.Signature, arguments: list[inspect.Parameter]) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def place_of(function: Any, line: int | None = None) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}, line {line or code.co_firstlineno}: {function.__qualname__}"


def built_critics(agent: torch.nn.Module) -> int | None:
    """How many members its `critics` have. None if they are no ensemble of Canter's."""
    head = getattr(getattr(agent, "critics", None), "head", None)
    return getattr(head, "members", None)


class ResultCheck:
    """Checks the first result of each override, which it sees through `sys.setprofile`.

    A wrapper around the method would change the code that is compiled, and that a resumed run compares with its own.
    """

    def __init__(self, agent: torch.nn.Module) -> None:
        overrides = list(overrides_of(type(agent)))
        self._unseen = {
            inspect.unwrap(override).__code__: (override, kind)
            for _, override, original in overrides
            if _axes_in(kind := original.__annotations__.get("return")) or kind in (Batch, Metrics)
        }
        self._has_own_reader = any(_override_of(type(agent), name) for name in _READERS_OF_TARGETS)
        self._critics = built_critics(agent)
        self._updates, self._fault = 0, ""

    @property
    def is_due(self) -> bool:
        return bool(self._fault or (self._unseen and self._updates < _WATCHED_UPDATES))

    def watching(self, updates: Iterator[Metrics]) -> Iterator[Metrics]:
        while self.is_due and sys.getprofile() is None:
            sys.setprofile(self._note)
            try:
                metrics = next(updates)
            except StopIteration:
                return
            finally:
                sys.setprofile(None)
                if self._fault:  # In the place of whatever the wrong result has led to.
                    raise SettingError(self._fault) from None
            self._updates += 1
            yield metrics
        yield from updates

    def _note(self, frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if code not in self._unseen or not has_returned(frame, event):
            return
        override, kind = self._unseen.pop(code)
        held = (item for each in frame.f_locals.values() for item in (each if type(each) is tuple else [each]))
        samples = next((tuple(each.weight.shape) for each in held if isinstance(each, Batch)), None)
        if fault := self._fault_of(result, kind, samples, is_target=code.co_name == "target"):
            self._fault = f"{place_of(override, frame.f_lineno)} returned {fault}"
        if fault or not self._unseen:
            sys.setprofile(None)

    def _fault_of(self, result: Any, kind: Any, samples: tuple[int, ...] | None, is_target: bool) -> str | None:
        """The rest of the message, or None if all is well."""
        if kind is Batch:
            is_fine = isinstance(result, Batch) or self._has_own_reader
            return None if is_fine else f"{described(result)}, but must give a batch, as `replay.sample` does."
        if kind == Metrics:
            return None if isinstance(result, dict) else f"{described(result)}, but must give a dict of metrics."
        container, parts, is_free = typing.get_origin(kind), {"": result}, is_target and self._has_own_reader
        if container is tuple:
            if not isinstance(result, tuple | list) or len(result) != 2:
                return f"{described(result)}, but must give a pair: each sample's loss, and its priority."
            parts = {" as the losses": result[0]}
        elif container is dict:
            if not isinstance(result, dict):
                return f"{described(result)}, but must give a dict of tensors, as the method that it overrides does."
            parts = {f" as {key!r}": result[key] for key in _READ_FROM_TARGETS if key in result}
        further = _axes_in(kind)[0].further
        for role, part in parts.items():
            shape = tuple(part.shape) if isinstance(part, Tensor) else None
            if further is None:
                if shape is None or part.numel() != 1:
                    return f"{described(part)}, but a loss is one number, as a tensor. Average with batch.mean."
            elif samples is not None and not self._fits(shape, samples, further, is_target, is_free):
                wanted = f"a row for each sample, of shape ({', '.join(map(str, samples))}, N)"
                wanted = wanted if further else f"one value for each sample, of shape {samples}"
                hint = " Look for a [B, 1] that met a [B], or a mean over the wrong axis." * (shape is not None)
                return f"{described(part)}{role}, but must give {wanted}.{hint}"
        return None

    def _fits(
        self, shape: tuple[int, ...] | None, samples: tuple[int, ...], further: int, is_target: bool, is_free: bool
    ) -> bool:
        if shape and shape[: len(samples)] == samples and len(shape) == len(samples) + further:
            return True
        if is_target and not further and shape == (self._critics, *samples):  # Each critic may have its own.
            return True
        return is_free and shape not in ((*samples, 1), (*samples, samples[-1]))


def has_returned(frame: FrameType, event: str) -> bool:
    """A profiler is also told of a "return" when an error leaves the frame."""
    return event == "return" and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _axes_in(kind: Any) -> list[Axes]:
    return [kind] if isinstance(kind, Axes) else [axes for each in typing.get_args(kind) for axes in _axes_in(each)]


def _is_marked(function: FunctionType) -> bool:
    """By `tensor_only`, which hands its arguments on as they are. Another decorator may not."""
    return function.__globals__.get("__name__") == "canter.core.marks"


def _definitions(agent_class: type, name: str) -> list[Any]:
    """From the one that is in force to those that it overrides."""
    return [vars(owner)[name] for owner in agent_class.__mro__ if name in vars(owner)]


def _override_of(agent_class: type, name: str) -> tuple[FunctionType, FunctionType] | None:
    """The user's function that is in force, and the nearest of Canter's that it overrides."""
    found = _definitions(agent_class, name)
    original = next((each for each in found if package_of(each) == "canter"), None)
    if isinstance(original, FunctionType) and isinstance(found[0], FunctionType) and package_of(found[0]) != "canter":
        return found[0], original
    return None


def overrides_of(agent_class: type) -> Iterator[tuple[str, FunctionType, FunctionType]]:
    """Those that Canter calls, by name."""
    for name in () if package_of(agent_class) == "canter" else called_by_canter(agent_class):
        if pair := _override_of(agent_class, name):
            yield name, *pair


@cached
def called_by_canter(agent_class: type) -> list[str]:
    """The attributes that the run uses, or that are used by those of Canter's methods that the class reaches."""
    called, reached = dict.fromkeys(_CALLED_BY_THE_RUN), list(_CALLED_BY_THE_RUN)
    for name in reached:
        for method in _definitions(agent_class, name):
            if not isinstance(function := inspect.unwrap(getattr(method, "fget", method)), FunctionType):
                break
            used = dict.fromkeys(taken_of_self(function))
            called |= used if package_of(function) == "canter" else {}
            reached += [each for each in used if each not in reached]
            if name not in names_in(function.__code__):  # It does not call the one that it overrides.
                break
    return list(called)


def taken_of_self(function: FunctionType) -> Iterator[str]:
    """The attributes of `self` that a method names."""
    for code in nested_code(function.__code__):
        for step, following in itertools.pairwise(instructions(code)):
            loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
            if isinstance(loaded, str) and loaded == "self" and loads_attribute(following):
                yield following.argval
