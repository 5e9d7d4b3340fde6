"""Checks what `reset` and `step` return, and writes it into a `TimeStep`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import EnvError, suggestion
from canter.core.spaces import Leaf
from canter.envs.channels import Channels
from canter.envs.codec.codec import Codec
from canter.envs.codec.masks import find_mask, missing_mask, missing_part, parts_covered, unexpected_mask
from canter.envs.codec.observations import MASK_KEY, ObsField, as_finite_float32
from canter.envs.contract import as_flag, as_info, as_numbers, as_reward
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo, logged_numbers
from canter.envs.stepping.time_step import Shape, TimeStep, new_time_step

_Writer: TypeAlias = Callable[[Any], None]
_FEW_VALUES = 40  # Up to here, Python sums an array faster than NumPy can be called.


class StepWriter:
    """Copies what `reset` and `step` return into one row of `time_step`, and refuses what cannot be learned from.

    `write_reset` and `write_step` check everything. `put_reset` and `put_step` leave out the check that observations
    are finite, so that a caller with many streams can call `check_finite` once for all. Given no `time_step`, it
    allocates one, in which each of `info_keys` is one number.
    """

    def __init__(
        self,
        codec: Codec,
        count: int,
        options: EnvOptions,
        time_step: TimeStep | None = None,
        rows: range | None = None,
    ) -> None:
        self.codec = codec
        self.time_step = time_step = time_step or new_time_step(
            codec.spaces, count, dict.fromkeys(options.info_keys, ()), Channels.of(options).names
        )
        self.steps = 0  # For messages.
        self._rows = rows = rows or range(count)  # Other processes may be writing the rest.
        self._write_obs = {row: _obs_writer(codec.fields, time_step, row) for row in rows}
        self._log_info, self._channels = options.log_info, Channels.of(options)
        self._expects_no_mask = options.masks and codec.lacks_masks
        self._mask_name = options.mask_name
        self._is_pointer_short = codec.pointer_values < codec.capacities.get(codec.points_to, 0)
        self._is_batched_alike = not any(field.is_padded for field in codec.fields)
        self._mask_keys: set[str] = set()  # Of masks that are dicts: all that they have had.
        # A memoryview stores one number in half the time that an array takes.
        self._first: Any = time_step.first.data
        self._reward: Any = time_step.reward.data
        self._terminated: Any = time_step.terminated.data
        self._truncated: Any = time_step.truncated.data

        self._floats = [field for field in codec.fields if field.leaf.is_float]
        self._finite_tests = [
            _finite_test(time_step.obs[field.leaf.name][rows.start : rows.stop]) for field in self._floats
        ]

    def write_reset(self, index: int, obs: Any, info: Mapping[str, Any] | None, mask: Any = None) -> None:
        self.put_reset(index, obs, {} if info is None else info, mask)
        self.check_finite()

    def write_step(
        self,
        index: int,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None,
        mask: Any = None,
    ) -> None:
        self.steps += 1
        self.put_step(index, obs, reward, terminated, truncated, {} if info is None else info, mask)
        self.check_finite()

    def put_reset(self, index: int, obs: Any, info: Mapping[str, Any], mask: Any) -> None:
        self.time_step.mark_first(index)
        try:
            self._write_obs[index](obs)
            if self.time_step.mask is not None:
                self.time_step.mask[index] = self._mask(index, obs, info, mask)
            elif MASK_KEY in info and self._expects_no_mask:
                raise unexpected_mask()
            elif self._is_pointer_short:
                self._check_pointer(index, None)
        except EnvError as fault:
            raise self.located(index, fault) from None

    def put_step(
        self, index: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any], mask: Any
    ) -> bool:
        """Returns whether the episode ended."""
        time_step = self.time_step
        self._first[index] = False
        try:
            self._write_obs[index](obs)
            if type(info) is not dict:
                info = as_info(info)
            if time_step.channels:
                reward = self._put_channels(index, reward, info)
            self._reward[index] = reward if isinstance(reward, float) and math.isfinite(reward) else as_reward(reward)
            if terminated is not False:
                terminated = as_flag(terminated, "terminated")
            if truncated is not False:
                truncated = as_flag(truncated, "truncated") and not terminated
            self._terminated[index] = terminated
            self._truncated[index] = truncated
            if time_step.mask is not None:
                time_step.mask[index] = True if terminated else self._mask(index, obs, info, mask)
            elif MASK_KEY in info and self._expects_no_mask:
                raise unexpected_mask()
            elif self._is_pointer_short and not terminated:
                self._check_pointer(index, None)
            if time_step.info:
                self._put_info(index, info)
        except EnvError as fault:
            raise self.located(index, fault) from None
        return terminated or truncated  # type: ignore[no-any-return]

    def put_steps(self, batch: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> bool:
        """Writes all streams at once, if a vector environment's results are plain arrays. False if they are not."""
        time_step, count = self.time_step, len(self._rows)
        if time_step.mask is not None or time_step.info or time_step.channels:
            return False
        if type(infos) is not dict or MASK_KEY in infos or not self._is_batched_alike or self._is_pointer_short:
            return False
        try:
            leaves = [(field.leaf, field.pick(batch)) for field in self.codec.fields]
        except EnvError:
            return False
        is_plain = (
            all(_is_array(values, (count, *leaf.shape), _trusted_dtypes(leaf)) for leaf, values in leaves)
            and _is_array(rewards, (count,), "fdil")
            and _is_array(terminated, (count,), "?")
            and _is_array(truncated, (count,), "?")
            and math.isfinite(sum(rewards.tolist()))
        )
        if is_plain:
            for leaf, values in leaves:
                time_step.obs[leaf.name][...] = values
            time_step.first[...], time_step.reward[...], time_step.terminated[...] = False, rewards, terminated
            np.greater(truncated, terminated, time_step.truncated)
        return is_plain

    def check_finite(self) -> None:
        for is_finite in self._finite_tests:
            if not is_finite():
                self._report_non_finite()

    def episode_info(self, index: int, info: Any, whole: bool) -> EpisodeInfo:
        """Of an episode's last step: the numbers to log, and with `whole` all the rest."""
        try:
            info = {} if info is None else as_info(info)
            return EpisodeInfo(logged_numbers(info, self._log_info), info if whole else None)
        except EnvError as fault:
            raise self.located(index, fault) from None

    def located(self, index: int, fault: EnvError) -> EnvError:
        when = "at the reset after step" if self._first[index] else "at step"
        return EnvError(f"Environment {index}, {when} {self.steps}: {fault}")

    def _report_non_finite(self) -> None:
        for index in self._rows:
            for field in self._floats:
                row = self.time_step.obs[field.leaf.name][index, ...]
                try:
                    as_finite_float32(row, field.label)
                except EnvError as fault:
                    row[...] = 0  # Reported now, so that it is not blamed on a later write to another stream.
                    raise self.located(index, fault) from None

    def _check_pointer(self, index: int, mask: Any) -> None:
        self.codec.check_pointer({name: leaf[index] for name, leaf in self.time_step.obs.items()}, mask)

    def _mask(self, index: int, obs: Any, info: Mapping[str, Any], mask: Any) -> Array:
        if mask is None:
            mask = find_mask(obs, info, None, self._mask_name)
        if mask is None:
            raise missing_mask(self._mask_name)
        if self._mask_name:
            mask = self.codec.read_named_mask(mask)
        if self.codec.points_to:
            self._check_pointer(index, mask)
        flags = self.codec.encode_mask(mask)
        if type(mask) is not np.ndarray and isinstance(mask, Mapping):
            keys = set(parts_covered(self.codec.action, mask))
            if lacking := self._mask_keys - keys:
                raise missing_part(min(lacking))
            self._mask_keys = keys
        return flags

    def _put_channels(self, index: int, reward: Any, info: Mapping[str, Any]) -> float:
        """Writes the costs and the reward's parts, and returns the weighted sum of those parts."""
        weighed, parts = self._channels.weigh(reward)
        for name, amount in (self._channels.costs_in(info) | parts).items():
            self.time_step.channels[name][index] = amount
        return weighed

    def _put_info(self, index: int, info: Mapping[str, Any]) -> None:
        for key, values in self.time_step.info.items():
            label = f"info[{key!r}]"
            if key not in info:
                raise EnvError(
                    f"{label} is missing. Every step must give each of info_keys.{suggestion(key, map(str, info))}"
                )
            array = as_numbers(info[key], label)
            if array.shape != values.shape[1:]:
                raise EnvError(
                    f"{label} has shape {array.shape} where {values.shape[1:]} is expected. "
                    "Keep to one shape, and put a value of that shape in reset()'s info too."
                )
            values[index] = as_finite_float32(array, label)


