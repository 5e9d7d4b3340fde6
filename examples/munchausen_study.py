"""Is Munchausen DQN (Vieillard et al. 2020) better than DQN? Five seeds of each, a verdict and a figure."""

import canter


class MDQN(canter.agents.DQN):
    class Settings(canter.agents.DQN.Settings):
        bonus: float = 0.9
        temperature: float = 0.03

    def target(self, batch):
        t = self.settings.temperature
        log_prob = (self.q_target(batch.obs) / t).log_softmax(-1).gather(-1, batch.action[..., None])[..., 0]
        next_value = t * (self.q_target(batch.next_obs) / t).logsumexp(-1)
        return batch.reward + self.settings.bonus * (t * log_prob).clamp(-1, 0) + batch.discount * next_value


study = canter.compare(["dqn", MDQN], "CartPole-v1", seeds=5, steps=50_000, out="runs/munchausen")
print(study)
study.plot("runs/munchausen/curves.png")
