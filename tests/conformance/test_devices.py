"""Acting and updates stay on their device, and graphs of them compute what eager code does."""

import copy
import functools
import shutil

import numpy as np
import pytest
import torch
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings
from subjects import Subject
from tape import TapeCuda
from two_step import TwoStepGame

import canter
from canter.accel import engine
from canter.accel.cuda.capture_check import check_capture
from canter.accel.cuda.graphs import CudaGraphs
from canter.accel.nesting import Nest, assembler
from canter.agents.building import build_agent
from canter.core.marks import active_engine
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.policies.steps import PolicySteps
from canter.runs.config import resolve_config
from canter.training.sources.collector import Actor, Collector
from canter.training.sources.tensor_collector import TensorCollector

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
            is_on_host = function.__module__.startswith("canter.experience.")  # As the storage is.
            if (name := f"{type(module).__name__}.{function.__name__}") not in self.checked and not is_on_host:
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


@pytest.mark.long(but_first=True)
def test_no_method_touches_the_host(subject, use_engine):
    assert_stays_on_device(subject, use_engine)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Breakout-v1"])
def test_a_tensor_environment_steps_and_is_stored_on_the_device(name):
    stepper = EnvFactory(f"tensor/{name}").make().stepper_for(3, EnvOptions(), 0, owned=True)
    config = resolve_config("ppo", f"tensor/{name}", {})
    collector = Collector(
        build_agent(config.agent_class, stepper.env_info.codec.spaces, config.agent, 0),
        stepper.time_step,
        config,
        "cpu",
    )
    stepper.move_to("meta")
    tensors = TensorCollector(collector, stepper)
    for method, arguments in ((stepper.streams.advance, (stepper.random,)), (tensors.store, ())):
        assert check_capture(method.__wrapped__, method.__self__, Nest.of_call(arguments, {}), META).operations


def test_no_option_touches_the_host(variant, use_engine):
    assert_stays_on_device(variant, use_engine)


@pytest.mark.long
@pytest.mark.parametrize("mixer", ["vdn", "qmix"])
def test_a_mixer_stays_on_the_device_and_is_replayed(mixer, use_engine):
    train = functools.partial(Subject("dqn", False).train, TwoStepGame, mixer=mixer, **SHORT)
    eager = train()
    use_engine(dry := OnMeta())
    train()
    assert "DQN.update" in dry.checked
    use_engine(graphs := CudaGraphs(TapeCuda()))
    assert_same_run(eager.path, train().path)
    assert graphs.fallbacks == []


@pytest.mark.long(but_first=True)
def test_replaying_a_tape_gives_the_eager_run(subject, use_engine):
    eager = subject.train_with_everything(**SHORT)
    use_engine(graphs := CudaGraphs(TapeCuda()))
    assert_same_run(subject.train_with_everything(**SHORT).path, eager.path)
    assert len(graphs.programs) > 1


@pytest.mark.gpu
def test_graphs_on_a_gpu_agree_with_eager(subject, gpu):
    witness = Witness()
    eager = subject.train_with_everything(**SHORT, device=gpu)
    replayed = subject.train_with_everything(**SHORT, device=gpu, compile="on", callbacks=[witness])
    assert witness.graphs.fallbacks == []
    assert len(witness.graphs.programs) > 1
    np.testing.assert_allclose(replayed.episodes, eager.episodes, atol=1e-4)
    expected = final_state(eager.path)
    for name, found in final_state(replayed.path).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=2e-4, err_msg=name)


@pytest.mark.gpu
def test_a_run_on_a_gpu_resumes_to_the_bit_is_exported_and_goes_on_on_the_cpu(subject, gpu):
    def train(**more):
        return subject.train(subject.recall(), **{"steps": 160, "device": gpu, "compile": "on"} | more)

    assert train(out="resumed", callbacks=[StopAt(80)]).steps == 80
    shutil.copytree("resumed", "moved")
    run = train(out="resumed")
    assert {tensor.device.type for tensor in run.agent.state_dict().values()} == {gpu}
    assert_same_run(run.path, train().path)
    canter.export(run.policy, "policy.c")  # It checks itself against the policy.
    with pytest.warns(canter.CanterWarning, match=f"is not exact, since the run was on {gpu} and is now on cpu"):
        assert train(out="moved", device="cpu").finished
