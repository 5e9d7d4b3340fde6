"""How many passes over memory a graph becomes."""

import copy
import re

import pytest
import torch
from torch import nn

from canter.accel import Accelerator
from canter.accel.bfloat16 import canter_ops
from canter.accel.lower.emit import emit
from canter.accel.lower.loops import LoopNest, Sweep
from canter.accel.lower.lowering import lower
from canter.accel.nesting import Nest
from canter.accel.trace.tracer import Tracer
from canter.core.marks import tensor_only
from canter.nets.optimizers import Adam

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 8))
        self.optimizer = Adam(self.parameters(), 1e-2, eps=1e-3, max_grad_norm=0.1)

    @tensor_only
    def update(self, x):
        self.optimizer.step(self.network(x).square().mean())


def test_clipping_and_adam_take_two_passes_and_gradients_are_made_in_place():
    torch.manual_seed(0)
    learner, x = Learner(), torch.randn(48, 24)
    graph = Tracer(Learner.update, learner, Nest(((x,), ()))).trace().graph
    steps, size = lower(graph).steps, len(learner.optimizer.mean)

    loops = [step.loops[0] if isinstance(step, Sweep) else step for step in steps if isinstance(step, LoopNest | Sweep)]
    assert [loop.reduction for loop in loops if loop.shape == (size,)] == ["sum", None]
    parts = [loop for loop in loops if loop.target.view.buffer.size == size > loop.target.view.numel]
    assert all(loop.reduction for loop in parts)  # The biases' gradients. Nothing is copied there.

    eager = copy.deepcopy(learner)
    for _ in range(3):
        eager.update(x)
        with Accelerator():
            learner.update(x)
    torch.testing.assert_close(learner.state_dict(), eager.state_dict())


class Pairs(nn.Module):
    """For bfloat16, neighbours are paired along the axis that is summed over: a layer's and its gradient's differ."""

    @tensor_only
    def forward(self, x, bias, weight):
        hidden = (x + bias).relu()
        return [canter_ops.bfloat16_product(left, weight) for left in (hidden, x, x.T)]


def test_large_loops_walk_along_memory():
    pairs, inputs = Pairs(), (torch.randn(128, 128), torch.randn(128), torch.randn(128, 128))
    graph = Tracer(Pairs.forward, pairs, Nest((inputs, ()))).trace().graph
    strides = set()
    for step in lower(graph).steps:
        if isinstance(step, LoopNest | Sweep):
            source = emit(step, lambda buffer: buffer).source
            innermost = re.findall(r"for \(int64_t (i\d)", source)[-1]
            strides.update(re.findall(rf"{innermost} \* (\d+)", source))
    assert strides == {"1", "2"}


class Traps(nn.Module):
    """Loops of one shape that must not share a pass, or must store what nothing seems to need."""

    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.arange(36.0).view(6, 6))
        self.register_buffer("b", torch.arange(36.0).view(6, 6).square())

    @tensor_only
    def forward(self, x, index):
        twice, old = 2 * x, self.a.clone()
        self.a.add_(self.b + twice)
        self.b.copy_(old.T - twice)
        half_read = torch.cat([x + 1, twice + 2])[6:] * twice
        picked = torch.stack([x[0, 0] + 1, x[0, 0] + 2]).gather(0, index)
        return twice + twice.T, twice - twice.sum(), twice[1:] * twice[:-1], half_read, picked


def test_merged_loops_equal_eager():
    compiled, eager, accelerator = Traps(), Traps(), Accelerator()
    for x, index in zip(torch.arange(72.0).view(2, 6, 6), torch.tensor([[1], [0]]), strict=True):
        with accelerator:
            results = compiled(x, index)
        torch.testing.assert_close((results, compiled.state_dict()), (eager(x, index), eager.state_dict()))
