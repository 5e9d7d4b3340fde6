"""Ordinary Python that looks as if it could not be compiled, and is."""

import collections
import enum
import functools
import importlib.util
import logging
import random
import signal
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from outcomes import no_stray_warnings
from scenarios import Toy, play
from torch import nn

from canter.accel import Accelerator
from canter.core.errors import CanterWarning
from canter.nets.torch_optimizers import TorchOptimizer

pytestmark = no_stray_warnings


def programs_for(scenario, calls=4):
    accelerator = Accelerator()
    torch.testing.assert_close(play(scenario, accelerator, calls), play(scenario, calls=calls))
    return len(accelerator.programs)


def clipped(toy, y, limit):
    y.square().sum().backward(retain_graph=True)
    nn.utils.clip_grad_norm_(toy.parameters(), limit)
    nn.utils.clip_grad_value_(toy.parameters(), limit / 2)
    gradient = toy.net[0].weight.grad
    toy.zero_grad()
    return y * gradient.sum()


def asks_for_types(toy, y, g):
    kind = type(g)
    whole = np.array([1.5, 2.5]).astype(int).sum()
    return (y * g * whole).to(float) if kind is float and type(toy.net[0].in_features) is int else -y


# Each is a function of a layer's output and a number that keeps changing.
WANT_A_NUMBER = {
    "dropout": lambda s, y, g: (
        F.dropout(y.T, g).T + F.dropout2d(y[..., None, None], g)[..., 0, 0] + F.dropout(y, g, False)
    ),
    "noise": lambda s, y, g: y * torch.normal(y, g).detach() * torch.ones(3).bernoulli_(g) + torch.normal(g, g, (3,)),
    "noise in place": lambda s, y, g: y * torch.ones(3).normal_(1, g) + torch.ones(3).uniform_(-g, g),
    "losses": lambda s, y, g: F.huber_loss(y, -y, delta=g) + F.smooth_l1_loss(y, -y, beta=g, reduction="none"),
    "activations": lambda s, y, g: F.leaky_relu(y, g) + F.elu(y, g) + F.hardtanh(y, -g, g) + F.softplus(y, g, 0.1),
    "temperature": lambda s, y, g: F.gumbel_softmax(y, tau=g) * y % g,
    "lists": lambda s, y, g: sum(torch._foreach_lerp([y, -y], [y * y, y], g)),
    "clipping": clipped,
    "types": asks_for_types,
}


@pytest.mark.parametrize("name", WANT_A_NUMBER)
def test_a_number_is_an_input_where_pytorch_or_python_wants_a_real_one(name):
    def body(toy, x):
        result = WANT_A_NUMBER[name](toy, toy.net[0](x), toy.g)
        return result.detach(), torch.autograd.grad(result.sum(), toy.net[0].weight)

    def scenario():
        toy = Toy(body, g=0.5)
        return toy, lambda i: setattr(toy, "g", 0.5 * 0.8**i)

    assert programs_for(scenario) == 2


class Box:
    gain = 1.0

    @functools.cached_property
    def table(self):
        return torch.arange(3.0)


def member():
    return enum.Enum("Mode", "FAST SLOW").FAST


