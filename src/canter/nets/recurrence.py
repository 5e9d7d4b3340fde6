"""Runs a recurrent cell along a sequence: step by step, or as one loop each way where an engine compiles loops."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from canter.core.marks import Scanner, active_scanner

Advance = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(drive, echo, state) -> the next state. It has no weights: the echo is a linear map of the state's first part."""


def recur(
    advance: Advance, drive: Tensor, weight: Tensor, bias: Tensor, start: Tensor, stored: Tensor, linked: Tensor
) -> Tensor:
    """The state after each step, [S, B, state_size]. Where not `linked` [S, B], a step starts from `stored`.

    `start` and `stored` are data, and get no gradient.
    """
    data = start.detach(), stored.detach(), linked[..., None]
    scan = active_scanner.get()
    if scan is None or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return _step_by_step(advance, drive, weight, bias, *data)
    return _Scanned.apply(scan, advance, drive, weight, bias, *data)  # type: ignore[no-any-return, no-untyped-call]


def _step_by_step(
    advance: Advance, drive: Tensor, weight: Tensor, bias: Tensor, state: Tensor, stored: Tensor, linked: Tensor
) -> Tensor:
    states = []
    for drive_now, stored_now, linked_now in zip(drive, stored, linked, strict=True):
        state = torch.where(linked_now, state, stored_now)
        state = advance(drive_now, F.linear(state[..., : weight.shape[1]], weight, bias), state)
        states.append(state)
    return torch.stack(states)


class _Scanned(torch.autograd.Function):
    """Backpropagation through time, written out so that the weights' gradient is one product after the loop."""

    @staticmethod
    def forward(ctx: Any, scan: Scanner, advance: Advance, *tensors: Tensor) -> Tensor:
        drive, weight, bias, start, stored, linked = tensors
        transposed = weight.T.contiguous()  # Once, rather than inside every step's product.

        def step(state: Tensor, drive: Tensor, stored: Tensor, linked: Tensor) -> tuple[Tensor, ...]:
            before = torch.where(linked, state, stored)
            echo = torch.addmm(bias, before[:, : len(transposed)], transposed)
            return advance(drive, echo, before), echo, before

        states, echo, before = scan(step, start, [drive, stored, linked], False)
        ctx.scan, ctx.advance = scan, advance
        ctx.save_for_backward(*tensors, echo, before)
        return cast(Tensor, states)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        drive, weight, bias, start, stored, linked, echo, before = ctx.saved_tensors
        # The loop takes one gradient at a time, and cannot be differentiated in turn.
        if (is_differentiated := torch.is_grad_enabled()) or torch._C._functorch.is_legacy_batchedtensor(grads[0]):
            with torch.enable_grad():
                # Views, at which this pass stops: the drive may itself depend on the weights.
                inputs = [
                    x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in (drive, weight, bias)
                ]
                states = _step_by_step(ctx.advance, inputs[0], inputs[1], inputs[2], start, stored, linked)
            return None, None, *torch.autograd.grad(states, inputs, grads, create_graph=is_differentiated), *[None] * 3
        size = weight.shape[1]

        def step_back(from_next: Tensor, grad: Tensor, linked: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
            inputs = [each.detach().requires_grad_() for each in saved]
            with torch.enable_grad():  # Through a scalar: given `grad_outputs`, PyTorch imports SymPy, which is slow.
                total = ((grad + from_next) * ctx.advance(*inputs)).sum()
            to_drive, to_echo, to_state = torch.autograd.grad(total, inputs)
            to_state = torch.cat([to_state[:, :size] + to_echo @ weight, to_state[:, size:]], -1)
            return torch.where(linked, to_state, 0), to_drive, to_echo

        sequences = [grads[0], linked, drive, echo, before]
        _, to_drive, to_echo = ctx.scan(step_back, torch.zeros_like(start), sequences, True)
        rows = to_echo.flatten(0, 1)
        return None, None, to_drive, rows.T @ before.flatten(0, 1)[:, :size], rows.sum(0), *[None] * 3
