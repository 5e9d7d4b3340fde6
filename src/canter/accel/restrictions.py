"""What tensor-only code may not do, on a CPU or a GPU, and putting back what it changed while it was traced.

Each reason completes the warning "...runs eagerly, which is slower, because".
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from canter.accel.dispatch import flat, unobserved
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest

READS_A_VALUE = (
    "it turns a tensor into a Python value (`.item()`, `float(x)`, `if x > 0`, `x.numpy()`, printing, or a tensor "
    "given where PyTorch wants a number). Use `torch.where` and tensor arithmetic"
)
USES_A_GENERATOR = "it draws from a `torch.Generator`. Draw from its `Random` argument"
UNWATCHED_TENSOR = "it uses a tensor whose changes Canter cannot follow. Keep it in an attribute or a buffer"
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
