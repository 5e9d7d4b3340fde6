"""Recurrent memory: the one place that knows about unrolling, resets and burn-in."""

from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.records import History

MemoryKind = Literal["gru", "lstm"]


class Cell(nn.Module):
    """A recurrent cell whose state is one tensor, [..., state_size]. Its output is the first `size` of that.

    The input's part of the gates is separate from `step`, so that a whole sequence needs only one product.
    """

    gates: int
    states: int

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, self.states * size
        self.from_input = nn.Linear(inputs, self.gates * size)
        self.from_state = nn.Linear(size, self.gates * size)

    def step(self, drive: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        return self.step(self.from_input(x), state)

    def unroll(self, x: Tensor, history: History, key: str) -> Tensor:
        """The state after each observation of the history. [S, B, inputs] -> [S, B, state_size]."""
        stored, states = history.carry[key], []
        state = stored[0]
        for t, drive in enumerate(self.from_input(x).unbind()):
            state = self.step(drive, torch.where(history.linked[t, :, None], state, stored[t]))
            if t < history.burn_in:
                state = state.detach()
            states.append(state)
        return torch.stack(states)


class GRU(Cell):
    """Cho et al. 2014, in the form of `nn.GRUCell`."""

    gates, states = 3, 1

    def step(self, drive: Tensor, state: Tensor) -> Tensor:
        widths = [2 * self.size, self.size]
        gate_drive, new_drive = drive.split_with_sizes(widths, -1)
        gate_echo, new_echo = self.from_state(state).split(widths, -1)
        reset, keep = (gate_drive + gate_echo).sigmoid().chunk(2, -1)
        new: Tensor = (new_drive + reset * new_echo).tanh()
        return new + keep * (state - new)  # type: ignore[no-any-return]


class LSTM(Cell):
    """Hochreiter and Schmidhuber 1997, in the form of `nn.LSTMCell`. The state is the output, then the cell."""

    gates, states = 4, 2

    def step(self, drive: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        write, keep, new, read = (drive + self.from_state(output)).chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)


CELLS: dict[MemoryKind, type[Cell]] = {"gru": GRU, "lstm": LSTM}
