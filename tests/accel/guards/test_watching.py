"""Whatever a method reads in Python is current at every call, and whatever else it does happens once a call."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import logging
import math
import operator
import os
import queue
import signal
import sys
import types
import weakref
from math import cos

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from outcomes import no_stray_warnings
from scenarios import Toy, play
from tape import TapeCuda
from torch import nn
from torch.nn.utils import parametrize

from canter.accel import Accelerator
from canter.accel.base import MAX_MISSES
from canter.accel.cuda.graphs import CudaGraphs
from canter.accel.guards import quick_check
from canter.core.errors import CanterWarning
from canter.core.marks import tensor_only

pytestmark = no_stray_warnings

GAIN, CALLS = 1.0, 0


def results(scenario, accelerator=None, calls=5):
    global GAIN, CALLS
    GAIN, CALLS = 1.0, 0
    return play(scenario, accelerator, calls)


def in_table(table):
    def register(scenario):
        table[scenario.__name__] = scenario
        return scenario

    return register


# Each of these changes a number at every call. That takes one program with the number in it, and one with an input.

NUMBERS = {}
number = in_table(NUMBERS)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float


@number
def attribute_of_a_layer():
    toy = Toy(lambda s, x: x * s.net[0].gain)
    toy.net[0].gain = 1.0
    return toy, lambda i: setattr(toy.net[0], "gain", i / 3)


@number
def deep_inside():
    deep = types.SimpleNamespace(table={"a": [collections.deque([Slotted(1.0)])]})
    return Toy(lambda s, x: x * s.deep.table["a"][0][0].value, deep=deep), lambda i: setattr(
        deep.table["a"][0][0], "value", i / 3
    )


@number
def replaced_record():
    toy = Toy(lambda s, x: x * s.record.value + s.pair[1], record=Frozen(1.0), pair=(0, 1))
    return toy, lambda i: vars(toy).update(record=Frozen(i / 3), pair=(0, i + 1))


@number
def class_attribute():
    class Base:
        gain = 1.0

    class Helper(Base):
        @property
        def twice(self):
            return 2 * super().gain

    return Toy(lambda s, x: x * s.helper.twice, helper=Helper()), lambda i: setattr(Base, "gain", i / 3)


@number
def global_variable():
    return Toy(lambda s, x: x / GAIN), lambda i: globals().update(GAIN=i + 1.0)


@number
def another_module():
    config = types.ModuleType("config")
    exec("gain = 1.0\ndef twice(): return 2 * gain", vars(config))
    return Toy(lambda s, x: config.gain - x * config.twice()), lambda i: setattr(config, "gain", i / 3)


@number
def parsed_flags():
    flags = argparse.Namespace(gain=1.0)
    return Toy(lambda s, x: flags.gain * x + s.table["gain"], table=vars(flags)), lambda i: setattr(
        flags, "gain", i / 3
    )


@number
def dict_of_attributes():
    flags = types.SimpleNamespace(gain=1.0)
    toy = Toy(lambda s, x: s.flags.gain * x + s.table["gain"], flags=flags, table=vars(flags))
    return toy, lambda i: setattr(flags, "gain", i / 3)


@number
def closure():
    gain = 1

    def change(i):
        nonlocal gain
        gain += i

    return Toy(lambda s, x: torch.stack([row * gain for row in x])), change


@number
def new_closure():
    def scaling(gain):
        return lambda s, x: x * gain

    toy = Toy(scaling(1.0))
    return toy, lambda i: setattr(toy, "body", scaling(i / 3))


@number
def default_and_partial():
    box = [1.0]

    def body(s, x, box=box, *, shift):
        return x * box[0] + shift

    toy = Toy(functools.partial(body, shift=0.0))
    return toy, lambda i: (box.__setitem__(0, i / 3), toy.body.keywords.update(shift=i / 7))


@number
def by_reflection():
    config = types.SimpleNamespace(gain_a=1.0)
    return Toy(lambda s, x: x * getattr(config, "gain_" + s.which), which="a"), lambda i: setattr(
        config, "gain_a", i / 3
    )


def unnamed(read):
    def scenario():
        config = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0))
        return Toy(lambda s, x: x * read(config)), lambda i: setattr(config.inner, "gain", i / 3)

    return scenario


def matched(config):
    match config:
        case types.SimpleNamespace(inner=types.SimpleNamespace(gain=gain)):
            return gain


NUMBERS |= {"by_a_getter": unnamed(operator.attrgetter("inner.gain")), "by_a_pattern": unnamed(matched)}


@number
def weak_reference():
    class Holder:
        gain = 1.0

    holder = Holder()
    return Toy(lambda s, x: x * s.ref().gain, ref=weakref.ref(holder)), lambda i: setattr(type(holder), "gain", i / 3)


@number
def refilled_array():
    array = np.ones(3)

    def body(s, x):
        return (
            x * float(array[0]) + array[1:].sum() + torch.tensor(array, dtype=torch.float32) + torch.from_numpy(array)
        )

    return Toy(body), lambda i: array.put([0, 2], i / 3)


@number
def numpy_scalar():
    toy = Toy(lambda s, x: np.clip(np.exp(-s.t), 0, 2) * x, t=np.float32(0))
    return toy, lambda i: setattr(toy, "t", np.float32(i))


@number
def python_arithmetic():
    def body(s, x):
        assert isinstance(s.t, int)
        return x * max(0.01, math.exp(-s.t / 10)) + cos(s.t) ** 2 + int(s.t / 2) - round(abs(s.t) * 0.3) * (s.t % 3)

    toy = Toy(body, t=0)
    return toy, lambda i: setattr(toy, "t", i)


@number
def arguments_of_operations():
    def body(s, x):
        a = s.a
        sums = x.clamp(-a, a) + x.lerp(-x, a) + x.add(x, alpha=a) + torch.where(x > a, a, x) + x.abs() ** a + a**x
        filled = torch.full_like(x, a) + torch.tensor([a, 1, 2 * a]) + x.masked_fill(x < 0, a) + x.sum() * a
        return sums + filled + torch.distributions.Normal(x, a).log_prob(2 * x), {"a": a / 2, "count": 3}

    toy = Toy(body, a=0.9)
    return toy, lambda i: setattr(toy, "a", i / 7)


@number
def in_a_backward_pass():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.strength * grad

    toy = Toy(lambda s, x: torch.autograd.grad(Reverse.apply(s.net(x)).sum(), s.net[0].bias)[0])
    return toy, lambda i: setattr(Reverse, "strength", i / 3)


@number
def in_a_hook():
    toy = Toy(lambda s, x: s.net(x).detach(), gain=1.0)
    toy.net[0].register_forward_hook(lambda layer, inputs, output: output * toy.gain)
    return toy, lambda i: setattr(toy, "gain", i / 3)


def scheduled(optimizer, scheduler):
    def scenario():
        def body(s, x):
            s.net(x).square().sum().backward()
            s.optimizer.step()
            s.optimizer.zero_grad()
            return s.net[0].weight.detach().clone()

        toy = Toy(body)
        toy.optimizer = optimizer(toy.parameters(), lr=0.1)
        schedule = scheduler(toy.optimizer)
        body(toy, torch.eye(3))  # Makes its state.
        return toy, lambda i: schedule.step()

    return scenario


SCHEDULERS = torch.optim.lr_scheduler
NUMBERS["one_cycle"] = scheduled(torch.optim.AdamW, lambda each: SCHEDULERS.OneCycleLR(each, 0.1, total_steps=9))
NUMBERS["cyclic"] = scheduled(torch.optim.SGD, lambda each: SCHEDULERS.CyclicLR(each, 0.01, 0.1, step_size_up=3))
NUMBERS["lambda"] = scheduled(torch.optim.RMSprop, lambda each: SCHEDULERS.LambdaLR(each, lambda step: 0.5**step))


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_keeps_changing_becomes_an_input(name):
    accelerator = Accelerator()
    torch.testing.assert_close(results(NUMBERS[name], accelerator), results(NUMBERS[name]))
    assert len(accelerator.programs) == 2


@pytest.mark.parametrize("name", ["deep_inside", "global_variable", "python_arithmetic", "in_a_hook"])
def test_so_it_does_in_a_cuda_graph(name):
    graphs = CudaGraphs(TapeCuda())
    torch.testing.assert_close(results(NUMBERS[name], graphs), results(NUMBERS[name]))
    assert len(graphs.programs) == 2


def test_an_input_gives_the_same_bits_as_a_constant():
    toy, change = arguments_of_operations()
    x, lifting = torch.randn(2, 3), Accelerator()
    for i in range(1, 4):
        change(i)
        with lifting:
            lifted = toy.step(x)
    with Accelerator():
        torch.testing.assert_close(lifted, toy.step(x), rtol=0, atol=0)


def test_a_number_among_the_arguments_becomes_an_input():
    class Scaling(nn.Module):
        @tensor_only
        def forward(self, x, by):
            return x * by["gain"]

    with Accelerator() as accelerator:
        module = Scaling()
        assert [module(torch.ones(()), by={"gain": i / 2}).item() for i in range(40)] == [i / 2 for i in range(40)]
    assert len(accelerator.programs) == 2


# Each of these changes something else, and needs this many programs.

STRUCTURES = {}


def needs(programs):
    def register(scenario):
        STRUCTURES[scenario.__name__] = scenario, programs

    return register


@needs(1)
def what_it_does_not_read():
    toy = Toy(lambda s, x: s.net(x).detach().log1p(), log=[], forward_calls=0)
    return toy, lambda i: (toy.log.append(i), setattr(toy, "forward_calls", i), setattr(toy, f"new{i}", object()))


@needs(1)
def like_layer():
    toy = Toy(Toy.gradient)
    return toy, lambda i: toy.net.__setitem__(0, nn.Linear(3, 3))


@needs(1)
def like_tensor():
    toy = Toy(lambda s, x: x * s.mean + s.total.add_(1), mean=torch.ones(3), total=torch.zeros(()))
    return toy, lambda i: vars(toy).update(mean=toy.mean * 0.5 + i, total=toy.total * 2)


@needs(1)
def other_memory():
    toy = Toy(Toy.gradient)
    return toy, lambda i: setattr(toy.net[0].weight, "data", torch.randn(3, 3))


@needs(2)
def other_strides():
    toy = Toy(Toy.gradient)
    return toy, lambda i: setattr(toy.net[0].weight, "data", toy.net[0].weight.data.T)


@needs(2)
def tensors_that_come_to_be_one():
    toy = Toy(lambda s, x: s.a.add_(1) + s.b, a=torch.zeros(3), b=torch.zeros(3))
    return toy, lambda i: setattr(toy, "b", toy.a if i > 2 else torch.ones(3))


@needs(2)
def flag():
    toy = Toy(lambda s, x: x if s.flag else -x, flag=True)
    return toy, lambda i: setattr(toy, "flag", not toy.flag)


@needs(2)
def enumeration():
    mode = enum.Enum("Mode", "PLAIN NEGATED")
    toy = Toy(lambda s, x: x if s.mode is mode.PLAIN else -x, mode=mode.PLAIN)
    return toy, lambda i: setattr(toy, "mode", mode.NEGATED if i == 3 else mode.PLAIN)


@needs(3)
def threshold():
    toy = Toy(lambda s, x: x if s.t < 3 else -x, t=0)
    return toy, lambda i: setattr(toy, "t", i)


@needs(2)
def attribute_that_appears():
    toy = Toy(lambda s, x: x * getattr(s, "late", 1))
    return toy, lambda i: i == 3 and setattr(toy, "late", 5)


@needs(2)
def shadowed_class_attribute():
    class Config:
        gain = 1

    config = Config()
    return Toy(lambda s, x: x * config.gain), lambda i: i == 3 and setattr(config, "gain", 2)


@needs(2)
def key_that_appears():
    table = {}
    return Toy(lambda s, x: x * table.get("gain", 1)), lambda i: i == 3 and table.update(gain=3)


@needs(2)
def reordered_dict():
    table = collections.OrderedDict(a=2, b=3)
    return Toy(lambda s, x: x * next(iter(table.values()))), lambda i: i == 3 and table.move_to_end("a")


@needs(2)
def member_of_a_set():
    options = set()
    return Toy(lambda s, x: -x if "negate" in options else x), lambda i: i == 3 and options.add("negate")


@needs(2)
def appended_layer():
    toy = Toy(Toy.gradient)
    return toy, lambda i: i == 3 and toy.net.append(nn.Tanh())


@needs(2)
def option_of_a_layer():
    toy = Toy(Toy.gradient)
    return toy, lambda i: i == 3 and setattr(toy.net[1], "negative_slope", 0.5)


@needs(2)
def patched_forward():
    toy = Toy(Toy.gradient)
    return toy, lambda i: i == 3 and setattr(toy.net[1], "forward", torch.sin)


@needs(2)
def swapped_class():
    toy = Toy(Toy.gradient)
    return toy, lambda i: i == 3 and setattr(toy.net[1], "__class__", nn.Tanh)


@needs(2)
def patched_method():
    class Helper:
        def __call__(self, x):
            return x

    return Toy(
        lambda s, x: s.helper(x), helper=Helper()
    ), lambda i: i == 3 and setattr(Helper, "__call__", lambda _, x: -x)


@needs(2)
def parametrised():
    toy = Toy(Toy.gradient)
    return toy, lambda i: i == 3 and parametrize.register_parametrization(toy.net[0], "weight", nn.Tanh())


@needs(2)
def frozen_weight():
    def body(s, x):
        return torch.cat([weight.detach().flatten() for weight in s.parameters() if weight.requires_grad])

    toy = Toy(body)
    return toy, lambda i: i == 3 and toy.net[0].weight.requires_grad_(False)


def hooked(register, programs=2):
    def scenario():
        toy, handles = Toy(Toy.gradient), []
        return toy, lambda i: handles.append(register(toy)) if i == 2 else i == 4 and handles.pop().remove()

    return scenario, programs


STRUCTURES |= {
    "forward_hook": hooked(lambda toy: toy.net[0].register_forward_hook(lambda layer, inputs, output: -output)),
    "pre_hook": hooked(lambda toy: toy.net.register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])),
    "gradient_hook": hooked(lambda toy: toy.net[0].bias.register_hook(lambda grad: grad.clamp(max=0)), 3),
    "hook_on_every_module": hooked(lambda toy: nn.modules.module.register_module_forward_hook(lambda *each: -each[2])),
}


@pytest.fixture(params=["in C", "in Python"])
def either_check(request, monkeypatch):
    if request.param == "in Python":  # As on the newest Pythons, and for a PyTorch that lays tensors out otherwise.
        monkeypatch.setattr(quick_check, "_address_of_slot", lambda owner, name: None)
        monkeypatch.setattr(quick_check, "_address_of_fields", lambda owner: None)
        monkeypatch.setattr(quick_check, "_address_of_version", lambda table: None)
        monkeypatch.setattr(quick_check, "_address_of_layout", lambda tensor: None)


@pytest.mark.parametrize("name", STRUCTURES)
def test_any_other_change_is_followed_at_once(name, either_check):
    (scenario, programs), accelerator = STRUCTURES[name], Accelerator()
    torch.testing.assert_close(results(scenario, accelerator), results(scenario))
    assert len(accelerator.programs) == programs


@pytest.mark.parametrize("name", ["like_layer", "other_strides", "key_that_appears", "swapped_class", "forward_hook"])
def test_so_it_is_by_a_cuda_graph(name):
    scenario, _ = STRUCTURES[name]
    torch.testing.assert_close(results(scenario, CudaGraphs(TapeCuda())), results(scenario))


def test_the_words_of_a_tensor_are_found():
    tensor = torch.zeros(4, 6)[1:, ::2]
    *pointers, offset, axes, rows, columns, row_stride, column_stride = map(
        quick_check._read_word, quick_check._address_of_layout(tensor)
    )
    assert pointers[-1] == tensor.untyped_storage().data_ptr()
    assert (offset, axes, rows, columns, row_stride, column_stride) == (6, 2, 3, 3, 6, 2)


def test_a_number_that_cannot_be_an_input_ends_in_eager_calls():
    def scenario():
        toy = Toy(lambda s, x: F.hardshrink(x, s.threshold), threshold=0.0)
        return toy, lambda i: setattr(toy, "threshold", i / 10)

    accelerator, line = Accelerator(), scenario.__code__.co_firstlineno + 1
    with pytest.warns(CanterWarning, match=rf"self\.threshold keeps changing.*test_watching\.py:{line}$"):
        found = results(scenario, accelerator, calls=MAX_MISSES + 5)
    torch.testing.assert_close(found, results(scenario, calls=MAX_MISSES + 5))
    resumed = Accelerator()
    resumed.histories.load_state_dict(accelerator.histories.state_dict())
    with pytest.warns(CanterWarning, match="keeps changing"):
        results(scenario, resumed)
    assert resumed.programs == []


def test_code_that_asks_for_a_numbers_type_gets_the_number():
    def scenario():
        toy = Toy(lambda s, x: x * s.gain if type(s.gain) is float else -x, gain=1.0)
        return toy, lambda i: setattr(toy, "gain", i / 3)

    torch.testing.assert_close(results(scenario, Accelerator(), calls=3), results(scenario, calls=3))


# Each of these has a side effect on the marked line. It gives its module, and a function that reads the effect.

EFFECTS = {}
effect = in_table(EFFECTS)


@effect
def global_counter():
    def body(s, x):
        global CALLS
        CALLS += 1  # Here.
        return x * CALLS

    return Toy(body), lambda: CALLS


@effect
def list_in_a_hook():
    seen, toy = [], Toy(Toy.gradient)
    toy.net.register_forward_hook(lambda layer, inputs, output: seen.append(output.detach()))  # Here.
    return toy, lambda: seen


@effect
def method_as_a_hook():
    def body(s, x):
        s.net[0].bias.register_hook(seen.append)  # Here.
        return s.gradient(x)

    seen = []
    return Toy(body), lambda: seen


@effect
def closure_variable():
    last = None

    def body(s, x):
        nonlocal last
        last = x.sum()  # Here.
        return x

    return Toy(body), lambda: last


@effect
def attribute_of_another_object():
    def body(s, x):
        y = x + 1
        stats.last = y  # Here.
        return y

    stats = types.SimpleNamespace()
    return Toy(body), lambda: stats.last


@effect
def class_counter():
    class Stats:
        calls = 0

    def body(s, x):
        Stats.calls += 1  # Here.
        return x

    return Toy(body), lambda: Stats.calls


@effect
def counter_and_weights():
    def body(s, x):
        s.net[0].bias.data.add_(1)
        counts["calls"] += 1  # Here.
        return s.net(x).detach()

    counts = collections.Counter()
    return Toy(body), lambda: counts["calls"]


@effect
def array():
    def body(s, x):
        visits[0] += 1  # Here.
        return x

    visits = np.zeros(2)
    return Toy(body), lambda: visits


@effect
def file():
    out = io.StringIO()
    return Toy(lambda s, x: x * out.write("called")), lambda: len(out.getvalue())  # Here.


@effect
def printing():
    def body(s, x):
        try:
            print("called", file=s.out)  # Here.
        except Exception:
            s.out.write("failed")
        return x

    toy = Toy(body, out=io.StringIO())
    return toy, lambda: len(toy.out.getvalue())


@effect
def logger():
    log, out = logging.Logger("effects"), io.StringIO()
    log.addHandler(logging.StreamHandler(out))
    return Toy(lambda s, x: log.error("called") or x), lambda: len(out.getvalue())  # Here.


@effect
def threads_queue():
    items = queue.Queue()
    return Toy(lambda s, x: items.put(1) or x), items.qsize  # Here.


@effect
def saved_tensor():
    def body(s, x):
        torch.save(torch.ones(1), f"saved-{x.shape[0]}.pt")  # Here.
        return x

    return Toy(body), lambda: len(os.listdir())


@effect
def generator_function():
    gains = (i / 2 for i in range(99))
    return Toy(lambda s, x: x * next(gains)), lambda: next(gains)  # Here.


@effect
def fresh_generator():
    return Toy(lambda s, x: x * (np.random.default_rng().random() < 2)), lambda: 0  # Here.


@effect
def local_import():
    def body(s, x):
        import time  # Here.

        return x * (time.time() > 0)

    return Toy(body), lambda: 0


@effect
def cached_object():
    config = functools.cache(lambda toy: types.SimpleNamespace(gain=1))
    return Toy(lambda s, x: x * config(s).gain), lambda: 0  # Here.


@pytest.mark.parametrize("name", EFFECTS)
def test_a_side_effect_happens_once_a_call_and_its_line_is_named(name):
    def outcome(accelerator):
        made = []
        found = results(lambda: (made.append(EFFECTS[name]()) or made[0][0], lambda i: None), accelerator, calls=3)
        return found, made[0][1]()

    accelerator = Accelerator()
    with pytest.warns(CanterWarning, match="runs eagerly") as caught:
        actual = outcome(accelerator)
    torch.testing.assert_close(actual, outcome(None), rtol=0, atol=0)
    path, _, line = str(caught.pop().message).rpartition(" See ")[2].rpartition(":")
    with open(path) as source:
        assert (path, source.readlines()[int(line) - 1].endswith("# Here.\n"), len(caught)) == (__file__, True, 0)


def test_a_project_in_a_folder_of_packages_is_not_taken_for_an_installed_one(tmp_path):
    source = "def body(toy, x):\n    _items.put(1)\n    return x * 2"
    namespace = {"__name__": "project", "_items": queue.Queue()}
    exec(compile(source, tmp_path / "my-packages" / "project.py", "exec"), namespace)
    with pytest.warns(CanterWarning, match=r"_items.*project\.py:2$"):
        results(lambda: (Toy(namespace["body"]), lambda i: None), Accelerator())
    assert namespace["_items"].qsize() == 5


def test_one_line_gets_one_notice_whichever_methods_run_it():
    first, _ = global_counter()
    second = type("Other", (Toy,), {})(first.body)
    with Accelerator() as accelerator, pytest.warns(CanterWarning) as caught:
        first.step(torch.ones(3)), second.step(torch.ones(3))
    assert (len(caught), len(accelerator.fallbacks)) == (1, 2)


def test_a_signal_during_a_trace_is_handled_for_good():
    stops = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: stops.append(number))
    toy = Toy(lambda s, x: s.net(x).detach())
    toy.net.register_forward_pre_hook(lambda layer, inputs: None)
    original = nn.functional.leaky_relu
    try:  # PyTorch's functions are not watched, so this stands for a signal that comes while one of them runs.
        nn.functional.leaky_relu = types.FunctionType(
            (lambda x, *_: raise_signal(SIGUSR1) or x).__code__,  # noqa: F821
            {"__name__": "torch.stand_in", "raise_signal": signal.raise_signal, "SIGUSR1": signal.SIGUSR1},
        )
        with Accelerator() as accelerator:
            toy.step(torch.ones(3))
    finally:
        nn.functional.leaky_relu = original
        signal.signal(signal.SIGUSR1, before)
    assert (len(stops), len(accelerator.programs)) == (2, 1)


def test_a_debugger_and_the_class_of_modules_are_left_as_they_were():
    def tracer(frame, event, arg):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        results(global_variable, Accelerator())
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert "__getattribute__" not in vars(nn.Module)
    assert (globals()["math"].__name__, "float" in globals(), type(GAIN)) == ("math", False, float)
