"""Running statistics of observations and returns, kept in float64 so that large offsets lose nothing."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.ranks import join_over_ranks
from canter.core.spaces import Leaf, sets_of
from canter.nets.inputs import Standardize, has_statistics

UNMEASURED = -1.0  # The variance of a sensor that was added later, until its first samples set its moments.
_ELEMENTS_AT_ONCE = 2**22
_WILD = 1000  # Times the range of the other values.


def _variance_and_mean(samples: Array) -> tuple[Tensor, Tensor]:
    """A warm-up of images would take gigabytes as float64, so a few of its columns are converted at a time."""
    columns = samples.reshape(len(samples), math.prod(samples.shape[1:]))
    parts = np.array_split(columns, min(columns.size // _ELEMENTS_AT_ONCE, columns.shape[1] - 1) + 1, axis=1)
    found = [torch.var_mean(torch.from_numpy(part.astype(np.float64)), 0, correction=0) for part in parts]
    variance, mean = (torch.cat(each).reshape(samples.shape[1:]) for each in zip(*found, strict=True))
    return variance, mean


def _without_wild_values(samples: Array, moments: "Moments") -> Array:
    """Replaces a rare and huge value, such as a sensor's code for no reading, which would flatten all the others.

    Where the others are all equal, the rare ones are all that there is to measure, and stay.
    """
    if not (rare := len(samples) // 10):
        return samples
    deviation = moments.variance.clamp(min=0).sqrt().numpy(force=True)
    if float(samples.max()) - float(samples.min()) <= _WILD * deviation.min():  # As nearly always. It saves a sort.
        return samples
    low, high = np.sort(samples, 0)[[rare, -1 - rare]].astype(np.float64)
    reach = _WILD * np.maximum(high - low, deviation)
    is_wild = (high > low) & ((samples < low - reach) | (samples > high + reach))
    return np.where(is_wild, samples.clip(low, high), samples) if is_wild.any() else samples


class Moments(nn.Module):
    """The mean and variance of all samples so far, merged batch by batch (Chan et al. 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))

    def absorb(self, samples: Array) -> None:
        """[B, *shape]."""
        variance, mean = _variance_and_mean(samples)
        if (is_new := self.variance == UNMEASURED).any():
            self.mean.copy_(torch.where(is_new, mean.to(is_new.device), self.mean))
            self.variance.copy_(torch.where(is_new, variance.to(is_new.device), self.variance))
        self.count += len(samples)
        share, shift = len(samples) / self.count, mean.to(self.mean.device) - self.mean
        self.variance += share * (variance.to(shift.device) + (1 - share) * shift.square() - self.variance)
        self.mean += share * shift


class ObsStatistics(nn.Module):
    """The moments of each leaf that has no known range. Those of a set are by feature, over the entities present."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        measured = [leaf for leaf in leaves if has_statistics(leaf)]
        self.names = [leaf.name for leaf in measured]
        self._numbers = [leaf.name for leaf in measured if leaf.kind == "number"]
        self.moments = nn.ModuleList(Moments(leaf.of_entity.shape) for leaf in measured)
        self._padded = {leaf.name: leaf for leaf in measured if leaf.present or leaf.of_set}
        self._sets = sets_of(leaves)
        self.reads = list(dict.fromkeys([*self.names, *(leaf.present for leaf in measured if leaf.present)]))

    @property
    def empty(self) -> bool:
        return any(
            each.count == 0 or (each.variance == UNMEASURED).any() for each in self.moments if isinstance(each, Moments)
        )

    def absorb(self, leaves: dict[str, Array], networks: Iterable[nn.Module], robust: bool = True) -> None:
        """Takes in fresh values of what it `reads`, and hands the result to `networks`' `Standardize` layers."""
        for name, moments in zip(self.names, self.moments, strict=True):
            assert isinstance(moments, Moments)
            if len(samples := join_over_ranks(self._without_padding(name, leaves))):
                moments.absorb(_without_wild_values(samples, moments) if robust and name in self._numbers else samples)
        self.hand_to(networks)

    def _without_padding(self, name: str, leaves: dict[str, Array]) -> Array:
        if (leaf := self._padded.get(name)) is None:
            return leaves[name]
        present: Array = leaves[leaf.present] != 0 if leaf.present else self._sets[leaf.of_set].presence(leaves)
        return leaves[name][present]

    def hand_to(self, networks: Iterable[nn.Module]) -> None:
        layers = [layer for layer in networks if isinstance(layer, Standardize)]
        for name, moments in zip(self.names, self.moments, strict=True):
            assert isinstance(moments, Moments)
            # No epsilon is added, so that tiny units fare like any others. A constant is only centred.
            mean, scale = moments.mean, torch.where(moments.variance > 1e-30, moments.variance.rsqrt(), 1.0)
            if name in self._padded:  # Only zeros and ones have this variance. They are flags, and stay as they are.
                is_flag = (moments.variance - mean * (1 - mean)).abs() <= 1e-9 * mean
                mean, scale = torch.where(is_flag, 0.0, mean), torch.where(is_flag, 1.0, scale)
            for layer in layers:
                if layer.leaf_name == name:
                    layer.mean.copy_(mean)
                    layer.scale.copy_(scale)


class RewardScale(nn.Module):
    """What rewards are divided by: the deviation of their running discounted sum.

    It is at least a tenth of the largest such sum. That bounds rare and constant rewards without
    clipping them, which would change the task: in one-step episodes, it would make 99 and 101 the same.
    """

    peak: Tensor
    divisor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments()
        self.register_buffer("peak", torch.zeros((), dtype=torch.float64))
        self.register_buffer("divisor", torch.ones((), dtype=torch.float64))

    def absorb(self, discounted_sums: Array) -> None:
        discounted_sums = join_over_ranks(discounted_sums)
        self.moments.absorb(discounted_sums)
        self.peak.clamp_(min=float(np.abs(discounted_sums).max()))
        if self.peak > 0:
            self.divisor.copy_(torch.maximum(self.moments.variance.sqrt(), self.peak / 10))
