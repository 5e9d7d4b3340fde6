"""Any nested observation into named dense arrays, and such arrays back into an action."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces

from canter.core.arrays import Array
from canter.core.errors import EnvError, SettingError
from canter.core.spaces import EntitySet, Spaces
from canter.envs.codec.actions import ActionField, ActionNode, action_leaves, action_tree, tolerated_bounds
from canter.envs.codec.leaves import observation_fields, pointed_set, usual_edges
from canter.envs.codec.masks import as_flags, as_flags_if_listed, flatten_mask
from canter.envs.codec.observations import MASK_KEY, ObsField, has_mask_key
from canter.envs.codec.padding import read
from canter.envs.codec.spaces import KeyPath, check_size, describe_part, name_paths, nested, walk
from canter.envs.codec.stored import from_json, to_json
from canter.envs.contract import as_numbers, is_mapping
from canter.envs.options import EnvOptions


@dataclass(frozen=True)
class Codec:
    """Changes structure and dtype, never units: scaling and one-hot encoding belong to the networks."""

    fields: tuple[ObsField, ...]
    action: ActionNode
    masked: bool
    points_to: str = ""  # The set of which the action picks an entity. It then has a value for each of its rows.
    # These two describe the environment at hand, and are not stored.
    observes_mask: bool = dataclasses.field(default=False, compare=False)  # The mask is a key of the observation.
    pointer_values: int = dataclasses.field(default=0, compare=False)  # With `points_to`, its action space's size.

    @classmethod
    def from_spaces(
        cls, observation_space: Space[Any], action_space: Space[Any], options: EnvOptions, masked: bool
    ) -> "Codec":
        """`masked` says that masks will come from outside the observation; an `action_mask` key is seen here."""
        action = action_tree(action_space)
        in_obs = has_mask_key(observation_space)
        masked = bool((masked or in_obs) and options.masks and any(field.part.sizes for field in action.fields()))
        if options.points_to is not None:
            options = _with_capacity_of(action_space, options, observation_space)
        fields = observation_fields(observation_space, options, without_mask=masked and in_obs)
        points_to = "" if options.points_to is None else pointed_set(fields, options.points_to)
        values = action.flags if points_to else 0
        codec = cls(fields, action, masked, points_to, masked and in_obs, values).with_capacities({})
        if points_to:
            _check_rows(codec)
        return codec

    @classmethod
    def of_actions(cls, action_space: Space[Any]) -> "Codec":
        """For actions and their masks alone. What it observes is a placeholder."""
        return cls.from_spaces(spaces.Discrete(1), action_space, EnvOptions(), masked=True)

    def with_capacities(self, capacities: Mapping[str, int]) -> "Codec":
        """With room for other numbers of entities, by set."""
        check_size("With that capacity, a set", max(capacities.values(), default=0))
        fields = tuple(dataclasses.replace(each, leaf=each.leaf.with_capacities(capacities)) for each in self.fields)
        check_size("An observation", sum(field.leaf.inputs for field in fields))
        action = self.action
        if self.points_to and isinstance(action, ActionField):
            room = next(field.leaf.shape[:1] for field in fields if field.leaf.of_set == self.points_to)
            action = dataclasses.replace(action, part=dataclasses.replace(action.part, sizes=room))
        return dataclasses.replace(self, fields=fields, action=action)

    def with_edges(self, capacities: Mapping[str, int]) -> dict[str, int]:
        """Adds a capacity for the edges of each graph that is resized: as many for a node as now, or the default."""
        links, now = (field.leaf for field in self.fields if field.leaf.links in capacities), self.capacities
        edges = {
            leaf.of_set: max(usual_edges(nodes), -(-leaf.shape[0] * nodes // now[leaf.links]))
            for leaf in links
            if (nodes := capacities[leaf.links]) != now[leaf.links]
        }
        return edges | dict(capacities)

    def capacities_for(self, observation_space: Space[Any], action_space: Space[Any]) -> dict[str, int]:
        """What other spaces call for: the rows of a Box that is a set, and room for all that a pointer may choose."""
        shapes = {path: end.shape for path, end in walk(observation_space)}
        boxes = [field for field in self.fields if field.leaf.of_set and not field.form and shapes.get(field.path)]
        wanted = {field.leaf.of_set: cast(tuple[int, ...], shapes[field.path])[0] for field in boxes}
        if self.points_to and self.points_to not in wanted and isinstance(action_space, spaces.Discrete):
            wanted[self.points_to] = max(self.capacities[self.points_to], int(action_space.n))
        return self.with_edges(wanted)

    @cached_property
    def capacities(self) -> dict[str, int]:
        return {field.leaf.of_set: field.leaf.shape[0] for field in self.fields if field.leaf.of_set}

    @classmethod
    def from_json(cls, data: Any) -> "Codec":
        """Rebuild a codec from untrusted data, or raise a FormatError."""
        return cls(*from_json(data))

    def to_json(self) -> dict[str, Any]:
        return to_json(self.fields, self.action, self.masked, self.points_to)

    @cached_property
    def spaces(self) -> Spaces:
        return Spaces(
            leaves=tuple(field.leaf for field in self.fields),
            parts=tuple(field.part for field in self.action.fields()),
            masked=self.masked,
            points_to=self.points_to,
        )

    @property
    def lacks_masks(self) -> bool:
        """Whether it has choices, all of which are taken to be legal."""
        return bool(self.spaces.choices) and not self.masked

    def encode(self, obs: Any, policy_only: bool = False) -> dict[str, Array]:
        """A checked copy of each leaf; with `policy_only`, of those that the policy sees."""
        return {
            field.leaf.name: field.convert(field.pick(obs))
            for field in self.fields
            if not (policy_only and field.leaf.critic_only)
        }

    def mask_in(self, obs: Any) -> Any:
        """The mask that an observation carries, as the environment wrote it, or None."""
        return obs.get(MASK_KEY) if self.masked and is_mapping(obs) else None

    def encode_mask(self, mask: Any) -> Array:
        """Flags [sum(choices)], checked to leave every choice at least one value."""
        if self.points_to and mask is not None:
            return self._pointer_mask(mask)
        flags, offsets = flatten_mask(self.action, mask), self._mask_offsets
        if not (1 in flags.tobytes() if len(offsets) == 1 else np.logical_or.reduceat(flags, offsets).all()):
            raise EnvError(
                "the action mask is all false for a choice, so no action is legal. "
                "Terminate the episode there, or always allow an action that does nothing."
            )
        return flags

    def read_named_mask(self, mask: Any) -> Any:
        """A mask that `masks` names may be a list of the legal actions, which this turns into flags."""
        if not (isinstance(self.action, ActionField) and len(self.spaces.choices) == 1):
            return mask
        return as_flags_if_listed(mask, self.action.flags, self.action.part.starts[0], any_length=bool(self.points_to))

    def _pointer_mask(self, mask: Any) -> Array:
        """It may have a flag for each entity, or for each value of the action space. An empty set needs none."""
        given, flags = as_flags(mask), np.zeros(self.action.flags, bool)
        flags[: len(given)] = given[: len(flags)]
        return flags

    def legal(self, leaves: Mapping[str, Array], mask: Array | None) -> Array | None:
        """An environment's mask; or, with a pointer, what it leaves of the entities. An empty set leaves one row."""
        if (entities := self._pointed_set) is None:
            return mask
        present = entities.presence(leaves)
        options = [present] if mask is None else [present & mask, mask]
        if present.any() and not options[0].any():
            raise EnvError(
                f"the action mask allows none of the {present.sum()} entities in {self.points_to!r}. Terminate the "
                "episode there, or add an entity that stands for doing nothing."
            )
        return next(each for each in (*options, np.arange(len(present)) == 0) if each.any())

    def check_pointer(self, leaves: Mapping[str, Array], mask: Any) -> None:
        """Raises unless the action has a value for each entity, and the environment's own mask a flag for each."""
        assert self._pointed_set is not None
        count = int(np.flatnonzero(self._pointed_set.presence(leaves)).max(initial=-1)) + 1
        if count > self.pointer_values:
            raise EnvError(
                f"observation {self.points_to!r} has {count:,} entities, and the action only {self.pointer_values:,} "
                "values. Give its Discrete space one for each entity that there can be."
            )
        if mask is not None:
            if (flags := len(as_flags(mask))) < count:
                raise EnvError(f"the action mask has {flags:,} flags for {count:,} entities. Give one for each.")
            self.legal(leaves, self._pointer_mask(mask))

    @cached_property
    def _pointed_set(self) -> EntitySet | None:
        return self.spaces.pointed_set

    def decode(self, parts: Mapping[str, Array], index: int) -> Any:
        """Row `index` of the parts as a new member of the action space."""
        return self.action.decoder(parts)(index)

    def encode_action(self, action: Any, mask: Array | None) -> dict[str, Array]:
        """The parts of an action that was chosen elsewhere, or an error that says why it cannot be taken."""
        parts = {}
        for field, part in zip(self.action_leaves, self.spaces.parts, strict=True):
            value = field.pick(action)
            if not isinstance(value, str) and (value := as_numbers(value, field.label)).size == part.size:
                value = value.reshape(part.shape)
            parts[part.name] = array = field.convert(value)
            if part.kind == "number":
                low, high = self._tolerated[part.name]
                if ((array < low) | (array > high)).any():
                    raise EnvError(f"{field.label} is {array}, outside its {describe_part(part)}. Clip it to those.")
                array[...] = array.ravel().clip(part.low, part.high).reshape(part.shape)
        if mask is not None and not self.are_legal({name: each[None] for name, each in parts.items()}, mask[None])[0]:
            raise EnvError(f"the action is {action!r}, which the mask forbids. Choose among those that it allows.")
        return parts

    def are_legal(self, parts: Mapping[str, Array], masks: Array) -> Array:
        """Whether each of N actions is allowed by its mask. parts [N, ...], masks [N, flags] -> [N]."""
        choices = (parts[part.name].reshape(len(masks), -1) - part.starts for part in self.spaces.parts if part.sizes)
        places: Array = np.hstack(list(choices)) + self._mask_offsets
        return np.asarray(np.take_along_axis(masks, places, 1).all(1))

    def observation(self, leaves: Mapping[str, Array], index: int, mask: Array | None) -> Any:
        """Row `index` of the leaves as a new observation, which lacks the keys that were dropped."""
        values: dict[KeyPath, Any] = {}
        row = {
            x.leaf.name: leaves[x.leaf.name][index, ...].astype(x.declared_dtype or x.leaf.dtype) for x in self.fields
        }
        for field in {field.path: field for field in self.fields}.values():
            value = row[field.leaf.name]
            is_integer = field.leaf.kind == "category" and not value.ndim
            values[field.path] = read(field.form, row) if field.form else value.item() if is_integer else value
        if self.observes_mask and mask is not None:
            values.setdefault((MASK_KEY,), mask.astype(np.int8))
        return _with_tuples(nested(values))

    @cached_property
    def action_leaves(self) -> tuple[ObsField, ...]:
        return tuple(action_leaves(self.action))

    @cached_property
    def _tolerated(self) -> dict[str, tuple[Array, Array]]:
        return {part.name: tolerated_bounds(part) for part in self.spaces.parts if part.kind == "number"}

    @cached_property
    def _mask_offsets(self) -> Array:
        """Where each choice's flags begin."""
        return np.cumsum((0, *self.spaces.choices))[:-1]


