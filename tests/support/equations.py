"""Agents and batches for checking equations exactly. Use them with the `float64` fixture of tests/agents."""

import dataclasses

import torch
from torch import nn

from canter.agents import C51, DQN, PPO, SAC
from canter.agents.building import build_agent
from canter.agents.continuous.ddpg import DeterministicAgent
from canter.agents.targets import SoftTargetSettings
from canter.core.records import Batch, Obs
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.nets.ensembles import EnsembleLinear

VECTOR = Leaf(name="obs", kind="number", shape=(3,), dtype="float32")
STATE = Leaf(name="obs", kind="category", shape=(), dtype="int64", sizes=(5,), starts=(0,))
CHOICE = ActionPart(name="action", kind="choice", shape=(), sizes=(3,), starts=(0,))
NUMBERS = ActionPart(name="action", kind="number", shape=(2,), low=(-1, -1), high=(1, 1))
EXACT = {"atol": 1e-8, "rtol": 0}


def make(cls, leaf=VECTOR, parts=None, masked=False, **settings):
    """With plain SGD at rate 1 and no clipping, a change of weights is a gradient."""
    usual = NUMBERS if cls.takes == "continuous" or issubclass(cls, SAC) else CHOICE
    spaces = Spaces(leaves=(leaf,), parts=parts or (usual,), masked=masked)
    plain = {"hidden": (8,), "activation": "tanh", "optimizer": "sgd", "lr": 1.0, "max_grad_norm": None}
    if issubclass(cls, PPO) and cls.Settings().gae_lambda == "auto":
        plain["gae_lambda"] = 0.98
    if issubclass(cls, DeterministicAgent):
        plain["saturation_weight"] = 0
    if issubclass(cls, DQN) and not issubclass(cls, C51):
        plain["loss"] = "huber"
    if issubclass(cls.Settings, SoftTargetSettings):
        plain["tau"] = 0.005
    return build_agent(cls, spaces, cls.Settings(**plain | settings), seed=0)


def batch_for(agent, shape=(6,), **fields):
    def obs():
        leaf = agent.spaces.leaves[0]
        return Obs(leaves={"obs": torch.randn(*shape, 1, 3) if leaf is VECTOR else torch.randint(5, (*shape, 1))})

    terminated = torch.rand(shape) < 0.3
    continues = ~terminated
    continues[-1] = False
    action = 2 * torch.rand(*shape, 2) - 1 if agent.spaces.numbers else torch.randint(3, shape)
    return Batch(
        **{"obs": obs(), "action": action, "reward": torch.randn(shape), "discount": 0.9 * ~terminated}
        | {"next_obs": obs(), "terminated": terminated, "truncated": torch.zeros(shape).bool()}
        | {"continues": continues, "weight": torch.ones(shape), "extras": {}, "info": {}}
        | fields
    )


def with_extras(batch, **extras):
    return dataclasses.replace(batch, extras=batch.extras | extras)


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def shake(module):
    for name, weight in module.named_parameters():
        if not name.startswith("scheduled."):
            weight.data += 0.3 * torch.randn_like(weight)


def copy_layers(source, target):
    """Gives `target` the weights of `source`'s linear layers, whether either is plain or an ensemble of one."""
    for theirs, mine in zip(linear_layers(source), linear_layers(target), strict=True):
        for own, given in zip(mine, theirs, strict=True):
            own.copy_(given)


def linear_layers(*modules):
    """Each one's weight [outputs, inputs] and bias, as views."""
    layers = [each for module in modules for each in (module if isinstance(module, tuple) else [module])]
    found = [layer for module in layers for layer in module.modules() if isinstance(layer, nn.Linear | EnsembleLinear)]
    return [
        (each.weight.data, each.bias.data)
        if isinstance(each, nn.Linear)
        else (each.weight.data[0].T, each.bias.data[0, 0])
        for each in found
    ]


def carrying(batch, **carry):
    return dataclasses.replace(batch, obs=dataclasses.replace(batch.obs, carry=carry))
