"""A run's draws on a GPU come from the generator of the GPU that it computes on."""

from types import SimpleNamespace

import pytest
import torch

from canter.accel import devices
from canter.accel.engine import RunGenerators


@pytest.mark.parametrize(("device", "used"), [("cuda", 1), ("cuda:0", 0)])
def test_a_run_seeds_its_own_gpu_and_leaves_the_other_alone(monkeypatch, device, used):
    generators = [torch.Generator().manual_seed(7) for _ in range(2)]
    two_gpus = SimpleNamespace(default_generators=generators, current_device=lambda: 1, init=lambda: None)
    monkeypatch.setattr(devices, "GPU", "cuda")
    monkeypatch.setattr(torch, "get_device_module", lambda kind: two_gpus)
    with RunGenerators(0, device):
        assert [each.initial_seed() != 7 for each in generators] == [used == 0, used == 1]
    assert [each.initial_seed() for each in generators] == [7, 7]
