"""Between an agent's action, which is one tensor, and the named parts that an environment takes."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.random import Random
from canter.core.spaces import Spaces
from canter.maths.losses import one_hot
from canter.maths.masks import uniform_choice

Takes = Literal["discrete", "continuous", "any"]
"""Which actions an agent can take, and the form that it gives them.

- `discrete`: the index of a combination of all choices, int64 [...].
- `continuous`: numbers in [-1, 1], float [..., D].
- `any`: one choice [...], several [..., K], numbers [..., D], or choices then numbers as floats [..., K + D].
"""


class ChoiceGrid(nn.Module):
    """Lays flags or logits out with a row for each choice. [..., sum(choices)] -> [..., K, max(choices)]."""

    slot: Tensor
    exists: Tensor

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        sizes, value = torch.tensor(choices)[:, None], torch.arange(max(choices))
        self.ragged = len(set(choices)) > 1
        self.register_buffer("exists", value < sizes, persistent=False)
        self.register_buffer("slot", (sizes.cumsum(0) - sizes + value * self.exists).flatten(), persistent=False)

    def forward(self, flat: Tensor, fill: float | bool) -> Tensor:
        grid = (flat.index_select(-1, self.slot) if self.ragged else flat).reshape(*flat.shape[:-1], *self.exists.shape)
        if not self.ragged:
            return grid
        return grid & self.exists if grid.dtype == torch.bool else torch.where(self.exists, grid, fill)


class ActionInput(nn.Module):
    """Any action as a critic's input: its choices one-hot, and then its numbers."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.choices, self.is_index = spaces.choices, len(spaces.choices) == 1 and not spaces.numbers

    def forward(self, action: Tensor) -> Tensor:
        if not self.choices:
            return action
        action = action[..., None] if self.is_index else action
        codes = [one_hot(action[..., k].long(), size).float() for k, size in enumerate(self.choices)]
        numbers = [action[..., len(codes) :]] if action.is_floating_point() else []
        return torch.cat([*codes, *numbers], -1)


class ActionMap(nn.Module):
    """An agent's actions [N, ...] -> the parts of the action space, in its units and within its bounds.

    A bounded number is mapped from [-1, 1]. One with a single bound is measured from that bound.
    """

    sizes: Tensor
    strides: Tensor
    starts: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    half_range: Tensor

    def __init__(self, spaces: Spaces, takes: Takes) -> None:
        super().__init__()
        self.spaces = spaces
        choices = spaces.choices
        self.as_index = not spaces.numbers and (takes == "discrete" or len(choices) == 1)
        self.grid = ChoiceGrid(choices) if choices else None
        low, high = (
            torch.tensor([bound for part in spaces.parts for bound in getattr(part, side)], dtype=torch.float64)
            for side in ("low", "high")
        )
        bounded = low.isfinite() & high.isfinite()
        only_bound = low.nan_to_num(neginf=0) + high.nan_to_num(posinf=0)
        strides = [math.prod(choices[k + 1 :]) for k in range(len(choices))] if self.as_index else []
        constants = {
            "sizes": torch.tensor(choices, dtype=torch.int64),
            "strides": torch.tensor(strides, dtype=torch.int64),
            "starts": torch.tensor([start for part in spaces.parts for start in part.starts], dtype=torch.int64),
            "low": low.float(),
            "high": high.float(),
            "centre": torch.where(bounded, (high + low) / 2, only_bound).float(),
            "half_range": torch.where(bounded, (high - low) / 2, 1.0).float(),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, action: Tensor) -> dict[str, Tensor]:
        count = len(self.spaces.choices)
        flat = {"choice": self.choices(action) + self.starts} if count else {}
        if self.spaces.numbers:
            flat["number"] = (self.centre + self.half_range * action[:, count:]).clamp(self.low, self.high)
        parts, used = {}, dict.fromkeys(flat, 0)
        for part in self.spaces.parts:
            start, used[part.kind] = used[part.kind], used[part.kind] + part.size
            parts[part.name] = flat[part.kind][:, start : used[part.kind]].reshape(-1, *part.shape)
        return parts

    def from_parts(self, parts: Mapping[str, Array]) -> Tensor:
        """The inverse: an agent's own form of actions that were taken in real units."""

        def joined(kind: str) -> Tensor:
            own = (parts[part.name].reshape(-1, part.size) for part in self.spaces.parts if part.kind == kind)
            return torch.from_numpy(np.hstack(list(own))).to(self.low.device)

        choices = [joined("choice") - self.starts] if self.spaces.choices else []
        if not self.spaces.numbers:
            return (choices[0] * self.strides).sum(-1) if self.as_index else choices[0]
        numbers = (joined("number").clamp(self.low, self.high) - self.centre) / self.half_range.clamp(min=1e-30)
        return torch.cat([*(each.float() for each in choices), numbers], -1)

    def agent_bounds(self) -> Tensor:
        """The least and the greatest of an agent's numbers that are not clipped. -> [2, D]."""
        return (torch.stack([self.low, self.high]) - self.centre) / self.half_range.clamp(min=1e-30)

    def obeys(self, action: Tensor, mask: Tensor) -> Tensor:
        """Whether every one of these actions is legal."""
        assert self.grid is not None
        legal: Tensor = self.grid(mask, False)
        return legal.gather(-1, self.choices(action)[..., None]).all()

    def choices(self, action: Tensor) -> Tensor:
        """The discrete elements of these actions, each counted from zero. -> [N, K]."""
        count = len(self.spaces.choices)
        if not self.as_index:
            return action[:, :count].long()
        return action[:, None] if count == 1 else action[:, None] // self.strides % self.sizes

    def uniform(self, count: int, mask: Tensor | None, random: Random) -> Tensor:
        """`count` legal actions drawn uniformly, in the agent's form."""
        numbers = 2 * random.uniform((count, self.spaces.numbers)) - 1 if self.spaces.numbers else None
        if self.grid is None:
            assert numbers is not None
            return numbers
        legal = self.grid.exists.expand(count, -1, -1) if mask is None else self.grid(mask, False)
        choices = uniform_choice(legal, random)
        if numbers is not None:
            return torch.cat([choices.float(), numbers], -1)
        return (choices * self.strides).sum(-1) if self.as_index else choices
