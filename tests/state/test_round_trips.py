"""However a module holds its state, one that is built anew is given all of it."""

import collections
import dataclasses
import enum
import functools
import itertools
import json
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from canter.core.errors import CanterWarning
from canter.policies.weights import load_whole, whole_state
from canter.runs.files import load_tree, save_tree
from canter.state.copying import independent_copy
from canter.state.tracked import ENTRIES, tracked, with_notes


@dataclasses.dataclass
class Stats:
    total: float = 0.0


@dataclasses.dataclass(frozen=True)
class Knobs:
    gain: float = 1.0


class Slotted:
    __slots__ = ("count", "late")

    def __init__(self):
        self.count = 0


class Phase(enum.Enum):
    WARM, MAIN = range(2)


class WithExtra(nn.Module):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.lock_count = 0

    def get_extra_state(self):
        return {"count": self.lock_count}

    def set_extra_state(self, state):
        self.lock_count = state["count"]


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Bunch(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Counting(torch.optim.SGD):
    def __init__(self):
        super().__init__([nn.Parameter(torch.ones(1))])
        self.steps = 0


Pair = collections.namedtuple("Pair", "left right")
KNOBS = Knobs()


def counter():
    count = 0

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


def stepped(optimizer):
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def with_scheduler(layer):
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    return [layer, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)]


def schedule(parts):
    stepped(parts[1]), parts[2].step()
    return parts[0].weight.tolist(), parts[1].param_groups[0]["lr"]


def unpersisted():
    module = nn.Module()
    module.register_buffer("noise", torch.randn(3), persistent=False)
    return module


def changed(change):
    return lambda thing: (change(thing), thing)[1]


def same(thing):
    return thing


def doubled(module, inputs, output):
    return 2 * output


def with_hooks(layer):
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda module, args, kwargs: ((3 * args[0],), kwargs), with_kwargs=True)
    layer.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return layer


def gradient(layer):
    return torch.autograd.grad(layer(x := torch.ones(1, 2, requires_grad=True)).square().sum(), x)[0].tolist()


def patched(layer):
    def forward(self, x):
        return x @ self.weight

    layer.forward = types.MethodType(forward, layer)
    return layer


def on_ones(layer):
    return layer(torch.ones(1, 2)).tolist()


