"""From an observation space to its leaves: their names, what kind each is, and which of them make up a set."""

import dataclasses
import math
import string
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.errors import EnvError, SettingError, suggestion
from canter.core.spaces import Leaf
from canter.envs.codec.observations import FLOAT32_MAX, MASK_KEY, ObsField, beyond_float32
from canter.envs.codec.padding import Form
from canter.envs.codec.spaces import KeyPath, Mission, branches, check_size, name_paths, unused_name, walk
from canter.envs.options import SET, EnvOptions

_ARRAYS = spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete
_EDGES_PER_NODE, _LEAST_EDGES = 8, 256


@dataclasses.dataclass(frozen=True)
class _Found:
    """A leaf, before any setting has been applied."""

    name: str
    space: Space[Any]  # Of one entity, if it is in a set.
    path: KeyPath  # To the array, or to the value that has the `form`.
    traits: dict[str, Any]  # Those of a `Leaf` that is padded.
    form: Form | None = None


class _Finder:
    """Names the leaves of a space. Those within a Sequence and the like go on from its name."""

    def __init__(self, space: Space[Any]) -> None:
        names = name_paths(space, "obs")
        self._taken, self.found = set(names.values()), list[_Found]()
        for path, end in walk(space):
            self._taken.remove(names[path])
            self._path, start = path, len(self.found)
            form = self._form(end, names[path], {})
            if form.kind != "array":
                self.found[start:] = (dataclasses.replace(each, form=form) for each in self.found[start:])

    def _add(self, name: str, space: Space[Any], traits: dict[str, Any]) -> str:
        self._taken.add(name := unused_name(name, self._taken))
        self.found.append(_Found(name, space, self._path, traits))
        return name

    def _flags(self, name: str, traits: dict[str, Any]) -> str:
        return self._add(f"{name}.present", spaces.Box(0, 1, (), bool), traits)

    def _form(self, space: Space[Any], name: str, traits: dict[str, Any]) -> Form:
        if (members := branches(space)) is not None:
            forms = tuple(self._form(member, f"{name}.{key}", traits) for key, member in members.items())
            return (
                Form("dict", name, forms, tuple(members))
                if isinstance(space, spaces.Dict)
                else Form("tuple", name, forms)
            )
        if isinstance(space, spaces.OneOf):
            flags = [self._flags(f"{name}.{index}", traits) for index in range(len(space.spaces))]
            pairs = enumerate(zip(space.spaces, flags, strict=True))
            forms = tuple(
                self._form(each, f"{name}.{index}", traits | {"present": flag}) for index, (each, flag) in pairs
            )
            return Form("one_of", name, forms, tuple(flags))
        if isinstance(space, spaces.Sequence) and "of_set" not in traits:
            return self._set("stack" if space.stack else "sequence", space.feature_space, name, name)
        if isinstance(space, spaces.Graph) and "of_set" not in traits:
            nodes = self._set("stack", space.node_space, name, f"{name}.nodes")
            edges = self._set("stack", space.edge_space, f"{name}.edges", f"{name}.edges")
            of_links = {"of_set": f"{name}.edges", "present": edges.name, "links": name}
            return Form("graph", self._add(f"{name}.links", spaces.MultiDiscrete([1, 1]), of_links), (nodes, edges))
        if alphabet := _alphabet(space):
            of_text = traits if "of_set" in traits else {"role": "text"}
            return Form("text", self._add(name, space, of_text), alphabet=alphabet)
        return Form("array", self._add(name, space, traits))

    def _set(self, kind: Any, member: Space[Any] | None, name: str, name_of_member: str) -> Form:
        flags = self._flags(name, {"of_set": name, "role": "presence"})
        traits = {"of_set": name, "present": flags}
        return Form(kind, flags, () if member is None else (self._form(member, name_of_member, traits),))


def _alphabet(space: Space[Any]) -> str:
    """Empty unless its members are strings, as those of MiniGrid's own space for missions are."""
    if isinstance(space, spaces.Text):
        return "".join(sorted(space.character_set))
    return "".join(sorted(string.printable)) if space.dtype is not None and space.dtype.kind == "U" else ""


