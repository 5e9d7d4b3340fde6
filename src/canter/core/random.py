"""Randomness as an argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.devices import send
from canter.core.seeds import derive_generator


class Random:
    """A source of noise for tensor-only code.

    Each kind of draw has its own generator, and a generator gives the same numbers in one call as in
    several. So compiled code can get all of a call's draws beforehand, and they equal eager's.
    """

    def __init__(self, seed: int, purpose: str = "", device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.generators = {kind: derive_generator(seed, purpose, kind) for kind in ("normal", "uniform")}

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Standard normal draws."""
        return send(self.on_host("normal", shape), self.device)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Draws from [0, 1)."""
        return send(self.on_host("uniform", shape), self.device)

    def on_host(self, kind: str, shape: Sequence[int]) -> Tensor:
        """Draws are made on the CPU whatever the device, so that a seed means the same everywhere."""
        generator = self.generators[kind]
        draw = generator.standard_normal if kind == "normal" else generator.random
        return torch.from_numpy(draw(tuple(shape), dtype=np.float32))

    def state_dict(self) -> dict[str, Any]:
        return {kind: generator.bit_generator.state for kind, generator in self.generators.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind, generator in self.generators.items():
            generator.bit_generator.state = state[kind]
