"""Which devices there are, and what a run must ask of each so that it computes as it says."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from canter.core.errors import SettingError

GPU = "cuda"  # The tests put a simulated kind in its place.


def gpus() -> Any:
    """PyTorch's module for GPUs, which is `torch.cuda`."""
    return torch.get_device_module(GPU)


def usual_gpu() -> str | None:
    return GPU if gpus().is_available() else None


def is_there(device: str) -> bool:
    return device == "cpu" or int(device.partition(":")[2] or 0) < gpus().device_count()


def check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == GPU and (index.isdigit() or name == GPU)):
        raise SettingError(f"device={name!r} is not valid: it must be cpu, cuda, cuda:N or auto.")
    if not is_there(name):
        raise SettingError(
            f"device={name!r} is not there: PyTorch sees {gpus().device_count()} GPUs. "
            'Use device="cpu" (--device cpu), on which a run that began on a GPU can also go on.'
        )


@contextmanager
def in_full_float32() -> Iterator[None]:
    """From Ampere on, cuDNN rounds the factors of convolutions and recurrent layers to 10 bits unless told not to."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # It sets both, and PyTorch refuses to read it while it disagrees with them.
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def generator_of(device: torch.device) -> torch.Generator:
    """PyTorch's global generator for a device. A GPU that is named without an index is the current one."""
    if device.type != GPU:
        return torch.default_generator
    gpus().init()  # Until then there are no generators.
    generators: Sequence[torch.Generator] = gpus().default_generators
    return generators[gpus().current_device() if device.index is None else device.index]


@contextmanager
def own_gpu_generator(device: torch.device, seed: int) -> Iterator[None]:
    """In the block, draws on a GPU start from the seed. Afterwards its generator is as it was."""
    if device.type != GPU:
        yield
        return
    generator = generator_of(device)
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
