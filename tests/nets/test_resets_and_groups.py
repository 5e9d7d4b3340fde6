"""Resetting optimisers and layers, and groups of named weights."""

import copy
import functools
import warnings

import pytest
import torch
from outcomes import StopAt, assert_same_run, no_stray_warnings
from subjects import WhollyCompiled
from torch import nn

import canter
from canter.agents import DQN, PPO, SAC
from canter.agents.building import build_agent
from canter.agents.registry import ALGORITHMS
from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.nets.optimizers import OPTIMIZERS, Adam
from canter.nets.torch_optimizers import TorchOptimizer

MAKERS = {name: functools.partial(kind, lr=0.1) for name, kind in OPTIMIZERS.items()} | {
    kind.__name__: lambda weights, kind=kind: TorchOptimizer(kind(weights, lr=0.1))
    for kind in (torch.optim.NAdam, torch.optim.Adagrad)
}
LEAF = Leaf(name="obs", kind="number", shape=(3,), dtype="float32")
CHOICE = ActionPart(name="action", kind="choice", shape=(), sizes=(2,), starts=(0,))
NUMBER = ActionPart(name="action", kind="number", shape=(1,), low=(-1,), high=(1,))
TINY = {"steps": 200, "warmup_steps": 40, "hidden": (8,), "batch_size": 8, "eval_every_steps": 0, "progress": False}


def build(algorithm, seed=0, **settings):
    spaces = Spaces(leaves=(LEAF,), parts=(NUMBER if algorithm.takes == "continuous" else CHOICE,))
    return build_agent(algorithm, spaces, algorithm.Settings(**{"hidden": (8, 8)} | settings), seed)


def descend(weights, *optimizers, steps=8):
    """Each weight has a loss of its own."""
    for optimizer in optimizers * steps:
        optimizer.step(sum((weight - 3).square().sum() for weight in weights))


@pytest.mark.parametrize("name", MAKERS)
def test_a_reset_optimiser_steps_as_a_new_one_and_keeps_what_it_knows_of_other_weights(name):
    ours = [nn.Parameter(torch.tensor([0.0, 1.0])), nn.Parameter(torch.tensor([[2.0]]))]
    twins = copy.deepcopy(ours)
    optimizer, apart = MAKERS[name](ours), [MAKERS[name]([each]) for each in twins]
    for places in ([0, 1], [1], [0], [0, 1], []):
        descend(ours, optimizer)
        descend(twins, *apart)
        torch.testing.assert_close(ours, twins)
        optimizer.reset(None if len(places) == 2 else [ours[place] for place in places])
        for place in places:
            apart[place] = MAKERS[name]([twins[place]])


@pytest.mark.parametrize(("pick", "ages"), [(lambda net: net[0], [0, 0, 8]), (lambda net: net[1].weight, [8, 8, 0])])
def test_an_optimiser_is_reset_for_a_network_or_a_lone_weight(pick, ages):
    net = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2, bias=False))
    descend(list(net.parameters()), optimizer := Adam(net.parameters(), 0.1))
    optimizer.reset(pick(net))
    assert optimizer.age.tolist() == ages
    with pytest.raises(SettingError, match="Give weights, or a single network"):
        optimizer.reset(list(net))


def test_the_gradients_length_is_still_known_after_some_weights_are_reset():
    weights = [nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))]
    optimizer = Adam(weights, 0.0)
    for _ in range(3):
        optimizer.reset(weights[:1])
        optimizer.step(3 * weights[0] + 4 * weights[1])
    assert optimizer.recent_grad_norm() == pytest.approx(5, rel=1e-4)


def disturbed(agent):
    for tensor in (*agent.parameters(), *agent.buffers()):
        tensor.data += tensor.is_floating_point()
    return copy.deepcopy(agent.state_dict())


def changed(agent, before):
    return {name for name, tensor in agent.state_dict().items() if not tensor.equal(before[name])}


