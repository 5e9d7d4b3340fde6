"""A Beta policy: Chou, Maturana and Scherer 2017, "Improving Stochastic Policy Gradients in Continuous Control with
Deep Reinforcement Learning using the Beta Distribution" (ICML).

A Beta distribution ends where the actions do, so no draw is clipped, and clipping cannot bias the gradient.
"""

import math

import torch
from torch import nn

import canter


class StretchedBeta:
    """Independent Beta distributions, stretched from (0, 1) to (-1, 1)."""

    def __init__(self, alpha, beta):
        self.alpha, self.beta = alpha, beta
        self.unit = torch.distributions.Beta(alpha, beta, validate_args=False)

    def sample(self, random):
        return 2 * random.beta(self.alpha, self.beta) - 1

    def mode(self):  # The greedy action is the mean.
        return 2 * self.unit.mean - 1

    def log_prob(self, action):
        return (self.unit.log_prob(((action + 1) / 2).clamp(1e-6, 1 - 1e-6)) - math.log(2)).sum(-1)

    def entropy(self):
        return (self.unit.entropy() + math.log(2)).sum(-1)

    def describe(self):
        return {"alpha": self.alpha, "beta": self.beta}


class BetaActor(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, obs):  # Both parameters are above 1, so that the density has one peak.
        return StretchedBeta(*(1 + nn.functional.softplus(self.head(self.body(obs)))).chunk(2, -1))


class BetaPPO(canter.agents.PPO):
    takes = "continuous"

    def make_actor(self, body):
        return BetaActor(body, self.make_head(body.features, 2 * self.spaces.numbers))


if __name__ == "__main__":
    canter.train(BetaPPO, "Pendulum-v1", steps=100_000)
