"""COF-PAC (Zhang, Liu, Yao and Whiteson 2020): the emphasis is learned by a second critic, instead of traced.

The proof of convergence is for linear critics, as in `canter.linear`. This deep form has none.
"""

from torch import Tensor, nn

from canter.agents.overrides import Scalar
from canter.agents.research.off_pac import OffPAC, Traces, forward_td_loss
from canter.agents.settings import Rate
from canter.core.records import Batch
from canter.core.schedule import Schedule
from canter.core.settings import Positive


class COFPAC(OffPAC):
    """Off-PAC with each state weighted by a learned emphasis, for discrete and bounded actions."""

    counts_time = True

    class Settings(OffPAC.Settings):
        entropy_weight: Rate = Schedule(0.01)
        max_grad_norm: Positive | None = 0.5

    def make_critics(self) -> dict[str, nn.Module]:
        return super().make_critics() | {"emphasis": self.make_positive_critic()}

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Emphasis flows forward in time: a state has 1, and a discounted share of its predecessor's."""
        next_target = 1 + batch.discount * batch.extras["rho"] * self.critics_target.network["emphasis"](batch.obs)
        return super().critic_loss(batch, value) + forward_td_loss(batch, self.critics["emphasis"], next_target, 1.0)

    def emphasis(self, batch: Batch, rho: Tensor, traces: Traces) -> Tensor:
        emphasis: Tensor = self.critics["emphasis"](batch.obs)
        return emphasis
