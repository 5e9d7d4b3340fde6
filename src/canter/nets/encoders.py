"""The encoder that agents get when the user brings none."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]

_NATURE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))  # Channels, kernel, stride, padding (Mnih et al. 2015).
_NATURE_SMALLEST_SIDE = 36
_FINE = ((16, 3, 1, 1),)
_HALVING = (32, 3, 2, 1)
_MOST_CELLS = 144


def convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """The Nature network where it fits and a finer one elsewhere, then halving until the map is small."""
    plan = list(_NATURE if min(height, width) >= _NATURE_SMALLEST_SIDE else _FINE)
    layers = nn.Sequential()
    while plan or height * width > _MOST_CELLS:
        outputs, kernel, stride, padding = plan.pop(0) if plan else _HALVING
        layers.extend([nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU()])
        channels = outputs
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    return layers.append(nn.Flatten())


class DefaultEncoder(nn.Module):
    """Convolves each image, flattens the other leaves, and joins them all."""

    def __init__(self, shapes: Shapes, images: Collection[str]) -> None:
        super().__init__()
        self.names = list(shapes)
        self.branches = nn.ModuleList(
            convolutions(*shape) if name in images else nn.Flatten() for name, shape in shapes.items()
        )

    def forward(self, leaves: dict[str, Tensor]) -> Tensor:
        features = [branch(leaves[name]) for name, branch in zip(self.names, self.branches, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)
