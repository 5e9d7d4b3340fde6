"""Ordinary PyTorch compiles to what eager does; each trap runs eagerly, with one warning that says why."""

import copy
import dataclasses
import functools
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from canter.accel import Accelerator
from canter.accel.graph import FUSED_ATTENTION
from canter.core.errors import CanterWarning
from canter.core.marks import tensor_only
from canter.core.random import Random

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Toy(nn.Module):
    """Runs `body(self, x, noise)` as its marked method."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        self.net = nn.Linear(4, 4)
        self.a, self.b = nn.Buffer(torch.arange(4.0)), nn.Buffer(torch.ones(4))
        for name, make in parts.items():
            setattr(self, name, make(self))

    @tensor_only
    def step(self, x, noise):
        return self.body(self, x, noise)

    def descend(self, loss):
        weights = list(self.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
            if gradient is not None:
                weight.data.sub_(gradient, alpha=0.05)
        return loss.detach()


def three_steps(body, parts, accelerator=None):
    """The results, then all that the steps left behind."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    toy, noise, results = Toy(body, **parts), Random(0), []
    for x in torch.randn(3, 5, 4):
        if accelerator is None:
            results.append(copy.deepcopy(toy.step(x, noise)))
        else:
            with accelerator:
                results.append(toy.step(x, noise))
    return results, toy.state_dict(), noise.normal([2]), noise.uniform([2]), torch.rand(2), np.random.rand()


def swap(self, x, noise):
    old = self.a.clone()
    self.a.copy_(self.b)
    self.b.copy_(old)


def shift(self, x, noise):
    self.b.copy_(self.a)
    self.a.add_(x[0])
    return self.a, self.b[1:]  # Views of state, which the next call must not change.


def reverse_in_place(self, x, noise):
    self.a.copy_(self.a.flip(0) + x[0])
    self.b.copy_(self.a)


def write_parts(self, x, noise):
    self.a[:3] += x[0, :3]
    self.a[1:] *= self.b[:3]
    self.b[x[0].argmax()[None]] = 5.0
    return self.a.sum()


def count_through_table(self, x, noise):
    self.count += 1
    return self.a.index_select(0, self.count)


def backward_and_clip(self, x, noise):
    self.net(x).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(self.parameters(), 0.5, foreach=False)
    with torch.no_grad():
        for weight in self.held:
            weight -= weight.grad
    self.zero_grad()
    return norm


def gradient_penalty(self, x, noise):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(self.net(x).tanh().sum(), x, create_graph=True)
    return self.descend(slope.square().mean())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Leaky(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return grad * grad.tolist()[0][0]


def unroll(self, x, noise):
    state = (torch.zeros(1, 4),) * 2
    for row in x[:, None]:
        state = self.cell(self.gru(row, state[0]), tuple(torch.where(row[:, :1] > 0, part, 0) for part in state))
    return self.descend(state[0].sum())


def score(self, x, noise):
    normal, choice = distributions.Normal(self.net(x), self.b), distributions.Categorical(logits=self.net(x))
    return self.descend((normal.log_prob(x).sum(-1) + choice.log_prob(x.argmax(-1)) + choice.entropy()).mean())


def draw(self, x, noise):
    noise.normal([3])
    return noise.uniform([2, 3]), x + noise.normal(x.shape), noise.uniform([]), noise.normal([0]), noise.uniform([5])


def recurrent(self, x, noise):
    return self.descend(self.rnn(x[:, None])[0].sum())


def through_layer(self, x, noise):
    return self.descend((self.layer(self.net(x)) * x).mean())


def convolve(self, x, noise):
    image = x.expand(2, 2, 5, 4).contiguous(memory_format=torch.channels_last)
    return self.descend(F.max_pool2d(self.conv(image).relu(), 2).square().mean())


def attend(self, x, noise):
    """The mask is checked for being causal, and the first step may see nothing."""
    ahead, padding = torch.ones(5, 5, dtype=torch.bool).triu(1), torch.arange(5)[None] < 1
    return self.descend((self.layer(x[None], ahead, padding) * x).mean())


def transformer(dropout):
    return lambda _: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True), 1)


