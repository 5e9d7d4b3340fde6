"""Tensors beneath PyTorch's API: the modes that see each operation, and what tensor-only code may not do."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode

from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest

# The keyword by which each of these scales its last operand.
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode sees what the block does with tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def fold_scale(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Multiplies a tensor that is given as `alpha` or `value` into its operand. PyTorch would call `.item()` on it."""
    keyword = _SCALES.get(name.rstrip("_"), "")
    if not isinstance(kwargs.get(keyword), torch.Tensor) or len(args) < 2:
        return args, kwargs
    others = {key: value for key, value in kwargs.items() if key != keyword}
    return (args[0], args[1] * kwargs[keyword], *args[2:]), others


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By their names in the operation's schema."""
    return dict(zip(_argument_names(op), args, strict=False)) | kwargs


def mutated_arguments(op: Any, named: dict[str, Any]) -> tuple[str, ...]:
    """The names of the arguments whose elements the operation overwrites."""
    if op is torch.ops.aten.native_batch_norm.default and named["training"]:
        return "running_mean", "running_var"  # Its schema does not say so.
    return _declared_mutations(op)


@functools.cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def _declared_mutations(op: Any) -> tuple[str, ...]:
    if torch.Tag.inplace_view in op.tags:
        return ()
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


def flat(tensor: Tensor) -> Tensor:
    """The whole of a tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def addresses(tensor: Tensor) -> range:
    """Those of all the bytes of a tensor's storage."""
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


READS_A_VALUE = (
    "it turns a tensor into a Python value (`.item()`, `float(x)`, `if x > 0`, `x.numpy()`, printing, or a tensor "
    "given where PyTorch wants a number). Use `torch.where` and tensor arithmetic"
)
USES_A_GENERATOR = "it draws from a `torch.Generator`. Draw from its `Random` argument"
UNWATCHED_TENSOR = "it uses a tensor from somewhere that cannot be watched. Keep that in an attribute or a buffer"
WRITES_OUTSIDE = "it changes a tensor that its module does not hold. Make it a buffer"
WRITES_AN_ARGUMENT = "it changes an argument in place. Change a clone, or a buffer of the module"
DOES_NOT_REPEAT = (
    "two traces of it differ, so it depends on something outside its tensors, such as a global counter, "
    "the clock or a generator. Keep that in a buffer, or pass it in"
)


def require_detached(arguments: Nest) -> None:
    if any(tensor.requires_grad for tensor in arguments.tensors):
        raise NotCompilableError("an argument requires a gradient. Detach it")


@contextlib.contextmanager
def refusing_edits(arguments: Any) -> Iterator[None]:
    given = Nest(arguments)
    yield
    if not given.is_unchanged():
        raise NotCompilableError("it edits a list, dict or record among its arguments. Make a new one")


@contextlib.contextmanager
def restoring_generators() -> Iterator[None]:
    """Puts the global generators back afterwards. Refuses code that drew from Python's or NumPy's."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)  # Validation branches on values.
    try:
        yield
        numpy_moved = not all(map(np.array_equal, numpy_state, np.random.get_state()))
        if numpy_moved or random.getstate() != python_state:
            raise NotCompilableError("it draws from `random` or `np.random`. Draw from its `Random` argument")
    finally:
        Distribution.set_default_validate_args(validates)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


class Backup:
    """A method is traced on its module's real tensors. Inside `restoring`, `keep` each before it may change."""

    def __init__(self) -> None:
        self._before: dict[torch.UntypedStorage, tuple[Tensor, Tensor]] = {}  # Its memory, and a copy.
        self._after: list[tuple[Tensor, Tensor]] = []
        self._rows: list[tuple[Tensor, tuple[Any, ...], Tensor]] = []  # A table, indices, and what those held.

    def keep_rows(self, table: Tensor, indices: Sequence[Tensor | None]) -> None:
        with unobserved():
            where = tuple(slice(None) if index is None else index.clone() for index in indices)
            self._rows.append((table, where, table[where]))

    def keep(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() not in self._before and not tensor.is_meta:
            with unobserved():
                memory = flat(tensor.data)  # `data` does not count versions, which autograd would check.
                self._before[tensor.untyped_storage()] = memory, memory.clone()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """A second block starts with the weights that the first one left, so that a value that leaks shows.

        Integers start as they were, since a counter may be an index near its end.
        """
        try:
            for memory, contents in self._after:
                self.keep(memory)
                memory.copy_(contents)
            yield
        finally:
            changed = [pair for pair in self._before.values() if not torch.equal(*(x.view(torch.uint8) for x in pair))]
            self._after = [(memory, memory.clone()) for memory, _ in changed if memory.is_floating_point()]
            for memory, contents in changed:
                memory.copy_(contents)
            self._before = {}
            while self._rows:
                table, where, rows = self._rows.pop()
                table[where] = rows
