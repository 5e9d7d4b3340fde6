"""A changed equation is a subclass. It inherits DQN's presets, compilation, masks, memory and export.

canter train examples/munchausen.py:MDQN CartPole-v1 --bonus 0.5
"""

import canter


class MDQN(canter.agents.DQN):
    """Munchausen DQN (Vieillard et al. 2020)."""

    class Settings(canter.agents.DQN.Settings):
        bonus: float = 0.9  # The weight of the log-policy that is added to the reward.
        temperature: float = 0.03  # Of the softmax policy over the target's values.

    def target(self, batch):
        t = self.settings.temperature
        log_prob = (self.q_target(batch.obs) / t).log_softmax(-1).gather(-1, batch.action[..., None])[..., 0]
        next_value = t * (self.q_target(batch.next_obs) / t).logsumexp(-1)
        return batch.reward + self.settings.bonus * (t * log_prob).clamp(-1, 0) + batch.discount * next_value
