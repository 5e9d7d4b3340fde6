"""Recurrent memory: the one place that knows about unrolling, resets and burn-in.

Eagerly a cell runs step by step, which is the reference. Traced, it is one loop forward and one backward.
"""

import dataclasses
from collections.abc import Callable
from operator import is_
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.core.marks import Scanner, active_scanner
from canter.core.records import History, Obs

MemoryKind = Literal["gru", "lstm"]

Advance = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x_term, h_term, state) -> the next state. It has no weights: `h_term` is a linear map of the last output."""


class RecurrentCell(nn.Module):
    """A recurrent cell whose state is one tensor, [..., state_size]. Its output is the first `size` of that.

    Each gate sums a linear map of the input, `x_term`, and one of the last output, `h_term`. Both are computed outside
    `advance`, so that one matrix product gives a whole sequence's `x_term`.
    """

    gates: int
    states: int

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, self.states * size
        self.from_input = nn.Linear(inputs, self.gates * size)
        self.from_state = nn.Linear(size, self.gates * size)

    def advance(self, x_term: Tensor, h_term: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        return self.advance(self.from_input(x), self.from_state(state[..., : self.size]), state)

    def unroll(self, x: Tensor, history: History, key: str) -> Tensor:
        """The state after each observation of the history. [S, B, inputs] -> [S, B, state_size]."""
        stored, weights = history.carry[key], (self.from_state.weight, self.from_state.bias)

        def along(part: slice, start: Tensor) -> Tensor:
            return recur(self.advance, self.from_input(x[part]), *weights, start, stored[part], history.linked[part])

        if not history.burn_in:
            return along(slice(None), stored[0])
        with torch.no_grad():
            refreshed = along(slice(history.burn_in), stored[0])
        return torch.cat([refreshed, along(slice(history.burn_in, None), refreshed[-1])])


class GRU(RecurrentCell):
    """Cho et al. 2014, in the form of `nn.GRUCell`."""

    gates, states = 3, 1

    def advance(self, x_term: Tensor, h_term: Tensor, state: Tensor) -> Tensor:
        widths = [2 * self.size, self.size]
        gate_x, new_x = x_term.split_with_sizes(widths, -1)
        gate_h, new_h = h_term.split_with_sizes(widths, -1)
        reset, keep = (gate_x + gate_h).sigmoid().chunk(2, -1)
        new = (new_x + reset * new_h).tanh()
        return new + keep * (state - new)


class LSTM(RecurrentCell):
    """Hochreiter and Schmidhuber 1997, in the form of `nn.LSTMCell`. The state is the output, then the cell."""

    gates, states = 4, 2

    def advance(self, x_term: Tensor, h_term: Tensor, state: Tensor) -> Tensor:
        write, keep, new, read = (x_term + h_term).chunk(4, -1)
        cell = keep.sigmoid() * state[..., self.size :] + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)


CELLS: dict[MemoryKind, type[RecurrentCell]] = {"gru": GRU, "lstm": LSTM}


def history_of(obs: Obs) -> History | None:
    """Its history, with its own leaves and carry in their places. None if it has none that fits them.

    So memory reads what user code made of an observation, such as an augmentation. The other steps, such as the
    burn-in, cannot be changed to match. So a sequence in which anything was changed does without them: after each of
    those, its memory starts again from the carry.
    """
    history, position = obs.history, obs.position
    if history is None:
        return None
    layout = (history.linked if position is None else position).shape
    if any(leaf.shape[: len(layout)] != layout for leaf in obs.leaves.values()):
        return None
    if position is None:
        return dataclasses.replace(history, leaves=history.leaves | obs.leaves, carry=history.carry | obs.carry)
    own = (position, *obs.leaves.values(), *obs.carry.values())
    if any(len(own) == len(known) and all(map(is_, own, known)) for known in history.agreeing):
        return history

    steps, count = history.linked.shape
    lies_at = position.view(-1, 1, count) == torch.arange(steps, device=position.device)[:, None]  # [T, S, B]
    is_own, source = lies_at.any(0), lies_at.float().argmax(0)
    leaves, carry = (
        stored | {name: _put(stored[name], given[name], layout, is_own, source) for name in stored if name in given}
        for stored, given in ((history.leaves, obs.leaves), (history.carry, obs.carry))
    )
    pairs = zip((*leaves.values(), *carry.values()), (*history.leaves.values(), *history.carry.values()), strict=True)
    is_changed = torch.stack([(new != old).reshape(steps, count, -1).any(2).any(0) for new, old in pairs]).any(0)
    follows_own = torch.cat([is_own[:1], is_own[:-1]])
    linked = history.linked & (follows_own | ~is_changed)
    return History(leaves=leaves, carry=carry, linked=linked, burn_in=history.burn_in)


def _put(stored: Tensor, given: Tensor, layout: torch.Size, is_own: Tensor, source: Tensor) -> Tensor:
    """Where `is_own` [S, B], `given` [*layout, ...] at the time `source` [S, B] replaces `stored` [S, B, ...]."""
    per_step = (*is_own.shape, *[1] * (stored.dim() - 2))
    by_time = given if len(layout) == 2 else given[None]
    return torch.where(is_own.view(per_step), by_time.gather(0, source.view(per_step).expand(stored.shape)), stored)


def recur(
    advance: Advance, x_term: Tensor, weight: Tensor, bias: Tensor, start: Tensor, stored: Tensor, linked: Tensor
) -> Tensor:
    """The state after each step, [S, B, state_size]. Where not `linked` [S, B], a step starts from `stored`.

    `start` and `stored` are data, and get no gradient. Where an engine compiles loops, this is one loop each way.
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

        states, h_term, before = cast(list[Tensor], scan(step, [start], [x_term, stored, linked], len(x_term), False))
        ctx.scan, ctx.advance = scan, advance
        ctx.save_for_backward(*tensors, h_term, before)
        return states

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
        _, to_x_term, to_h_term = ctx.scan(step_back, [torch.zeros_like(start)], sequences, len(linked), True)
        rows = to_h_term.flatten(0, 1)
        return None, None, to_x_term, rows.T @ before.flatten(0, 1)[:, :size], rows.sum(0), *[None] * 3