def fit_gaussian(self, x, noise):
    mean, variance = self.net(x), self.net(x).square()
    floored = F.gaussian_nll_loss(mean, x, variance[:, :1], full=True, eps=0.5, reduction="sum")
    return self.descend(F.gaussian_nll_loss(mean, x, variance + 1) + floored / 20)


def hook_on_bias(toy):
    toy.net.bias.register_hook(lambda grad: -2 * grad)


def through_closure(toy):
    return lambda x: toy.net(x)


def stale_gradient(toy):
    toy.net.bias.grad = torch.ones(4)


@dataclasses.dataclass(slots=True)
class Box:
    tensor: torch.Tensor


TABLE = torch.tensor([1.0, 2.0, 3.0, 4.0])
COMPILES = {
    "swap": (swap, {}, []),
    "old value of other state": (shift, {}, []),
    "state read out of step": (reverse_in_place, {}, []),
    "writes to parts": (write_parts, {}, []),
    "counter as index": (count_through_table, {"count": lambda _: nn.Buffer(torch.tensor([0]))}, []),
    "view held apart": (lambda s, x, _: s.part.add_(1).sum() + s.a, {"part": lambda s: s.a[1:3]}, []),
    "plain tensor": (lambda s, x, _: s.plain.add_(x[0]) * 1, {"plain": lambda _: torch.zeros(4)}, []),
    "shared layer": (through_layer, {"layer": lambda s: s.net}, []),
    "held weights": (backward_and_clip, {"held": lambda s: list(s.parameters())}, []),
    "double backward": (gradient_penalty, {}, []),
    "custom function": (lambda s, x, _: s.descend(Reverse.apply(s.net(x)).sum()), {}, []),
    "gradient hook": (lambda s, x, _: s.descend(s.net(x).sum()), {"unused": hook_on_bias}, []),
    "literals and globals": (lambda s, x, _: x * torch.tensor([1, 0, 2, 3]) + TABLE, {}, []),
    "old gradient": (lambda s, x, _: x + s.net.bias.grad, {"unused": stale_gradient}, []),
    "closure": (lambda s, x, _: s.descend(s.call(x).sum()), {"call": through_closure}, []),
    "hidden tensor": (lambda s, x, _: x + s.box.tensor, {"box": lambda _: Box(torch.ones(4))}, []),
    "lock beside it": (lambda s, x, _: x + 1, {"lock": lambda _: threading.Lock()}, []),
    "array read": (lambda s, x, _: x + torch.from_numpy(s.array), {"array": lambda _: np.ones(4)}, []),
    "tensor as number": (lambda s, x, _: x.clamp(-1, s.b[0]).add(x, alpha=s.a[2]), {}, []),
    "cells": (unroll, {"gru": lambda _: nn.GRUCell(4, 4), "cell": lambda _: nn.LSTMCell(4, 4)}, []),
    "lstm": (recurrent, {"rnn": lambda _: nn.LSTM(4, 4)}, []),
    "gru": (recurrent, {"rnn": lambda _: nn.GRU(4, 4)}, []),
    "distributions": (score, {}, []),
    "bfloat16": (lambda s, x, _: x.bfloat16() * 2, {}, ["_to_copy", "clone", "mul"]),
    "noise": (draw, {}, []),
    "dropout": (through_layer, {"layer": lambda _: nn.Sequential(nn.Dropout(), nn.Dropout())}, []),
    "sample": (lambda s, x, _: distributions.Categorical(logits=x).sample(), {}, []),
    "unused sample": (lambda s, x, _: (torch.randn(3), torch.rand(2))[1], {}, []),
    "sort": (lambda s, x, _: s.descend(s.net(x).sort().values[:, 0].sum()), {}, ["sort"]),
    "long stable sort": (lambda s, x, _: x.repeat(1, 70).sort(stable=True).values, {}, ["sort"]),
    "batch norm": (through_layer, {"layer": lambda _: nn.BatchNorm1d(4)}, []),
    "transformer": (attend, {"layer": transformer(0.0)}, []),
    "transformer with dropout": (attend, {"layer": transformer(0.2)}, []),
    "long attention": (
        lambda s, x, _: F.scaled_dot_product_attention(*[x.repeat(1, 1, 103, 1)] * 3),
        {},
        [FUSED_ATTENTION],
    ),
    "gaussian loss": (fit_gaussian, {}, []),
    "convolution": (convolve, {"conv": lambda _: nn.Conv2d(2, 3, 2)}, []),
}


