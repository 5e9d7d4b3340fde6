"""Whole runs on a second device: a real GPU with `make test-gpu`, and a simulated one in CI."""

import functools
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import quick
import torch
from applied import Yard
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, differing, final_state, no_stray_warnings
from subjects import Subject

import canter
from canter.accel.devices import gpus
from canter.cli import main
from canter.envs.probes import CueMatching

pytestmark = [pytest.mark.gpu, no_stray_warnings, pytest.mark.filterwarnings("ignore:All .* episodes were identical")]

EXAMPLES = Path(__file__).parents[2] / "examples"
SCREEN = functools.partial(CueMatching, spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(2))


class Graphs(canter.Callback):
    def on_end(self, training):
        accelerator = training.engine.accelerator
        assert accelerator.fallbacks == []
        assert any(each.name.endswith(".update") for each in accelerator.programs)


@pytest.fixture
def lose_gpu(monkeypatch):
    def lose_gpu():
        monkeypatch.setattr(gpus(), "device_count", lambda: 0)
        monkeypatch.setattr(gpus(), "is_available", lambda: False)

    return lose_gpu


def test_the_device_is_as_strict_as_cuda(gpu):
    x = torch.ones(2, device=gpu)
    with pytest.raises(TypeError):
        x.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))
    assert torch.equal(torch.get_rng_state(), before)


def test_it_learns_and_its_policy_plays_on_the_cpu(gpu):
    run = canter.train("ppo", "CartPole-v1", steps=6_000, device=gpu, eval_every_steps=0, callbacks=[Graphs()])
    assert canter.evaluate(canter.load(run.path), "CartPole-v1", episodes=3).mean > 80  # Chance scores about 22.
    assert canter.export(run.policy, "policy.onnx").checked


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("dqn", SCREEN, {"frame_stack": 2, "n_step": 3, "priority_exponent": 0.5}),
        ("ppo", SCREEN, {"curiosity": "icm"}),
        ("dqn", SCREEN, {"curiosity": "rnd"}),
        ("ppo", Yard, {"capacity": Yard.CAPACITY, "points_to": "jobs", "cost_limit": 0.5}),
        ("ppo", "CartPole-v1", {"teacher": lambda obs: int(obs[2] > 0), "cloning_updates": 3}),
        ("ppo", "mpe/simple_spread_v4", {}),
        ("dqn", "mpe/simple_spread_v4", {"mixer": "qmix"}),
        ("sac", "Pendulum-v1", {"asynchronous": True}),
        ("dqn", "tensor/CartPole-v1", {}),
    ],
    ids=["images", "curiosity", "rnd", "sets and costs", "teacher", "team", "mixer", "asynchronous", "tensors"],
)
def test_features_train_and_resume(gpu, name, env, settings):
    usual = {"steps": 160, "update_every_steps": 16, "eval_every_steps": 80, "eval_episodes": 1, "compile": "auto"}
    train = functools.partial(Subject(name, name == "sac").train, env, out="run", device=gpu, **usual | settings)
    assert not train(callbacks=[StopAt(100)]).finished
    assert train().metrics["updates"].max() > 1


def test_it_learns_from_data_alone(gpu):
    logs = {"obs": np.random.default_rng(0).normal(size=(99, 2)), "action": np.arange(99) % 2, "reward": np.ones(99)}
    run = canter.train(
        "iql", data=logs | {"terminated": np.arange(99) % 9 == 8}, updates=9, device=gpu, eval_every_steps=0
    )
    assert run.finished


def test_an_optimiser_of_pytorchs_is_captured_and_moves(gpu):
    own = runpy.run_path(str(EXAMPLES / "own_parts.py"))["BottleneckDQN"]
    settings = {"steps": 120, "warmup_steps": 32, "update_every_steps": 4, "eval_every_steps": 0, "preset": "none"}
    train = functools.partial(canter.train, own, "CartPole-v1", **settings)
    captured, eager = train(device=gpu, callbacks=[Graphs()]), train(device=gpu, compile="off")
    for name, expected in final_state(eager.path).items():
        np.testing.assert_allclose(final_state(captured.path)[name], expected, atol=1e-4, err_msg=name)
    train(device=gpu, out="moved", callbacks=[StopAt(60)])
    with pytest.warns(canter.CanterWarning, match="is not exact"):
        assert train(device="cpu", out="moved").finished