def _trusted_dtypes(leaf: Leaf) -> str:
    """The codes of the dtypes that need no check of range. Floats are checked later, for all streams at once."""
    if leaf.is_float:
        return "fde?bBhHiIlLqQ"
    return {"uint8": "?B" if leaf.kind == "image" else "?", "int64": ""}[leaf.dtype]


def _is_array(value: Any, shape: Shape, dtypes: str) -> bool:
    return type(value) is np.ndarray and value.shape == shape and value.dtype.char in dtypes


def _finite_test(block: Array) -> Callable[[], bool]:
    """A function that does `np.isfinite(block).all()` several times as fast."""
    values = block.reshape(-1)
    if values.size <= _FEW_VALUES:
        view = values.data
        return lambda: math.isfinite(sum(view))  # Summed as doubles, so only a NaN or an infinity shows.
    found = bytearray(values.size)
    flags = np.frombuffer(found, bool)

    def test() -> bool:
        np.isfinite(values, flags)
        return 0 not in found

    return test


def _obs_writer(fields: tuple[ObsField, ...], time_step: TimeStep, index: int) -> _Writer:
    writers = [(field.pick, _leaf_writer(field, time_step.obs[field.leaf.name][index, ...])) for field in fields]
    if not (fields[0].path or fields[0].is_padded):
        return writers[0][1]

    def write(obs: Any) -> None:
        for pick, write_leaf in writers:
            write_leaf(pick(obs))

    return write


