"""PPO that discounts its actor too, as the policy gradient theorem asks and implementations seldom do."""

from typing import Literal

from torch import Tensor

from canter.agents.policy.ppo import PPO
from canter.core.records import Batch
from canter.maths.losses import clipped_surrogate


class DisPPO(PPO):
    """PPO in which a step at time t of its episode has the weight gamma^t, for any actions."""

    counts_time = True

    class Settings(PPO.Settings):
        normalize_advantage: Literal["rollout", "off"] = "rollout"

    settings: Settings

    def time_weight(self, batch: Batch) -> Tensor:
        weight: Tensor = self.settings.gamma ** batch.obs.carry["time"]
        return weight

    def actor_loss(self, batch: Batch, log_ratio: Tensor) -> Tensor:
        objective = clipped_surrogate(log_ratio, batch.extras["advantage"], self.settings.clip)
        return -batch.mean(self.time_weight(batch) * objective)
