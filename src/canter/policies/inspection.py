"""What `Policy.inspect` shows: an agent's probabilities and values, and the outputs of its layers."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.agents.building import bodies_of
from canter.core.arrays import Array
from canter.core.errors import CanterError, suggestion
from canter.core.random import Random
from canter.core.records import Obs
from canter.maths.masks import is_legal
from canter.nets.ensembles import Ensemble
from canter.nets.layers import evaluating
from canter.state.tracked import own_variables

Features = bool | str | Sequence[str]
_OF_BODY = "features"


def inspect_agent(agent: Agent, obs: Obs, features: Features, *, with_critics: bool) -> dict[str, Array]:
    """Arrays with a row for each observation. Values are in the environment's units of reward."""
    with own_variables(agent), evaluating(agent):
        found, value = agent.inspect(obs), agent.value(obs) if with_critics else None
        outputs = _features_of(agent, obs, features, with_critics) if features else {}
    divisor, rows = float(agent.reward_scale.divisor), len(next(iter(obs.leaves.values())))
    if "q" in found:
        found["q"] = torch.where(is_legal(found["q"]), found["q"] * divisor, -torch.inf)
    if value is not None:
        found = found | {"value": value.double().reshape(rows) * divisor}
    return {name: tensor.numpy(force=True).copy() for name, tensor in (outputs | found).items()}


def _features_of(agent: Agent, obs: Obs, wanted: Features, with_critics: bool) -> dict[str, Tensor]:
    """Each with the rows of `obs` as its first axis. A layer that runs several times gives its first output."""
    names = [_OF_BODY] if wanted is True else [wanted] if isinstance(wanted, str) else list(wanted or ())
    rows, device = next((len(leaf), leaf.device) for leaf in obs.leaves.values())
    outputs: dict[str, Any] = {}
    with _recording(agent, names, outputs):
        agent.inspect(obs)
        if with_critics and len(outputs) < len(set(names)):
            agent.value(obs)
    if lacking := [name for name in names if name not in outputs]:
        with _recording(twin := agent.clone(), lacking, outputs):  # Acting may change it.
            twin.act(obs, Random(0, device=device), True)
    for name in names:
        if not isinstance(output := outputs.get(name), Tensor):
            fault = "is not called to act or to value" if name not in outputs else f"gives a {type(output).__name__}"
            raise CanterError(f"There are no features of {name!r}, since it {fault}. Name another layer.")
        if not output.dim() or len(output) % rows:
            raise CanterError(f"{name!r} gives the shape {tuple(output.shape)}, which has no row for each observation.")
        outputs[name] = output if len(output) == rows else output.reshape(rows, -1, *output.shape[1:])
    return {name: outputs[name] for name in names}


@contextmanager
def _recording(agent: Agent, names: Sequence[str], outputs: dict[str, Any]) -> Iterator[None]:
    """In the block, forward hooks put these layers' outputs into `outputs`, with the batch as the first axis."""
    members_first = {layer for each in agent.modules() if isinstance(each, Ensemble) for layer in each.modules()}

    def record(name: str, layer: nn.Module, inputs: object, output: Any) -> None:
        if isinstance(output, Tensor):  # The next layer may change it in place.
            output = (output.transpose(0, 1) if layer in members_first else output).clone()
        outputs.setdefault(name, output)

    with ExitStack() as hooks:
        for name in names:
            for layer in _layers(agent, name):
                hooks.enter_context(layer.register_forward_hook(functools.partial(record, name)))
        yield


def _layers(agent: Agent, name: str) -> list[nn.Module]:
    layers = dict(agent.named_modules(remove_duplicate=False))
    if name in layers and name:
        return [layers[name]]
    if name != _OF_BODY:
        networks = [name for name, each in agent.named_children() if any(x.requires_grad for x in each.parameters())]
        raise CanterError(
            f"The agent has no layer {name!r}.{suggestion(str(name), layers)} Its networks are {networks}, "
            "and print(policy.agent) shows their layers."
        )
    if not (found := [body.hidden for body in bodies_of(agent) if not body.critic]):
        raise CanterError("This agent has no network from make_body. Name its layers instead, as features=[...].")
    return list(found)
