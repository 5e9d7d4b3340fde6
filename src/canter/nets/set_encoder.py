"""The encoder that agents get for observations with sets, graphs or text. No weight depends on a capacity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from canter.core.spaces import EntitySet, Leaf, sets_of
from canter.nets.encoders import DefaultEncoder, Vision
from canter.nets.entities import MessagePassing, SelfAttention, pool
from canter.nets.layers import mlp

_WINDOW, _TEXT_WIDTH, _PLACED = 3, 64, 12
_QUERIES, _QUERY_SCALE, _CELL_FEATURES = 2, 0.3, 4


@dataclass(frozen=True)
class SetOptions:
    attention: bool = False
    width: int | None = None  # None: 64; or 32 with attention or links, which costs several times more.
    rounds: int = 2  # Of messages, and of attention.


def _joined(leaves: dict[str, Tensor], features: Sequence[Leaf], capacity: int) -> Tensor:
    """Each entity's features, with stacked frames as further rows. -> [B * S, N, F]."""
    parts = [leaves[leaf.name].reshape(-1, capacity, leaf.of_entity.inputs) for leaf in features]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class EntityEncoder(nn.Module):
    """Embeds each entity of one set beside the global features (Zaheer et al. 2017). Then they may interact."""

    def __init__(self, entities: EntitySet, edges: EntitySet | None, context: int, options: SetOptions) -> None:
        super().__init__()
        self.entities, self.edges = entities, edges
        self.width = width = options.width or (32 if edges or options.attention else 64)
        self.embed = nn.Linear(sum(leaf.of_entity.inputs for leaf in entities.features), width)
        self.context = nn.Linear(context, width, bias=False) if context else None
        self.layer = mlp([width, width], "relu")
        of_edges = sum(leaf.of_entity.inputs for leaf in edges.features) if edges else 0
        self.messages = nn.ModuleList(MessagePassing(width, of_edges) for _ in range(options.rounds * bool(edges)))
        self.attention = nn.ModuleList(SelfAttention(width) for _ in range(options.rounds * options.attention))

    def forward(self, leaves: dict[str, Tensor], context: Tensor | None, frames: int) -> tuple[Tensor, Tensor]:
        """The pooled features of all frames [B, F], and the newest frame's entities [B, N, width].

        Frames are pooled apart, since a row may be another entity in each.
        """
        count, edges = self.entities.capacity, self.edges
        present = leaves[self.entities.presence_name].reshape(-1, count) > 0
        x = self.embed(_joined(leaves, self.entities.features, count))
        if self.context is not None:
            x = x + self.context(context)[:, None].expand(-1, frames, -1).reshape(-1, 1, self.width)
        x = self.layer(x.relu())
        if edges and edges.links:
            links = leaves[edges.links.name].reshape(-1, edges.capacity, 2)
            linked = leaves[edges.presence_name].reshape(-1, edges.capacity) > 0
            values = _joined(leaves, edges.features, edges.capacity) if edges.features else None
            for round_ in self.messages:
                x = round_(x, values, links, linked)
        for block in self.attention:
            x = block(x, present)
        newest = x if frames == 1 else x.reshape(-1, frames, count, self.width)[:, -1]
        return pool(x, present).reshape(-1, frames * (2 * self.width + 1)), newest


class TextEncoder(nn.Module):
    """Sums a code for each three neighbouring characters (Joshi et al. 2016). [B, (S,) L] -> [B, S * F].

    That code is the product of theirs, which are random signs and are never trained. So different words are far apart
    from the first update, where a layer over characters would have to learn that from rewards.
    """

    signs: Tensor
    waves: Tensor

    def __init__(self, leaf: Leaf, frames: int) -> None:
        super().__init__()
        self.length, self.features = leaf.size, frames * _TEXT_WIDTH
        self.register_buffer("signs", torch.randn(_WINDOW, leaf.sizes[0], _TEXT_WIDTH).sign())
        # Most features say what the text has. The last few also say where.
        periods = torch.cat([torch.full([_TEXT_WIDTH - _PLACED], math.inf), torch.logspace(1, 2.5, _PLACED)])
        self.register_buffer("waves", (2 * math.pi * torch.arange(self.length)[:, None] / periods).cos(), False)

    def forward(self, text: Tensor) -> Tensor:
        text = text.reshape(-1, self.length)
        padded = torch.cat([text, *[torch.zeros_like(text[:, :1])] * (_WINDOW - 1)], 1)
        is_there = (text != 0).float()
        codes = is_there[..., None] * self.waves
        for start in range(_WINDOW):
            codes = codes * nn.functional.embedding(padded[:, start : start + self.length], self.signs[start])
        return (codes.sum(1) / is_there.sum(1, keepdim=True).clamp(min=1).sqrt()).reshape(-1, self.features)


