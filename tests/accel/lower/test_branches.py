import pytest
import torch
from torch import nn

import canter
from canter.accel import Accelerator
from canter.accel.devices import using_threads
from canter.nets.optimizers import Adam


class Networks(nn.Module):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        layers = ([nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)] for _ in range(count))
        self.networks = nn.ModuleList(nn.Sequential(*each) for each in layers)
        self.optimizer = Adam(self.parameters(), torch.tensor(1e-3), max_grad_norm=0.5)

    @canter.tensor_only
    def update(self, x, weight):
        x = x.sin()  # Both branches read it, and the later could overwrite it.
        self.optimizer.step(loss := sum((weight * network(x).square().sum(-1)).mean() for network in self.networks))
        return loss


@pytest.mark.parametrize(("count", "forks"), [(1, 0), (3, 1)])
def test_independent_networks_run_side_by_side_with_the_same_bits(count, forks):
    x, weight, results = torch.randn(256, 8), torch.rand(256), []
    for threads in (1, 2):
        module = Networks(count)
        with using_threads(threads), Accelerator() as accelerator:
            results.append([*(module.update(x, weight) for _ in range(300)), *module.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(results[0][0], Networks(count).update(x, weight).detach())
    assert len(accelerator.last_run(Networks.update.__wrapped__, module)[1].plan.lowered.forks) == forks