def _leaf_writer(field: ObsField, row: Array) -> _Writer:
    """Values in their usual form are stored at once. Any other goes through the field's full checks."""
    leaf, convert, shape, ndarray = field.leaf, field.convert, field.leaf.shape, np.ndarray
    if leaf.kind == "category" and not shape:
        low, high = leaf.starts[0], leaf.starts[0] + leaf.sizes[0]

        def write_category(value: Any) -> None:
            row[()] = value if type(value) in (int, np.int64) and low <= value < high else convert(value)

        return write_category

    trusted = _trusted_dtypes(leaf)

    def write(value: Any) -> None:
        row[...] = (
            value if type(value) is ndarray and value.shape == shape and value.dtype.char in trusted else convert(value)
        )

    if not leaf.is_float or len(shape) != 1 or field.is_padded:
        return write
    view: Any = row.data

    def write_vector(value: Any) -> None:
        """A memoryview takes half the time, and itself refuses another length or dtype."""
        nonlocal view
        if view is not None and type(value) is ndarray:
            try:
                view[:] = value
                return
            except (ValueError, TypeError, BufferError):
                view = None
        write(value)

    return write_vector


def info_shapes(info: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Shape]:
    """An entry that is absent is taken to be one number."""
    return {key: as_numbers(info.get(key, 0), f"info[{key!r}]").shape for key in keys}
