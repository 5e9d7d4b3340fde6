"""Random network distillation (Burda et al. 2019): a reward for observations unlike those seen so far.

The paper gives the bonus a value head of its own, whose returns go on past an episode's end. Here it joins the reward,
less its recent mean, so that an ending likewise costs no bonus. Its unit is its own running deviation, where the paper
takes that of its discounted sum. The default weight, 1 - gamma at the usual gamma, makes up for that.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from canter.core.marks import tensor_only
from canter.core.ranks import mean_over_ranks
from canter.core.records import Batch, Metrics, Obs
from canter.nets.body import Body
from canter.nets.inputs import LeafInput, Standardize
from canter.nets.layers import evaluating, orthogonal, overriding_attributes
from canter.nets.optimizers import Adam

_MOST_DEVIATIONS = 5.0
_RECENT_UPDATES = 20


class RunningMoments(nn.Module):
    """The mean and variance of each element, over all the batches so far, which count alike. At first 0 and 1."""

    batches: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def absorb(self, batch: Tensor) -> None:
        """[B, *shape]. It is tensor-only."""
        self.batches += 1
        # Exact for a constant, whose rounding would be magnified into an input that Adam takes whole steps on.
        share, mean = 1 / self.batches, mean_over_ranks(batch[0] + (batch - batch[0]).mean(0))
        variance = mean_over_ranks((batch - mean).square().mean(0))
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)


class Whiten(nn.Module):
    """Standardises these inputs, pixels and one-hot codes too. A random network hardly notices a rare one otherwise."""

    measures = False

    def __init__(self, shapes: dict[str, tuple[int, ...]], standardized: Sequence[str] = ()) -> None:
        """Those that are `standardized` already are only clipped: any drift of their statistics would look new."""
        super().__init__()
        self.standardized = standardized
        self.names, self.moments = list(shapes), nn.ModuleList(map(RunningMoments, shapes.values()))

    def forward(self, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        standard = {name: leaves[name] for name in self.standardized}
        for name, moments in zip(self.names, self.moments, strict=True):
            assert isinstance(moments, RunningMoments)
            if self.measures:
                moments.absorb(leaves[name])
            standard[name] = (leaves[name] - moments.mean) * (moments.variance + 1e-8).rsqrt()
        return leaves | {name: each.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) for name, each in standard.items()}


class RNDModule(nn.Module):
    """A predictor learns the outputs of a frozen random network, and errs most where it has had least practice."""

    recent_error: Tensor

    def __init__(self, make_body: Callable[[], Body], weight: float, lr: float) -> None:
        super().__init__()
        self.weight, self.moments = weight, RunningMoments()
        self.target, self.predictor = _network(make_body()).requires_grad_(False).eval(), _network(make_body())
        self.optimizer = Adam(self.predictor.parameters(), lr)
        self.register_buffer("recent_error", torch.zeros(()))

    def error(self, obs: Obs) -> Tensor:
        """[B]."""
        error: Tensor = (self.predictor(obs) - self.target(obs)).square().mean(-1)
        return error

    @tensor_only
    def reward_with_bonus(self, batch: Batch) -> Tensor:
        with evaluating(self):
            return batch.reward + self._bonus(self.error(batch.next_obs) - self.recent_error)

    @tensor_only
    def update(self, batch: Batch) -> Metrics:
        with overriding_attributes(self, Whiten, measures=True):
            error = self.error(batch.next_obs)
        self.optimizer.step(loss := batch.mean(error))
        self.moments.absorb(error.detach())
        self.recent_error.lerp_(loss.detach(), 1 / self.moments.batches.clamp(max=_RECENT_UPDATES))
        return {"curiosity/loss": loss, "curiosity/bonus": self._bonus(error.detach()).mean()}

    def _bonus(self, error: Tensor) -> Tensor:
        variance = self.moments.variance
        return self.weight * error * torch.where(variance > 1e-20, variance.rsqrt(), 1.0)


def _network(body: Body) -> nn.Sequential:
    if not body.has_custom_encoder:  # Which may rely on its inputs' form, as those of sets and texts do.
        inputs = [each for each in body.inputs.leaves if isinstance(each, LeafInput)]
        arrays = [each for each in inputs if not each.leaf.of_set and each.leaf.role != "text"]
        standardized = [each.leaf.name for each in arrays if isinstance(each.convert, Standardize)]
        shapes = {each.leaf.name: each.shape for each in arrays if each.leaf.name not in standardized}
        body.encoder = nn.Sequential(Whiten(shapes, standardized), body.encoder)
    return nn.Sequential(body.init_orthogonal(), orthogonal(nn.Linear(body.features, body.features)))
