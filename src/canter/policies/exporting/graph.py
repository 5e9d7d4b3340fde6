"""A policy as a pure function between named tensors, and the check that an exported file computes the same."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from canter.agents.agent import Agent
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import CanterError
from canter.core.random import ProxyRandom, Random
from canter.envs.codec.actions import ActionField
from canter.envs.codec.codec import Codec
from canter.policies.recorded import as_inputs, recorded_or_made_up

Feed: TypeAlias = dict[str, Array]  # An array [rows, ...] for each input.

_TOLERANCE = 1e-5  # Of an action's range, and of the scores in a near-tie.
_MEMORY_TOLERANCE = 1e-3  # Looser: memory matters only through the actions, which are checked too.


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    role: Literal["observation", "mask", "memory", "noise", "action"]
    key: str  # Which one of its role: a leaf, an entry of the memory, a distribution or a part of the action.
    shape: tuple[int, ...]  # Without the batch.
    dtype: str


@dataclass(frozen=True)
class Draw:
    """One call that the agent makes of its `Random`."""

    kind: str
    shape: tuple[int, ...]  # For a batch of one.
    batch_axis: int | None  # None if all rows share the draw, as they do the noise in a layer's weights.


class PolicyGraph(nn.Module):
    """Takes a tensor for each of `inputs`, and gives one for each of `outputs`."""

    def __init__(self, agent: Agent, codec: Codec, sample: bool, fixed: Mapping[str, int] | None = None) -> None:
        """The `fixed` leaves are constants of the graph, and not inputs."""
        super().__init__()
        self.stateful, self.sample, self.fixed = StatefulPolicy(agent, critics=False), sample, dict(fixed or {})
        self.fields = {field.part.name: field for field in codec.action.fields()}
        memory = [
            Port("memory", name, tuple(blank.shape[1:]), blank.numpy().dtype.name)
            for name, blank in self.stateful.initial_memory(1).items()
        ]
        self.draws = _find_draws(self.stateful, sample)
        others = {"mask": Port("mask", "mask", (sum(agent.spaces.choices),), "bool")} if codec.masked else {}
        others |= {f"memory.{port.key}": port for port in memory}
        for kind in sorted({draw.kind for draw in self.draws}):
            width = sum(math.prod(draw.shape) for draw in self.draws if draw.kind == kind)
            others[f"noise.{kind}"] = Port("noise", kind, (width,), "float32")
        next_memory = {f"next_memory.{port.key}": port for port in memory}
        observed = (leaf for leaf in self.stateful.leaves if leaf.name not in self.fixed)
        leaves = [Port("observation", leaf.name, leaf.shape, leaf.dtype) for leaf in observed]
        parts = [
            Port("action", name, field.part.shape, "int64" if is_rounded(field) else field.part.dtype)
            for name, field in self.fields.items()
        ]
        self.inputs = _named(leaves, "obs.", taken={*others, *next_memory}) | others
        self.outputs = _named(parts, "action.", taken={*self.inputs, *next_memory}) | next_memory

    def step(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs as the live policy computes them, before any is rounded."""
        given: dict[str, dict[str, Tensor]] = {"observation": {}, "mask": {}, "memory": {}, "noise": {}}
        for port, tensor in zip(self.inputs.values(), tensors, strict=True):
            given[port.role][port.key] = tensor
        for name, value in self.fixed.items():
            given["observation"][name] = torch.full(tensors[0].shape[:1], value)
        noise, mask = _random_from(given["noise"], self.draws), given["mask"].get("mask")
        parts, memory = self.stateful.step(given["observation"], mask, given["memory"], noise, not self.sample)
        return [(parts if port.role == "action" else memory)[port.key] for port in self.outputs.values()]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            _round(output, self.fields[port.key]) if port.role == "action" else output
            for port, output in zip(self.outputs.values(), self.step(tensors), strict=True)
        )


