"""Optimisers whose whole state is tensors, so that they compile, checkpoint and clone with their agent."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from canter.core.errors import SettingError, suggestion
from canter.core.ranks import mean_over_ranks
from canter.maths.losses import gradients

OptimizerName = Literal["adam", "radam", "rmsprop", "centered-rmsprop", "sgd"]
# The moments of a dead unit's weights would decay into subnormal numbers, on which processors are slow.
_FLOOR = 1e-28
Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]  # Weights, or groups of them as `torch.optim` takes.


class Optimizer(nn.Module, torch.optim.Optimizer):  # type: ignore[misc]
    """What `make_optimizer` gives, and what one of `torch.optim` becomes on an agent. It applies `max_grad_norm`.

    A subclass says how one flat gradient moves the weights. It is one of PyTorch's only so far as a scheduler needs.
    """

    _opt_called = True  # A scheduler would warn that it steps first, since compiled steps leave no mark.
    # While they are logged: the sum of each weight's squared gradients, and then the number of steps.
    gradient_sums: Tensor | None = None
    weights: list[Tensor]  # Those that it trains.

    def __init__(self, parameters: Iterable[Tensor], max_grad_norm: float | None = None) -> None:
        super().__init__()
        # A plain list: the weights belong to their networks.
        given = list(dict.fromkeys(parameters))
        self.weights = [weight for weight in given if weight.requires_grad]
        self.left_out = [weight for weight in given if not weight.requires_grad]
        self.max_grad_norm = max_grad_norm

    def step(self, loss: Tensor | None = None, when: Tensor | None = None) -> None:  # type: ignore[override]
        """Descends the loss in this optimiser's weights and no others. Where `when` is false, nothing changes.

        Without a loss, it uses up the gradients that `backward()` left.
        """
        if loss is not None:
            self.apply(gradients(loss, self.weights), when)
            return
        self.apply([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights], when)
        self.zero_grad()

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # Or a scheduler ties it to this very instance.

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor], when: Tensor | None = None) -> None:  # type: ignore[override]
        """Takes a step along gradients that the caller computed, one for each weight."""
        if callable(grads):  # nn.Module has a method of this name, and calls it on its children.
            super().apply(grads)
            return
        if any(weight.requires_grad for weight in self.left_out):
            raise SettingError(
                "A weight was frozen when its optimiser was made, so unfreezing it would not train it. Make the "
                "optimiser again with self.make_optimizer, or make the first one before you freeze the weight."
            )
        gradient = mean_over_ranks(torch.cat([grad.flatten() for grad in grads]))
        self.log_gradient(gradient)
        if when is None:
            self.move(self.clipped(gradient))
            return
        before = {tensor: tensor.clone() for tensor in (*self.weights, *self.buffers())}
        self.move(self.clipped(gradient))
        for tensor, old in before.items():
            tensor.copy_(torch.where(when, tensor, old))

    @torch.no_grad()
    def reset(self, weights: nn.Module | Tensor | Iterable[Tensor] | None = None) -> None:
        """Forgets its moments and its count of steps: all, or those of these weights. The weights stay as they are.

        Its next steps are those of a new optimiser. It is done in place, so compiled code goes on.
        """
        if isinstance(weights, nn.Module | Tensor):  # Iterated, these would give layers or rows.
            weights = [weights] if isinstance(weights, Tensor) else weights.parameters()
        chosen = set(self.weights if weights is None else weights)
        if wrong := [each for each in chosen if not isinstance(each, Tensor)]:
            raise SettingError(f"An optimiser's reset was given {wrong[0]!r:.60}. Give weights, or a single network.")
        if places := [place for place, weight in enumerate(self.weights) if weight in chosen]:
            self._forget(places)

    def _forget(self, places: list[int]) -> None:
        """One that keeps no moments has nothing to forget."""

    def log_gradient(self, gradient: Tensor) -> None:
        if self.gradient_sums is not None:
            squares = [part.square().sum() for part in self._split(gradient)]
            self.gradient_sums += torch.stack([*squares, gradient.new_ones(())])

    def clipped(self, gradient: Tensor) -> Tensor:
        if self.max_grad_norm is None:
            return gradient
        return gradient * (self.max_grad_norm / (self.measure(gradient) + 1e-6)).clamp(max=1)

    def measure(self, gradient: Tensor) -> Tensor:
        return gradient.square().sum().sqrt()

    def move(self, gradient: Tensor) -> None:
        raise NotImplementedError

    def per_weight(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each weight with its part of a flat vector, but for those that are frozen for now."""
        pairs = zip(self.weights, self._split(flat), strict=True)
        return [(weight, part.view(weight.shape)) for weight, part in pairs if weight.requires_grad]

    def _split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split_with_sizes([weight.numel() for weight in self.weights])