def leaf_names(space: Space[Any]) -> list[str]:
    return [each.name for each in _Finder(space).found]


def observation_fields(space: Space[Any], options: EnvOptions, *, without_mask: bool) -> tuple[ObsField, ...]:
    found = _Finder(space).found
    names = [each.name for each in found]
    dropped = select_leaves("drop_keys", options.drop_keys, names)
    dropped |= {each.name for each in found if isinstance(each.space, Mission) and not options.mission}
    critic_only = select_leaves("critic_only", options.critic_only, names)
    for name in options.layouts:
        _require_known("layouts", name, names)
    found = [each for each in found if each.name not in dropped and each.space.shape != (0,)]
    if without_mask and f"{SET}:{MASK_KEY}" not in options.layouts.values():
        found = [each for each in found if each.path[0] != MASK_KEY] or found  # The mask may be all there is.

    fields, capacities = [], _capacities(found, options)
    for each in found:
        leaf = dataclasses.replace(_padded_leaf(each, capacities, options), critic_only=each.name in critic_only)
        if leaf.kind == "number" and leaf.name in (options.float64_keys or ()):
            leaf = dataclasses.replace(leaf, dtype="float64")
        if leaf.size:
            is_finer = leaf.kind == "number" and _is_finer(each.space)
            dtype = "int64" if each.form and leaf.sizes else str(each.space.dtype)
            fields.append(ObsField(each.path, leaf, is_finer, dtype, form=each.form))
    fields = _with_declared_sets(fields, options)
    if all(field.leaf.critic_only for field in fields):
        raise SettingError("The policy is left with nothing to observe: keep a key out of drop_keys and critic_only.")
    _check_whole(fields)
    check_size("An observation", sum(field.leaf.inputs for field in fields))
    return tuple(fields)


def _capacities(found: list[_Found], options: EnvOptions) -> dict[str, int]:
    """The capacity of each set or text whose space declares none. That of a graph's edges has a default."""
    sets = dict.fromkeys(each.traits["of_set"] for each in found if each.form and "of_set" in each.traits)
    texts = [each.name for each in found if _alphabet(each.space) and not isinstance(each.space, spaces.Text)]
    linked = {each.traits["of_set"]: each.traits["links"] for each in found if "links" in each.traits}
    given = options.capacity if isinstance(options.capacity, dict) else {}
    if name := min(given.keys() - {*sets, *texts}, default=None):
        raise SettingError(
            f"capacity names {name!r}, which is no Sequence or Graph of the observation. Those are "
            f"{', '.join(sets) or 'none'}.{suggestion(name, sets)}"
        )
    capacities: dict[str, int] = {}
    for name in [*sets, *texts]:
        usual = usual_edges(capacities[linked[name]]) if linked.get(name) in capacities else options.capacity
        if not isinstance(capacity := given.get(name, usual), int):
            raise SettingError(
                f"Observation {name!r} may be of any length, and Canter needs the most. Give it as "
                f"capacity={{{name!r}: 64}}, or leave it out with drop_keys=({name!r},)."
            )
        check_size(f"With that capacity, {name!r}", capacity)
        capacities[name] = capacity
    return capacities


def usual_edges(nodes: int) -> int:
    return min(nodes**2, max(_LEAST_EDGES, _EDGES_PER_NODE * nodes))


def _padded_leaf(found: _Found, capacities: dict[str, int], options: EnvOptions) -> Leaf:
    name, space, traits, layout = found.name, found.space, found.traits, options.layouts.get(found.name, "")
    if alphabet := _alphabet(space):
        length = space.max_length if isinstance(space, spaces.Text) else capacities[name]
        check_size(f"The text {name!r}", length)
        space = spaces.MultiDiscrete(np.full(length, len(alphabet) + 1))
    if found.form and layout:
        raise SettingError(f"layouts cannot apply to {name!r}, which is part of a Sequence, Graph, OneOf or Text.")
    leaf = _leaf(name, space, "vector" if "of_set" in traits or layout.startswith(SET) else layout or None)
    if "of_set" not in traits:
        return dataclasses.replace(leaf, **traits)
    check_size(f"With that capacity, {name!r}", leaf.size * capacities[traits["of_set"]])
    return dataclasses.replace(leaf, shape=(1, *leaf.shape), **traits).with_capacities(capacities)


