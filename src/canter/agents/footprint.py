"""Refuses networks and batches that cannot fit in memory, before they take it.

Its estimates are on the low side, so that what could run is never refused. They leave out the convolutions of the
user's encoder, the user's own equations and a GPU's memory.
"""

import dataclasses
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from canter.agents.agent import Agent
from canter.agents.building import bodies_of, build_agent
from canter.agents.registry import ALGORITHMS, parent_name
from canter.agents.settings import AgentSettings, ReplaySettings, RolloutSettings
from canter.core.errors import SettingError
from canter.core.memory import available_memory, format_bytes
from canter.core.settings import settings_of
from canter.core.spaces import Spaces
from canter.nets.body import Body
from canter.nets.ensembles import EnsembleLinear
from canter.nets.norms import UnitLinear
from canter.nets.set_encoder import EntityEncoder

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_FLOAT = 4
_COPIES_OF_STATE = 3  # With gradients, the optimiser's step and saving, a run takes 3 to 5 times its agent's tensors.
_COPIES_IN_A_TRACE = 5  # Tracing keeps every intermediate tensor, and takes about this many times what an update does.
_NETWORK_SIZES = (
    *("hidden", "critic_hidden", "memory_size", "frame_stack"),
    *("atoms", "quantiles", "critics", "members", "actors", "options", "horizon", "horizons"),
)
_BATCH_SIZES = (
    *("batch_size", "num_envs", "rollout_steps", "sequence_steps", "burn_in_steps"),
    *("acting_quantiles", "depth", "extra_transitions"),
)
_LARGE_GROWTH, _LARGE_SPACE = 32, 200_000


class TooLargeError(Exception):
    pass


class SizeLimit(TorchFunctionMode):
    """In its block, `TooLargeError` is raised once the new tensors would have more than so many numbers."""

    def __init__(self, numbers: float) -> None:
        super().__init__()
        self.numbers, self.spent = numbers, 0

    def spend(self, numbers: int) -> None:
        self.spent += numbers
        if self.spent > self.numbers:
            raise TooLargeError

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in _FACTORIES and args:
            self.spend(math.prod(args[0] if isinstance(args[0], tuple | list) else args))
        elif function is torch.arange and args:
            start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
            self.spend(int((stop - start) / step))
        return function(*args, **(kwargs or {}))


def build_if_it_fits(agent_class: type[Agent], spaces: Spaces, settings: AgentSettings, seed: int) -> Agent:
    """What looks large is measured first, since merely drawing those of its weights that do fit can take minutes."""
    looks_large = math.prod(_growth(settings, _NETWORK_SIZES).values()) > _LARGE_GROWTH or _large_spaces(spaces)
    needed = _COPIES_OF_STATE * _planned_bytes(agent_class, spaces, settings) if looks_large else 0
    if needed <= (available := _room_for(needed)):
        with suppress(TooLargeError), SizeLimit(available / (_COPIES_OF_STATE * _FLOAT)) as limit:
            return build_agent(agent_class, spaces, settings, seed)
        needed = _COPIES_OF_STATE * _FLOAT * limit.spent
    raise _refusal("Training these networks", needed, available, remedy(spaces, settings, _NETWORK_SIZES))


def _planned_bytes(agent_class: type[Agent], spaces: Spaces, settings: AgentSettings) -> int:
    """From tensors that have no memory. The user's own code is left out, since it may need values or keep them."""
    if (parent := parent_name(agent_class)) is None:
        return 0
    with suppress(SettingError), torch.device("meta"):  # The real build says what is wrong.
        plain = dataclasses.replace(settings, encoder=settings.encoder and _NoFeatures)
        return _bytes_of(ALGORITHMS[parent].load()(spaces, plain))
    return 0


def _bytes_of(agent: Agent) -> int:
    return sum(tensor.nbytes for tensor in (*agent.parameters(), *agent.buffers()))