@pytest.mark.parametrize("name", COMPILES)
def test_compiles_and_equals_eager(name):
    body, parts, left_to_pytorch = COMPILES[name]
    accelerator = Accelerator()
    torch.testing.assert_close(three_steps(body, parts, accelerator), three_steps(body, parts))
    assert [program.left_to_pytorch for program in accelerator.programs] == [left_to_pytorch]


def optimise(self, x, noise):
    loss = self.net(x).square().mean()
    for weight, gradient in zip(self.parameters(), torch.autograd.grad(loss, list(self.parameters())), strict=True):
        weight.grad = gradient
    self.optimizer.step()
    self.optimizer.zero_grad()
    return loss.detach()


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "SGD", "NAdam", "Adamax", "Adagrad"])
def test_stock_optimisers_compile(name, lr):
    def make(toy):
        options = {"SGD": {"momentum": 0.9}, "AdamW": {"amsgrad": True}}.get(name, {})
        toy.optimizer = getattr(torch.optim, name)(toy.parameters(), lr=copy.copy(lr), **options)
        optimise(toy, torch.eye(4), None)  # Its state must exist beforehand.
        return toy.optimizer

    accelerator, parts = Accelerator(), {"optimizer": make}
    torch.testing.assert_close(three_steps(optimise, parts, accelerator), three_steps(optimise, parts))
    assert [program.left_to_pytorch for program in accelerator.programs] == [[]]


def rebind(self, x, noise):
    self.a = self.a + 1


def replace_data(self, x, noise):
    self.net.bias.data = self.net.bias.data + 1


def count(self, x, noise):
    self.calls += 1
    return x * (self.calls > 2)


def swallow_refusal(self, x, noise):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def two_views_of_one_array(toy):
    array = np.zeros(4, np.float32)
    return [torch.from_numpy(array), torch.from_numpy(array)]


def bump_array(self, x, noise):
    self.array[0] += 1
    return x * float(self.array[0])


class Address:
    def __init__(self, tensor):
        self.__array_interface__ = {"data": (tensor.data_ptr(), False), "shape": (), "typestr": "f4"}


def write_unseen(size, overwritten, self, x, noise):
    scratch = torch.zeros(size)
    np.asarray(Address(scratch[-1])).fill(3)
    return x * (scratch.add_(1) if overwritten else scratch).sum()


