"""The actor-critic with emphatic weightings (Imani, Graves and White 2018).

The true gradient of the behaviour-weighted value also counts each state for those that lead to it. A trace along
each stream estimates by how much.
"""

from torch import Tensor

from canter.agents.research.off_pac import OffPAC, Traces, at_most
from canter.core.records import Batch, Obs
from canter.core.settings import Positive, Share


class EmphaticAC(OffPAC):
    """Off-PAC with each state weighted by its follow-on trace, for discrete and bounded actions."""

    class Settings(OffPAC.Settings):
        emphasis_lambda: Share = 1.0  # From Off-PAC's weights at 0 to the whole trace at 1.
        trace_rho_clip: Positive | None = 2.0  # The largest importance ratio within traces.

    def initial_traces(self, streams: int) -> Traces:
        return {"followon": self.actor_optimizer.weights[0].new_zeros(streams)}

    def interest(self, obs: Obs) -> Tensor | float:
        """How much each state's own value counts in the objective."""
        return 1.0

    def emphasis(self, batch: Batch, rho: Tensor, traces: Traces) -> Tensor:
        interest, inherited = self.interest(batch.obs), traces["followon"]
        decay = batch.discount * ~batch.truncated * at_most(rho, self.settings.trace_rho_clip)
        traces["followon"] = decay * (interest + inherited)
        return interest + self.settings.emphasis_lambda * inherited
