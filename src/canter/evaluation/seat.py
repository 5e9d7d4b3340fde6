"""One policy's place in an episode: what it is given, and the checks on what it is to act on."""

import functools
import operator
import pickle
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter.core.errors import EnvError
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import leaf_names, select_leaves
from canter.envs.codec.legal import LegalActions, pointer_of
from canter.envs.codec.masks import find_mask, missing_mask, unexpected_mask
from canter.envs.codec.observations import as_finite_float32
from canter.envs.codec.spaces import name_paths, walk
from canter.envs.contract import as_numbers
from canter.envs.factory import parameters
from canter.envs.options import SET, EnvOptions

_PADDED = (spaces.Sequence, spaces.Graph, spaces.OneOf, spaces.Text)


class Seat:
    """Resets the policy if it has a `reset`, and gives it masks if it has a `mask` parameter."""

    def __init__(
        self, policy: Callable[..., Any], observation_space: Space[Any], action_space: Space[Any], options: EnvOptions
    ) -> None:
        self._policy, self.mask_name, has_parameter = policy, options.mask_name, "mask" in parameters(policy)
        self._takes_masks = bool(options.masks) and has_parameter and not getattr(policy, "ignores_masks", False)
        codec: Codec | None = getattr(policy, "codec", None)
        if codec:  # One of Canter's, which may have no choice to mask.
            self._takes_masks &= bool(codec.spaces.choices)
        self._legal = LegalActions(
            action_space, self.mask_name, pointer_of(policy, observation_space, action_space, options)
        )
        self._is_told_of_entities = has_parameter and not codec  # One of Canter's sees them for itself.
        self._has_masks: bool | None = None  # Until it has seen an observation.
        names = name_paths(observation_space, "obs")
        dropped = select_leaves("drop_keys", options.drop_keys, leaf_names(observation_space))
        # Padding may hold anything, and so may what only the policy knows how to read.
        flagged = {name for name, layout in options.layouts.items() if layout.startswith(f"{SET}:")}
        flagged |= {field.leaf.name for field in codec.fields if field.flags_path} if codec else set()
        arrays = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        self._values_at = [
            (
                path,
                f"observation {name!r}" if path else "the observation",
                isinstance(end, arrays) and name not in flagged,
            )
            for path, end in walk(observation_space)
            if (name := names[path]) not in dropped and isinstance(end, (arrays, *_PADDED))
        ]

    def reset(self) -> None:
        if hasattr(self._policy, "reset"):
            self._policy.reset()

    def act(
        self, obs: Any, info: Mapping[str, Any], mask_method: Callable[[], Any] | None, where: str, step: int
    ) -> Any:
        mask = find_mask(obs, info, mask_method, self.mask_name) if self._takes_masks else None
        if self._has_masks is None:
            self._has_masks = mask is not None
        if self._has_masks != (mask is not None):
            fault = missing_mask(self.mask_name) if self._has_masks else unexpected_mask()
            raise EnvError(f"In an evaluation, {fault}")
        try:
            mask = self._legal(obs, mask) if self._is_told_of_entities else self._legal.as_flags(mask)
            return self._policy(obs) if mask is None else self._policy(obs, mask=mask)
        except EnvError as fault:
            raise EnvError(f"{where} {step}: {fault}") from None

    def check(self, obs: Any, checksum: int) -> int:
        """Refuses an observation that no policy could act on, and adds it to the checksum."""
        for path, label, is_array in self._values_at:
            try:
                value = functools.reduce(operator.getitem, path, obs)
            except (LookupError, TypeError):
                raise EnvError(f"{label} is missing. Return every key of the observation space, every time.") from None
            array = as_numbers(value, label) if is_array else np.frombuffer(pickle.dumps(value), np.uint8)
            if array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes():
                as_finite_float32(array, label)  # Raises, and says where.
            checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum
