"""The encoder that agents get for arrays and images, if the user brings none."""

from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.errors import SettingError
from canter.nets.norms import SpectralConv2d

Vision = Literal["auto", "nature", "fine", "small", "strided", "gamma", "hadamax", "impala"]

# For each layer: channels, kernel, stride, padding.
_PLANS = {
    "nature": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),  # Mnih et al. 2015.
    "fine": ((16, 3, 1, 1),),
    "small": ((32, 3, 2, 0), (32, 3, 1, 0)),
    "strided": ((32, 3, 2, 0), (32, 3, 2, 0), (32, 3, 2, 0), (32, 3, 1, 0)),  # Fujimoto et al. 2025.
    "gamma": ((32, 3, 2, 1), (48, 3, 2, 1), (64, 3, 1, 0), (64, 3, 2, 0), (64, 3, 1, 0)),
}
_HALVING = (32, 3, 2, 1)
_MOST_CELLS = 144  # "auto" halves a feature map until it has no more positions than this.
_LARGE_SIDE = 36  # The least that the Nature network takes.

# For each block: channels, kernel, pool window, pool stride, and the pool's padding before and after.
_HADAMAX = ((32, 8, 4, 4, (0, 0)), (64, 4, 2, 2, (0, 1)), (64, 3, 3, 1, (1, 1)))
_HADAMAX_FINE = ((16, 3, 3, 1, (1, 1)),)

_IMPALA_CHANNELS = (32, 64, 64)
_IMPALA_SIDE = 6  # Its last feature map is no larger.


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


class ChannelsLastConv2d(nn.Conv2d):
    """A convolution whose result is channels-last in memory. Later layers keep that layout, and are far quicker in it.

    PyTorch follows the layout of the weights, so only they are rearranged. That spares compiled code copying the image.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        result: Tensor = self._conv_forward(input, weight, self.bias)
        return result


def convolutions(shape: tuple[int, ...], vision: Vision = "auto", layer_norm: bool = False) -> nn.Sequential:
    """With "auto": the Nature network where it fits and a finer one elsewhere, then halving until the map is small."""
    channels, height, width = shape
    large = min(height, width) >= _LARGE_SIDE
    if vision == "hadamax":
        return _hadamax(channels, large)
    if vision == "impala":
        return _impala(channels, max(height, width), layer_norm)
    layers = nn.Sequential()
    plan = list(_PLANS[vision if vision != "auto" else "nature" if large else "fine"])
    while plan or (vision == "auto" and height * width > _MOST_CELLS):
        outputs, kernel, stride, padding = plan.pop(0) if plan else _HALVING
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        if min(height, width) < 1:
            raise SettingError(f'vision={vision!r} needs larger images than {shape[1]} x {shape[2]}. Use "auto".')
        layers.append((nn.Conv2d if layers else ChannelsLastConv2d)(channels, outputs, kernel, stride, padding))
        if layer_norm or vision == "gamma":
            layers.append(ChannelNorm(outputs))
        layers.append(nn.ELU() if vision in ("small", "strided") else nn.ReLU())
        channels = outputs
    if vision == "strided":
        layers.insert(0, Centre())
    return layers.append(nn.Flatten())


class Centre(nn.Module):
    """Moves pixels from [0, 1] to either side of zero."""

    def forward(self, x: Tensor) -> Tensor:
        return x - 0.5


def _hadamax(channels: int, large: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for outputs, kernel, window, stride, pool_padding in _HADAMAX if large else _HADAMAX_FINE:
        layers.append(HadamaxBlock(channels, outputs, kernel, window, stride, pool_padding))
        channels = outputs
    return layers.append(nn.Flatten())


def _impala(channels: int, side: int, layer_norm: bool) -> nn.Sequential:
    """The residual network of Espeholt et al. 2018, as BTR has it (Clark et al. 2025): twice as wide, and pooled.

    On Atari's 84 x 84, the last halving has the very windows of BTR's adaptive pool, which not every export can write.
    """
    layers = nn.Sequential()
    for outputs in _IMPALA_CHANNELS:
        layers.extend([ChannelsLastConv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
        layers.extend([ChannelNorm(outputs)] if layer_norm else [])
        layers.extend([ImpalaBlock(outputs), ImpalaBlock(outputs)])
        channels, side = outputs, (side + 1) // 2
    while side > _IMPALA_SIDE:
        layers.append(nn.MaxPool2d(3, 2, 1))
        side = (side + 1) // 2
    return layers.extend([nn.ReLU(), nn.Flatten()])


class ImpalaBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (SpectralConv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.change = nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.change(x)
        return x + change


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels at each pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class HadamaxBlock(nn.Module):
    """The max-pooled product of two normalised convolutions (Kooi et al. 2025), which are computed as one."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, window: int, stride: int, pool_padding: tuple[int, int]
    ) -> None:
        super().__init__()
        self.padding, self.pool_padding = ((kernel - 1) // 2, kernel // 2) * 2, pool_padding * 2
        self.convolution = ChannelsLastConv2d(inputs, 2 * outputs, kernel)
        self.norms = nn.ModuleList(ChannelNorm(outputs) for _ in range(2))
        self.pool = nn.MaxPool2d(window, stride)
        # Glorot's variance for each branch; 0.8796 is the deviation of a unit normal cut at two.
        std = (2 / ((inputs + outputs) * kernel**2)) ** 0.5 / 0.8796
        nn.init.trunc_normal_(self.convolution.weight, std=std, a=-2 * std, b=2 * std)
        assert self.convolution.bias is not None
        nn.init.zeros_(self.convolution.bias)

    def forward(self, x: Tensor) -> Tensor:
        branches = self.convolution(nn.functional.pad(x, self.padding)).chunk(2, 1)
        one, other = (
            nn.functional.gelu(norm(branch), approximate="tanh")
            for norm, branch in zip(self.norms, branches, strict=True)
        )
        pooled: Tensor = self.pool(nn.functional.pad(one * other, self.pool_padding, value=-torch.inf))
        return pooled
