"""Signatures, changes after compiling, failures, and what the accelerator leaves alone."""

import copy
import dataclasses
import os
import subprocess
import sys
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from canter.accel import Accelerator
from canter.accel.cpu import accelerator
from canter.accel.cpu.compiler import Compiler, find_compiler
from canter.accel.cpu.program import TraceCache
from canter.accel.lower.operations import RULES
from canter.core.errors import CanterWarning
from canter.core.marks import active_engine, tensor_only
from canter.core.random import Random

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")

SCALE = [1.0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    parts: dict
    factor: float = 1


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.gain, self.unused = 2.0, 0
        self.total = nn.Buffer(torch.zeros(3))

    @tensor_only
    def forward(self, x):
        return self.net(x) * self.gain * SCALE[0]

    @tensor_only
    def normalize(self, x):
        return self.norm(self(x))

    @tensor_only
    def both(self, record, offset=0):
        difference = self(record.parts["x"]) - 2 * self(record.parts["y"])
        return Record(parts=OrderedDict(out=[Pair(difference * record.factor + offset, None)]), factor=3)

    @tensor_only
    def accumulate(self, x):
        self.total += 1
        return x + self.total


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model()


@pytest.fixture
def engine():
    return Accelerator()


def assert_as_eager(engine, method, *args, **kwargs):
    twin, twin_args = copy.deepcopy((method.__self__, args))
    expected = getattr(twin, method.__name__)(*twin_args, **kwargs)
    with engine:
        actual = method(*args, **kwargs)
    if isinstance(expected, Record):
        assert (actual.factor, type(actual.parts), type(actual.parts["out"][0])) == (3, OrderedDict, Pair)
        actual, expected = actual.parts, expected.parts
    torch.testing.assert_close((actual, method.__self__.state_dict()), (expected, twin.state_dict()))


def test_each_shape_and_stride_gets_its_own_program(engine, model):
    x = torch.randn(3, 3)
    for argument in (x, torch.randn(3, 3), x.T, torch.randn(5, 3), x, torch.randn(4, 3)[1:]):
        assert_as_eager(engine, model.forward, argument)
    assert [program.name for program in engine.programs] == ["Model.forward"] * 3
    assert "Model.forward: 4 operations, none left to PyTorch" in engine.report()


def test_the_same_argument_may_be_refilled_or_edited(engine, model):
    array = np.ones((3, 3), np.float32)
    record = Record(parts={"x": torch.from_numpy(array), "y": torch.randn(3, 3)})
    edits = [
        lambda: None,
        lambda: array.put([1, 5], 7),
        lambda: record.parts.update(y=torch.randn(3, 3)),
        lambda: record.parts["y"].set_(torch.randn(3, 3)),
        lambda: record.parts["y"].t_(),
    ]
    for edit in edits:
        edit()
        assert_as_eager(engine, model.both, record)
    assert len(engine.programs) == 2


def test_constants_and_keywords_are_part_of_the_signature(engine, model):
    parts = {"x": torch.randn(3, 3), "y": torch.randn(3, 3)}
    assert_as_eager(engine, model.both, Record(parts=parts))
    assert_as_eager(engine, model.both, Record(parts=parts, factor=2))
    assert_as_eager(engine, model.both, Record(parts=parts), offset=torch.tensor(4.0))
    assert_as_eager(engine, model.both, Record(parts=dict(reversed(parts.items()))))


def test_a_tensor_given_twice_is_computed_once(engine, model):
    x = torch.randn(3, 3)
    assert_as_eager(engine, model.both, Record(parts={"x": x, "y": x}))
    assert_as_eager(engine, model.both, Record(parts={"x": x, "y": x + 1}))
    shared, separate = engine.programs
    assert separate.operations - shared.operations == 3


def test_state_given_as_an_argument_is_seen_to_change(engine, model):
    for argument in (torch.ones(3), model.total, torch.ones(3)):
        assert_as_eager(engine, model.accumulate, argument)


def test_each_mode_has_its_own_program(engine, model):
    x = torch.randn(4, 3)
    for switch in (model.train, model.eval, model.norm.train, model.eval):
        switch()
        assert_as_eager(engine, model.normalize, x)
    assert [program.name for program in engine.programs] == ["Model.normalize"] * 2  # Only the norm's matters.


def test_replaced_state_is_noticed_at_once(engine, model):
    x = torch.randn(3, 3)
    changes = [
        lambda: model.load_state_dict(Model().state_dict()),
        lambda: model.load_state_dict(Model().state_dict(), assign=True),
        lambda: setattr(model.net.bias, "data", torch.randn(3)),
        lambda: model.double().float().net.weight.detach().add_(1),
        lambda: model.share_memory().net.weight.detach().add_(1),
    ]
    for change in changes:
        change()
        assert_as_eager(engine, model.forward, x)


def test_only_a_change_that_matters_is_compiled_again(engine, model):
    x = torch.randn(3, 3)
    changes = [("unused", 0, 1), ("unused", 1, 1), ("gain", 3.0, 2), ("gain", 4.0, 2), ("net", nn.Linear(3, 3), 2)]
    for name, value, programs in [*changes, ("net", nn.Linear(3, 3, bias=False), 3)]:
        setattr(model, name, value)
        assert_as_eager(engine, model.forward, x)
        assert len(engine.programs) == programs


def test_retracing_finds_a_patch_to_pytorch(engine, model, monkeypatch):
    x = torch.randn(3, 3)
    assert_as_eager(engine, model.forward, x)
    monkeypatch.setattr(nn.functional, "linear", lambda x, weight, bias: x @ weight)
    engine.recheck(retrace=True)
    assert_as_eager(engine, model.forward, x)


def test_endless_recompiling_ends(engine, model, monkeypatch):
    monkeypatch.setattr(accelerator._CompiledMethod, "max_signatures", 1)
    assert_as_eager(engine, model.forward, torch.randn(3, 3))
    with pytest.warns(CanterWarning, match="shapes of its arguments"):
        assert_as_eager(engine, model.forward, torch.randn(5, 3))


def test_the_users_own_exception_surfaces(engine, model):
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught, engine:
        model(torch.randn(3, 7))
    assert "forward" in [entry.name for entry in caught.traceback]
    assert caught.value.__context__ is None
    assert active_engine.get() is None
    assert_as_eager(engine, model.forward, torch.randn(3, 3))
    assert (len(engine.programs), engine.fallbacks) == (1, [])


def test_an_argument_of_another_kind_is_explained(engine, model):
    with pytest.warns(CanterWarning, match="takes or returns a set"):
        assert_as_eager(engine, model.both, Record(parts={"x": torch.ones(3), "y": torch.ones(3), "z": {1}}))


def test_other_devices_run_eagerly_in_silence(engine, model):
    with engine:
        assert model.to("meta")(torch.ones(2, 3, device="meta")).shape == (2, 3)
    assert engine.report() == ""


def test_a_wrong_build_is_caught(engine, model, monkeypatch):
    monkeypatch.setitem(RULES, "mul", lambda b, out, x, other: b.map("{0} * {1} * 1.01f", x, other, out=out))
    with pytest.warns(CanterWarning, match="differs from PyTorch's"):
        assert_as_eager(engine, model.forward, torch.randn(11, 3))


def test_no_compiler_warns_once(model, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert find_compiler() is None
    engine = Accelerator()
    with pytest.warns(CanterWarning, match=r"no C compiler.*canter\[compiler\]"):
        assert_as_eager(engine, model.forward, torch.randn(3, 3))
    assert_as_eager(engine, model.accumulate, torch.randn(3))
    assert len(engine.fallbacks) == 2


def test_a_compiler_that_fails_later_is_quoted(model):
    engine = Accelerator(compiler=Compiler((sys.executable, "-c", "raise SystemExit('out of order')")))
    with pytest.warns(CanterWarning, match="failed: out of order"):
        assert_as_eager(engine, model.forward, torch.randn(3, 3))


class Actor(nn.Module):
    def __init__(self, obs, action):
        super().__init__()
        self.obs, self.action = nn.Buffer(torch.from_numpy(obs)), nn.Buffer(torch.from_numpy(action))

    @tensor_only
    def act(self, random):
        self.action.copy_((self.obs + random.uniform(self.obs.shape)).argmax(-1))


def test_buffers_on_numpy_arrays_are_read_and_written_where_they_lie(engine):
    obs, action, random = np.zeros((2, 3), np.float32), np.zeros(2, np.int64), Random(0)
    actor = Actor(obs, action)
    for best in ([2, 0], [1, 2], [0, 1]):
        obs[:] = 5 * np.eye(3)[best]
        with engine:
            assert actor.act(random) is None
        assert action.tolist() == best


LEARNING = """
import hashlib, torch
from torch import nn
from canter.accel import Accelerator
from canter.core.marks import tensor_only

class Learner(nn.Sequential):
    @tensor_only
    def update(self, x):
        loss = self(x).logsumexp(-1).square().mean()
        for weight, gradient in zip(self.parameters(), torch.autograd.grad(loss, [*self.parameters()])):
            weight.data.sub_(gradient, alpha=0.01 / 3)

def learn(misalignment, restart):
    torch.manual_seed(0)
    learner = Learner(nn.Linear(131, 259), nn.Tanh(), nn.Dropout(), nn.Linear(259, 21))
    x = torch.empty(130 * 131 + 9)[misalignment:][: 130 * 131].view(130, 131).copy_(torch.randn(130, 131))
    for step in range(6):
        engine = Accelerator() if step in (0, restart) else engine
        with engine:
            learner.update(x)
    assert len(engine.programs) == 1
    return hashlib.sha256(nn.utils.parameters_to_vector(learner.parameters()).detach().numpy()).hexdigest()
"""
IN_A_NEW_PROCESS = """
import os, random, sys, warnings
import numpy as np, threadpoolctl

def global_state():
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    validates = torch.distributions.Distribution._validate_args
    return random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ), warnings.filters[:], pools, validates

torch.set_num_threads(1)
before = global_state()
print(learn(misalignment=3, restart=3))
assert global_state() == before
assert not {"torch._dynamo", "sympy", "scipy"} & set(sys.modules)
"""


def test_another_process_gets_the_same_bits_and_keeps_its_global_state(tmp_path):
    """It has its input at another alignment, and compiles anew halfway, as a resumed run does."""
    exec(LEARNING, here := {"__name__": __name__})
    env = os.environ | {"PYTHONHASHSEED": "3", "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", LEARNING + IN_A_NEW_PROCESS], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == here["learn"](misalignment=0, restart=0)
    assert list(tmp_path.iterdir()) == []


def test_a_promise_spares_only_the_checks_of_code_that_is_not_the_users(engine, model):
    layer, x = nn.PReLU(init=1), -torch.ones(3)

    def results():
        with engine:
            return -engine.call(nn.PReLU.forward, layer, (x,), {})[0].item(), model(x)

    engine.assume_unchanged()
    for _ in range(3):
        results()
    layer.weight.data, model.gain = torch.tensor([0.25]), 0.0
    assert (results()[0], results()[1].any()) == (1, False)
    engine.recheck()
    assert results()[0] == 0.25
    engine.expect_changes()
    layer.weight.data = torch.tensor([0.5])
    assert results()[0] == 0.5


def test_keywords_are_told_apart_in_a_repeated_call(engine, model):
    record = Record(parts={"x": torch.randn(3, 3), "y": torch.randn(3, 3)})
    for offset in (1, 1, 2, 2, 1):
        assert_as_eager(engine, model.both, record, offset=offset)


def test_modules_share_a_trace_only_where_nothing_but_tensors_differs():
    traces, x = TraceCache(), torch.randn(3, 3)

    def compilations(**attributes):
        model, engine = Model(), Accelerator(traces)
        for name, value in attributes.items():
            setattr(model, name, value)
        assert_as_eager(engine, model.forward, x)
        return len(engine.programs)

    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    assert [compilations(), compilations()] == [1, 0]
    assert [compilations(gain=3.0), compilations(unused=1), compilations(net=Negated(3, 3))] == [1, 0, 1]