def test_a_layer_is_drawn_as_its_agent_draws_it_and_nothing_else_changes():
    agent, state = build(PPO), torch.get_rng_state()
    before = disturbed(agent)
    agent.reset_weights(agent.actor.head, random=(random := Random(0)))
    assert changed(agent, before) == {"actor.head.weight", "actor.head.bias", "optimizer.mean", "optimizer.square"}
    first = agent.actor.head.weight.detach().clone()
    torch.testing.assert_close(first @ first.T, 0.01**2 * torch.eye(2), atol=1e-9, rtol=1e-4)
    agent.reset_weights(agent.actor.head, random=random)
    assert not first.equal(agent.actor.head.weight)
    assert state.equal(torch.get_rng_state())


def test_keep_mixes_old_and_new_in_the_network_and_in_its_target():
    agent, fresh = build(SAC), build(SAC)
    disturbed(agent)
    agent.critics_target.network.head[0].weight.fill_(8)
    old = agent.critics.head[0].weight.detach().clone()
    fresh.reset_weights(fresh.critics, random=Random(0))
    agent.reset_weights(agent.critics, random=Random(0), keep=0.75)
    new = fresh.critics.head[0].weight.detach()
    torch.testing.assert_close(agent.critics.head[0].weight.detach(), 0.75 * old + 0.25 * new)
    torch.testing.assert_close(agent.critics_target.network.head[0].weight, 6 + 0.25 * new)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "crossq")) for name in ALGORITHMS]
)
def test_a_whole_agent_is_as_new_but_for_its_normalisers_and_schedules(name):
    algorithm = ALGORITHMS[name].load()
    if algorithm.sees == "discrete":
        pytest.skip("A table has no weights.")
    agent, other = build(algorithm), build(algorithm, seed=1)
    before = disturbed(agent)
    for each in (agent, other):
        each.reset_weights(random=Random(0))
    kept = before.keys() - changed(agent, before)
    assert {name for name in before if ".inputs." in name or name.startswith(("obs_stat", "scheduled"))} <= kept
    assert not kept & {name for name, weight in agent.named_parameters() if weight.requires_grad}
    assert not [name for name in kept if name.endswith((".square", "optimizer.count", "hidden.0.0.variance"))]
    assert changed(agent, other.state_dict()) == kept - {name for name in kept if not before[name].is_floating_point()}


def test_what_cannot_be_reset_is_refused_before_anything_changes():
    agent = build(DQN)
    agent.q.head = nn.Linear(8, 5)
    before = disturbed(agent)
    for part, keep, message in [
        (agent.q, 0, "q.head.weight cannot be reset"),
        (agent.q_target, 0, "Target, which has no weight"),
        (agent.q.parameters(), 0, "generator, which has no weight"),
        (nn.Linear(1, 1), 0, "does not hold"),
        (agent.q.body, 80, "keep=80"),
    ]:
        with pytest.raises(SettingError, match=message):
            agent.reset_weights(part, random=Random(0), keep=keep)
    assert changed(agent, before) == set()


def in_groups(agent, parameters):
    return [
        {"params": [weight], "weight_decay": 0.5 * name.endswith("weight"), "lr_scale": 0.1 if "body" in name else 1}
        for name, weight in agent.with_names(parameters).items()
    ]


class Grouped(DQN):
    def make_optimizer(self, parameters, lr):
        return super().make_optimizer(in_groups(self, parameters), lr)


class GroupedInTorch(DQN):
    def make_optimizer(self, parameters, lr):
        return torch.optim.AdamW(in_groups(self, parameters), lr)


