"""Critics that value every combination of an action's choices in one pass, so that expectations over them are exact."""

import torch
from torch import Tensor, nn

from canter.core.records import Obs
from canter.core.spaces import Spaces
from canter.maths.distributions import EveryChoice
from canter.maths.losses import select
from canter.nets.body import Body
from canter.nets.ensembles import Ensemble
from canter.nets.pointers import ChoosingNetwork, point
from canter.nets.target import Target


class ChoiceCritics(ChoosingNetwork):
    """K heads on one body. Each reads the features and then any numbers, and gives `spaces.scores` outputs.

    Called with actions it gives their values [K, ...], and with `EveryChoice` their expected values.
    """

    def __init__(self, body: Body, head: Ensemble, spaces: Spaces) -> None:
        super().__init__(body)
        self.head, self.sizes, self.has_numbers = head, spaces.choices, bool(spaces.numbers)

    def forward(self, obs: Obs, action: Tensor | EveryChoice) -> Tensor:
        if isinstance(action, EveryChoice):
            return (action.chances * self.every_value(obs, action.numbers)).sum(-1)
        index = action
        if len(self.sizes) > 1 or self.has_numbers:
            index = action[..., 0].long()
            for k, size in enumerate(self.sizes[1:], 1):
                index = index * size + action[..., k].long()
        q = self.every_value(obs, action[..., len(self.sizes) :] if self.has_numbers else None)
        return select(q, index.expand(q.shape[:-1]))

    def every_value(self, obs: Obs, numbers: Tensor | None) -> Tensor:
        """Of each combination, legal or not. -> [K, ..., A]."""
        features, keys = self.encode(obs)
        outputs: Tensor = self.head(features if numbers is None else torch.cat([features, numbers], -1))
        return outputs if keys is None else point(outputs.movedim(0, -2), keys).movedim(-2, 0)


def lowest_value(critics: nn.Module, obs: Obs, action: Tensor | EveryChoice) -> Tensor:
    """The least of the critics' values. Over choices it is taken for each, before they are averaged. -> [...]."""
    network = critics.network if isinstance(critics, Target) else critics
    if isinstance(action, EveryChoice) and isinstance(network, ChoiceCritics):
        return (action.chances * network.every_value(obs, action.numbers).amin(0)).sum(-1)
    values: Tensor = critics(obs, action)
    return values.amin(0)
