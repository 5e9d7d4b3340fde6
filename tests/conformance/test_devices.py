"""Acting and updates stay on their device, and graphs of them compute what eager code does."""

import copy

import numpy as np
import pytest
import torch
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings
from tape import TapeCuda

import canter
from canter.accel import engine
from canter.accel.cuda.capture_check import check_capture
from canter.accel.cuda.graphs import CudaGraphs
from canter.accel.nesting import Nest, assembler
from canter.core.marks import active_engine
from canter.policies.steps import PolicySteps
from canter.training.sources.collector import Actor

pytestmark = no_stray_warnings

META = torch.device("meta")
SHORT = {"steps": 96, "lr": 1e-3, "eval_episodes": 1}


class Witness(canter.Callback):
    def on_end(self, training):
        self.graphs = training.engine.accelerator


class OnMeta(CudaGraphs):
    """Runs eagerly, after a dry run of each method once on the device that has no data, which none can read."""

    def __init__(self):
        super().__init__(TapeCuda())
        self.checked = set()

    def call(self, function, module, args, kwargs):
        token = active_engine.set(None)
        try:
            if (name := f"{type(module).__name__}.{function.__name__}") not in self.checked:
                self.checked.add(name)
                arguments = Nest.of_call(args, kwargs)
                moved = [leaf.to(META) if isinstance(leaf, torch.Tensor) else leaf for leaf in arguments.leaves]
                check_capture(function, on_meta(module), Nest(assembler(arguments.structure)(moved)), META)
            return function(module, *args, **kwargs)
        finally:
            active_engine.reset(token)


def on_meta(module):
    """Parameters keep their identity, as they do on the way to a GPU."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return copy.deepcopy(module).to(META)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.fixture
def use_engine(monkeypatch):
    """Gives runs on the CPU this engine, and the way of acting that a GPU has."""

    def use(graphs):
        monkeypatch.setattr(Actor, "step", Actor.step_on_device)
        monkeypatch.setattr(PolicySteps, "choose", PolicySteps._unbound)
        monkeypatch.setattr(engine.Engine, "add_accelerator", lambda _: graphs)

    return use


def assert_stays_on_device(subject, use_engine):
    use_engine(graphs := OnMeta())
    run = subject.train_with_everything(**SHORT | {"steps": 64})
    assert {"Actor.decide", "StatefulPolicy.step"} <= graphs.checked
    assert any(name.startswith(f"{type(run.agent).__name__}.") for name in graphs.checked)


def test_no_method_touches_the_host(subject, use_engine):
    assert_stays_on_device(subject, use_engine)


def test_no_option_touches_the_host(variant, use_engine):
    assert_stays_on_device(variant, use_engine)


def test_replaying_a_tape_gives_the_eager_run(subject, use_engine):
    eager = subject.train_with_everything(**SHORT)
    use_engine(graphs := CudaGraphs(TapeCuda()))
    assert_same_run(subject.train_with_everything(**SHORT).path, eager.path)
    assert len(graphs.programs) > 1


@pytest.mark.cuda
def test_cuda_graphs_agree_with_eager(subject):
    witness = Witness()
    eager = subject.train_with_everything(**SHORT, device="cuda")
    replayed = subject.train_with_everything(**SHORT, device="cuda", compile="on", callbacks=[witness])
    assert witness.graphs.fallbacks == []
    assert len(witness.graphs.programs) > 1
    np.testing.assert_allclose(replayed.episodes, eager.episodes, atol=1e-4)
    expected = final_state(eager.path)
    for name, found in final_state(replayed.path).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=2e-4, err_msg=name)


@pytest.mark.cuda
def test_a_run_on_cuda_resumes_to_the_bit(subject):
    def train(**more):
        return subject.train(subject.recall(), steps=160, device="cuda", compile="on", **more)

    assert train(out="resumed", callbacks=[StopAt(80)]).steps == 80
    assert_same_run(train(out="resumed").path, train().path)
