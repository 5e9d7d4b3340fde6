"""What tensor-only code may not do, whether it becomes C or a CUDA graph."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest
from canter.accel.state import Inventory

READS_A_VALUE = (
    "it turns a tensor into a Python value (`.item()`, `float(x)`, `if x > 0`, `x.numpy()`, printing, or a tensor "
    "given where PyTorch wants a number). Use `torch.where` and tensor arithmetic"
)
USES_A_GENERATOR = "it draws from a `torch.Generator`. Draw from its `Random` argument"
DOES_NOT_REPEAT = (
    "two traces of it differ, so it depends on something outside its tensors, such as a global counter, "
    "the clock or a generator. Keep that in a buffer, or pass it in"
)


def require_detached(arguments: Nest) -> None:
    if any(tensor.requires_grad for tensor in arguments.tensors):
        raise NotCompilableError("an argument requires a gradient. Detach it")


@contextlib.contextmanager
def refusing_side_effects(module: Any, arguments: Any) -> Iterator[Inventory]:
    """Encloses a call, and refuses it if it changed Python state, since compiled code would not change it again.

    Gives the module's inventory from before the call.
    """
    given, before = Nest(arguments), Inventory(module)
    grads, modes = before.grads(), [each.training for each in before.modules]
    yield before
    if not given.is_unchanged():
        raise NotCompilableError("it edits a list, dict or record among its arguments. Make a new one")
    after = Inventory(module)
    if path := before.difference(after):
        raise NotCompilableError(
            f"it sets {path}, which compiled code would not do again. "
            "Keep what changes in a buffer that exists beforehand, and change that in place"
        )
    for slot, old, new in zip(after.slots, grads, after.grads(), strict=True):
        if new is not None and new is not old:
            raise NotCompilableError(f"it leaves a gradient in {slot.path}.grad. Set it to None before returning")
    if modes != [each.training for each in before.modules]:
        raise NotCompilableError("it calls `train()` or `eval()` and does not switch back")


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