def _with_capacity_of(action_space: Space[Any], options: EnvOptions, observation_space: Space[Any]) -> EnvOptions:
    """The set that is pointed to needs no capacity of its own, since the action space says how many it may hold."""
    if not isinstance(action_space, spaces.Discrete):
        raise SettingError(
            f"points_to needs a Discrete action space, whose value is an entity's place, not {action_space}."
        )
    names = name_paths(observation_space, "obs")
    sets = [names[path] for path, end in walk(observation_space) if isinstance(end, spaces.Sequence | spaces.Graph)]
    if isinstance(options.capacity, int) or options.points_to not in sets:
        return options
    return dataclasses.replace(
        options, capacity={str(options.points_to): int(action_space.n)} | (options.capacity or {})
    )


def _check_rows(codec: Codec) -> None:
    """A Box's rows are all that there can be, so a further value of the action would never be chosen."""
    name, rows = codec.points_to, codec.capacities[codec.points_to]
    if codec.pointer_values > rows and not any(field.form for field in codec.fields if field.leaf.of_set == name):
        raise SettingError(
            f"points_to={name!r} has {rows:,} rows, and the action has {codec.pointer_values:,} values. Give it one "
            "for each row. Another choice, such as waiting, can be a row with a flag of its own."
        )


def _with_tuples(value: Any) -> Any:
    """Dicts whose keys count from 0 stand for tuples."""
    if not isinstance(value, dict):
        return value
    members = {key: _with_tuples(member) for key, member in value.items()}
    return tuple(members.values()) if list(members) == list(range(len(members))) else members
