"""A loop that stays a loop when it is compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import CanterError
from canter.core.marks import active_scanner
from canter.core.nests import leaves_of, with_leaves


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `state, output = step(state, input)` along the first axis of `inputs`. Gives the last state and the outputs.

    All three are tensors, or any nesting of them, and the outputs are stacked. In place of `inputs`, a number says how
    many steps to take, each with the input None. `step` may draw from any `Random`. In tensor-only code it is compiled
    once however many steps there are, unless gradients must pass through it or it changes a tensor in place.
    """
    sequences = {} if isinstance(inputs, int) else _tensors_in(inputs, "inputs")
    lengths = {inputs} if isinstance(inputs, int) else {len(x) if x.dim() else 0 for x in sequences.values()}
    if len(lengths) != 1 or (count := min(lengths)) < 1:
        raise CanterError(f"scan needs inputs that share a first axis of at least 1, and these have {sorted(lengths)}.")
    first, examples = _tensors_in(state, "state"), list[Any]()

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        given = with_leaves(state, dict(zip(first, tensors, strict=False)), "state")
        slices = dict(zip(sequences, tensors[len(first) :], strict=True))
        following, output = step(given, with_leaves(inputs, slices, "inputs") if sequences else None)
        new, outputs = _tensors_in(following, "state"), _tensors_in(output, "output")
        examples[:] = examples or [output, list(outputs)]
        if _layout(new) != _layout(first) or list(outputs) != examples[1]:
            raise CanterError(
                f"A step of scan must keep the structure of its state and its output, and it turned {_layout(first)} "
                f"into {_layout(new)}. Keep the same keys, shapes and dtypes."
            )
        return [*map(new.__getitem__, first), *outputs.values()]

    vars(flat_step)["__wrapped__"] = step  # A tracer looks at what that holds.
    scanner, arguments = (
        active_scanner.get(),
        (flat_step, list(first.values()), list(sequences.values()), count, reverse),
    )
    if scanner and (stacked := scanner(*arguments)) is not None:
        results = [each[0 if reverse else -1] for each in stacked[: len(first)]] + stacked[len(first) :]
    else:
        results = _step_by_step(*arguments)
    last = with_leaves(state, dict(zip(first, results, strict=False)), "state")
    return last, with_leaves(examples[0], dict(zip(examples[1], results[len(first) :], strict=True)), "output")


def _step_by_step(
    step: Callable[..., list[Tensor]], state: list[Tensor], sequences: list[Tensor], count: int, reverse: bool
) -> list[Tensor]:
    order, outputs = slice(None, None, -1 if reverse else 1), []
    for time in range(count)[order]:
        results = step(*state, *(sequence[time] for sequence in sequences))
        state = results[: len(state)]
        outputs.append([each.clone() for each in results[len(state) :]])  # A later step may change one in place.
    return [*state, *map(torch.stack, zip(*outputs[order], strict=True))]


def _tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    leaves = leaves_of(value, path=name)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor):
            raise CanterError(f"For scan, {path} is {leaf!r:.60}. Make it a tensor, or leave it out.")
    return leaves


def _layout(tensors: dict[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    return {path: (*tensor.shape, tensor.dtype) for path, tensor in tensors.items()}