class GridReader(nn.Module):
    """Marks the cells of a grid of categories that match a query made of a text, beside a few features of each cell.

    All cells share the query, so what a word names is learned once, wherever it was met.
    """

    def __init__(self, leaf: Leaf, frames: int, text: int) -> None:
        super().__init__()
        self.cells, self.inputs = frames * leaf.shape[0] * leaf.shape[1], sum(leaf.sizes[: leaf.shape[2]])
        # At first the text changes nothing, since a random effect would drown what the cells hold.
        self.of_text = nn.Parameter(torch.zeros(text, _QUERIES * self.inputs))
        self.query = nn.Parameter(_QUERY_SCALE * torch.randn(_QUERIES * self.inputs))
        self.layer = mlp([self.inputs, _CELL_FEATURES], "relu")

    @staticmethod
    def takes(leaf: Leaf) -> bool:
        """Whether it is [height, width, codes], with the same categories in every cell."""
        is_grid = leaf.kind == "category" and len(leaf.shape) == 3 and not leaf.of_set
        return is_grid and leaf.sizes == leaf.sizes[: leaf.shape[2]] * (leaf.shape[0] * leaf.shape[1])

    def forward(self, grid: Tensor, text: Tensor) -> Tensor:
        cells = grid.reshape(-1, self.cells, self.inputs)
        queries = (text @ self.of_text * _QUERY_SCALE + self.query).reshape(-1, _QUERIES, self.inputs)
        return torch.cat([(cells @ queries.transpose(1, 2)).relu().flatten(1), self.layer(cells).flatten(1)], 1)


class SetEncoder(nn.Module):
    """Gives the features [B, F], and each set's entities [B, N, E] by its name."""

    def __init__(
        self,
        leaves: Sequence[Leaf],
        shapes: dict[str, tuple[int, ...]],
        frames: int,
        options: SetOptions,
        vision: Vision,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        texts, sets, self.frames = [leaf for leaf in leaves if leaf.role == "text"], sets_of(leaves), frames
        grids = [leaf for leaf in leaves if texts and GridReader.takes(leaf)]
        arrays = [leaf for leaf in leaves if not leaf.of_set and leaf not in (*texts, *grids)]
        images = {leaf.name: shapes[leaf.name] for leaf in arrays if leaf.kind == "image"}
        vectors = {leaf.name: shapes[leaf.name] for leaf in arrays if leaf.kind != "image"}
        self.vector_names, self.text_names = list(vectors), [leaf.name for leaf in texts]
        self.grid_names = [leaf.name for leaf in grids]
        self.images = DefaultEncoder(images, images, vision, layer_norm) if images else None
        self.texts = nn.ModuleList(TextEncoder(leaf, frames) for leaf in texts)
        of_texts = len(texts) * frames * _TEXT_WIDTH
        self.grids = nn.ModuleList(GridReader(leaf, frames, of_texts) for leaf in grids)
        edges = {each.links.links: each for each in sets.values() if each.links}
        self.set_names = [name for name, each in sets.items() if not each.links]
        context = of_texts + sum(map(math.prod, vectors.values()))
        self.sets = nn.ModuleList(
            EntityEncoder(sets[name], edges.get(name), context, options) for name in self.set_names
        )

    @staticmethod
    def is_needed(leaves: Sequence[Leaf]) -> bool:
        return any(leaf.of_set or leaf.role == "text" for leaf in leaves)

    def forward(self, leaves: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        texts = [encode(leaves[name]) for name, encode in zip(self.text_names, self.texts, strict=True)]
        features = texts + [leaves[name].flatten(1) for name in self.vector_names]
        context, entities = torch.cat(features, -1) if features else None, {}
        if self.grids:  # They pass on what it says. Given directly too, it would let tasks be learned by heart.
            features = features[len(texts) :]
        for name, encode in zip(self.set_names, self.sets, strict=True):
            pooled, entities[name] = encode(leaves, context, self.frames)
            features.append(pooled)
        features += [
            read(leaves[name], torch.cat(texts, -1)) for name, read in zip(self.grid_names, self.grids, strict=True)
        ]
        features += [] if self.images is None else [self.images(leaves)]
        return torch.cat(features, -1), entities
