"""What a `Collector` does at each step, in tensor-only code, for an environment that steps in tensors too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array
from canter.core.marks import tensor_only
from canter.envs.tensors.stepper import TensorStepper
from canter.envs.tensors.streams import Seen
from canter.experience.batches import CHANNELS
from canter.experience.storage import Ring
from canter.training.sources.collector import Collector

ENDED, RETURN, LENGTH, LOGGED = range(4)  # The rows of `outcome`. The logged entries of `info`, and the totals, follow.
_INBOX_BYTES = 2**26


class TensorCollector(nn.Module):
    """It works on the collector's arrays and storage. On a GPU it has copies of them, and hands them back."""

    def __init__(self, collector: Collector, stepper: TensorStepper, has_own_copies: bool | None = None) -> None:
        super().__init__()
        vars(self).update(_collector=collector, _actor=collector.actor)
        self._streams, self._logged = stepper.streams, list(stepper.logged_keys.values())
        device, count, storage = stepper.streams.device, collector.count, collector.storage
        self.has_own_copies = device.type != "cpu" if has_own_copies is None else has_own_copies
        self._pairs: dict[int, tuple[Array, Tensor]] = {}

        def tensor_of(array: Array) -> Tensor:
            pair = array, torch.from_numpy(array).to(device, copy=self.has_own_copies)
            return self._pairs.setdefault(id(array), pair)[1]

        self._row = {name: tensor_of(array) for name, array in collector.columns.items()}
        self._outputs = {name: tensor_of(array) for name, array in collector.actor.outputs.items()}
        self.parts, self._memory = (
            {name: tensor_of(array) for name, array in collector.actor.group(prefix).items()}
            for prefix in ("parts/", "memory/")
        )
        self._leaves = {name: tensor_of(leaf) for name, leaf in collector.time_step.obs.items()}
        self._warming = None if collector.actor.warming is None else tensor_of(collector.actor.warming.numpy())
        self._is_legal = (self._outputs if self.has_own_copies else collector.actor.outputs).get(
            "legal", np.ones((), bool)
        )
        self._returns, self._began = tensor_of(collector.returns), tensor_of(collector.began)
        self._totals = {name: tensor_of(total) for name, total in collector.totals.items()}
        self._counts = np.zeros(1, np.int64), np.zeros(count, np.int64), np.zeros(2, np.int64)
        self._ticks, self._newest, span = map(tensor_of, self._counts)
        self.outcome = torch.zeros(
            LOGGED + len(self._logged) + len(self._totals), count, dtype=torch.float64, device=device
        )
        self.most_ticks, self.ticks_taken = max(1, _INBOX_BYTES // (2 * count * storage.row_bytes)), 0
        self._ring = storage.ring
        if self.has_own_copies:
            self.most_ticks = min(self.most_ticks, max(1, storage.capacity // (2 * count)))
            rows = 2 * count * self.most_ticks
            self._ring = Ring(
                {name: x.new_zeros((rows, *x.shape[1:]), device=device) for name, x in storage.ring.columns.items()}
            )
            self._ring.span = span

    _collector: Collector
    _actor: Any

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Encloses up to `most_ticks` of `act` and `store`, or any number if it has no copies of its own."""
        collector, (ticks, newest, span) = self._collector, self._counts
        storage, start = collector.storage, collector.storage.stop
        storage.show()
        ticks[0], newest[:], span[:] = collector.ticks, np.array(storage.newest), start
        for array, tensor in self._pairs.values() if self.has_own_copies else ():
            tensor.copy_(torch.from_numpy(array))
        try:
            yield
        finally:
            self._hand_back(start)

    def _hand_back(self, start: int) -> None:
        collector, storage, (ticks, newest, span) = self._collector, self._collector.storage, self._counts
        if self.has_own_copies:
            for array, tensor in self._pairs.values():
                array[...] = tensor.numpy(force=True)
            rows = torch.arange(start, span[1], device=self._ticks.device)
            storage.write(start, {name: self._ring.take(name, rows).numpy(force=True) for name in storage.columns})
        else:
            storage.stop, storage.newest = storage.ring.span.numpy().item(1), newest.tolist()
        self.ticks_taken, collector.ticks = ticks.item() - collector.ticks, ticks.item()

    def act(self) -> Any:
        """Fills `parts`, and gives a flag that says whether they are legal."""
        random = self._collector.random
        if self.has_own_copies:
            inputs = self._leaves, self._row.get("mask"), self._memory, self._warming
            for name, value in self._actor.decide(*inputs, random).items():
                self._outputs[name].copy_(value)
        else:
            self._actor.step(random)
        return self._is_legal

    @tensor_only
    def store(self) -> None:
        """A row for each step, and then one for each episode that begins."""
        streams, ring, row = self._streams, self._ring, self._row
        ended, stop = streams.terminated | streams.truncated, ring.span[1]
        streams_in_order = torch.arange(len(ended), device=ended.device)
        self._ticks += 1
        self._returns += streams.reward
        for name, amounts in streams.channels.items():
            self._totals[name] += amounts
        logged = (*(streams.info[key].flatten() for key in self._logged), *self._totals.values())
        self.outcome.copy_(
            torch.stack([x.double() for x in (ended, self._returns, self._ticks - self._began, *logged)])
        )

        step = {"reward": streams.reward, "terminated": streams.terminated, "truncated": streams.truncated}
        step |= {f"info/{key}": values for key, values in streams.info.items() if f"info/{key}" in row}
        step |= {CHANNELS + name: amounts for name, amounts in streams.channels.items() if CHANNELS + name in row}
        arrivals = stop + streams_in_order
        arrived = self._fill_row(streams.arrived, step, torch.zeros_like(ended), arrivals - self._newest)

        for forgotten in (self._returns, *self._totals.values(), *self._memory.values(), *(row[name] for name in step)):
            forgotten.masked_fill_(ended.view(-1, *[1] * (forgotten.dim() - 1)), 0)
        self._began.copy_(torch.where(ended, self._ticks, self._began))
        # A stream whose episode goes on writes its step's row again, since no shape may depend on values.
        newest = torch.where(ended, stop + len(ended) + ended.cumsum(0) - 1, arrivals)
        begun = self._fill_row(streams.current, {}, ended, torch.where(ended, newest - arrivals, arrived["back"]))

        slots = torch.cat([arrivals, newest]) % ring.capacity
        for name, column in ring.columns.items():
            both = streams_in_order.repeat(2) if name == "stream" else torch.cat([arrived[name], begun[name]])
            column[slots] = both.to(column.dtype)
        self._newest.copy_(newest)
        stop = stop + len(ended) + ended.sum()
        ring.span.copy_(torch.stack([torch.maximum(ring.span[0], stop - ring.capacity), stop]))

    def _fill_row(self, seen: Seen, step: dict[str, Tensor], first: Tensor, back: Tensor) -> dict[str, Tensor]:
        """Brings the time step up to date, and gives a copy of all the columns."""
        new = step | {f"obs/{name}": leaf for name, leaf in seen.leaves.items()} | {"first": first}
        for name, values in (new if seen.mask is None else new | {"mask": seen.mask}).items():
            self._row[name].copy_(values)
        return {name: values.clone() for name, values in self._row.items()} | {"back": back}
