"""The kernel for products and convolutions at the sizes where it changes course, and shared among threads.

The data are small whole numbers, so every order of summing gives exactly PyTorch's result.
"""

import itertools
import os
import platform
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from canter.accel import Accelerator
from canter.accel.cpu.compiler import find_compiler
from canter.accel.devices import using_threads
from canter.core.marks import tensor_only

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Each(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    @tensor_only
    def forward(self, cases):
        return [self.function(*case) for case in cases]


def whole(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def matrices(count, m, k, n):
    """With each side as it is, and transposed."""
    return itertools.product([whole(count, m, k), whole(count, k, m).mT], [whole(count, k, n), whole(count, n, k).mT])


def convolve(x, weight, stride):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = F.conv2d(x, weight, stride=stride)
    return y.detach(), *torch.autograd.grad(y, [x, weight], y.detach().sign())


def assert_as_pytorch(function, cases, accelerator=None, left_to_pytorch=()):
    module, accelerator = Each(function), accelerator or Accelerator()
    expected = module(cases)
    for threads in (1, 2, 3):
        with using_threads(threads), accelerator:
            torch.testing.assert_close(module(cases), expected, rtol=0, atol=0)
    assert accelerator.programs[-1].left_to_pytorch == list(left_to_pytorch)


# Edges of tiles, vectors and blocks; then work that is shared by matrix, by rows and by columns.
SIZES = [(1, 8, 17, 64), (1, 7, 15, 113), (1, 13, 261, 6), (2, 75, 70, 129), (1, 281, 259, 135), (1, 10, 200, 531)]
PRODUCTS = [case for sizes in SIZES for case in matrices(*sizes)]


def test_products_of_every_layout_with_any_number_of_threads():
    assert_as_pytorch(torch.bmm, PRODUCTS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The flags are for x86.")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_products_with_narrower_vectors(flag):
    assert_as_pytorch(torch.bmm, PRODUCTS, Accelerator(compiler=find_compiler().with_flags(flag)))


def test_large_convolutions_and_their_gradients_with_any_number_of_threads():
    images = whole(7, 4, 84, 84), whole(5, 32, 20, 20).contiguous(memory_format=torch.channels_last)
    assert_as_pytorch(convolve, [(images[0], whole(32, 4, 8, 8), 4), (images[1], whole(64, 32, 4, 4), 2)])


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}])
def test_other_convolutions_are_left_to_pytorch(options):
    case = whole(1, 4, 6, 6), whole(2, 4 // options.get("groups", 1), 2, 2)
    assert_as_pytorch(lambda x, weight: F.conv2d(x, weight, **options), [case], left_to_pytorch=["convolution"])


def test_large_loops_are_shared_unless_their_parts_depend_on_each_other():
    def loops(x, index):
        return (x + 1).relu(), x.sum(1), x.sum(0), x.flatten().cumsum(0), x.T.contiguous(), x[index], x.flatten() * 2

    assert_as_pytorch(loops, [(whole(301, 223), torch.arange(301).flip(0))])


def test_a_bad_index_in_any_thread_raises():
    module, x, index = Each(lambda x, index: x[index]), whole(301, 223), torch.arange(301)
    with using_threads(2), Accelerator():
        module([(x, index)])
        for place in (0, 300):
            with pytest.raises(IndexError, match="out of range"):
                module([(x, index.index_fill(0, torch.tensor(place), 301))])


def test_two_callers_may_want_the_helpers_at_once():
    def multiply_often(module, accelerator, cases):
        with using_threads(2), accelerator:
            return [module(cases)[0] for _ in range(100)]

    jobs = [(Each(torch.mm), Accelerator(), [(whole(size, 128), whole(128, 128))]) for size in (300, 301)]
    for module, accelerator, cases in jobs:
        with accelerator:
            module(cases)
    with using_threads(2), ThreadPoolExecutor(2) as executor:
        results = list(executor.map(multiply_often, *zip(*jobs, strict=True)))
    for (_, _, [(left, right)]), products in zip(jobs, results, strict=True):
        assert all(torch.equal(product, left @ right) for product in products)


def test_helpers_flush_subnormals_exactly_when_the_caller_does():
    module, x = Each(lambda x: x * 1e-10), torch.full((2**19,), 1e-30)
    with using_threads(2), Accelerator():
        assert module([(x,)])[0].all()
        torch.set_flush_denormal(True)
        try:
            kept = [module([(x,)])[0].numpy().view("int32").any() for _ in range(50)]
        finally:
            torch.set_flush_denormal(False)
    assert not any(kept)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_helpers_of_its_own():
    module, cases = Each(torch.mm), [(whole(300, 128), whole(128, 128))]
    with using_threads(2), Accelerator():
        expected = module(cases)[0].numpy()
        if not (child := os.fork()):
            is_right = False
            try:
                signal.alarm(60)
                before = len(os.listdir("/proc/self/task"))
                is_right = (module(cases)[0].numpy() == expected).all() and len(os.listdir("/proc/self/task")) > before
            finally:
                os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
