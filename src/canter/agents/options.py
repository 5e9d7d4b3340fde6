"""The bookkeeping of agents that follow one of several options for a while."""

import torch
from torch import Tensor, nn

from canter.core.random import Random
from canter.core.records import Batch, Decision, Metrics, Obs


class OptionTracker(nn.Module):
    """Keeps each stream in its option until that ends, and measures how options are used."""

    indices: Tensor
    start_rate: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.register_buffer("indices", torch.arange(count), persistent=False)
        self.register_buffer("start_rate", torch.ones(()))  # A running share of the steps at which an option starts.

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """The current option, one-hot and so all zeros at an episode's start; and the chance that it has lasted."""
        return {"option": (self.count,), "survival": ()}

    def choose(self, obs: Obs, ending: Tensor | float, fresh: Tensor, random: Random, greedy: bool) -> Decision:
        """Its `action` is the option: the one before, or `fresh` if that ends. `ending` is a chance for each [N, K].

        A greedy policy draws nothing: it leaves an option when the chance of still being in it falls below a half.
        """
        previous = obs.carry["option"]
        staying = (previous * (1 - ending)).sum(-1)
        survival = obs.carry["survival"] * staying
        stays = survival >= 0.5 if greedy else random.uniform(staying.shape) < staying
        option = torch.where(stays, previous.argmax(-1), fresh)
        carry = {"option": (option[..., None] == self.indices).float(), "survival": torch.where(stays, survival, 1.0)}
        return Decision(option, {"option": option, "starts": ~stays}, carry)

    def usage_metrics(self, batch: Batch) -> Metrics:
        """Each option's share of the steps, and their mean length."""
        self.start_rate.lerp_(batch.mean(batch.extras["starts"].float()), 0.05)
        use = {f"option_use/{k}": batch.mean((batch.extras["option"] == k).float()) for k in range(self.count)}
        return use | {"option_duration": 1 / self.start_rate.clamp(min=1e-6)}