@no_stray_warnings
@pytest.mark.parametrize("algorithm", [Grouped, GroupedInTorch])
def test_groups_step_as_adamw_does_and_follow_the_schedule(algorithm):
    agent = build(algorithm, max_grad_norm=None)
    stock = copy.deepcopy(agent.q)
    weights = [*(layer.weight for layer in stock.body.hidden[::2]), stock.head.weight]
    biases = [*(layer.bias for layer in stock.body.hidden[::2]), stock.head.bias]
    groups = [{"params": [each], "weight_decay": 0.5 * (place < 3)} for place, each in enumerate(weights + biases)]
    optimizer = torch.optim.AdamW(groups)
    for lr in (0.1, 0.3, 0.2):
        agent.settings.lr.fill_(lr)
        descend(list(agent.q.parameters()), agent.optimizer, steps=1)
        for group, scale in zip(optimizer.param_groups, [0.1, 0.1, 1] * 2, strict=True):
            group["lr"] = lr * scale
        optimizer.zero_grad()
        sum((weight - 3).square().sum() for weight in stock.parameters()).backward()
        optimizer.step()
    torch.testing.assert_close(agent.q.state_dict(), stock.state_dict())


def test_a_group_may_have_its_own_rate_and_a_frozen_weight_shifts_no_rule():
    weights = [nn.Parameter(torch.zeros(())) for _ in range(3)]
    groups = [
        {"params": weights[0], "lr": 9},
        {"params": weights[1:2], "lr": torch.tensor(2.0)},
        {"params": weights[2:]},
    ]
    optimizer = OPTIMIZERS["sgd"](groups, 0.5)
    weights[0].requires_grad_(False)
    optimizer.step(sum(weights))
    assert [each.item() for each in weights] == [0, -2, -0.5]


def test_bad_groups_are_refused():
    weight = nn.Parameter(torch.zeros(2))
    for groups, message in [
        ({"bias": weight}, "give it the values"),
        ([{"params": {"bias": weight}}], "no weight"),
        ([{"params": [weight], "lr_scal": 1}], "lr_scale"),
        ([{"params": [weight], "lr": "1e-3:0"}], "a setting's tensor"),
        ([{"params": [weight]}] * 2, "two groups"),
    ]:
        with pytest.raises(SettingError, match=message):
            Adam(groups, 0.1)
    with pytest.raises(SettingError, match="has no name"):
        build(DQN).with_names([weight])


@pytest.mark.parametrize("make", [Adam, torch.optim.Adam])
def test_a_rate_that_was_computed_once_is_pointed_out_if_its_schedule_moves(make):
    class Once(DQN):
        def make_optimizer(self, parameters, lr):
            return make([{"params": parameters, "lr": lr * 0.1}], lr)

    with pytest.warns(canter.CanterWarning, match="lr_scale"):
        build(Once)
    with warnings.catch_warnings(action="error"):
        build(Once, lr=0.1)


class Resets:
    def learn(self, experience):
        if experience.crossed(60):
            self.reset_weights(self.q.head, random=experience.random, keep=0.2)
        if experience.crossed(90):
            self.reset_weights(random=experience.random)
        yield from super().learn(experience)


class Resetting(Resets, Grouped):
    pass


class ResettingInTorch(Resets, GroupedInTorch):
    pass


class Compilations(WhollyCompiled):
    def on_end(self, training):
        super().on_end(training)
        assert 1 <= sum("update" in each.name for each in training.engine.accelerator.programs) <= 2


@pytest.mark.long
@no_stray_warnings
@pytest.mark.parametrize("more", [{}, {"asynchronous": True}], ids=str)
@pytest.mark.parametrize("algorithm", [Resetting, ResettingInTorch])
def test_a_run_with_resets_and_groups_stays_compiled_and_resumes(algorithm, more):
    def train(out, **settings):
        lr = "0:1e-2@80:0 cos"
        return canter.train(algorithm, "CartPole-v1", out=out, **TINY | {"compile": "on", "lr": lr} | more | settings)

    unbroken = train("unbroken", callbacks=[] if more else [Compilations()])
    torch.testing.assert_close(train("eager", compile="off").agent.q.state_dict(), unbroken.agent.q.state_dict())
    for step in (70, 130):
        train("resumed", callbacks=[StopAt(step)])
    assert_same_run(train("resumed").path, unbroken.path)
    canter.export(canter.load(unbroken.path, algorithm=algorithm), "policy.c")
