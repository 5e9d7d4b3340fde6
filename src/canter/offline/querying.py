"""Asks a policy what it would do at each logged observation."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from canter.agents.stateful_policy import Memory, StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.core.random import Random
from canter.core.spaces import Leaf
from canter.data.log import Log
from canter.data.spaces import check_spaces
from canter.offline.transitions import EstimatorData, Table, chunks, joined, rows_of
from canter.policies.policy import Policy
from canter.state.tracked import device_of, own_variables

_DRAWS = 16  # Actions drawn at each observation from a policy that samples.


def query_policy(policy: Policy, log: Log, gamma: float, seed: int) -> EstimatorData:
    """The log with the policy's actions. A state is the observation, the mask and the policy's memory."""
    codec = policy.codec
    fields = [field for field in codec.fields if field.leaf.name not in policy.fixed]
    has_critic_keys = all(log.find("obs", field.path) is not None for field in fields)
    fields = fields if has_critic_keys else policy.observed
    check_spaces(log, codec, fields)
    if policy.sample and policy.agent.carry_shapes():
        raise DataError(
            f"When it samples, this policy carries a random {' and '.join(policy.agent.carry_shapes())} from step to "
            "step, which the data do not record. Estimate its deterministic form, without sample."
        )
    replayer = _PolicyReplayer(policy, has_critic_keys, seed)
    fixed = {name: np.full(len(log), value) for name, value in policy.fixed.items()}
    obs, next_obs = (_named("obs", log.leaves(name, fields) | fixed) for name in ("obs", "next_obs"))
    first = log.episode_starts(obs, next_obs, in_order=replayer.has_memory)
    used = log.true_successors(obs, next_obs)
    rows = slice(None) if used.all() else used  # A slice copies nothing.
    if policy.masked:
        obs["mask"], next_obs["mask"] = (mask.astype(np.uint8) for mask in log.masks(sum(codec.spaces.choices)))
    if replayer.has_memory:
        before, after = replayer.memories(obs, first)
        obs, next_obs = obs | before, next_obs | after

    reached = joined(rows_of(next_obs, rows), rows_of(obs, first))
    draws = [joined(*map(replayer.act, chunks(reached))) for _ in range(_DRAWS if policy.sample else 1)]
    parts = codec.action_leaves
    return EstimatorData(
        leaves=(*replayer.state_leaves(), *(field.leaf for field in parts)),
        gamma=gamma,
        state=replayer.state(rows_of(obs, rows)),
        action=rows_of(log.leaves("action", parts), rows),
        reward=log.reward[rows].astype(np.float64),
        terminated=log.terminated[rows],
        query_state=replayer.state(reached),
        policy_action={name: np.stack([draw[name] for draw in draws], 1) for name in draws[0]},
        used=used,
        points_to=f"obs/{codec.points_to}" * bool(codec.points_to),
        leaving=_leaving(first, log.follows(obs, next_obs), used),
    )


def _leaving(first: Array, follows: Array, used: Array) -> Array:
    """For each successor and then each start: which of the `used` transitions leaves from it, or -1."""
    number = np.where(used, used.cumsum() - 1, -1)
    onward = np.append(np.where(follows & ~first, number, -1)[1:], -1)
    return np.append(onward[used], number[first])


class _PolicyReplayer:
    """Runs a policy on logged observations. The columns of its tables are `obs/NAME`, `memory/NAME` and `mask`."""

    def __init__(self, policy: Policy, has_critic_keys: bool, seed: int) -> None:
        self._device = device_of(policy.agent)
        self._stateful = StatefulPolicy(policy.agent, critics=has_critic_keys).to(self._device)
        self._policy, self._random = policy, Random(seed, "policy", self._device)
        self._initial_memory = self._arrays("memory", self._stateful.initial_memory(1))
        self.has_memory = bool(self._initial_memory)

    def act(self, table: Table) -> Table:
        parts, _ = self._step(table, greedy=not self._policy.sample)
        for field in self._policy.codec.action.fields():
            if field.part.kind == "number" and np.dtype(field.dtype).kind != "f":
                parts[field.part.name] = parts[field.part.name].round()
        return self._arrays("action", parts)

    def memories(self, obs: Table, first: Array) -> tuple[Table, Table]:
        """The policy's memory at each row's observation, and at its successor. All episodes advance together."""
        before, after = (
            {name: row.repeat(len(first), 0) for name, row in self._initial_memory.items()} for _ in range(2)
        )
        rows, goes_on = np.flatnonzero(first), np.append(~first[1:], False)
        while len(rows):
            steps = (self._step(each, greedy=True) for each in chunks(rows_of(obs | before, rows)))
            for name, column in joined(*(self._arrays("memory", memory) for _, memory in steps)).items():
                after[name][rows] = column
                before[name][rows[goes_on[rows]] + 1] = column[goes_on[rows]]
            rows = rows[goes_on[rows]] + 1
        return before, after

    def _step(self, table: Table, greedy: bool) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        with own_variables(self._policy.agent):
            return self._stateful.step(*self._inputs(table), self._random, greedy)

    def state_leaves(self) -> Iterator[Leaf]:
        for leaf in self._stateful.leaves:
            yield leaf.under("obs/")
            for frame in range(self._stateful.frames - 1):
                yield leaf.under(f"frame{frame}/")
        for name, shape in self._stateful.carry_shapes.items():
            yield Leaf(name=f"memory/{name}", kind="number", shape=shape, dtype="float32")
        if self._policy.masked:
            yield Leaf(name="mask", kind="binary", shape=(sum(self._policy.codec.spaces.choices),), dtype="uint8")

    def state(self, table: Table) -> Table:
        """The table with each earlier frame as a leaf of its own."""
        earlier = {}
        if self._stateful.frames > 1:
            writable = {name: column.copy() for name, column in table.items()}  # PyTorch warns of read-only arrays.
            for name, stack in self._stateful.observe(*self._inputs(writable)).leaves.items():
                for frame in range(self._stateful.frames - 1):
                    earlier[f"frame{frame}/{name}"] = stack[:, frame].cpu().numpy().copy()
        return {leaf.name: (table | earlier)[leaf.name] for leaf in self.state_leaves()}

    def _inputs(self, table: Table) -> tuple[dict[str, Tensor], Tensor | None, Memory]:
        groups: dict[str, dict[str, Tensor]] = {"obs": {}, "mask": {}, "memory": {}}
        for name, column in table.items():
            group, _, rest = name.partition("/")
            groups[group][rest] = torch.from_numpy(column).to(self._device)
        return groups["obs"], groups["mask"][""].bool() if groups["mask"] else None, groups["memory"]

    def _arrays(self, group: str, tensors: dict[str, Tensor]) -> Table:
        return _named(group, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def _named(group: str, table: Table) -> Table:
    return {f"{group}/{name}": column for name, column in table.items()}