# How to make a holder, reach the object in it, and read that.
HOLDERS = {
    "set": (lambda: {Box()}, lambda held: next(iter(held))),
    "frozen set": (lambda: frozenset({Box()}), lambda held: next(iter(held))),
    "mapping proxy": (lambda: types.MappingProxyType({"a": Box()}), lambda held: held["a"]),
    "enumeration": (member, lambda held: held),
    "cached function": (lambda: functools.cache(lambda size: Box()), lambda held: held(3)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_an_object_is_watched_in_whatever_holds_it(name):
    make, reach = HOLDERS[name]

    def scenario():
        toy = Toy(lambda s, x: x * reach(s.held).gain, held=make())
        reach(toy.held).gain = 1.0
        return toy, lambda i: setattr(reach(toy.held), "gain", i / 3)

    assert programs_for(scenario) == 2


SWAPS = {
    "__dict__": (Box, lambda s, x: x * s.held.gain, lambda held: setattr(held, "__dict__", {"gain": 2.0})),
    "__code__": (
        lambda: lambda x: x,
        lambda s, x: s.held(x) * 2,
        lambda held: setattr(held, "__code__", (lambda x: -x).__code__),
    ),
    "NumPy's object": (
        lambda: np.poly1d([1.0, 2.0]),
        lambda s, x: x * s.held(2.0),
        lambda held: held.__setitem__(0, 5),
    ),
}


@pytest.mark.parametrize("name", SWAPS)
def test_the_insides_of_an_object_are_followed(name):
    make, body, change = SWAPS[name]

    def scenario():
        toy = Toy(body, held=make())
        return toy, lambda i: i == 2 and change(toy.held)

    assert programs_for(scenario) == 2


def test_a_cache_that_is_cleared_is_filled_again():
    def scenario():
        box = Box()
        table = functools.cache(lambda size: torch.full((size,), box.gain))
        return Toy(lambda s, x: x * table(3)), lambda i: (setattr(box, "gain", i / 3), i % 2 and table.cache_clear())

    assert programs_for(scenario) == 1


def test_a_cache_that_is_filled_at_random_leaves_the_draws_as_they_were():
    def scenario():
        table = functools.cache(lambda size: torch.randn(size))
        return Toy(lambda s, x: x * table(3) + torch.randn(3)), lambda i: None

    with pytest.warns(CanterWarning, match="at random"):
        programs_for(scenario)


PACKAGE = """
import datetime, keyword, functools
WRITERS = {datetime.date: str}  # It cannot be watched, and is not read.
_gain, _seen = 1.0, {}
_parse = functools.lru_cache(lambda pattern: [len(word) for word in pattern.split() if not keyword.iskeyword(word)])
def scale(x, pattern):
    return x * _gain * _seen.setdefault(type(x), 2) * sum(_parse(pattern)) * getattr(x, "ndim")
"""


def test_an_installed_package_has_its_settings_watched_and_its_caches_left_to_fill(tmp_path, monkeypatch):
    (path := tmp_path / "site-packages" / "helpers.py").parent.mkdir()
    path.write_text(PACKAGE)

    def scenario():
        spec = importlib.util.spec_from_file_location("helpers", path)
        monkeypatch.setitem(sys.modules, "helpers", helpers := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(helpers)
        return Toy(lambda s, x: helpers.scale(x, "a bc")), lambda i: setattr(helpers, "_gain", i / 3)

    assert programs_for(scenario, calls=1) == 1
    assert programs_for(scenario) == 2


def test_the_last_nine_programs_are_kept():
    modes = "abcdefghi" + "ha"  # Using a recent one must not push the oldest out.

    def scenario():
        toy = Toy(lambda s, x: x * 2 if s.mode else x, mode=modes[0])
        return toy, lambda i: setattr(toy, "mode", modes[i])

    assert programs_for(scenario, calls=len(modes)) == 9


def lazily(toy, x):
    if toy.held is None:
        toy.held = torch.randn(3)
    return x * toy.held


def optimising(toy, x):
    toy.held = toy.held or torch.optim.Adam(toy.parameters(), 0.1)
    toy.net(x).sum().backward()
    toy.held.step()
    toy.held.zero_grad()
    return toy.net(x).detach()


def accumulating(toy, x):
    toy.net(x).sum().backward()
    return toy.net[0].bias.grad.clone()


PURE_ENOUGH = {
    "attribute made on first use": (lazily, lambda: None),
    "optimiser made on first use": (optimising, lambda: None),
    "gradient made on first use": (accumulating, lambda: None),
    "cached property": (lambda s, x: x * s.held.table, Box),
    "default item": (lambda s, x: x + s.held["a"], lambda: collections.defaultdict(float)),
    "seeded generators": (lambda s, x: x[:, np.random.default_rng(0).permutation(3)] * random.Random(1).random(), Box),
    "unused entries": (
        lambda s, x: x * s.held["gain"],
        lambda: {"gain": 2, "log": logging.getLogger(), "rng": np.random.default_rng(0), "lock": threading.Lock()},
    ),
}


@pytest.mark.parametrize("name", PURE_ENOUGH)
def test_code_that_repeats_itself_is_compiled(name):
    body, make = PURE_ENOUGH[name]
    assert programs_for(lambda: (Toy(body, held=make()), lambda i: None)) == 1


@pytest.mark.parametrize(
    ("make", "body"),
    [
        (lambda: {"rng": np.random.default_rng(0)}, lambda s, x: x * s.held["rng"].random()),
        (lambda: [iter(range(9))], lambda s, x: x * next(s.held[0])),
        (lambda: [torch.Generator().manual_seed(0)], lambda s, x: x * torch.rand(3, generator=s.held[0])),
        (lambda: np.array([Box()]), lambda s, x: x * s.held[0].gain),
    ],
)
def test_an_entry_that_cannot_be_watched_is_refused_once_it_is_used(make, body):
    with pytest.warns(CanterWarning, match=r"self\.held.*test_staying_compiled\.py"):
        assert programs_for(lambda: (Toy(body, held=make()), lambda i: None)) == 0


def test_a_call_that_prints_once_in_a_while_is_the_only_eager_one(capsys):
    def body(toy, x):
        if toy.calls % 3 == 2:
            print("due")
        return x * toy.calls

    def scenario():
        toy = Toy(body, calls=0)
        return toy, lambda i: setattr(toy, "calls", i)

    assert programs_for(scenario, calls=7) == 2
    assert capsys.readouterr().out == "due\n" * 4


@pytest.mark.parametrize(
    "reset",
    [
        lambda state: state.clear(),
        lambda state: state.pop(next(iter(state))),
        lambda state: [each.update(exp_avg=torch.zeros_like(each["exp_avg"])) for each in state.values()],
    ],
)
def test_a_reset_of_an_adapted_optimisers_state_takes_effect(reset):
    def body(toy, x):
        toy.net(x).square().sum().backward()
        toy.optimizer.step()
        toy.zero_grad()
        return toy.net(x).detach()

    def scenario(adapt):
        toy = Toy(body)
        toy.optimizer = adapt(torch.optim.Adam(toy.parameters(), 0.1))
        return toy, lambda i: i == 2 and reset(toy.optimizer.state)

    adapted, stock = (functools.partial(scenario, adapt) for adapt in (TorchOptimizer, lambda inner: inner))
    torch.testing.assert_close(play(adapted, Accelerator()), play(stock))


def test_ctrl_c_waits_until_a_trace_has_put_everything_back(monkeypatch):
    def interrupted_at_once(tracer):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        sys.settrace(tracer)

    toy, tracer = Toy(lambda s, x: x * s.count.add_(1), count=torch.zeros(())), sys.gettrace()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(sys, "settrace", interrupted_at_once)
    try:
        with pytest.raises(KeyboardInterrupt), Accelerator():
            toy.step(torch.ones(3))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (toy.count, sys.gettrace(), "__getattribute__" in vars(nn.Module)) == (0, tracer, False)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_long_product_is_as_accurate_as_a_short_one(shape):
    left, right = torch.full((*shape, 4, 2**18 + 5), 0.1), torch.arange(1.0, 6).expand(*shape, 2**18 + 5, 5)
    with Accelerator():
        result = Toy(lambda s, x: x @ s.right, right=right).step(left)
    torch.testing.assert_close(result.double(), left.double() @ right.double(), rtol=4e-6, atol=0)
