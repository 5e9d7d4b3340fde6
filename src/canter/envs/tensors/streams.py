"""What any environment in tensors fills at each step, and the checks of that. They are tensor-only too."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.errors import EnvError, suggestion
from canter.core.nests import leaves_of, with_leaves
from canter.core.random import Random
from canter.envs.channels import Channels, missing_cost
from canter.envs.codec.actions import ActionGroup, ActionNode
from canter.envs.codec.codec import Codec
from canter.envs.codec.masks import missing_mask
from canter.envs.codec.observations import MASK_KEY, ObsField
from canter.envs.options import EnvOptions


@dataclasses.dataclass(frozen=True)
class Seen:
    """Observations [N, ...], in dtypes that keep whatever is wrong with them, and their masks."""

    leaves: dict[str, Tensor]
    mask: Tensor | None


class TensorStreams(nn.Module):
    """Steps all copies at once, between tensors that are allocated once and refilled in place.

    `advance` reads `actions`, and fills `reward`, `terminated`, `truncated`, `info` and two sets of observations.
    `arrived` is what the step led to, and `current` is what the agent acts on next: they differ where an episode ended.
    `is_sound` then says whether all of that passed the checks, since compiled code cannot raise.
    """

    env: Any  # Whose methods a callback may call.

    def __init__(self, codec: Codec, count: int, obs: Any) -> None:
        """`obs` is a first observation, which shows the dtypes."""
        super().__init__()
        for field in (field for field in codec.fields if field.form):
            raise EnvError(
                f"{field.label} has no fixed size, which a tensor must. Pad it into a Box, and make that a set with "
                f"layouts={{name: 'set'}}."
            )
        self.codec, self.count, self._observes_mask = codec, count, codec.observes_mask
        self._fields, self._action, self._choices = codec.fields, codec.action, codec.spaces.choices
        self.actions = {part.name: self._zeros(getattr(torch, part.dtype), *part.shape) for part in codec.spaces.parts}
        self.arrived, self.current = self._blank(obs), self._blank(obs)
        self.reward = self._zeros(torch.float64)
        self.terminated, self.truncated = self._zeros(torch.bool), self._zeros(torch.bool)
        self.is_sound = torch.ones((), dtype=torch.bool)
        self._ranges = {field.leaf.name: _range_of(field) for field in codec.fields if not field.leaf.is_float}

    def expect_info(self, info: Mapping[str, Any], options: EnvOptions) -> None:
        """Allocates a buffer for each tensor of this example `info` that has a row for each copy."""
        rows, self._channels = by_copy(info, self.count), Channels.of(options)
        self.weights = torch.tensor(options.reward_weights, dtype=torch.float64)
        self.parts = self._zeros(torch.float64, len(self.weights))  # Of a reward that is a vector.
        for name in self._channels.costs:
            if name not in info:
                raise missing_cost(name, info)
            self._shaped(info[name], (), f"info[{name!r}]")
        self._info_keys = options.info_keys
        self.info = {key: self._zeros(each.dtype, *each.shape[1:]) for key, each in rows.items()}
        for key in (*options.info_keys, *options.log_info):
            if key in info:
                self._shaped(info[key], tuple(getattr(info[key], "shape", ())[1:]), f"info[{key!r}]")
            else:
                raise EnvError(
                    f"info[{key!r}] is missing. Every step must give each of info_keys and log_info."
                    f"{suggestion(key, map(str, info))}"
                )

    @property
    def channels(self) -> dict[str, Tensor]:
        """The costs of the latest step, and the parts of its reward."""
        costs = {name: self.info[name] for name in self._channels.costs}
        return costs | dict(zip(self._channels.parts, self.parts.unbind(1), strict=True))

    def _zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(self.count, *shape, dtype=dtype)

    def _blank(self, obs: Any) -> Seen:
        leaves = {}
        for field in self._fields:
            given = self._shaped(field.locate(obs), field.leaf.shape, field.label)
            dtype = getattr(torch, field.leaf.dtype) if field.leaf.is_float else given.dtype
            leaves[field.leaf.name] = self._zeros(dtype, *field.leaf.shape)
        return Seen(leaves, self._zeros(torch.bool, sum(self._choices)) if self.codec.masked else None)

    def start(self, random: Random) -> None:
        """Begins an episode in every copy, and fills `current`."""
        raise NotImplementedError

    def advance(self, random: Random) -> None:
        raise NotImplementedError

    def get_state(self) -> dict[str, Tensor] | None:
        """All that its next steps depend on, but for the noise. They are its own tensors. None if it cannot say."""
        return None

    def close(self) -> None:
        """Closes whatever was opened for the run."""

    def move_to(self, device: torch.device) -> None:
        """Replaces its tensors, so it must be called before any of them is handed out."""
        for name, value in list(vars(self).items()):
            if name != "env" and (tensors := leaves_of(value, Tensor)):
                setattr(self, name, with_leaves(value, {path: each.to(device) for path, each in tensors.items()}))

    @property
    def device(self) -> torch.device:
        return self.reward.device

    # For subclasses.

    def _members(self, node: ActionNode) -> Any:
        """The actions, as members of the space with a row for each copy."""
        if isinstance(node, ActionGroup):
            members = tuple(map(self._members, node.members))
            return members if node.keys is None else dict(zip(node.keys, members, strict=True))
        dtype, part = torch.int64 if node.dtype == "int" else getattr(torch, node.dtype), self.actions[node.part.name]
        return (part.round() if part.is_floating_point() and not dtype.is_floating_point else part).to(dtype, copy=True)

    def _shaped(self, value: Any, shape: tuple[int, ...], label: str) -> Tensor:
        if not isinstance(value, Tensor):
            raise EnvError(f"{label} is {value!r:.60}, which is no tensor. Return one with a row for each copy.")
        if value.shape != (self.count, *shape):
            raise EnvError(
                f"{label} has shape {tuple(value.shape)}, but {self.count} copies need {(self.count, *shape)}. "
                "Return a row for each copy, in the shape that its space declares."
            )
        return value.detach()

    def _put_step(self, reward: Any, terminated: Any, truncated: Tensor, info: Any) -> None:
        if len(self.weights):
            self.parts.copy_(self._shaped(reward, (len(self.weights),), "the reward, with these reward_weights,"))
            reward = (self.parts * self.weights).sum(1)
        elif getattr(reward, "ndim", 0) == 2 and reward.shape[1] > 1:
            raise EnvError(f"the reward has {reward.shape[1]} parts. Give reward_weights a weight for each.")
        for target, value, name in ((self.reward, reward, "the reward"), (self.terminated, terminated, "terminated")):
            if isinstance(value, int | float | np.number | np.bool_):  # The same for all.
                target.fill_(value.item() if isinstance(value, np.generic) else value)
            elif self._shaped(value, (), name).dtype == torch.bool or target is self.reward:
                target.copy_(value.detach())
            else:
                raise EnvError(f"terminated has dtype {value.dtype}. Return True or False for each copy: a comparison.")
        self.truncated.copy_(truncated & ~self.terminated)
        if not isinstance(info, Mapping):
            raise EnvError(f"info is {info!r:.60}. Return (state, reward, terminated), and optionally a dict of info.")
        for key, target in self.info.items():
            target.copy_(self._shaped(info.get(key), tuple(target.shape[1:]), f"info[{key!r}]"))

    def _put_seen(self, seen: Seen, obs: Any, mask: Any, terminated: Tensor | None = None) -> Tensor:
        """Copies observations and masks into `seen`, and returns whether they pass the checks."""
        checks = []
        for field in self._fields:
            target, given = seen.leaves[field.leaf.name], self._shaped(field.locate(obs), field.leaf.shape, field.label)
            if not field.leaf.is_float and given.dtype != target.dtype:
                raise EnvError(f"{field.label} has changed from {target.dtype} to {given.dtype}. Keep to one dtype.")
            if field.flags_path is not None:
                flags = self._shaped(field.locate(obs, field.flags_path), field.leaf.shape[:1], "a set's flags") != 0
                padding = 0 if field.leaf.is_float else self._ranges[field.leaf.name][0].to(given.dtype)
                given = torch.where(flags.view(*flags.shape, *[1] * (given.dim() - 2)), given, padding)
            target.copy_(given)
            if field.leaf.is_float:
                checks.append(_is_finite(target))
            elif target.dtype != torch.bool:
                low, high = self._ranges[field.leaf.name]
                checks.append(((target >= low) & (target <= high) & (target == target.long())).all())
        if seen.mask is not None:
            if (mask := obs[MASK_KEY] if self._observes_mask else mask) is None:
                raise missing_mask()
            flags = self._shaped(mask, (sum(self._choices),), "the action mask") != 0
            seen.mask.copy_(flags if terminated is None else flags | terminated[:, None])
            choices = () if self.codec.points_to else seen.mask.split_with_sizes(list(self._choices), 1)
            checks += [choice.any(1).all() for choice in choices]
        return torch.stack(checks).all() if checks else torch.ones_like(self.is_sound)

    def _check_step(self, *sound: Tensor) -> None:
        costs = [self.info[name].float() for name in self._channels.costs]
        numbers = (self.reward, *costs, *(self.info[key] for key in self._info_keys))
        self.is_sound.copy_(torch.stack([*sound, *map(_is_finite, numbers), *((x >= 0).all() for x in costs)]).all())


def by_copy(info: Mapping[str, Any], count: int) -> dict[str, Tensor]:
    """The entries that have a row for each copy."""
    return {key: x for key, x in info.items() if isinstance(x, Tensor) and x.shape[:1] == (count,)}


def _is_finite(values: Tensor) -> Tensor:
    """In float32, as the networks will have them."""
    return (values.float().abs() < torch.inf).all()


def _range_of(field: ObsField) -> tuple[Tensor, Tensor]:
    low, high = (torch.as_tensor(bound) for bound in field.allowed_range)
    return low, high


def where_ended(ended: Tensor, fresh: Any, going_on: Any) -> Any:
    """`torch.where` over two nests of one structure: rows of `fresh` where `ended`, and of `going_on` elsewhere."""
    new = leaves_of(fresh)
    rows = {
        path: torch.where(ended.view(-1, *itertools.repeat(1, old.dim() - 1)), new[path], old)
        for path, old in leaves_of(going_on, Tensor).items()
    }
    return with_leaves(going_on, rows)
