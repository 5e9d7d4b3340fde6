"""Gathers rows of the storage into batches, in tensor-only code. Their buffers are refilled in place."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.arrays import Array, send, send_into
from canter.core.marks import tensor_only
from canter.core.nests import leaves_of, with_leaves
from canter.core.records import Batch, History, Info, Lender, Obs
from canter.core.spaces import EntitySet, Spaces
from canter.experience.storage import Mirror, Storage
from canter.experience.windows import Goals, Window
from canter.nets.pointers import legal_entities

CHANNELS = "channels/"  # Starts the names of the columns that are summed over n steps, as rewards are.
ROW = "replay_row"  # The extra that says which row was drawn for each sample of a replay. -1 where none was.
TEACHER_ACTION = "teacher_action"  # The extra that holds what a teacher would have done, whoever acted.
_LONGEST_WINDOW = 256


@dataclass
class BatchSpec:
    """How rows become a batch. Its tensors are changed in place, and so reach all the batches of a run."""

    gamma: float
    frames: int = 1
    sequence_steps: int | None = None  # None for an agent without memory, whose `sample` gives lone transitions.
    clip_reward: bool = False
    device: str = "cpu"
    mirror: Mirror | None = None  # Where observations are gathered from. Their goals then cannot be changed.
    pointed_set: EntitySet | None = None  # Only its entities are legal actions.
    spaces: Spaces | None = None  # What made-up transitions are checked against.
    squashes_actions: bool = False  # Their numbers then lie in [-1, 1].
    divisor: Tensor = dataclasses.field(default_factory=lambda: torch.ones(()))  # Of rewards.
    prices: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # By cost: the reward that a unit of it takes.

    def clip_in_place(self, rewards: Array) -> Array:
        return np.sign(rewards, out=rewards) if self.clip_reward else rewards


class Gather(nn.Module):
    """Copies chosen rows of columns into buffers with the leading axes `shape`, and uploads those to the device."""

    def __init__(self, storage: Storage, shape: tuple[int, ...], device: str) -> None:
        super().__init__()
        self.ring, self.shape, self.device = storage.ring, shape, device
        self.filled: dict[str, Tensor] = {}  # On the host, by the name of their column.
        self._uploads: list[tuple[Tensor, Tensor]] = []

    def buffer(self, dtype: torch.dtype, *trailing: int) -> tuple[Tensor, Tensor]:
        """The one to write, and the one for the batch. On a CPU they are the same."""
        host = torch.zeros(*self.shape, *trailing, dtype=dtype)
        if (tensor := host.to(self.device)) is not host:
            self._uploads.append((tensor, host))
        return host, tensor

    def column(self, name: str) -> tuple[Tensor, Tensor]:
        """A buffer that `fill` keeps filled from this column."""
        column = self.ring.columns[name]
        self.filled[name], tensor = self.buffer(column.dtype, *column.shape[1:])
        return self.filled[name], tensor

    def group(self, prefix: str) -> dict[str, Tensor]:
        names = (name for name in self.ring.columns if name.startswith(prefix))
        return {name.removeprefix(prefix): self.column(name)[1] for name in names}

    def fill(self, rows: Tensor) -> None:
        slots = (rows % self.ring.capacity).flatten()
        for name, host in self.filled.items():
            torch.index_select(self.ring.columns[name], 0, slots, out=host.flatten(0, len(self.shape) - 1))

    def upload(self) -> None:
        for tensor, host in self._uploads:
            send_into(tensor, host)


class MirroredGather(Gather):
    """Gathers on the device, so that only the slots are sent to it."""

    def __init__(self, storage: Storage, shape: tuple[int, ...], mirror: Mirror) -> None:
        super().__init__(storage, shape, "cpu")
        self._mirror = mirror
        self._targets: list[tuple[Tensor, Tensor]] = []

    def group(self, prefix: str) -> dict[str, Tensor]:
        columns = {name: column for name, column in self._mirror.columns.items() if name.startswith(prefix)}
        tensors = {name: column.new_zeros((*self.shape, *column.shape[1:])) for name, column in columns.items()}
        self._targets += [(columns[name], tensor.flatten(0, len(self.shape) - 1)) for name, tensor in tensors.items()]
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def fill(self, rows: Tensor) -> None:
        self._mirror.catch_up()
        slots = send((rows % self.ring.capacity).flatten(), self._mirror.device)
        for column, target in self._targets:
            torch.index_select(column, 0, slots, out=target)


class ObsBuffer(nn.Module):
    """Stacked observations, their masks, and what the agent carried into them."""

    def __init__(self, storage: Storage, shape: tuple[int, ...], spec: BatchSpec) -> None:
        super().__init__()
        self.ring, self.frames = storage.ring, spec.frames
        stacks, mirror = (*shape, spec.frames), spec.mirror
        self._stacked = MirroredGather(storage, stacks, mirror) if mirror else Gather(storage, stacks, spec.device)
        self._single = Gather(storage, shape, spec.device)
        self.leaves, self.carry = self._stacked.group("obs/"), self._single.group("carry/")
        self.mask = self._given_mask = self._single.column("mask")[1] if "mask" in storage.columns else None
        self._pointed_set = spec.pointed_set
        if spec.pointed_set is not None:
            self.mask = torch.zeros(*shape, spec.pointed_set.capacity, dtype=torch.bool, device=spec.device)

    def gather(self, rows: Tensor, goals: Goals | None = None) -> None:
        self._stacked.fill(self.ring.frames(rows, self.frames))
        if goals is not None:
            stored = self._stacked.filled[f"obs/{goals.leaf}"]
            shown = (rows >= goals.since).view(*rows.shape, *[1] * (stored.dim() - rows.dim()))
            stored.copy_(torch.where(shown, goals.values[:, None], stored))
        self._stacked.upload()
        if self.carry or self._given_mask is not None:
            self._single.fill(rows)
            self._single.upload()
        if self._pointed_set is not None and self.mask is not None:
            self.mask.copy_(legal_entities(self._pointed_set, self.leaves, self._given_mask))

    def record(self, position: Tensor | None = None, part: slice = slice(None)) -> Obs:
        return Obs(
            leaves={name: leaf[part] for name, leaf in self.leaves.items()},
            mask=None if self.mask is None else self.mask[part],
            carry={name: value[part] for name, value in self.carry.items()},
            position=position,
        )


class StepBuffer(nn.Module):
    """All of a batch but its observations."""

    def __init__(self, storage: Storage, shape: tuple[int, ...], spec: BatchSpec, added: dict[str, Tensor]) -> None:
        """`added` are examples [M, ...] of further extras, whose buffers the caller fills."""
        super().__init__()
        self.ring, self._gamma, self._clips, self._divisor = storage.ring, spec.gamma, spec.clip_reward, spec.divisor
        self._powers = torch.from_numpy(spec.gamma ** np.arange(_LONGEST_WINDOW + 1.0))
        self.columns = columns = Gather(storage, shape, spec.device)
        self._reward, reward = columns.column("reward")
        self._terminated, terminated = columns.column("terminated")
        self._truncated, truncated = columns.column("truncated")
        self._discount, discount = columns.buffer(torch.float32)
        self.continues, continues = columns.buffer(torch.bool)
        self.weight, weight = columns.buffer(torch.float32)
        self.weight.fill_(1)
        self.extras, self._info = columns.group("extras/"), Info(columns.group("info/"))
        self._channels, self._prices = columns.group(CHANNELS), spec.prices
        self._info.update({name: self._channels[name] for name in spec.prices})
        self.added: dict[str, Tensor] = {}
        for name, example in added.items():
            self.added[name], self.extras[name] = columns.buffer(example.dtype, *example.shape[1:])
        self._elapsed = columns.column("elapsed")[0] if "elapsed" in storage.columns else None
        self._fields = {
            "action": columns.column("action")[1],
            "reward": reward,
            "discount": discount,
            "terminated": terminated,
            "truncated": truncated,
            "continues": continues,
            "weight": weight,
        }

    def gather(self, rows: Tensor, window: Window | None = None) -> None:
        self.columns.fill(rows)
        if window is None:
            self._reward.copy_(self._clipped(self._reward) / self._divisor)
            discount = self._gamma if self._elapsed is None else self._gamma ** self._elapsed.double()
        else:
            discount = self._fold(window)
        for name, price in self._prices.items():
            self._reward -= price * self.columns.filled[CHANNELS + name] / self._divisor
        self._discount.copy_(discount * ~self._terminated)
        self.columns.upload()

    def _clipped(self, rewards: Tensor) -> Tensor:
        return rewards.sign() if self._clips else rewards

    def _fold(self, window: Window) -> Any:
        """Sums an n-step return, so that a loss sees several steps as one. Gives the discount over them."""
        ring, rows, last = self.ring, window.rows, window.rows[-1]
        self._terminated.copy_(ring.take("terminated", last) if window.terminated is None else window.terminated)
        self._truncated.copy_(ring.ended(last) & ~self._terminated)
        time = torch.arange(len(rows)).view(-1, *[1] * last.dim())
        is_step = time < window.length
        if self._elapsed is None:
            factors, discount = self._powers[time], self._powers[window.length]
        else:
            elapsed = ring.take("elapsed", rows).double() * is_step
            factors, discount = self._gamma ** (elapsed.cumsum(0) - elapsed), self._gamma ** elapsed.sum(0)
        rewards = self._clipped(ring.take("reward", rows)) if window.reward is None else window.reward
        self._reward.copy_((rewards / self._divisor * is_step * factors).sum(0))
        for name in self._channels:
            self.columns.filled[CHANNELS + name].copy_((ring.take(CHANNELS + name, rows) * is_step * factors).sum(0))
        return discount

    def record(self, obs: Obs, next_obs: Obs) -> Batch:
        fields: dict[str, Any] = {"extras": dict(self.extras), "info": self._info, "channels": self._channels}
        fields.update(self._fields)
        return Batch(obs=obs, next_obs=next_obs, **fields)


def padding_weights(valid: Tensor) -> Tensor:
    """Weights that take the padding out of a mean."""
    return valid * (valid.numel() / valid.sum().double())


def _within(history: History, *observations: Obs) -> list[Obs]:
    """These observations, as ones that lie in the history at their positions."""
    agreeing = tuple(
        (obs.position, *obs.leaves.values(), *obs.carry.values()) for obs in observations if obs.position is not None
    )
    history = dataclasses.replace(history, agreeing=agreeing)
    return [dataclasses.replace(obs, history=history) for obs in observations]


class BatchBuffer(nn.Module):
    """What `gather` fills from rows that are tensors, and `lender` hands out."""

    steps: StepBuffer
    lender: Lender

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.ring = storage.ring
        self._staged: dict[tuple[str, ...], tuple[tuple[Any, ...], list[Array]]] = {}

    def gather(self, rows: Tensor, sources: Tensor, window: Window | None, weights: Tensor | None) -> None:
        raise NotImplementedError

    def fill(self, rows: Array, sources: Array, window: Window | None = None, weights: Array | None = None) -> None:
        """The same from arrays. They are copied into the tensors of the last call, which compiled code has in hand."""
        given = (rows, sources, window, weights)
        arrays = leaves_of(given, np.ndarray)
        if (key := tuple(arrays)) not in self._staged:
            copies = {place: array.copy() for place, array in arrays.items()}
            tensors = {place: torch.from_numpy(copy) for place, copy in copies.items()}
            self._staged[key] = with_leaves(given, tensors), list(copies.values())
        arguments, held = self._staged[key]
        for copy, array in zip(held, arrays.values(), strict=True):
            copy[...] = array
        self._gather(*arguments)

    @tensor_only
    def _gather(self, *arguments: Any) -> None:
        self.gather(*arguments)


class TransitionBuffer(BatchBuffer):
    """A batch of the transitions that arrive at given rows. With two axes, the first is time."""

    def __init__(
        self,
        storage: Storage,
        shape: tuple[int, ...],
        spec: BatchSpec,
        *,
        unrolled: bool = False,
        added: dict[str, Tensor] | None = None,
    ) -> None:
        """`unrolled` recomputes memory along the first axis. `added` are examples [M, ...] of further extras."""
        super().__init__(storage)
        self.steps = steps = StepBuffer(storage, shape, spec, added or {})
        self.obs, self.next_obs = ObsBuffer(storage, shape, spec), ObsBuffer(storage, shape, spec)
        self._linked, linked = steps.columns.buffer(torch.bool)
        obs = self.obs.record()
        if unrolled:
            (obs,) = _within(History(leaves=obs.leaves, carry=obs.carry, linked=linked), obs)
        self.lender = Lender(steps.record(obs, self.next_obs.record()))

    def gather(self, rows: Tensor, sources: Tensor, window: Window | None, weights: Tensor | None) -> None:
        """`sources` are the rows that the transitions leave from."""
        if rows.dim() == 2:
            self.steps.continues[:-1] = self._linked[1:] = sources[1:] == rows[:-1]
        if weights is not None:
            self.steps.weight.copy_(weights)
        goals = None if window is None else window.goals
        self.obs.gather(sources, goals)
        self.next_obs.gather(rows if window is None else window.rows[-1], goals)
        self.steps.gather(rows, window)


class RecalledBuffer(TransitionBuffer):
    """A batch [B] of lone transitions, in which the memory of `obs` is recomputed from the steps that led to it."""

    def __init__(self, storage: Storage, count: int, spec: BatchSpec) -> None:
        super().__init__(storage, (count,), spec)
        self._depth = depth = spec.sequence_steps or 1
        self._past = ObsBuffer(storage, (depth, count), spec)
        self._links = Gather(storage, (depth, count), spec.device)
        self._follows, linked = self._links.buffer(torch.bool)
        history = History(leaves=self._past.leaves, carry=self._past.carry, linked=linked)
        last = torch.full((count,), depth - 1, device=spec.device)
        (obs,) = _within(history, self.obs.record(last))
        self.lender = Lender(self.steps.record(obs, self.next_obs.record()))

    def gather(self, rows: Tensor, sources: Tensor, window: Window | None, weights: Tensor | None) -> None:
        chain = self.ring.frames(sources, self._depth).T
        self._follows[1:] = chain[1:] != chain[:-1]
        self._links.upload()
        self._past.gather(chain)
        super().gather(rows, sources, window, weights)


class SequenceBuffer(BatchBuffer):
    """A batch [T, B] of consecutive transitions. `obs` and `next_obs` lie in one history, after its burn-in."""

    def __init__(
        self,
        storage: Storage,
        shape: tuple[int, int],
        spec: BatchSpec,
        burn_in: int,
        n_step: int,
        added: dict[str, Tensor],
    ) -> None:
        super().__init__(storage)
        steps, count = shape
        whole = (burn_in + steps + n_step, count)
        self._history, self._next_obs = ObsBuffer(storage, whole, spec), ObsBuffer(storage, shape, spec)
        self.steps, self._links = StepBuffer(storage, shape, spec, added), Gather(storage, whole, spec.device)
        self._linked, linked = self._links.buffer(torch.bool)
        self._position, position = self.steps.columns.buffer(torch.int64)
        self._next_position, next_position = self.steps.columns.buffer(torch.int64)
        self._position.copy_(burn_in + torch.arange(steps)[:, None])
        history = History(leaves=self._history.leaves, carry=self._history.carry, linked=linked, burn_in=burn_in)
        obs = self._history.record(position, slice(burn_in, burn_in + steps))
        self.lender = Lender(self.steps.record(*_within(history, obs, self._next_obs.record(next_position))))

    def gather(self, rows: Tensor, sources: Tensor, window: Window | None, weights: Tensor | None) -> None:
        """`sources` [burn_in + 1, B] lead up to `rows` [T, B]. The jump from an episode's end to a start is padding."""
        chain = torch.cat([sources, rows, *([] if window is None else [window.rows[1:, -1]])])
        self._linked[1:] = ~self.ring.take("first", chain[1:])
        self._links.upload()
        valid = ~self.ring.take("first", rows)
        self.steps.weight.copy_(padding_weights(valid) * (1 if weights is None else weights))
        self.steps.continues[:-1] = valid[:-1] & valid[1:]
        self._next_position.copy_(self._position + (1 if window is None else window.length))
        goals = None if window is None else window.goals
        self._history.gather(chain, goals)
        self._next_obs.gather(rows if window is None else chain.gather(0, self._next_position), goals)
        self.steps.gather(rows, window)
