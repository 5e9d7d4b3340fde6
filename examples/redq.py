"""REDQ: Chen, Wang, Zhou and Ross 2021, "Randomized Ensembled Double Q-Learning" (arXiv:2101.05982), algorithm 1.

Many critics get many updates for each step. Each target takes the least of a few of them, drawn afresh, and the actor
climbs their mean.
"""

import canter
from canter.agents.targets import copy_targets


class REDQ(canter.agents.SAC):
    class Settings(canter.agents.SAC.Settings):
        critics: int = 10  # N, the size of the ensemble.
        subset: int = 2  # M, how many of them each target takes the least of.
        updates_per_round: int = 20  # G, the critics' updates for each of the actor's.
        n_step: int = 1
        tau: float = 0.005

    @property
    def critic_count(self):
        return self.settings.critics

    def target(self, batch, random):
        action, log_prob = self.actor(batch.next_obs).sample(random)
        chosen = random.permutation(self.critic_count)[: self.settings.subset]
        value = self.critics_target(batch.next_obs, action)[chosen].amin(0)
        return batch.reward + batch.discount * (value - self.alpha * log_prob)

    def actor_loss(self, batch, action, log_prob):
        return batch.mean(self.alpha * log_prob - self.critics(batch.obs, action).mean(0))

    def learn(self, experience):
        copy_targets(self.settings, experience, self.critics_target)
        for _ in range(self.settings.updates_per_round - 1):
            yield self.update_critics(self.sample(experience), experience.random)
        yield self.update(self.sample(experience), experience.random)


if __name__ == "__main__":
    canter.train(REDQ, "Pendulum-v1", steps=5_000)
