"""Products in bfloat16: what is rounded and what is not, eagerly and compiled."""

import contextlib
import platform

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from canter.accel import Accelerator
from canter.accel.bfloat16 import in_bfloat16
from canter.accel.cpu.build import _header
from canter.accel.cpu.compiler import find_compiler
from canter.core.marks import tensor_only

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    @tensor_only
    def forward(self, *args):
        return self.function(*args)


def rounding(function, *args):
    return next(in_bfloat16(module(*args) for module in [Calls(function)]))


def rounded(x):
    return x.bfloat16().float()


def layer(function, *args):
    """Its result, and its gradients for a fixed gradient of the result."""
    *args, gradient = args
    args = [arg.detach().requires_grad_() for arg in args]
    result = function(*args)
    return result.detach(), *torch.autograd.grad(result, args, gradient)


@pytest.mark.parametrize("engine", [contextlib.nullcontext, Accelerator])
def test_factors_go_to_the_nearest_even_and_sums_stay_float32(engine):
    left, right = torch.zeros(256, 128), torch.zeros(128, 128)
    left[:5, 1] = torch.tensor([257, 259, 257.1, -3.4e38, torch.nan])  # Neighbours are 2 apart, from 256 on.
    left[0, 2], right[1:3, 0] = 2**-10, 1
    with engine():
        large, small = rounding(lambda left, right: (left @ right, left[:63] @ right), left, right)
    expected = torch.tensor([256 + 2**-10, 260, 258, -torch.inf, torch.nan])
    torch.testing.assert_close(large[:5, 0], expected, rtol=0, atol=0, equal_nan=True)
    assert small[1, 0] == 259


LAYERS = {
    "linear": (F.linear, (192, 130), (170, 130), (170,)),
    "odd linear": (F.linear, (193, 131), (171, 131), (171,)),
    "ensemble": (lambda x, w, b: torch.baddbmm(b, x.expand(2, -1, -1), w), (256, 128), (2, 128, 128), (2, 1, 128)),
    "convolution": (lambda *args: F.conv2d(*args, stride=2, padding=1), (6, 16, 20, 20), (34, 16, 4, 4), (34,)),
    "odd convolution": (F.conv2d, (5, 3, 40, 40), (21, 3, 3, 3), (21,)),
}


def test_layers_and_their_gradients_equal_float32_on_rounded_factors():
    generator, cases, expected = torch.Generator().manual_seed(0), [], []
    for function, *shapes in LAYERS.values():
        x, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
        gradient = torch.randn(function(x, weight, bias).shape, generator=generator)
        cases.append((x, weight, bias, gradient))
        *of_products, _ = layer(function, rounded(x), rounded(weight), bias, rounded(gradient))
        expected.append((*of_products, layer(function, *cases[-1])[-1]))

    def every(cases):
        return [layer(function, *case) for (function, *_), case in zip(LAYERS.values(), cases, strict=True)]

    for engine in (contextlib.nullcontext(), accelerator := Accelerator()):
        with engine:
            torch.testing.assert_close(rounding(every, cases), expected, rtol=1e-5, atol=1e-3)
    assert not accelerator.programs[0].left_to_pytorch
    with pytest.raises(AssertionError):
        torch.testing.assert_close(every(cases), expected, rtol=1e-5, atol=1e-3)


def test_what_is_called_between_two_updates_stays_float32():
    module, x = Calls(torch.mm), torch.full((256, 256), 257.0)
    for inside in in_bfloat16(module(x, torch.eye(256)) for _ in range(2)):
        assert (inside[0, 0], module(x, torch.eye(256))[0, 0]) == (256, 257)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The instruction is x86's.")
def test_a_processor_with_the_instruction_gets_it(tmp_path):
    compiler, built = find_compiler().with_flags("-march=cooperlake", "-S"), tmp_path / "pairs.s"
    compiler.finish(compiler.start(_header("prelude.h") + "#define PAIRS\n" + _header("products.h"), built))
    assembly = built.read_text()
    assert "vdpbf16ps" in assembly
    assert "vfmadd" not in assembly
