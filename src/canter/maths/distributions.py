"""Distributions over actions, and exploration noise that is correlated in time.

They take their randomness as an argument. A distribution gives one log-probability per action.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from canter.core.random import Random, gumbel
from canter.core.spaces import Spaces
from canter.maths.losses import approximate_kl, select
from canter.maths.masks import ILLEGAL

PINK_WALKS = 5  # The slowest forgets in 180 steps, which gives the power law for periods up to about a thousand.
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """What the actor of `a2c`, `ppo` or `trpo` gives: any object with these methods. Bounds count as -1 and 1."""

    def sample(self, random: Random) -> Tensor:
        """An action for each observation, drawn only from `random`. It needs no gradient."""
        ...

    def mode(self) -> Tensor:
        """The greedy action, which evaluation and exports take."""
        ...

    def log_prob(self, action: Tensor) -> Tensor:
        """Summed over the action's elements, and finite for all that `sample` gives. -> [...]."""
        ...

    def entropy(self) -> Tensor:
        """Summed over the action's elements. -> [...]."""
        ...

    def describe(self) -> dict[str, Tensor]:
        """What `policy.inspect` shows. It may be empty."""
        ...


class Reparameterized(Protocol):
    """What the actor of `sac` or of a relative gives: any object with these methods."""

    def sample(self, random: Random) -> tuple[Tensor, Tensor]:
        """An action in [-1, 1], [..., D], and its log-probability, [...]. Gradients must pass through both."""
        ...

    def mode(self) -> Tensor:
        """The greedy action."""
        ...

    def describe(self) -> dict[str, Tensor]:
        """What `policy.inspect` shows. It may be empty."""
        ...


class Categorical:
    """One choice. Logits [..., A]; actions [...]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(-1)

    def sample(self, random: Random) -> Tensor:
        return (self.log_probs + gumbel(random.uniform(self.log_probs.shape))).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return select(self.log_probs, action)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def describe(self) -> dict[str, Tensor]:
        return {"probabilities": self.log_probs.exp()}


class MultiCategorical(Categorical):
    """K independent choices. Logits [..., K, A]; actions [..., K]."""

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        return super().entropy().sum(-1)


class Gaussian:
    """D independent normal numbers. Mean and actions [..., D]; the deviation may lack the leading axes."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    def sample(self, random: Random) -> Tensor:
        return self.mean + self.log_std.exp() * random.normal(self.mean.shape)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self.mean) * (-self.log_std).exp()
        return (-noise.square() / 2 - self.log_std - _LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _LOG_SQRT_2PI).sum(-1)

    def describe(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "std": self.log_std.exp()}