def _with_declared_sets(fields: list[ObsField], options: EnvOptions) -> list[ObsField]:
    """Arrays that `layouts` makes sets: each by itself, or together with those that have the same flags."""
    by_name = {field.leaf.name: field for field in fields}
    for name, layout in options.layouts.items():
        if not layout.startswith(SET) or name not in by_name:
            continue
        field, flags_name = by_name[name], layout.partition(":")[2]
        if not field.leaf.shape:
            raise SettingError(f"layouts makes {name!r} a set, but it is one value: a set has a row for each entity.")
        of_set, flags_path = name, None
        if flags_name:
            _require_known("layouts", flags_name, by_name.keys() - {name})
            flags = by_name[flags_name]
            if flags.leaf.shape != field.leaf.shape[:1]:
                raise SettingError(
                    f"layouts has {flags_name!r} say which rows of {name!r} are entities, so it needs the shape "
                    f"{field.leaf.shape[:1]}, and not {flags.leaf.shape}."
                )
            of_set, flags_path = flags.leaf.of_set or name, flags.path
            leaf = Leaf(name=flags_name, kind="binary", shape=flags.leaf.shape, dtype="uint8", role="presence")
            leaf = dataclasses.replace(leaf, of_set=of_set, critic_only=flags.leaf.critic_only)
            by_name[flags_name] = dataclasses.replace(flags, leaf=leaf, is_declared_finer=False)
        leaf = dataclasses.replace(field.leaf, of_set=of_set, present=flags_name)
        by_name[name] = dataclasses.replace(field, leaf=leaf, flags_path=flags_path)
    return list(by_name.values())


def _check_whole(fields: list[ObsField]) -> None:
    """Raises if the policy or the critic sees only part of a set: a leaf without its flags, or no feature at all."""
    for viewers in (fields, [field for field in fields if not field.leaf.critic_only]):
        leaves = {field.leaf.name: field.leaf for field in viewers}
        with_features = {leaf.of_set for leaf in leaves.values() if leaf.role == "value"}
        with_links = {leaf.links for leaf in leaves.values()}
        for field in viewers:
            leaf, is_graph = field.leaf, field.form is not None and field.form.kind == "graph"
            lacks_links = is_graph and leaf.role == "presence" and with_links == {""}
            if {leaf.present} - {"", *leaves} or {leaf.of_set, leaf.links} - {"", *with_features} or lacks_links:
                raise SettingError(
                    f"drop_keys or critic_only leaves {leaf.name!r} without the rest of its set. Name the whole set, "
                    "or only some of its features."
                )


def pointed_set(fields: tuple[ObsField, ...], name: str) -> str:
    """The set that `points_to` names, by itself or by one of its leaves."""
    leaves = [field.leaf for field in fields if not field.leaf.critic_only]
    edges = {leaf.of_set for leaf in leaves if leaf.links}
    sets = {key: x.of_set for x in leaves if x.of_set and x.of_set not in edges for key in (x.name, x.of_set)}
    if name not in sets:
        is_leaf = any(leaf.name == name and leaf.shape for leaf in leaves)
        remedy = f"If its rows are entities, add layouts={{{name!r}: {SET!r}}}." * is_leaf or (
            f"The policy's sets are {', '.join(dict.fromkeys(sets.values())) or 'none'}.{suggestion(name, sets)}"
        )
        raise SettingError(
            f"points_to={name!r} is not a set: it must name a Sequence, a Graph or a Box of entities. {remedy}"
        )
    return sets[name]


