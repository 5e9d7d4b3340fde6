"""The engine for GPUs. Each test runs on a CPU with a tape for a graph, and on CUDA itself where there is one."""

import copy

import numpy as np
import pytest
import torch
from outcomes import no_stray_warnings
from tape import TapeCuda
from torch import nn

from canter.accel import engine
from canter.accel.cuda.capture_check import check_capture
from canter.accel.cuda.graphs import CudaGraphs
from canter.accel.graph import NotCompilableError
from canter.accel.nesting import Nest
from canter.core.errors import CanterWarning
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.nets.optimizers import Adam

pytestmark = no_stray_warnings

SCALE = [1.0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        self.lr = nn.Parameter(torch.tensor(0.1), requires_grad=False)
        self.optimizer = Adam(self.net.parameters(), self.lr)
        self.total, self.gain, self.calls = nn.Buffer(torch.zeros(3)), 2.0, 0

    @tensor_only
    def update(self, batch, random):
        noise = random.normal(batch["x"].shape) * random.uniform(()) + random.normal((3,))
        loss = (self.net(batch["x"] + noise) - batch["y"]).square().mean()
        self.optimizer.step(loss)
        return {"loss": loss, "count": self.optimizer.count + 0}

    @tensor_only
    def add(self, x, times=1):
        return self.total.add_(x * times * self.gain * SCALE[0])

    @tensor_only
    def run(self, function, x):
        return FUNCTIONS[function](self, x)


def count_calls(model, x):
    model.calls += 1
    return x


FUNCTIONS = {
    "into a Python value": lambda model, x: model.total.add_(1) * x.sum().item(),
    "depends on values": lambda model, x: x[x > 0],
    "changes self.calls": count_calls,
    "changes an argument": lambda model, x: x.add_(1),
    "np.random": lambda model, x: x * (np.random.random() > 2),
    "on the CPU: constant": lambda model, x: x + torch.arange(3).to(x),
    "on the CPU: attribute": lambda model, x: x * (2 * model.on_host),
    "on the CPU: draw": lambda model, x: x * torch.rand(()),
    "on the CPU: result": lambda model, x: x.cpu(),
    "fine": lambda model, x: torch.where(x > 0, x, 1.0) * torch.tensor(2.0),
}


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def device(request, gpu):
    return gpu if request.param else "cpu"


@pytest.fixture
def graphs(device):
    return CudaGraphs(TapeCuda() if device == "cpu" else engine.Cuda(device))


def test_updates_equal_eager_ones_in_weights_noise_and_results(graphs, device):
    def train(model):
        torch.manual_seed(0)
        random, data, results = Random(0, device=device), Random(1, device=device), []
        for step in range(4):
            model.lr.fill_(0.1 / (1 + step))
            results.append(model.update({"x": data.normal((5, 3)), "y": data.normal((5, 3))}, random))
        return results, model.state_dict(), torch.rand(3, device=device), random.normal((2,)), random.uniform((2,))

    model = Model().to(device)
    expected = train(copy.deepcopy(model))
    with graphs:
        found = train(model)
    assert [program.name for program in graphs.programs] == ["Model.update"]
    assert [result["count"].item() for result in found[0]] == [1, 2, 3, 4]
    torch.testing.assert_close(found, expected)


def test_each_shape_and_kind_of_call_has_a_graph_of_its_own(graphs, device):
    model, x = Model().to(device), torch.ones(3, device=device)
    with graphs:
        totals = [model.add(x), model.add(x[:1]), model.add(x, times=3), model.eval().add(x), model.add(2 * x)]
    assert [total[0].item() for total in totals] == [2, 4, 10, 12, 16]
    assert len(graphs.programs) == 3


def test_changes_to_the_module_and_to_globals_are_followed(graphs, device, monkeypatch):
    model, x = Model().to(device), torch.ones(3, device=device)
    with graphs:
        model.add(x)
        model.total = torch.full_like(x, 10)
        assert model.add(x)[0] == model.total[0] == 12
        for gain, total in ((1.0, 13), (3.0, 16), (0.0, 16)):
            model.gain = gain
            assert (model.add(x)[0], len(graphs.programs)) == (total, 3)
        model.gain = 1.0
        monkeypatch.setitem(globals(), "SCALE", [5.0])
        assert model.add(x)[0] == 21


@pytest.mark.parametrize("reason", list(FUNCTIONS)[:5])
def test_what_a_graph_cannot_repeat_runs_eagerly_with_one_warning(graphs, device, reason):
    def thrice(model):
        x = torch.tensor([1.0, -1.0, 2.0], device=device)
        return [model.run(reason, x).clone() for _ in range(3)], model.total, model.calls

    expected = thrice(Model().to(device))
    with graphs, pytest.warns(CanterWarning, match=reason) as warnings:
        found = thrice(Model().to(device))
    assert (len(warnings), graphs.programs) == (1, [])
    torch.testing.assert_close(found, expected)


WAITING = {
    "sample": lambda model, x: torch.distributions.Normal(x, x, validate_args=False).sample(),
    "cholesky": lambda model, x: torch.linalg.cholesky(x.diag()),
    "solve": lambda model, x: torch.linalg.solve(x.diag(), x),
}


@pytest.mark.parametrize("name", WAITING)
def test_an_operation_that_waits_inside_runs_eagerly(graphs, device, monkeypatch, name):
    monkeypatch.setitem(FUNCTIONS, name, WAITING[name])
    with graphs, pytest.warns(CanterWarning, match="waits for the device"):
        Model().to(device).run(name, torch.ones(3, device=device))


@pytest.mark.cuda
def test_cuda_itself_tells_of_a_wait_that_is_not_listed(monkeypatch):
    monkeypatch.setattr("canter.accel.cuda.capture_check._CHECKS_VALUES", ())
    monkeypatch.setitem(FUNCTIONS, "sample", WAITING["sample"])
    with CudaGraphs(engine.Cuda("cuda")), pytest.warns(CanterWarning, match="waits for the device"):
        Model().cuda().run("sample", torch.ones(3, device="cuda"))
    assert torch.cuda.get_sync_debug_mode() == 0


def test_a_global_that_changes_at_each_call_is_noticed(graphs, device, monkeypatch):
    counter = iter(range(100))
    monkeypatch.setitem(FUNCTIONS, "counts", lambda model, x: x * next(counter))
    with graphs, pytest.warns(CanterWarning, match="uses counter"):
        Model().to(device).run("counts", torch.ones(3, device=device))


def test_a_mode_that_is_left_changed_is_changed_at_every_call(graphs, device, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "switches", lambda model, x: model.eval().total + x)
    model, x = Model().to(device), torch.ones(3, device=device)
    with graphs, pytest.warns(CanterWarning, match="does not switch back"):
        model.run("switches", x)
    with graphs:
        model.train().run("switches", x)
    assert not model.training


def test_a_number_among_the_arguments_becomes_an_input(graphs, device):
    model, x = Model().to(device), torch.ones(3, device=device)
    with graphs:
        totals = [model.add(x, times) for times in range(20)]
    assert (totals[-1][0], len(graphs.programs)) == (2 * sum(range(20)), 2)


def test_shapes_that_never_repeat_end_in_eager_calls(graphs, device):
    model, x = Model().to(device), torch.ones(20, device=device)
    with graphs, pytest.warns(CanterWarning, match="over 16 programs"):
        results = [model.run("fine", x[:length]) for length in range(1, 20)]
    assert results[-1].tolist() == [2] * 19


def test_a_capture_that_fails_costs_a_warning_and_no_update():
    class Failing(TapeCuda):
        def capture(self, work):
            raise RuntimeError("out of memory")

    model = Model()
    with CudaGraphs(Failing()), pytest.warns(CanterWarning, match="raised RuntimeError: out of memory") as warnings:
        assert [model.add(torch.ones(3))[0].item() for _ in range(2)] == [2, 4]
    assert len(warnings) == 1


def test_a_fault_of_the_method_itself_is_raised_as_it_is(graphs, device):
    with graphs, pytest.raises(RuntimeError, match="size of tensor"):
        Model().to(device).add(torch.ones(2, device=device))


def test_a_module_on_another_device_runs_eagerly_and_quietly():
    with CudaGraphs(TapeCuda("meta")) as graphs:
        assert Model().add(torch.ones(3)).tolist() == [2, 2, 2]
    assert graphs.programs == graphs.fallbacks == []


@pytest.mark.parametrize("name", list(FUNCTIONS)[5:])
def test_tensors_on_the_host_are_refused_but_for_lone_constants(name):
    model, meta = nn.Module(), torch.device("meta")
    model.on_host, arguments = torch.tensor(1.0), Nest(((torch.ones(3, device=meta),), ()))
    if name == "fine":
        assert check_capture(FUNCTIONS[name], model, arguments, meta).operations
    else:
        with pytest.raises(NotCompilableError, match="on the CPU"):
            check_capture(FUNCTIONS[name], model, arguments, meta)


@pytest.mark.parametrize("function", [lambda model, x: x[[0, 2]], lambda model, x: x + x.new_tensor([1, 2, 3])])
def test_a_tensor_made_from_a_list_shows_on_the_meta_device_as_one_from_outside(function):
    meta = torch.device("meta")
    with pytest.raises(NotCompilableError, match="cannot follow"):
        check_capture(function, nn.Module(), Nest(((torch.ones(3, device=meta),), ())), meta)
