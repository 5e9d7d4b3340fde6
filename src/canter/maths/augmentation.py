"""Random changes to a batch's images, which a network should learn to ignore."""

import dataclasses

import torch
from torch import Tensor

from canter.core.random import Random
from canter.core.records import Obs
from canter.core.spaces import Leaf, Spaces


def random_shift(obs: Obs, spaces: Spaces, random: Random, pixels: int = 4, least_side: int = 0) -> Obs:
    """Moves each image by up to `pixels` each way, and repeats its edge into the gap (DrQ; Kostrikov et al. 2021).

    The frames of a stack move together. Images with a side below `least_side`, and other leaves, stay as they are.
    """
    images = [leaf for leaf in spaces.leaves if leaf.kind == "image" and min(_sides(leaf).values()) >= least_side]
    shifted = {leaf.name: _shifted(obs.leaves[leaf.name], leaf, pixels, random) for leaf in images if pixels}
    return dataclasses.replace(obs, leaves=obs.leaves | shifted) if shifted else obs


def _sides(leaf: Leaf) -> dict[int, int]:
    """By axis, counted from the end."""
    return {axis: leaf.shape[axis] for axis in ((-3, -2) if leaf.channels_last else (-2, -1))}


def _shifted(images: Tensor, leaf: Leaf, pixels: int, random: Random) -> Tensor:
    own_axes = len(leaf.shape) + 1
    for axis, side in _sides(leaf).items():
        shift = (random.uniform((*images.shape[:-own_axes], *[1] * own_axes)) * (2 * pixels + 1)).long() - pixels
        places = torch.arange(side, device=images.device).view(side, *[1] * (-axis - 1))
        images = images.gather(axis, (places + shift).clamp(0, side - 1).expand(images.shape))
    return images
