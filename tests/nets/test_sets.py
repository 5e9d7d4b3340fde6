"""Sets, graphs and text: numbers worked by hand, and what order and padding must not change."""

import functools

import numpy as np
import pytest
import quick
import torch
from applied import Flagged, Yard, shuffled
from torch import nn

import canter
from canter.accel import Accelerator
from canter.core.records import Obs
from canter.nets.entities import at_nodes, pool, sum_at_nodes


def test_pooling_leaves_out_the_padding():
    pooled = pool(torch.tensor([[1.0], [3.0], [99.0]]), torch.tensor([True, True, False]))
    assert pooled.tolist() == pytest.approx([2, 3, np.log(3)])


def test_an_empty_set_pools_to_zeros():
    assert pool(torch.full((3, 2), torch.nan), torch.zeros(3, dtype=torch.bool)).tolist() == [0] * 5


def test_messages_go_along_links_in_one_direction():
    nodes, links = torch.tensor([[[1.0], [2.0], [4.0]]]), torch.tensor([[[0, 1], [2, 1], [1, 2]]])
    updated = nodes + sum_at_nodes(at_nodes(nodes, links[..., 0]), links[..., 1], nodes)
    assert updated.flatten().tolist() == [1, 7, 6]


@pytest.fixture(scope="module", params=[False, True], ids=["pooling", "attention"])
def trained(request, tmp_path_factory):
    settings = {"capacity": Yard.CAPACITY, "points_to": "jobs", "attention": request.param, "entity_size": 8}
    return quick.train(tmp_path_factory.mktemp("yard") / "run", Yard, steps=96, lr=1e-2, **settings)


def yards(count=8):
    return [obs for seed in range(count) if (obs := Yard().reset(seed=seed)[0])["jobs"]]


def as_batch(policy, observations, garbage=False):
    encoded = [policy.codec.encode(obs) for obs in observations]
    leaves = {name: torch.tensor(np.array([each[name] for each in encoded]))[:, None] for name in encoded[0]}
    for leaf in policy.codec.spaces.leaves if garbage else ():
        if leaf.present:
            leaves[leaf.name][leaves[leaf.present] == 0] = torch.nan if leaf.kind == "number" else 77
    return Obs(leaves=leaves, mask=leaves["jobs.present"][:, 0] > 0)


def outputs_and_gradients(agent, obs):
    """Of a loss that takes no notice of the jobs' order."""
    value, entropy = agent.critic(obs), agent.actor(obs).entropy()
    gradients = torch.autograd.grad((value.square() + entropy).sum(), list(agent.parameters()), allow_unused=True)
    return [value.detach(), entropy.detach(), *(each for each in gradients if each is not None)]


@pytest.mark.parametrize("change", ["order", "garbage", "capacity"])
def test_it_changes_neither_outputs_nor_gradients(trained, change):
    policy, given, generator = canter.load(trained.path), yards(), np.random.default_rng(0)
    other = canter.load(trained.path, capacity={"jobs": 9, "roads": 7}) if change == "capacity" else policy
    changed = [shuffled(obs, generator)[0] for obs in given] if change == "order" else given
    expected = outputs_and_gradients(policy.agent.requires_grad_(), as_batch(policy, given))
    found = outputs_and_gradients(other.agent.requires_grad_(), as_batch(other, changed, garbage=change == "garbage"))
    assert sum(bool(each.any()) for each in expected) > 30
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.long(but_first=True)
def test_compiled_gradients_take_no_notice_either(trained):
    policy, given = canter.load(trained.path), yards()
    agent, generator = policy.agent.requires_grad_(), np.random.default_rng(0)

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.agent = agent

        @canter.tensor_only
        def measure(self, obs):
            return outputs_and_gradients(self.agent, obs)

    probe, accelerator = Probe(), Accelerator()
    with accelerator:
        found = probe.measure(as_batch(policy, [shuffled(obs, generator)[0] for obs in given], garbage=True))
    assert (len(accelerator.programs), accelerator.fallbacks) == (1, [])
    torch.testing.assert_close(found, outputs_and_gradients(agent, as_batch(policy, given)), atol=1e-4, rtol=1e-3)


def test_the_chances_of_a_pointer_move_with_their_entities(trained):
    for obs in yards():
        other, places = shuffled(obs, np.random.default_rng(1))
        chances, moved = (np.ravel(trained.policy.inspect(each)["probabilities"]) for each in (obs, other))
        np.testing.assert_allclose(moved[: len(places)], chances[places], atol=1e-6)
        assert chances[: len(places)].sum() == pytest.approx(1)


@pytest.mark.parametrize("key", ["roads", "order", "tool"])
def test_links_the_order_of_characters_and_the_branch_are_read(trained, key):
    obs = Yard().reset(seed=0)[0] | {"order": "abc", "tool": (1, np.zeros(2, np.float32))}
    obs["roads"] = obs["roads"]._replace(nodes=np.eye(2), edges=np.array([1]), edge_links=np.array([[0, 1]]))
    other = {"roads": obs["roads"]._replace(edge_links=np.array([[1, 0]])), "order": "cab", "tool": (0, 0)}[key]
    values = [trained.policy.inspect(each)["value"] for each in (obs, obs | {key: other})]
    assert abs(values[0] - values[1]) > 1e-6


def test_statistics_are_by_feature_over_those_present():
    class Pair(Flagged):
        def reset(self, **_):
            self.rows = np.float32([[1, 10], [0, 30]])
            return self.rows, {}

    agent = quick.train(env=Pair, capacity=16, steps=64).agent
    (mean,) = {tuple(each.tolist()) for name, each in agent.named_buffers() if name.endswith("convert.mean")}
    assert mean == pytest.approx((0, 20), rel=1e-3)  # The flag stays a flag.


class OwnEncoder(nn.Module):
    """Gives the entities too, so that they can be pointed to."""

    def __init__(self, shapes):
        super().__init__()
        self.layer = nn.Linear(shapes["obs"][-1], 8)

    def forward(self, leaves):
        entities, present = self.layer(leaves["obs"]).tanh(), leaves["obs.present"]
        return (entities * present[..., None]).sum(1), {"obs": entities}


def test_a_users_encoder_is_told_who_is_present_and_can_point():
    env = functools.partial(Flagged, pointing=True)
    run = quick.train(env=env, points_to="obs", encoder=OwnEncoder, steps=640, lr=1e-2)
    assert canter.evaluate(run.policy, Flagged(pointing=True, most=7), episodes=30).mean == 1
