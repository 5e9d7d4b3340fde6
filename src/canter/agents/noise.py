"""Exploration that is correlated in time, for any agent whose `act` draws normal noise for its numbers."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from canter.agents.settings import AgentSettings
from canter.core.random import Random
from canter.maths.distributions import pink_noise


class NoiseSettings(AgentSettings):
    """Gives the setting `noise` to an agent whose `act` explores by `random.normal` of its actions' shape."""

    noise: Literal["gaussian", "pink"] = "gaussian"  # Exploration noise: independent, or correlated in time.


def has_pink_noise(settings: AgentSettings) -> bool:
    return isinstance(settings, NoiseSettings) and settings.noise == "pink"


class PinkRandom(Random):
    """For one call of `act`. Its first normal draw for each stream's numbers is the next of a pink sequence.

    Each step's draw is standard normal as before, so no log-probability changes.
    """

    def __init__(self, white: Random, state: Tensor) -> None:
        """`state` is [N, D, walks]."""
        self.device, self.white, self.state, self.is_used = white.device, white, state, False

    def normal(self, shape: Sequence[int]) -> Tensor:
        streams, numbers, _ = self.state.shape
        if self.is_used or len(shape) < 2 or (shape[0], shape[-1]) != (streams, numbers):
            return self.white.normal(shape)
        (noise, self.state), self.is_used = pink_noise(self.state, self.white.normal(self.state.shape)), True
        return torch.broadcast_to(noise.view(streams, *[1] * (len(shape) - 2), numbers), tuple(shape))

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self.white.uniform(shape)