@contextmanager
def traceable() -> Iterator[None]:
    """No other runtime has PyTorch's fused transformer layers, and a distribution's validation branches on values."""
    was_enabled, validates = torch.backends.mha.get_fastpath_enabled(), Distribution._validate_args
    torch.backends.mha.set_fastpath_enabled(False)
    Distribution.set_default_validate_args(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
        Distribution.set_default_validate_args(validates)


def is_rounded(field: ActionField) -> bool:
    """Whether the part is a Box of integers too wide to be a choice."""
    return field.part.kind == "number" and np.dtype(field.dtype).kind != "f"


def integer_limits(field: ActionField) -> tuple[float, float]:
    """What both the part's dtype and the file's int64 can hold."""
    limits = np.iinfo(field.dtype)
    return float(limits.min), float(min(limits.max, 2**63 - 2**39))


def _round(action: Tensor, field: ActionField) -> Tensor:
    if not is_rounded(field):
        return action
    whole = action.round().double().clamp(*integer_limits(field)).long()
    for position, value in field.pinned:
        here = torch.arange(field.part.size).reshape(field.part.shape) == position
        whole = torch.where(here, torch.tensor(int(value)), whole)
    return whole


def _named(ports: Sequence[Port], prefix: str, taken: Collection[str]) -> dict[str, Port]:
    """ONNX has one namespace for inputs and outputs, so a port whose own name is taken gets the prefix."""
    keys, named = {port.key for port in ports}, dict[str, Port]()
    for port in ports:
        name = port.key
        while name in taken or name in named or (name != port.key and name in keys):
            name = prefix + name
        named[name] = port
    return named


def _random_from(noise: Mapping[str, Tensor], draws: Sequence[Draw]) -> Random:
    """Takes its draws from the columns of the noise inputs, in the order in which the agent asks."""
    unused, upcoming = dict(noise), iter(draws)

    def take(kind: str, _: Sequence[int]) -> Tensor:
        draw = next(upcoming)
        columns, width = unused[kind], math.prod(draw.shape)
        rows, unused[kind] = columns[:, :width].reshape(-1, *draw.shape), columns[:, width:]
        if (axis := draw.batch_axis) is None:
            return rows[0]
        return rows.movedim(0, axis).reshape(*draw.shape[:axis], -1, *draw.shape[axis + 1 :])

    return ProxyRandom(take)


def _find_draws(stateful: StatefulPolicy, sample: bool) -> list[Draw]:
    """Acts for one row and for two, to see which axis of each draw is the batch."""

    def calls(rows: int) -> list[tuple[str, tuple[int, ...]]]:
        spaces, random, asked = stateful.agent.spaces, Random(seed=0), []

        def draw(kind: str, shape: Sequence[int]) -> Tensor:
            asked.append((kind, tuple(shape)))
            return random.on_host(kind, shape)

        leaves = {
            leaf.name: torch.zeros(rows, *leaf.shape, dtype=getattr(torch, leaf.dtype)) for leaf in stateful.leaves
        }
        mask = torch.ones(rows, sum(spaces.choices), dtype=torch.bool) if spaces.masked else None
        stateful.step(leaves, mask, stateful.initial_memory(rows), ProxyRandom(draw), not sample)
        return asked

    for_one, for_two = calls(1), calls(2)
    draws = []
    for (kind, shape), (_, doubled) in zip(for_one, for_two, strict=False):
        options: dict[Any, int | None] = {(*shape[:k], 2 * n, *shape[k + 1 :]): k for k, n in enumerate(shape)}
        if doubled == shape or doubled in options:
            draws.append(Draw(kind, shape, options.get(doubled)))
    if len(draws) != len(for_two):
        raise CanterError(
            f"The policy cannot be exported: it draws {for_one} for one observation and {for_two} for two. "
            "Draw the noise of all rows in one call, with one axis for the batch."
        )
    return draws


def example_feed(graph: PolicyGraph, recorded: Mapping[str, Array]) -> Feed:
    """Observations with blank memory and fresh noise."""
    leaves, mask = as_inputs(recorded_or_made_up(graph.stateful.agent, recorded))
    rows, random = len(next(iter(leaves.values()))), Random(0, "export")

    def column(port: Port) -> Array:
        if port.role in ("observation", "mask"):
            return np.asarray(mask if port.role == "mask" else leaves[port.key])
        shape = (rows, *port.shape)
        return np.asarray(getattr(random, port.key)(shape)) if port.role == "noise" else np.zeros(shape)

    return {name: column(port).astype(port.dtype) for name, port in graph.inputs.items()}


def check_agreement(
    graph: PolicyGraph, run_file: Callable[[Feed], list[Array]], examples: Feed, batches: bool = True
) -> int:
    """Plays the examples as one episode, and then, if the file takes `batches`, all those steps again as one.

    Returns the number of steps.
    """
    steps: list[Feed] = []
    memory: Feed = {}
    for row in range(len(next(iter(examples.values())))):
        steps.append(_row(examples, row) | memory)
        outputs = zip(graph.outputs.values(), _compare(graph, run_file, steps[-1]), strict=True)
        memory = {f"memory.{port.key}": output for port, output in outputs if port.role == "memory"}
    if batches:
        _compare(graph, run_file, {name: np.concatenate([step[name] for step in steps]) for name in examples})
    return len(steps)


def _compare(graph: PolicyGraph, run_file: Callable[[Feed], list[Array]], feed: Feed) -> list[Array]:
    exported = run_file(feed)
    for (name, port), found, live in zip(graph.outputs.items(), exported, _run_live(graph, feed), strict=True):
        if found.shape != live.shape:
            raise _disagreement(f"{name} has the shape {found.shape} in the file, and {live.shape} in the policy")
        wrong = ~_agrees(graph, port, found, live).reshape(len(live), -1)
        for row in np.flatnonzero(wrong.any(1)).tolist():
            with _TieWatch() as watch:
                _run_live(graph, _row(feed, row))
            if not watch.saw_tie:
                in_file, in_policy = (each[row].reshape(-1)[wrong[row]][0] for each in (found, live))
                raise _disagreement(f"{name} is {in_file} in the file, and {in_policy} in the policy")
    return exported


def _agrees(graph: PolicyGraph, port: Port, found: Array, live: Array) -> Array:
    if live.dtype.kind != "f":
        return np.asarray(found == live)
    if port.role == "memory":
        return np.isclose(found, live, rtol=_MEMORY_TOLERANCE, atol=_MEMORY_TOLERANCE)
    field = graph.fields[port.key]
    span = np.subtract(field.part.high, field.part.low).reshape(port.shape)
    # An unbounded action has no range, so its own size stands in. Neither can be finer than float32.
    allowed = _TOLERANCE * np.where(np.isfinite(span), span, 2 * np.maximum(abs(live), 1)) + np.spacing(abs(live))
    if is_rounded(field):
        return np.asarray(abs(found - live.astype(np.float64).clip(*integer_limits(field))) <= allowed + 0.5)
    return np.asarray(abs(found - live) <= allowed)


def _run_live(graph: PolicyGraph, feed: Feed) -> list[Array]:
    return [output.numpy() for output in graph.step([torch.tensor(feed[name]) for name in graph.inputs])]


def _row(feed: Feed, row: int) -> Feed:
    return {name: array[row : row + 1] for name, array in feed.items()}


class _TieWatch(TorchFunctionMode):
    """Notices an argmax whose two best scores are so close that rounding could swap them."""

    saw_tie = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in (torch.argmax, torch.Tensor.argmax) and args[0].is_floating_point():
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", -1)
            if args[0].shape[axis] > 1:
                best, second = args[0].topk(2, axis).values.unbind(axis)
                self.saw_tie |= bool((best - second <= _TOLERANCE * best.abs().clamp(min=1)).any())
        return function(*args, **(kwargs or {}))


def _disagreement(finding: str) -> CanterError:
    return CanterError(
        f"The export does not act as the policy does, so it was not written: {finding}. If the encoder or the "
        "algorithm is your own, look for Python that depends on a tensor's values or on the size of the batch "
        "(if, .item(), len()), and for noise that does not come from `random`."
    )
