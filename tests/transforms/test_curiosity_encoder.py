"""Curiosity builds a copy of the user's encoder, which must give in evaluation mode what it gives in learning."""

import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import canter


def test_its_attention_avoids_the_fused_kernels_as_the_agents_does():
    built = []

    class Attending(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
            built.append(self.layer)

        def forward(self, leaves):
            return self.layer(leaves["obs"][:, None])[:, 0]

    with canter.Learner("dqn", Box(-1, 1, (4,)), Discrete(2), encoder=Attending, curiosity="icm", compile="off"):
        steps, bias = torch.randn(1, 3, 4), torch.randn(3, 3)
        assert len(built) > 1
        for layer in built:
            with torch.no_grad():
                torch.testing.assert_close(layer.eval()(steps, bias), layer.train()(steps, bias))