class ClippedGaussian(Gaussian):
    """A Gaussian whose samples the environment gets clipped to `low` and `high`, [D], which may be infinite."""

    def __init__(self, mean: Tensor, log_std: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(mean, log_std)
        self.low, self.high = low, high

    def mode(self) -> Tensor:
        """The greedy action is the mean of the clipped samples, since those are what training has made good.

        The Gaussian's own mean leans towards the nearer bound, to make up for the samples that are cut off there.
        """
        std = self.log_std.exp().clamp(min=1e-12)
        return (
            self.mean.clamp(self.low, self.high)
            + _spill(self.mean - self.low, std)
            - _spill(self.mean - self.high, std)
        )


def _spill(distance: Tensor, std: Tensor) -> Tensor:
    """How far a sample lands on the other side of a bound at this distance from the mean, on average."""
    z = (distance.abs() / std).clamp(max=6)
    spill = (-z.square() / 2 - _LOG_SQRT_2PI).exp() - z * (1 - torch.erf(z / math.sqrt(2))) / 2
    return std * spill * (z < 6)


class Hybrid:
    """K choices, then D numbers, in one float action [..., K + D]. The choices are small integers, so exact."""

    def __init__(self, choices: MultiCategorical, numbers: Gaussian) -> None:
        self.choices, self.numbers = choices, numbers

    def sample(self, random: Random) -> Tensor:
        return torch.cat([self.choices.sample(random).float(), self.numbers.sample(random)], -1)

    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode().float(), self.numbers.mode()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        count = self.choices.log_probs.shape[-2]
        return self.choices.log_prob(action[..., :count].long()) + self.numbers.log_prob(action[..., count:])

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def describe(self) -> dict[str, Tensor]:
        return self.choices.describe() | self.numbers.describe()


def kl_divergence(old: Distribution, new: Distribution, action: Tensor) -> Tensor:
    """KL(old || new): exact for Canter's distributions, and for any other estimated at `action`, drawn from `old`."""
    if type(old) is Hybrid and type(new) is Hybrid:
        count = old.choices.log_probs.shape[-2]
        of_choices = kl_divergence(old.choices, new.choices, action[..., :count].long())
        return of_choices + kl_divergence(old.numbers, new.numbers, action[..., count:])
    if isinstance(old, Categorical) and isinstance(new, Categorical):
        each = (old.log_probs.exp() * (old.log_probs - new.log_probs)).sum(-1)
        return each.sum(-1) if isinstance(old, MultiCategorical) else each
    if isinstance(old, Gaussian) and isinstance(new, Gaussian):  # A subclass that squashes its samples has the same.
        widening, shift = new.log_std - old.log_std, (new.mean - old.mean) * (-new.log_std).exp()
        return (widening + ((-2 * widening).expm1() + shift.square()) / 2).sum(-1)
    return approximate_kl(new.log_prob(action) - old.log_prob(action))


def overshoot(policy: Distribution) -> Tensor | None:
    """The squared distance by which Gaussian means lie more than a deviation outside [-1, 1]. -> [...].

    Nearly all samples are clipped there, so the reward cannot call them back. None for a policy without such means.
    """
    numbers = policy.numbers if isinstance(policy, Hybrid) else policy
    if type(numbers) not in (Gaussian, ClippedGaussian):  # A subclass may squash its samples.
        return None
    assert isinstance(numbers, Gaussian)
    return (numbers.mean.abs() - 1 - numbers.log_std.detach().exp()).relu().square().sum(-1)


class SquashedGaussian:
    """The tanh of a Gaussian (Haarnoja et al. 2018, appendix C). Actions [..., D], in [-1, 1]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self, random: Random) -> tuple[Tensor, Tensor]:
        """A reparameterised action and its log-probability, which a saturated tanh could not give back later."""
        return self.at(random.normal(self.mean.shape))

    def at(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The sample that this standard normal noise gives."""
        unsquashed = self.mean + self.log_std.exp() * noise
        log_density = -noise.square() / 2 - self.log_std - _LOG_SQRT_2PI
        log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
        return unsquashed.tanh(), (log_density - log_slope).sum(-1)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def describe(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "std": self.log_std.exp()}


@dataclass(frozen=True)
class EveryChoice:
    """In the place of a sampled action: all combinations of choices at once. Critics give their expected value."""

    chances: Tensor  # Of each combination, [..., A].
    numbers: Tensor | None  # A sample of the action's numbers, if it has any, [..., D].
    legal: Tensor  # How many of the combinations are legal, [...].


class SoftChoices:
    """SAC's policy where an action has choices, and perhaps numbers after them (Christodoulou 2019)."""

    def __init__(self, choices: Categorical, sizes: tuple[int, ...], numbers: SquashedGaussian | None) -> None:
        self.choices, self.sizes, self.numbers = choices, sizes, numbers

    def sample(self, random: Random) -> tuple[EveryChoice, Tensor]:
        """For a loss. No gradient passes through a drawn choice, so this gives all, and their mean log-probability."""
        log_probs = self.choices.log_probs
        if isinstance(self.choices, MultiCategorical):
            log_probs, *others = (row[..., :size] for row, size in zip(log_probs.unbind(-2), self.sizes, strict=True))
            for other in others:
                log_probs = (log_probs[..., :, None] + other[..., None, :]).flatten(-2)
        numbers, log_prob = (None, 0.0) if self.numbers is None else self.numbers.sample(random)
        legal = (log_probs > ILLEGAL / 2).to(log_probs.dtype).sum(-1)
        return EveryChoice(log_probs.exp(), numbers, legal), log_prob - self.choices.entropy()

    def draw(self, random: Random) -> Tensor:
        """An action to take."""
        choices = self.choices.sample(random)
        return choices if self.numbers is None else torch.cat([choices.float(), self.numbers.sample(random)[0]], -1)

    def mode(self) -> Tensor:
        choices = self.choices.mode()
        return choices if self.numbers is None else torch.cat([choices.float(), self.numbers.mode()], -1)

    def describe(self) -> dict[str, Tensor]:
        return self.choices.describe() | ({} if self.numbers is None else self.numbers.describe())


def uniform_log_prob(spaces: Spaces, mask: Tensor | None) -> Tensor | float:
    """The log-probability of any action drawn uniformly from the legal choices and from [-1, 1]. -> [...]."""
    log_density = -spaces.numbers * math.log(2)
    if mask is None:
        return log_density - sum(map(math.log, spaces.choices))
    return log_density - sum(legal.float().sum(-1).log() for legal in mask.split_with_sizes(spaces.choices, -1))


def ornstein_uhlenbeck(previous: Tensor, shock: Tensor, theta: float = 0.15, dt: float = 0.01) -> Tensor:
    """One step of a random walk that is pulled toward zero. `shock` is Gaussian noise, already times its sigma."""
    return previous - theta * dt * previous + shock * dt**0.5  # type: ignore[no-any-return]


def pink_noise(walks: Tensor, shocks: Tensor) -> tuple[Tensor, Tensor]:
    """One step of standard normal noise whose power falls as 1 / f (Eberhard et al. 2023), and the next `walks`.

    It is a sum of equal walks, each of which forgets four times more slowly than the last. So it needs no episode's
    length beforehand. Walks of zero start afresh. [..., PINK_WALKS] twice -> [...], [..., PINK_WALKS].
    """
    steps = 4 ** (torch.arange(PINK_WALKS, device=walks.device).to(walks.dtype) - 0.25)
    kept = torch.where(walks == 0, 0, (-1 / steps).exp())
    walks = kept * walks + (1 - kept.square()).sqrt() * shocks
    return walks.sum(-1) / math.sqrt(PINK_WALKS), walks


def zeta_steps(draws: Tensor, longest: int) -> Tensor:
    """Durations from 1 to `longest`, each as likely as one over its square. Uniform draws [...] -> [...]."""
    chances = torch.arange(1, longest + 1, device=draws.device).to(draws.dtype) ** -2
    return 1 + (draws[..., None] >= (chances.cumsum(0) / chances.sum())[:-1]).sum(-1).to(draws.dtype)
