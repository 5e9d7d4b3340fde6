"""Builds an agent from its seed, and refuses what it cannot do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from canter.agents.agent import Agent
from canter.agents.mistakes import check_optimizers, warn_of_idle_parts, warn_of_idle_settings
from canter.agents.noise import has_pink_noise
from canter.agents.overrides import check_signatures
from canter.agents.own_networks import checking_makers
from canter.agents.registry import algorithm_name, algorithms_that_fit, why_unfit
from canter.agents.settings import SET_SETTINGS, AgentSettings
from canter.core.errors import SettingError
from canter.core.seeds import GlobalGenerators, derive_seed
from canter.core.spaces import Spaces
from canter.nets.body import Body
from canter.nets.layers import avoid_fused_attention
from canter.nets.pointers import ChoosingNetwork
from canter.nets.target import Target
from canter.state.tracked import tracked


def draws_for_building(seed: int, purpose: str = "agent") -> GlobalGenerators:
    """For a constructor of the user's that draws from `np.random` or `random`."""
    return GlobalGenerators(derive_seed(seed, "building", purpose))


def build_agent(
    agent_class: type[Agent], spaces: Spaces, settings: AgentSettings, seed: int, *, advise: bool = True
) -> Agent:
    """Without `advise`, nothing is said of mistakes that only matter to training."""
    name = algorithm_name(agent_class)
    if reason := why_unfit(agent_class, spaces):
        fitting = ", ".join(algorithms_that_fit(spaces))
        raise SettingError(f"{name} does not fit this environment: {reason}. These do: {fitting}.")
    if has_pink_noise(settings) and not spaces.numbers:
        raise SettingError('noise="pink" cannot apply: no action is continuous. Drop it.')
    if advise:
        check_signatures(agent_class)
    with torch.random.fork_rng(devices=[]), checking_makers(agent_class) if advise else contextlib.nullcontext():
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        agent = agent_class(spaces, settings)
    avoid_fused_attention(agent)
    _check_settings_apply(agent, name, spaces, settings)
    if advise:
        warn_of_idle_settings(agent)
    if tracked(agent).code.definitions and advise:  # From here on, what changes in it is noticed.
        warn_of_idle_parts(agent)
        check_optimizers(agent, name)
    return agent


def _check_settings_apply(agent: Agent, name: str, spaces: Spaces, settings: AgentSettings) -> None:
    """Refuses those that need a kind of observation, or of network, which this agent lacks."""
    bodies = list(bodies_of(agent))
    if spaces.policy_leaves != spaces.leaves and not any(body.critic for body in bodies):
        raise SettingError(
            f"critic_only cannot apply to {name}: it has no critic apart from the network that acts. "
            "Leave those keys out with drop_keys, or use an actor-critic such as ppo."
        )
    unused: list[tuple[str, Any, str]] = []  # Each setting, the value at which it asks for nothing, and what it needs.
    if not any(leaf.kind == "image" for leaf in spaces.leaves):
        unused += [("vision", "auto", "an image"), ("normalize_pixels", False, "an image")]
    if not any(leaf.of_set for leaf in spaces.leaves):
        unused += [(setting, off, "a set") for setting, off in SET_SETTINGS.items()]
    for setting, off, needed in unused:
        if (value := getattr(settings, setting)) != off:
            raise SettingError(
                f"{setting}={value!r} cannot apply: no observation is {needed}. "
                f"Set {setting}={off!r}, or see `layouts`."
            )
    if spaces.points_to and bodies and not any(isinstance(each, ChoosingNetwork) for each in agent.modules()):
        raise SettingError(
            f"points_to cannot apply to {name}: its network would choose a row, and cannot see which entity is in it. "
            "Build it as a PolicyNetwork of canter.nets.heads, or a QNetwork of canter.nets.values."
        )
    for setting in ("memory", "encoder"):
        if getattr(settings, setting) and not bodies:
            raise SettingError(f"{setting} cannot apply to {name}: build its networks on self.make_body().")


def bodies_of(module: nn.Module) -> Iterator[Body]:
    """The bodies of the online networks."""
    for child in module.children():
        if isinstance(child, Body):
            yield child
        elif not isinstance(child, Target):
            yield from bodies_of(child)
