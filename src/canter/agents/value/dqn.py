"""Deep Q-learning (Mnih et al. 2015).

Double Q-learning (van Hasselt et al. 2016), Munchausen targets (Vieillard et al. 2020), dueling heads, noisy layers,
n-step returns and priorities are settings. The last two are the replay's work, and reach this file only as a batch's
discount and weight.

The defaults depart from the paper. With noisy rewards, small differences between actions need many trials of each and
a quiet end: hence 3-step returns, long exploration and a rate that falls to zero.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from canter.agents.overrides import PerSample
from canter.agents.settings import NStep, Rate, ReplaySettings
from canter.agents.targets import HardTargetSettings, copy_targets, mix_targets
from canter.agents.value.base import Epsilon, QAgent
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Positive, Share
from canter.core.spaces import Spaces
from canter.experience.experience import Experience, Needs
from canter.maths.losses import double_q_value, huber, select, td_error
from canter.maths.returns import munchausen_bonus, soft_value
from canter.nets.layers import Linear, NoisyLinear, using_weight_noise
from canter.nets.mixers import MixerKind, make_mixer, team_mean
from canter.nets.target import Target


class DQN(QAgent):
    """Deep Q-learning from replay, for discrete actions."""

    class Settings(QAgent.Settings, ReplaySettings, HardTargetSettings):
        lr: Rate = Schedule("1e-3:0")
        batch_size: int = 128
        hidden: tuple[int, ...] = (128, 128)
        max_grad_norm: Positive | None = 10.0
        update_every_steps: int = 4
        target_every_steps: int = 500
        n_step: NStep = 3
        epsilon: Epsilon = Schedule("1:0.05@50%")
        double: bool | None = None  # Double Q-learning. None: on, unless munchausen is.
        noisy: bool = False  # Explore by learned noise in the weights, instead of by epsilon.
        loss: Literal["huber", "squared"] = "squared"  # The loss on the TD error. Huber's plays down rare disasters.
        munchausen: bool = False  # Add the action's log-probability to its reward, and entropy to the next value.
        munchausen_bonus: Share = 0.9  # The weight of Munchausen's log-probability in the reward.
        munchausen_temperature: Positive = 0.03  # The temperature of Munchausen's softmax policy.
        mixer: MixerKind | None = None  # With several agents: learn the team's value, as a mix of theirs.

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.double is None:
                vars(self)["double"] = not self.munchausen
            if self.double and self.munchausen:
                raise SettingError("double cannot combine with munchausen, which picks no action. Set double=False.")
            for name in ("munchausen", "hindsight", "replay_newest") if self.mixer else ():
                if getattr(self, name):
                    raise SettingError(f"mixer cannot combine with {name}, which is for one agent's steps. Drop one.")

        def needs(self) -> Needs:
            return replace(super().needs(), joint="mixer" if self.mixer else None)

        def inapplicable(self) -> dict[str, str]:
            idle = () if self.munchausen else ("munchausen_bonus", "munchausen_temperature")
            reasons = super().inapplicable() | dict.fromkeys(idle, "add munchausen=True")
            return reasons | ({"epsilon": "noisy layers explore without it"} if self.noisy else {})

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        if settings.mixer:  # As a part of `q`, it is trained and copied with it.
            if (type(self).target, type(self).critic_loss) != (DQN.target, DQN.critic_loss):
                raise SettingError(
                    f"mixer cannot apply to {type(self).__name__}, which has its own target or critic_loss. Use dqn."
                )
            self.q.add_module("mixer", make_mixer(settings.mixer, self.make_body))
            self.optimizer = self.make_optimizer(self.q.parameters(), self.settings.lr)
        self.q_target = Target(self.q)

    @property
    def linear(self) -> Linear:
        return NoisyLinear if self.settings.noisy else nn.Linear

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        if greedy or not self.settings.noisy:
            return super().act(obs, random, greedy)
        with using_weight_noise(self.q, random):
            return Decision(self.q(obs).argmax(-1))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.q_target)
        for _ in range(self.settings.updates_per_round):
            yield self.update(self.sample(experience), experience.random)

    def target(self, batch: Batch) -> PerSample:
        """The reward, plus the discounted value of the best next action."""
        next_q = self.q_target(batch.next_obs)
        if self.settings.munchausen:
            next_value = soft_value(next_q, self.settings.munchausen_temperature)
            return self.munchausen_reward(batch) + batch.discount * next_value
        next_value = double_q_value(self.q(batch.next_obs), next_q) if self.settings.double else next_q.amax(-1)
        if self.settings.mixer:  # Shaping may have given each member its own version of the team's reward.
            team_value: Tensor = self.q_target.network.mixer(next_value, batch.next_obs)
            return team_mean(batch.reward, batch.obs) + batch.discount * team_value
        return batch.reward + batch.discount * next_value

    def munchausen_reward(self, batch: Batch) -> Tensor:
        """With the bonus for the stored action: the first of `n_step`, and also one that ended its episode."""
        bonus = munchausen_bonus(self.q_target(batch.obs), batch.action, self.settings.munchausen_temperature)
        return batch.reward + self.settings.munchausen_bonus * bonus

    def critic_loss(self, batch: Batch, random: Random) -> tuple[PerSample, PerSample]:
        """Each sample's loss, and the size of its error, which becomes its priority."""
        with torch.no_grad():
            target = self.target(batch)
        q = select(self.q(batch.obs), batch.action)
        error = td_error(self.q.get_submodule("mixer")(q, batch.obs) if self.settings.mixer else q, target)
        return huber(error) if self.settings.loss == "huber" else error.square() / 2, error.abs()

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """One step on the loss, after which a soft target follows."""
        with using_weight_noise(self, random):
            losses, priority = self.critic_loss(batch, random)
        loss = batch.mean(losses)
        self.optimizer.step(loss)
        mix_targets(self.settings, self.q_target)
        return {"critic_loss": loss, "priority": priority}
