"""The generalised off-policy actor-critic (Zhang, Boehmer and Whiteson 2019).

Weighting values by the behaviour's states can favour a policy that is worse once deployed. Here they are weighted
by a distribution between the behaviour's and the policy's own, whose ratio to the behaviour's is learned. That ratio
depends on the policy too, which adds a second term to the gradient.
"""

from typing import Annotated

import torch
from torch import Tensor, nn

from canter.agents.overrides import Scalar
from canter.agents.research.emphatic_ac import EmphaticAC
from canter.agents.research.off_pac import Traces, at_most, forward_td_loss
from canter.core.records import Batch, Obs
from canter.core.settings import NonNegative, Positive, Share, Within
from canter.core.spaces import Spaces
from canter.maths.losses import per_sample_gradients

_RUNNING_MEAN_RATE = 0.05  # The share of each batch in a running mean.


class GeoffPAC(EmphaticAC):
    """Emphatic-AC on the states that the policy itself would meet, for discrete and bounded actions."""

    counts_time = True

    class Settings(EmphaticAC.Settings):
        emphasis_lambda: float = 0.7
        gamma_hat: Annotated[float, Within(0, 0.999)] = 0.2  # From the behaviour's states at 0 to the policy's near 1.
        shift_lambda: Share = 0.6  # How far back the ratio's own gradient is traced.
        ratio_clip: Positive | None = 2.0  # The largest ratio of states in the actor's step.
        normalization_weight: NonNegative = 1e-3  # The weight of the loss that holds the state ratio's mean at 1.
        center_values: bool = True  # The ratio's gradient is weighted by values less their running mean.

        def numbers_in_loss(self) -> int:
            """Each stream's gradient passes back through the steps of all streams."""
            return self.num_envs**2 * max(self.hidden, default=0) // self.batch_size

    restart: Tensor
    mean_value: Tensor

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        # A reset ignores how the episode ended, so each first state inherits the mean of what the last ones hand on.
        self.register_buffer("restart", torch.ones(()))
        self.register_buffer("mean_value", torch.zeros(()))

    def make_critics(self) -> dict[str, nn.Module]:
        return super().make_critics() | {"ratio": self.make_positive_critic()}

    def initial_traces(self, streams: int) -> Traces:
        weights = nn.utils.parameters_to_vector(self.actor_optimizer.weights)
        shifts = {name: weights.new_zeros(len(weights), streams) for name in ("last_shift", "shift")}
        return super().initial_traces(streams) | shifts

    def interest(self, obs: Obs) -> Tensor:
        return at_most(self.critics["ratio"](obs), self.settings.ratio_clip)

    def critic_loss(self, batch: Batch, value: Tensor) -> Scalar:
        """Also fits the ratio of states."""
        rho = batch.extras["rho"]
        settings, ratio, count = self.settings, self.critics["ratio"](batch.obs), batch.weight.numel()
        inherited = at_most(rho, settings.trace_rho_clip) * self.critics_target.network["ratio"](batch.obs)
        next_target = 1 + settings.gamma_hat * (inherited - 1)
        ended = (batch.terminated | batch.truncated).to(next_target.dtype)
        restart_error = batch.mean(ended * (next_target - self.restart)) / batch.mean(ended).clamp(min=1 / count)
        self.restart += _RUNNING_MEAN_RATE * restart_error
        # This holds the ratio's mean at 1. Each sample is left out of its own estimate of that mean, to avoid bias.
        others = (count * batch.mean(ratio - 1) - batch.weight * (ratio - 1)) / max(count - 1, 1)
        mean_loss = settings.normalization_weight * batch.mean(others.detach() * ratio)
        value_loss = super().critic_loss(batch, value)
        return value_loss + forward_td_loss(batch, self.critics["ratio"], next_target, self.restart) + mean_loss

    def centered_value(self, batch: Batch) -> Tensor:
        """The value less its running mean, which this also moves.

        The ratio's mean is always 1, so a constant in the values adds nothing to the true gradient. But clipped
        ratios and actions beyond the bounds bias its estimate, in proportion to that constant.
        """
        value = self.value(batch.obs) - self.mean_value
        if self.settings.center_values:
            self.mean_value += _RUNNING_MEAN_RATE * batch.mean(value)
        return value

    def with_traced_gradient(self, loss: Tensor, batch: Batch, log_prob: Tensor, traces: Traces) -> Tensor:
        """The traces hold how earlier actions shift the weight of this state: a gradient for each stream, [P, N]."""
        settings, weights = self.settings, self.actor_optimizer.weights
        gradients = per_sample_gradients(log_prob, weights).T
        with torch.no_grad():
            shift = torch.lerp(traces["last_shift"], traces["shift"], settings.shift_lambda)
            ascent = (batch.weight * settings.gamma_hat * self.centered_value(batch) * shift).mean(-1)
            rho = at_most(self.rho(batch, log_prob), settings.trace_rho_clip)
            traces["last_shift"] = self.interest(batch.obs) * rho * gradients
            # The ratio describes the endless chain of episodes, so no reset cuts this trace.
            traces["shift"] = traces["last_shift"] + settings.gamma_hat * rho * traces["shift"]
        # The last term is zero, and its gradient is `ascent`.
        flat = nn.utils.parameters_to_vector(weights)
        return loss - (ascent * (flat - flat.detach())).sum()
