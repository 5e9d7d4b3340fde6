"""Conservative Q-learning (Kumar et al. 2020): double DQN, with a penalty on actions that the data do not take."""

from canter.agents.overrides import PerSample
from canter.agents.settings import NStep
from canter.agents.value.dqn import DQN
from canter.core.random import Random
from canter.core.records import Batch
from canter.core.settings import NonNegative
from canter.maths.cloning import conservative_penalty


class CQL(DQN):
    """DQN that stays near its data, for discrete actions. Its values are no estimates of the return."""

    class Settings(DQN.Settings):
        batch_size: int = 256
        target_every_steps: int = 100
        n_step: NStep = 1  # More would value the logged actions that follow.
        layer_norm: bool = True
        penalty_weight: NonNegative = 0.3  # The paper's alpha, in a batch's units of reward. 0 is DQN.

    def critic_loss(self, batch: Batch, random: Random) -> tuple[PerSample, PerSample]:
        """DQN's, with the penalty added to each sample's loss."""
        losses, errors = super().critic_loss(batch, random)
        return losses + self.settings.penalty_weight * conservative_penalty(self.q(batch.obs), batch.action), errors
