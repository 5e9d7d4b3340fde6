"""Sending host data to a device without waiting for it."""

import torch
from torch import Tensor


def staged(host: Tensor, device: torch.device) -> Tensor:
    """What to copy from with `non_blocking=True`, so that `host` can be refilled while the device is still busy.

    PyTorch reuses the pinned memory only once the copy is done.
    """
    return host.pin_memory() if device.type == "cuda" else host


def send(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else staged(host, device).to(device, non_blocking=True)


def send_into(target: Tensor, host: Tensor) -> None:
    target.copy_(staged(host, target.device), non_blocking=True)
