"""Plays a whole episode of a tensor environment in one call, where the policy is one of Canter's and draws nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.accel.cpu.sequence import CallSequence, can_capture, capturing
from canter.core.capturing import holds
from canter.core.marks import active_engine, tensor_only
from canter.core.random import ProxyRandom, Random
from canter.envs.channels import as_cost
from canter.envs.tensors.env import OneCopy
from canter.evaluation.totals import Totals
from canter.policies.policy import Policy
from canter.state.tracked import own_variables

_STEPS_AT_ONCE = 512


class _Episode(nn.Module):
    def __init__(self, env: OneCopy, policy: Policy, keys: Sequence[str]) -> None:
        """It sums these entries of `info`, and the parts of the reward."""
        super().__init__()
        self.streams, self.stateful, self._uses_masks = env.stepper.streams, policy.stateful, policy.masked
        self._dtypes = {field.leaf.name: getattr(torch, field.leaf.dtype) for field in policy.observed}
        self.memory = self.stateful.initial_memory(1)
        self.progress = torch.zeros(4, dtype=torch.float64)  # The return, the length, the checksum and the step limit.
        self.goes_on = torch.ones((), dtype=torch.bool)
        summed = {key: each for key, each in self.streams.info.items() if key in keys and each.numel() == 1}
        self._summed = summed | self.streams.channels
        self.sums, self.least = ({name: torch.zeros(1, dtype=torch.float64) for name in self._summed} for _ in range(2))

    def begin(self, limit: int) -> None:
        streams = self.streams
        for name, leaf in streams.current.leaves.items():
            streams.arrived.leaves[name].copy_(leaf)
        if streams.arrived.mask is not None and streams.current.mask is not None:
            streams.arrived.mask.copy_(streams.current.mask)
        for each in (*self.memory.values(), *self.sums.values(), *self.least.values()):
            each.zero_()
        self.progress.copy_(torch.tensor([0, 0, self._checksum().item(), limit], dtype=torch.float64))

    def _checksum(self) -> Tensor:
        values = torch.cat([leaf.double().flatten() for leaf in self.streams.arrived.leaves.values()])
        return (values * torch.arange(1, len(values) + 1)).sum()

    def decide(self, random: Random) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        seen = self.streams.arrived
        leaves = {name: seen.leaves[name].to(dtype) for name, dtype in self._dtypes.items()}
        return self.stateful.step(leaves, seen.mask if self._uses_masks else None, self.memory, random, True)

    @tensor_only
    def step(self, random: Random) -> None:
        streams, (return_, length, checksum, limit) = self.streams, self.progress
        for targets, tensors in zip((streams.actions, self.memory), self.decide(random), strict=True):
            for name, target in targets.items():
                target.copy_(tensors[name])
        streams.advance(random)
        for name, amount in self._summed.items():
            self.sums[name] += amount.flatten()
            self.least[name].copy_(torch.minimum(self.least[name], amount.flatten().double()))
        checksum = checksum + (length + 2) * self._checksum()
        self.goes_on.copy_(streams.is_sound & ~(streams.terminated | streams.truncated)[0] & (length + 1 < limit))
        self.progress.copy_(torch.stack([return_ + streams.reward[0], length + 1, checksum, limit]))


class TensorEpisodes:
    """Plays episodes in compiled code. They are the same as those that `Player` would play step by step."""

    def __init__(self, env: OneCopy, policy: Policy, totals: Totals) -> None:
        self._env, self._policy, self._episode = env, policy, _Episode(env, policy, totals.keys)
        self._totals = totals
        self._goes_on = self._episode.goes_on.numpy()
        self._sequence: CallSequence | None = None

    @classmethod
    def of(cls, env: OneCopy, policy: Any, totals: Totals) -> "TensorEpisodes | None":
        """For an environment that has been reset. None if the two cannot be played in this way."""
        if type(policy) is not Policy or policy.sample or policy.fixed or not policy.may_compile:
            return None
        own = {field.leaf.name: (field.leaf.shape, field.leaf.sizes) for field in env.stepper.env_info.codec.fields}
        fits = all(own.get(field.leaf.name) == (field.leaf.shape, field.leaf.sizes) for field in policy.observed)
        with env.engine():
            if not (fits and policy.masked == env.stepper.env_info.codec.masked and can_capture()):
                return None
        known = env.played_by  # Its program is kept for the next time.
        if known is None or known._policy is not policy or known._totals.keys != totals.keys:
            known = env.played_by = cls(env, policy, totals)
        known._totals = totals
        return None if known._draws else known

    @functools.cached_property
    def _draws(self) -> bool:
        draws = []

        def draw(kind: str, shape: Sequence[int]) -> Tensor:
            draws.append(kind)
            return torch.zeros(tuple(shape))

        self._episode.begin(1)
        token = active_engine.set(None)
        try:
            with own_variables(self._policy.agent):
                self._episode.decide(ProxyRandom(draw))
        finally:
            active_engine.reset(token)
        return bool(draws)

    def play(self, limit: int, give_way: Callable[[], object]) -> tuple[float, int, int]:
        """After a reset. Gives the return, the length and a checksum of the observations."""
        episode, stepper = self._episode, self._env.stepper
        episode.begin(limit)
        with self._env.engine(), own_variables(self._policy.agent):
            goes_on = True
            if self._sequence is None or not self._sequence.holds():
                with capturing() as calls:
                    episode.step(stepper.random)
                    goes_on = holds(self._goes_on)
                self._sequence = CallSequence(calls, _STEPS_AT_ONCE) if calls.is_whole else None
            while goes_on:
                give_way()
                if self._sequence is None:
                    episode.step(stepper.random)
                else:
                    self._sequence.run(_STEPS_AT_ONCE)
                goes_on = bool(self._goes_on)
        return_, length, checksum, _ = episode.progress.tolist()
        if not stepper.streams.is_sound:
            raise stepper.fault(int(length))
        sums, channels = {name: each.item() for name, each in episode.sums.items()}, self._totals.channels
        for name in sums.keys() & channels.costs:
            as_cost(episode.least[name].item(), name)
        parts = [sums.pop(name) for name in stepper.streams.channels]
        return self._totals.add_step(parts or return_, sums), int(length), hash(checksum)
