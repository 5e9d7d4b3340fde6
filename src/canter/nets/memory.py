"""Recurrent memory: the one place that knows about unrolling, resets and burn-in."""

from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.records import History
from canter.nets.recurrence import recur

MemoryKind = Literal["gru", "lstm"]


class Cell(nn.Module):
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


class GRU(Cell):
    """Cho et al. 2014, in the form of `nn.GRUCell`."""

    gates, states = 3, 1

    def advance(self, x_term: Tensor, h_term: Tensor, state: Tensor) -> Tensor:
        widths = [2 * self.size, self.size]
        gate_x, new_x = x_term.split_with_sizes(widths, -1)
        gate_h, new_h = h_term.split_with_sizes(widths, -1)
        reset, keep = (gate_x + gate_h).sigmoid().chunk(2, -1)
        new = (new_x + reset * new_h).tanh()
        return new + keep * (state - new)


class LSTM(Cell):
    """Hochreiter and Schmidhuber 1997, in the form of `nn.LSTMCell`. The state is the output, then the cell."""

    gates, states = 4, 2

    def advance(self, x_term: Tensor, h_term: Tensor, state: Tensor) -> Tensor:
        write, keep, new, read = (x_term + h_term).chunk(4, -1)
        cell = keep.sigmoid() * state[..., self.size :] + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)


CELLS: dict[MemoryKind, type[Cell]] = {"gru": GRU, "lstm": LSTM}
