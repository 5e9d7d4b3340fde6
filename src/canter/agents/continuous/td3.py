"""Twin delayed DDPG (Fujimoto et al. 2018): two critics, a smoothed target, and an actor that waits for them."""

from collections.abc import Iterator

from torch import Tensor

from canter.agents.continuous.ddpg import DDPG
from canter.agents.overrides import PerSample
from canter.agents.targets import Tau, copy_targets
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.core.settings import Count, NonNegative
from canter.experience.experience import Experience


class TD3(DDPG):
    """DDPG without its overestimation, for bounded continuous actions."""

    critic_count = 2

    class Settings(DDPG.Settings):
        tau: Tau = 0.04  # The share of each network mixed into its target after each update of the actor.
        actor_every_updates: Count = 2  # Updates of the critics for each of the actor and the targets.
        smoothing_std: NonNegative = 0.2  # The noise on the target's action.
        smoothing_clip: NonNegative = 0.5  # The largest size of the noise on the target's action.

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        copy_targets(self.settings, experience, self.actor_target, self.critics_target)
        for _ in range(self.settings.updates_per_round):
            batch = self.sample(experience)
            metrics = self.update_critics(batch, experience.random)
            if (experience.updates + 1) % self.settings.actor_every_updates == 0:
                metrics = metrics | self.update_actor(batch, experience.random)
            yield metrics

    def target(self, batch: Batch, random: Random) -> PerSample:
        """By the lower of the target critics, at an action with noise."""
        action, clip = self.actor_target(batch.next_obs), self.settings.smoothing_clip
        noise = (self.settings.smoothing_std * random.normal(action.shape)).clamp(-clip, clip)
        next_value: Tensor = self.critics_target(batch.next_obs, (action + noise).clamp(-1, 1)).amin(0)
        return batch.reward + batch.discount * next_value


class MVPI(TD3):
    """Risk-averse TD3, for bounded continuous actions.

    Mean-variance policy iteration (Zhang, Liu and Whiteson 2021) charges rewards for their variance. The charge is
    `risk_aversion`, a setting of every agent, so there is nothing else to write.
    """

    class Settings(TD3.Settings):
        risk_aversion: float = 1.0
