"""Catches mistakes that would raise no error, and silently change what an agent learns."""

import difflib
import inspect

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.overrides import built_critics, called_by_canter, place_of
from canter.agents.presets import presets_of
from canter.agents.registry import parent_name, registered_name
from canter.core.errors import SettingError, warn
from canter.core.inspection import functions_in, is_library, names_in
from canter.core.settings import plain, settings_of
from canter.nets.body import Body
from canter.nets.optimizers import SGD, Optimizer
from canter.nets.torch_optimizers import TorchOptimizer
from canter.state.outline import Outline
from canter.state.tracked import weight_places

_HOOKS = ("critic_loss", "actor_loss", "make_network", "make_actor", "make_critic", "make_critics")
_STEPS = ("fit", "update", "update_critics", "update_actor")  # A relative may inherit one, and go another way.
_OTHER_HOOKS = ("target", "alpha_loss", "make_head", "make_optimizer")
_MISSPELT = 0.85  # How alike two names must be.


def warn_of_idle_settings(agent: Agent) -> None:
    """Of those that were changed to no effect. It is no error, since a stored run or another group may have them.

    A preset serves any actions, so its values pass. So does a zero, and a setting that the user's code reads.
    """
    known, presets = settings_of(type(agent.given_settings)), presets_of(parent_name(type(agent))).values()
    for name, reason in agent.idle_settings().items():
        value, setting = getattr(agent.given_settings, name), known[name]
        usual = [setting.default, *(each[name] for each in presets if name in each and setting.accepts(each[name]))]
        if plain(value) not in (0, "none") and value not in map(setting.read, usual) and not _is_read(agent, name):
            warn(f"{name}={value} has no effect on {type(agent).__name__}: {reason}. Drop it.")


def _is_read(agent: Agent, name: str) -> bool:
    """Whether a method of the user's agent mentions this attribute."""
    members = (each for owner in type(agent).__mro__ if not is_library(owner) for each in vars(owner).values())
    return any(name in names_in(function.__code__) for member in members for function in functions_in(member))


def _warn_of_idle_critic_count(agent: Agent) -> None:
    agent_class, built = type(agent), built_critics(agent)
    if not built:
        return
    if vars(agent).get("critic_count", built) != built:
        warn(
            f"{agent_class.__name__} sets critic_count after its {built} critics were built. Set it in the class, or "
            "make it a property that reads a setting."
        )
    is_set = any("critic_count" in vars(owner) for owner in agent_class.__mro__ if not is_library(owner))
    if is_set and "critic_count" not in called_by_canter(agent_class) and not _is_read(agent, "critic_count"):
        warn(
            f"{agent_class.__name__} has {built} critics, since its make_critics does not read critic_count. "
            "Override make_critics, or derive from SAC or TD3."
        )


def warn_of_idle_parts(agent: Agent) -> None:
    """Of a method that is named like a hook but is never called, and of a `critic_count` that has no effect."""
    agent_class = type(agent)
    _warn_of_idle_critic_count(agent)
    methods = (each for owner in agent_class.__mro__ for each in vars(owner).values() if inspect.isfunction(each))
    called = {name for method in methods for name in names_in(inspect.unwrap(method).__code__)}
    inherited = {name for owner in agent_class.__mro__ if registered_name(owner) for name in dir(owner)}
    for hook in _HOOKS:
        if hasattr(agent_class, hook) and hook not in called | inherited:
            warn(f"{agent_class.__name__}.{hook} is never called: its parent has no such method to override.")
    own = [each for owner in agent_class.__mro__ if not is_library(owner) for each in vars(owner).items()]
    used = called_by_canter(agent_class)
    hooks = [each for each in (*_HOOKS, *_STEPS, *_OTHER_HOOKS) if each in used]
    for name, member in own:
        is_idle = inspect.isfunction(member) and name not in {*called, *inherited, *used, *_HOOKS}
        if is_idle and (meant := difflib.get_close_matches(name, hooks, 1, _MISSPELT)):
            warn(f"{place_of(member)} is never called. Did you mean to override {meant[0]}?")
    for step in sorted({name for name, _ in own} & inherited & set(_STEPS) - set(used)):
        others = (function for name, member in own if name != step for function in functions_in(member))
        if not any(step in names_in(function.__code__) for function in others):
            instead = " or ".join(each for each in (*_STEPS, "learn") if each in used)
            warn(
                f"{agent_class.__name__}.{step} is never called: its parent's learn goes round it. Override {instead}."
            )


def check_optimizers(agent: Agent, name: str) -> None:
    """Catches mistakes with optimisers that would otherwise silently learn less."""
    outline = Outline({"self": agent})
    held = outline.of_kind("object")
    optimizers = [each for each in held.values() if isinstance(each, Optimizer | torch.optim.Optimizer)]
    trained = {weight for each in optimizers for weight in _weights_of(each)}
    in_layers = {weight for each in held.values() if isinstance(each, nn.Module) for weight in each.parameters(False)}
    weights = {place: each for place, each in outline.of_kind("tensor").items() if each.is_leaf and each.requires_grad}
    registered = set(agent.modules())
    users_own = {each for place, each in outline.values.items() if _is_held(outline, place, each)}
    if trained - in_layers - users_own:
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
    kept = {*users_own, *agent.parameters(), *agent.buffers()}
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
