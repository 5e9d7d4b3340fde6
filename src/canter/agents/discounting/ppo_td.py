"""PPO with a one-step critic, which may also learn from extra transitions out of the same states."""

import dataclasses
from typing import Annotated

import torch
from torch import Tensor

from canter.agents.policy.ppo import PPO
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Obs
from canter.core.settings import Share, Within
from canter.experience import trials
from canter.maths.losses import td_error


class PPOTD(PPO):
    """PPO whose critic bootstraps from itself after one step, for any actions."""

    class Settings(PPO.Settings):
        extra_transitions: Annotated[int, Within(0, 64)] = 0  # Tried from each state, in a copy of the simulator.
        advantage_gamma: Share | None = None  # The discount within advantages. None: as gamma.

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | dict.fromkeys(("return_lambda", "clip_value"), "the target is one step")

    settings: Settings

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        decision = super().act(obs, random, greedy)
        if greedy or not self.settings.extra_transitions:
            return decision
        policy = self.actor(obs)
        tried = torch.stack([policy.sample(random) for _ in range(self.settings.extra_transitions)], 1)
        return Decision(decision.action, decision.extras | {trials.ACTION: tried})

    @tensor_only
    def target(self, batch: Batch) -> dict[str, Tensor]:
        gamma = self.settings.advantage_gamma
        if gamma is not None:
            batch = dataclasses.replace(batch, discount=gamma * ~batch.terminated)
        return super().target(batch)

    def critic_loss(self, batch: Batch, value: Tensor) -> Tensor:
        """The target is made anew for each minibatch, from the critic as it is."""
        with torch.no_grad():
            targets = (batch.reward + batch.discount * self.critic(batch.next_obs))[..., None]
            if self.settings.extra_transitions:
                reward = batch.extras[trials.REWARD] / self.reward_scale.divisor.to(value.dtype)
                discount = self.settings.gamma * ~batch.extras[trials.TERMINATED]
                targets = torch.cat([targets, reward + discount * self.critic(trials.trial_successors(batch))], -1)
        return batch.mean(td_error(value, targets.mean(-1)).square() / 2)