def step_together(loss: Tensor, *optimizers: Optimizer) -> None:
    """One backward pass, and a step of each optimiser."""
    weights = [weight for optimizer in optimizers for weight in optimizer.weights]
    grads = iter(gradients(loss, weights))
    for optimizer in optimizers:
        if optimizer.weights:
            optimizer.apply([next(grads) for _ in optimizer.weights])


class ParamGroup(dict[str, Any]):
    """An optimiser's one parameter group. It shows the optimiser's own rate until it is given another."""

    def __init__(self, optimizer: "SGD") -> None:
        super().__init__(params=optimizer.weights)
        self.optimizer = optimizer

    def __missing__(self, key: str) -> float:
        if key != "lr":
            raise KeyError(key)
        return float(self.optimizer.lr)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in ("betas", "momentum", "eps", "weight_decay"):
            raise SettingError(f"This optimiser's group has no {key}. Return one of torch.optim from make_optimizer.")
        super().__setitem__(key, value)


class _Rule(NamedTuple):
    """What a group says of its weights."""

    lr: Tensor | float | None = None
    lr_scale: float = 1.0
    weight_decay: Tensor | float | None = None


def _read_groups(groups: Iterable[Any]) -> dict[Tensor, _Rule]:
    rules: dict[Tensor, _Rule] = {}
    for group in groups:
        if not isinstance(group, Mapping) or "params" not in group:
            raise SettingError(
                f'An optimiser takes weights, or groups such as {{"params": weights, "lr_scale": 0.1}}, and not '
                f"{group!r:.60}. Of self.with_names(parameters), give it the values."
            )
        given = dict(group)
        weights = given.pop("params")
        for key, value in given.items():
            if key not in _Rule._fields:
                raise SettingError(
                    f"A group of this optimiser has no {key!r}.{suggestion(key, _Rule._fields)} It takes "
                    f"{', '.join(_Rule._fields)}. For others, return one of torch.optim from make_optimizer."
                )
            if not (isinstance(value, Tensor) or (isinstance(value, int | float) and 0 <= value < math.inf)):
                raise SettingError(f"A group's {key} is {value!r:.60}. Give a number from 0 up, or a setting's tensor.")
        for weight in [weights] if isinstance(weights, Tensor) else dict.fromkeys(weights):
            if not isinstance(weight, Tensor):
                raise SettingError(f'A group\'s "params" has {weight!r:.60}, which is no weight. Give it the tensors.')
            if weight in rules:
                raise SettingError(f"A weight of shape {tuple(weight.shape)} is in two groups. Put it in only one.")
            rules[weight] = _Rule(**given)
    return rules


class SGD(Optimizer):
    """Plain gradient descent. The others differ from it only in `direction`."""

    lr: Tensor | float
    grad_norm: Tensor  # Of the latest gradient that was measured.
    group: ParamGroup | None = None  # Made when it is asked for.
    rules: Sequence[tuple[Any, ...]] = ()  # If it was given groups: a `_Rule` for each weight, as a plain tuple.
    defaults = property(lambda self: {"lr": self.lr})

    def __init__(
        self, parameters: Parameters, lr: Tensor | float, *, eps: float = 1e-8, max_grad_norm: float | None = None
    ) -> None:
        given: list[Any] = list(parameters)
        rules = {} if all(isinstance(each, Tensor) for each in given) else _read_groups(given)
        super().__init__(rules or (each for each in given if isinstance(each, Tensor)), max_grad_norm)
        if rules:
            self.rules = [tuple(rules[weight]) for weight in self.weights]
        vars(self)["lr"] = lr  # Not registered: a schedule's value belongs to the agent.
        self.eps = eps
        self.register_buffer("grad_norm", torch.zeros(()))
        self.make_state(sum(weight.numel() for weight in self.weights))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """A rate that is set here, as by a scheduler, takes the place of `lr`."""
        self.group = self.group or ParamGroup(self)
        return [self.group]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise SettingError("No group can be added to this optimiser. Return one of torch.optim from make_optimizer.")

    def make_state(self, size: int) -> None:
        pass

    def _forget(self, places: list[int]) -> None:
        for moment in (self.get_buffer(name) for name in ("mean", "square") if hasattr(self, name)):
            parts = self._split(moment)
            for place in places:
                parts[place].zero_()

    def direction(self, gradient: Tensor) -> Tensor:
        if self.max_grad_norm is None:
            self.measure(gradient)
        return gradient

    def measure(self, gradient: Tensor) -> Tensor:
        self.grad_norm.copy_(norm := super().measure(gradient))
        return norm

    def recent_grad_norm(self) -> float:
        """Before clipping. Without clipping, the running squares give it, and spare every update a pass."""
        if self.max_grad_norm is not None or not hasattr(self, "square"):
            return float(self.grad_norm)
        if isinstance(self, Adam) and self.reset_at is not None:
            return math.sqrt((self.square * self.spread(1 / (1 - self.betas[1] ** self.age.clamp(min=1)))).sum())
        seen = 1 - self.betas[1] ** float(self.count) if isinstance(self, Adam) else 1.0
        return math.sqrt(float(self.get_buffer("square").sum()) / seen) if seen else 0.0

    def move(self, gradient: Tensor) -> None:
        lr = self.group.get("lr", self.lr) if self.group else self.lr
        if not self.rules:
            for weight, change in self.per_weight(lr * self.direction(gradient)):
                weight.sub_(change)
            return
        rules = (rule for weight, rule in zip(self.weights, self.rules, strict=True) if weight.requires_grad)
        for (weight, part), (own, scale, decay) in zip(self.per_weight(self.direction(gradient)), rules, strict=True):
            # The decay is apart from the moments, as in AdamW (Loshchilov and Hutter 2019).
            weight.sub_(scale * (lr if own is None else own) * (part if decay is None else part + decay * weight))