def bounded_beyond_float32(space: Space[Any]) -> tuple[str, ...]:
    """The leaves whose spaces declare more digits than float32 has, and bounds that need them."""
    names = name_paths(space, "obs")
    boxes = ((path, end) for path, end in walk(space) if isinstance(end, spaces.Box) and _is_finer(end))
    return tuple(names[path] for path, box in boxes if beyond_float32(np.stack([box.low, box.high])).any())


def _is_finer(space: Space[Any]) -> bool:
    return not np.can_cast(np.dtype(space.dtype), np.float32)


def select_leaves(setting: str, keys: Iterable[str], names: Collection[str]) -> set[str]:
    """The leaves that lie at or under any of the keys."""
    reachable = reachable_keys(names)
    for key in keys:
        _require_known(setting, key, reachable)
    return {name for name in names for key in keys if f"{name}.".startswith(f"{key}.")}


def reachable_keys(names: Iterable[str]) -> set[str]:
    """The names of these leaves, and of all that holds them."""
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _require_known(setting: str, key: str, valid: Collection[str]) -> None:
    if key not in valid:
        raise SettingError(
            f"{setting} names {key!r}, but the observation has only {', '.join(sorted(valid))}.{suggestion(key, valid)}"
        )


def categories(space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> dict[str, Any]:
    """The `shape`, `sizes` and `starts` of a leaf or an action's part."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {
        "shape": np.shape(sizes),
        "sizes": tuple(np.ravel(sizes).tolist()),
        "starts": tuple(np.ravel(space.start).tolist()),
    }


def _leaf(name: str, space: Space[Any], layout: str | None) -> Leaf:
    if not isinstance(space, _ARRAYS):
        raise EnvError(
            f"Observation {name!r} is a {type(space).__name__} space, which Canter cannot read, at least not there. "
            f"Turn it into numbers or a flat set with a wrapper, or leave it out with drop_keys=({name!r},)."
        )
    is_dense = isinstance(space, spaces.Box | spaces.MultiBinary)
    shape = tuple(map(int, space.shape or ()))
    if layout not in (None, "vector") and not (is_dense and len(shape) in (2, 3)):
        raise SettingError(f"layouts makes {name!r} an image, but it is {space}: an image is a Box of 2 or 3 axes.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Leaf(name=name, kind="category", dtype="int64", **categories(space))

    is_binary = isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_
    layout = layout or _guess_layout(space)
    if layout != "vector":
        return Leaf(
            name=name,
            kind="image",
            shape=shape,
            dtype="uint8" if is_binary or space.dtype == np.uint8 else "float32",
            channels_last=layout == "channels_last" and len(shape) == 3,
            bounds=_brightness(space) if isinstance(space, spaces.Box) else (0.0, 1.0),
        )
    if is_binary:
        return Leaf(name=name, kind="binary", shape=shape, dtype="uint8")
    return Leaf(name=name, kind="number", shape=shape, dtype="float32")


def _brightness(space: spaces.Box) -> tuple[float, float] | None:
    low, high = float(space.low.min()), float(space.high.max())
    return (low, high) if -FLOAT32_MAX < low < high < FLOAT32_MAX else None


def _guess_layout(space: spaces.Box | spaces.MultiBinary) -> str:
    shape = space.shape
    if not isinstance(space, spaces.Box) or len(shape) not in (2, 3) or not math.prod(shape):
        return "vector"
    # Pixels share one finite range. Bounds that differ from element to element mean quantities in real units.
    one_range = _brightness(space) and (space.low == space.low.flat[0]).all() and (space.high == space.high.max()).all()
    if not one_range or not (space.dtype == np.uint8 or space.low.dtype.kind in "bf"):
        return "vector"
    if len(shape) == 2:
        return "channels_first" if space.dtype == np.uint8 and min(shape) >= 8 else "vector"
    first, middle, last = shape
    # Two equal sides are height and width; failing that, there are fewer channels than pixels in a side.
    channels_last = first == middle or (middle != last and last <= first)
    if min(middle, first if channels_last else last) < 4:
        return "vector"
    return "channels_last" if channels_last else "channels_first"
