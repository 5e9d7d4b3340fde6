"""An optimiser's parameter groups, which schedulers drive and growing networks add to."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import canter
from canter.core.errors import SettingError
from canter.nets.optimizers import Adam
from canter.nets.torch_optimizers import TorchOptimizer

SCHEDULERS = {
    "step": lambda each: lr_scheduler.StepLR(each, 2, 0.5),
    "cosine": lambda each: lr_scheduler.CosineAnnealingLR(each, 5),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.5, total_steps=9, cycle_momentum=False),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_acts_as_on_a_stock_optimiser_and_leaves_the_shared_rate_alone(name):
    ours, shared = nn.Linear(3, 2), torch.tensor(0.125)
    stock = copy.deepcopy(ours)
    for layer, make in (
        (ours, functools.partial(Adam, lr=shared)),
        (stock, functools.partial(torch.optim.Adam, lr=0.125)),
    ):
        scheduler = SCHEDULERS[name](optimizer := make(layer.parameters()))
        for _ in range(6):
            layer(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step(*[1.0] * (name == "plateau"))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert shared == 0.125


def test_reading_the_rate_leaves_it_to_its_schedule_and_other_entries_are_refused():
    optimizer = Adam(nn.Linear(1, 1).parameters(), shared := torch.tensor(0.5))
    (group,) = optimizer.param_groups
    assert (group["lr"], shared.fill_(0.25), group["lr"]) == (0.5, 0.25, 0.25)
    with pytest.raises(SettingError, match="make_optimizer"):
        group["weight_decay"] = 0.1


class Decaying(canter.agents.DQN):
    scheduler = None

    def learn(self, experience):
        yield from super().learn(experience)
        self.scheduler = self.scheduler or lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.scheduler.step()


class Stop(canter.Callback):
    def on_step(self, training):
        if training.step == 100:
            training.stop()


class Growing(canter.agents.DQN):
    def make_optimizer(self, parameters, lr):
        return torch.optim.Adam(parameters, lr)

    def learn(self, experience):
        if experience.updates == 4:
            self.q.head = nn.Sequential(self.q.head, block := nn.Linear(2, 2))
            self.q_target = canter.Target(self.q)
            self.optimizer.add_param_group({"params": block.parameters(), "lr": 0.02})
        yield from super().learn(experience)


@pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")
@pytest.mark.parametrize("algorithm", [Decaying, Growing])
@pytest.mark.long(but_first=True)
def test_a_run_that_changes_its_groups_compiles_and_resumes(algorithm, tmp_path):
    def train(out, **settings):
        tiny = {"steps": 160, "warmup_steps": 50, "hidden": (8,), "batch_size": 8, "eval_every_steps": 0}
        run = canter.train(algorithm, "CartPole-v1", out=tmp_path / out, progress=False, **tiny, **settings)
        return run.agent.q.state_dict()

    unbroken = train("unbroken", compile="on")
    torch.testing.assert_close(train("eager", compile="off"), unbroken)
    train("resumed", compile="on", callbacks=[Stop()])
    torch.testing.assert_close(train("resumed", compile="on"), unbroken, rtol=0, atol=0)


def test_a_group_added_to_an_adapted_optimiser_is_trained_as_by_a_stock_one():
    ours = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    stock = copy.deepcopy(ours)
    for net, adapt in ((ours, TorchOptimizer), (stock, lambda inner: inner)):
        optimizer = adapt(torch.optim.Adam(net[0].parameters(), 0.1))
        for step in range(5):
            if step == 2:
                optimizer.add_param_group({"params": net[1].parameters(), "lr": 0.2})
            net(torch.ones(3)).square().sum().backward()
            optimizer.step()
            net.zero_grad()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
