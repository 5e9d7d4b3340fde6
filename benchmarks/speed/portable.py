"""Times the kernel for products and convolutions without AVX, against leaving the large ones to PyTorch without AVX.

python benchmarks/speed/portable.py [--seconds 0.6] [--repeats 5]

That is the kernel as ARM builds it, with vectors of four, but it lacks ARM's fused multiply-add and half its registers.
On an AMD processor, MKL's only switch may not give its quickest code without AVX. On Apple's, PyTorch can use a matrix
unit, which may beat this kernel on very large products.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

# Each of PyTorch's three libraries has a switch. MKL obeys its usual one only on Intel's processors.
os.environ |= {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}

import torch
from torch import Tensor, nn

import canter
from canter.accel import Accelerator
from canter.accel.cpu import program
from canter.accel.cpu.compiler import find_compiler
from canter.accel.lower.loops import RULES, UnsupportedError
from canter.accel.lower.operations import products

LARGE_PRODUCT = 2**22  # Multiplications.


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(23, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


def nature_cnn() -> nn.Module:
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    layers = (layer for each in convolutions for layer in (each, nn.ReLU()))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))


NETWORKS = {
    "256-256, batch 256": (mlp(256), torch.rand(256, 23)),
    "1024-1024, batch 256": (mlp(1024), torch.rand(256, 23)),
    "Nature CNN, batch 32": (nature_cnn(), torch.rand(32, 4, 84, 84)),
    "Nature CNN, batch 256": (nature_cnn(), torch.rand(256, 4, 84, 84)),
}


class Passes(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    @canter.tensor_only
    def forward(self, x: Tensor) -> list[Tensor]:
        return [each.sum() for each in torch.autograd.grad(self.net(x).square().mean(), [*self.net.parameters()])]


@contextlib.contextmanager
def large_ones_left_to_pytorch() -> Iterator[None]:
    def multiply(builder, left, right, out=None, usual=products.multiply):
        if left.shape[-2] * left.shape[-1] * right.shape[-1] >= LARGE_PRODUCT:
            raise UnsupportedError
        return usual(builder, left, right, out)

    rules = {name: rule for name, rule in RULES.items() if not name.startswith("convolution")}
    with mock.patch.dict(RULES, rules, clear=True), mock.patch.object(products, "multiply", multiply):
        yield


def compiled(net: nn.Module, x: Tensor, by_pytorch: bool) -> Callable[[], None]:
    passes, accelerator = Passes(net), Accelerator(compiler=find_compiler().with_flags("-mno-avx"))

    def call() -> None:
        with accelerator:
            passes(x)

    program._checked_plans.clear()
    with large_ones_left_to_pytorch() if by_pytorch else contextlib.nullcontext():
        call()
    assert bool(accelerator.programs[0].left_to_pytorch) == by_pytorch
    return call


def milliseconds(call: Callable[[], None], seconds: float) -> float:
    began, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds:
        call()
        count += 1
    return 1000 * spent / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.6)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"Milliseconds for a forward and a backward pass, the median of {options.repeats} in turn.\n")
    print("| Network | Threads | PyTorch's products | Canter's kernel | Ratio |\n|---|---|---|---|---|")
    for name, (net, x) in NETWORKS.items():
        sides = compiled(net, x, by_pytorch=True), compiled(net, x, by_pytorch=False)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            pairs = [[milliseconds(side, options.seconds) for side in sides] for _ in range(options.repeats)]
            theirs, ours = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {name} | {threads} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
