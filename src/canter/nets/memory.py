"""Recurrent memory: the one place that knows about unrolling, resets and burn-in."""

from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.records import History
from canter.nets.recurrence import recur

MemoryKind = Literal["gru", "lstm"]


class Cell(nn.Module):
    """A recurrent cell whose state is one tensor, [..., state_size]. Its output is the first `size` of that.

    The gates are fed by a drive from the input and an echo of the last output. Both are separate from `advance`,
    so that a whole sequence needs only one product for its drives.
    """

    gates: int
    states: int

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, self.states * size
        self.from_input = nn.Linear(inputs, self.gates * size)
        self.from_state = nn.Linear(size, self.gates * size)

    def advance(self, drive: Tensor, echo: Tensor, state: Tensor) -> Tensor:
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

    def advance(self, drive: Tensor, echo: Tensor, state: Tensor) -> Tensor:
        widths = [2 * self.size, self.size]
        gate_drive, new_drive = drive.split_with_sizes(widths, -1)
        gate_echo, new_echo = echo.split_with_sizes(widths, -1)
        reset, keep = (gate_drive + gate_echo).sigmoid().chunk(2, -1)
        new = (new_drive + reset * new_echo).tanh()
        return new + keep * (state - new)


class LSTM(Cell):
    """Hochreiter and Schmidhuber 1997, in the form of `nn.LSTMCell`. The state is the output, then the cell."""

    gates, states = 4, 2

    def advance(self, drive: Tensor, echo: Tensor, state: Tensor) -> Tensor:
        write, keep, new, read = (drive + echo).chunk(4, -1)
        cell = keep.sigmoid() * state[..., self.size :] + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)


CELLS: dict[MemoryKind, type[Cell]] = {"gru": GRU, "lstm": LSTM}
