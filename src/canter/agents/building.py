"""Builds an agent from its seed, and refuses what it cannot do."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.noise import has_pink_noise
from canter.agents.overrides import called_by_canter, check_signatures
from canter.agents.own_networks import checking_makers
from canter.agents.registry import algorithm_name, algorithms_that_fit, registered_name, why_unfit
from canter.agents.settings import SET_SETTINGS, AgentSettings
from canter.core.errors import SettingError, warn
from canter.core.inspection import functions_in, is_library, names_in
from canter.core.seeds import GlobalGenerators, derive_seed
from canter.core.spaces import Spaces
from canter.nets.body import Body
from canter.nets.optimizers import SGD, Optimizer
from canter.nets.pointers import ChoosingNetwork
from canter.nets.target import Target
from canter.nets.torch_optimizers import TorchOptimizer
from canter.state.outline import Outline
from canter.state.tracked import tracked, weight_places

_HOOKS = ("critic_loss", "actor_loss", "make_network", "make_actor", "make_critic", "make_critics")
_STEPS = ("fit", "update", "update_critics", "update_actor")  # A relative may inherit one, and go another way.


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
    for layer in agent.modules():
        if isinstance(layer, nn.TransformerEncoder):  # Or it zeroes padded rows when it acts, and not when it learns.
            layer.use_nested_tensor = False
        if isinstance(layer, nn.MultiheadAttention):
            layer.register_forward_pre_hook(_with_additive_masks, with_kwargs=True)
    bodies = list(bodies_of(agent))
    if spaces.policy_leaves != spaces.leaves and not any(body.critic for body in bodies):
        raise SettingError(
            f"critic_only cannot apply to {name}: it has no critic apart from the network that acts. "
            "Leave those keys out with drop_keys, or use an actor-critic such as ppo."
        )
    if not any(leaf.kind == "image" for leaf in spaces.leaves):
        for setting, idle in {"vision": "auto", "normalize_pixels": False}.items():
            if (value := getattr(settings, setting)) != idle:
                raise SettingError(
                    f"{setting}={value!r} cannot apply: no observation is an image. "
                    f"Set {setting}={idle!r}, or see `layouts`."
                )
    for setting, idle in {} if any(leaf.of_set for leaf in spaces.leaves) else SET_SETTINGS.items():
        if (value := getattr(settings, setting)) != idle:
            raise SettingError(f"{setting}={value!r} cannot apply: no observation is a set. Drop it, or see `layouts`.")
    if spaces.points_to and bodies and not any(isinstance(each, ChoosingNetwork) for each in agent.modules()):
        raise SettingError(
            f"points_to cannot apply to {name}: its network would choose a row, and cannot see which entity is in it. "
            "Build it as a PolicyNetwork of canter.nets.heads, or a QNetwork of canter.nets.values."
        )
    for setting in ("memory", "encoder"):
        if getattr(settings, setting) and not bodies:
            raise SettingError(f"{setting} cannot apply to {name}: build its networks on self.make_body().")
    if tracked(agent).code.definitions and advise:  # From here on, what changes in it is noticed.
        _check_hooks(agent_class)
        _check_optimizers(agent, name)
    return agent


def _with_additive_masks(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keeps attention, and a transformer layer around it, from the fused kernels that PyTorch uses only to act.

    Unlike learning and compiled code, those give NaN for a step that may see nothing, and take a bias for a mask.
    """

    def additive(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.bool):
            return value
        return torch.zeros_like(value, dtype=(args[0] if args else kwargs["query"]).dtype).masked_fill(value, -math.inf)

    return tuple(map(additive, args)), {name: additive(value) for name, value in kwargs.items()}


def _check_hooks(agent_class: type[Agent]) -> None:
    """Warns of a method that is named like another algorithm's hook but overrides nothing, so is never called."""
    methods = (each for owner in agent_class.__mro__ for each in vars(owner).values() if inspect.isfunction(each))
    called = {name for method in methods for name in names_in(inspect.unwrap(method).__code__)}
    inherited = {name for owner in agent_class.__mro__ if registered_name(owner) for name in dir(owner)}
    for hook in _HOOKS:
        if hasattr(agent_class, hook) and hook not in called | inherited:
            warn(f"{agent_class.__name__}.{hook} is never called: its parent has no such method to override.")
    own = [each for owner in agent_class.__mro__ if not is_library(owner) for each in vars(owner).items()]
    for step in sorted(
        {name for name, _ in own} & inherited & set(_STEPS) - set(used := called_by_canter(agent_class))
    ):
        others = (function for name, member in own if name != step for function in functions_in(member))
        if not any(step in names_in(function.__code__) for function in others):
            instead = " or ".join(each for each in (*_STEPS, "learn") if each in used)
            warn(
                f"{agent_class.__name__}.{step} is never called: its parent's learn goes round it. Override {instead}."
            )


