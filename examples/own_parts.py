"""A head, an optimiser and an encoder of your own. All three are compiled with the rest.

canter train examples/own_parts.py:BottleneckDQN CartPole-v1
canter train ppo CartPole-v1 --encoder examples/own_parts.py:NormalizedEncoder
"""

import math

import torch
from torch import nn

import canter


class BottleneckDQN(canter.agents.DQN):
    class Settings(canter.agents.DQN.Settings):
        bottleneck: int = 16  # The width of the layer before the action values.
        weight_decay: float = 1e-2  # AdamW's.

    def make_head(self, features, outputs):
        width = self.settings.bottleneck
        return nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, outputs))

    def make_optimizer(self, parameters, lr):
        return torch.optim.AdamW(parameters, lr=lr, weight_decay=self.settings.weight_decay)


class NormalizedEncoder(nn.Module):
    """`shapes` has the name and shape of each leaf of an observation; `forward` gets them as [B, *shape]."""

    def __init__(self, shapes):
        super().__init__()
        inputs = sum(math.prod(shape) for shape in shapes.values())
        self.layers = nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), nn.SiLU())

    def forward(self, leaves):
        return self.layers(torch.cat([leaf.flatten(1) for leaf in leaves.values()], -1))
