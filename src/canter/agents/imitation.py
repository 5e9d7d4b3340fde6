"""The default imitation loss, which fits any agent to a teacher's actions through its actor or its `inspect`."""

from typing import TYPE_CHECKING

from torch import Tensor

from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import Obs
from canter.experience.batches import TEACHER_ACTION as TEACHER_ACTION
from canter.maths.cloning import cloning_loss, margin_loss
from canter.maths.distributions import Categorical, SquashedGaussian
from canter.maths.masks import mask_scores
from canter.nets.heads import PolicyNetwork, SoftChoiceNetwork, SquashedPolicyNetwork

if TYPE_CHECKING:
    from canter.agents.agent import Agent

MARGIN = 0.05  # In a batch's units of reward, where returns have a deviation of about 1.


def usual_imitation_loss(agent: "Agent", obs: Obs, action: Tensor, noise: float, random: Random) -> Tensor:
    """By its `actor`, or else by what `inspect` gives, or else by its greedy numbers.

    Where it has an actor for each of several members or options, all are taught.
    """
    actor, spaces = getattr(agent, "actor", None), agent.spaces
    if isinstance(actor, PolicyNetwork | SquashedPolicyNetwork | SoftChoiceNetwork):
        policy = actor(obs)
        if isinstance(policy, SquashedGaussian) and policy.mean.dim() > action.dim():
            return cloning_loss(policy, action[..., None, :], noise).mean(-1)
        return cloning_loss(policy, action, noise)
    shown, is_index = agent.inspect(obs), not spaces.numbers and (agent.takes == "discrete" or len(spaces.choices) == 1)
    if "proposals" in shown:
        return (shown["proposals"] - action[..., None, :]).square().sum(-1).mean(-1)
    if is_index and "q" in shown:
        return margin_loss(shown["q"], action, MARGIN)
    if is_index and "probabilities" in shown:
        chances = shown["probabilities"].reshape(*action.shape, -1, spaces.combinations)
        choices = Categorical(mask_scores(chances.clamp(min=1e-30).log(), chances > 0))
        return cloning_loss(choices, action[..., None].expand(chances.shape[:-1]), noise).mean(-1)
    if spaces.choices:
        raise SettingError(
            f"{type(agent).__name__} cannot be taught by example, since it does not show how it chooses. Have its "
            '`inspect` give "probabilities" or "q", or write its imitation_loss(obs, action, noise, random).'
        )
    decision = agent.act(obs, random, True)
    return ((decision if isinstance(decision, Tensor) else decision.action) - action).square().sum(-1)