OUTSIDE, TICKS = torch.zeros(()), itertools.count()
VALUE = "Python value"
FALLS_BACK = {
    "item": (lambda s, x, _: x * x.max().item(), {}, VALUE),
    "branch": (lambda s, x, _: x if x.sum() > 0 else -x, {}, VALUE),
    "numpy": (lambda s, x, _: x * float(np.exp(x.numpy()).sum()), {}, VALUE),
    "tolist": (lambda s, x, _: x * x.tolist()[0][0], {}, VALUE),
    "tensor of tensors": (lambda s, x, _: torch.tensor([x[0, 0], x[1, 1]]), {}, VALUE),
    "list of indices": (lambda s, x, _: torch.as_tensor([x.argmax(), x.argmin()]), {}, VALUE),
    "list of flags": (lambda s, x, _: torch.tensor([x.any(), x.max() > 2]), {}, VALUE),
    "old constructor": (lambda s, x, _: torch.FloatTensor([x[0, 0], x[1, 1]]), {}, VALUE),
    "hidden item": (lambda s, x, _: torch.full((2,), x[0, 0]), {}, VALUE),
    "caught refusal": (swallow_refusal, {}, VALUE),
    "value read in backward": (lambda s, x, _: s.descend(Leaky.apply(s.net(x)).square().mean()), {}, VALUE),
    "boolean index": (lambda s, x, _: x[x > 0].sum(), {}, "depends on values"),
    "rebound buffer": (rebind, {}, r"changes self\.a,"),
    "replaced data": (replace_data, {}, r"changes self\.net\.bias"),
    "counter": (count, {"calls": lambda _: 0}, r"changes self\.calls"),
    "log": (lambda s, x, _: s.log.append(1), {"log": lambda _: []}, r"changes self\.log"),
    "array written": (bump_array, {"array": lambda _: np.zeros(1)}, r"changes self\.array"),
    "array written as a tensor": (
        lambda s, x, _: torch.from_numpy(s.array).add_(1) + x,
        {"array": lambda _: np.ones(4)},
        r"changes self\.array",
    ),
    "kept gradient": (lambda s, x, _: s.zero_grad() or s.net(x).sum().backward(), {}, "leaves a gradient"),
    "unseeded generator": (lambda s, x, _: x * (np.random.default_rng().random() < 2), {}, "has no seed"),
    "unseeded in Python": (lambda s, x, _: x * (random.Random().random() < 2), {}, "has no seed"),
    "own generator": (lambda s, x, _: x * (s.rng.random() > 0), {"rng": lambda _: np.random.default_rng(0)}, "rng"),
    "torch generator": (lambda s, x, _: torch.rand(2, generator=s.g), {"g": lambda _: torch.Generator()}, "`self.g`"),
    "np.random": (lambda s, x, _: x * np.random.rand(), {}, "np.random"),
    "rare random branch": (lambda s, x, _: x * (random.random() < 2), {}, "`random`"),
    "global counter": (lambda s, x, _: x.clamp_min(-100 - next(TICKS)), {}, "uses TICKS"),
    "clock": (lambda s, x, _: x.clamp_max(time.time()), {}, "uses time"),
    "global written": (lambda s, x, _: OUTSIDE.add_(1) * 0, {}, "does not hold"),
    "argument written": (lambda s, x, _: s.a.add_(x.mul_(2)[0]) * 1, {}, "changes an argument"),
    "shared array": (lambda s, x, _: s.pair[0].add_(1) + s.pair[1], {"pair": two_views_of_one_array}, "shares"),
    "mode left changed": (lambda s, x, _: s.net.eval()(x).detach(), {}, "switch back"),
    "kept graph": (lambda s, x, _: s.descend(s.row.sum()), {"row": lambda s: s.net.weight[0]}, "Detach it"),
    "unseen write": (functools.partial(write_unseen, 3, True), {}, "did not record"),
    "unseen write, far in": (functools.partial(write_unseen, 9_001, False), {}, "did not record"),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("name", FALLS_BACK)
def test_runs_eagerly_with_one_warning(name):
    body, parts, reason = FALLS_BACK[name]
    accelerator = Accelerator()
    with pytest.warns(CanterWarning, match=rf"Toy\.step runs eagerly.*{reason}") as caught:
        actual = three_steps(body, parts, accelerator)
    assert sum(warning.category is CanterWarning for warning in caught) == 1
    assert accelerator.fallbacks[0].where.startswith(f"{__file__}:")
    assert (accelerator.programs, len(accelerator.fallbacks)) == ([], 1)
    torch.testing.assert_close(actual, three_steps(body, parts), rtol=0, atol=0)
