"""Makes an optimiser of `torch.optim` one of Canter's, whose whole state is tensors."""

import copy
from collections import defaultdict
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from canter.core.errors import SettingError
from canter.nets.optimizers import Optimizer
from canter.state.copying import independent_copy


class TorchOptimizer(Optimizer):
    """Any `torch.optim` optimiser, with its state held in buffers from the start. A scheduler takes either."""

    def __init__(self, inner: torch.optim.Optimizer, max_grad_norm: float | None = None) -> None:
        super().__init__((weight for group in inner.param_groups for weight in group["params"]), max_grad_norm)
        self.inner = inner
        self.entries: list[tuple[int, str, bool]] = []  # Which weight, which key, and whether it is a tensor.
        self._hold_state(first=0)

    param_groups = property(attrgetter("inner.param_groups"))
    defaults = property(attrgetter("inner.defaults"))
    state = property(attrgetter("inner.state"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)
        first = len(self.weights)
        for weight in self.param_groups[-1]["params"]:
            (self.weights if weight.requires_grad else self.left_out).append(weight)
        self._hold_state(first)
        self.gradient_sums = None

    def _forget(self, places: list[int]) -> None:
        for place in places:
            forget_state(self.inner, self.weights[place])
        self._take_state(self._starting_state())

    def _hold_state(self, first: int) -> None:
        """Makes buffers for the weights from the `first` on."""
        for index, state in enumerate(states := self._starting_state()):
            for key, value in state.items() if index >= first else ():
                self.entries.append((index, key, isinstance(value, Tensor)))
                self.register_buffer(f"state{index}_{key}", torch.as_tensor(value))
        with torch.no_grad():
            self._take_state(states)

    def _lend_state(self) -> None:
        """Points the inner optimiser's state at this module's buffers."""
        for (index, key, is_tensor), buffer in zip(self.entries, self.buffers(), strict=True):
            self.inner.state[self.weights[index]][key] = buffer if is_tensor else buffer.item()

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._lend_state()  # A change of device replaces buffers.
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._lend_state()

    def _is_lent(self) -> bool:
        """Not if the user has cleared or replaced some of the state, as resets do."""
        return all(
            key in (state := self.inner.state.get(self.weights[index], ())) and (state[key] is buffer or not is_tensor)
            for (index, key, is_tensor), buffer in zip(self.entries, self.buffers(), strict=True)
        )

    def _take_state(self, states: list[dict[str, Any]]) -> None:
        for (index, key, _), buffer in zip(self.entries, self.buffers(), strict=True):
            if (value := states[index][key]) is not buffer:
                buffer.copy_(torch.as_tensor(value))
        self._lend_state()

    def move(self, gradient: Tensor) -> None:
        if len({weight for group in self.param_groups for weight in group["params"]}) > len(
            self.weights + self.left_out
        ):
            raise SettingError(
                "Weights were added to an optimiser after the agent took it, and would get no gradient. "
                "Call add_param_group on the agent's attribute, or make a new optimiser and assign that."
            )
        if not self._is_lent():
            self._take_state(self._starting_state())
        self._lend_state()  # Loading changes the buffers, which plain numbers do not follow.
        for weight, part in self.per_weight(gradient):
            weight.grad = part
        _step(self.inner)
        self.zero_grad()
        self._take_state([self.inner.state[weight] for weight in self.weights])

    def _starting_state(self) -> list[dict[str, Any]]:
        """Optimisers make their state in their first step, so watch a copy take one. What exists is kept."""
        twin, weights = independent_copy((self.inner, self.weights))
        twin.state = defaultdict(_FirstValues, {weight: _FirstValues(state) for weight, state in twin.state.items()})
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        _step(twin)
        return [twin.state[weight].first for weight in weights]


def forget_state(optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
    """The others make a weight's state again in their next step, but an older Adagrad only when it is built."""
    optimizer.state.pop(weight, None)
    if isinstance(optimizer, torch.optim.Adagrad):
        first = optimizer.defaults["initial_accumulator_value"]
        optimizer.state[weight] = {"step": torch.zeros(()), "sum": torch.full_like(weight, first)}


def _step(optimizer: torch.optim.Optimizer) -> None:
    """On a GPU it reads its count of steps unless `capturable`. A CPU refuses that flag, so it must not be stored."""
    on_gpu = not all(weight.is_cpu for group in optimizer.param_groups for weight in group["params"])
    unfit = [group for group in optimizer.param_groups if group.get("capturable", on_gpu) != on_gpu]
    scaled = [(group, group["lr"]) for group in optimizer.param_groups if "lr_scale" in group]
    try:
        for group in unfit:
            group["capturable"] = on_gpu
        for group, lr in scaled:
            group["lr"] = lr * group["lr_scale"]
        optimizer.step()
    finally:
        for group in unfit:
            group["capturable"] = not on_gpu
        for group, lr in scaled:
            group["lr"] = lr


class _FirstValues(dict[str, Any]):
    """Remembers the first number or tensor that each key was given."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.first: dict[str, Any] = {}
        for key, value in (state or {}).items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first and isinstance(value, Tensor | int | float):
            self.first[key] = copy.deepcopy(value)
        super().__setitem__(key, value)
