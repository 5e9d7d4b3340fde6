"""A recurrence compiled as a loop, against the same one run step by step."""

import ctypes
import os
import shlex
import subprocess

import pytest
import torch
from torch import nn

from canter.accel import Accelerator
from canter.accel.cpu.compiler import find_compiler
from canter.core.marks import tensor_only
from canter.core.records import History
from canter.maths.losses import per_sample_gradients
from canter.nets.memory import GRU, LSTM

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Unrolls(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(3, 20)

    @tensor_only
    def gradients(self, x, history, penalty=False):
        x = x.detach().requires_grad_()
        states = self.cell.unroll(x, history, "state")
        loss = (states.square() * torch.arange(len(x))[:, None, None]).mean()
        if penalty:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return states.detach(), torch.autograd.grad(loss, [x, *self.parameters()])

    @tensor_only
    def per_stream(self, x, history):
        return per_sample_gradients(self.cell.unroll(x, history, "state")[-1, :3, 0], list(self.parameters()))

    @tensor_only
    def states(self, x, history):
        with torch.no_grad():
            return self.cell.unroll(x, history, "state")


class Unusual(GRU):
    def advance(self, x_term, h_term, state):
        return super().advance(x_term, h_term, state).sinh() / 2  # No rule lowers this.


def compare(cell, method, steps, burn_in=0, **options):
    """Gives what was compiled."""
    torch.manual_seed(0)
    module, accelerator = Unrolls(cell), Accelerator()
    for _ in range(2):
        stored, linked = torch.randn(steps, 18, module.cell.state_size), torch.rand(steps, 18) < 0.8
        history = History(leaves={}, carry={"state": stored}, linked=linked, burn_in=burn_in)
        x = torch.randn(steps, 18, 3)
        with accelerator:
            found = getattr(module, method)(x, history, **options)
        torch.testing.assert_close(found, getattr(module, method)(x, history, **options), rtol=1e-4, atol=2e-6)
    (program,) = accelerator.programs
    return program


@pytest.mark.parametrize(("cell", "burn_in"), [(GRU, 2), (LSTM, 0)])
def test_states_and_gradients_equal_eager_and_the_graph_does_not_grow(cell, burn_in):
    short, long = (compare(cell, "gradients", steps, burn_in) for steps in (4, 24))
    assert short.operations == long.operations
    assert long.left_to_pytorch == []


def test_gradients_through_time_can_be_differentiated_again_and_batched():
    compare(GRU, "gradients", 2, penalty=True)
    compare(GRU, "per_stream", 2)


def test_a_step_that_cannot_be_lowered_leaves_the_loop_to_pytorch():
    assert compare(Unusual, "states", 3).left_to_pytorch == ["scan"]


@pytest.mark.skipif(os.name != "posix", reason="Only there do libraries share their names.")
def test_the_loop_calls_no_function_of_another_library(tmp_path, monkeypatch):
    path, source = tmp_path / "simulator.so", "int run(void) { return 0; }"
    subprocess.run(
        [*find_compiler().command, "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True
    )
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    monkeypatch.setenv("CC", shlex.join([*find_compiler().command, "-DBUILT_ANEW"]))
    compare(GRU, "states", 3)