class RMSprop(SGD):
    """Tieleman and Hinton 2012."""

    square: Tensor
    decay = 0.99

    def make_state(self, size: int) -> None:
        self.register_buffer("square", torch.zeros(size))

    def direction(self, gradient: Tensor) -> Tensor:
        self.square.lerp_(gradient.square(), 1 - self.decay)
        return gradient / (self.square.sqrt() + self.eps)


class CenteredRMSprop(RMSprop):
    """Divides by the gradient's deviation instead of its size (Graves 2013), as the first DQN did."""

    mean: Tensor
    decay = 0.95

    def make_state(self, size: int) -> None:
        super().make_state(size)
        self.register_buffer("mean", torch.zeros(size))

    def direction(self, gradient: Tensor) -> Tensor:
        self.square.lerp_(gradient.square(), 1 - self.decay)
        self.mean.lerp_(gradient, 1 - self.decay)
        return gradient / ((self.square - self.mean.square()).clamp(min=0).sqrt() + self.eps)


class Adam(SGD):
    """Kingma and Ba 2015."""

    count: Tensor
    mean: Tensor
    square: Tensor
    betas = (0.9, 0.999)
    reset_at: Tensor | None = None  # Once only some weights have been reset: the count at each one's last reset.

    def make_state(self, size: int) -> None:
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("square", torch.zeros(size))

    def _forget(self, places: list[int]) -> None:
        super()._forget(places)
        if self.reset_at is None and len(places) == len(self.weights):
            self.count.zero_()
            return
        if self.reset_at is None:
            self.reset_at = self.count.new_zeros(len(self.weights))
        self.reset_at[places] = self.count

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        if self.reset_at is not None:
            self.reset_at = fn(self.reset_at)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def age(self) -> Tensor:
        """The steps that are in the moments: one number, or one for each weight."""
        return self.count if self.reset_at is None else self.count - self.reset_at

    def spread(self, values: Tensor) -> Tensor:
        """What follows from `age`, fit to meet a flat vector."""
        if not values.dim():
            return values
        return torch.cat([each.expand(weight.numel()) for each, weight in zip(values, self.weights, strict=True)])

    def moments(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The running mean and root mean square, corrected for having started at zero."""
        self.count.add_(1)
        self.mean.lerp_(gradient + _FLOOR, 1 - self.betas[0])
        self.square.lerp_(gradient.square() + _FLOOR, 1 - self.betas[1])
        corrections = ((1 / (1 - beta**self.age)).to(gradient.dtype) for beta in self.betas)
        mean_correction, square_correction = map(self.spread, corrections)
        return mean_correction * self.mean, (square_correction * self.square).sqrt()

    def direction(self, gradient: Tensor) -> Tensor:
        mean, size = self.moments(gradient)
        return mean / (size + self.eps)


class RAdam(Adam):
    """Rectified Adam (Liu et al. 2020): shortens its first steps, while it knows little of the gradient's size."""

    def direction(self, gradient: Tensor) -> Tensor:
        mean, size = self.moments(gradient)
        decayed, longest = self.betas[1] ** self.age, 2 / (1 - self.betas[1]) - 1
        length = longest - 2 * self.age * decayed / (1 - decayed)
        rectification = (
            ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)).clamp(min=0).sqrt()
        )
        is_rectified = self.spread(length > 5)
        return torch.where(is_rectified, self.spread(rectification.to(mean.dtype)) * mean / (size + self.eps), mean)


OPTIMIZERS: dict[OptimizerName, type[SGD]] = {
    "adam": Adam,
    "radam": RAdam,
    "rmsprop": RMSprop,
    "centered-rmsprop": CenteredRMSprop,
    "sgd": SGD,
}