# What is built, what training makes of it, and a use of it that shows its state.
HOLDINGS = {
    "tensor": (lambda: torch.randn(2, 3), same, torch.Tensor.tolist),
    "bfloat16": (lambda: torch.randn(3).bfloat16(), torch.Tensor.neg_, torch.Tensor.tolist),
    "bfloat16 layer": (lambda: nn.Linear(2, 2).bfloat16(), same, lambda layer: layer.weight.tolist()),
    "complex": (lambda: torch.randn(2, dtype=torch.cfloat), same, torch.Tensor.tolist),
    "sparse": (lambda: torch.randn(2, 2).to_sparse(), same, lambda x: (x.layout, x.to_dense().tolist())),
    "records": (lambda: np.zeros(2, "f4,2i8"), changed(lambda x: x.fill(1)), repr),
    "bound method": (lambda: random.Random().random, same, lambda x: x()),
    "later lock": (lambda: None, lambda _: {"lock": threading.Lock(), "count": 3}, lambda x: (list(x), x["count"])),
    "expanded": (lambda: torch.randn(1).expand(3), same, torch.Tensor.tolist),
    "transposed later": (lambda: None, lambda _: torch.randn(2, 3).T, lambda x: (x.stride(), x.tolist())),
    "empty, then grown": (lambda: torch.empty(0), lambda x: torch.cat([x, torch.randn(2)]), torch.Tensor.tolist),
    "array": (lambda: np.random.default_rng().normal(size=(2, 2)), same, np.ndarray.tolist),
    "number drawn": (random.random, same, same),
    "numbers drawn": (lambda: random.sample(range(40), random.randint(20, 30)), same, same),
    "odd values": (lambda: 0, lambda _: (float("inf"), b"\0", np.float32(0.1), 2**70, torch.half, {3, 0.5}), repr),
    "text": (lambda: "warm", lambda _: "main", same),
    "enum": (lambda: Phase.WARM, lambda _: Phase.MAIN, same),
    "list that grows": (list, changed(lambda x: x.extend([torch.randn(1), 2.5, [np.ones(2)]])), repr),
    "deque": (lambda: None, lambda _: collections.deque(range(50), 20), lambda x: (x.append(1), repr(x))),
    "counts": (collections.Counter, changed(lambda x: x.update((n, b"k") for n in range(30))), repr),
    "default dict": (lambda: None, lambda _: collections.defaultdict(list, a=[1]), lambda x: (x["b"], repr(x))),
    "entry removed": (lambda: {"a": torch.ones(1), "b": 2}, changed(lambda x: x.pop("a")), repr),
    "named tuple": (lambda: None, lambda _: Pair(torch.randn(1), 3), repr),
    "dataclass": (lambda: [Stats()], changed(lambda x: x.append(Stats(2.0))), repr),
    "frozen default": (lambda: KNOBS, lambda x: dataclasses.replace(x, gain=3.0), lambda x: (x, KNOBS.gain == 1)),
    "namespace": (lambda: types.SimpleNamespace(a=1), changed(lambda x: (delattr(x, "a"), setattr(x, "b", 2))), repr),
    "slots": (Slotted, changed(lambda x: setattr(x, "late", 4)), lambda x: (x.count, x.late)),
    "numpy generator": (np.random.default_rng, same, lambda x: x.random()),
    "later generator": (lambda: None, lambda _: np.random.Generator(np.random.Philox()), lambda x: x.random()),
    "legacy generator": (np.random.RandomState, changed(lambda x: x.randn()), lambda x: x.randn()),
    "python generator": (random.Random, changed(lambda x: x.gauss()), lambda x: x.gauss()),
    "torch generator": (torch.Generator, changed(lambda x: x.seed()), lambda x: torch.rand(1, generator=x).item()),
    "count": (itertools.count, changed(next), next),
    "closure": (counter, changed(lambda x: x()), lambda x: x()),
    "partial": (lambda: functools.partial(torch.add, torch.randn(1)), same, lambda x: x(1).item()),
    "activation": (lambda: torch.tanh, lambda _: nn.functional.relu, same),
    "distribution": (lambda: torch.distributions.Normal(torch.randn(1), 1), same, lambda x: x.mean.item()),
    "layers in a list": (lambda: [nn.Linear(2, 2)], same, lambda x: on_ones(x[0])),
    "buffer that is not persistent": (unpersisted, same, lambda x: (x.noise.tolist(), list(x.state_dict()))),
    "extra state": (WithExtra, changed(lambda x: x.set_extra_state({"count": 2})), lambda x: x.get_extra_state()),
    "mode": (nn.Dropout, nn.Module.eval, lambda x: x.training),
    "frozen": (lambda: nn.Linear(2, 2), lambda x: x.requires_grad_(False), lambda x: x.bias.requires_grad),
    "gradient": (lambda: nn.Linear(2, 2), changed(lambda x: x.bias.sum().backward()), lambda x: x.bias.grad.tolist()),
    "wider layer": (lambda: nn.Linear(2, 2), lambda _: nn.Linear(2, 5), lambda x: (repr(x), on_ones(x))),
    "other layers": (lambda: nn.Linear(2, 2), lambda x: nn.Sequential(x, nn.Tanh(), nn.Linear(2, 1)), on_ones),
    "layer removed": (lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), changed(lambda x: x.pop(1)), on_ones),
    "new recurrent layer": (lambda: None, lambda _: nn.GRU(2, 2), lambda x: x(torch.ones(1, 2))[0].tolist()),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), changed(on_ones), on_ones),
    "later spectral norm": (lambda: nn.Linear(2, 2), nn.utils.parametrizations.spectral_norm, on_ones),
    "weight norm removed": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda x: nn.utils.parametrize.remove_parametrizations(x, "weight"),
        lambda x: (type(x), on_ones(x)),
    ),
    "other hooks": (lambda: nn.Linear(2, 2), with_hooks, gradient),
    "method bound by hand": (lambda: nn.Linear(2, 2), patched, on_ones),
    "dotted dict": (lambda: Dotted(a=Dotted(b=1)), changed(lambda x: x.a.update(b=2)), lambda x: x.a.b),
    "dict as attributes": (lambda: Bunch(a=1), changed(lambda x: x.update(a=2)), lambda x: (x.update(a=x.a + 1), x.a)),
    "proxy": (lambda: Proxy(Stats()), changed(lambda x: setattr(x.inner, "total", 2)), lambda x: x.total),
    "own optimiser": (Counting, changed(lambda x: setattr(x, "steps", 3)), lambda x: x.steps),
    "attribute of a weight": (
        lambda: nn.Linear(2, 2),
        changed(lambda x: setattr(x.bias, "mask", torch.randn(2))),
        lambda x: x.bias.mask.tolist(),
    ),
    "array of objects": (lambda: np.zeros(3, object), changed(lambda x: x.__setitem__(1, [torch.randn(1), 2])), repr),
    "later array of objects": (lambda: None, lambda _: np.array([Stats(1.0), None]), repr),
    "hook": (lambda: nn.Linear(2, 2), changed(lambda x: x.register_forward_hook(doubled)), on_ones),
    "scheduler": (lambda: with_scheduler(nn.Linear(2, 1)), changed(schedule), schedule),
    "later scheduler": (lambda: None, lambda _: changed(schedule)(with_scheduler(nn.Linear(2, 1))), schedule),
    "alias": (lambda: [0, 0], lambda _: [torch.zeros(1)] * 2, lambda x: (x[0].add_(1), x[1].item())[1]),
    "alias undone": (lambda: [[]] * 2, lambda x: [x[0], [1]], lambda x: (x[0].append(2), repr(x))),
    "view": (lambda: None, lambda _: [x := torch.randn(4), x[1:3]], lambda x: (x[0].mul_(2), x[1].tolist())[1]),
    "cycle": (list, changed(lambda x: x.append(x)), lambda x: x[0] is x),
}


