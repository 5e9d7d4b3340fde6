"""From raw observations to actions in real units: the one path that training, policies and exports all take."""

import dataclasses

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.building import bodies_of
from canter.agents.noise import PinkRandom, has_pink_noise
from canter.agents.overrides import described, place_of
from canter.agents.registry import parent_name
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Decision, Obs
from canter.maths.distributions import PINK_WALKS
from canter.nets.actions import ActionMap
from canter.nets.body import Body, shown_to_bodies
from canter.nets.layers import evaluating
from canter.nets.pointers import legal_entities

Memory = dict[str, Tensor]
"""All that N streams remember between steps, as tensors [N, ...]. Each episode starts with zeros."""


class StatefulPolicy(nn.Module):
    """Gives an agent its stacked frames, recurrent states and carry, so that no algorithm has to."""

    def __init__(self, agent: Agent, *, critics: bool) -> None:
        """With `critics`, as in training, their recurrent states are carried too. That needs the `critic_only` keys."""
        super().__init__()
        self.agent, self.actions = agent, ActionMap(agent.spaces, agent.takes)
        self.leaves = agent.spaces.leaves if critics else agent.spaces.policy_leaves
        self.frames, self.pointed_set = agent.settings.frame_stack, agent.spaces.pointed_set
        bodies: dict[str, Body] = {}
        for body in bodies_of(agent):  # Networks may share one, and a copy reads the original's state.
            bodies.setdefault(body.key, body)
        self.recurrent = [body for body in bodies.values() if body.cell and (critics or not body.critic)]
        states = {body.key: (body.cell.state_size,) for body in self.recurrent if body.cell}
        self.carry_shapes = states | agent.carry_shapes()
        self.counts_time = critics and agent.counts_time
        self.carry_shapes |= {"time": ()} if self.counts_time else {}
        self.is_pink = has_pink_noise(agent.settings)
        self.carry_shapes |= {"pink_noise": (agent.spaces.numbers, PINK_WALKS)} if self.is_pink else {}
        self.takes_column = parent_name(type(agent)) is None  # One from scratch may keep a choice as [N, 1] throughout.
        self.action_shape = () if self.actions.as_index else (len(agent.spaces.choices) + agent.spaces.numbers,)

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
        if self.pointed_set is not None:
            mask = legal_entities(self.pointed_set, stacks, mask)
        return Obs(leaves=stacks, mask=mask, carry={name: memory[name] for name in self.carry_shapes})

    def forward(
        self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory, random: Random, greedy: bool
    ) -> tuple[Decision, Memory]:
        """The decision, and the memory for the next step. `self.actions` puts the action into real units."""
        return self.decide(leaves, mask, memory, random, greedy)[:2]

    def decide(
        self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory, random: Random, greedy: bool
    ) -> tuple[Decision, Memory, Tensor | None]:
        """The same, and the mask that the networks were given. `act` may keep its observation, or change it."""
        observed, shown = self.observe(leaves, mask, memory), list[tuple[str, Obs]]()
        mask = observed.mask
        obs = Obs(
            leaves=_cloned(observed.leaves), mask=None if mask is None else mask.clone(), carry=_cloned(observed.carry)
        )
        pink = PinkRandom(random, memory["pink_noise"]) if self.is_pink and not greedy else None
        token = shown_to_bodies.set(shown)
        try:
            decision = self.agent.act(obs, pink or random, greedy)
        finally:
            shown_to_bodies.reset(token)
        decision = self._checked(decision, streams=leaves[self.leaves[0].name].shape[0])
        states = {
            body.key: body.next_state(obs if body.remembers_raw else _as_shown(obs, shown, body.key))
            for body in self.recurrent
        }
        remembered = obs.carry | _cloned(decision.carry) | states
        if pink is not None:
            if not pink.is_used:
                raise SettingError(
                    f'noise="pink" cannot apply to {type(self.agent).__name__}: its `act` draws no normal noise in '
                    'the shape of its actions. Set noise="gaussian".'
                )
            remembered["pink_noise"] = pink.state
        if self.counts_time:
            remembered["time"] = memory["time"] + 1
        if self.frames > 1:
            remembered["started"] = torch.ones_like(memory["started"])
            stacks = (obs if self.agent.given_settings.remember_raw_obs else observed).leaves
            remembered.update({f"frames.{name}": stack[:, 1:] for name, stack in stacks.items()})
        if (own_mask := _as_shown(obs, shown).mask) is not None:
            mask = own_mask if mask is None else mask & own_mask
        return decision, remembered, mask

    def _checked(self, result: Decision | Tensor, streams: int) -> Decision:
        decision = result if isinstance(result, Decision) else Decision(result)
        action, shape = decision.action, (streams, *self.action_shape)
        if isinstance(action, Tensor) and (
            action.shape == shape or (self.takes_column and action.shape == (*shape, 1))
        ):
            return decision
        raise SettingError(
            f"{place_of(type(self.agent).act)} gave {described(action)} as its action, but must give a tensor with "
            f"one for each stream, of shape {shape}, in a canter.Decision."
        )

    @tensor_only
    def step(
        self, leaves: dict[str, Tensor], mask: Tensor | None, memory: Memory, random: Random, greedy: bool
    ) -> tuple[dict[str, Tensor], Memory]:
        """The parts of the action in real units, and the memory for the next step."""
        with evaluating(self.agent):
            decision, memory = self(leaves, mask, memory, random, greedy)
            return self.actions(decision.action), memory


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _as_shown(obs: Obs, shown: list[tuple[str, Obs]], key: str | None = None) -> Obs:
    """What `act` gave the body with this key, or else the others, in place of `obs`: its first version of it."""
    given = [each for owner, each in shown if owner == key] or [each for _, each in shown]
    if any(each is obs for each in given):
        return obs
    for each in given:
        if all(each.leaves.get(name, leaf).shape == leaf.shape for name, leaf in obs.leaves.items()):
            return dataclasses.replace(each, leaves=obs.leaves | each.leaves, carry=obs.carry | each.carry)
    return obs
