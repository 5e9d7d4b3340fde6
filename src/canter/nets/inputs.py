"""From an observation's raw leaves to what an encoder is given."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.core.spaces import Leaf, sets_of

_USUAL = 10.0  # Deviations from the mean.
_LONGEST_TAIL = 70.0  # What 1e30 deviations add. Further out, float32 overflows.


class Standardize(nn.Module):
    """Subtracts a mean and divides by a deviation, both set from outside.

    Beyond the usual range it is logarithmic, so that rare values stay apart and none is large. `clip` cuts them off.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf, clip: bool = False) -> None:
        super().__init__()
        self.leaf_name, self.clip = leaf.name, clip
        shape = leaf.of_entity.shape
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64 if leaf.dtype == "float64" else None))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        standard = (x - self.mean).float() * self.scale
        if self.clip:
            return standard.clamp(-_USUAL, _USUAL)
        # Written so that it compiles to one vectorised loop: flat, and with no clamp just before the logarithm.
        flat = standard.flatten()
        usual = flat.clamp(-_USUAL, _USUAL)
        tail = (1 + (flat - usual).abs()).log().clamp(max=_LONGEST_TAIL)
        return (usual + flat.sign() * tail).view_as(standard)


class OneHot(nn.Module):
    """The one-hot codes of a leaf's elements, side by side. [..., *shape] -> [..., sum(sizes)]."""

    element: Tensor
    value: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.elements, self.axes = leaf.size, len(leaf.shape)
        values = [torch.arange(size) + start for start, size in zip(leaf.starts, leaf.sizes, strict=True)]
        self.register_buffer("value", torch.cat(values), persistent=False)
        self.register_buffer(
            "element", torch.repeat_interleave(torch.tensor(leaf.sizes), output_size=sum(leaf.sizes)), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(*x.shape[: x.dim() - self.axes], self.elements)
        return (x if self.elements == 1 else x.index_select(-1, self.element)) == self.value


def has_statistics(leaf: Leaf) -> bool:
    """Whether `normalize_obs` applies: the other kinds have a known range."""
    return leaf.kind == "number" or (leaf.kind == "image" and leaf.bounds is None)


class LeafInput(nn.Module):
    """Prepares one leaf. Raw [B, S, *leaf.shape] -> float [B, *self.shape], for a stack of S frames."""

    def __init__(self, leaf: Leaf, frames: int, normalize: bool, clip: bool = False) -> None:
        super().__init__()
        self.leaf = leaf
        self.convert: nn.Module = nn.Identity()
        self.is_index = bool(leaf.links) or leaf.role == "text"
        if leaf.kind == "category" and not self.is_index:
            self.convert = OneHot(leaf.of_entity)
        elif normalize and has_statistics(leaf):
            self.convert = Standardize(leaf, clip)
        self.shape = _prepared_shape(leaf, frames)

    def forward(self, raw: Tensor, present: Tensor | None = None) -> Tensor:
        """`present` has the leading axes of `raw`, and says where that is no padding. The padding becomes zeros."""
        x: Tensor = self.convert(raw)
        x = x if self.is_index else x.float()
        if present is not None:
            x = torch.where(present.reshape(*present.shape, *[1] * (x.dim() - present.dim())), x, torch.zeros_like(x))
        if self.leaf.bounds is not None:
            darkest, brightest = self.leaf.bounds
            x = (x - darkest if darkest else x) / (brightest - darkest or 1.0)
        if self.leaf.channels_last:
            x = x.movedim(-1, 2)
        return x.reshape(-1, *self.shape)


class ObsInputs(nn.Module):
    """Prepares every leaf: numbers normalised, categories one-hot, images channel-first and scaled by their bounds.

    Each set and text also gets flags that say what of it is there. Characters and links stay indices.
    """

    def __init__(self, leaves: Sequence[Leaf], frames: int, normalize: bool, clip: bool = False) -> None:
        super().__init__()
        prepared = [LeafInput(leaf, frames, normalize, clip) for leaf in leaves]
        self.leaves, self.names = nn.ModuleList(prepared), [leaf.name for leaf in leaves]
        self.shapes = {each.leaf.name: each.shape for each in prepared}
        self._indices = [each.leaf.name for each in prepared if each.is_index]
        self._zero_padded = [each for each in sets_of(leaves).values() if each.flags is None]
        self._texts = [leaf.name for leaf in leaves if leaf.role == "text"]
        stack = (frames,) * (frames > 1)
        self.shapes |= {each.presence_name: (*stack, each.capacity) for each in self._zero_padded}
        self.shapes |= {f"{name}.present": self.shapes[name] for name in self._texts}
        self._flags = {leaf.name: leaf.present for leaf in leaves if leaf.present}
        self._flags |= {each.features[0].name: each.presence_name for each in self._zero_padded}

    def forward(self, raw: dict[str, Tensor]) -> dict[str, Tensor]:
        derived = {each.presence_name: each.presence(raw) for each in self._zero_padded}
        derived |= {f"{name}.present": raw[name] != 0 for name in self._texts}
        flags = {name: derived[name] if name in derived else raw[name] != 0 for name in self._flags.values()}
        prepared = {
            name: prepare(raw[name], flags[self._flags[name]]) if name in self._flags else prepare(raw[name])
            for name, prepare in zip(self.names, self.leaves, strict=True)
        }
        return prepared | {name: each.float().reshape(-1, *self.shapes[name]) for name, each in derived.items()}

    def blank(self, rows: int, device: torch.device | None = None) -> dict[str, Tensor]:
        """Zeros in the form that it gives."""
        dtypes = dict.fromkeys(self._indices, torch.int64)
        return {name: torch.zeros(rows, *x, dtype=dtypes.get(name), device=device) for name, x in self.shapes.items()}


def _prepared_shape(leaf: Leaf, frames: int) -> tuple[int, ...]:
    """Stacked images gain channels; other stacked leaves gain a first axis."""
    if leaf.kind == "image":
        if len(leaf.shape) == 2:
            return (frames, *leaf.shape)
        channels, *sides = (leaf.shape[2], *leaf.shape[:2]) if leaf.channels_last else leaf.shape
        return (frames * channels, *sides)
    one = leaf.of_entity
    shape = (sum(one.sizes),) if one.kind == "category" else one.shape or (1,)
    if leaf.links or leaf.role != "value":
        shape = leaf.shape
    elif leaf.of_set:
        shape = (leaf.shape[0], *shape)
    return shape if frames == 1 else (frames, *shape)
