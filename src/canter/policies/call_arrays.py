"""The arrays that one call of a policy reads and writes, and the checks on what goes into them. No PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.envs.codec.codec import Codec
from canter.envs.codec.observations import ObsField


class CallArrays:
    """Each has a row for each stream. Compiled code is bound to them, so they are refilled in place."""

    def __init__(self, codec: Codec, rows: int, has_mask: bool, memory: Mapping[str, Array]) -> None:
        """They start as a valid call: of blank observations, with every action legal, and with this memory."""
        self._codec, spaces = codec, codec.spaces
        self.leaves = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in spaces.policy_leaves}
        for leaf in spaces.policy_leaves:
            if leaf.kind == "category":
                self.leaves[leaf.name][:] = np.reshape(leaf.starts, leaf.shape)
        self.mask = np.ones((rows, codec.action.flags), bool) if has_mask else None
        self.memory, self.next_memory = ({name: each.copy() for name, each in memory.items()} for _ in range(2))
        self.parts = {
            part.name: np.zeros((rows, *part.shape), np.float32 if part.kind == "number" else np.int64)
            for part in spaces.parts
        }
        self.decode = codec.action.decoder(self.parts)  # From a row's number to its action, as a new object.

    def in_order(self) -> list[Array]:
        groups = self.leaves, self.memory, self.next_memory, self.parts
        return [array for group in groups for array in group.values()] + ([] if self.mask is None else [self.mask])

    def write(self, fields: Sequence[ObsField], observations: Sequence[Any], masks: Sequence[Any]) -> None:
        for field in fields:
            leaf = self.leaves[field.leaf.name]
            for row, obs in enumerate(observations):
                leaf[row] = field.convert(field.pick(obs))
        if self.mask is not None:
            for row, (obs, mask) in enumerate(zip(observations, masks, strict=True)):
                self.mask[row] = self._encode_mask(obs, mask)
                if self._codec.points_to:  # Refuses a mask that leaves no entity.
                    self._codec.legal({name: leaf[row] for name, leaf in self.leaves.items()}, self.mask[row])

    def remember(self, memory: Mapping[str, Array]) -> None:
        for name, array in self.memory.items():
            array[...] = memory[name]

    def _encode_mask(self, obs: Any, mask: Any) -> Array:
        mask = self._codec.mask_in(obs) if mask is None else mask
        if self._codec.masked and (mask is None or (isinstance(mask, Mapping) and not mask)):
            raise EnvError(
                "This policy was trained with action masks, and never learned to avoid illegal actions by itself. "
                'Pass one with each observation, as in policy(obs, mask=info["action_mask"]).'
            )
        return self._codec.encode_mask(mask)
