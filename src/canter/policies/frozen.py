"""A greedy policy as it was at one moment, in machine code. It can be sent to a process that has no PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

from canter.core.arrays import Array
from canter.core.native import NativeCall
from canter.envs.codec.codec import Codec
from canter.policies.call_arrays import CallArrays


class FrozenPolicy:
    """It follows one episode at a time, and gives the very bits of the compiled call that it was taken from."""

    def __init__(self, codec: Codec, call: NativeCall, addresses: list[int], memory: Mapping[str, Array]) -> None:
        """`addresses` are those of the arrays that the call was bound to, and `memory` is that of a new episode."""
        self.codec, self.ignores_masks = codec, not codec.masked
        self._given, self._start = (codec, call, addresses, memory), memory
        self._observed = [field for field in codec.fields if not field.leaf.critic_only]
        self._arrays = CallArrays(codec, 1, codec.masked, memory)
        self._run: Callable[[], None] = call.bind(dict(zip(addresses, self._arrays.in_order(), strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenPolicy, self._given

    def reset(self) -> None:
        self._arrays.remember(self._start)

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        arrays = self._arrays
        arrays.write(self._observed, (obs,), (mask,))
        self._run()
        arrays.remember(arrays.next_memory)
        return arrays.decode(0)
