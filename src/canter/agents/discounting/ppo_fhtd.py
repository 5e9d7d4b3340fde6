"""PPO with a fixed-horizon critic (De Asis et al. 2020): it looks `horizon` steps ahead, and needs no discount."""

from typing import Annotated

import torch
from torch import Tensor

from canter.agents.policy.ppo import PPO
from canter.core.errors import SettingError
from canter.core.records import Batch
from canter.core.settings import Within
from canter.maths.losses import td_error
from canter.nets.body import Body
from canter.nets.heads import HorizonValues

Horizon = Annotated[int, Within(1, 4096)]


class PPOFHTD(PPO):
    """PPO whose critic has a value for each horizon, learned from the one below it, for any actions."""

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

    settings: Settings
    critic: HorizonValues

    def make_critic(self, body: Body) -> HorizonValues:
        return HorizonValues(body, self.settings.horizons or self.settings.horizon, self.settings.horizon)

    def critic_loss(self, batch: Batch, value: Tensor) -> Tensor:
        with torch.no_grad():
            next_values = self.critic.all_horizons(batch.next_obs)
        shorter = torch.cat([torch.zeros_like(next_values[..., :1]), next_values[..., :-1]], -1)
        target = batch.reward[..., None] + batch.discount[..., None] * shorter
        return batch.mean(td_error(self.critic.all_horizons(batch.obs), target).square().mean(-1) / 2)
