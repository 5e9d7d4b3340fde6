"""Reads the transitions that were tried beside the real one, in copies of the environment."""

import torch
from torch import Tensor

from canter.core.records import Batch, Obs

ACTION, OBS, REWARD, TERMINATED = "trial_action", "trial_obs/", "trial_reward", "trial_terminated"
"""Names of extras. An agent's `act` gives the first, [N, K, ...], and the run adds the others."""


def trial_successors(batch: Batch) -> Obs:
    """[..., K]. Only the newest frame differs from the real successor's: memory has not seen the action."""
    axis, count = batch.weight.dim(), batch.extras[REWARD].shape[-1]

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(axis).expand(*tensor.shape[:axis], count, *tensor.shape[axis:])

    leaves = {
        name: torch.cat(
            [repeated(stack.narrow(axis, 0, stack.shape[axis] - 1)), batch.extras[OBS + name].unsqueeze(axis + 1)],
            axis + 1,
        )
        for name, stack in batch.next_obs.leaves.items()
    }
    return Obs(leaves=leaves, carry={name: repeated(each) for name, each in batch.next_obs.carry.items()})
