"""Variants of PPO that discount in other ways (Zhang, Laroche, van Seijen, Whiteson and Tachet des Combes 2022).

The first two change the critic. The others discount the actor too, as the policy gradient theorem asks and
implementations seldom do.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from canter.agents.overrides import PerSample, Scalar
from canter.agents.policy.ppo import PPO
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.settings import Share, Within
from canter.experience.experience import TRIAL_ACTION, TRIAL_OBS, TRIAL_REWARD, TRIAL_TERMINATED, Experience, Needs
from canter.maths.losses import clipped_surrogate, td_error
from canter.nets.body import Body
from canter.nets.heads import HorizonValues

Horizon = Annotated[int, Within(1, 4096)]


def trial_successors(batch: Batch) -> Obs:
    """[..., K]. Only the newest frame differs from the real successor's: memory has not seen the action."""
    axis, count = batch.weight.dim(), batch.extras[TRIAL_REWARD].shape[-1]

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(axis).expand(*tensor.shape[:axis], count, *tensor.shape[axis:])

    leaves = {
        name: torch.cat(
            [
                repeated(stack.narrow(axis, 0, stack.shape[axis] - 1)),
                batch.extras[TRIAL_OBS + name].unsqueeze(axis + 1),
            ],
            axis + 1,
        )
        for name, stack in batch.next_obs.leaves.items()
    }
    return Obs(leaves=leaves, carry={name: repeated(each) for name, each in batch.next_obs.carry.items()})


class PPOTD(PPO):
    """PPO whose critic bootstraps from itself after one step, for any actions.

    It may also learn from extra transitions out of the same states.
    """

    class Settings(PPO.Settings):
        extra_transitions: Annotated[int, Within(0, 64)] = 0  # Further actions tried in copies of the simulator.
        advantage_gamma: Share | None = None  # The discount within advantages. None: as gamma.

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | dict.fromkeys(("return_lambda", "clip_value"), "the target is one step")

        def needs(self) -> Needs:
            if self.extra_transitions and (self.clip_reward or self.curiosity or self.risk_aversion):
                raise SettingError(
                    "extra_transitions have raw rewards, so they cannot combine with clipping or shaping."
                )
            return replace(super().needs(), trials="extra_transitions" if self.extra_transitions else None)

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        decision = super().act(obs, random, greedy)
        if greedy or not self.settings.extra_transitions:
            return decision
        policy = self.actor(obs)
        tried = torch.stack([policy.sample(random) for _ in range(self.settings.extra_transitions)], 1)
        return Decision(decision.action, decision.extras | {TRIAL_ACTION: tried})

    @tensor_only
    def target(self, batch: Batch) -> dict[str, PerSample]:
        gamma = self.settings.advantage_gamma
        if gamma is not None:
            batch = dataclasses.replace(batch, discount=gamma * ~batch.terminated)
        return super().target(batch)

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """The target is made anew for each minibatch, from the critic as it is."""
        with torch.no_grad():
            targets = (batch.reward + batch.discount * self.critic(batch.next_obs))[..., None]
            if self.settings.extra_transitions:
                reward = batch.extras[TRIAL_REWARD] / self.reward_scale.divisor.to(value.dtype)
                discount = self.settings.gamma * ~batch.extras[TRIAL_TERMINATED]
                targets = torch.cat([targets, reward + discount * self.critic(trial_successors(batch))], -1)
        return batch.mean(td_error(value, targets.mean(-1)).square() / 2)


class PPOFHTD(PPO):
    """PPO whose critic has a value for each horizon, learned from the one below it, for any actions.

    It looks `horizon` steps ahead, and needs no discount (De Asis et al. 2020).
    """

    class Settings(PPO.Settings):
        gamma: float = 1.0
        gae_lambda: float = 0.0
        horizon: Horizon = 64  # The value in advantages counts the rewards of this many steps.
        horizons: Horizon | None = None  # The critic learns every horizon up to this one. None: as horizon.

        def __post_init__(self) -> None:
            super().__post_init__()
            if (self.horizons or self.horizon) < self.horizon:
                raise SettingError(f"horizons={self.horizons} stops short of horizon={self.horizon}. Raise it.")

        def inapplicable(self) -> dict[str, str]:
            return super().inapplicable() | dict.fromkeys(("return_lambda", "clip_value"), "the target is one step")

    critic: HorizonValues

    def make_critic(self, body: Body) -> HorizonValues:
        return HorizonValues(body, self.settings.horizons or self.settings.horizon, self.settings.horizon)

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        with torch.no_grad():
            next_values = self.critic.all_horizons(batch.next_obs)
        shorter = torch.cat([torch.zeros_like(next_values[..., :1]), next_values[..., :-1]], -1)
        target = batch.reward[..., None] + batch.discount[..., None] * shorter
        return batch.mean(td_error(self.critic.all_horizons(batch.obs), target).square().mean(-1) / 2)


class DisPPO(PPO):
    """PPO in which a step at time t of its episode has the weight gamma^t, for any actions."""

    counts_time = True

    class Settings(PPO.Settings):
        normalize_advantage: Literal["rollout", "off"] = "rollout"

    def time_weight(self, batch: Batch) -> Tensor:
        weight: Tensor = self.settings.gamma ** batch.obs.carry["time"]
        return weight

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Scalar:
        objective = clipped_surrogate(log_ratio, batch.extras["advantage"], self.settings.clip)
        return -batch.mean(self.time_weight(batch) * objective)


class AuxPPO(DisPPO):
    """DisPPO with an auxiliary task, for any actions.

    The weight that discounting takes from a step trains a second head, which never acts. The hidden layers then learn
    from every step, as PPO's do, while the head that acts has the discounted objective.
    """

    def make_actor(self, body: Body) -> nn.Module:
        actor = super().make_actor(body)
        actor.add_module("auxiliary", super().make_actor(body))  # Within the actor, so that its optimiser has both.
        return actor

    @property
    def auxiliary(self) -> nn.Module:
        return self.actor.get_submodule("auxiliary")

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        self.copy_head()
        yield from super().learn(experience)

    def copy_head(self) -> None:
        """Starts the auxiliary head as the one that acted, whose stored probabilities its ratio divides by."""
        main = self.actor.state_dict()
        self.auxiliary.load_state_dict({name: main[name] for name in self.auxiliary.state_dict()})

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Scalar:
        auxiliary_log_ratio = self.auxiliary(batch.obs).log_prob(batch.action) - batch.extras["log_prob"]
        objective = clipped_surrogate(auxiliary_log_ratio, batch.extras["advantage"], self.settings.clip)
        return super().actor_loss(batch, log_ratio) - batch.mean((1 - self.time_weight(batch)) * objective)