class _NoFeatures(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()

    def forward(self, leaves: dict[str, Tensor]) -> Tensor:
        return next(iter(leaves.values())).flatten(1)[:, :1].float()


def check_batches_fit(agent: Agent, streams: int, device: str) -> None:
    needed, samples = _largest_batch(agent, streams, device)
    if needed > (available := _room_for(needed)):
        raise _refusal(f"A batch of {samples:,} steps", needed, available, remedy(agent.spaces, agent.given_settings))


def has_room_to_compile(agent: Agent, streams: int, insists: bool) -> bool:
    """On a CPU. If there is none and the user `insists`, the run is refused."""
    needed = _COPIES_IN_A_TRACE * (2 * _bytes_of(agent) + _largest_batch(agent, streams, "cpu")[0])
    if needed > (available := _room_for(needed)) and insists:
        advice = f'{remedy(agent.spaces, agent.given_settings)} Or set compile="off".'
        raise _refusal("Compiling these updates", needed, available, advice)
    return needed <= available


def _largest_batch(agent: Agent, streams: int, device: str) -> tuple[float, int]:
    """The bytes and the size of an update's batch, a whole rollout or one step of all streams: whichever takes most."""
    settings, bodies = agent.given_settings, list(bodies_of(agent))
    stored = (
        2 * settings.frame_stack * sum(leaf.size * getattr(torch, leaf.dtype).itemsize for leaf in agent.spaces.leaves)
    )
    inputs = [sum(math.prod(shape) for shape in body.inputs.shapes.values()) for body in bodies]
    layers = [*_linear_widths(agent), *(width for body in bodies for width in _convolution_widths(body))]
    layers += [width for each in agent.modules() if isinstance(each, EntityEncoder) for width in _entity_widths(each)]
    learned = sum(inputs) + 1.5 * sum(layers) + settings.numbers_in_loss()  # With gradients, every layer's are kept.
    scored = max(inputs, default=0) + 2 * max(layers, default=0)
    if device != "cpu":  # A GPU that is full says so at once.
        learned = scored = 0
    rollout = streams * settings.rollout_steps if isinstance(settings, RolloutSettings) else 0
    batches = [(streams, scored), (rollout, scored), (_samples_in_update(settings, rollout), learned)]
    return max((samples * (stored + _FLOAT * numbers), samples) for samples, numbers in batches)


def _samples_in_update(settings: AgentSettings, rollout: int) -> int:
    if not isinstance(settings, ReplaySettings):
        return rollout if "batch_size" in settings.inapplicable() else min(rollout, settings.batch_size)
    if settings.memory is None:
        return settings.batch_size
    steps = settings.sequence_steps
    return max(1, settings.batch_size // steps) * (settings.burn_in_steps + steps + settings.longest_n_step)


def _linear_widths(agent: Agent) -> Iterator[int]:
    for layer in agent.modules():
        if isinstance(layer, nn.Linear | EnsembleLinear | UnitLinear) and layer.weight.requires_grad:
            inputs = layer.weight.shape[-2 if isinstance(layer, EnsembleLinear | UnitLinear) else -1]
            yield layer.weight.numel() // max(inputs, 1)


def _entity_widths(encoder: EntityEncoder) -> list[int]:
    if not encoder.embed.weight.requires_grad:
        return []
    count, edges = encoder.entities.capacity, encoder.edges.capacity if encoder.edges else 0
    rounds = [edges * encoder.width] * len(encoder.messages) + [2 * count**2] * len(encoder.attention)
    return [count * encoder.width] * 2 + rounds


def _convolution_widths(body: Body) -> list[int]:
    """A user's encoder is not called for this, since a call may change it."""
    widths: list[int] = []
    layers = [] if body.has_custom_encoder else [each for each in body.modules() if isinstance(each, nn.Conv2d)]
    if layers:
        hooks = [each.register_forward_hook(lambda _, __, output: widths.append(output.numel())) for each in layers]
        with torch.no_grad():
            body.encoder(body.inputs.blank(1, layers[0].weight.device))
        for hook in hooks:
            hook.remove()
    return widths


def _room_for(needed: float) -> int:
    if needed <= (available := available_memory()):
        return available
    gc.collect()  # An earlier run, such as one that ran out, may hold its memory in cycles.
    return available_memory()


def _refusal(what: str, needed: float, available: int, remedy: str) -> SettingError:
    return SettingError(
        f"{what} needs at least {format_bytes(needed)} of memory, and {format_bytes(available)} is available. {remedy}"
    )


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, PyTorch has no class for it."""
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def remedy(spaces: Spaces, settings: AgentSettings, names: tuple[str, ...] = (*_BATCH_SIZES, *_NETWORK_SIZES)) -> str:
    """Names those of these settings, and of a subclass's own, that are furthest above their defaults."""
    ours = next(each for each in type(settings).__mro__ if each.__module__.startswith("canter."))
    growth = _growth(settings, [*names, *sorted(settings.as_dict().keys() - settings_of(ours).keys())])
    usual = [name for name in ("hidden", "batch_size", "num_envs") if name not in settings.inapplicable()]
    named = sorted(growth, key=lambda name: -growth[name])[:3] or usual
    choices, large = " or ".join(f"{name}={getattr(settings, name)}" for name in named), _large_spaces(spaces)
    return f"Lower {choices}, or make the spaces smaller: {large}." if large else f"Lower {choices}."


def _growth(settings: AgentSettings, names: Sequence[str]) -> dict[str, float]:
    """For each of these settings that is above its default: how many times. One without any counts from 100."""
    known, idle = settings_of(type(settings)), settings.inapplicable()
    growth = {
        name: _size(getattr(settings, name)) / (_size(known[name].default) or 100)
        for name in names
        if name in known and name not in idle
    }
    return {name: times for name, times in growth.items() if times > 1}


def _size(value: object) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else value if type(value) is int else 0


def _large_spaces(spaces: Spaces) -> str:
    sizes = {
        "an observation takes {:,} inputs": sum(leaf.inputs for leaf in spaces.leaves),
        "an action takes {:,} outputs": spaces.policy_outputs,
    }
    return " and ".join(text.format(size) for text, size in sizes.items() if size >= _LARGE_SPACE)