class Holder(nn.Module):
    def __init__(self, thing):
        super().__init__()
        self.thing = thing

    def may_make(self):
        """An enum's members and a function's lambdas are known only if its code leads to them."""
        return Phase, with_scheduler, with_hooks, patched


def built(thing):
    tracked(holder := Holder(thing))
    return holder


def trained(name):
    build, train, _ = HOLDINGS[name]
    holder = built(build())
    thing = train(holder.thing)
    del holder.thing
    holder.thing = thing
    return holder


@pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")
@pytest.mark.parametrize("name", HOLDINGS)
def test_it_comes_back_from_a_file_and_from_that_ones_file(name, tmp_path):
    build, _, use = HOLDINGS[name]
    original = latest = trained(name)
    for _ in range(2):
        save_tree(tmp_path / "file", whole_state(latest), "state")
        load_whole(latest := built(build()), load_tree(tmp_path / "file", "state"))
    assert [use(latest.thing) for _ in range(2)] == [use(original.thing) for _ in range(2)]


@pytest.mark.parametrize("name", sorted(HOLDINGS.keys() - {"gradient"}))
def test_a_copy_is_equal_and_independent(name):
    twin, use = independent_copy(original := trained(name)), HOLDINGS[name][2]
    assert [use(twin.thing) for _ in range(2)] == [use(original.thing) for _ in range(2)]


def test_tensors_and_containers_are_filled_in_place():
    original, new = (built({"x": torch.randn(2), "y": [np.random.default_rng().random(2)]}) for _ in range(2))
    table, address, array = new.thing, new.thing["x"].data_ptr(), new.thing["y"][0]
    load_whole(new, whole_state(original))
    assert (new.thing is table, table["x"].data_ptr(), table["y"][0] is array) == (True, address, True)
    assert array.tolist() == original.thing["y"][0].tolist()


def test_files_locks_and_text_are_left_as_they_were_built(tmp_path):
    with (tmp_path / "a").open("w") as first, (tmp_path / "b").open("w") as second:
        original, new = (built({"log": each, "lock": threading.Lock(), "name": each.name}) for each in (first, second))
        load_whole(new, whole_state(original))
        assert (new.thing["log"], new.thing["name"]) == (second, second.name)
        assert independent_copy(original).thing["log"] is first


@pytest.mark.parametrize(
    ("kind", "name"),
    [("code", "os:system"), ("code", "torch:load"), ("object", "subprocess:Popen"), ("object", "this:Anything")],
)
def test_nothing_is_imported_or_made_because_a_file_names_it(kind, name):
    state = with_notes({}, places={"self.thing": {"kind": kind, "name": name}})
    with pytest.warns(CanterWarning, match="not exact.*self.thing"):
        load_whole(holder := built(1), state)
    assert (holder.thing, "this" in sys.modules) == (1, False)


@pytest.mark.parametrize(
    "entry", [{}, 3, {"kind": "tensor", "at": 0, "shape": [10**12], "dtype": ["dtype", "torch.int8"]}]
)
def test_entries_that_make_no_sense_are_refused(entry):
    state = {ENTRIES: np.frombuffer(json.dumps({"places": {"self.thing": entry}}).encode(), np.uint8)}
    with pytest.raises(ValueError, match="make no sense"):
        load_whole(built(1), state | {"$data": np.zeros(4, np.uint8)})
