"""Turns a graph into fused loops and products, with a place in memory for every buffer."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from canter.accel.emit import C_TYPES
from canter.accel.fuse import fuse
from canter.accel.graph import Buffer, Graph, Node
from canter.accel.loops import Builder, Element, Loop, Step, TorchCall, UnsupportedError
from canter.accel.memory import Layout, lay_out
from canter.accel.merge import merge, write_in_place
from canter.accel.operations import RULES
from canter.accel.operations.table import Rule

_TAKE_EMPTY = ("cat", "slice_backward")  # No other rule need think about operands with no elements.
_RENAMED = {"self": "x", "input": "x"}


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    steps: list[Step]
    layout: Layout

    @property
    def left_to_pytorch(self) -> list[str]:
        return sorted({step.node.name for step in self.steps if isinstance(step, TorchCall)})


def lower(graph: Graph) -> Lowered:
    builder = Builder()
    for node in graph.nodes:
        start = len(builder.steps)
        try:
            _apply_rule(builder, node)
        except UnsupportedError:
            builder.steps[start:] = [TorchCall(node)]
    needed: set[Buffer] = {view.buffer for view in graph.outputs} | {value.buffer for _, value in graph.writes}
    steps = merge(write_in_place(fuse(builder.steps, needed), needed), needed)
    write_backs = [Loop(Element(place), Element(value)) for place, value in graph.writes if place.numel]
    return Lowered(graph, *lay_out(graph, steps, write_backs))


def _apply_rule(builder: Builder, node: Node) -> None:
    results = [view for view in node.results if view]
    if not any(view.numel for view in results) and not node.is_random:
        return
    rule = RULES.get(node.name.removesuffix("_"))
    has_empty_operand = node.name not in _TAKE_EMPTY and not all(view.numel for view in node.operands)
    if rule is None or has_empty_operand or any(view.dtype not in C_TYPES for view in [*node.operands, *results]):
        raise UnsupportedError
    args = {_RENAMED.get(name, name): value for name, value in (_defaults(node.op) | node.args).items()}
    args.pop("out", None)
    wanted = _parameters(rule)
    out = node.results[0] if len(node.results) == 1 else node.results
    rule(builder, out, **{name: value for name, value in args.items() if wanted is None or name in wanted})


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {arg.name: arg.default_value for arg in op._schema.arguments if arg.has_default_value()}


@functools.cache
def _parameters(rule: Rule) -> set[str] | None:
    """The names of a rule's arguments; None if it takes any."""
    parameters = inspect.signature(rule).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)
