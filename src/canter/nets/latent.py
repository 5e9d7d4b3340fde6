"""The networks of MR.Q: a model of latent states, and an actor and critics that read its features."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from canter.core.random import Random, gumbel
from canter.core.records import Obs
from canter.core.spaces import Spaces
from canter.maths.distributions import Distribution
from canter.maths.masks import mask_scores
from canter.maths.two_hot import symexp
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble, EnsembleLinear
from canter.nets.heads import DistributionBuilder
from canter.nets.layers import ACTIVATIONS, Activation, Linear
from canter.nets.pointers import ChoosingNetwork, key_of, point

_REWARD_BINS, _REWARD_REACH = 65, 10
_GUMBEL_TEMPERATURE = 10


def normed(widths: Sequence[int], activation: Activation, linear: Linear = nn.Linear) -> list[nn.Module]:
    """A linear layer, a normalisation without weights and an activation between each two neighbouring widths."""
    norm: Callable[[int], nn.Module] = functools.partial(nn.LayerNorm, elementwise_affine=False)
    blocks = ((linear(x, y), norm(y), ACTIVATIONS[activation]()) for x, y in itertools.pairwise(widths))
    return [layer for block in blocks for layer in block]


def init_xavier(*modules: nn.Module) -> None:
    """Uniform weights with a gain of the root of 2, and zero biases."""
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d | EnsembleLinear):
            for weight in layer.weight.detach() if isinstance(layer, EnsembleLinear) else [layer.weight]:
                nn.init.xavier_uniform_(weight, math.sqrt(2))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class StateActionModel(ChoosingNetwork):
    """Called, it gives an observation's latent state [..., Z], and with `points_to` its entities' keys."""

    bins: Tensor  # The rewards that the logits stand for.

    def __init__(self, body: Body, spaces: Spaces, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__(body)
        width = hidden[-1]
        sees_images = any(leaf.kind == "image" for leaf in spaces.leaves)  # Convolutions then replace `hidden`.
        self.encoder = nn.Sequential(*normed([body.features, *(() if sees_images else hidden), width], activation))
        self.embed = nn.Sequential(nn.Linear(spaces.policy_outputs, (width + 1) // 2), ACTIVATIONS[activation]())
        self.joint = nn.Sequential(*normed([width + (width + 1) // 2, *hidden], activation), nn.Linear(width, width))
        self.predictor = nn.Linear(width, width + _REWARD_BINS + 1)
        bins = symexp(torch.linspace(-_REWARD_REACH, _REWARD_REACH, _REWARD_BINS))
        self.register_buffer("bins", bins, persistent=False)
        init_xavier(self.encoder, self.embed, self.joint, self.predictor, *[body] * (not body.has_custom_encoder))

    def forward(self, obs: Obs) -> tuple[Tensor, Tensor | None]:
        features, keys = self.encode(obs)
        return self.encoder(features), keys

    def features(self, state: Tensor, keys: Tensor | None, action: Tensor) -> Tensor:
        """Of a latent state and an action whose choices are one-hot. -> [..., Z]."""
        features: Tensor = self.joint(torch.cat([state, self.embed(key_of(action, keys))], -1))
        return features

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next latent state [..., Z], the reward's logits [..., N] and the termination [...], by one linear map."""
        state, logits, ending = self.predictor(features).split_with_sizes([features.shape[-1], _REWARD_BINS, 1], -1)
        return state, logits, ending[..., 0]


def latent_critics(hidden: Sequence[int], activation: Activation) -> Ensemble:
    """Two of them. [..., Z] -> [2, ..., 1]."""
    linear, width = functools.partial(EnsembleLinear, 2), hidden[-1]
    critics = Ensemble(2, *normed([width, *hidden, width], activation, linear), linear(width, 1))
    init_xavier(critics)
    return critics


class RelaxedActor(nn.Module):
    """A deterministic actor for any bounded actions, whose choices are softened so that a gradient can pass them.

    Called, it gives its raw outputs: each choice's logits, and then the numbers before their tanh.
    """

    def __init__(self, spaces: Spaces, hidden: Sequence[int], head: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*normed([hidden[-1], *hidden], "relu"), head)
        self.distributions, self.choices, self.numbers = DistributionBuilder(spaces), spaces.choices, spaces.numbers
        init_xavier(self.layers)

    def forward(self, state: Tensor, keys: Tensor | None) -> Tensor:
        return point(self.layers(state), keys)

    def relaxed(self, outputs: Tensor, mask: Tensor | None, random: Random) -> Tensor:
        """The action as a critic's input, with a Gumbel-softmax for each choice. [..., A] -> [..., A]."""
        if not self.choices:
            return outputs.tanh()
        logits, numbers = self._split(outputs)
        noise = gumbel(random.uniform(logits.shape))
        scores = (mask_scores(logits + noise, mask) / _GUMBEL_TEMPERATURE).split_with_sizes(self.choices, -1)
        return torch.cat([*(each.softmax(-1) for each in scores), *[numbers.tanh()] * bool(self.numbers)], -1)

    def noisy(self, outputs: Tensor, noise: Tensor, mask: Tensor | None, random: Random) -> Tensor:
        """The legal action nearest to the relaxed one plus noise. Choices get half of it, having half the range."""
        (choices, numbers), shifts = self._split(self.relaxed(outputs, mask, random)), self._split(noise)
        return self._read(choices + shifts[0] / 2, (numbers + shifts[1]).clamp(-1, 1), mask).mode()

    def policy(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        """Its mode is the greedy action."""
        logits, numbers = self._split(outputs)
        return self._read(logits, numbers.tanh(), mask)

    def _split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        return vector[..., : sum(self.choices)], vector[..., sum(self.choices) :]

    def _read(self, scores: Tensor, numbers: Tensor, mask: Tensor | None) -> Distribution:
        if not self.numbers:
            return self.distributions.build(scores, None, mask)
        joined = torch.cat([scores, numbers], -1) if self.choices else numbers
        return self.distributions.build(joined, torch.zeros_like(numbers), mask)
