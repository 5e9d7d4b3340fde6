"""From raw observations to actions in real units: the one path that training, policies and exports all take."""

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.building import bodies_of
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Decision, Obs
from canter.nets.actions import ActionMap
from canter.nets.body import Body
from canter.nets.layers import evaluating

Memory = dict[str, Tensor]
"""All that N streams remember between steps, as tensors [N, ...]. Each episode starts with zeros."""


class Pilot(nn.Module):
    """Gives an agent its stacked frames, recurrent states and carry, so that no algorithm has to."""

    def __init__(self, agent: Agent, *, critics: bool) -> None:
        """With `critics`, as in training, their recurrent states are carried too. That needs the `critic_only` keys."""
        super().__init__()
        self.agent, self.actions = agent, ActionMap(agent.spaces, agent.takes)
        self.leaves = agent.spaces.leaves if critics else agent.spaces.policy_leaves
        self.frames = agent.settings.frame_stack
        bodies: dict[str, Body] = {}
        for body in bodies_of(agent):  # Networks may share one, and a copy reads the original's state.
            bodies.setdefault(body.key, body)
        self.recurrent = [body for body in bodies.values() if body.cell and (critics or not body.critic)]
        states = {body.key: (body.cell.state_size,) for body in self.recurrent if body.cell}
        self.carry_shapes = states | agent.carry_shapes()
        self.counts_time = critics and agent.counts_time
        self.carry_shapes |= {"time": ()} if self.counts_time else {}

    def initial_memory(self, count: int) -> Memory:
        memory = {name: torch.zeros(count, *shape) for name, shape in self.carry_shapes.items()}
        if self.frames > 1:
            memory["started"] = torch.zeros(count, dtype=torch.bool)
            for leaf in self.leaves:
                shape, dtype = (count, self.frames - 1, *leaf.shape), getattr(torch, leaf.dtype)
                memory[f"frames.{leaf.name}"] = torch.zeros(shape, dtype=dtype)
        return memory

    def observe(self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory) -> Obs:
        """An episode's first observation stands in for the frames before it."""
        stacks = {leaf.name: leaves[leaf.name][:, None] for leaf in self.leaves}
        if self.frames > 1:
            for name, newest in stacks.items():
                started = memory["started"].view(-1, *[1] * (newest.dim() - 1))
                stacks[name] = torch.cat([torch.where(started, memory[f"frames.{name}"], newest), newest], 1)
        return Obs(leaves=stacks, mask=mask, carry={name: memory[name] for name in self.carry_shapes})

    def forward(
        self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory, random: Random, greedy: bool
    ) -> tuple[Decision, Memory]:
        """The decision, and the memory for the next step. `self.actions` puts the action into real units."""
        obs = self.observe(leaves, mask, memory)
        decision = self.agent.act(obs, random, greedy)
        if isinstance(decision, Tensor):
            decision = Decision(decision)
        carry = {name: value.clone() for name, value in decision.carry.items()}  # It may view inputs that get refilled.
        remembered = obs.carry | carry | {body.key: body.next_state(obs) for body in self.recurrent}
        if self.counts_time:
            remembered["time"] = memory["time"] + 1
        if self.frames > 1:
            remembered["started"] = torch.ones_like(memory["started"])
            remembered.update({f"frames.{name}": stack[:, 1:] for name, stack in obs.leaves.items()})
        return decision, remembered

    @tensor_only
    def step(
        self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory, random: Random, greedy: bool
    ) -> tuple[dict[str, Tensor], Memory]:
        """The parts of the action in real units, and the memory for the next step."""
        with evaluating(self.agent):
            decision, memory = self(leaves, mask, memory, random, greedy)
            return self.actions(decision.action), memory
