"""Runs a recurrent cell along a sequence: step by step, or as one loop each way where an engine compiles loops."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from canter.core.marks import Scanner, active_scanner

Advance = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x_term, h_term, state) -> the next state. It has no weights: `h_term` is a linear map of the last output."""


def recur(
    advance: Advance, x_term: Tensor, weight: Tensor, bias: Tensor, start: Tensor, stored: Tensor, linked: Tensor
) -> Tensor:
    """The state after each step, [S, B, state_size]. Where not `linked` [S, B], a step starts from `stored`.

    `start` and `stored` are data, and get no gradient.
    """
    data = start.detach(), stored.detach(), linked[..., None]
    scan = active_scanner.get()
    if scan is None or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return _step_by_step(advance, x_term, weight, bias, *data)
    return _Scanned.apply(scan, advance, x_term, weight, bias, *data)  # type: ignore[no-any-return, no-untyped-call]


def _step_by_step(
    advance: Advance, x_term: Tensor, weight: Tensor, bias: Tensor, state: Tensor, stored: Tensor, linked: Tensor
) -> Tensor:
    states = []
    for x_term_now, stored_now, linked_now in zip(x_term, stored, linked, strict=True):
        state = torch.where(linked_now, state, stored_now)
        state = advance(x_term_now, F.linear(state[..., : weight.shape[1]], weight, bias), state)
        states.append(state)
    return torch.stack(states)


class _Scanned(torch.autograd.Function):
    """Backpropagation through time, written out so that the weights' gradient is one product after the loop."""

    @staticmethod
    def forward(ctx: Any, scan: Scanner, advance: Advance, *tensors: Tensor) -> Tensor:
        x_term, weight, bias, start, stored, linked = tensors
        transposed = weight.T.contiguous()  # Once, rather than inside every step's product.

        def step(state: Tensor, x_term: Tensor, stored: Tensor, linked: Tensor) -> tuple[Tensor, ...]:
            before = torch.where(linked, state, stored)
            h_term = torch.addmm(bias, before[:, : len(transposed)], transposed)
            return advance(x_term, h_term, before), h_term, before

        states, h_term, before = scan(step, start, [x_term, stored, linked], False)
        ctx.scan, ctx.advance = scan, advance
        ctx.save_for_backward(*tensors, h_term, before)
        return cast(Tensor, states)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_term, weight, bias, start, stored, linked, h_term, before = ctx.saved_tensors
        # The loop takes one gradient at a time, and cannot be differentiated in turn.
        if (is_differentiated := torch.is_grad_enabled()) or torch._C._functorch.is_legacy_batchedtensor(grads[0]):
            with torch.enable_grad():
                # Views, at which this pass stops: `x_term` may itself depend on the weights.
                inputs = [
                    x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in (x_term, weight, bias)
                ]
                states = _step_by_step(ctx.advance, inputs[0], inputs[1], inputs[2], start, stored, linked)
            return None, None, *torch.autograd.grad(states, inputs, grads, create_graph=is_differentiated), *[None] * 3
        size = weight.shape[1]

        def step_back(from_next: Tensor, grad: Tensor, linked: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
            inputs = [each.detach().requires_grad_() for each in saved]
            with torch.enable_grad():  # Through a scalar: given `grad_outputs`, PyTorch imports SymPy, which is slow.
                total = ((grad + from_next) * ctx.advance(*inputs)).sum()
            to_x_term, to_h_term, to_state = torch.autograd.grad(total, inputs)
            to_state = torch.cat([to_state[:, :size] + to_h_term @ weight, to_state[:, size:]], -1)
            return torch.where(linked, to_state, 0), to_x_term, to_h_term

        sequences = [grads[0], linked, x_term, h_term, before]
        _, to_x_term, to_h_term = ctx.scan(step_back, torch.zeros_like(start), sequences, True)
        rows = to_h_term.flatten(0, 1)
        return None, None, to_x_term, rows.T @ before.flatten(0, 1)[:, :size], rows.sum(0), *[None] * 3
