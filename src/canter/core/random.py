"""Randomness as an argument."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array, send
from canter.core.capturing import spoil_capture
from canter.core.errors import CanterError
from canter.core.seeds import derive_generator

_BLOCK = 1024  # Draws made at a time. Each is a float32, so four bytes.
_UNIFORM_STEP = 2.0**-24  # Between neighbouring uniform draws.
_BOOST = 8  # A gamma is drawn with this much more concentration, where it is nearly normal, and then thinned.


class Random:
    """A source of noise for tensor-only code.

    Each kind of draw has its own generator, and a generator gives the same numbers in one call as in
    several. So compiled code can get all of a call's draws beforehand, and they equal eager's.
    """

    def __init__(self, seed: int, purpose: str = "", device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._streams = {
            kind: _BufferedDraws(derive_generator(seed, purpose, kind), kind) for kind in ("normal", "uniform")
        }

    def reseed(self, seed: int, purpose: str = "") -> None:
        """As a new one, for compiled code that has this one in hand."""
        for kind, stream in self._streams.items():
            stream.restore(derive_generator(seed, purpose, kind).bit_generator.state)

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Standard normal draws. `mean + std * random.normal(mean.shape)` passes gradients to both."""
        return send(self.on_host("normal", shape), self.device)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Draws from [0, 1). `random.uniform(p.shape) < p` is true with probability `p`."""
        return send(self.on_host("uniform", shape), self.device)

    def integers(self, count: int | Tensor, shape: Sequence[int]) -> Tensor:
        """Whole numbers from 0 to `count - 1`, all equally likely. A tensor of counts broadcasts to `shape`."""
        if not isinstance(count, Tensor) and count < 1:
            raise CanterError(f"random.integers({count}, ...) has nothing to draw from. Give a count of at least 1.")
        coarse, fine = self.uniform((2, *shape)).double().unbind()  # One alone would skip values of a large count.
        return ((coarse + fine * _UNIFORM_STEP) * count).long()

    def permutation(self, count: int, shape: Sequence[int] = ()) -> Tensor:
        """The numbers from 0 to `count - 1` in a random order, [*shape, count]. The first `k` are a random subset."""
        return self.uniform((*shape, count)).argsort(dim=-1, stable=True)

    def categorical(self, logits: Tensor) -> Tensor:
        """An index with the probabilities `logits.softmax(-1)`. [..., A] -> [...]."""
        return (logits + gumbel(self.uniform(logits.shape), least=_UNIFORM_STEP / 2)).argmax(-1)

    def gamma(self, concentration: Tensor) -> Tensor:
        """A draw from Gamma(concentration, 1) for each element, with gradients. NaN where that is not positive."""
        return self._log_gamma(concentration).exp().clamp(min=torch.finfo(torch.float32).tiny)

    def beta(self, alpha: Tensor, beta: Tensor) -> Tensor:
        """A draw from Beta(alpha, beta) for each element, never exactly 0 or 1. Gradients reach both."""
        alpha, beta = torch.broadcast_tensors(alpha, beta)  # type: ignore[no-untyped-call]
        share = (self._log_gamma(alpha) - self._log_gamma(beta)).sigmoid()
        return share.clamp(torch.finfo(torch.float32).tiny, 1 - _UNIFORM_STEP)

    def _log_gamma(self, concentration: Tensor) -> Tensor:
        """Rejection would take a varying number of draws. Gamma(a) is Gamma(a + 1) * U ** (1 / a), used repeatedly."""
        boosted = _gamma_quantile(concentration + _BOOST, self.normal(concentration.shape))
        boosts = torch.arange(_BOOST, device=concentration.device).view(-1, *[1] * concentration.dim())
        thinning = (1 - self.uniform((_BOOST, *concentration.shape))).log() / (concentration + boosts)
        return torch.where(concentration > 0, boosted.log() + thinning.sum(0), torch.nan)

    def on_host(self, kind: str, shape: Sequence[int]) -> Tensor:
        """Draws are made on the CPU whatever the device, so that a seed means the same everywhere."""
        spoil_capture()
        draws = np.empty(tuple(shape), np.float32)
        self.filler(kind, draws)()
        return torch.from_numpy(draws)

    def filler(self, kind: str, out: Array) -> Callable[[], None]:
        """A function that refills this contiguous float32 array with the next draws."""
        return functools.partial(self._streams[kind].fill, out.reshape(-1).view(np.uint8).data)

    def refill(self, kind: str) -> Callable[[Array], None]:
        """A function that fills any flat float32 array with the next draws. It is equal each time."""
        return self._streams[kind].fill_array

    def state_dict(self) -> dict[str, Any]:
        return {kind: stream.state() for kind, stream in self._streams.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind, stream in self._streams.items():
            stream.restore(state[kind])


def gumbel(uniform: Tensor, least: float = 1e-20) -> Tensor:
    """Gumbel noise from uniform draws. A draw of zero counts as `least`, or it would sink below an illegal action."""
    return -(-uniform.clamp(min=least).log()).log()


def _gamma_quantile(concentration: Tensor, z: Tensor) -> Tensor:
    """The value that is as far into a gamma's tail as `z` is into a normal's, by the Cornish-Fisher expansion."""
    z, root = z.clamp(-5.5, 5.5), concentration.sqrt()  # Beyond that the series fails.
    square = z * z
    series = (((12 * square - 243) * square - 923) * square + 1472) / 204120
    series = series / root + ((9 * square + 256) * square - 433) * z / 38880
    series = series / root - ((3 * square + 7) * square - 16) / 810
    series = series / root + (square - 7) * z / 36
    return concentration + z * root + (square - 1) / 3 + series / root


class ProxyRandom(Random):
    """Gets each draw from `draw(kind, shape)`, so that a tracer can record the draws or supply them."""

    def __init__(self, draw: Callable[[str, Sequence[int]], Tensor], device: torch.device | str = "cpu") -> None:
        self.device, self._draw = torch.device(device), draw

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._draw("normal", shape)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self._draw("uniform", shape)


class _BufferedDraws:
    """A generator's draws, buffered: acting needs only a few, and one call of NumPy costs as much as hundreds."""

    def __init__(self, generator: np.random.Generator, kind: str) -> None:
        self._generator, self._kind = generator, kind
        self.restore(generator.bit_generator.state)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._generator.bit_generator.state = self._before_block = state
        self._block, self._used = b"", 0  # In bytes.

    def state(self) -> Mapping[str, Any]:
        """The generator's state, rewound to before the buffered draws that are still unused."""
        if self._used < len(self._block):
            self._generator.bit_generator.state = self._before_block
            self._draw(np.empty(self._used // 4, np.float32))
            self._block, self._used = b"", 0
        return self._generator.bit_generator.state

    def fill_array(self, out: Array) -> None:
        self.fill(out.data.cast("B"))

    def fill(self, out: memoryview) -> None:
        start, end = self._used, self._used + len(out)
        if end <= len(self._block):
            out[:], self._used = self._block[start:end], end
            return
        left = len(self._block) - start
        out[:left], self._block, self._used = self._block[start:], b"", 0
        if len(out) - left >= 4 * _BLOCK:
            self._draw(np.frombuffer(out[left:], np.float32))
        else:
            self._before_block = self._generator.bit_generator.state
            self._block = self._draw(np.empty(_BLOCK, np.float32)).tobytes()
            self.fill(out[left:])

    def _draw(self, out: Array) -> Array:
        draw = self._generator.standard_normal if self._kind == "normal" else self._generator.random
        return draw(None, np.float32, out)