def test_a_run_moves_to_the_gpu_with_all_that_it_has_learned(gpu):
    before = quick.train(callbacks=[StopAt(100)]).agent.state_dict()
    seen = []
    with pytest.warns(
        canter.CanterWarning, match=f"is not exact, since the run was on cpu and is now on {gpu}"
    ) as told:
        run = quick.train(
            device=gpu, callbacks=[quick.At(102, lambda t: seen.append(t.agent.clone().cpu().state_dict()))]
        )
    assert (len(told), run.finished, run.metrics["step"].is_monotonic_increasing) == (1, True, True)
    torch.testing.assert_close(*({k: v for k, v in each.items() if "optimizer" in k} for each in (seen[0], before)))


def test_a_run_goes_on_without_its_gpu_by_the_remedy_that_it_is_given(gpu, lose_gpu, capsys):
    quick.train(device=gpu, callbacks=[StopAt(100)])
    lose_gpu()
    assert main(["resume", "run"]) == 1
    remedy = re.search(r"\((--device cpu)\)", capsys.readouterr().err)[1]
    with warnings.catch_warnings(action="default"):
        assert main(["resume", "run", *remedy.split()]) == 0
    assert "is not exact" in capsys.readouterr().err
    assert canter.evaluate(canter.load("run"), "CartPole-v1", episodes=1).mean > 0


def test_auto_keeps_its_gpu_for_as_long_as_it_is_there(gpu, lose_gpu, monkeypatch):
    monkeypatch.setattr("canter.training.choices.gpu_pays", lambda *_: True)
    quick.train(device="auto", callbacks=[StopAt(50)])
    assert next(quick.train(device="auto", callbacks=[StopAt(100)]).agent.parameters()).device.type == gpu
    lose_gpu()
    with pytest.warns(canter.CanterWarning, match="is now on cpu"):
        assert quick.train(device="auto").finished


@pytest.mark.parametrize(
    ("settings", "is_told"), [({}, True), ({"device": "cpu"}, False), ({"hidden": (8,), "env": "CartPole-v1"}, False)]
)
def test_a_run_that_a_gpu_at_hand_would_speed_up_says_so(gpu, capsys, settings, is_told):
    quick.train(**{"env": SCREEN, "steps": 2, "progress": True, "callbacks": [StopAt(1)]} | settings)
    assert (f'has a GPU, which should be faster: add device="{gpu}"' in capsys.readouterr().err) == is_told


class Restless(canter.agents.DQN):
    def act(self, obs, random, greedy):
        return super().act(obs, random, greedy).action.flip(0) * (torch.rand((), device=obs.leaves["obs"].device) < 0.5)


def test_evaluation_does_not_change_training_through_the_devices_generator(gpu):
    settings = {"steps": 120, "warmup_steps": 32, "eval_episodes": 1, "preset": "none", "compile": "off"}
    runs = [canter.train(Restless, "CartPole-v1", device=gpu, eval_every_steps=each, **settings) for each in (0, 30)]
    assert differing(*(final_state(run.path) for run in runs)) == []


def test_float32_is_float32_in_a_run_and_pytorchs_choice_returns(gpu):
    seen = []
    quick.train(device=gpu, callbacks=[quick.At(2, lambda _: seen.append(torch.backends.cudnn.allow_tf32))])
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False], True)


def test_a_replay_that_is_too_large_for_the_device_gives_the_same_run(gpu, monkeypatch):
    train = functools.partial(Subject("dqn", False).train, "CartPole-v1", steps=120, device=gpu)
    mirrored = train()
    monkeypatch.setattr(gpus(), "mem_get_info", lambda device: (0, 10**9))
    assert_same_run(train().path, mirrored.path)
