"""The legal actions, for a policy that is given an environment's own observations."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions


def pointer_of(
    policy: Any, observation_space: Space[Any], action_space: Space[Any], options: EnvOptions
) -> Codec | None:
    """A codec for an action that picks an entity, if the policy or else the options have `points_to`."""
    codec: Codec | None = getattr(policy, "codec", None)
    if codec and codec.points_to:
        return codec.with_capacities(codec.capacities_for(observation_space, action_space))
    return Codec.from_spaces(observation_space, action_space, options, masked=True) if options.points_to else None


class LegalActions:
    """Turns a mask as the environment gave it, and the entities that a pointer may pick, into one mask."""

    def __init__(self, action_space: Space[Any], mask_name: str | None, pointer: Codec | None) -> None:
        self._action_space, self._pointer = action_space, pointer
        self._of_lists: Codec | None = None
        if mask_name:
            self._of_lists = pointer or Codec.of_actions(action_space)

    def as_flags(self, mask: Any) -> Any:
        """A mask that `masks` names may be a list of the legal actions. Any other is returned as it is."""
        return self._of_lists.read_named_mask(mask) if self._of_lists and mask is not None else mask

    def __call__(self, obs: Any, mask: Any) -> Any:
        """The mask; or, with a pointer, flags for the values of the action that stand for entities it allows."""
        mask, codec = self.as_flags(mask), self._pointer
        if codec is None or obs is None or not isinstance(self._action_space, spaces.Discrete):
            return mask
        legal = codec.legal(codec.encode(obs, policy_only=True), None if mask is None else codec.encode_mask(mask))
        assert legal is not None
        return np.isin(np.arange(self._action_space.n), np.flatnonzero(legal))
