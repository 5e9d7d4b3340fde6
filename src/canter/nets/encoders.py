"""The encoder that agents get when the user brings none."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from canter.nets.vision import Vision, convolutions


class DefaultEncoder(nn.Module):
    """Convolves each image, flattens the other leaves, and joins them all."""

    def __init__(
        self, shapes: dict[str, tuple[int, ...]], images: Collection[str], vision: Vision, layer_norm: bool
    ) -> None:
        super().__init__()
        self.names = list(shapes)
        self.branches = nn.ModuleList(
            convolutions(shape, vision, layer_norm) if name in images else nn.Flatten()
            for name, shape in shapes.items()
        )

    def forward(self, leaves: dict[str, Tensor]) -> Tensor:
        features = [branch(leaves[name]) for name, branch in zip(self.names, self.branches, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)