def _check_optimizers(agent: Agent, name: str) -> None:
    """Catches mistakes with optimisers that would otherwise silently learn less."""
    outline = Outline({"self": agent})
    held = outline.of_kind("object")
    optimizers = [each for each in held.values() if isinstance(each, Optimizer | torch.optim.Optimizer)]
    trained = {weight for each in optimizers for weight in _weights_of(each)}
    in_layers = {weight for each in held.values() if isinstance(each, nn.Module) for weight in each.parameters(False)}
    weights = {place: each for place, each in outline.of_kind("tensor").items() if each.is_leaf and each.requires_grad}
    registered = set(agent.modules())
    if trained - in_layers - {each for place, each in outline.values.items() if _is_held(outline, place, each)}:
        raise SettingError(
            f"{name} has an optimiser for weights that it no longer holds, so their replacements would never be "
            "trained. Build the network in an override such as make_head, not after super().__init__."
        )
    for place, body in held.items():
        if isinstance(body, Body) and body not in registered and trained & set(body.parameters()):
            raise SettingError(
                f"{name}'s {place} would get no normalisers or memory, since PyTorch does not look in plain lists, "
                "dicts and objects. Keep it in an nn.ModuleList or an nn.ModuleDict."
            )
    idle = [place for place, weight in weights.items() if weight not in trained and not _is_copy(weight, trained)]
    if optimizers and idle:
        is_hidden = idle[0] not in weight_places(agent)
        remedy = "Keep layers in an nn.ModuleList, since PyTorch looks in no plain list" if is_hidden else "Give it one"
        warn(f"{name}'s {idle[0][5:]} has no optimiser, so it is never trained. {remedy}, or freeze it.")
    lr = agent.schedules.get("lr")
    groups = [group for each in optimizers if isinstance(each, TorchOptimizer) for group in each.inner.param_groups]
    has_canters = any(isinstance(each, Optimizer) and not isinstance(each, TorchOptimizer) for each in optimizers)
    is_fixed = groups and not any(isinstance(group.get("lr"), Tensor) or "initial_lr" in group for group in groups)
    if lr and not lr.constant and is_fixed and not has_canters:
        warn(f"{name}'s optimiser has a fixed rate, so lr={lr} is ignored. Hand it the `lr` tensor itself.")
    rates = [group.get("lr") for group in groups if "initial_lr" not in group]
    rates += [rule[0] for each in optimizers if isinstance(each, SGD) for rule in (*each.rules, [each.lr])]
    # The user's own tensor may be kept up to date by the user's code.
    kept = {each for place, each in outline.values.items() if _is_held(outline, place, each)}
    kept |= {*agent.parameters(), *agent.buffers()}
    if lr and not lr.constant and any(isinstance(rate, Tensor) and rate not in kept for rate in rates):
        warn(
            f"{name} has a rate that was computed once, as `lr * 0.1` is, and so does not follow lr={lr}. "
            'Give its group "lr_scale": 0.1 instead.'
        )


def _is_copy(weight: Tensor, others: set[Tensor]) -> bool:
    """As the weights of a moving average or a hand-made target are."""
    return any(each.shape == weight.shape and each.device == weight.device and each.equal(weight) for each in others)


def _weights_of(optimizer: Optimizer | torch.optim.Optimizer) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return optimizer.weights
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _is_held(outline: Outline, place: str, value: object) -> bool:
    """Whether this is a tensor that the user's own code keeps, and not only an optimiser."""
    return isinstance(value, Tensor) and place in outline.users


def bodies_of(module: nn.Module) -> Iterator[Body]:
    """The bodies of the online networks."""
    for child in module.children():
        if isinstance(child, Body):
            yield child
        elif not isinstance(child, Target):
            yield from bodies_of(child)
