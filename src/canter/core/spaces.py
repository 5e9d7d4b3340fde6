"""Plain descriptions of an environment's spaces: all that networks and stores know of them.

Throughout the source, an action's discrete elements are its *choices*, and its continuous ones its *numbers*.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

QUERY_SIZE = 17  # An entity's key has 16 numbers, and a 1 that brings in what all entities share.


@dataclass(frozen=True, kw_only=True)
class Leaf:
    """One dense array of an observation. It holds raw values, in the environment's own layout."""

    name: str  # "obs" for a bare space; otherwise the keys and positions that lead to it, joined by dots.
    kind: Literal["number", "binary", "category", "image"]  # "number", "binary", "category" or "image".
    shape: tuple[int, ...]  # An image has two axes (grey) or three.
    dtype: Literal["float32", "float64", "int64", "uint8"]  # Numbers are floats, binaries uint8, categories int64.
    sizes: tuple[int, ...] = ()  # Of a category: how many values each element has, flattened.
    starts: tuple[int, ...] = ()  # Of a category: each element's lowest value, flattened.
    channels_last: bool = False  # Of an image with three axes.
    bounds: tuple[float, float] | None = None  # Of an image: its darkest and brightest value, if finite.
    critic_only: bool = False
    # Of what is padded to a fixed size.
    of_set: str = ""  # The set whose entities lie along its first axis.
    role: Literal["value", "presence", "text"] = "value"  # A set's flags; or characters, with 0 for padding.
    present: str = ""  # The flags that say where it has a value: of its set's entities, or of its branch of a OneOf.
    links: str = ""  # The set whose entities these pairs of indices link.

    @property
    def size(self) -> int:
        """How many elements it has."""
        return math.prod(self.shape)

    @property
    def inputs(self) -> int:
        """How many values a network takes in for it."""
        return self.size if self.links or self.role == "text" else sum(self.sizes) or self.size

    @property
    def is_float(self) -> bool:
        return self.dtype in ("float32", "float64")

    @property
    def of_entity(self) -> "Leaf":
        """What one entity has of it. A leaf that is in no set gives itself."""
        if not self.of_set:
            return self
        each = len(self.sizes) // self.shape[0]
        return replace(self, shape=self.shape[1:], sizes=self.sizes[:each], starts=self.starts[:each], of_set="")

    def under(self, prefix: str) -> "Leaf":
        """With this before its name, and before the names that it refers to."""
        names = {key: prefix + name for key in ("name", "of_set", "present", "links") if (name := getattr(self, key))}
        return replace(self, **names)

    def with_capacities(self, capacities: Mapping[str, int]) -> "Leaf":
        """With room for other numbers of entities, by set."""
        if not self.of_set:
            return self
        count, one = capacities.get(self.of_set, self.shape[0]), self.of_entity
        sizes = (capacities[self.links],) * 2 if self.links in capacities else one.sizes
        return replace(self, shape=(count, *one.shape), sizes=sizes * count, starts=one.starts * count)


@dataclass(frozen=True)
class EntitySet:
    """The leaves of one set. A graph is two: its nodes, and its edges, which have `links` to those."""

    name: str
    capacity: int
    features: tuple[Leaf, ...]
    flags: Leaf | None  # Without any, rows of zeros are the padding.
    links: Leaf | None

    @property
    def presence_name(self) -> str:
        return self.flags.name if self.flags else f"{self.name}.present"

    def presence(self, leaves: Mapping[str, Any]) -> Any:
        """From raw arrays or tensors with any leading axes: which entities are there. -> [..., capacity] bool."""
        leaf = self.flags or self.features[0]
        found = leaves[leaf.name] != 0
        for _ in leaf.shape[1:]:
            found = found.any(-1)
        return found


def sets_of(leaves: Sequence[Leaf]) -> dict[str, EntitySet]:
    found = {}
    for name in dict.fromkeys(leaf.of_set for leaf in leaves if leaf.of_set):
        own = [leaf for leaf in leaves if leaf.of_set == name]
        flags = next((leaf for leaf in own if leaf.role == "presence"), None)
        links = next((leaf for leaf in own if leaf.links), None)
        found[name] = EntitySet(name, own[0].shape[0], tuple(x for x in own if x not in (flags, links)), flags, links)
    return found


@dataclass(frozen=True, kw_only=True)
class ActionPart:
    """One dense array of an action, in the environment's own units: int64 choices or float32 numbers."""

    name: str  # "action" for a bare space; otherwise as a leaf's.
    kind: Literal["choice", "number"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()  # Of choices: how many values each element has, flattened.
    starts: tuple[int, ...] = ()  # Of choices: each element's lowest value, flattened.
    low: tuple[float, ...] = ()  # Of numbers: flattened, exact in float32, infinite where there is no bound.
    high: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return "int64" if self.kind == "choice" else "float32"


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """What an agent sees and may do."""

    leaves: tuple[Leaf, ...]  # The arrays of an observation, whose values `obs.leaves` has by name.
    parts: tuple[ActionPart, ...]
    masked: bool = False  # A mask has one flag for each value of each choice, in the order of `choices`.
    points_to: str = ""  # The set of which the one choice picks an entity.

    @property
    def choices(self) -> tuple[int, ...]:
        """The number of values of each discrete element of an action."""
        return tuple(size for part in self.parts for size in part.sizes)

    @property
    def numbers(self) -> int:
        """How many continuous elements an action has."""
        return sum(len(part.low) for part in self.parts)

    @property
    def combinations(self) -> int:
        """How many different discrete actions there are."""
        return math.prod(self.choices)

    @property
    def scores(self) -> int:
        """What a head gives to score all of those: one for each, or to point at any number of entities a query."""
        return QUERY_SIZE if self.points_to else self.combinations

    @property
    def policy_outputs(self) -> int:
        """A logit for each value of each choice, or else a query; and a mean for each number."""
        return QUERY_SIZE if self.points_to else sum(self.choices) + self.numbers

    @property
    def pointed_set(self) -> EntitySet | None:
        return sets_of(self.leaves)[self.points_to] if self.points_to else None

    @property
    def bounded(self) -> bool:
        return all(math.isfinite(bound) for part in self.parts for bound in (*part.low, *part.high))

    @property
    def policy_leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in self.leaves if not leaf.critic_only)

    def without_image_bounds(self) -> "Spaces":
        return replace(self, leaves=tuple(replace(leaf, bounds=None) for leaf in self.leaves))
