"""TD3+BC (Fujimoto and Gu 2021): TD3, whose actor is also held near the logged actions."""

from canter.agents.continuous.td3 import TD3
from canter.agents.overrides import Scalar
from canter.agents.settings import NStep
from canter.core.records import Batch
from canter.core.settings import NonNegative


class TD3BC(TD3):
    """TD3 that stays near its data, for bounded continuous actions."""

    class Settings(TD3.Settings):
        batch_size: int = 256
        n_step: NStep = 1  # More would value the logged actions that follow.
        layer_norm: bool = True
        saturation_weight: NonNegative = 0.0
        q_weight: NonNegative = 2.5  # The paper's alpha: what value counts for beside cloning. 0 is plain cloning.

    def actor_loss(self, batch: Batch) -> Scalar:
        """TD3's, plus the squared distance from the logged action."""
        action = self.actor(batch.obs)
        q = self.critics(batch.obs, action)[0]
        weight = self.settings.q_weight / (batch.mean(q.abs()).detach() + 1e-8)
        return batch.mean((action - batch.action).square().mean(-1) - weight * q + self.saturation_cost(action))
