"""BTR's body: spectral normalisation, the residual stages, and whole runs on them."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings
from tape import TapeCuda
from torch import nn
from torch.testing import assert_close

import canter
from canter.accel import engine
from canter.accel.cuda.graphs import CudaGraphs
from canter.envs.probes import CueMatching
from canter.nets.encoders import ImpalaBlock, convolutions
from canter.nets.norms import SpectralConv2d
from canter.training.sources.collector import Actor

pytestmark = no_stray_warnings


def test_spectral_normalisation_by_hand():
    layer = SpectralConv2d(2, 2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[2.0, 0], [0, 1]]).view(2, 2, 1, 1), torch.tensor([0.0, 5])
    layer.direction.fill_(0.5**0.5)
    output = layer(torch.ones(1, 2, 1, 1)).flatten()
    assert_close(layer.direction, torch.tensor([4, 1]) / 17**0.5)  # One step multiplies it by diag(4, 1).
    assert_close(output, torch.tensor([2, 1]) / (65 / 17) ** 0.5 + torch.tensor([0, 5]))


def test_the_largest_singular_value_approaches_one_only_in_training_and_its_scale_has_no_gradient():
    torch.manual_seed(0)
    layer, image = SpectralConv2d(3, 4, 3), torch.randn(2, 3, 5, 5)
    nn.init.normal_(layer.weight)

    def largest():
        return torch.linalg.matrix_norm(layer.normalized_weight().flatten(1), 2).item()

    stale = largest()
    with torch.no_grad():
        layer(image)
    assert largest() == stale > 1.05
    sum(layer(image).square().mean() for _ in range(60)).backward()  # Many passes before one gradient.
    assert largest() == pytest.approx(1, abs=1e-3)
    assert (layer.weight.grad * layer.weight).sum().abs() < 1e-3 * layer.weight.grad.norm()


def test_a_block_by_hand():
    block = ImpalaBlock(1)
    for layer, bias in zip(block.change[1::2], (-1.0, 10.0), strict=True):
        layer.weight.data, layer.bias.data = (
            nn.functional.pad(torch.full((1, 1, 1, 1), 7.0), [1] * 4),
            torch.tensor([bias]),
        )
    # x + relu(relu(x) - 1) + 10, since both weights are normalised to 1.
    assert block(torch.tensor([[[[-2, 0.5, 3]]]])).flatten().tolist() == pytest.approx([8, 10.5, 15])


def test_on_atari_it_is_the_published_network():
    body, screens = convolutions((4, 84, 84), "impala"), torch.rand(1, 4, 84, 84)
    with torch.no_grad():
        stages = nn.Sequential(*list(body)[:-3])(screens)
        assert stages.shape == (1, 64, 11, 11)
        assert_close(body(screens), nn.functional.adaptive_max_pool2d(stages, 6).relu().reshape(1, 2304))
    kinds = [isinstance(layer, SpectralConv2d) for layer in body.modules() if isinstance(layer, nn.Conv2d)]
    assert kinds == [False, True, True, True, True] * 3


@pytest.mark.parametrize(("shape", "cells"), [((1, 1, 1), 1), ((4, 10, 10), 2 * 2), ((3, 210, 160), 4 * 3)])
def test_it_takes_any_image(shape, cells):
    assert convolutions(shape, "impala", layer_norm=True)(torch.zeros(1, *shape)).shape == (1, 64 * cells)


SHORT = {"preset": "atari-btr", "steps": 192, "num_envs": 2, "warmup_steps": 32, "batch_size": 4, "hidden": (16,)}
SHORT |= {"replay_capacity": 300, "update_every_steps": 32, "target_every_steps": 64, "compile": "off"}
btr = functools.partial(canter.train, "iqn", progress=False, eval_every_steps=0, threads=1, **SHORT)


def dots():
    return CueMatching(spaces.Box(0, 255, (12, 12, 1), np.uint8), spaces.Discrete(2))


@pytest.mark.long
def test_btr_plays_breakout_resumes_to_the_bit_and_is_exported():
    breakout = functools.partial(btr, "ALE/Breakout-v5", compile="on")
    assert breakout(out="whole").metrics["updates"].max() == 5
    assert not breakout(out="broken", callbacks=[StopAt(100)]).finished
    breakout(out="broken")
    assert_same_run("whole", "broken")
    for name in ("policy.onnx", "policy.c"):
        assert canter.export(canter.load("broken"), name).checked


@pytest.mark.long
def test_btr_compiled_agrees_with_eager():
    for mode in ("off", "on"):
        btr(dots, out=mode, compile=mode, optimizer_eps=1e-3)
    for name, expected in final_state("off").items():
        np.testing.assert_allclose(final_state("on")[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.long
def test_btr_is_captured_as_a_graph(monkeypatch):
    btr(dots, out="eager")
    graphs = CudaGraphs(TapeCuda())
    monkeypatch.setattr(Actor, "step", Actor.step_on_device)
    monkeypatch.setattr(engine.Engine, "add_accelerator", lambda _: graphs)
    btr(dots, out="replayed")
    assert_same_run("eager", "replayed")
    assert graphs.fallbacks == []
    assert "IQN.update" in {program.name for program in graphs.programs}
